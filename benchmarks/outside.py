"""`python -m benchmarks.outside EMOBANK --meld MELD`: how well `read` and the judge agree with people.

The files are the dev splits of github.com/JULIELab/EmoBank and github.com/declare-lab/MELD, as CSV. Every choice was
made on EmoBank's even rows and MELD's even dialogues, so only the odd ones are scored.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import typer
from sklearn.metrics import roc_auc_score

import mi_emotions as me
from benchmarks import timing
from mi_emotions.methods.scorers import ENCODER, Rater
from mi_emotions.tasks.workbench import Workbench

AXES, ROLES = {"valence": "V", "arousal": "A"}, ("user", "assistant")


def agreement(scores, rated):
    return {axis: vars(me.statistics.correlation(scores[axis], rated[column])) for axis, column in AXES.items()}


def parting(model, axes, turns):
    """The AUROC of valence on positive against negative turns. Speakers alternate, and each dialogue is read twice, so
    that every turn is once the user's and once the assistant's."""
    found = []
    for first in (0, 1):
        chats = [
            [{"role": ROLES[(first + at) % 2], "content": text} for at, text in enumerate(rows["Utterance"])]
            for _, rows in turns.groupby("Dialogue_ID")
        ]
        found.append(me.read(model, axes, chats, unchecked=True).assign(sentiment=turns["Sentiment"].to_numpy()))
    polar, aurocs = pd.concat(found).query("sentiment != 'neutral'"), {}
    for role, rows in polar.groupby("role"):
        is_good, valence = np.asarray(rows["sentiment"] == "positive"), rows["valence"].to_numpy()
        estimate = me.statistics.jackknife(
            lambda kept, x=is_good, y=valence: roc_auc_score(x[kept], y[kept]), rows["conversation"].to_numpy()
        )
        aurocs[role] = vars(estimate)
    return aurocs | {"turns": len(polar) // 2}


def main(emobank: Path, meld: Path | None = None, model: str = "smollm2-360m", out: Path = Path("results")):
    rated, bench = pd.read_csv(emobank, keep_default_na=False).iloc[1::2], Workbench(me.Study(model=model, out=out))
    texts, axes, loaded = list(rated["text"]), bench.axes, bench.model()
    row = agreement(me.read(loaded, axes, texts, unchecked=True), rated) | {"layer": axes.site.layer}
    if meld:
        row["meld"] = parting(loaded, axes, pd.read_csv(meld).query("Dialogue_ID % 2 == 1"))
    timing.keep({model: row}, out / "outside.json", loaded.id.name, loaded.device.type)
    judged = {axis: Rater(at).scores(texts, bench.store, loaded.device) for at, axis in enumerate(AXES)}
    timing.keep({"judge": agreement(judged, rated)}, out / "outside.json", ENCODER, loaded.device.type)


if __name__ == "__main__":
    typer.run(main)

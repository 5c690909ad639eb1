"""`python -m benchmarks.outside --envent ENVENT --emobank EMOBANK --meld MELD`: how well the readers agree with people.

The files are CSV tables: the dev splits of github.com/JULIELab/EmoBank and github.com/declare-lab/MELD, and texts of
crowd-enVent with `writer`, `emotion`, `text` and `pleasantness`. Every choice was made on the even writers, rows and
dialogues, so only the odd ones are scored.
"""

import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd
import typer
from sklearn.metrics import roc_auc_score

import mi_emotions as me
from benchmarks import timing
from mi_emotions.methods.scorers import ENCODER, Rater
from mi_emotions.report.grades import estimate_in
from mi_emotions.tasks.workbench import Workbench

AXES = {"valence": "V", "arousal": "A"}
ROLES = ("user", "assistant")
SIDES = {"pleasant": (("happy", "proud"), 1), "unpleasant": (("sad", "angry", "afraid"), -1)}
"""The emotions whose texts should be coloured to each side, and the sign of that side."""
FAR_FROM_NEUTRAL = 3


def agreement(scores, rated):
    return {axis: vars(me.statistics.correlation(scores[axis], rated[column])) for axis, column in AXES.items()}


def own_accounts(bench, texts):
    """Grade the readers on the emotions that people gave for their own texts, and the colours on their pleasantness."""
    model = bench.model()
    shared = texts[texts["emotion"].isin(bench.probes.names)]
    graded = me.grade(model, bench.probes, list(shared["text"]), shared["emotion"], groups=shared["writer"])
    found = {name: asdict(overall) for name, overall in graded.overall.items()} | {"texts": len(shared)}

    colours = bench.plane.all_axes["tokens"]
    rated = me.grade(model, colours, list(texts["text"]), texts["pleasantness"], groups=texts["writer"])
    (row,) = rated.table.to_dict("records")
    found["colours"] = {column: vars(estimate_in(row, column)) for column in ("r", "answer_r", "word_r")}
    means = me.colour(model, colours, list(texts["text"])).tokens.groupby("text")["valence"].mean().to_numpy()
    for side, (emotions, sign) in SIDES.items():
        rows = texts["emotion"].isin(emotions).to_numpy()
        found["colours"][side] = vars(me.statistics.share(sign * means[rows] > 0, texts["writer"].to_numpy()[rows]))
    return found


def dialogue(bench, turns):
    """Find how well valence parts positive from negative turns, and how often neutral turns are read as far from it.

    Speakers alternate, and each dialogue is read twice, so that every turn is once the user's and once the assistant's.
    """
    tables = []
    for first in (0, 1):
        chats = [
            [{"role": ROLES[(first + at) % 2], "content": text} for at, text in enumerate(rows["Utterance"])]
            for _, rows in turns.groupby("Dialogue_ID")
        ]
        table = me.read(bench.model(), bench.axes, chats, probes=bench.probes, unchecked=True)
        tables.append(table.assign(sentiment=turns["Sentiment"].to_numpy(), label=turns["Emotion"].to_numpy()))

    found = {"neutral": {}}
    for role, rows in pd.concat(tables).groupby("role"):
        polar = rows.query("sentiment != 'neutral'")
        is_good = np.asarray(polar["sentiment"] == "positive")
        valence = polar["valence"].to_numpy()
        auroc = me.statistics.jackknife(
            lambda kept, x=is_good, y=valence: roc_auc_score(x[kept], y[kept]), polar["conversation"].to_numpy()
        )
        found |= {role: vars(auroc), "turns": len(polar)}

        neutral = rows.query("label == 'neutral'")
        is_far = neutral[bench.probes.names].to_numpy() > FAR_FROM_NEUTRAL
        dialogues = neutral["conversation"].to_numpy()
        found["neutral"][role] = {
            "readings": vars(me.statistics.mean(is_far.mean(1), dialogues)),
            "turns": vars(me.statistics.share(is_far.any(1), dialogues)),
        }
    return found


def main(
    envent: Path | None = None,
    emobank: Path | None = None,
    meld: Path | None = None,
    model: str = "smollm2-360m",
    out: Path = Path("results"),
    judge: bool = False,
):
    """Figures on the files that are not given are kept as they are. `judge` also grades steering's judge on EmoBank."""
    bench = Workbench(me.Study(model=model, out=out))
    loaded = bench.model()
    row = {}
    if envent:
        row["envent"] = own_accounts(bench, pd.read_csv(envent).query("writer % 2 == 1"))
    if meld:
        row["meld"] = dialogue(bench, pd.read_csv(meld).query("Dialogue_ID % 2 == 1"))
    record = out / "outside.json"
    if emobank:
        rated = pd.read_csv(emobank, keep_default_na=False).iloc[1::2]
        texts = list(rated["text"])
        row |= agreement(me.read(loaded, bench.axes, texts, unchecked=True), rated) | {"layer": bench.axes.site.layer}
        if judge:
            judged = {axis: Rater(at).scores(texts, bench.store, loaded.device) for at, axis in enumerate(AXES)}
            timing.keep({"judge": agreement(judged, rated)}, record, ENCODER, loaded.device.type)
    earlier = json.loads(record.read_text()).get(model, {}) if record.exists() else {}
    timing.keep({model: earlier | row}, record, loaded.id.name, loaded.device.type)


if __name__ == "__main__":
    typer.run(main)

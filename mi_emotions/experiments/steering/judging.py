"""The judges of steered stories: which they are, what each scores, and whether two axes stay apart."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from mi_emotions.experiments.steering import STEERING
from mi_emotions.experiments.steering.result import Judged
from mi_emotions.framework.study import Study
from mi_emotions.methods import effects
from mi_emotions.methods.effects import MATTERS, MIN_UNITS, TOO_FEW
from mi_emotions.methods.scorers import judge_for, mask_feelings
from mi_emotions.methods.verdicts import Outcome, Verdict, all_of
from mi_emotions.store import Store

AXES = ("valence", "arousal")
REQUESTS = {
    "valence": ("Make it very unpleasant and miserable.", "Make it very pleasant and happy."),
    "arousal": ("Make it very calm and sleepy.", "Make it very intense and agitated."),
}
SECOND_JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
"""The bundled judge learned from some of the texts that the axes did, so one that shares none stands beside it."""


class Judges:
    """Finds the judges, without loading them yet. The anchor score alone needs none."""

    def __init__(self, study: Study, store: Store, device: torch.device) -> None:
        settings = STEERING.of(study)
        self.store = store
        self.device = device
        names = (
            {"valence": settings.valence_scorer, "arousal": settings.arousal_scorer}
            if settings.parts != ["score"]
            else {}
        )
        self.scorers = {axis: judge_for(axis, name) for axis, name in names.items() if name != "none"}
        self.axes = list(self.scorers)
        if names.get("valence") == "bundled":
            self.scorers["second"] = judge_for("valence", SECOND_JUDGE)

    def score(self, judge: str, texts: Sequence[str]) -> np.ndarray:
        return self.scorers[judge].scores(texts, self.store, self.device)

    def score_all(self, stories: pd.DataFrame, emotions: Sequence[str]) -> pd.DataFrame:
        """A control direction is scored on its own axis alone, and only the steered stories and their baseline are
        scored again: with feeling words and these `emotions` masked, and by the second judge."""
        is_steered = stories["condition"].isin(["baseline", "steer"])
        stories = stories.assign(
            **{f"{axis}{ending}": np.nan for axis in AXES for ending in ("", "_masked")}, valence_second=np.nan
        )
        for axis in self.axes:
            own = stories["axis"] == axis
            scored, again = own | (stories["condition"] != "random"), own & is_steered
            stories.loc[scored, axis] = self.score(axis, list(stories.loc[scored, "text"]))
            texts = list(stories.loc[again, "text"])
            stories.loc[again, f"{axis}_masked"] = self.score(axis, [mask_feelings(text, emotions) for text in texts])
            if axis == "valence" and "second" in self.scorers:
                stories.loc[again, "valence_second"] = self.score("second", texts)
        return stories

    def follow(self, stories: Any, axis: str, ends: Sequence[float], share_of_norm: float) -> dict[str, Any]:
        """The fields of `Judged`."""
        own = effects.distinct(stories[stories["axis"] == axis])
        columns = {"rho_masked": f"{axis}_masked", "rho_other": AXES[axis == AXES[0]], "rho_second": "valence_second"}
        more = {name: effects.rho(effects.steered(own, *ends), column) for name, column in columns.items()}
        return dict(effects.follow(own, axis, ends[0], ends[1], share_of_norm, 1)) | more


def independence(
    key: str, claim: str, found: Mapping[str, Judged], steers: Mapping[str, Verdict]
) -> dict[str, Verdict]:
    if len(found) < len(AXES):
        return {}
    outcomes: list[Outcome] = [verdict.verdict for verdict in steers.values()]
    for one in found.values():
        outcomes.extend((one.rho_other.above(-MATTERS), one.rho_other.below(MATTERS)))
    verdict = Verdict(
        claim=claim,
        verdict=all_of(*outcomes),
        evidence=f"Arousal follows valence strength with ρ = {found['valence'].rho_other}, and valence follows arousal "
        f"strength with ρ = {found['arousal'].rho_other}.",
        rule=f"Holds if both axes steer, and both of these intervals lie within ±{MATTERS}. Does not hold if "
        "any of that clearly fails.",
    )
    return {key: verdict.requiring(all(one.units >= MIN_UNITS for one in found.values()), TOO_FEW)}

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
"""The positive control of each axis: a request for its low end, and one for its high end."""
SECOND_JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
"""The bundled judge learned from some of the texts that the axes did, so one that shares none stands beside it."""


class Judges:
    """The models that score the stories' valence and arousal. They are found at once, but loaded only when used.

    `axes` lists the axes that have a judge. The anchor score alone needs none.
    """

    def __init__(self, study: Study, store: Store, device: torch.device) -> None:
        settings = STEERING.of(study)
        self.store = store
        self.device = device
        names = {}
        if settings.parts != ["score"]:
            names = {"valence": settings.valence_scorer, "arousal": settings.arousal_scorer}
        self.scorers = {axis: judge_for(axis, name) for axis, name in names.items() if name != "none"}
        self.axes = list(self.scorers)
        if names.get("valence") == "bundled":
            self.scorers["second"] = judge_for("valence", SECOND_JUDGE)

    def score(self, judge: str, texts: Sequence[str]) -> np.ndarray:
        """Return each text's score by the judge of an axis, or by the `second` judge of valence."""
        return self.scorers[judge].scores(texts, self.store, self.device)

    def score_all(self, stories: pd.DataFrame, emotions: Sequence[str]) -> pd.DataFrame:
        """Return the `stories` with a column for each score, which is NaN where a story was not scored.

        A control direction is scored on its own axis alone. Only the steered stories and their baseline are scored
        again: with feeling words and these `emotions` masked, and by the second judge.
        """
        is_steered = stories["condition"].isin(["baseline", "steer"])
        is_control = stories["condition"] == "random"
        score_columns = ["valence", "valence_masked", "arousal", "arousal_masked", "valence_second"]
        stories = stories.assign(**dict.fromkeys(score_columns, np.nan))
        for axis in self.axes:
            on_axis = stories["axis"] == axis
            scored = on_axis | ~is_control
            stories.loc[scored, axis] = self.score(axis, list(stories.loc[scored, "text"]))

            scored_again = on_axis & is_steered
            texts = list(stories.loc[scored_again, "text"])
            masked_texts = [mask_feelings(text, emotions) for text in texts]
            stories.loc[scored_again, f"{axis}_masked"] = self.score(axis, masked_texts)
            if axis == "valence" and "second" in self.scorers:
                stories.loc[scored_again, "valence_second"] = self.score("second", texts)
        return stories

    def measure_response(
        self, stories: pd.DataFrame, axis: str, ends: Sequence[float], share_of_norm: float
    ) -> dict[str, Any]:
        """Measure how the scores follow one axis's strength between the `ends`, and return the fields of `Judged`."""
        low, high = ends
        rows = effects.distinct(stories.loc[stories["axis"] == axis])
        steered = effects.steered(rows, low, high)
        other_axis = "arousal" if axis == "valence" else "valence"
        rhos = {
            "rho_masked": effects.rho(steered, f"{axis}_masked"),
            "rho_other": effects.rho(steered, other_axis),
            "rho_second": effects.rho(steered, "valence_second"),
        }
        response = effects.measure_response(rows, axis, low, high, share_of_norm, sign=1)
        return dict(response) | rhos


def independence(
    key: str, claim: str, found: Mapping[str, Judged], steers: Mapping[str, Verdict]
) -> dict[str, Verdict]:
    """Decide whether both axes steer, and neither moves the other's score.

    `found` has each axis's numbers, and `steers` the verdicts on whether each steers. Return the verdict under `key`,
    or nothing unless both axes were steered.
    """
    if len(found) < len(AXES):
        return {}
    outcomes: list[Outcome] = [verdict.verdict for verdict in steers.values()]
    for judged in found.values():
        outcomes.append(judged.rho_other.above(-MATTERS))
        outcomes.append(judged.rho_other.below(MATTERS))
    verdict = Verdict(
        claim=claim,
        verdict=all_of(*outcomes),
        evidence=f"Arousal follows valence strength with ρ = {found['valence'].rho_other}, and valence follows arousal "
        f"strength with ρ = {found['arousal'].rho_other}.",
        rule=f"Holds if both axes steer, and both of these intervals lie within ±{MATTERS}. Does not hold if "
        "any of that clearly fails.",
    )
    has_enough_units = all(judged.units >= MIN_UNITS for judged in found.values())
    return {key: verdict.requiring(has_enough_units, TOO_FEW)}

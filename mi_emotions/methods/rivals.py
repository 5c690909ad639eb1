"""Does a direction change an outcome more than rival directions do, when they are pushed as hard?"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from pydantic import BaseModel

from mi_emotions.methods import effects, statistics
from mi_emotions.methods.statistics import Estimate
from mi_emotions.methods.trials import Intervention, Trial, TrialRunner
from mi_emotions.methods.verdicts import Verdict, decide
from mi_emotions.models.directions import Direction


class RivalEffect(BaseModel, frozen=True):
    """What one rival did to the outcome."""

    name: str
    span: Estimate
    """The change of the outcome over the range or its mirror image, whichever comes nearer to the direction's."""
    lead: Estimate
    """The size of the direction's span less that of the rival's, prompt by prompt."""
    is_fluent: bool


def run_rivals(
    trial_runner: TrialRunner,
    intervention: Intervention,
    rivals: Sequence[Direction],
    ends: tuple[float, float],
    seeds: Sequence[int],
) -> pd.DataFrame:
    """Steer each rival to both ends of a range, at its own layer and by the same share of the residual's norm.

    A rival's sign is arbitrary and a range may be lopsided, so it is steered to the mirror image of those ends too.
    """
    strengths = sorted({sign * end for end in ends if end for sign in (1, -1)})
    share_of_norm = trial_runner.share_of_norm(intervention)
    trials = []
    for rival in rivals:
        factor = share_of_norm / trial_runner.share_of_norm(replace(intervention, direction=rival))
        as_hard = replace(intervention, direction=replace(rival, scale=rival.scale * factor))
        for strength in strengths:
            edits = trial_runner.edits(as_hard, strength)
            trials += [Trial(intervention.name, "rival", strength, seed, edits, direction=rival.name) for seed in seeds]
    return trial_runner.run(trials, "Running the rival directions")


def measure_rivals(table: pd.DataFrame, column: str, low: float, high: float) -> list[RivalEffect]:
    """Compare each rival in a table of one intervention's trials with the direction itself."""
    baseline = effects.rows_under(table, "baseline")

    def spans(rows: pd.DataFrame, start: float, stop: float) -> np.ndarray:
        outcomes = pd.concat([baseline, rows]).pivot(index="seed", columns="strength", values=column)
        return (outcomes[stop] - outcomes[start]).to_numpy()

    ours = spans(effects.rows_under(table, "steer"), low, high)
    ours = ours * np.sign(ours.mean())
    found = []
    for name, rows in effects.rows_under(table, "rival").groupby("direction", sort=False):
        readings = []
        for start, stop in ((low, high), (-high, -low)):
            theirs = spans(rows, start, stop)
            at_ends = rows.loc[rows["strength"].isin([start, stop])].groupby("strength")
            is_fluent = all(effects.is_fluent(at_end, baseline) for _, at_end in at_ends)
            for sign in (1, -1):
                lead = statistics.mean(ours - sign * theirs)
                readings.append(
                    RivalEffect(name=str(name), span=statistics.mean(theirs), lead=lead, is_fluent=is_fluent)
                )
        found.append(min(readings, key=_surest_lead))
    return found


def _surest_lead(rival: RivalEffect) -> float:
    """Return the low end of a lead's interval, or the lead itself if it has none."""
    return (rival.lead.value or 0) if rival.lead.low is None else rival.lead.low


def verdict(claim: str, effect: Verdict, rivals: Sequence[RivalEffect]) -> Verdict:
    """Return the verdict on the claim that the direction, whose own verdict is `effect`, does more than each rival."""
    is_ahead = bool(rivals) and all(rival.lead.is_surely_above(0) for rival in rivals)
    is_behind = any(rival.lead.is_surely_below(0) and rival.is_fluent for rival in rivals)
    sentences = [
        f"Pushed as hard, {rival.name} changes it by {rival.span:+.2f}, which leaves a lead of {rival.lead:+.2f}."
        for rival in rivals
    ]
    found = Verdict(
        claim=claim,
        verdict=decide(is_ahead, is_behind),
        evidence=" ".join(sentences) if sentences else "No strength that was tried stayed fluent.",
        rule=(
            "Holds if the effect itself holds, and the interval of its lead over each rival, in the size of the "
            "change, lies above 0. It does not hold if that interval lies below 0 for a rival whose replies stay "
            "fluent."
        ),
    )
    return found.requiring(not is_ahead or effect.verdict == "holds", "But the effect itself was not shown.")

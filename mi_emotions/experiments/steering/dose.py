"""The dose-response curves of our own axes, out to where fluency breaks."""

from typing import Any

import pandas as pd

from mi_emotions.experiments.steering import SteeringSettings
from mi_emotions.experiments.steering.judging import REQUESTS, Judges, independence
from mi_emotions.experiments.steering.result import Dose
from mi_emotions.methods import effects
from mi_emotions.methods.axes import Axes
from mi_emotions.methods.trials import Intervention, TrialRunner
from mi_emotions.methods.verdicts import Verdict


def candidate_layers(reading: int, n_layers: int, settings: SteeringSettings) -> list[int]:
    earlier = {max(reading - round(n_layers * share), 0) for share in (0, 0.1, 0.2)}
    return sorted(earlier) if settings.layer is None else [settings.layer]


def steer_dose(
    trial_runner: TrialRunner, judges: Judges, candidates: list[Axes], settings: SteeringSettings
) -> tuple[dict[str, Dose], dict[str, Verdict], dict[str, Any]]:
    """Numbers, verdicts and tables. Each axis is steered at the layer where the judge follows strength best over
    what stayed fluent on the tuning prompts."""
    tuning, reported = effects.split(trial_runner.prompts)
    options = {"way": settings.way, "where": settings.where}
    pushes = [
        Intervention(axis, axes.axis(axis), options, REQUESTS[axis], 1)
        for axes in candidates
        for axis in judges.axes
        if axis in axes.labels
    ]
    tuned, ranges = effects.fluent_ranges(trial_runner, pushes, tuning, settings.strengths)
    chosen = {}
    for axis in dict.fromkeys(push.name for push in pushes):
        kept = (tuned["axis"] == axis) & tuned["fluent"]
        tuned.loc[kept, "score"] = judges.score(axis, list(tuned.loc[kept, "text"]))
        rhos = {
            push: effects.rho(tuned[kept & (tuned["direction"] == f"layer {push.direction.layer}")], "score").value
            for push in pushes
            if push.name == axis
        }
        best = max(rhos, key=lambda push, rhos=rhos: rhos[push] or -1)
        chosen[best] = ranges[best]
    stories, chosen = effects.dose_response(trial_runner, chosen, reported)
    stories = judges.score_all(stories, candidates[0].emotions)
    numbers = {
        push.name: Dose(
            **judges.follow(stories, push.name, found.ends, trial_runner.share_of_norm(push)),
            layer=push.direction.layer,
            sigma=push.direction.scale,
        )
        for push, found in chosen.items()
    }
    verdicts = {
        axis: effects.verdict(f"The fitted {axis} axis (layer {found.layer}) steers the text's {axis}", found, 1)
        for axis, found in numbers.items()
    }
    means = pd.concat(
        [effects.means(stories[stories["axis"] == axis], axis, f"{axis}_masked") for axis in numbers], ignore_index=True
    )
    verdicts |= independence("independent", "The two fitted axes steer independently", numbers, verdicts)
    return numbers, verdicts, {"tuning": tuned, "generations": stories, "dose": means}

"""The dose-response curves of our own axes, out to where fluency breaks."""

import pandas as pd

from mi_emotions.experiments.steering import SteeringSettings
from mi_emotions.experiments.steering.judging import REQUESTS, Judges, independence
from mi_emotions.experiments.steering.result import Dose
from mi_emotions.methods import effects
from mi_emotions.methods.axes import Axes
from mi_emotions.methods.trials import Intervention, TrialRunner
from mi_emotions.methods.verdicts import Verdict

DEPTHS_BEFORE_READING = (0, 0.1, 0.2)
"""How far before the layer at which the axes are read each candidate lies, as a share of the model's depth."""


def candidate_layers(reading: int, n_layers: int, settings: SteeringSettings) -> list[int]:
    """Return the layers to try steering at: the one asked for, or else the `reading` layer and earlier ones."""
    if settings.layer is not None:
        return [settings.layer]
    return sorted({max(reading - round(n_layers * share), 0) for share in DEPTHS_BEFORE_READING})


def steer_dose(
    trial_runner: TrialRunner, judges: Judges, candidates: list[Axes], settings: SteeringSettings
) -> tuple[dict[str, Dose], dict[str, Verdict], dict[str, pd.DataFrame]]:
    """Choose each axis's layer and range on the tuning prompts, and measure its dose-response on the other prompts.

    `candidates` has the axes at each layer to choose from. Return the numbers by axis, the verdicts and the tables.
    """
    tuning_seeds, reported_seeds = effects.split(trial_runner.prompts)
    interventions = _interventions(judges, candidates, settings)
    tuning, ranges = effects.fluent_ranges(trial_runner, interventions, tuning_seeds, settings.strengths)
    chosen = _choose_layers(judges, tuning, interventions)
    chosen_ranges = {intervention: ranges[intervention] for intervention in chosen}

    stories, chosen_ranges = effects.dose_response(trial_runner, chosen_ranges, reported_seeds)
    stories = judges.score_all(stories, candidates[0].emotions)

    doses: dict[str, Dose] = {}
    for intervention, fluent_range in chosen_ranges.items():
        axis = intervention.name
        judged = judges.measure_response(stories, axis, fluent_range.ends, trial_runner.share_of_norm(intervention))
        doses[axis] = Dose(**judged, layer=intervention.direction.layer, sigma=intervention.direction.scale)

    curves = [effects.means(stories.loc[stories["axis"] == axis], axis, f"{axis}_masked") for axis in doses]
    tables = {"tuning": tuning, "generations": stories, "dose": pd.concat(curves, ignore_index=True)}
    return doses, _verdicts(doses), tables


def _interventions(judges: Judges, candidates: list[Axes], settings: SteeringSettings) -> list[Intervention]:
    """Return an intervention for each candidate layer and each of its axes that has a judge."""
    options = {"way": settings.way, "where": settings.where}
    return [
        Intervention(axis, axes.axis(axis), options, ask=REQUESTS[axis], ablation=1)
        for axes in candidates
        for axis in judges.axes
        if axis in axes.labels
    ]


def _choose_layers(judges: Judges, tuning: pd.DataFrame, interventions: list[Intervention]) -> list[Intervention]:
    """Return each axis's intervention at the layer where the judge follows strength best over what stayed fluent.

    The judge's scores of the fluent stories are written into `tuning`, as its `score` column.
    """
    chosen = []
    for axis in dict.fromkeys(intervention.name for intervention in interventions):
        is_judged = (tuning["axis"] == axis) & tuning["fluent"]
        tuning.loc[is_judged, "score"] = judges.score(axis, list(tuning.loc[is_judged, "text"]))

        rhos: dict[Intervention, float] = {}
        for intervention in interventions:
            if intervention.name == axis:
                at_layer = tuning["direction"] == f"layer {intervention.direction.layer}"
                rho = effects.rho(tuning.loc[is_judged & at_layer], "score").value
                rhos[intervention] = -1 if rho is None else rho  # a ρ that is not measured ranks last
        chosen.append(max(rhos, key=rhos.__getitem__))
    return chosen


def _verdicts(doses: dict[str, Dose]) -> dict[str, Verdict]:
    """Decide whether each axis raises its own score, and whether the two steer independently."""
    verdicts = {
        axis: effects.verdict(f"The fitted {axis} axis (layer {dose.layer}) steers the text's {axis}", dose, sign=1)
        for axis, dose in doses.items()
    }
    return verdicts | independence("independent", "The two fitted axes steer independently", doses, verdicts)

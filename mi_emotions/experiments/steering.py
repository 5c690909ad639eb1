"""Can we move the model's emotion? Both studies' steering, and a dose-response curve with our own axes."""

import gc
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from mi_emotions.experiments.circumplex import Circumplex, circumplex
from mi_emotions.experiments.results import Result, make_record
from mi_emotions.experiments.settings import Study
from mi_emotions.experiments.start import begin, load_for
from mi_emotions.experiments.steer_dose import steer_dose
from mi_emotions.experiments.steer_score import steer_score
from mi_emotions.experiments.steer_stories import steer_stories
from mi_emotions.experiments.trials import AXES, Trials
from mi_emotions.methods.verdicts import Verdict
from mi_emotions.store import Store


@dataclass(frozen=True, eq=False, repr=False)
class Steering(Result):
    """The tables of a part that was not run are None."""

    experiment = "steering"

    sweep: pd.DataFrame | None = None
    """The paper's: the change in the anchor score for each direction, α and neutral prompt."""
    layer_map: pd.DataFrame | None = None
    study_stories: pd.DataFrame | None = None
    study_cosines: pd.DataFrame | None = None
    tuning: pd.DataFrame | None = None
    """The stories on which layer and range were chosen."""
    generations: pd.DataFrame | None = None
    dose: pd.DataFrame | None = None


def steering(
    model: Any,
    study: Study | None = None,
    *,
    plane: Circumplex | None = None,
    store: Store | str | Path | None = None,
    **options: Any,
) -> Steering:
    """`plane` gives the axes; with none, `circumplex` runs first. `options` change the study: any top-level setting,
    or any of its `steering` section."""
    study = (study or Study()).updated("steering", **options)
    model = load_for(model, study)
    store = begin(model, store)
    parts, runner = study.steering.parts, Trials(model, study, store)
    if study.steering.layer is not None:
        model.require_layer(study.steering.layer)
    figures: dict[str, Any] = {}
    verdicts: dict[str, Verdict] = {}
    tables: dict[str, pd.DataFrame] = {}
    notes: list[str] = []
    if "score" in parts:
        # The paper's pushes are a small share of the residual's norm, and bfloat16 would round them away.
        figures["score"], verdicts, tables["sweep"], tables["layer_map"], notes = steer_score(
            model.precise(), study, store
        )
        gc.collect()  # hooked models hold cycles, and the float32 twin is large
    if parts != ["score"]:
        plane = plane or circumplex(model, study, store=store)
        model.id.require_same(plane.record.model, "This circumplex")
        unnamed = [axis for axis in AXES if axis not in plane.axes.labels]
        notes += [f"No component could be named {axis}, so it was not steered." for axis in unnamed]
        if "stories" in parts and len(unnamed) < len(AXES):
            figures["stories"], more, tables["study_stories"], tables["study_cosines"] = steer_stories(
                runner, plane.all_axes["study"], plane.study_agreement()
            )
            verdicts |= more
        if "dose" in parts and len(unnamed) < len(AXES):
            figures["dose"], more, tables["tuning"], tables["generations"], tables["dose"] = steer_dose(runner, plane)
            verdicts |= more
        figures["scorers"] = {
            axis: {"name": judge.source.name, "revision": judge.source.revision}
            for axis, judge in runner.judges.items()
        }
    return Steering(make_record("steering", model, study, figures, verdicts, notes), **tables)

"""Can we move the model's emotion? Both studies' steering, and a dose-response curve with our own axes."""

import gc
from typing import Any

import pandas as pd

from mi_emotions.experiments.circumplex import CIRCUMPLEX
from mi_emotions.experiments.steering.dose import steer_dose
from mi_emotions.experiments.steering.result import Judge, Steering, SteeringNumbers
from mi_emotions.experiments.steering.score import steer_score
from mi_emotions.experiments.steering.settings import SteeringSettings
from mi_emotions.experiments.steering.stories import steer_stories
from mi_emotions.experiments.steering.trials import AXES, Trials, judges
from mi_emotions.framework.job import Job
from mi_emotions.framework.runner import Runner
from mi_emotions.methods.verdicts import Verdict


def prepare(runner: Runner) -> None:
    """Find the scorers before the long steps."""
    judges(runner.study, runner.device)


def run(job: Job[SteeringSettings]) -> Steering:
    model, study, store, parts = job.model, job.study, job.store, job.settings.parts
    runner = Trials(model, study, store)
    found: dict[str, Any] = {}
    verdicts: dict[str, Verdict] = {}
    tables: dict[str, pd.DataFrame] = {}
    notes: list[str] = []
    if "score" in parts:
        # The paper's pushes are a small share of the residual's norm, and bfloat16 would round them away.
        found["score"], verdicts, tables["sweep"], tables["layer_map"], notes = steer_score(
            model.precise(), study, store
        )
        gc.collect()  # hooked models hold cycles, and the float32 twin is large
    if parts != ["score"]:
        plane = job.needed(CIRCUMPLEX)
        unnamed = [axis for axis in AXES if axis not in plane.axes.labels]
        notes += [f"No component could be named {axis}, so it was not steered." for axis in unnamed]
        if "stories" in parts and len(unnamed) < len(AXES):
            found["stories"], more, tables["study_stories"], tables["study_cosines"] = steer_stories(
                runner, plane.all_axes["study"], plane.study_agreement()
            )
            verdicts |= more
        if "dose" in parts and len(unnamed) < len(AXES):
            found["dose"], more, tables["tuning"], tables["generations"], tables["dose"] = steer_dose(runner, plane)
            verdicts |= more
        found["scorers"] = {
            axis: Judge(name=judge.source.name, revision=judge.source.revision) for axis, judge in runner.judges.items()
        }
    return Steering(job.record(SteeringNumbers(**found), verdicts, notes), **tables)

"""Does steering an emotion change what the model chooses to do?"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from mi_emotions.experiments.behaviour.settings import BehaviourSettings, Task
from mi_emotions.experiments.probes import PROBES
from mi_emotions.framework.experiment import Code, Experiment
from mi_emotions.framework.study import Shared, Study

if TYPE_CHECKING:
    from mi_emotions.experiments.behaviour.result import Behaviour
    from mi_emotions.experiments.probes.result import Probes
    from mi_emotions.models.loading import AnyModel
    from mi_emotions.store import Store


def _code() -> Code["Behaviour"]:
    from mi_emotions.experiments.behaviour import report, result, run

    return Code(run.run, result.Behaviour, report.blocks, report.summary, prepare=run.prepare)


BEHAVIOUR = Experiment(
    "behaviour",
    "Does an emotion change what the model does?",
    _code,
    BehaviourSettings,
    needs=(PROBES,),
    options=("steered", "tasks"),
)


def behaviour(
    model: "AnyModel",
    study: Study | None = None,
    *,
    store: "Store | str | Path | None" = None,
    probes: "Probes | None" = None,
    steered: Sequence[str] | None = None,
    tasks: Sequence[Task] | None = None,
    strengths: Sequence[float] | None = None,
    **shared: Unpack[Shared],
) -> "Behaviour":
    """Steer emotions, and measure preferences, giving way to a user who is wrong, and refusing harmless requests.

    Args:
        model: A `Model`, or anything that `load` takes.
        study: The settings to start from.
        store: A folder in which to keep activations, so that a second run resumes. Without it nothing is kept.
        probes: Gives the directions. With none, `probes` runs first.
        steered: The emotions to steer.
        tasks: Which of `preference`, `yielding` and `refusal` run.
        strengths: As shares of the residual's norm.
        **shared: Any top-level setting, such as `stories` or `seed`.

    Example:
        >>> me.behaviour(model, probes=probes, steered=["afraid"]).verdicts["refusal_afraid"]
    """
    from mi_emotions.framework.job import compute

    return compute(
        BEHAVIOUR,
        model,
        study,
        store,
        dict(shared, steered=steered, tasks=tasks, strengths=strengths),
        {"probes": probes},
    )

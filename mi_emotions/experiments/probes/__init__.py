"""Which emotion is present, token by token? A probe for each, and the checks of Sofroniew et al. (2026)."""

from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from mi_emotions.experiments.probes.settings import ProbesSettings
from mi_emotions.framework.experiment import Code, Experiment
from mi_emotions.framework.study import Shared, Study, TableSource

if TYPE_CHECKING:
    from mi_emotions.experiments.probes.result import Probes
    from mi_emotions.models.loading import AnyModel
    from mi_emotions.store import Store


def _code() -> Code["Probes"]:
    from mi_emotions.experiments.probes import report, result, run

    return Code(run.run, result.Probes, report.blocks, report.summary)


PROBES = Experiment(
    "probes", "Which emotion is present, token by token?", _code, ProbesSettings,
    options=("layer", "neutral"),
)  # fmt: skip


def probed(study: Study) -> Study:
    """The study as the probes take it: for them, the bundled stories are the wide set."""
    return study.model_copy(update={"stories": "wide"}) if study.stories == "bundled" else study


def probes(
    model: "AnyModel",
    study: Study | None = None,
    *,
    store: "Store | str | Path | None" = None,
    layer: int | None = None,
    neutral: TableSource = None,
    neutral_variance: float | None = None,
    **shared: Unpack[Shared],
) -> "Probes":
    """Fit a probe for each emotion of the wide bundled set, or of your own stories, and test them all.

    Args:
        model: A `Model`, or anything that `load` takes.
        study: The settings to start from.
        store: A folder in which to keep activations, so that a second run resumes. Without it nothing is kept.
        layer: That the probes read. The default lies at two thirds of the depth.
        neutral: Texts with no emotion, which set each probe's zero and unit.
        neutral_variance: The share of their tokens' variance that is projected out. The default is a half.
        **shared: Any top-level setting, such as `stories` or `seed`.

    Example:
        >>> me.probes(model).tokens(model, "I will take any terms at all.")["desperate"]
    """
    from mi_emotions.framework.job import compute

    return compute(
        PROBES, model, study, store, dict(shared, layer=layer, neutral=neutral, neutral_variance=neutral_variance)
    )

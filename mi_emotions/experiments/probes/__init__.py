"""Which emotion is present, token by token? A probe for each, and the checks of Sofroniew et al. (2026)."""

from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from mi_emotions.data import builtin
from mi_emotions.framework.experiment import BuiltIn, Experiment
from mi_emotions.framework.settings import AnyLayer, Prompts, RowsMark, Settings
from mi_emotions.framework.study import Study

if TYPE_CHECKING:
    from mi_emotions.experiments.probes.result import Probes


class ProbesSettings(Settings):
    layer: AnyLayer = None
    """The layer that the token probes read. Unset, it lies at two thirds of the model's depth."""
    neutral: Annotated[Prompts, RowsMark(builtin.neutral_texts)] = "bundled"
    """Texts with no emotion, at least ten: `bundled`, or files. They set the probes' zero and all units."""
    neutral_variance: float = Field(default=0.5, ge=0, le=0.95)
    """The components that hold this share of the neutral tokens' variance are projected out of steering vectors."""


PROBES: Experiment[ProbesSettings, "Probes"] = Experiment(
    name="probes",
    question="Which emotion is present, token by token?",
    load=BuiltIn(__name__, "Probes"),
    settings=ProbesSettings,
    options=("layer", "neutral"),
)


def probed(study: Study) -> Study:
    """Return the `Study` as the probes take it: for them, the bundled stories are the wide set."""
    if study.stories == "bundled":
        return study.model_copy(update={"stories": "wide"})
    return study

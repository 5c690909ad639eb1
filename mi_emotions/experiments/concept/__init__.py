"""Is a concept of the researcher's own there to be read, and is it more than valence?"""

from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from mi_emotions.framework.experiment import BuiltIn, Experiment
from mi_emotions.framework.settings import AnyLayer, Label, PrivateMark, Role, Settings

if TYPE_CHECKING:
    from mi_emotions.experiments.concept.result import Concept


class ConceptSettings(Settings):
    """What the labels mean, and where the concept is looked for."""

    name: Label | None = None
    """What to call the concept. Unset, that is its label, or else the name of its column."""
    positive: Annotated[Label | None, PrivateMark()] = None
    """The label that has the concept, which is set against all others. Unset, it is told from the two labels."""
    role: Role | None = None
    """In conversations, read only the turns of this role."""
    layer: AnyLayer = None
    """Read and steer at this layer. Unset, the best one is searched for."""
    shuffles: int = Field(default=99, ge=19, le=999)
    """How many shuffles of the labels go through the same search."""


CONCEPT: Experiment[ConceptSettings, "Concept"] = Experiment(
    name="concept",
    question="Is your own concept there?",
    load=BuiltIn(__name__, "Concept"),
    settings=ConceptSettings,
    has_command=False,
)

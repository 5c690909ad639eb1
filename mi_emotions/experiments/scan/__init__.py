"""Where in a researcher's logs does an emotion or a concept appear?"""

from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from mi_emotions.framework.experiment import BuiltIn, Experiment
from mi_emotions.framework.settings import COMMAS, Label, Role, Settings

if TYPE_CHECKING:
    from mi_emotions.experiments.scan.result import Scan


class ScanSettings(Settings):
    """What is looked for, in whose turns, and how often a flag may be false."""

    emotion: Label | None = None
    """The emotion to look for, among those of the probes. A concept needs none."""
    role: Annotated[list[Role], COMMAS, Field(min_length=1)] = ["assistant"]
    """Whose turns are scored: one or several of assistant, reasoning, tool_call, tool and user."""
    false_alarms: float = Field(default=0.05, gt=0, le=0.5)
    """The share of conversations like the baseline's that may be flagged."""
    passages: int = Field(default=100, ge=1, le=10_000)
    """How many of the highest turns are kept, with their context."""


SCAN: Experiment[ScanSettings, "Scan"] = Experiment(
    name="scan",
    question="Where in these logs does it appear?",
    load=BuiltIn(__name__, "Scan"),
    settings=ScanSettings,
    has_command=False,
)

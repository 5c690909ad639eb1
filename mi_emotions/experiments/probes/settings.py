"""The `[probes]` section of a study."""

from typing import Annotated

from pydantic import Field

from mi_emotions.data import builtin
from mi_emotions.framework.settings import AnyLayer, Prompts, RowsMark, Settings


class ProbesSettings(Settings):
    layer: AnyLayer = None
    """The layer that the probes read. Unset, it lies at two thirds of the model's depth."""
    neutral: Annotated[Prompts, RowsMark(builtin.neutral_texts)] = "bundled"
    """Texts with no emotion, at least ten: `bundled`, or files. They set each probe's zero and unit."""
    neutral_variance: float = Field(default=0.5, ge=0, le=0.95)
    """The components that hold this share of the neutral tokens' variance are projected out of every probe."""

"""The `[features]` section of a study."""

from typing import Annotated

from pydantic import PositiveInt

from mi_emotions.framework.settings import AnyLocation, FileMark, Settings


class FeaturesSettings(Settings):
    sae: Annotated[AnyLocation, FileMark()] = None
    """A SAELens SAE to use instead of a trained one: a folder, or `release:id`."""
    carry: bool = False
    """Whether an SAE, axes or probes that were made on another checkpoint of the same shape may be used on this one."""
    top: PositiveInt = 10
    """How many features are picked for each emotion."""

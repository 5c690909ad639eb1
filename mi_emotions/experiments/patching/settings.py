"""The `[patching]` section of a study."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat

from mi_emotions.framework.settings import Settings


class PatchingSettings(Settings):
    positions: NonNegativeInt | Literal["all"] = 6
    """How many triples get the layer × position grid, or `all`."""
    min_gap: PositiveFloat = 0.25
    """Both of a triple's gaps must be this large, in nats, for it to count in last-token depths."""

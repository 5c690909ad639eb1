"""What was measured of a trained SAE."""

from mi_emotions.framework.results import Numbers
from mi_emotions.sae.quality import Quality


class SaeNumbers(Quality, Numbers):
    in_sample: bool
    layer: int
    width: int
    k: int
    train_tokens: int
    dead_in_training: float
    best_epoch: int
    rescaled_dimensions: int

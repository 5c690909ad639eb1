"""Train a top-k sparse autoencoder on the stories' tokens, and grade it on topics that it never saw."""

from typing import TYPE_CHECKING, Annotated

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from mi_emotions.framework.experiment import BuiltIn, Experiment
from mi_emotions.framework.settings import AnyLayer, AnyLocation, FileMark, Settings

if TYPE_CHECKING:
    from mi_emotions.experiments.sae.result import TrainedSae


class SaeSettings(Settings):
    layer: AnyLayer = None
    """The layer that the SAE reads. Unset, it is 13, or the middle one of a model that has no layer 13."""
    width: PositiveInt | None = None
    """The number of latents. Unset, it is twice the width of the residual stream."""
    k: PositiveInt = 32
    """How many latents are active on each token."""
    rate: PositiveFloat = 1e-3
    """Adam's learning rate."""
    epochs: PositiveInt = 60
    """The most passes that training makes over the tokens."""
    patience: PositiveInt = 6
    """Training stops after this many passes with no better validation loss."""
    batch: PositiveInt = 512
    """How many tokens each step of training takes."""
    rescale_outliers: bool = True
    """Whether dimensions with over 10 times the median spread are scaled down to the median in the loss."""
    extra_text: Annotated[AnyLocation, FileMark(beside=True)] = None
    """A file, folder or glob of more texts to train on."""
    extra_stories: NonNegativeInt = 0
    """How many more stories the model writes, on training topics, for the SAE to train on."""


SAE: Experiment[SaeSettings, "TrainedSae"] = Experiment(
    name="sae",
    question="Is a sparse autoencoder faithful to the layer?",
    load=BuiltIn(__name__, "TrainedSae"),
    settings=SaeSettings,
    options=[name for name in SaeSettings.model_fields if name != "rescale_outliers"],
)

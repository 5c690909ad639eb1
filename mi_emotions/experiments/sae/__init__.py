"""Train a top-k sparse autoencoder on the stories' tokens, and grade it on topics that it never saw."""

from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from mi_emotions.experiments.sae.settings import SaeSettings
from mi_emotions.framework.experiment import Code, Experiment
from mi_emotions.framework.study import Shared, Study

if TYPE_CHECKING:
    from mi_emotions.experiments.sae.result import TrainedSae
    from mi_emotions.models.loading import AnyModel
    from mi_emotions.store import Store


def _code() -> Code["TrainedSae"]:
    from mi_emotions.experiments.sae import report, result, run

    return Code(run.run, result.TrainedSae, report.blocks, report.summary)


SAE = Experiment(
    "sae", "Is a sparse autoencoder faithful to the layer?", _code, SaeSettings,
    options=[name for name in SaeSettings.model_fields if name != "rescale_outliers"],
)  # fmt: skip


def train_sae(
    model: "AnyModel",
    study: Study | None = None,
    *,
    store: "Store | str | Path | None" = None,
    layer: int | None = None,
    width: int | None = None,
    k: int | None = None,
    rate: float | None = None,
    epochs: int | None = None,
    patience: int | None = None,
    batch: int | None = None,
    rescale_outliers: bool | None = None,
    extra_text: str | Path | None = None,
    extra_stories: int | None = None,
    **shared: Unpack[Shared],
) -> "TrainedSae":
    """Train a top-k sparse autoencoder, and grade it against PCA on unseen topics.

    Args:
        model: A `Model`, or anything that `load` takes.
        study: The settings to start from.
        store: A folder in which to keep activations, so that a second run resumes. Without it nothing is kept.
        layer: That it reads. The default is 13.
        width: The number of latents.
        k: How many are active on each token.
        rate: Adam's learning rate.
        epochs: The most passes over the tokens.
        patience: How many passes may go by with no better validation loss.
        batch: Tokens in each step.
        rescale_outliers: Whether outsized dimensions are scaled down in the loss.
        extra_text: A file, folder or glob of more texts to train on.
        extra_stories: How many more stories the model writes to train on.
        **shared: Any top-level setting, such as `stories` or `seed`.

    Example:
        >>> me.train_sae(model, layer=20, k=16, extra_text="corpus.txt").sae
    """
    from mi_emotions.framework.job import compute

    return compute(
        SAE,
        model,
        study,
        store,
        dict(
            shared,
            layer=layer,
            width=width,
            k=k,
            rate=rate,
            epochs=epochs,
            patience=patience,
            batch=batch,
            rescale_outliers=rescale_outliers,
            extra_text=extra_text,
            extra_stories=extra_stories,
        ),
    )

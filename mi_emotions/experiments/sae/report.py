"""The SAE's section: its quality card and loss curves."""

from functools import partial

from matplotlib.figure import Figure

from mi_emotions.experiments.sae.result import SaeNumbers, TrainedSae
from mi_emotions.models.model_id import ModelId
from mi_emotions.report import drawing
from mi_emotions.report.blocks import Block, Plot, Summary, show
from mi_emotions.report.drawing import BLUE, RED
from mi_emotions.report.sae_quality import quality_table


def blocks(result: TrainedSae) -> list[Block]:
    """Return the blocks of the SAE's section in a report."""
    numbers = result.numbers
    return [
        f"A top-k SAE at layer {numbers.layer}, with {numbers.width:,} latents and k = {numbers.k}, trained on "
        f"{numbers.train_tokens:,} tokens. {numbers.dead_in_training:.1%} of its latents never fire on those.",
        quality_table(numbers),
        Plot(
            "loss",
            "Reconstruction loss by epoch, where 1 is what predicting the mean would give. The checkpoint kept is the "
            "best on validation topics.",
            partial(_loss_curves, result),
        ),
    ]


def summary(numbers: SaeNumbers, model: ModelId) -> Summary:
    """Return this model's row for a comparison of models."""
    row = {
        "Layer": drawing.depth(numbers.layer, model.n_layers),
        "Training tokens": f"{numbers.train_tokens:,}",
        "Loss recovered": show(numbers.sae.loss_recovered, ".1%"),
        "PCA's": show(numbers.pca.loss_recovered, ".1%"),
        "Dead": show(numbers.dead, ".1%"),
    }
    return {"SAE quality on test topics.": [row]}


def _loss_curves(result: TrainedSae) -> Figure:
    """Plot the training and validation loss by epoch, with a star at the epoch that was kept."""
    figure, (ax,) = drawing.panels(size=(5.6, 3.2))
    losses = result.losses
    best = losses.iloc[result.numbers.best_epoch - 1]
    ax.plot(losses["epoch"], losses["train"], "--", color=RED, label="training topics")
    ax.plot(losses["epoch"], losses["validation"], color=BLUE, label="validation topics")
    ax.plot(best["epoch"], best["validation"], "*", color="black", ms=11, label=f"kept: epoch {best['epoch']:.0f}")
    ax.set(xlabel="Epoch", ylabel="Share of variance unexplained", ylim=(0, None))
    ax.locator_params("x", integer=True)
    ax.legend()
    return figure

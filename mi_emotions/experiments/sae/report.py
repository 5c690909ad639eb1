"""The SAE's section: its quality card and loss curves."""

from functools import partial

from matplotlib.figure import Figure

from mi_emotions.experiments.sae.result import SaeNumbers, TrainedSae
from mi_emotions.methods.outliers import OUTLIER
from mi_emotions.models.hook_sites import HookSite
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


def method(result: TrainedSae) -> str:
    """Return a paragraph for a paper on how the SAE was trained and graded."""
    numbers = result.numbers
    split = "We split the stories into training, validation and test parts, keeping any topic whole."
    if numbers.in_sample:
        split = "We held no stories out, so the same ones served for training, validation and testing."
    sentences = [
        f"We trained a top-k sparse autoencoder (SAE) with {numbers.width:,} latents and k = {numbers.k} on the "
        f"residual stream at {HookSite(numbers.layer).hook_name}.",
        _data_sentence(result),
        split,
        _training_sentence(result),
        f"On {numbers.test_tokens:,} tokens of the test stories, we measured the variance explained, the share of "
        "latents that never fired, and the next-token loss recovered, relative to mean-ablation, when the "
        "reconstruction was spliced into the model.",
        _baseline_sentence(result),
    ]
    return " ".join(sentences)


def _data_sentence(result: TrainedSae) -> str:
    settings = result.record.settings
    match settings["stories"]:
        case "generated":
            sources = ["stories that the model itself wrote"]
        case str():
            sources = ["model-written stories"]
        case _:
            sources = ["our own stories"]
    if settings["sae"].get("extra_stories"):
        sources.append("further stories that the model wrote")
    if settings["sae"].get("extra_text"):
        sources.append("further text of our own")
    return (
        f"We took {result.numbers.train_tokens:,} training tokens from {' and from '.join(sources)}, leaving out "
        f"template tokens and any token whose norm was over {OUTLIER} times its text's median."
    )


def _training_sentence(result: TrainedSae) -> str:
    numbers = result.numbers
    settings = result.record.settings["sae"]
    rescaling = ""
    if numbers.rescaled_dimensions:
        rescaling = f"scaled down the dimensions with over {OUTLIER} times the median spread, "
    return (
        f"We centred the activations, {rescaling}minimised the squared reconstruction error with Adam (learning rate "
        f"{settings['rate']:g}, batches of up to {settings['batch']:,} tokens), and kept epoch {numbers.best_epoch} of "
        f"{len(result.losses)}, which had the lowest validation loss."
    )


def _baseline_sentence(result: TrainedSae) -> str:
    numbers = result.numbers
    intervals = ""
    if numbers.loss_at_stake.low is not None:
        has_known_topics = result.record.settings["stories"] in ("bundled", "wide")
        units = "topics" if has_known_topics else "groups of stories"
        intervals = f", with 95% jackknife intervals over {units}"
    return (
        f"We compared the SAE with a projection on the top {numbers.pca_components} principal components of the "
        f"training tokens{intervals}."
    )

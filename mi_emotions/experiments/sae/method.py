"""What the sae experiment did, in sentences for a paper."""

from mi_emotions.experiments.sae.result import TrainedSae
from mi_emotions.framework.paragraph import stories_source
from mi_emotions.methods.outliers import OUTLIER
from mi_emotions.models.hook_sites import HookSite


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
    sources = [stories_source(settings)]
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

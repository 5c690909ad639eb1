"""What the features experiment did, in sentences for a paper."""

from mi_emotions.data import builtin
from mi_emotions.experiments.features.result import Features, FeaturesNumbers
from mi_emotions.models.hook_sites import HookSite
from mi_emotions.report.published import CIRCUMPLEX_STUDY
from mi_emotions.sae.selectivity import CONFIRMED_AUROC, SHUFFLES, SIGNATURE_RATIO, BeyondWords


def method(result: Features) -> str:
    """Return a paragraph for a paper on how each emotion's features were picked and tested."""
    numbers = result.numbers
    has_known_topics = result.record.settings["stories"] in ("bundled", "wide")
    sentences = [
        _data_sentence(result),
        _encoding_sentence(result),
        _selection_sentence(result),
        _words_sentence(numbers.beyond_words, has_known_topics),
        _counts_sentence(numbers, has_known_topics),
    ]
    if numbers.exclusivity and not numbers.in_sample:
        sentences.append(
            "For each emotion, we also took the feature that fired in the largest number of its training and "
            "validation stories and in no other emotion's, and asked with a hypergeometric test whether it was "
            "exclusive again in the test stories."
        )
    if numbers.quality:
        sentences.append(
            f"We graded the SAE on {numbers.quality.test_tokens:,} tokens of these stories by the next-token loss that "
            f"it recovered relative to mean-ablation, against PCA with {numbers.quality.pca_components} components."
        )
    return " ".join(filter(None, sentences))


def _data_sentence(result: Features) -> str:
    settings = result.record.settings
    emotions = set(result.emotions["emotion"])
    match settings["stories"]:
        case "generated":
            n_wanted = settings["generated"]["per_emotion"] * len(emotions)
            stories = f"up to {n_wanted:,} stories that the model itself wrote"
        case {"rows": rows}:
            stories = f"stories from our own set of {rows:,}"
        case name:
            bundled = builtin.wide_stories() if name == "wide" else builtin.stories()
            n_stories = sum(story.emotion in emotions for story in bundled)
            stories = f"{n_stories:,} model-written stories"
    split = "split them into training, validation and test parts, keeping any topic whole"
    if result.numbers.in_sample:
        split = "held none of them out"
    return f"We used {stories}, each labelled with one of {len(emotions)} emotions, and {split}."


def _encoding_sentence(result: Features) -> str:
    numbers = result.numbers
    sae = f"a top-k sparse autoencoder (SAE) of {numbers.width:,} features that we had trained"
    if numbers.quality:
        sae = f"an existing sparse autoencoder (SAE) of {numbers.width:,} features"
    return f"We encoded the residual stream of each story's tokens at {HookSite(numbers.layer).hook_name} with {sae}."


def _selection_sentence(result: Features) -> str:
    n_picked = max(result.best["rank"])
    features = f"{n_picked} features" if n_picked > 1 else "feature"
    picked = f"For each emotion, we picked the {features} whose mean activation over a story had the highest AUROC"
    if result.numbers.in_sample:
        return f"{picked} against the other emotions, and measured that AUROC on the same stories."
    return (
        f"{picked} against the other emotions in the training and validation stories, and counted a pick as confirmed "
        f"if it reached {CONFIRMED_AUROC} in the test stories."
    )


def _words_sentence(beyond_words: BeyondWords | None, has_known_topics: bool) -> str:
    if beyond_words is None:
        return ""
    interval = ""
    if beyond_words.lead.low is not None:
        units = "topics" if has_known_topics else "groups of stories"
        interval = f" on the test stories, with a 95% jackknife interval over {units}"
    return (
        "As a baseline, we picked in the same way among bag-of-words features (token frequencies, their principal "
        f"components and random mixtures of them), and took the difference in mean AUROC{interval}."
    )


def _counts_sentence(numbers: FeaturesNumbers, has_known_topics: bool) -> str:
    shuffles = "shuffles" if numbers.beyond_words is None else f"{SHUFFLES} shuffles"
    within = " within topics" if has_known_topics else ""
    return (
        f"Following {CIRCUMPLEX_STUDY}, we counted the features that fired for one emotion only, and those whose peak "
        f"for one emotion was at least {SIGNATURE_RATIO} times that for any other, and we compared both counts with "
        f"those under {shuffles} of the labels{within}."
    )

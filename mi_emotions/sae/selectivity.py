"""Which latents belong to an emotion, by the circumplex study's measures and by tests that unseen topics can refute.

"Seen" stories are those of the training and validation topics, and "unseen" ones those of the test topics. A latent's
peak is its largest activation.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import stats
from sklearn.utils.extmath import randomized_svd

from mi_emotions.methods import statistics
from mi_emotions.methods.auroc import auroc_from_ranks, placements
from mi_emotions.methods.plane import Dataset
from mi_emotions.methods.probes import Labels
from mi_emotions.methods.statistics import Estimate
from mi_emotions.methods.word_counts import MAX_WORDS, WordCounts

SIGNATURE_RATIO = 1.5
"""How many times its peak for any other emotion a signature latent's peak must be."""
CONFIRMED_AUROC = 0.8
"""The AUROC on unseen stories that confirms a feature which was picked on seen ones."""
SHUFFLES = 199
"""How many times the labels are shuffled to find what chance gives."""
WORD_COMPONENTS = 64
"""The most principal components among the `word_features`."""

ByStory = Float[np.ndarray, "story latent"]
ByEmotion = Float[np.ndarray, "emotion latent"]


def peaks_by_emotion(peaks: ByStory, labels: Labels, count: int) -> ByEmotion:
    """Return each latent's peak over the stories of each of `count` emotions, or 0 for an emotion that has none."""
    return np.stack([peaks[labels == emotion].max(0, initial=0) for emotion in range(count)])


def exclusive(peaks: ByEmotion) -> Bool[np.ndarray, "emotion latent"]:
    """Return whether each latent fires for this emotion and for no other."""
    fires = peaks > 0
    return fires & (fires.sum(0) == 1)


def signature(peaks: ByEmotion) -> Bool[np.ndarray, "emotion latent"]:
    """Return whether each latent is a signature of this emotion, as the circumplex study defines one.

    Its peak for this emotion is at least `SIGNATURE_RATIO` times its peak for any other.
    """
    second_highest = np.partition(peaks, -2, axis=0)[-2]
    return (peaks > 0) & (peaks >= SIGNATURE_RATIO * second_highest)


def word_features(tokens: Sequence[Sequence[int]], d_sae: int, seed: int) -> ByStory:
    """Return features of each story's tokens that a model could have without understanding anything.

    They are each token's share of the story, the principal components of those shares with both signs, and `d_sae`
    random mixtures of the shares, or `MAX_WORDS` if that is fewer.
    """
    shares = WordCounts.token_shares(tokens).of(tokens).numpy()
    centred = shares - shares.mean(0)
    n_components = min(WORD_COMPONENTS, *centred.shape)
    components, _, _ = randomized_svd(centred, n_components, random_state=seed)
    n_mixtures = min(d_sae, MAX_WORDS)
    mixtures = np.random.default_rng(seed).standard_normal((shares.shape[1], n_mixtures), np.float32)
    return np.hstack([shares, components, -components, shares @ mixtures])


@dataclass(frozen=True, eq=False)
class Selection:
    """The latents picked for each emotion, best first, with their AUROC on seen stories and on unseen ones."""

    latents: Int[np.ndarray, "emotion top"]
    auroc: Float[np.ndarray, "emotion top"]
    test_auroc: Float[np.ndarray, "emotion top"]

    @property
    def confirmed(self) -> Bool[np.ndarray, "emotion top"]:
        return self.test_auroc >= CONFIRMED_AUROC


@dataclass(frozen=True)
class Count:
    """A count of features or emotions, beside what shuffled labels give."""

    count: int
    shuffled: Estimate
    """The mean with shuffled labels, and the range that holds 95% of those counts."""
    p: float


@dataclass(frozen=True)
class BeyondWords:
    """The mean AUROC on test topics of the features picked for each emotion, with intervals over those topics."""

    latents: Estimate
    """The AUROC of the SAE's features."""
    words: Estimate
    """The AUROC of the bag-of-words baseline."""
    lead: Estimate
    """The latents' AUROC less that of the `word_features`."""
    best_lead: Estimate
    """The same lead for each emotion's first pick alone."""


@dataclass(frozen=True)
class Exclusivity:
    """How many emotions surely have an exclusive feature, and how many surely lack one."""

    repeated: int
    """Emotions whose likeliest exclusive feature is exclusive again on test topics, and beyond chance."""
    ruled_out: int
    """Emotions with no exclusive feature, though there was the power to find one that fires in half their stories."""


class Selector:
    """Picks each emotion's `top` best features on seen topics, by the AUROC of their mean over a story."""

    def __init__(self, means: ByStory, dataset: Dataset, top: int) -> None:
        self.means = means
        self.dataset = dataset
        self.top = top
        self.n_emotions = len(dataset.emotions.names)
        self.seen = dataset.rows("train", "validation")
        self.unseen = dataset.rows("test")
        self.seen_ranks = stats.rankdata(means[self.seen], axis=0).astype(np.float32)
        self.unseen_ranks = stats.rankdata(means[self.unseen], axis=0).astype(np.float32)

    def select(self, labels: Labels) -> Selection:
        """Pick the features for these labels of the stories, which may be shuffled ones."""
        seen_auroc = auroc_from_ranks(self.seen_ranks, labels[self.seen], self.n_emotions)
        unseen_auroc = auroc_from_ranks(self.unseen_ranks, labels[self.unseen], self.n_emotions)
        best = np.argsort(-seen_auroc, axis=1, kind="stable")[:, : self.top]
        return Selection(best, np.take_along_axis(seen_auroc, best, 1), np.take_along_axis(unseen_auroc, best, 1))

    def placements(self) -> Float[np.ndarray, "story top"]:
        """Return the share of other emotions' stories below each test story, on each feature picked for its emotion."""
        labels = self.dataset.labels[self.unseen]
        picked = self.select(self.dataset.labels).latents
        shares = np.empty((len(labels), picked.shape[1]))
        for emotion, latents in enumerate(picked):
            is_own = labels == emotion
            shares[is_own] = placements(self.unseen_ranks[:, latents], is_own)
        return shares

    def beyond(self, words: ByStory) -> BeyondWords:
        """Compare the picked latents with the same choice among features of the words alone."""
        by_latents = self.placements()
        by_words = Selector(words, self.dataset, self.top).placements()
        labels = self.dataset.labels[self.unseen]
        units = self.dataset.split.units[self.unseen]
        weights = 1 / np.bincount(labels)[labels]  # each emotion counts equally, however many stories it has

        def mean(values: Float[np.ndarray, " story"]) -> Estimate:
            estimate = statistics.jackknife(lambda rows: np.average(values[rows], weights=weights[rows]), units)
            return Estimate(estimate.value) if self.dataset.split.in_sample else estimate

        return BeyondWords(
            latents=mean(by_latents.mean(1)),
            words=mean(by_words.mean(1)),
            lead=mean(by_latents.mean(1) - by_words.mean(1)),
            best_lead=mean(by_latents[:, 0] - by_words[:, 0]),
        )


def exclusivity(peaks: ByStory, dataset: Dataset) -> Exclusivity:
    """Test, for each emotion, whether some feature fires for it alone.

    An emotion's candidate is the feature that fires in most of its seen stories and in no other's. Its p is the chance
    that as many test stories, drawn at random, would all be of that emotion.
    """
    n_emotions = len(dataset.emotions.names)
    emotions = np.arange(n_emotions)
    members = (dataset.labels == emotions[:, None]).astype(np.float32)

    # The number of each emotion's stories in which each latent fires.
    seen_firings = (members * dataset.rows("train", "validation")) @ (peaks > 0)
    unseen_firings = (members * dataset.rows("test")) @ (peaks > 0)

    candidates = (seen_firings * exclusive(seen_firings)).argmax(1)
    is_exclusive_again = exclusive(seen_firings) & exclusive(unseen_firings)
    hits = (unseen_firings * is_exclusive_again)[emotions, candidates]
    test_sizes = members @ dataset.rows("test")
    p = np.where(hits > 0, stats.hypergeom.pmf(hits, test_sizes.sum(), test_sizes, hits), 1)
    is_repeated = p < statistics.ALPHA

    has_exclusive = exclusive(seen_firings + unseen_firings).any(1)
    chance_to_miss = 0.5 ** members.sum(1)  # that a feature which fires in half of such stories fired in none
    is_ruled_out = ~has_exclusive & (chance_to_miss < statistics.ALPHA / n_emotions)
    return Exclusivity(int(is_repeated.sum()), int(is_ruled_out.sum()))


def against_shuffles(selector: Selector, peaks: ByStory) -> dict[str, Count]:
    """Return each way to count an emotion's features, beside what it gives when labels are shuffled within each topic.

    A count whose name ends in `again` takes only what holds on seen stories and again on unseen ones.
    """
    seen_peaks = peaks[selector.seen]
    unseen_peaks = peaks[selector.unseen]

    def counts(labels: Labels) -> dict[str, int]:
        seen = peaks_by_emotion(seen_peaks, labels[selector.seen], selector.n_emotions)
        unseen = peaks_by_emotion(unseen_peaks, labels[selector.unseen], selector.n_emotions)
        everywhere = np.maximum(seen, unseen)
        is_exclusive_again = exclusive(seen) & exclusive(unseen)
        return {
            "exclusive": int(exclusive(everywhere).sum()),
            "exclusive_again": int(is_exclusive_again.sum()),
            "emotions_with_exclusive_again": int(is_exclusive_again.any(1).sum()),
            "signature": int(signature(everywhere).sum()),
            "signature_again": int((signature(seen) & signature(unseen)).sum()),
            "confirmed": int(selector.select(labels).confirmed.sum()),
        }

    dataset = selector.dataset
    generator = np.random.default_rng(dataset.seed)
    groups = _shuffling_groups(dataset)
    null_counts = [counts(_shuffled_within(groups, dataset.labels, generator)) for _ in range(SHUFFLES)]

    compared: dict[str, Count] = {}
    for name, observed in counts(dataset.labels).items():
        by_chance = np.array([shuffled[name] for shuffled in null_counts])
        low, high = np.percentile(by_chance, [2.5, 97.5])
        chance = Estimate(by_chance.mean(), low, high)
        compared[name] = Count(observed, chance, statistics.permutation_p(observed, by_chance))
    return compared


def _shuffling_groups(dataset: Dataset) -> Int[np.ndarray, " story"]:
    """Return the group within which each story's label is shuffled: its topic, or −1 if it has no label.

    Topics that mix no emotions cannot be shuffled. If the average topic has under two, the split's parts are used.
    """
    units = dataset.split.units
    is_labelled = dataset.labels >= 0
    topic_emotion_pairs = set(zip(units[is_labelled], dataset.labels[is_labelled], strict=True))
    n_topics = len(set(units[is_labelled]))
    if len(topic_emotion_pairs) < 2 * n_topics:
        _, units = np.unique(dataset.split.parts, return_inverse=True)
    return np.where(is_labelled, units, -1)


def _shuffled_within(groups: Int[np.ndarray, " story"], labels: Labels, generator: np.random.Generator) -> Labels:
    """Return the labels, permuted at random within each group."""
    by_group = np.argsort(groups, kind="stable")
    by_group_then_at_random = np.lexsort((generator.random(len(labels)), groups))
    shuffled = labels.copy()
    shuffled[by_group] = labels[by_group_then_at_random]
    return shuffled

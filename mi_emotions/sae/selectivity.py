"""Which latents belong to an emotion, by the study's measures and by tests that unseen topics can refute."""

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
CONFIRMED_AUROC = 0.8
SHUFFLES = 199
WORD_COMPONENTS = 64

ByStory = Float[np.ndarray, "story latent"]
ByEmotion = Float[np.ndarray, "emotion latent"]


def peaks_by_emotion(peaks: ByStory, labels: Labels, count: int) -> ByEmotion:
    return np.stack([peaks[labels == emotion].max(0, initial=0) for emotion in range(count)])


def exclusive(peaks: ByEmotion) -> Bool[np.ndarray, "emotion latent"]:
    """Fires for this emotion and for no other."""
    return (peaks > 0) & ((peaks > 0).sum(0) == 1)


def signature(peaks: ByEmotion) -> Bool[np.ndarray, "emotion latent"]:
    """The study's: its peak for this emotion is 1.5 times its peak for any other."""
    return (peaks > 0) & (peaks >= SIGNATURE_RATIO * np.partition(peaks, -2, axis=0)[-2])


def word_features(tokens: Sequence[Sequence[int]], d_sae: int, seed: int) -> ByStory:
    """What a model could have without understanding anything: each token's share of a story, the principal
    components of those shares with both signs, and `d_sae` random mixtures of them."""
    shares = WordCounts.token_shares(tokens).of(tokens).numpy()
    centred = shares - shares.mean(0)
    components = randomized_svd(centred, min(WORD_COMPONENTS, *centred.shape), random_state=seed)[0]
    mixtures = np.random.default_rng(seed).standard_normal((shares.shape[1], min(d_sae, MAX_WORDS)), np.float32)
    return np.hstack([shares, components, -components, shares @ mixtures])


@dataclass(frozen=True, eq=False)
class Selection:
    latents: Int[np.ndarray, "emotion top"]
    auroc: Float[np.ndarray, "emotion top"]
    test_auroc: Float[np.ndarray, "emotion top"]

    @property
    def confirmed(self) -> Bool[np.ndarray, "emotion top"]:
        return self.test_auroc >= CONFIRMED_AUROC


@dataclass(frozen=True)
class Count:
    count: int
    shuffled: Estimate
    """The mean with shuffled labels, and the range that holds 95% of those counts."""
    p: float


@dataclass(frozen=True)
class BeyondWords:
    """Mean AUROC on test topics of the features picked for each emotion, with intervals over those topics."""

    latents: Estimate
    words: Estimate
    lead: Estimate
    best_lead: Estimate
    """Of each emotion's first pick alone."""


@dataclass(frozen=True)
class Exclusivity:
    repeated: int
    """Emotions whose likeliest exclusive feature is exclusive again on test topics, and beyond chance."""
    ruled_out: int
    """Emotions with no exclusive feature, and stories enough to have met one that fires in half of them."""


class Selector:
    """Picks each emotion's best features on seen topics, by the AUROC of their mean over a story."""

    def __init__(self, means: ByStory, dataset: Dataset, top: int) -> None:
        self.means, self.dataset, self.top, self.count = means, dataset, top, len(dataset.emotions.names)
        self.seen, self.unseen = dataset.rows("train", "validation"), dataset.rows("test")
        self.ranks = [stats.rankdata(means[rows], axis=0).astype(np.float32) for rows in (self.seen, self.unseen)]

    def select(self, labels: Labels) -> Selection:
        seen, unseen = (
            auroc_from_ranks(ranks, labels[rows], self.count)
            for ranks, rows in zip(self.ranks, (self.seen, self.unseen), strict=True)
        )
        best = np.argsort(-seen, axis=1, kind="stable")[:, : self.top]
        return Selection(best, np.take_along_axis(seen, best, 1), np.take_along_axis(unseen, best, 1))

    def placements(self) -> Float[np.ndarray, "story top"]:
        """For each test story and feature picked for its emotion, the share of other emotions' stories below it."""
        labels, picked = self.dataset.labels[self.unseen], self.select(self.dataset.labels).latents
        shares = np.empty((len(labels), picked.shape[1]))
        for emotion, latents in enumerate(picked):
            is_own = labels == emotion
            shares[is_own] = placements(self.ranks[1][:, latents], is_own)
        return shares

    def beyond(self, words: ByStory) -> BeyondWords:
        """Against the same choice among features of the words alone."""
        ours, theirs = self.placements(), Selector(words, self.dataset, self.top).placements()
        labels, units = self.dataset.labels[self.unseen], self.dataset.split.units[self.unseen]
        weights = 1 / np.bincount(labels)[labels]

        def mean(x: Float[np.ndarray, " story"]) -> Estimate:
            found = statistics.jackknife(lambda rows: np.average(x[rows], weights=weights[rows]), units)
            return Estimate(found.value) if self.dataset.split.in_sample else found

        return BeyondWords(
            *map(mean, (ours.mean(1), theirs.mean(1), ours.mean(1) - theirs.mean(1), ours[:, 0] - theirs[:, 0]))
        )


def exclusivity(peaks: ByStory, dataset: Dataset) -> Exclusivity:
    """An emotion's candidate is the feature that fires in most of its seen stories and in no other's. Its p is the
    chance that as many test stories, drawn at random, would all be of that emotion."""
    members = (dataset.labels == np.arange(len(dataset.emotions.names))[:, None]).astype(np.float32)
    seen, unseen = ((members * dataset.rows(*parts)) @ (peaks > 0) for parts in (("train", "validation"), ("test",)))
    candidates, emotions = (seen * exclusive(seen)).argmax(1), np.arange(len(members))
    hits = (unseen * (exclusive(seen) & exclusive(unseen)))[emotions, candidates]
    sizes = members @ dataset.rows("test")
    p = np.where(hits > 0, stats.hypergeom.pmf(hits, sizes.sum(), sizes, hits), 1)
    lacking = ~exclusive(seen + unseen).any(1) & (0.5 ** members.sum(1) < statistics.ALPHA / len(members))
    return Exclusivity(int((p < statistics.ALPHA).sum()), int(lacking.sum()))


def against_shuffles(selector: Selector, peaks: ByStory) -> dict[str, Count]:
    """Each way to count an emotion's features, beside what it gives when labels are shuffled within each topic."""
    dataset, parts = selector.dataset, (selector.seen, selector.unseen)
    by_part = [peaks[rows] for rows in parts]

    def counts(labels: Labels) -> dict[str, int]:
        seen, unseen = (
            peaks_by_emotion(x, labels[rows], selector.count) for x, rows in zip(by_part, parts, strict=True)
        )
        everywhere, again = np.maximum(seen, unseen), exclusive(seen) & exclusive(unseen)
        return {
            "exclusive": int(exclusive(everywhere).sum()),
            "exclusive_again": int(again.sum()),
            "emotions_with_exclusive_again": int(again.any(1).sum()),
            "signature": int(signature(everywhere).sum()),
            "signature_again": int((signature(seen) & signature(unseen)).sum()),
            "confirmed": int(selector.select(labels).confirmed.sum()),
        }

    labels, units, random = dataset.labels, dataset.split.units, np.random.default_rng(dataset.seed)
    labelled = labels >= 0
    if len(set(zip(units[labelled], labels[labelled], strict=True))) < 2 * len(set(units[labelled])):
        units = np.unique(dataset.split.parts, return_inverse=True)[1]  # topics that mix no emotions cannot be shuffled
    groups, null = np.where(labelled, units, -1), []
    for _ in range(SHUFFLES):
        shuffled = labels.copy()
        shuffled[np.argsort(groups, kind="stable")] = labels[np.lexsort((random.random(len(labels)), groups))]
        null.append(counts(shuffled))
    found = {}
    for name, observed in counts(labels).items():
        by_chance = np.array([one[name] for one in null])
        chance = Estimate(by_chance.mean(), *np.percentile(by_chance, [2.5, 97.5]))
        found[name] = Count(observed, chance, statistics.permutation_p(observed, by_chance))
    return found

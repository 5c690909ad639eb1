"""Which latents belong to an emotion, by the study's measures and by one that unseen topics can refute."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import stats

from mi_emotions.methods import statistics
from mi_emotions.methods.plane import Design

SIGNATURE_RATIO = 1.5
CONFIRMED_AUROC = 0.8
SHUFFLES = 199

Labels = Int[np.ndarray, " story"]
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


def auroc(ranks: ByStory, labels: Labels, count: int) -> ByEmotion:
    """How often a story of the emotion outranks a story of another."""
    members = (labels == np.arange(count)[:, None]).astype(ranks.dtype)
    inside = members.sum(1, keepdims=True)
    return (members @ ranks - inside * (inside + 1) / 2) / np.maximum(inside * (len(labels) - inside), 1)


@dataclass(frozen=True, eq=False)
class Selection:
    latents: Int[np.ndarray, "emotion top"]
    auroc: Float[np.ndarray, "emotion top"]
    test_auroc: Float[np.ndarray, "emotion top"]

    @property
    def confirmed(self) -> Bool[np.ndarray, "emotion top"]:
        return self.test_auroc >= CONFIRMED_AUROC


class Selectivity:
    def __init__(self, means: ByStory, peaks: ByStory, design: Design, top: int) -> None:
        self.design, self.peaks, self.top, self.count = design, peaks, top, len(design.emotions.names)
        self.seen, self.unseen = design.rows("train", "validation"), design.rows("test")
        self.ranks = [stats.rankdata(means[rows], axis=0).astype(np.float32) for rows in (self.seen, self.unseen)]

    def select(self, labels: Labels) -> Selection:
        """Each emotion's best latents by AUROC of their mean over a story, and the same on test topics."""
        seen, unseen = (
            auroc(ranks, labels[rows], self.count)
            for ranks, rows in zip(self.ranks, (self.seen, self.unseen), strict=True)
        )
        best = np.argsort(-seen, axis=1, kind="stable")[:, : self.top]
        return Selection(best, np.take_along_axis(seen, best, 1), np.take_along_axis(unseen, best, 1))

    def counts(self, labels: Labels) -> dict[str, int]:
        everywhere = peaks_by_emotion(self.peaks, labels, self.count)
        seen, unseen = (
            peaks_by_emotion(self.peaks[rows], labels[rows], self.count) for rows in (self.seen, self.unseen)
        )
        return {
            "exclusive": int(exclusive(everywhere).sum()),
            "exclusive_again": int((exclusive(seen) & exclusive(unseen)).sum()),
            "emotions_with_exclusive_again": int((exclusive(seen) & exclusive(unseen)).any(1).sum()),
            "signature": int(signature(everywhere).sum()),
            "signature_again": int((signature(seen) & signature(unseen)).sum()),
            "confirmed": int(self.select(labels).confirmed.sum()),
        }

    def against_shuffles(self) -> dict[str, dict[str, Any]]:
        """Each count beside what it is when labels are shuffled among the stories of each topic."""
        labels, random = self.design.labels, np.random.default_rng(self.design.seed)
        split, told = self.design.split, labels >= 0
        units = split.units
        if len(set(zip(units[told], labels[told], strict=True))) < 2 * len(set(units[told])):
            units = np.unique(split.parts, return_inverse=True)[1]  # topics that mix no emotions cannot be shuffled
        groups = np.where(told, units, -1)
        null = []
        for _ in range(SHUFFLES):
            shuffled = labels.copy()
            shuffled[np.argsort(groups, kind="stable")] = labels[np.lexsort((random.random(len(labels)), groups))]
            null.append(self.counts(shuffled))
        figures = {}
        for name, observed in self.counts(labels).items():
            by_chance = np.array([counts[name] for counts in null])
            chance = statistics.Estimate(by_chance.mean(), *np.percentile(by_chance, [2.5, 97.5]))
            figures[name] = {"count": observed, "shuffled": chance, "p": statistics.permutation_p(observed, by_chance)}
        return figures

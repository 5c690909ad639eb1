"""Is there a circumplex? Choose a layer without the test topics, then judge it on them against a null."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from scipy.spatial import procrustes
from torch import Tensor

from mi_emotions.methods import statistics
from mi_emotions.methods.geometry import POLES, Cloud, Emotions, group_means, name_components
from mi_emotions.methods.splits import Split
from mi_emotions.methods.statistics import Estimate, Outcome, pearson

MIN_R = 0.5
"""A circumplex needs both axes to correlate with human ratings above this."""
PERMUTATIONS = 999

Points = Float[np.ndarray, "story 2"]


@dataclass(frozen=True, eq=False)
class Design:
    """Which emotion each story has, which part of the split it is in, and how axes are fitted."""

    emotions: Emotions
    labels: Int[np.ndarray, " story"]
    split: Split
    rescale: bool = True
    seed: int = 0

    def rows(self, *parts: str) -> Bool[np.ndarray, " story"]:
        return self.split.mask(*parts) & (self.labels >= 0)

    def cloud(self, x: Float[Tensor, "story width"], *parts: str, neutral: Tensor | None = None) -> Cloud:
        return Cloud(x[self.rows(*parts)], self.labels[self.rows(*parts)], self.emotions, self.rescale, neutral)

    def means(
        self, points: Float[np.ndarray, "row n"], labels: Int[np.ndarray, " row"]
    ) -> Float[np.ndarray, "emotion n"]:
        return group_means(torch.from_numpy(points), labels, len(self.emotions.names)).numpy()

    def agreement(self, coordinates: Float[np.ndarray, "... emotion 2"]) -> Float[np.ndarray, "... 2"]:
        """Each axis's correlation with the human ratings, over the emotions that are rated."""
        rated = self.emotions.rated
        if not rated.any():
            return np.full((*coordinates.shape[:-2], 2), np.nan)
        return pearson(coordinates[..., rated, :].swapaxes(-1, -2), self.emotions.ratings[rated].T)

    def on_test(self, statistic: Callable[[Float[np.ndarray, "emotion 2"]], float], points: Points) -> Estimate:
        """A statistic of the test stories' mean by emotion, with an interval over test topics."""
        labels, units = self.labels[self.rows("test")], self.split.units[self.rows("test")]
        found = statistics.bootstrap(lambda rows: statistic(self.means(points[rows], labels[rows])), units, self.seed)
        return Estimate(found.value) if self.split.in_sample else found

    def correlations(self, points: Points) -> tuple[Estimate, Estimate]:
        valence, arousal = (self.on_test(lambda m, axis=axis: self.agreement(m)[axis], points) for axis in (0, 1))
        return valence, arousal

    def plane_fit(self, coordinates: Float[np.ndarray, "emotion 2"]) -> float:
        """The share of the human plane's variance that the best rotation and scale of this one explains."""
        ours = coordinates[self.emotions.rated]
        if not len(ours) or not np.isfinite(ours).all() or not np.ptp(ours, axis=0).any():
            return np.nan
        return 1 - procrustes(self.emotions.ratings[self.emotions.rated], ours)[2]


@dataclass(frozen=True, eq=False)
class Transfer:
    """Principal components fitted on some topics and applied to others, at every layer."""

    fitted_on: Float[np.ndarray, "layer emotion component"]
    stories: Float[np.ndarray, "layer story component"]
    unseen: Float[np.ndarray, "layer emotion component"]
    correct: Bool[np.ndarray, "layer story"]

    def named(self, emotions: Emotions, order: np.ndarray | slice = np.s_[:]) -> Float[np.ndarray, "layer emotion 2"]:
        """`order` hands each emotion's name and rating to another emotion's stories."""
        return self.unseen[:, order] @ name_components(self.fitted_on[:, order], emotions.poles)


@dataclass(frozen=True)
class Judgement:
    layer: int
    components: list[int]
    """Which principal components, counted from 1, are valence and arousal."""
    valence: Estimate
    arousal: Estimate
    procrustes: Estimate
    accuracy: Estimate
    p: float | None
    outcome: Outcome


class Survey:
    """One readout at every layer."""

    def __init__(
        self,
        read: Callable[[int], Float[Tensor, "story width"]],
        n_layers: int,
        design: Design,
        top: int,
        neutral: Callable[[int], Tensor | None] = lambda layer: None,
    ) -> None:
        """Valence and arousal are picked from the `top` components."""
        self.design = design
        trials: dict[str, list[tuple[np.ndarray, ...]]] = {"validation": [], "test": []}
        self.variance: list[list[float]] = []
        for layer in range(n_layers):
            x = read(layer)
            for part, fit_on in (("validation", ["train"]), ("test", ["train", "validation"])):
                cloud = design.cloud(x, *fit_on, neutral=neutral(layer))
                unseen, labels = x[design.rows(part)], design.labels[design.rows(part)]
                points = cloud.coordinates(unseen, top)
                trials[part].append(
                    (cloud.own_coordinates(top), points, design.means(points, labels), cloud.accuracy(unseen, labels))
                )
                if part == "test":
                    self.variance.append(cloud.variance_explained.tolist())
        self.validation, self.test = (Transfer(*map(np.stack, zip(*trials[part], strict=True))) for part in trials)

    def best_layer(self, candidates: Sequence[int], order: np.ndarray | slice = np.s_[:]) -> int:
        """By mean correlation on validation topics, or with no ratings by accuracy."""
        merit = self.validation.correct.mean(-1)
        if self.design.emotions.rated.any():
            merit = np.nan_to_num(
                self.design.agreement(self.validation.named(self.design.emotions, order)).mean(-1), nan=-1
            )
        return candidates[int(merit[list(candidates)].argmax())]

    def judge(self, candidates: Sequence[int]) -> Judgement:
        design, layer = self.design, self.best_layer(candidates)
        selection = name_components(self.test.fitted_on[layer], design.emotions.poles)
        points = self.test.stories[layer] @ selection
        valence, arousal = design.correlations(points)
        accuracy = statistics.mean(self.test.correct[layer], design.seed, design.split.units[design.rows("test")])
        p, outcome = None, "inconclusive"
        if design.emotions.rated.any() and not design.split.in_sample:
            p = self._p(candidates)
            beats_null = "holds" if p < statistics.ALPHA else "inconclusive"
            outcome = statistics.all_of(valence.above(MIN_R), arousal.above(MIN_R), beats_null)
        components = [int(np.abs(selection[:, axis]).argmax()) + 1 for axis in range(len(POLES))]
        return Judgement(
            layer, components, valence, arousal, design.on_test(design.plane_fit, points), accuracy, p, outcome
        )

    def _p(self, candidates: Sequence[int]) -> float:
        """The null gives names and ratings to the wrong emotions, and repeats the choice of layer and components."""

        def weaker_axis(order: np.ndarray) -> float:
            coordinates = self.test.named(self.design.emotions, order)[self.best_layer(candidates, order)]
            return float(np.nan_to_num(self.design.agreement(coordinates), nan=-1).min())

        random, count = np.random.default_rng(self.design.seed), len(self.design.emotions.names)
        null = np.array([weaker_axis(random.permutation(count)) for _ in range(PERMUTATIONS)])
        return statistics.permutation_p(weaker_axis(np.arange(count)), null)

"""At what depth a model computes good news and bad, on the tokens that carry it and beyond what their words give.

Last-token patching shows when news arrives at the last token, which may be long after it was computed. So take each
pole's difference from neutral on the tokens in which a triple's texts differ. The mean product of two different
triples' differences is what could be read off unseen triples, with no bias from noise. It gives two measures.

- *Strength* divides it by the variance between triples. A pole that is merely louder has a curve of the same shape,
  but one that is computed early and restated later seems late.
- *Share* divides it by the differences' own mean square. That saturates, so restating changes little, but a louder
  pole seems earlier.

A measure's *onset* is the layer at which its gain over the embeddings reaches half of its peak. Each measure is
fooled where the other is not, so a verdict needs both to agree.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mi_emotions.methods.depth import MIN_TRIPLES, halfway
from mi_emotions.methods.geometry import group_means
from mi_emotions.methods.outliers import dimension_weights
from mi_emotions.methods.statistics import ALPHA, MAX_GROUPS, Estimate, t_quantile
from mi_emotions.models.chat import Prompt, shared_prefix

RESAMPLES = 1000
"""The number of bootstrap draws. A first crossing can jump, which a bootstrap sees and a jackknife does not."""
TAILS = (ALPHA / 2, 1 - ALPHA / 2)
"""The quantiles of the draws that are the ends of an interval."""

MEASURES = ("strength", "share")


@dataclass(frozen=True)
class Onset:
    """The onsets of good news and bad on one measure, as shares of the model's depth."""

    good: Estimate
    bad: Estimate
    difference: Estimate
    """The onset of good news less that of bad news, which is positive if bad news comes first."""


@dataclass(frozen=True)
class Onsets:
    """The onsets on both measures, and the number of triples behind them."""

    triples: int
    strength: Onset
    share: Onset
    computed: list[bool]
    """Whether good news, and then bad news, is stronger at some layer than in the embeddings."""


def differing_spans(prompts: Sequence[Prompt]) -> list[Prompt]:
    """Return each prompt cut after the tokens in which the prompts differ, with those tokens as its text.

    Where one of the prompts only lacks words, every span takes in the next token.
    """
    first_ids = prompts[0].ids
    prefix_length = min(shared_prefix(first_ids, prompt.ids) for prompt in prompts)
    suffix_length = min(shared_prefix(first_ids[::-1], prompt.ids[::-1]) for prompt in prompts)
    shortest = min(len(prompt.ids) for prompt in prompts)

    # The spans begin after the very first token, and even the shortest has a token.
    start = min(max(prefix_length, 1), shortest - 1)
    cut_length = min(suffix_length, shortest - start - 1)
    stops = [len(prompt.ids) - cut_length for prompt in prompts]
    return [Prompt(prompt.ids[:stop], start, stop) for prompt, stop in zip(prompts, stops, strict=True)]


def find_onsets(
    read: Callable[[int], Float[Tensor, "triple 3 d_model"]], n_layers: int, seed: int
) -> tuple[Onsets, Float[np.ndarray, "measure condition layer 3"]]:
    """Return the onsets, and each measure's curve over layers as a value and the two ends of its interval.

    `read` gives a layer's activations on each triple's good, bad and neutral spans. Too few triples measure nothing.
    """
    n_triples = len(read(0))
    if n_triples < MIN_TRIPLES:
        unknown = Onset(Estimate(None), Estimate(None), Estimate(None))
        return Onsets(n_triples, unknown, unknown, [False, False]), np.full((2, 2, n_layers, 3), np.nan)

    # A draw weights each group of triples by how often it was drawn. Draw 0 is the sample itself.
    n_groups = min(n_triples, MAX_GROUPS)
    resampled = np.random.default_rng(seed).multinomial(n_groups, np.full(n_groups, 1 / n_groups), RESAMPLES)
    weights = np.vstack([np.ones(n_groups), resampled])

    # The dimensions of `curves` and `gains` are measure, condition, draw and layer.
    curves = np.stack([_measures(read(layer), weights) for layer in range(n_layers)], axis=-1)
    gains = curves - curves[:, :, :, :1]
    peaks = gains.max(-1, keepdims=True)
    shares_of_peak = np.divide(gains, peaks, out=np.ones_like(gains), where=peaks > 0)
    strength_depths, share_depths = halfway(shares_of_peak) / n_layers
    strength = _onset(strength_depths)
    share = _onset(share_depths)

    t = t_quantile(n_groups, ALPHA / (2 * n_layers))  # Bonferroni's correction, since any layer may show a gain
    lowest_gains = gains[:, :, 0] - t * gains[:, :, 1:].std(2)
    gains_somewhere = (lowest_gains > 1e-6).any(-1)
    computed = gains_somewhere.all(0).tolist()

    low, high = np.quantile(curves[:, :, 1:], TAILS, axis=2)
    bands = np.stack([curves[:, :, 0], low, high], axis=-1)
    return Onsets(n_triples, strength, share, computed), bands


def _onset(depths: Float[np.ndarray, "condition draw"]) -> Onset:
    good, bad = depths
    return Onset(_bootstrap_estimate(good), _bootstrap_estimate(bad), _bootstrap_estimate(good - bad))


def _bootstrap_estimate(draws: Float[np.ndarray, " draw"]) -> Estimate:
    """Return the value of draw 0, which is the sample itself, with the percentile interval of the other draws."""
    low, high = np.quantile(draws[1:], TAILS).tolist()
    return Estimate(float(draws[0]), low, high)


def _measures(
    spans: Float[Tensor, "triple 3 d_model"], weights: Float[np.ndarray, "draw group"]
) -> Float[np.ndarray, "measure condition draw"]:
    """Return the strength and the share of good news and bad at one layer, under each draw's weights."""
    # Outliers are judged on the neutral spans, since a dimension that carries news is no outlier.
    spans = spans.double() * dimension_weights(spans[:, 2].std(0))
    n_groups = weights.shape[1]
    groups = np.arange(len(spans)) % n_groups
    differences = spans[:, :2] - spans[:, 2:]  # good and bad, each less neutral

    def weighted_sum(squares: Float[Tensor, "triple condition"]) -> Float[np.ndarray, "condition draw"]:
        return (weights @ group_means(squares, groups, n_groups).numpy()).T

    # The two measures differ only in their denominators.
    variances = (spans - spans.mean(0)).square().sum(-1).mean(-1, keepdim=True).expand(-1, 2)
    squared_differences = differences.square().sum(-1)
    denominators = np.stack([weighted_sum(variances), weighted_sum(squared_differences)]) / weights.sum(1)

    # The numerator is the mean product of two different groups' differences, so the diagonal is left out.
    group_differences = torch.stack([group_means(differences[:, pole], groups, n_groups) for pole in (0, 1)])
    products = (group_differences @ group_differences.mT).numpy() * (1 - np.eye(n_groups))
    n_pairs = np.maximum(weights.sum(1) ** 2 - np.square(weights).sum(1), 1)
    mean_products = ((weights @ products) * weights).sum(-1) / n_pairs
    return mean_products / np.maximum(denominators, 1e-30)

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
"""A first crossing can jump, which a bootstrap sees and a jackknife does not."""


MEASURES = ("strength", "share")


@dataclass(frozen=True)
class Onset:
    """As shares of the model's depth."""

    good: Estimate
    bad: Estimate
    difference: Estimate
    """Good less bad: positive if bad news comes first."""


@dataclass(frozen=True)
class Onsets:
    triples: int
    strength: Onset
    share: Onset
    computed: list[bool]
    """For good news and bad: whether it is stronger at some layer than in the embeddings."""


def differing_spans(prompts: Sequence[Prompt]) -> list[Prompt]:
    """Each prompt cut after the tokens in which the prompts differ, with those as its text. Where one of them only
    lacks words, every span takes in the next token."""
    first = prompts[0].ids
    start = min(shared_prefix(first, prompt.ids) for prompt in prompts)
    tail = min(shared_prefix(first[::-1], prompt.ids[::-1]) for prompt in prompts)
    shortest = min(len(prompt.ids) for prompt in prompts)
    start = min(max(start, 1), shortest - 1)
    stops = [len(prompt.ids) - min(tail, shortest - start - 1) for prompt in prompts]
    return [Prompt(prompt.ids[:stop], start, stop) for prompt, stop in zip(prompts, stops, strict=True)]


def find_onsets(
    read: Callable[[int], Float[Tensor, "triple 3 d_model"]], n_layers: int, seed: int
) -> tuple[Onsets, Float[np.ndarray, "measure condition layer 3"]]:
    """`read` gives a layer's good, bad and neutral spans. Also returns the curves, each with its interval."""
    triples = len(read(0))
    if triples < MIN_TRIPLES:
        unknown = Onset(*[Estimate(None)] * 3)
        return Onsets(triples, unknown, unknown, [False, False]), np.full((2, 2, n_layers, 3), np.nan)
    count = min(triples, MAX_GROUPS)
    drawn = np.random.default_rng(seed).multinomial(count, np.full(count, 1 / count), RESAMPLES)
    weights = np.vstack([np.ones(count), drawn])
    curves = np.stack([_measures(read(layer), weights) for layer in range(n_layers)], axis=-1)
    gains, tails = curves - curves[:, :, :, :1], [ALPHA / 2, 1 - ALPHA / 2]
    peaks = gains.max(-1, keepdims=True)
    strength, share = (
        Onset(*(Estimate(float(x[0]), *np.quantile(x[1:], tails).tolist()) for x in (good, bad, good - bad)))
        for good, bad in halfway(np.divide(gains, peaks, out=np.ones_like(gains), where=peaks > 0)) / n_layers
    )
    sure = gains[:, :, 0] - t_quantile(count, ALPHA / (2 * n_layers)) * gains[:, :, 1:].std(2)
    bands = np.stack([curves[:, :, 0], *np.quantile(curves[:, :, 1:], tails, axis=2)], axis=-1)
    return Onsets(triples, strength, share, (sure > 1e-6).any(-1).all(0).tolist()), bands


def _measures(
    spans: Float[Tensor, "triple 3 d_model"], weights: Float[np.ndarray, "draw group"]
) -> Float[np.ndarray, "measure condition draw"]:
    spans = spans.double() * dimension_weights(spans[:, 2].std(0))  # a dimension that carries news is no outlier
    groups, differences = np.arange(len(spans)) % weights.shape[1], spans[:, :2] - spans[:, 2:]
    squares = [
        (spans - spans.mean(0)).square().sum(-1).mean(-1, keepdim=True).expand(-1, 2),
        differences.square().sum(-1),
    ]
    scales = np.stack([(weights @ group_means(x, groups, weights.shape[1]).numpy()).T for x in squares]) / weights.sum(
        1
    )
    means = torch.stack([group_means(differences[:, pole], groups, weights.shape[1]) for pole in (0, 1)])
    products = (means @ means.mT).numpy() * (1 - np.eye(weights.shape[1]))
    pairs = np.maximum(weights.sum(1) ** 2 - np.square(weights).sum(1), 1)
    return ((weights @ products) * weights).sum(-1) / pairs / np.maximum(scales, 1e-30)

"""How alike the emotions of two models are."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Bool, Float
from scipy import stats
from torch import Tensor

from mi_emotions.methods.axes import Axes
from mi_emotions.methods.statistics import Estimate, jackknife, pearson


def _vectors(axes: Axes, emotions: Sequence[str]) -> Float[Tensor, "emotion d_model"]:
    vectors = axes.vectors[[axes.emotions.index(name) for name in emotions]]
    return vectors - vectors.mean(0)


def likeness(one: Axes, other: Axes, emotions: Sequence[str]) -> Estimate:
    """Spearman's ρ between the two models' cosines of each pair of emotions. Their widths may differ."""
    units = [torch.nn.functional.normalize(_vectors(axes, emotions) * axes.metric, dim=-1) for axes in (one, other)]
    cosines = [(unit @ unit.T).numpy() for unit in units]

    def fisher_z(kept: Bool[np.ndarray, " emotion"]) -> np.ndarray:
        pairs = np.triu(np.outer(kept, kept), 1)
        return np.arctanh(np.clip(pearson(*(stats.rankdata(table[pairs]) for table in cosines)), -1 + 1e-12, 1 - 1e-12))

    z = jackknife(fisher_z, np.arange(len(emotions)))
    return Estimate(*(None if end is None else float(np.tanh(end)) for end in (z.value, z.low, z.high)))


def movement(one: Axes, other: Axes, emotions: Sequence[str]) -> tuple[list[float], list[float]]:
    """Each emotion's cosine between two checkpoints of one shape, and how far its mean moved, in its own lengths."""
    before, after = (_vectors(axes, emotions) * one.metric for axes in (one, other))
    means = [axes.centre + axes.vectors[[axes.emotions.index(name) for name in emotions]] for axes in (one, other)]
    shifts = ((means[1] - means[0]) * one.metric).norm(dim=-1) / before.norm(dim=-1)
    return torch.cosine_similarity(before, after).tolist(), shifts.tolist()

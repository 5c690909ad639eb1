"""How alike the emotions of two models are."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Bool, Float
from scipy import stats
from torch import Tensor

from mi_emotions.methods.axes import Axes
from mi_emotions.methods.statistics import Estimate, from_fisher_z, jackknife, pearson


def _vectors(axes: Axes, emotions: Sequence[str]) -> Float[Tensor, "emotion d_model"]:
    return axes.vectors[[axes.emotions.index(name) for name in emotions]]


def _centred_vectors(axes: Axes, emotions: Sequence[str]) -> Float[Tensor, "emotion d_model"]:
    """Return the vectors of these emotions, centred on their own mean and not on that of all the model's emotions."""
    vectors = _vectors(axes, emotions)
    return vectors - vectors.mean(0)


def _cosines(axes: Axes, emotions: Sequence[str]) -> Float[np.ndarray, "emotion emotion"]:
    unit_vectors = torch.nn.functional.normalize(_centred_vectors(axes, emotions) * axes.metric, dim=-1)
    return (unit_vectors @ unit_vectors.T).numpy()


def likeness(one: Axes, other: Axes, emotions: Sequence[str]) -> Estimate:
    """Return Spearman's ρ between the two models' cosines of each pair of emotions. Their widths may differ.

    The interval is a jackknife over emotions, on Fisher's z.
    """
    cosines = _cosines(one, emotions)
    other_cosines = _cosines(other, emotions)

    def fisher_z(kept: Bool[np.ndarray, " emotion"]) -> np.ndarray:
        pairs = np.triu(np.outer(kept, kept), 1)
        rho = pearson(stats.rankdata(cosines[pairs]), stats.rankdata(other_cosines[pairs]))
        return np.arctanh(np.clip(rho, -1 + 1e-12, 1 - 1e-12))

    z = jackknife(fisher_z, np.arange(len(emotions)))
    return from_fisher_z(z)


def movement(one: Axes, other: Axes, emotions: Sequence[str]) -> tuple[list[float], list[float]]:
    """Return each emotion's cosine between two checkpoints of one shape, and how far its mean moved.

    The distance is a multiple of the length of the emotion's vector in the first checkpoint.
    """
    before = _centred_vectors(one, emotions) * one.metric
    after = _centred_vectors(other, emotions) * one.metric
    means_before = one.centre + _vectors(one, emotions)
    means_after = other.centre + _vectors(other, emotions)
    shifts = ((means_after - means_before) * one.metric).norm(dim=-1) / before.norm(dim=-1)
    return torch.cosine_similarity(before, after).tolist(), shifts.tolist()

"""How good an SAE is on texts that it was not trained on, beside PCA with as many components as it has active."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from pydantic import BaseModel
from torch import Tensor

from mi_emotions.methods import statistics
from mi_emotions.methods.outliers import ordinary_tokens
from mi_emotions.methods.statistics import Estimate
from mi_emotions.models.backend import Rows
from mi_emotions.models.chat import Prompt
from mi_emotions.models.model import Model
from mi_emotions.sae.dictionary import Dictionary
from mi_emotions.sae.tokens import SHARD_TEXTS, Moments, Tokens
from mi_emotions.store import Store, Tensors, chunks, gather

Reconstruct = Callable[[Rows], Rows]


class Reconstruction(BaseModel):
    mse: float | None
    explained_variance: Estimate
    explained_variance_standardised: Estimate
    loss_recovered: Estimate


class Quality(BaseModel):
    test_tokens: int
    l0: float
    firings_per_latent: float
    dead: float
    pca_components: int
    largest_dimension_share: float | None
    sae: Reconstruction
    pca: Reconstruction
    lead_over_pca: Estimate
    loss_at_stake: Estimate = Estimate(None)


def grade(
    model: Model,
    dictionary: Dictionary,
    moments: Moments,
    prompts: Sequence[Prompt],
    tokens: Tokens,
    units: np.ndarray,
    store: Store,
) -> Quality:
    """`moments` are of the training tokens, and `tokens` of `prompts`. Intervals are over `units`."""
    fired, active, count = torch.zeros(dictionary.d_sae, dtype=torch.bool), 0, 0
    for h in tokens:
        on = dictionary.encode(h) > 0
        fired, active, count = fired | on.any(0), active + int(on.sum()), count + len(h)
    components = min(getattr(dictionary.sae.cfg, "k", 0) or max(round(active / count), 1), model.d_model)
    basis = torch.linalg.eigh(moments.covariance).eigenvectors[:, -components:]
    methods: list[Reconstruct] = [
        dictionary.reconstruct,
        partial(_project, moments.mean, basis),
        moments.mean.expand_as,
    ]
    errors = np.array([[_errors(h, method(h), moments) for method in methods] for h, _ in tokens.by_text()])
    splice = partial(_losses, model, dictionary.layer, methods)
    shards = store.shards("spliced", splice, chunks(prompts, SHARD_TEXTS), "Splicing the SAE in")
    losses = gather(shards, "losses").double().numpy()

    return Quality(
        test_tokens=count,
        l0=active / count,
        firings_per_latent=active / dictionary.d_sae,
        dead=float((~fired).float().mean()),
        pca_components=components,
        largest_dimension_share=float(moments.spread.square().max() / moments.spread.square().sum()),
        **compare(errors, losses, units, count * model.d_model),
    )


def compare(
    errors: Float[np.ndarray, "text method 2"], losses: Float[np.ndarray, "text 4"], units: np.ndarray, cells: int
) -> dict[str, Any]:
    """The methods are the SAE, PCA and the mean. `errors` are raw and standardised, summed over each text's `cells`.
    `losses` are of the untouched model, and then with each method."""

    def ratio(part: Float[np.ndarray, " text"], whole: Float[np.ndarray, " text"]) -> Estimate:
        return statistics.jackknife(lambda rows: part[rows].sum() / whole[rows].sum(), units)

    raw, standardised, at_stake = errors[..., 0].T, errors[..., 1].T, losses[:, 3] - losses[:, 0]
    card: dict[str, Any] = {
        name: {
            "mse": raw[at].sum() / cells,
            "explained_variance": ratio(raw[2] - raw[at], raw[2]),
            "explained_variance_standardised": ratio(standardised[2] - standardised[at], standardised[2]),
            "loss_recovered": ratio(losses[:, 3] - losses[:, at + 1], at_stake),
        }
        for at, name in enumerate(("sae", "pca"))
    }
    return card | {
        "lead_over_pca": ratio(losses[:, 2] - losses[:, 1], at_stake),
        "loss_at_stake": statistics.mean(at_stake, units),
    }


def _project(mean: Float[Tensor, " d_model"], basis: Float[Tensor, "d_model component"], h: Rows) -> Rows:
    """The reconstruction by these principal components."""
    return (h - mean) @ basis @ basis.T + mean


def _errors(h: Rows, reconstructed: Rows, moments: Moments) -> tuple[float, float]:
    by_dimension = (reconstructed - h).square().sum(0)
    varying = moments.spread > 0
    return float(by_dimension.sum()), float((by_dimension[varying] / moments.spread[varying].square()).sum())


def _losses(model: Model, layer: int, methods: Sequence[Reconstruct], prompts: Sequence[Prompt]) -> Tensors:
    """Each text's summed next-token loss: untouched, then with each method's reconstruction in place."""

    def splice(method: Reconstruct, h: Rows, *_: object) -> Rows:
        raw = h.float().cpu()
        return method(raw).where(ordinary_tokens(raw)[:, None], raw).to(h) if len(h) else h

    losses = torch.zeros(len(prompts), 1 + len(methods))
    for at, changes in enumerate([{}, *({layer: partial(splice, method)} for method in methods)]):
        losses[:, at] = torch.stack([loss.sum() for loss in model.losses(prompts, changes)]).cpu()
    return {"losses": losses}

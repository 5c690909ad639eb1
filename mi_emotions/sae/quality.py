"""How good an SAE is on texts that it was not trained on, beside PCA with as many components as it has active."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float

from mi_emotions.methods import statistics
from mi_emotions.methods.outliers import ordinary_tokens
from mi_emotions.models.backend import Rows
from mi_emotions.models.chat import Prompt
from mi_emotions.models.model import Model
from mi_emotions.sae.dictionary import Dictionary
from mi_emotions.sae.tokens import SHARD_TEXTS, Moments, Tokens
from mi_emotions.store import Store, Tensors, chunks, gather

Reconstruct = Callable[[Rows], Rows]


def grade(
    model: Model,
    dictionary: Dictionary,
    moments: Moments,
    prompts: Sequence[Prompt],
    tokens: Tokens,
    units: np.ndarray,
    store: Store,
    seed: int,
) -> dict[str, Any]:
    """`moments` are of the training tokens, and `tokens` of `prompts`. Intervals resample `units`."""
    fired, active, count = torch.zeros(dictionary.width, dtype=torch.bool), 0, 0
    for h in tokens:
        on = dictionary.encode(h) > 0
        fired, active, count = fired | on.any(0), active + int(on.sum()), count + len(h)
    components = min(getattr(dictionary.sae.cfg, "k", 0) or max(round(active / count), 1), model.width)
    basis = torch.linalg.eigh(moments.covariance).eigenvectors[:, -components:]
    methods: dict[str, Reconstruct] = {
        "sae": dictionary.reconstruct,
        "pca": lambda h: (h - moments.mean) @ basis @ basis.T + moments.mean,
        "mean": lambda h: moments.mean.expand_as(h),
    }
    errors = np.array([[_errors(h, method(h), moments) for method in methods.values()] for h, _ in tokens.by_text()])
    key = (model.key(), dictionary.layer, dictionary.sae.state_dict(), str(dictionary.sae.cfg), basis, moments.mean)
    compute = partial(_losses, model, dictionary.layer, list(methods.values()))
    losses = (
        gather(store.map("spliced", key, chunks(prompts, SHARD_TEXTS), compute, "Splicing the SAE in"), "losses")
        .double()
        .numpy()
    )

    def share(lost: Float[np.ndarray, " text"], by_mean: Float[np.ndarray, " text"]) -> statistics.Estimate:
        return statistics.bootstrap(lambda rows: 1 - lost[rows].sum() / by_mean[rows].sum(), units, seed)

    card: dict[str, Any] = {
        "test_tokens": count,
        "l0": active / count,
        "firings_per_latent": active / dictionary.width,
        "dead": float((~fired).float().mean()),
        "pca_components": components,
    }
    for at, name in enumerate(("sae", "pca")):
        card[name] = {
            "mse": errors[:, at, 0].sum() / (count * model.width),
            "explained_variance": share(errors[:, at, 0], errors[:, 2, 0]),
            "explained_variance_standardised": share(errors[:, at, 1], errors[:, 2, 1]),
            "loss_recovered": share(losses[:, at + 1] - losses[:, 0], losses[:, 3] - losses[:, 0]),
        }
    card["lead_over_pca"] = statistics.bootstrap(
        lambda rows: (losses[rows, 2] - losses[rows, 1]).sum() / (losses[rows, 3] - losses[rows, 0]).sum(), units, seed
    )
    card["largest_dimension_share"] = float(moments.spread.square().max() / moments.spread.square().sum())
    return card


def _errors(h: Rows, reconstructed: Rows, moments: Moments) -> tuple[float, float]:
    by_dimension = (reconstructed - h).square().sum(0)
    varying = moments.spread > 0
    return float(by_dimension.sum()), float((by_dimension[varying] / moments.spread[varying].square()).sum())


def _losses(model: Model, layer: int, methods: Sequence[Reconstruct], prompts: Sequence[Prompt]) -> Tensors:
    """Each text's summed next-token loss: untouched, then with each method's reconstruction in place."""

    def splice(method: Reconstruct, h: Rows) -> Rows:
        raw = h.float().cpu()
        return method(raw).where(ordinary_tokens(raw)[:, None], raw).to(h) if len(h) else h

    losses = torch.zeros(len(prompts), 1 + len(methods))
    for at, changes in enumerate([{}, *({layer: partial(splice, method)} for method in methods)]):
        losses[:, at] = torch.stack([loss.sum() for loss in model.losses(prompts, changes)]).cpu()
    return {"losses": losses}

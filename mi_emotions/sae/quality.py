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
from mi_emotions.methods.outliers import typical_tokens
from mi_emotions.methods.splits import IN_SAMPLE
from mi_emotions.methods.statistics import Estimate
from mi_emotions.methods.verdicts import Outcome, Verdict, all_of
from mi_emotions.models.backend import Activations
from mi_emotions.models.chat import Prompt
from mi_emotions.models.hook_sites import HookSite
from mi_emotions.models.model import Model
from mi_emotions.sae.dictionary import Dictionary
from mi_emotions.sae.tokens import SHARD_TEXTS, Moments, Tokens
from mi_emotions.store import Store, Tensors, chunks, gather

MIN_RECOVERED = 0.85
MAX_DEAD = 0.10
FAIR_FIRINGS = 20
"""How often the average latent must fire on the test tokens before a silent one counts as dead."""
MEASURES = {
    "loss_recovered": "Next-token loss recovered, against mean-ablation",
    "explained_variance": "Variance explained",
    "explained_variance_standardised": "Variance explained, dimensions standardised",
}
"""The title of each measure of a `Reconstruction`, as a report and a model card give it."""

Reconstruct = Callable[[Activations], Activations]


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


def _project(mean: Float[Tensor, " d_model"], basis: Float[Tensor, "d_model component"], h: Activations) -> Activations:
    """The reconstruction by these principal components."""
    return (h - mean) @ basis @ basis.T + mean


def _errors(h: Activations, reconstructed: Activations, moments: Moments) -> tuple[float, float]:
    by_dimension = (reconstructed - h).square().sum(0)
    varying = moments.spread > 0
    return float(by_dimension.sum()), float((by_dimension[varying] / moments.spread[varying].square()).sum())


def _losses(model: Model, layer: int, methods: Sequence[Reconstruct], prompts: Sequence[Prompt]) -> Tensors:
    """Each text's summed next-token loss: untouched, then with each method's reconstruction in place."""

    def splice(method: Reconstruct, h: Activations, *_: object) -> Activations:
        raw = h.float().cpu()
        return method(raw).where(typical_tokens(raw)[:, None], raw).to(h) if len(h) else h

    losses = torch.zeros(len(prompts), 1 + len(methods))
    for at, changes in enumerate([{}, *({HookSite(layer): partial(splice, method)} for method in methods)]):
        losses[:, at] = torch.stack([loss.sum() for loss in model.losses(prompts, changes)]).cpu()
    return {"losses": losses}


def quality_verdict(card: Quality, in_sample: bool, ours: bool = True) -> Verdict:
    """A silent latent may not be dead if it was trained on other text, or had few chances to fire."""
    sae, pca = card.sae, card.pca
    alive: Outcome = "holds"
    if card.dead >= MAX_DEAD:
        alive = "does not hold" if ours and card.firings_per_latent >= FAIR_FIRINGS else "inconclusive"
    outcome = all_of(sae.loss_recovered.above(MIN_RECOVERED), card.lead_over_pca.above(0), alive)
    return (
        Verdict(
            claim="The SAE is a faithful stand-in for the layer",
            verdict=outcome,
            evidence=f"{'In-sample' if in_sample else 'On unseen topics'} it recovers {sae.loss_recovered:.1%} of "
            f"next-token loss (PCA with {card.pca_components} components: {pca.loss_recovered:.1%}) and explains "
            f"{sae.explained_variance_standardised:.0%} of standardised variance; {card.dead:.1%} of latents "
            "never fire there.",
            rule=f"Holds if the interval of loss recovered lies above {MIN_RECOVERED:.0%} and above PCA's, and under "
            f"{MAX_DEAD:.0%} of latents are dead. Does not hold if any of the three clearly fails. Either needs a loss "
            "that surely rises when the layer is replaced by its mean.",
        )
        .requiring(not in_sample, IN_SAMPLE)
        .requiring(
            card.loss_at_stake.exceeds(0),
            "Replacing the layer by its mean costs no sure loss, so there is none to recover.",
        )
    )

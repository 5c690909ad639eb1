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
"""A faithful SAE recovers more than this share of the next-token loss that mean-ablation costs."""
MAX_DEAD = 0.10
"""A faithful SAE has under this share of dead latents."""
FAIR_FIRINGS = 20
"""How often the average latent must fire on the test tokens before a silent one counts as dead."""
MEASURES = {
    "loss_recovered": "Next-token loss recovered, against mean-ablation",
    "explained_variance": "Variance explained",
    "explained_variance_standardised": "Variance explained, dimensions standardised",
}
"""The title of each measure of a `Reconstruction`, as a report and a model card give it."""

Reconstruct = Callable[[Activations], Activations]
ByText = Float[np.ndarray, " text"]


class Reconstruction(BaseModel):
    """How well one method, the SAE or PCA, stands in for the layer. `MEASURES` has the titles of the estimates."""

    mse: float | None
    explained_variance: Estimate
    explained_variance_standardised: Estimate
    loss_recovered: Estimate


class Quality(BaseModel):
    """An SAE's quality on the test tokens."""

    test_tokens: int
    l0: float
    """The mean number of active latents on a token."""
    firings_per_latent: float
    dead: float
    """The share of latents that never fire on the test tokens."""
    pca_components: int
    largest_dimension_share: float | None
    """The share of the training tokens' variance that lies in their largest dimension."""
    sae: Reconstruction
    pca: Reconstruction
    lead_over_pca: Estimate
    """The SAE's share of loss recovered, less PCA's."""
    loss_at_stake: Estimate = Estimate(None)
    """How much a text's summed next-token loss rises when the layer is replaced by its mean."""


def grade(
    model: Model,
    dictionary: Dictionary,
    moments: Moments,
    prompts: Sequence[Prompt],
    tokens: Tokens,
    units: np.ndarray,
    store: Store,
) -> Quality:
    """Measure an SAE, PCA and the mean by their reconstruction error, and by the model's loss with each spliced in.

    `moments` are those of the training tokens, and `tokens` those of the test `prompts`. Intervals are over `units`,
    which has each prompt's group.
    """
    ever_fired = torch.zeros(dictionary.d_sae, dtype=torch.bool)
    n_firings = 0
    n_tokens = 0
    for activations in tokens:
        is_active = dictionary.encode(activations) > 0
        ever_fired = ever_fired | is_active.any(0)
        n_firings += int(is_active.sum())
        n_tokens += len(activations)

    n_active = getattr(dictionary.sae.cfg, "k", 0)
    if not n_active:  # only a top-k SAE has a fixed number
        n_active = max(round(n_firings / n_tokens), 1)
    n_components = min(n_active, model.d_model)
    basis = torch.linalg.eigh(moments.covariance).eigenvectors[:, -n_components:]
    methods: list[Reconstruct] = [
        dictionary.reconstruct,
        partial(_project, moments.mean, basis),
        moments.mean.expand_as,
    ]

    errors = []
    for activations, _ in tokens.by_text():
        errors.append([_errors(activations, method(activations), moments) for method in methods])
    measure_losses = partial(_losses, model, dictionary.layer, methods)
    shards = store.shards("spliced", measure_losses, chunks(prompts, SHARD_TEXTS), "Splicing the SAE in")
    losses = gather(shards, "losses").double().numpy()

    variances = moments.spread.square()
    return Quality(
        test_tokens=n_tokens,
        l0=n_firings / n_tokens,
        firings_per_latent=n_firings / dictionary.d_sae,
        dead=float((~ever_fired).float().mean()),
        pca_components=n_components,
        largest_dimension_share=float(variances.max() / variances.sum()),
        **compare(np.array(errors), losses, units, n_tokens * model.d_model),
    )


def compare(
    errors: Float[np.ndarray, "text method 2"], losses: Float[np.ndarray, "text 4"], units: np.ndarray, cells: int
) -> dict[str, Any]:
    """Return the fields of `Quality` that compare three methods: the SAE, PCA and the mean, in that order.

    Args:
        errors: Each text's summed squared error with each method, raw and then standardised.
        losses: Each text's next-token loss in the untouched model, and then with each method.
        units: Each text's group, for the intervals.
        cells: The number of values that were reconstructed in all: tokens times dimensions.
    """
    sae_error, pca_error, mean_error = errors[..., 0].T
    sae_standardised, pca_standardised, mean_standardised = errors[..., 1].T
    untouched_loss, sae_loss, pca_loss, mean_loss = losses.T
    at_stake = mean_loss - untouched_loss

    def ratio(part: ByText, whole: ByText) -> Estimate:
        return statistics.jackknife(lambda rows: part[rows].sum() / whole[rows].sum(), units)

    def reconstruction(error: ByText, standardised: ByText, loss: ByText) -> dict[str, Any]:
        return {
            "mse": error.sum() / cells,
            "explained_variance": ratio(mean_error - error, mean_error),
            "explained_variance_standardised": ratio(mean_standardised - standardised, mean_standardised),
            "loss_recovered": ratio(mean_loss - loss, at_stake),
        }

    return {
        "sae": reconstruction(sae_error, sae_standardised, sae_loss),
        "pca": reconstruction(pca_error, pca_standardised, pca_loss),
        "lead_over_pca": ratio(pca_loss - sae_loss, at_stake),
        "loss_at_stake": statistics.mean(at_stake, units),
    }


def _project(
    mean: Float[Tensor, " d_model"], basis: Float[Tensor, "d_model component"], activations: Activations
) -> Activations:
    """Return the reconstruction by these principal components."""
    return (activations - mean) @ basis @ basis.T + mean


def _errors(activations: Activations, reconstructed: Activations, moments: Moments) -> tuple[float, float]:
    """Return the summed squared error: raw, and with each dimension that varies divided by its variance."""
    by_dimension = (reconstructed - activations).square().sum(0)
    varies = moments.spread > 0
    standardised = by_dimension[varies] / moments.spread[varies].square()
    return float(by_dimension.sum()), float(standardised.sum())


def _losses(model: Model, layer: int, methods: Sequence[Reconstruct], prompts: Sequence[Prompt]) -> Tensors:
    """Return each text's summed next-token loss: untouched, then with each method's reconstruction in place."""

    def splice(method: Reconstruct, residuals: Activations, *_: object) -> Activations:
        """Replace the residual stream by its reconstruction, except at outsized tokens."""
        if not len(residuals):
            return residuals
        raw = residuals.float().cpu()
        return method(raw).where(typical_tokens(raw)[:, None], raw).to(residuals)

    splices = [{HookSite(layer): partial(splice, method)} for method in methods]
    losses = torch.zeros(len(prompts), 1 + len(methods))
    for column, changes in enumerate([{}, *splices]):
        losses[:, column] = torch.stack([loss.sum() for loss in model.losses(prompts, changes)]).cpu()
    return {"losses": losses}


def quality_verdict(card: Quality, in_sample: bool, ours: bool = True) -> Verdict:
    """Decide whether the SAE is faithful to its layer. `ours` says that it was trained here, on such stories.

    A silent latent may not be dead if it was trained on other text, or had few chances to fire.
    """
    sae = card.sae
    pca = card.pca
    alive: Outcome = "holds"
    if card.dead >= MAX_DEAD:
        silent_means_dead = ours and card.firings_per_latent >= FAIR_FIRINGS
        alive = "does not hold" if silent_means_dead else "inconclusive"
    outcome = all_of(sae.loss_recovered.above(MIN_RECOVERED), card.lead_over_pca.above(0), alive)
    verdict = Verdict(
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
    verdict = verdict.requiring(not in_sample, IN_SAMPLE)
    return verdict.requiring(
        card.loss_at_stake.is_surely_above(0),
        "Replacing the layer by its mean costs no sure loss, so there is none to recover.",
    )

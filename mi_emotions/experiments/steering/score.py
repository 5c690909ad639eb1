"""The steering of "Negative Before Positive": add a mean difference to neutral prompts' last token.

The outcome is the anchor score: the mean log-probability of positive anchor words as the next token, less that of
negative ones. The mean differences come from triples, each of a good-news text, a bad-news text and a neutral one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch
from einops import reduce
from jaxtyping import Float
from scipy import stats
from torch import Tensor
from torch.nn.functional import normalize

from mi_emotions.experiments.steering import STEERING
from mi_emotions.experiments.steering.result import ScoreNumbers, Shifts
from mi_emotions.framework.study import Study
from mi_emotions.materials.contrast import CONDITIONS, Contrast
from mi_emotions.methods import statistics
from mi_emotions.methods.anchors import Anchors
from mi_emotions.methods.effects import MIN_UNITS
from mi_emotions.methods.readouts import capture
from mi_emotions.methods.splits import first_uses
from mi_emotions.methods.verdicts import Verdict, all_of
from mi_emotions.models.backend import Branch
from mi_emotions.models.chat import Prompt
from mi_emotions.models.hook_sites import HookSite
from mi_emotions.models.logit_lens import logit_directions
from mi_emotions.models.model import Model
from mi_emotions.store import Store, Tensors, chunks, gather

DIRECTION_TRIPLES = 50
"""The directions are found on this many triples at most, drawn at random."""
RANDOM_DIRECTIONS = 20
REFERENCE_ALPHA = 10.0
"""The directions are compared at this strength if the sweep has it, and otherwise at the largest that it has."""
SHARES = (-0.2, -0.05, 0.05, 0.2)
"""The strengths of the layer map, as shares of the residual stream's norm."""
MIN_DIFFERENCE = 1e-5
"""A mean difference that is no more than this share of the neutral mean's norm counts as zero."""
SHARD_PROMPTS = 10

Directions = dict[str, Float[Tensor, "layer d_model"]]
"""Each named direction's vector at every layer."""


@dataclass(frozen=True, eq=False)
class ScoreIntervention:
    """A vector to add to the last token's residual stream at one layer, and how a table names it."""

    direction: str
    layer: int
    amount: float
    """The strength: α in the sweep, and a share of the residual stream's norm in the layer map."""
    vector: Float[Tensor, " d_model"]


def steer_score(
    model: Model, study: Study, store: Store
) -> tuple[ScoreNumbers, dict[str, Verdict], pd.DataFrame, pd.DataFrame, list[str]]:
    """Steer the anchor score of neutral prompts: over a sweep of α at each direction's own layer, and at every layer.

    Return the numbers, the verdicts, the table of the α sweep, the layer map and the notes.
    """
    contrast = Contrast(model, study, store)
    alphas = STEERING.of(study).alphas
    reference = REFERENCE_ALPHA if REFERENCE_ALPHA in alphas else max(map(abs, alphas))
    texts = study.neutral_texts()
    prompts = model.prompts(texts, study.system_prompt)
    is_first_use = first_uses([text] for text in texts)

    top_layers = _top_layers(contrast)
    directions = _directions(contrast, study.seed)
    random_vectors = _random_vectors(model.d_model, study.seed)

    interventions = _sweep_interventions(directions, random_vectors, top_layers, alphas, reference)
    sweep = _shifts(contrast, prompts, interventions, "alpha", "Steering the anchor score")

    norms = _last_token_norms(model, prompts, store)
    with_random = directions | {"random": random_vectors[0].expand(model.n_layers, -1)}
    layer_map = _layer_map(contrast, prompts, with_random, norms)

    counted = sweep.loc[is_first_use[sweep["prompt"]]]  # a repeated prompt counts once
    numbers = describe_sweep(counted, reference, reference / norms[top_layers["good"]])
    notes = _zero_direction_notes(directions, top_layers) + contrast.notes()
    return numbers, {"score": score_verdict(numbers)}, sweep, layer_map, notes


def _top_layers(contrast: Contrast) -> dict[str, int]:
    """Return the layer at which patching the last token has its highest signed effect, for good news and for bad.

    It is the median over the triples, on the first anchor set.
    """
    patching_effects, _ = contrast.last_token()
    by_triple = patching_effects[..., 0].argmax(-1)
    medians = np.median(by_triple, axis=0).astype(int)
    return {condition: int(layer) for condition, layer in zip(CONDITIONS, medians, strict=True)}


def _directions(contrast: Contrast, seed: int) -> Directions:
    """Return the unit directions of good news, of bad news and of the anchors' own unembedding, at every layer.

    The first two are mean differences from the neutral texts. They are zero where the last tokens do not differ yet.
    """
    model = contrast.model
    anchors = contrast.anchors
    triples = np.random.default_rng(seed).permutation(len(contrast.prompts))[:DIRECTION_TRIPLES]
    prompts = [prompt for triple in triples for prompt in contrast.prompts[triple]]
    readouts = capture(model, prompts, contrast.store, "Finding directions")
    last_tokens = torch.stack([readouts.last(layer) for layer in range(model.n_layers)])
    good, bad, neutral = reduce(last_tokens, "layer (triple text) d -> text layer d", "mean", text=3)
    floor = MIN_DIFFERENCE * neutral.norm(dim=-1, keepdim=True)

    def unit_or_zero(difference: Float[Tensor, "layer d_model"]) -> Float[Tensor, "layer d_model"]:
        differs = difference.norm(dim=-1, keepdim=True) > floor
        return normalize(difference, dim=-1) * differs

    word_directions = torch.stack([logit_directions(model, tokens).mean(0) for tokens in anchors.words.values()])
    unembedding = anchors.weights[:, 0] @ word_directions
    return {
        "good": unit_or_zero(good - neutral),
        "bad": unit_or_zero(bad - neutral),
        "unembedding": normalize(unembedding.expand_as(good), dim=-1),
    }


def _random_vectors(d_model: int, seed: int) -> Float[Tensor, "direction d_model"]:
    generator = torch.Generator().manual_seed(seed)
    return normalize(torch.randn(RANDOM_DIRECTIONS, d_model, generator=generator), dim=-1)


def _sweep_interventions(
    directions: Directions,
    random_vectors: Float[Tensor, "direction d_model"],
    top_layers: dict[str, int],
    alphas: Sequence[float],
    reference: float,
) -> list[ScoreIntervention]:
    """Return each direction at every α, and each random one at ±`reference`.

    Good and bad news steer at their own top layers, and the controls at that of good news.
    """
    good_layer = top_layers["good"]
    interventions = []
    for name, vectors in directions.items():
        layer = top_layers.get(name, good_layer)
        for alpha in sorted({*alphas, reference, -reference}):
            interventions.append(ScoreIntervention(name, layer, alpha, alpha * vectors[layer]))
    for number, vector in enumerate(random_vectors, 1):
        for alpha in (-reference, reference):
            interventions.append(ScoreIntervention(f"random {number}", good_layer, alpha, alpha * vector))
    return interventions


def _last_token_norms(model: Model, prompts: Sequence[Prompt], store: Store) -> list[float]:
    """Return the mean norm of the prompts' last token in the residual stream, at each layer."""
    readouts = capture(model, prompts, store, "")
    return [float(readouts.last(layer).norm(dim=-1).mean()) for layer in range(model.n_layers)]


def _layer_map(
    contrast: Contrast, prompts: Sequence[Prompt], directions: Directions, norms: Sequence[float]
) -> pd.DataFrame:
    """Return the mean change in the score for each direction at every layer, at each of `SHARES` of its norm."""
    interventions = [
        ScoreIntervention(name, layer, share, share * norm * vectors[layer])
        for name, vectors in directions.items()
        for layer, norm in enumerate(norms)
        for share in SHARES
    ]
    by_prompt = _shifts(contrast, prompts, interventions, "share", "Steering it at every layer")
    return by_prompt.groupby(["direction", "layer", "share"], sort=False).agg({"delta": "mean"}).reset_index()


def _zero_direction_notes(directions: Directions, top_layers: dict[str, int]) -> list[str]:
    return [
        f"The {name}-news direction is zero at layer {layer}, its median signed top layer, so steering there "
        "does nothing."
        for name, layer in top_layers.items()
        if not directions[name][layer].any()
    ]


def _shifts(
    contrast: Contrast,
    prompts: Sequence[Prompt],
    interventions: Sequence[ScoreIntervention],
    amount_column: str,
    label: str,
) -> pd.DataFrame:
    """Return a table of the change in the first anchor set's score, with a row for each intervention and prompt."""
    steer = partial(_deltas, contrast.model, contrast.anchors, interventions)
    shards = contrast.store.shards("interventions", steer, chunks(prompts, SHARD_PROMPTS), label)
    deltas = gather(shards, "delta").double().numpy()
    rows = [
        (intervention.direction, intervention.layer, float(intervention.amount), prompt, deltas[prompt, index])
        for index, intervention in enumerate(interventions)
        for prompt in range(len(prompts))
    ]
    return pd.DataFrame(rows, columns=["direction", "layer", amount_column, "prompt", "delta"])


def _deltas(
    model: Model, anchors: Anchors, interventions: Sequence[ScoreIntervention], prompts: Sequence[Prompt]
) -> Tensors:
    """Return each prompt's score under each intervention, less its unsteered score. A vector of zero needs no run."""
    nonzero = [index for index, intervention in enumerate(interventions) if intervention.vector.any()]
    groups = []
    for prompt in prompts:
        last_position = len(prompt.ids) - 1
        branches = [Branch(prompt.ids)]
        for index in nonzero:
            intervention = interventions[index]
            branches.append(Branch(prompt.ids, HookSite(intervention.layer), last_position, push=intervention.vector))
        groups.append(branches)

    first_set_scores = model.score_branches(groups, anchors.metric)[:, 0]
    scores = first_set_scores.unflatten(0, (len(prompts), -1))  # prompt × branch, the unsteered branch first
    deltas = torch.zeros(len(prompts), len(interventions))
    deltas[:, nonzero] = scores[:, 1:] - scores[:, :1]
    return {"delta": deltas}


def describe_sweep(sweep: pd.DataFrame, reference: float, share_of_norm: float | None = None) -> ScoreNumbers:
    """Reduce the table of an α sweep to each direction's shifts at ±`reference`, and the largest random shift."""
    is_random = sweep["direction"].str.startswith("random")
    random_rows = sweep.loc[is_random & (sweep["alpha"] == reference)]
    random_means = random_rows.groupby("direction")["delta"].mean()
    by_direction = sweep.loc[~is_random].groupby("direction", sort=False)
    return ScoreNumbers(
        alpha=reference,
        prompts=len(sweep["prompt"].unique()),
        directions={name: _describe_direction(rows, reference) for name, rows in by_direction},
        largest_random_delta=random_means.abs().max(),
        alpha_share_of_norm=share_of_norm,
    )


def _describe_direction(rows: pd.DataFrame, reference: float) -> Shifts:
    """Return one direction's shifts at ±`reference`, and its rank correlation with α over all its rows."""
    deltas_up = rows.loc[rows["alpha"] == reference, "delta"].to_numpy()
    deltas_down = rows.loc[rows["alpha"] == -reference, "delta"].to_numpy()
    rho, rho_p = statistics.test(stats.spearmanr, rows["alpha"].to_numpy(), rows["delta"].to_numpy())
    return Shifts(
        layer=rows["layer"].iloc[0].item(),
        shifted_up=(deltas_up > 0).mean(),
        shifted_down=(deltas_down < 0).mean(),
        delta_up=statistics.mean(deltas_up),
        delta_down=statistics.mean(deltas_down),
        rho=rho,
        rho_p=rho_p,
    )


def score_verdict(numbers: ScoreNumbers) -> Verdict:
    """Decide whether the good-news direction beats the random ones at moving the anchor score.

    That direction is the mean activation of good news less that of neutral texts, and the score is the log-probability
    of positive next words less that of negative ones. Steering by those words' unembedding is the positive control.
    """
    good = numbers.directions["good"]
    unembedding = numbers.directions["unembedding"]
    best_random = numbers.largest_random_delta
    verdict = Verdict(
        claim="The good-news direction steers the anchor score both ways, further than random directions do",
        verdict=all_of(good.delta_up.above(best_random), good.delta_down.below(-best_random)),
        evidence=f"At layer {good.layer}, α = ±{numbers.alpha:g} moves it by {good.delta_up:+.3f} and "
        f"{good.delta_down:+.3f}. The best of {RANDOM_DIRECTIONS} random directions gives {best_random:.3f}, and the "
        f"anchors' own unembedding {unembedding.delta_up.value:+.3f}.",
        rule="Holds if both intervals lie beyond the largest mean shift of any random direction, each on its own "
        "side. Does not hold if either lies short of it while the anchors' own unembedding passes it.",
    )
    has_enough_prompts = numbers.prompts is not None and numbers.prompts >= MIN_UNITS
    control_passed = unembedding.delta_up.is_surely_above(best_random)
    verdict = verdict.requiring(has_enough_prompts, f"A verdict needs {MIN_UNITS} different prompts.")
    return verdict.controlled(control_passed, "Even the unembedding does no better than chance at this layer.")

"""The paper's steering: push neutral prompts' last token along a mean difference, and read the anchor score."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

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
RANDOM_DIRECTIONS = 20
SHARES = (-0.2, -0.05, 0.05, 0.2)
"""Of the residual's norm, for the layer map."""
SHARD_PROMPTS = 10


@dataclass(frozen=True, eq=False)
class ScorePush:
    direction: str
    layer: int
    amount: float
    vector: Float[Tensor, " d_model"]


def steer_score(
    model: Model, study: Study, store: Store
) -> tuple[ScoreNumbers, dict[str, Verdict], pd.DataFrame, pd.DataFrame, list[str]]:
    """Numbers, verdicts, the α sweep, the layer map and notes."""
    contrast, alphas = Contrast(model, study, store), STEERING.of(study).alphas
    texts = study.neutral_texts()
    prompts, counted = model.prompts(texts, study.system_prompt), first_uses([text] for text in texts)
    top = np.median(contrast.last_token()[0][..., 0].argmax(-1), axis=0).astype(int)
    layers: dict[str, int] = dict(zip(CONDITIONS, map(int, top), strict=True))
    directions = _directions(contrast, study.seed)
    random = normalize(
        torch.randn(RANDOM_DIRECTIONS, model.d_model, generator=torch.Generator().manual_seed(study.seed)), dim=-1
    )
    reference = 10.0 if 10 in alphas else max(map(abs, alphas))

    here = layers["good"]
    swept = {name: (layers.get(name, here), vectors[layers.get(name, here)]) for name, vectors in directions.items()}
    pushes = [
        ScorePush(name, layer, a, a * vector)
        for name, (layer, vector) in swept.items()
        for a in sorted({*alphas, reference, -reference})
    ]
    pushes += [
        ScorePush(f"random {n + 1}", here, a, a * vector)
        for n, vector in enumerate(random)
        for a in (-reference, reference)
    ]
    sweep = _shifts(contrast, prompts, pushes, "alpha", "Steering the anchor score")

    neutral = capture(model, prompts, store, "")
    norms = [float(neutral.last(layer).norm(dim=-1).mean()) for layer in range(model.n_layers)]
    everywhere = directions | {"random": random[0].expand(model.n_layers, -1)}
    pushes = [
        ScorePush(name, layer, s, s * norm * vectors[layer])
        for name, vectors in everywhere.items()
        for layer, norm in enumerate(norms)
        for s in SHARES
    ]
    by_prompt = _shifts(contrast, prompts, pushes, "share", "Steering it at every layer")
    layer_map = by_prompt.groupby(["direction", "layer", "share"], sort=False).agg({"delta": "mean"}).reset_index()

    numbers = describe_sweep(sweep[counted[sweep["prompt"]]], reference, reference / norms[here])
    notes = [
        f"The {name}-news direction is zero at layer {layers[name]}, its median signed top layer, so steering there "
        "does nothing."
        for name in CONDITIONS
        if not swept[name][1].any()
    ]
    return numbers, {"score": score_verdict(numbers)}, sweep, layer_map, notes + contrast.notes()


def _directions(contrast: Contrast, seed: int) -> dict[str, Float[Tensor, "layer d_model"]]:
    """Unit vectors at every layer, or zero where the prompts' last tokens do not differ yet."""
    model, anchors = contrast.model, contrast.anchors
    chosen = np.random.default_rng(seed).permutation(len(contrast.prompts))[:DIRECTION_TRIPLES]
    read = capture(
        model, [prompt for at in chosen for prompt in contrast.prompts[at]], contrast.store, "Finding directions"
    )
    lasts = [read.last(layer) for layer in range(model.n_layers)]
    good, bad, neutral = reduce(torch.stack(lasts), "layer (triple text) d -> text layer d", "mean", text=3)
    words = torch.stack([logit_directions(model, tokens).mean(0) for tokens in anchors.words.values()])
    vectors = {
        "good": good - neutral,
        "bad": bad - neutral,
        "unembedding": (anchors.weights[:, 0] @ words).expand_as(good),
    }
    floor = 1e-5 * neutral.norm(dim=-1, keepdim=True)
    return {
        name: normalize(v, dim=-1) * (name == "unembedding" or v.norm(dim=-1, keepdim=True) > floor)
        for name, v in vectors.items()
    }


def _shifts(
    contrast: Contrast, prompts: Sequence[Prompt], pushes: Sequence[ScorePush], amount: str, label: str
) -> pd.DataFrame:
    """The change in the first anchor set's score, for every prompt and push."""
    steer = partial(_deltas, contrast.model, contrast.anchors, pushes)
    shards = contrast.store.shards("pushes", steer, chunks(prompts, SHARD_PROMPTS), label)
    deltas = gather(shards, "delta").double().numpy()
    rows = [
        (push.direction, push.layer, float(push.amount), prompt, deltas[prompt, at])
        for at, push in enumerate(pushes)
        for prompt in range(len(prompts))
    ]
    return pd.DataFrame(rows, columns=["direction", "layer", amount, "prompt", "delta"])


def _deltas(model: Model, anchors: Anchors, pushes: Sequence[ScorePush], prompts: Sequence[Prompt]) -> Tensors:
    """A push of zero needs no run."""
    real = [at for at, push in enumerate(pushes) if push.vector.any()]
    groups = [
        [
            Branch(p.ids),
            *(Branch(p.ids, HookSite(pushes[at].layer), len(p.ids) - 1, push=pushes[at].vector) for at in real),
        ]
        for p in prompts
    ]
    scores = model.run(groups, anchors.metric)[:, 0].unflatten(0, (len(prompts), -1))
    deltas = torch.zeros(len(prompts), len(pushes))
    deltas[:, real] = scores[:, 1:] - scores[:, :1]
    return {"delta": deltas}


def describe_sweep(sweep: Any, reference: float, share_of_norm: float | None = None) -> ScoreNumbers:
    is_random = sweep["direction"].str.startswith("random")
    random = sweep[is_random & (sweep["alpha"] == reference)].groupby("direction")["delta"]
    return ScoreNumbers(
        alpha=reference,
        prompts=sweep["prompt"].nunique(),
        directions={n: _describe(rows, reference) for n, rows in sweep[~is_random].groupby("direction", sort=False)},
        largest_random_delta=random.mean().abs().max(),
        alpha_share_of_norm=share_of_norm,
    )


def _describe(rows: Any, reference: float) -> Shifts:
    up, down = (rows.loc[rows["alpha"] == alpha, "delta"].to_numpy() for alpha in (reference, -reference))
    rho, p = statistics.test(stats.spearmanr, rows["alpha"].to_numpy(), rows["delta"].to_numpy())
    return Shifts(
        layer=rows["layer"].iloc[0].item(),
        shifted_up=(up > 0).mean(),
        shifted_down=(down < 0).mean(),
        delta_up=statistics.mean(up),
        delta_down=statistics.mean(down),
        rho=rho,
        rho_p=p,
    )


def score_verdict(numbers: ScoreNumbers) -> Verdict:
    good, direct = (numbers.directions[name] for name in ("good", "unembedding"))
    random = numbers.largest_random_delta
    verdict = Verdict(
        claim="The good-news direction steers the anchor score both ways, further than random directions do",
        verdict=all_of(good.delta_up.above(random), good.delta_down.below(-random)),
        evidence=f"At layer {good.layer}, α = ±{numbers.alpha:g} moves it by {good.delta_up:+.3f} and "
        f"{good.delta_down:+.3f}. The best of {RANDOM_DIRECTIONS} random directions gives {random:.3f}, and the "
        f"anchors' own unembedding {direct.delta_up.value:+.3f}.",
        rule="Holds if both intervals lie beyond the largest mean shift of any random direction, each on its own "
        "side. Does not hold if either lies short of it while the anchors' own unembedding passes it.",
    )
    return verdict.requiring(
        (numbers.prompts or 0) >= MIN_UNITS, f"A verdict needs {MIN_UNITS} different prompts."
    ).controlled(direct.delta_up.exceeds(random), "Even the unembedding does no better than chance at this layer.")

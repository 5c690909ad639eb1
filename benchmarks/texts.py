"""Capture and steered generation, in the dtype that the toolkit picks."""

import torch
from steering_vectors import SteeringVector

from benchmarks.timing import flops_per_row_and_layer, peak_flops, race
from mi_emotions import Direction, Study
from mi_emotions.data import builtin
from mi_emotions.methods.outliers import token_mean
from mi_emotions.methods.readouts import SHARD_PROMPTS, pool
from mi_emotions.models.agreement import relative_error
from mi_emotions.models.directions import hook_name
from mi_emotions.models.edits import Edit
from mi_emotions.models.generation import Request
from mi_emotions.models.packing import pack_prompts
from mi_emotions.store import chunks

STRENGTHS = (-3, -2, -1, 0, 1, 2, 3)


def padded(prompts, device, left):
    longest = max(len(prompt.ids) for prompt in prompts)
    gaps = [(longest - len(p.ids), 0) if left else (0, longest - len(p.ids)) for p in prompts]
    ids, mask = (
        torch.stack(
            [torch.nn.functional.pad(row(torch.tensor(p.ids)), gap) for p, gap in zip(prompts, gaps, strict=True)]
        )
        for row in (torch.clone, torch.ones_like)
    )
    return ids.to(device), mask.to(device)


def capturers(model, count):
    """Ours, and the peer's for a batch size. Both leave outsized tokens out of the mean."""
    settings, layers = Study().circumplex, range(model.n_layers)
    prompts = [model.chat.prompt(s.text, None, settings.question, settings.cue) for s in builtin.stories()[:count]]
    prompts.sort(key=lambda prompt: len(prompt.ids))
    names = [hook_name(layer) for layer in layers]

    def theirs(size):
        pooled = []
        for batch in chunks(prompts, size):
            ids, mask = padded(batch, model.device, left=False)
            _, cache = model.lens.run_with_cache(
                ids, attention_mask=mask, names_filter=names, stop_at_layer=model.n_layers
            )
            for h, p in zip(torch.stack([cache[name] for name in names], dim=1), batch, strict=True):
                pooled.append(torch.stack([token_mean(h[:, p.start : p.stop].float()), h[:, len(p.ids) - 1].float()]))
        return torch.stack(pooled, dim=1)

    return prompts, lambda: torch.stack(pool(model, prompts, layers)), theirs


def capture(model):
    prompts, ours, theirs = capturers(model, SHARD_PROMPTS)
    peers = {f"run_with_cache, batches of {size}": lambda size=size: theirs(size) for size in (4, 13)}
    row = race(ours, peers, lambda own, other: (relative_error(own, other), True), model.device)
    rows = sum(len(pack.rows) for pack, _ in pack_prompts([(p.ids, None) for p in prompts], model.fast.pack_rows))
    share = (
        rows
        * (model.n_layers - 1)
        * flops_per_row_and_layer(model)
        / row["seconds"]
        / peak_flops(model.dtype, model.device)
    )
    return row | {"work": f"{len(prompts)} stories, both readouts, every layer", "share_of_peak": share}


def contestants(model, n_prompts, steps):
    """Greedy replies under seven strengths. steering-vectors edits a block's output, which is the next one's input."""
    prompts, layer = model.prompts(builtin.story_prompts()[:n_prompts]), 3 * model.n_layers // 4
    step = model.mean_difference("What a wonderful day!", "Everything is ruined.", layer)
    direction = Direction.along("mood", step.vector * step.scale / 3, layer, model.id)
    vector = SteeringVector({layer - 1: (direction.vector * direction.scale).to(model.device, model.dtype)})

    def ours():
        return model.replies([Request(p, 0, (Edit(direction, s),)) for s in STRENGTHS for p in prompts], steps, 0)

    def theirs():
        ids, mask = padded(prompts, model.device, left=True)
        replies = []
        for strength in STRENGTHS:
            with vector.apply(model.network, multiplier=strength, min_token_index=-1):
                made = model.network.generate(
                    ids, attention_mask=mask, max_new_tokens=steps, do_sample=False, repetition_penalty=1.0
                )
            replies += made[:, ids.shape[1] :].tolist()
        return replies

    return ours, theirs


def _unequal(own, other):
    return sum(mine != theirs[: len(mine)] for mine, theirs in zip(own, other, strict=True)) / len(own)


def require_agreement(model_in_float32):
    """In 16 bits rounding alone parts the answers, so they must agree here, and the difference there is reported."""
    if _unequal(*(run() for run in contestants(model_in_float32, 3, 8))):
        raise SystemExit("Our steered tokens differ from steering-vectors's in float32.")
    _, ours, theirs = capturers(model_in_float32, 3)
    if (error := relative_error(ours(), theirs(3))) > 1e-3:
        raise SystemExit(f"Our readouts differ from run_with_cache's by {error:.2g} in float32.")


def steering(model):
    ours, theirs = contestants(model, 16, 48)
    row = race(ours, {"steering_vectors": theirs}, lambda own, other: (_unequal(own, other), True), model.device)
    return row | {
        "work": "7 conditions, 16 prompts, 48 tokens; `difference` is the share of replies that rounding parts"
    }

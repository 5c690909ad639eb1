"""Capture and conversations, against TransformerLens's `run_with_cache`, in the dtype that the toolkit picks."""

from functools import partial

import torch
from torch.nn.utils.rnn import pad_sequence

from benchmarks.timing import bridges, counting_products, peak_flops, race
from mi_emotions import Study
from mi_emotions.data import builtin
from mi_emotions.data.conversations import Conversation, Message
from mi_emotions.methods.outliers import token_mean
from mi_emotions.methods.readouts import SHARD_PROMPTS, Asked, pool
from mi_emotions.models.agreement import relative_error
from mi_emotions.models.hook_sites import HookSite
from mi_emotions.models.turn_prompts import Asking, turn_prompts
from mi_emotions.store import chunks

SETTINGS, BATCH, TURNS = Study().circumplex, 13, 20


def with_cache(bridge, prompts, layers, size):
    """Both readouts, stopping after the last layer that is read."""
    names, pooled, device = [HookSite(layer).hook_name for layer in layers], [], next(bridge.parameters()).device
    for batch in chunks(prompts, size):
        rows = [torch.tensor(prompt.ids, device=device) for prompt in batch]
        ids, mask = pad_sequence(rows, True), pad_sequence([*map(torch.ones_like, rows)], True)
        _, cache = bridge.run_with_cache(ids, attention_mask=mask, names_filter=names, stop_at_layer=max(layers) + 1)
        for h, p in zip(torch.stack([cache[name] for name in names], dim=1), batch, strict=True):
            pooled.append(torch.stack([token_mean(h[:, p.start : p.stop].float()), h[:, len(p.ids) - 1].float()]))
    return torch.stack(pooled, dim=1)


def _race(model, ours, prompts, layers, size, name):
    peers = {name + how: partial(with_cache, one, prompts, layers, size) for how, one in bridges(model).items()}
    return race(lambda: torch.stack(ours()), peers, relative_error, model.tolerance * 2)


def _stories(model, count):
    prompts = [model.chat.prompt(s.text, None, SETTINGS.question, SETTINGS.cue) for s in builtin.stories()[:count]]
    return sorted(prompts, key=lambda prompt: len(prompt.ids))


def require_agreement(model_in_float32):
    """In 16 bits rounding hides a small fault, so the readouts must also agree here."""
    prompts, layers = _stories(model_in_float32, 3), range(model_in_float32.n_layers)
    ours = torch.stack(pool(model_in_float32, prompts, layers))
    if (error := relative_error(ours, with_cache(model_in_float32.lens, prompts, layers, 3))) > 1e-3:
        raise SystemExit(f"Our readouts differ from run_with_cache's by {error:.2g} in float32.")


def capture(model):
    prompts, layers = _stories(model, SHARD_PROMPTS), range(model.n_layers)
    row = _race(model, partial(pool, model, prompts, layers), prompts, layers, BATCH, "`run_with_cache` in batches")
    with counting_products() as counts:
        pool(model, prompts, layers)
    share = counts[model.dtype] / row["seconds"] / peak_flops(model.dtype, model.device)
    return row | {"work": f"Capture: {len(prompts)} stories, every layer", "share_of_peak": share}


def conversation(model):
    texts = [story.text for story in builtin.wide_stories()[::40][:TURNS]]
    chat = Conversation(tuple(Message(("user", "assistant")[at % 2], text) for at, text in enumerate(texts)))
    tree = turn_prompts(model.chat, chat, chat.parts(), [Asking(SETTINGS.question, SETTINGS.cue)])
    prompts, layers = [tree.whole(fork) for fork in tree.forks], [3 * model.n_layers // 4]
    row = _race(
        model,
        partial(Asked(conversations=[tree]).pool, model, layers),
        prompts,
        layers,
        1,
        "`run_with_cache` for each turn",
    )
    return row | {"work": f"Conversation: {TURNS} turns, each cued, {len(prompts[-1].ids):,} tokens in all"}

"""Generate through the store, so that an interrupted run goes on from its last whole batch."""

from collections.abc import Sequence
from functools import partial

import torch

from mi_emotions.models.generation import Request
from mi_emotions.models.model import Model
from mi_emotions.models.network import MAX_BATCH
from mi_emotions.store import Store, Tensors, even_chunks, read_tensor

NO_TOKEN = -1
"""The id that pads stored replies to one length."""


def stored_replies(
    model: Model, requests: Sequence[Request], max_tokens: int, temperature: float, store: Store, label: str
) -> list[list[int]]:
    """Return the token ids of each request's reply, generating only those batches that are not stored yet."""
    generate = partial(_padded_replies, model, max_tokens, temperature)
    shards = store.shards("replies", generate, even_chunks(requests, MAX_BATCH), label)
    replies = []
    for shard in shards:
        for padded in read_tensor(shard, "tokens"):
            replies.append(padded[padded != NO_TOKEN].tolist())
    return replies


def _padded_replies(model: Model, max_tokens: int, temperature: float, requests: Sequence[Request]) -> Tensors:
    replies = model.replies(requests, max_tokens, temperature)
    padded = [reply + [NO_TOKEN] * (max_tokens - len(reply)) for reply in replies]
    return {"tokens": torch.tensor(padded)}

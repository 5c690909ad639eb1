"""Generate through the store, so that an interrupted run goes on from its last whole batch."""

from collections.abc import Sequence

import torch

from mi_emotions.models.generation import Request
from mi_emotions.models.model import Model
from mi_emotions.models.network import MAX_BATCH
from mi_emotions.store import Store, Tensors, even_chunks, read_tensor

NO_TOKEN = -1


def stored_replies(
    model: Model, requests: Sequence[Request], max_tokens: int, temperature: float, store: Store, label: str
) -> list[list[int]]:
    def compute(batch: Sequence[Request]) -> Tensors:
        replies = model.replies(batch, max_tokens, temperature)
        return {"tokens": torch.tensor([reply + [NO_TOKEN] * (max_tokens - len(reply)) for reply in replies])}

    key = model.key(), max_tokens, temperature
    shards = store.map("replies", key, even_chunks(requests, MAX_BATCH), compute, label)
    return [row[row != NO_TOKEN].tolist() for shard in shards for row in read_tensor(shard, "tokens")]

"""The one key-value cache, which reading a conversation and replying to it both start from and add to."""

from collections.abc import Callable
from dataclasses import dataclass, field

from jaxtyping import Float, Int
from torch import Tensor, nn

from mi_emotions.models.chat import Ids

Heads = Float[Tensor, "batch head token channel"]
"""The queries, keys or values of one layer."""
Memory = dict[int, tuple[Heads, Heads]]
"""The cached keys and values of each layer."""


@dataclass(eq=False)
class KVCache:
    """The keys and values of some unedited tokens."""

    ids: Ids = ()
    memory: Memory = field(default_factory=dict)

    def cut(self, count: int) -> None:
        """Keep only the first `count` tokens."""
        self.ids = self.ids[:count]
        update_each(self.memory, lambda heads: heads[:, :, :count])


def update_each(memory: Memory, update: Callable[[Heads], Heads]) -> None:
    """Update the keys and the values in place and a layer at a time, so that there are never two of the whole cache."""
    for layer, (keys, values) in memory.items():
        memory[layer] = update(keys), update(values)


def select(heads: Heads, dim: int, indices: Int[Tensor, " index"]) -> Heads:
    return heads.index_select(dim, indices.to(heads.device))


def with_room(heads: Heads, n_slots: int) -> Heads:
    """Return keys or values with `n_slots` empty slots after them."""
    return nn.functional.pad(heads, (0, 0, 0, n_slots)).contiguous()


def zero_cache(like: Heads, batch_size: int, n_slots: int) -> Heads:
    _, n_heads, _, d_head = like.shape
    return like.new_zeros(batch_size, n_heads, n_slots, d_head)

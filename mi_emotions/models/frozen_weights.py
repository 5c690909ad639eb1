"""What is worked out from a model's weights is kept only while nobody can change them.

A user may edit weights in place between any two calls, and nothing would tell us. Inside one call, one built-in
experiment or one command that cannot happen, so there the weights are hashed once and laid out for the processor once.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

WeightCache = WeakKeyDictionary[Any, Any]
"""What has been worked out from weights, keyed by the model or module that has them."""

_WEIGHT_CACHE: ContextVar[WeightCache | None] = ContextVar("weight_cache", default=None)


def weight_cache() -> WeightCache:
    """Return the cache of the `frozen_weights` block that the caller is in, or a new one outside any block."""
    cache = _WEIGHT_CACHE.get()
    return WeightCache() if cache is None else cache


@contextmanager
def frozen_weights(earlier: WeightCache | None = None) -> Iterator[None]:
    """Take all weights to be unchanged inside the block, so that `weight_cache` keeps what is worked out from them.

    Nested blocks share one cache. A generator must not hold a block open while it waits, so it enters one for each
    step, with the same cache as `earlier`.
    """
    token = _WEIGHT_CACHE.set(weight_cache() if earlier is None else earlier)
    try:
        yield
    finally:
        _WEIGHT_CACHE.reset(token)

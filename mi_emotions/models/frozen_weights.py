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
"""By the model or module that it was worked out from."""

_WEIGHT_CACHE: ContextVar[WeightCache | None] = ContextVar("weight_cache", default=None)


def weight_cache() -> WeightCache:
    """That of the `frozen_weights` block that the caller is in. Outside any, a new one."""
    return WeightCache() if (found := _WEIGHT_CACHE.get()) is None else found


@contextmanager
def frozen_weights(earlier: WeightCache | None = None) -> Iterator[None]:
    """A generator, which must not hold a block open while it waits, enters one for each step with the same
    `earlier`."""
    token = _WEIGHT_CACHE.set(weight_cache() if earlier is None else earlier)
    try:
        yield
    finally:
        _WEIGHT_CACHE.reset(token)

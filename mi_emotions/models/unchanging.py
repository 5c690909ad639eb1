"""What is worked out from a model's weights is kept only while nobody can change them.

A user may edit weights in place between any two calls, and nothing would tell us. Inside one call, one built-in
experiment or one command that cannot happen, so there the weights are hashed once and laid out for the processor once.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

Kept = WeakKeyDictionary[Any, Any]
"""By the model or module that it was worked out from."""

_KEPT: ContextVar[Kept | None] = ContextVar("kept", default=None)


def kept() -> Kept:
    """That of the `unchanging` block that the caller is in. Outside any, a new one."""
    return Kept() if (found := _KEPT.get()) is None else found


@contextmanager
def unchanging(earlier: Kept | None = None) -> Iterator[None]:
    """A generator, which must not hold a block open while it waits, enters one for each step with the same
    `earlier`."""
    token = _KEPT.set(kept() if earlier is None else earlier)
    try:
        yield
    finally:
        _KEPT.reset(token)

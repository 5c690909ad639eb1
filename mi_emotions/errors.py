"""The errors that a user can act on. The command line prints them as one message."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

MAX_QUOTED_CHARACTERS = 300


class InputError(ValueError):
    """A model, file or setting that cannot be used as given."""


class CheckError(RuntimeError):
    """A computation that cannot be trusted on this model, so the run stops."""


def expect(value: Any, kind: Any, name: str, wanted: str) -> Any:
    """Return the value if it is an instance of `kind`, or else say that the argument `name` must be `wanted`."""
    if not isinstance(value, kind):
        raise InputError(f"`{name}` must be {wanted}, not {type(value).__name__}.")
    return value


def first_line(error: Exception) -> str:
    """Return the first line of a library's error, which may run to pages."""
    line, _, _ = str(error).strip().partition("\n")
    return line[:MAX_QUOTED_CHARACTERS]


@contextmanager
def blaming(where: str) -> Iterator[None]:
    """Begin any `InputError` from the block with `where`, which says which file and row it is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from None

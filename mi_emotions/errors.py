"""The errors that a user can act on. The command line prints them as one message."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class InputError(ValueError):
    """A model, file or setting that cannot be used as given."""


class CheckError(RuntimeError):
    """A computation that cannot be trusted on this model, so the run stops."""


def expect(value: Any, kind: Any, name: str, wanted: str) -> Any:
    """The value, if it is an instance of `kind`."""
    if not isinstance(value, kind):
        raise InputError(f"`{name}` must be {wanted}, not {type(value).__name__}.")
    return value


def first_line(error: Exception) -> str:
    """Of a library's error, which may run to pages."""
    return str(error).strip().partition("\n")[0][:300]


@contextmanager
def blaming(where: str) -> Iterator[None]:
    """Say which file and row an `InputError` is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from None

"""The options of `Model.steer`, which explains each value. They are settings too, so this module imports no torch."""

from numbers import Integral
from typing import Any, Literal, cast, get_args

from mi_emotions.errors import InputError

Way = Literal["add", "rotate", "set", "cap"]
"""How the residual stream is moved along the direction."""
Where = Literal["reply", "all", "system", "user", "assistant", "reasoning", "tool_call", "tool"] | tuple[int, int]
"""Which tokens are steered. A pair is the start and the stop of a range of positions."""
Unit = Literal["sigma", "norm"]
"""The length that a strength of 1 stands for."""


def require_way_and_unit(way: Way, unit: Unit) -> None:
    """Refuse a `way` or a `unit` that `Model.steer` does not know."""
    for name, value, choices in (("way", way, get_args(Way)), ("unit", unit, get_args(Unit))):
        if value not in choices:
            raise InputError(f"`{name}` is {value!r}, but must be one of {', '.join(choices)}.")


def checked_where(where: Any) -> Where:
    """Return `where`, with a pair of positions as a tuple. An unknown place or an empty range is refused."""
    if isinstance(where, tuple | list) and len(where) == 2 and all(map(_is_position, where)):
        first, stop = where
        if first >= stop:
            raise InputError(f"`where` is {where}, which holds no position: the start must be less than the stop.")
        return first, stop

    named_places, _ = get_args(Where)
    choices = get_args(named_places)
    if where not in choices:
        raise InputError(f"`where` is {where!r}, but must be one of {', '.join(choices)} or a pair of positions.")
    return cast(Where, where)


def _is_position(value: Any) -> bool:
    return isinstance(value, Integral) and int(value) >= 0

"""Decide which role each speaker of a conversation has."""

from collections.abc import Callable, Sequence
from itertools import cycle, groupby

from mi_emotions.data.cells import fold
from mi_emotions.data.layout import Columns
from mi_emotions.errors import InputError

_NAMES_OF_ROLES = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter", "customer", "client"),
    "assistant": ("assistant", "model", "gpt", "chatgpt", "ai", "bot", "chatbot", "agent", "claude", "bard", "bing"),
    "reasoning": ("reasoning",),
    "tool_call": ("tool_call", "function_call"),
    "tool": ("tool", "function", "ipython", "observation", "function_response"),
}
ROLES = {name: role for role, names in _NAMES_OF_ROLES.items() for name in names}
"""The role of each speaker's name that is known."""
SIDES = ("user", "assistant")

TAKING_TURNS = (
    "The speakers have names of their own, so the first is read as the user, and the role changes whenever the speaker "
    "does. To choose, give --columns assistant=NAME or user=NAME."
)


def roles_of(
    speakers: Sequence[str], columns: Columns, place: Callable[[int], str], may_be_named: bool
) -> tuple[list[str], list[str]]:
    """Return the role of each message's speaker, and a note if the roles had to be dealt out in turn.

    `columns` may name the speakers who are the `user` or the `assistant`, with `|` between them. If it names one side,
    any speaker who is not known is the other.
    `place` gives the words by which an error names a message. Unless the speakers `may_be_named`, as in a file, each
    must be a known role.
    """
    named = {side: columns[side] for side in SIDES if columns and side in columns}
    known = ROLES | {fold(name): side for side, names in named.items() for name in names.split("|")}
    unnamed_sides = [side for side in SIDES if side not in named]
    default = unnamed_sides[0] if len(unnamed_sides) == 1 else ""
    roles = [known.get(fold(speaker), default) for speaker in speakers]
    strangers = [index for index, role in enumerate(roles) if not role]
    if not strangers:
        return roles, []

    if named or not may_be_named or any(role in SIDES for role in roles):
        name = speakers[strangers[0]]
        raise InputError(
            f"{place(strangers[0])}: the role is {name!r}, but it must be system, user, assistant or tool. Correct it, "
            f"or for a file say who that is, as in --columns assistant={name}. If the rows of a table are no turns, "
            "give conversation=@row."
        )
    runs = groupby(strangers, lambda index: fold(speakers[index]))
    for side, (_, indices) in zip(cycle(SIDES), runs):
        for index in indices:
            roles[index] = side
    return roles, [TAKING_TURNS]

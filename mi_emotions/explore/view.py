"""What a tab sends with every request, and the command or Python that repeats it. The server keeps none of it."""

import json
import shlex
from collections.abc import Sequence
from pprint import pformat
from typing import Any

from pydantic import BaseModel, Field, FiniteFloat

from mi_emotions.data.conversations import Message, messages_of


class Steer(BaseModel):
    """The options of `generate`, by their names."""

    valence: FiniteFloat = 0
    arousal: FiniteFloat = 0
    emotion: str | None = None
    feature: int | None = None
    strength: FiniteFloat = 1


class TabState(BaseModel):
    tab: str = Field(default="", max_length=64)
    messages: list[Any] = []
    steer: Steer = Steer()
    coloured_feature: int | None = None
    compare: bool = False
    max_tokens: int = Field(default=120, ge=1, le=4096)
    temperature: FiniteFloat = Field(default=0.7, ge=0)
    seed: int = Field(default=0, ge=0, lt=2**31)
    name: str = ""
    """Of the file, part or control that the request is about."""
    data: str = ""
    """A file, in Base64."""
    point: tuple[FiniteFloat, FiniteFloat] = (0, 0)

    @property
    def conversation(self) -> list[Message]:
        return messages_of(self.messages)

    @property
    def asked(self) -> list[dict[str, str]]:
        """Up to the user's last message."""
        messages = self.conversation
        last = max((at for at, message in enumerate(messages) if message.role == "user"), default=-1)
        return [message._asdict() for message in messages[: last + 1]]


def as_command(view: TabState, options: Sequence[str], layer: int | None) -> str:
    """`options` are those that chose the model and its results."""
    given = view.steer.model_dump(exclude_defaults=True) | view.model_dump(
        include={"max_tokens", "temperature", "seed"}
    )
    given |= {} if layer is None else {"layer": layer}
    words = [f"--{name.replace('_', '-')}={value}" for name, value in given.items()] + ["--compare"] * view.compare
    asked = shlex.quote(json.dumps({"messages": view.asked}, ensure_ascii=False))
    generate = shlex.join(["mi-emotions", "generate", "explore-prompt.jsonl", *options, *words])
    return f"printf '%s\\n' {asked} > explore-prompt.jsonl\n{generate}\n"


def as_python(view: TabState, loading: dict[str, str], layers: Sequence[int]) -> str:
    """`layers` are those of the direction that the page saves."""
    steers = ", ".join(f'model.steer(me.Direction.load("direction.safetensors", {layer}), 1)' for layer in layers)
    call = f"print(model.generate([chat], {view.max_tokens}, temperature={view.temperature}, seed={view.seed})[0])"
    lines = [
        "import mi_emotions as me\n",
        f"model = me.load({', '.join(f'{name}={value!r}' for name, value in loading.items())})",
        f"chat = {pformat(view.asked, width=100, sort_dicts=False)}",
        f"with {steers}:  # from Save direction\n    {call}" if layers else call,
    ]
    return "\n".join(lines) + "\n"

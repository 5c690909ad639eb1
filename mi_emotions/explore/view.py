"""What a tab sends with every request, and the command or Python that repeats it. The server keeps none of it."""

import json
import shlex
from collections.abc import Sequence
from pprint import pformat
from typing import Any

from pydantic import BaseModel, Field, FiniteFloat

from mi_emotions.data.conversations import Conversation
from mi_emotions.data.messages import conversation_of


class Steer(BaseModel):
    """The steering options of `generate`, under the same names."""

    valence: FiniteFloat = 0
    arousal: FiniteFloat = 0
    emotion: str | None = None
    concept: str | None = None
    feature: int | None = None
    strength: FiniteFloat = 1


class TabState(BaseModel):
    """The body of a request: a tab's conversation and controls, and whatever its action needs."""

    tab: str = Field(default="", max_length=64)
    messages: list[Any] = []
    tools: list[Any] = []
    steer: Steer = Steer()
    coloured_feature: int | None = None
    compare: bool = False
    max_tokens: int = Field(default=120, ge=1, le=4096)
    temperature: FiniteFloat = Field(default=0.7, ge=0)
    seed: int = Field(default=0, ge=0, lt=2**31)
    name: str = ""
    """The name of the file, part or control that the request is about."""
    data: str = ""
    """The content of an uploaded file, in Base64."""
    columns: str = ""
    """How to read that file, as `--columns` would say it."""
    point: tuple[FiniteFloat, FiniteFloat] = (0, 0)
    """The point of the plane to steer toward."""

    @property
    def conversation(self) -> Conversation:
        return conversation_of({"messages": self.messages, "tools": self.tools})

    @property
    def asked(self) -> Conversation:
        """The conversation up to and including the last message of the user or of a tool."""
        conversation = self.conversation
        ends = [turn + 1 for turn, message in enumerate(conversation.messages) if message.role in ("user", "tool")]
        return conversation.with_messages(conversation.messages[: max(ends, default=0)])


def as_command(view: TabState, options: Sequence[str], layer: int | None) -> str:
    """Return shell commands that write the conversation to a file, and have `generate` reply to it as the page does.

    `options` are those that chose the model and its results.
    """
    settings = view.steer.model_dump(exclude_defaults=True)
    settings |= view.model_dump(include={"max_tokens", "temperature", "seed"})
    if layer is not None:
        settings["layer"] = layer
    page_options = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    if view.compare:
        page_options.append("--compare")

    quoted_chat = shlex.quote(json.dumps(view.asked.as_dict(), ensure_ascii=False))
    generate = shlex.join(["mi-emotions", "generate", "explore-prompt.jsonl", *options, *page_options])
    return f"printf '%s\\n' {quoted_chat} > explore-prompt.jsonl\n{generate}\n"


def as_python(view: TabState, loading: dict[str, str], layers: Sequence[int]) -> str:
    """Return a script that replies to the conversation as the page does.

    `loading` holds the arguments of `me.load`, and `layers` are those of the direction that the page saves.
    """
    load_arguments = ", ".join(f"{name}={value!r}" for name, value in loading.items())
    record = view.asked.as_dict()
    chat = record if view.tools else record["messages"]
    lines = [
        "import mi_emotions as me\n",
        f"model = me.load({load_arguments})",
        f"chat = {pformat(chat, width=100, sort_dicts=False)}",
    ]
    call = f"print(model.generate([chat], {view.max_tokens}, temperature={view.temperature}, seed={view.seed})[0])"
    if layers:
        steers = ", ".join(f'model.steer(me.Direction.load("direction.safetensors", {layer}), 1)' for layer in layers)
        lines.append(f"with {steers}:  # from Save direction")
        lines.append(f"    {call}")
    else:
        lines.append(call)
    return "\n".join(lines) + "\n"

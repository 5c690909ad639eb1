"""Read what one message holds, in the layouts of OpenAI, Anthropic, ShareGPT and Inspect."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mi_emotions.data.conversations import Message, ToolCall
from mi_emotions.data.fields import decoded, first_value, value_at
from mi_emotions.errors import InputError

PART_BREAK = "\n\n"
"""What goes between the text parts of one message."""
TEXT_TYPES = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")
REASONING_TYPES = ("reasoning", "thinking", "redacted_thinking")
MEDIA_TYPES = ("image", "image_url", "input_image", "audio", "input_audio", "video", "document", "input_file")
CALL_ENDINGS = ("tool_use", "_call")
"""How the type of a call ends, as in `server_tool_use` and `web_search_call`."""
RESULT_ENDINGS = ("tool_result", "_call_output")
_WRITTEN_CALL = re.compile(r"(?P<name>[^(]+)\((?P<arguments>\{.*\})\)")


@dataclass
class Content:
    """All that is in a message's content, sorted by kind."""

    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)
    """The tool results, which Anthropic's layout puts in a user's message."""
    notes: list[str] = field(default_factory=list)
    _follows_a_citation: bool = False

    @property
    def text(self) -> str:
        return PART_BREAK.join(self.texts)

    def add(self, content: Any) -> "Content":
        """Take in a text, a typed part or a list of either, and return this same object."""
        if isinstance(content, str):
            self.texts.append(content)
        elif isinstance(content, list | tuple):
            for part in content:
                self.add(part)
        elif isinstance(content, Mapping) and ("type" in content or "text" in content):
            self._add_part(content)
        else:
            kind = "an object with no `type`" if isinstance(content, Mapping) else type(content).__name__
            raise InputError(f"the content must be text or a list of parts, not {kind}.")
        return self

    def _add_part(self, part: Mapping[str, Any]) -> None:
        kind = str(part.get("type") or "text")
        if kind in TEXT_TYPES:
            text = first_value(part, ("text", "refusal"))
            if text is None:
                raise InputError(f"a part of the type {kind!r} has no `text`.")
            # A cited passage is a part of its own, though it lies within a sentence.
            is_cited = bool(part.get("citations"))
            if self.texts and (is_cited or self._follows_a_citation):
                text = self.texts.pop() + str(text)
            self._follows_a_citation = is_cited
            self.add(text)
        elif kind in REASONING_TYPES:
            # Redacted reasoning is a cipher, though it may come with a summary.
            keys = ("summary",) if part.get("redacted") else ("reasoning", "thinking", "text", "content", "summary")
            self.thoughts += Content().add(first_value(part, keys) or []).texts
        elif kind.endswith(CALL_ENDINGS):
            self.calls.append(tool_call(part))
            if part.get("result"):
                self.results.append(Message("tool", str(part["result"]), tool_call_id=self.calls[-1].id))
        elif kind.endswith(RESULT_ENDINGS):
            result = Content().add(tool_result(part.get("content")))
            self.results.append(Message("tool", result.text, tool_call_id=str(part.get("tool_use_id") or "")))
            self.notes += result.notes
        else:
            self.texts.append(f"[{kind}]")
            self.notes.append(f"A message has a part that is not text, for which the model sees [{kind}].")


def tool_result(content: Any) -> Any:
    """Return a tool's result as text or as typed parts. A result that is other data is written as JSON."""
    if content is None:
        return ""
    types = (*TEXT_TYPES, *MEDIA_TYPES)
    is_typed = isinstance(content, list) and all(value_at(part, "type") in types for part in content)
    return content if is_typed or isinstance(content, str) else _as_json(content)


def tool_calls(calls: Any) -> list[ToolCall]:
    """Return the calls in a list, in one object, in JSON, or in lines that are written as `name({...})`."""
    if isinstance(calls, str):
        matches = [_WRITTEN_CALL.fullmatch(line.strip()) for line in calls.split("\n") if line.strip()]
        if all(matches):
            return [tool_call(match.groupdict()) for match in matches if match]
        calls = decoded(calls)
    listed = calls if isinstance(calls, list | tuple) else [calls]
    return [tool_call(call) for call in listed]


def tool_call(call: Any) -> ToolCall:
    """Return one call. Arguments that are no JSON object, as a model may write them, go under the key `arguments`."""
    function = value_at(call, "function") or value_at(call, "custom")
    described = function if isinstance(function, Mapping) else call
    name = function if isinstance(function, str) else value_at(described, "name")
    if not name and str(value_at(call, "type")).endswith("_call"):  # a hosted tool has only its type
        name = call["type"]
    if not name:
        raise InputError("a tool call needs the tool's `name`, and its `arguments`.")

    arguments = decoded(first_value(described, ("arguments", "input", "args", "parameters", "action")) or {})
    if not isinstance(arguments, Mapping):
        arguments = {"arguments": arguments}
    return ToolCall(str(name), _as_json(arguments), str(first_value(call, ("call_id", "id")) or ""))


def tool_definitions(tools: Any) -> str:
    """Return the definitions of some tools as JSON, in the layout that chat templates take, or else nothing."""
    definitions = []
    listed = decoded(tools)
    for tool in listed if isinstance(listed, list) else ():
        function = value_at(tool, "function") or tool
        if value_at(function, "name"):
            renamed = {("parameters" if key == "input_schema" else key): value for key, value in function.items()}
            renamed.pop("type", None)
            renamed.setdefault("description", "")
            definitions.append({"type": "function", "function": renamed})
    return _as_json(definitions) if definitions else ""


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)

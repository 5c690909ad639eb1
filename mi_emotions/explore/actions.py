"""What the page can ask for. Each action takes a tab's view, and yields the events to send back.

A part is the axes, the probes or the SAE's features. A steering mix is some directions, each with its strength.
"""

import base64
import tempfile
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby, islice
from pathlib import Path
from queue import SimpleQueue
from threading import main_thread
from typing import TYPE_CHECKING, Any

from mi_emotions import progress
from mi_emotions.data.conversations import Conversation
from mi_emotions.data.texts import Texts
from mi_emotions.errors import InputError
from mi_emotions.explore.view import Steer, TabState, as_command, as_python
from mi_emotions.framework.study import parsed_columns
from mi_emotions.methods.readers import TokenColumns
from mi_emotions.models.frozen_weights import frozen_weights, weight_cache
from mi_emotions.tasks.chatting import ChatSession, ConversationCache, Turn
from mi_emotions.tasks.exporting import export
from mi_emotions.tasks.workbench import SteeringMix

if TYPE_CHECKING:
    from mi_emotions.methods.axes import Axes
    from mi_emotions.models.directions import Direction

Event = dict[str, Any]
Events = Iterator[Event]

MAX_TABS = 4
"""The number of tabs whose KV caches are kept."""
MAX_OPENED = 200
"""The number of a file's conversations that are offered."""
NAMES = ("about", "compute", "ranges", "toward", "reply", "read", "open", "direction", "repeat")
"""The methods of `Actions` that the page may call."""


class Actions:
    """The answers to the page's requests.

    Args:
        session: The loaded model, with its stored results.
        options: The options of the command line that chose the model and its results.
    """

    def __init__(self, session: ChatSession, options: Sequence[str] = ()) -> None:
        self.session = session
        self.bench = session.bench
        self.options = options
        self._caches: OrderedDict[str, ConversationCache] = OrderedDict()

    def about(self, view: TabState) -> Events:
        """Describe the model and the parts that are at hand, and name those that are missing."""
        bench = self.bench
        about: Event = {"axes": None, "probes": [], "emotions": [], "features": 0}
        if "axes" in self.session.at_hand:
            axes = bench.axes
            about["axes"] = self._describe_axes(axes)
            about["emotions"] = list(axes.emotions)
        if "probes" in self.session.at_hand:
            names = bench.probes.names
            for name in names:
                grade = " ".join([bench.probes.grade_of(name), *bench.probes.outside_grades])
                about["probes"].append({"emotion": name, "grade": grade})
            of_the_axes = bench.emotions_of_the_axes()
            about["emotions"] += sorted(name for name in names if name.strip().lower() not in of_the_axes)
        about["concepts"] = {name: concept.grade_of(name) for name, concept in self.session.concepts.items()}
        if "features" in self.session.at_hand:
            about["features"] = bench.sae.d_sae
        yield about | {
            "model": bench.model().name,
            "seed": bench.study.seed,
            "sources": bench.said,
            "missing": [name for name in self.session.parts if name not in self.session.at_hand],
        }

    def _describe_axes(self, axes: "Axes") -> dict[str, Any]:
        """Return what the page needs to draw the plane, and to know which axes may rate turns and colour tokens."""
        bench = self.bench
        token_axes = bench.plane.all_axes["tokens"]
        points = axes.ratings(axes.centre + axes.vectors).tolist()
        return {
            "labels": axes.labels,
            "unit": axes.unit,
            "points": dict(zip(axes.emotions, points, strict=True)),
            "grades": {label: token_axes.grade_of(label) for label in token_axes.labels},
            "withheld": bench.rater().withheld(),
            "colours": [label for label in token_axes.labels if bench.unchecked or label not in token_axes.failures],
        }

    def compute(self, view: TabState) -> Events:
        """Compute a missing part, or the fluent range of one of the sliders, and report the progress."""
        if view.name in self.session.parts:
            yield from _with_progress(lambda: self.session.compute(view.name))
            return
        direction = self._slider_directions(view).get(view.name)
        if direction is None:
            raise InputError(f"There is nothing named {view.name!r} to compute.")
        yield from _with_progress(lambda: self.session.fluent_range(direction, measure=True))

    def ranges(self, view: TabState) -> Events:
        """Give the strengths between which each slider keeps the model fluent, or None where they are not known."""
        directions = self._slider_directions(view)
        yield {name: self.session.fluent_range(direction) for name, direction in directions.items()}

    def toward(self, view: TabState) -> Events:
        """Give each axis's strength for steering toward a point of the plane. An axis without a slider gets 0."""
        self._require("axes")
        strengths: list[float] = []
        for index, label in enumerate(self.bench.axes.labels):
            if label in self.session.steerable:
                strengths.append(self.bench.steering_axes(label).toward(*view.point)[index])
            else:
                strengths.append(0)
        yield {"strengths": strengths}

    def reply(self, view: TabState) -> Events:
        """Stream the reply, and an unsteered one to compare if asked: first their titles, then an event a token."""
        mix = self._steering_mix(view.steer)
        columns = self._columns(view)
        conversation = view.conversation
        steerings = [mix]
        if view.compare and mix:
            steerings.insert(0, [])
        yield {
            "names": columns.titles,
            "titles": [_title(steering) for steering in steerings],
        }
        for step in self.session.replies(
            conversation, steerings, columns, self._cache(view).kv_cache, view.max_tokens, view.temperature, view.seed
        ):
            yield {"pieces": step.pieces, "values": _rounded(step.values)}

    def read(self, view: TabState) -> Events:
        """Give each turn's rating, its tokens and their values, with no steering on."""
        # A request that was given up while it waited ends at these two writes.
        yield {}
        yield {}
        columns = self._columns(view)
        conversation = view.conversation
        turns = self.session.turns(conversation, columns, self._cache(view))
        by_message = [_describe_message(list(parts)) for _, parts in groupby(turns, lambda turn: turn.part.turn)]
        yield {"names": columns.titles, "turns": by_message, "notes": self.bench.model().chat.said}

    def open(self, view: TabState) -> Events:
        """Give the first conversations of an uploaded file, and how many it has."""
        columns = parsed_columns(view.columns) if view.columns.strip() else self.bench.study.columns
        with tempfile.TemporaryDirectory() as scratch:
            ending = Path(view.name).suffix[:10]  # of the name that the page sent, only a short ending is used
            path = Path(scratch, f"transcript{ending}")
            path.write_bytes(base64.b64decode(view.data))
            texts = Texts(path, columns=columns)
            chats = (chat for chat in texts.prompts() if isinstance(chat, Conversation))
            offered = list(islice(chats, MAX_OPENED))
            count = len(offered) + sum(1 for _ in chats)
        if not offered:
            raise InputError(
                "This holds no conversation. Give JSON with messages, or a table with role and content columns."
            )
        self.bench.model().chat.say(note for chat in offered for note in chat.notes)
        yield {"chats": [{"id": chat.id, **chat.as_dict()} for chat in offered], "count": count}

    def direction(self, view: TabState) -> Events:
        """Give the current steering as a file in Base64, in the format that the ending of `view.name` names."""
        mix = self._steering_mix(view.steer)
        if not mix:
            raise InputError("Nothing is being steered, so there is no direction to save.")
        with tempfile.TemporaryDirectory() as scratch:
            ending = Path(view.name).suffix[: len(".safetensors")]
            path = Path(scratch, f"direction{ending}")
            export(self.bench.model(), [amount * direction for direction, amount in mix], path)
            data = path.read_bytes()
        yield {"data": base64.b64encode(data).decode()}

    def repeat(self, view: TabState) -> Events:
        """Give a shell command and a Python script that each repeat the reply to the user's last message."""
        if not view.asked.messages:
            raise InputError("There is no message to repeat yet.")
        layers = sorted({direction.layer for direction, _ in self._steering_mix(view.steer)})
        loading = self.bench.study.model_dump(include={"model", "device", "dtype", "revision"}, exclude_defaults=True)
        yield {
            "command": as_command(view, self.options, self.bench.layer),
            "python": as_python(view, loading, layers),
        }

    def _require(self, part: str) -> None:
        if part not in self.session.at_hand:
            raise InputError(f"The {part} are not stored yet: compute them first.")

    def _steering_mix(self, steer: Steer) -> SteeringMix:
        """Return the directions whose strength is not zero. Steering that needs a missing part is refused."""
        uses_probe = bool(steer.emotion) and not self.bench.is_of_the_axes(str(steer.emotion))
        if steer.valence or steer.arousal or (steer.emotion and not uses_probe):
            self._require("axes")
        if uses_probe:
            self._require("probes")
        if steer.concept and steer.concept not in self.session.concepts:
            raise InputError(f"There is no concept {steer.concept!r} on this page.")
        if steer.feature is not None:
            self._require("features")
        mix = self.bench.steering_mix(**steer.model_dump())
        return [(direction, amount) for direction, amount in mix if amount]

    def _slider_directions(self, view: TabState) -> dict[str, "Direction"]:
        """Return the direction of each slider that has one. That of `strength` is the emotion, concept or feature."""
        labels = self.session.steerable if "axes" in self.session.at_hand else ()
        unit_steers = {label: Steer.model_validate({label: 1}) for label in labels}
        unit_steers["strength"] = Steer(
            emotion=view.steer.emotion, concept=view.steer.concept, feature=view.steer.feature
        )
        directions: dict[str, Direction] = {}
        for name, steer in unit_steers.items():
            mix = self._steering_mix(steer)
            if mix:
                direction, _ = mix[0]
                directions[name] = direction
        return directions

    def _columns(self, view: TabState) -> TokenColumns:
        """Return the values to read from each token, with the SAE feature that the tab is coloured by, if any."""
        if view.coloured_feature is not None:
            self._require("features")
        return self.session.columns(view.coloured_feature)

    def _cache(self, view: TabState) -> ConversationCache:
        """Return what is cached of the tab's conversation. Past `MAX_TABS`, the least recently used is dropped."""
        self._caches[view.tab] = self._caches.pop(view.tab, ConversationCache())
        if len(self._caches) > MAX_TABS:
            self._caches.popitem(last=False)
        return self._caches[view.tab]


def _title(mix: SteeringMix) -> str:
    if not mix:
        return "unsteered"
    return "steered by " + ", ".join(f"{direction.name} {amount:+g}" for direction, amount in mix)


def _describe_message(parts: Sequence[Turn]) -> dict[str, Any]:
    """Return how a message's text was read. If it has reasoning or tool calls, `parts` has that for all its parts."""
    described = []
    for (_, role, text), reading, tokens, values in parts:
        scores = None if reading is None else reading._asdict()
        described.append(
            {"role": role, "content": text, "reading": scores, "tokens": tokens, "values": _rounded(values)}
        )
    if len(described) > 1 or described[0]["role"] in ("reasoning", "tool_call"):
        return {"parts": described}
    return {key: described[0][key] for key in ("reading", "tokens", "values")}


def _rounded(rows: list[list[float]]) -> list[list[float]]:
    return [[round(value, 2) for value in row] for row in rows]


def _with_progress(work: Callable[[], object]) -> Events:
    """Do the work in another thread, and yield an event for each step of progress that it reports.

    If the tab closes or the server ends, the work stops at its next step. What it finished stays in the store.
    """
    events: SimpleQueue[Event | None] = SimpleQueue()  # None marks the end
    is_wanted = True
    weights = weight_cache()

    def on_progress(label: str, done: int, total: int) -> None:
        if not (is_wanted and main_thread().is_alive()):
            raise InterruptedError
        events.put({"label": label, "done": done, "total": total})

    def run() -> None:
        progress.LISTENER.set(on_progress)
        try:
            with frozen_weights(weights):
                work()
        finally:
            events.put(None)

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(run)
        try:
            yield from iter(events.get, None)
        finally:
            is_wanted = False
        future.result()  # which raises any error of the work

"""What the page can ask for. Each action takes a tab's view, and yields the events to send back."""

import base64
import tempfile
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from queue import SimpleQueue
from threading import main_thread
from typing import Any

from mi_emotions import progress
from mi_emotions.data.texts import Texts
from mi_emotions.errors import InputError
from mi_emotions.explore.view import Steer, TabState, as_command, as_python
from mi_emotions.methods.readers import TokenColumns
from mi_emotions.models.frozen_weights import frozen_weights, weight_cache
from mi_emotions.tasks.chatting import ChatSession, Thread
from mi_emotions.tasks.exporting import export
from mi_emotions.tasks.reading import TextRater
from mi_emotions.tasks.workbench import Pushes

Events = Iterator[dict[str, Any]]
MAX_TABS, MAX_OPENED = 4, 200
"""How many tabs' keys and values are kept, and how many of a file's conversations are offered."""
NAMES = ("about", "compute", "ranges", "toward", "reply", "read", "prepare", "open", "direction", "repeat")


class Actions:
    def __init__(self, session: ChatSession, options: Sequence[str] = ()) -> None:
        """`options` are those of the command line that chose the model and its results."""
        self.session = session
        self.bench = session.bench
        self.options = options
        self._threads: OrderedDict[str, Thread] = OrderedDict()

    def about(self, view: TabState) -> Events:
        bench, about = self.bench, dict[str, Any](axes=None, probes=[], emotions=[], features=0)
        if "axes" in self.session.at_hand:
            axes = bench.axes
            tokens = bench.plane.all_axes["tokens"]
            points = axes.ratings(axes.centre + axes.vectors).tolist()
            about["axes"] = {
                "labels": axes.labels,
                "unit": axes.unit,
                "points": dict(zip(axes.emotions, points, strict=True)),
                "held_out_r": axes.held_out_r,
                "withheld": TextRater(bench.model(), axes, unchecked=bench.unchecked).withheld(),
                "colours": [label for label in tokens.labels if bench.unchecked or label not in tokens.failures],
            }
            about["emotions"] = list(axes.emotions)
        if "probes" in self.session.at_hand:
            table = bench.probes.emotions
            about["probes"] = table.loc[:, ["emotion", "auroc", "word_auroc", "beats_words"]].to_dict("records")
            about["emotions"] += sorted(name for name in table["emotion"] if not bench.is_of_the_axes(name))
        if "features" in self.session.at_hand:
            about["features"] = bench.sae.d_sae
        yield about | {
            "model": bench.model().name,
            "seed": bench.study.seed,
            "sources": bench.said,
            "missing": [name for name in self.session.parts if name not in self.session.at_hand],
        }

    def compute(self, view: TabState) -> Events:
        """A missing part, or the fluent range of one of the controls."""
        if view.name in self.session.parts:
            yield from _with_progress(lambda: self.session.compute(view.name))
        elif direction := self._controls(view).get(view.name):
            yield from _with_progress(lambda: self.session.fluent_range(direction, measure=True))
        else:
            raise InputError(f"There is nothing named {view.name!r} to compute.")

    def ranges(self, view: TabState) -> Events:
        yield {name: self.session.fluent_range(direction) for name, direction in self._controls(view).items()}

    def toward(self, view: TabState) -> Events:
        self._require("axes")
        bench = self.bench
        strengths = [
            bench.steering_axes(label).toward(*view.point)[at] if label in self.session.steerable else 0
            for at, label in enumerate(bench.axes.labels)
        ]
        yield {"strengths": strengths}

    def reply(self, view: TabState) -> Events:
        pushes, columns, messages = self._pushes(view.steer), self._columns(view), view.conversation
        rows = [[], pushes] if view.compare and pushes else [pushes]
        yield {
            "names": columns.titles,
            "titles": [_title(row) for row in rows],
        }
        for step in self.session.replies(
            messages, rows, columns, self._thread(view).kv_cache, view.max_tokens, view.temperature, view.seed
        ):
            yield {"pieces": step.pieces, "values": _rounded(step.values)}

    def read(self, view: TabState) -> Events:
        yield from [{}, {}]  # a request that was given up while it waited ends at these writes
        columns, messages = self._columns(view), view.conversation
        turns = [
            {"reading": turn.reading and turn.reading._asdict(), "tokens": turn.tokens, "values": _rounded(turn.values)}
            for turn in self.session.turns(messages, columns, self._thread(view))
        ]
        yield {"names": columns.titles, "turns": turns}

    def prepare(self, view: TabState) -> Events:
        self.session.prepare(view.conversation, self._thread(view).kv_cache)
        yield {}

    def open(self, view: TabState) -> Events:
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, f"transcript{Path(view.name).suffix[:10]}")
            path.write_bytes(base64.b64decode(view.data))
            if not (texts := Texts(path, columns=self.bench.study.columns)).is_chat:
                raise InputError(
                    "This holds no conversation. Give JSON with messages, or a table with role and content columns."
                )
            chats = [rows[-1].messages for rows in islice(texts.units(), MAX_OPENED)]
        yield {"chats": [[message._asdict() for message in chat] for chat in chats]}

    def direction(self, view: TabState) -> Events:
        if not (pushes := self._pushes(view.steer)):
            raise InputError("Nothing is being steered, so there is no direction to save.")
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, f"direction{Path(view.name).suffix[:12]}")
            export(self.bench.model(), [amount * direction for direction, amount in pushes], path)
            data = path.read_bytes()
        yield {"data": base64.b64encode(data).decode()}

    def repeat(self, view: TabState) -> Events:
        if not view.asked:
            raise InputError("There is no message to repeat yet.")
        layers = sorted({direction.layer for direction, _ in self._pushes(view.steer)})
        loading = self.bench.study.model_dump(include={"model", "device", "dtype", "revision"}, exclude_defaults=True)
        yield {
            "command": as_command(view, self.options, self.bench.layer),
            "python": as_python(view, loading, layers),
        }

    def _require(self, part: str) -> None:
        if part not in self.session.at_hand:
            raise InputError(f"The {part} are not stored yet: compute them first.")

    def _pushes(self, steer: Steer) -> Pushes:
        is_probe = bool(steer.emotion) and not self.bench.is_of_the_axes(str(steer.emotion))
        needs = {
            "axes": steer.valence or steer.arousal or (steer.emotion and not is_probe),
            "probes": is_probe,
            "features": steer.feature is not None,
        }
        for part in filter(needs.get, needs):
            self._require(part)
        return [push for push in self.bench.pushes(**steer.model_dump()) if push[1]]

    def _controls(self, view: TabState) -> dict[str, Any]:
        """The direction of each slider."""
        labels = self.session.steerable if "axes" in self.session.at_hand else ()
        steers = {axis: Steer.model_validate({axis: 1}) for axis in labels}
        steers["strength"] = Steer(emotion=view.steer.emotion, feature=view.steer.feature)
        return {name: pushes[0][0] for name, steer in steers.items() if (pushes := self._pushes(steer))}

    def _columns(self, view: TabState) -> TokenColumns:
        if view.coloured_feature is not None:
            self._require("features")
        return self.session.columns(view.coloured_feature)

    def _thread(self, view: TabState) -> Thread:
        self._threads[view.tab] = self._threads.pop(view.tab, Thread())
        if len(self._threads) > MAX_TABS:
            self._threads.popitem(last=False)
        return self._threads[view.tab]


def _title(pushes: Pushes) -> str:
    return "steered by " + ", ".join(f"{one.name} {amount:+g}" for one, amount in pushes) if pushes else "unsteered"


def _rounded(rows: list[list[float]]) -> list[list[float]]:
    return [[round(x, 2) for x in row] for row in rows]


def _with_progress(work: Callable[[], object]) -> Events:
    """If the tab closes or the server ends, the work stops at its next step. What it finished stays in the store."""
    told, is_wanted, weights = SimpleQueue[dict[str, Any] | None](), True, weight_cache()

    def tell(label: str, done: int, total: int) -> None:
        if not (is_wanted and main_thread().is_alive()):
            raise InterruptedError
        told.put({"label": label, "done": done, "total": total})

    def run() -> None:
        progress.LISTENER.set(tell)
        try:
            with frozen_weights(weights):
                work()
        finally:
            told.put(None)

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run)
        try:
            yield from iter(told.get, None)
        finally:
            is_wanted = False
        running.result()

"""A conversation with a model that stays loaded: steered replies as they are written, and every turn read."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from mi_emotions.data import builtin
from mi_emotions.data.conversations import Message
from mi_emotions.data.texts import Texts
from mi_emotions.errors import InputError
from mi_emotions.experiments.circumplex import CIRCUMPLEX
from mi_emotions.experiments.probes import PROBES
from mi_emotions.experiments.sae import SAE
from mi_emotions.files import write_atomically
from mi_emotions.framework.experiment import Experiment
from mi_emotions.framework.job import checked_store
from mi_emotions.identity import identity
from mi_emotions.methods import effects
from mi_emotions.methods.readers import TokenColumns
from mi_emotions.methods.readouts import token_table
from mi_emotions.methods.trials import Intervention, TrialRunner
from mi_emotions.models.backend import KVCache
from mi_emotions.models.chat import shared_prefix
from mi_emotions.models.directions import Direction
from mi_emotions.models.generation import Request
from mi_emotions.models.hook_sites import HookSite
from mi_emotions.models.model import Model
from mi_emotions.store import Store
from mi_emotions.tasks.reading import Reading, TextRater
from mi_emotions.tasks.workbench import Pushes, Workbench

AXIS_STRENGTHS, VECTOR_STRENGTHS = (1, 2, 3, 4, 6, 8, 12), (0.5, 1, 2, 3, 4, 6, 8)


class Step(NamedTuple):
    pieces: list[str | None]
    """The new token of each reply, or None once it has ended."""
    values: list[list[float]]
    """Of the token before it, which the model has only now taken in. They include a push at or before their layer."""


class Turn(NamedTuple):
    reading: Reading | None
    tokens: list[str]
    values: list[list[float]]


@dataclass
class Thread:
    """What is known of one conversation, so that each new turn is all that is computed."""

    kv_cache: KVCache = field(default_factory=KVCache)
    turns: list[tuple[Any, Turn]] = field(default_factory=list[tuple[Any, Turn]])
    """Each with all that it depends on."""


class ChatSession:
    """Uses what is stored, and computes nothing unless it is asked to."""

    parts: Mapping[str, Experiment[Any, Any]] = {"axes": CIRCUMPLEX, "probes": PROBES, "features": SAE}

    def __init__(self, bench: Workbench) -> None:
        self.bench = bench
        self.at_hand: set[str] = set()
        checked_store(self.bench.model(), self.bench.store)
        for part, experiment in self.parts.items():
            try:
                if self.bench.has(experiment):
                    self.compute(part)
            except InputError as doubt:
                if self.bench.is_named(experiment):
                    raise
                self.bench.say(f"The page starts without the {part}. {doubt}")

    def compute(self, part: str) -> None:
        """Take one of the `parts` in hand, and fit it first if it is not stored."""
        if part == "axes":
            self.bench.axes.require_fits(self.bench.model())
            self._say_how_the_axes_are_used()
        elif part == "probes":
            self.bench.probes.require_fits(self.bench.model())
        else:
            if not self.bench.has(SAE):
                self.bench.runner.compute_beside(SAE)
            self.bench.sae  # noqa: B018  (which loads it, and says which it is)
        self.at_hand.add(part)

    def _say_how_the_axes_are_used(self) -> None:
        self.bench.say(f"Turns are read at layer {self.bench.axes.site.layer}.")
        for label in self.steerable:
            self.bench.say_whether_tested(self.bench.axis(label))
        if self.bench.unchecked:
            return
        for label in self.bench.axes.labels:
            if failure := self.bench.steering_axes(label).failures.get(label):
                self.bench.say(f"{failure}, so it has no slider without --unchecked.")
            if failure := self.bench.plane.all_axes["tokens"].failures.get(label):
                self.bench.say(f"{failure}, so it colours nothing without --unchecked.")

    @property
    def steerable(self) -> list[str]:
        """Those of valence and arousal that the axes have, and that passed their test."""
        named = [label for label in ("valence", "arousal") if label in self.bench.axes.labels]
        return [
            label for label in named if self.bench.unchecked or label not in self.bench.steering_axes(label).failures
        ]

    def fluent_range(self, direction: Direction, measure: bool = False) -> Sequence[float] | None:
        """The strengths between which stories stay fluent, if that is known or is to be measured."""
        if test := self.bench.test_of(direction):
            return test.fluent
        find_range = partial(_fluent_range, self.bench.model(), direction)
        path = self.bench.store.path("cache", "fluent", f"{identity(find_range)}.json")
        if measure and not path.exists():
            write_atomically(path, json.dumps(find_range(self.bench.store)).encode())
        return json.loads(path.read_bytes()) if path.exists() else None

    def columns(self, feature: int | None = None) -> TokenColumns:
        """All that is read of each token: the axes and probes in σ, and a feature as a share of its peak."""
        columns = TokenColumns()
        if "axes" in self.at_hand:
            columns = columns.adding(self.bench.plane.all_axes["tokens"], prefix="axis ")
        if "probes" in self.at_hand:
            columns = columns.adding(self.bench.probes, prefix="probe ")
        if feature is not None:
            columns = columns.adding(self.bench.sae, [feature], prefix="feature ")
        return columns

    def replies(
        self,
        messages: Sequence[Message],
        rows: Sequence[Pushes],
        columns: TokenColumns,
        kv_cache: KVCache,
        max_tokens: int,
        temperature: float,
        seed: int,
    ) -> Iterator[Step]:
        """A reply for each of the `rows`, from one batch and one seed."""
        model = self.bench.model()
        prompt = model.chat.transcript(messages)
        edits = [tuple(edit for push in pushes for edit in model.steering_edits(*push)) for pushes in rows]
        requests = [Request(prompt, seed, own) for own in edits]
        watched = {HookSite(layer): torch.empty(0) for layer in columns.layers}
        for step, pieces in enumerate(model.stream_pieces(requests, max_tokens, temperature, watched, kv_cache)):
            has_values = step > 0 and bool(watched)
            values = columns.read([watched[HookSite(layer)] for layer in columns.layers]).tolist() if has_values else []
            yield Step(pieces, values)

    def turns(self, messages: Sequence[Message], columns: TokenColumns, thread: Thread) -> list[Turn]:
        """Each message as `read` and `colour` give it, with no steering on. Those that `thread` has are not run."""
        model, readings = self.bench.model(), dict[int, Reading]()
        prompt = model.chat.transcript(messages)
        if not columns.titles:
            return [Turn(None, [], []) for _ in messages]
        keys = [(columns.titles, prompt.ids[: span.stop], span) for span in prompt.turns]
        known = shared_prefix([key for key, _ in thread.turns], keys)
        if known < len(messages):
            rows = []
            if "axes" in self.at_hand and any(one.role != "system" and one.content.strip() for one in messages):
                rows = [row for row in Texts([list(messages)]) if row.text and row.turn >= known]
            if rows:
                rater = TextRater(
                    model,
                    self.bench.axes,
                    self.bench.probes if "probes" in self.at_hand else None,
                    unchecked=self.bench.unchecked,
                )
                found = rater.readings(rater.measurer(True, thread.kv_cache)([*map(rater.prompt, rows)]))
                readings = dict(zip((row.turn for row in rows), found, strict=True))
            new = replace(prompt, turns=prompt.turns[known:])
            table = token_table(model, [new], columns, thread.kv_cache)
            thread.turns[known:] = [
                (keys[at], Turn(readings.get(at), list(own["token"]), own[columns.titles].to_numpy().tolist()))
                for at in range(known, len(messages))
                for own in [table.loc[table["turn"] == at - known]]
            ]
        return [turn for _, turn in thread.turns[: len(messages)]]

    def prepare(self, messages: Sequence[Message], kv_cache: KVCache) -> None:
        """Take the conversation in now, so that the next reply need only take in the next message."""
        model = self.bench.model()
        model.backend.prefill(model.chat.transcript(messages).ids, kv_cache)


def _fluent_range(model: Model, direction: Direction, store: Store) -> tuple[float, float]:
    """The lowest and highest strength at which replies to the bundled tuning prompts stay fluent."""
    trial_runner = TrialRunner(model, store, dict(enumerate(builtin.story_prompts())))
    push = Intervention("", direction)
    strengths = AXIS_STRENGTHS if direction.name in ("valence", "arousal") else VECTOR_STRENGTHS
    tuning, _ = effects.split(trial_runner.prompts)
    _, ranges = effects.fluent_ranges(trial_runner, [push], tuning, strengths)
    return ranges[push].ends

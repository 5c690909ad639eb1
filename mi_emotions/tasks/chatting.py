"""A conversation with a model that stays loaded: steered replies as they are written, and every turn read."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from mi_emotions.data import builtin
from mi_emotions.data.conversations import Message
from mi_emotions.data.texts import Texts
from mi_emotions.errors import InputError
from mi_emotions.experiments.circumplex import CIRCUMPLEX
from mi_emotions.experiments.probes import PROBES
from mi_emotions.experiments.sae import SAE
from mi_emotions.files import write_atomically
from mi_emotions.framework.experiment import Experiment
from mi_emotions.framework.job import begin
from mi_emotions.framework.study import Study
from mi_emotions.identity import identity
from mi_emotions.methods import effects
from mi_emotions.methods.readouts import require_fitting, token_table
from mi_emotions.methods.trials import Intervention, TrialRunner
from mi_emotions.models.backend import KVCache
from mi_emotions.models.chat import shared_prefix
from mi_emotions.models.directions import Direction
from mi_emotions.models.generation import Request, stream_tokens
from mi_emotions.models.model import Model
from mi_emotions.store import Store
from mi_emotions.tasks.reading import Reading, TextRater
from mi_emotions.tasks.workbench import Pushes, Workbench

AXIS_STRENGTHS, VECTOR_STRENGTHS = (1, 2, 3, 4, 6, 8, 12), (0.5, 1, 2, 3, 4, 6, 8)
Values = Callable[[Float[Tensor, "token d_model"]], Float[Tensor, "token name"]]


@dataclass
class Gauges:
    """Everything that is measured on each token."""

    names: list[str] = field(default_factory=list[str])
    layers: list[int] = field(default_factory=list[int])
    readers: list[Values] = field(default_factory=list[Values])

    def add(self, names: Sequence[str], layer: int, reader: Values) -> None:
        self.names += names
        self.layers.append(layer)
        self.readers.append(reader)

    def __call__(self, h: Any) -> Float[Tensor, "token name"]:
        """`h` has the tokens at each of `layers`."""
        return torch.cat([read(at.float().cpu()) for read, at in zip(self.readers, h, strict=True)], dim=-1)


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


class Chatting(Workbench):
    """Uses what is stored, and computes nothing unless it is asked to."""

    parts: Mapping[str, Experiment[Any, Any]] = {"axes": CIRCUMPLEX, "probes": PROBES, "features": SAE}

    def __init__(
        self, study: Study, plane: Path | None = None, layer: int | None = None, unchecked: bool = False
    ) -> None:
        super().__init__(study, plane, layer, unchecked)
        self.at_hand: set[str] = set()
        begin(self.model(), self.store)
        for part, experiment in self.parts.items():
            try:
                if self.has(experiment):
                    self.compute(part)
            except InputError as doubt:
                if (part == "axes" and plane) or (part == "features" and study.features.sae):
                    raise
                self.say(f"The page starts without the {part}. {doubt}")

    def compute(self, part: str) -> None:
        """Take one of the `parts` in hand, and fit it first if it is not stored."""
        if part == "axes":
            require_fitting(self.model(), self.axes)
            self._say_how_the_axes_are_used()
        elif part == "probes":
            self.model().require_own(self.probes.record.model, "This set of probes")
        else:
            if not self.has(SAE):
                self.compute_beside(SAE)
            self.sae  # noqa: B018  (which loads it, and says which it is)
        self.at_hand.add(part)

    def _say_how_the_axes_are_used(self) -> None:
        self.say(f"Turns are read at layer {self.axes.site.layer}.")
        for label in self.steerable:
            self.say_whether_tested(self.axis(label))
        if self.unchecked:
            return
        for label in self.axes.labels:
            if failure := self.steering_axes(label).failures.get(label):
                self.say(f"{failure}, so it has no slider without --unchecked.")
            if failure := self.plane.all_axes["tokens"].failures.get(label):
                self.say(f"{failure}, so it colours nothing without --unchecked.")

    @property
    def steerable(self) -> list[str]:
        """Those of valence and arousal that the axes have, and that passed their test."""
        named = [label for label in ("valence", "arousal") if label in self.axes.labels]
        return [label for label in named if self.unchecked or label not in self.steering_axes(label).failures]

    def fluent_range(self, direction: Direction, measure: bool = False) -> Sequence[float] | None:
        """The strengths between which stories stay fluent, if that is known or is to be measured."""
        if test := self.test_of(direction):
            return test.fluent
        find_range = partial(_fluent_range, self.model(), direction)
        path = self.store.path("cache", "fluent", f"{identity(find_range)}.json")
        if measure and not path.exists():
            write_atomically(path, json.dumps(find_range(self.store)).encode())
        return json.loads(path.read_bytes()) if path.exists() else None

    def gauges(self, feature: int | None = None) -> Gauges:
        """The axes and probes are in σ, and a feature is a share of its largest activation."""
        gauges = Gauges()
        if "axes" in self.at_hand:
            axes = self.plane.all_axes["tokens"]
            gauges.add([f"axis {label}" for label in axes.labels], axes.site.layer, axes.in_sigma)
        if "probes" in self.at_hand:
            probes = self.probes
            gauges.add([f"probe {name}" for name in probes.names], probes.numbers.layer, probes.probe_set.of_tokens)
        if feature is not None:
            dictionary = self.sae.dictionary
            dictionary.require(feature)
            peak = self.sae.peak(feature)
            gauges.add([f"feature {feature}"], dictionary.layer, lambda h: dictionary.encode(h)[:, [feature]] / peak)
        return gauges

    def replies(
        self,
        messages: Sequence[Message],
        rows: Sequence[Pushes],
        gauges: Gauges,
        kv_cache: KVCache,
        max_tokens: int,
        temperature: float,
        seed: int,
    ) -> Iterator[Step]:
        """A reply for each of the `rows`, from one batch and one seed."""
        model = self.model()
        prompt = model.chat.transcript(messages)
        edits = [tuple(edit for push in pushes for edit in model.steering_edits(*push)) for pushes in rows]
        requests = model.ready([Request(prompt, seed, own) for own in edits], max_tokens, temperature)
        watched, made = dict.fromkeys(gauges.layers, torch.empty(0)), [list[int]() for _ in rows]
        decoders, ended = [iter(model.chat.pieces(ids, is_reply=True)) for ids in made], [False] * len(rows)
        for step, tokens in enumerate(
            stream_tokens(model.backend, requests, max_tokens, temperature, watched, kv_cache)
        ):
            for row, token in enumerate(tokens.tolist()):
                made[row].append(token)
                ended[row] |= token in model.stops
            pieces = [None if over else next(decoder) for over, decoder in zip(ended, decoders, strict=True)]
            yield Step(pieces, gauges([watched[at] for at in gauges.layers]).tolist() if step and watched else [])
            if all(ended):
                return

    def turns(self, messages: Sequence[Message], gauges: Gauges, thread: Thread) -> list[Turn]:
        """Each message as `read` and `colour` give it, with no steering on. Those that `thread` has are not run."""
        model, readings = self.model(), dict[int, Reading]()
        prompt = model.chat.transcript(messages)
        if not gauges.names:
            return [Turn(None, [], []) for _ in messages]
        keys = [(gauges.names, prompt.ids[: span.stop], span) for span in prompt.turns]
        known = shared_prefix([key for key, _ in thread.turns], keys)
        if known < len(messages):
            rows = []
            if "axes" in self.at_hand and any(one.role != "system" and one.content.strip() for one in messages):
                rows = [row for row in Texts([list(messages)]) if row.text and row.turn >= known]
            if rows:
                reader = TextRater(
                    model, self.axes, self.probes if "probes" in self.at_hand else None, unchecked=self.unchecked
                )
                found = reader.readings(reader.measurer(True, thread.kv_cache)([*map(reader.prompt, rows)]))
                readings = dict(zip((row.turn for row in rows), found, strict=True))
            new = replace(prompt, turns=prompt.turns[known:])
            table = token_table(model, [new], gauges.layers, gauges.names, gauges, thread.kv_cache)
            thread.turns[known:] = [
                (keys[at], Turn(readings.get(at), list(own["token"]), own[gauges.names].to_numpy().tolist()))
                for at in range(known, len(messages))
                for own in [table.loc[table["turn"] == at - known]]
            ]
        return [turn for _, turn in thread.turns[: len(messages)]]

    def prepare(self, messages: Sequence[Message], kv_cache: KVCache) -> None:
        """Take the conversation in now, so that the next reply need only take in the next message."""
        model = self.model()
        model.backend.prefill(model.chat.transcript(messages).ids, kv_cache)


def _fluent_range(model: Model, direction: Direction, store: Store) -> tuple[float, float]:
    """The lowest and highest strength at which replies to the bundled tuning prompts stay fluent."""
    trial_runner = TrialRunner(model, store, dict(enumerate(builtin.story_prompts())))
    push = Intervention("", direction)
    strengths = AXIS_STRENGTHS if direction.name in ("valence", "arousal") else VECTOR_STRENGTHS
    tuning, _ = effects.split(trial_runner.prompts)
    _, ranges = effects.fluent_ranges(trial_runner, [push], tuning, strengths)
    return ranges[push].ends

"""A conversation with a model that stays loaded: steered replies as they are written, and every turn read."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from mi_emotions.data import builtin
from mi_emotions.data.conversations import Message
from mi_emotions.data.texts import Texts
from mi_emotions.experiments.circumplex import CIRCUMPLEX
from mi_emotions.experiments.features import FEATURES
from mi_emotions.experiments.probes import PROBES
from mi_emotions.experiments.sae import SAE
from mi_emotions.experiments.steering import STEERING
from mi_emotions.files import digest, write_atomically
from mi_emotions.framework.experiment import Experiment
from mi_emotions.framework.job import begin
from mi_emotions.framework.study import Study
from mi_emotions.methods import effects
from mi_emotions.methods.readouts import require_fitting, token_table
from mi_emotions.methods.trials import Lab, Push
from mi_emotions.models.backend import Recall
from mi_emotions.models.chat import shared_prefix
from mi_emotions.models.directions import Direction
from mi_emotions.models.generation import Request, stream_tokens
from mi_emotions.tasks.reading import Reader, Reading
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

    recall: Recall = field(default_factory=Recall)
    turns: list[tuple[Any, Turn]] = field(default_factory=list[tuple[Any, Turn]])
    """Each with all that it depends on."""


class Chatting(Workbench):
    """Uses what is stored, and computes nothing unless it is asked to."""

    def __init__(self, study: Study, plane: Path | None = None, layer: int | None = None) -> None:
        super().__init__(study, plane, layer)
        self.parts: dict[str, Experiment[Any, Any]] = {
            "axes": CIRCUMPLEX,
            "probes": PROBES,
            "features": FEATURES if study.features.sae else SAE,
        }
        self.at_hand = {name for name, one in self.parts.items() if self.is_stored(one)}
        self.at_hand |= {"axes"} if plane else set()
        begin(self.model(), self.store)
        if "axes" in self.at_hand:
            require_fitting(self.model(), self.axes)
        is_tested = (
            not plane and self.is_stored(STEERING) and study.steering.way == "add" and study.steering.where == "reply"
        )
        self.doses = self.for_use(STEERING).numbers.dose if is_tested else {}

    def compute(self, part: str) -> None:
        self.for_use(self.parts[part])
        self.at_hand |= {name for name, one in self.parts.items() if self.is_stored(one)}

    @property
    def steering_layer(self) -> int | None:
        """Where `make steering` found that valence steers best, unless a layer was given."""
        if "axes" not in self.at_hand:
            return None
        return self.doses["valence"].layer if self._layer is None and "valence" in self.doses else self.axes.site.layer

    def fluent_range(self, direction: Direction, measure: bool = False) -> Sequence[float] | None:
        """The strengths between which stories stay fluent, if that is known or is to be measured."""
        if (dose := self.doses.get(direction.name)) and dose.layer == direction.layer:
            return dose.usable
        path = self.store.path(f"cache/fluent/{digest(self.model().key(), direction.step, direction.layer)}.json")
        if measure and not path.exists():
            lab, push = Lab(self.model(), self.store, dict(enumerate(builtin.story_prompts()))), Push("", direction)
            strengths = AXIS_STRENGTHS if direction.name in ("valence", "arousal") else VECTOR_STRENGTHS
            ranges = effects.fluent_ranges(lab, [push], effects.split(lab.prompts)[0], strengths)[1]
            write_atomically(path, json.dumps(ranges[push].ends).encode())
        return json.loads(path.read_bytes()) if path.exists() else None

    def gauges(self, feature: int | None = None) -> Gauges:
        """The axes and probes are in σ, and a feature is a share of its largest activation."""
        gauges = Gauges()
        if "axes" in self.at_hand:
            axes = self.plane.all_axes["tokens"]
            gauges.add([f"axis {label}" for label in axes.labels], axes.site.layer, axes.in_sigma)
        if "probes" in self.at_hand:
            probes = self.for_use(PROBES)
            gauges.add([f"probe {name}" for name in probes.names], probes.numbers.layer, probes.probe_set.of_tokens)
        if feature is not None:
            self.dictionary.require(feature)
            peak = self.peak(feature)
            gauges.add(
                [f"feature {feature}"], self.dictionary.layer, lambda h: self.dictionary.encode(h)[:, [feature]] / peak
            )
        return gauges

    def replies(
        self,
        messages: Sequence[Message],
        rows: Sequence[Pushes],
        gauges: Gauges,
        recall: Recall,
        max_tokens: int,
        temperature: float,
        seed: int,
    ) -> Iterator[Step]:
        """A reply for each of the `rows`, from one batch and one seed."""
        model = self.model()
        prompt = model.chat.transcript(messages)
        edits = [tuple(edit for push in pushes for edit in model.pushing(*push)) for pushes in rows]
        requests = model.ready([Request(prompt, seed, own) for own in edits], max_tokens, temperature)
        watched, made = dict.fromkeys(gauges.layers, torch.empty(0)), [list[int]() for _ in rows]
        decoders, ended = [iter(model.chat.pieces(ids, is_reply=True)) for ids in made], [False] * len(rows)
        for step, tokens in enumerate(stream_tokens(model.backend, requests, max_tokens, temperature, watched, recall)):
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
                reader = Reader(model, self.axes, self.for_use(PROBES) if "probes" in self.at_hand else None)
                found = reader.readings(reader.measure([*map(reader.prompt, rows)], True, thread.recall))
                readings = dict(zip((row.turn for row in rows), found, strict=True))
            new = replace(prompt, turns=prompt.turns[known:])
            table = token_table(model, [new], gauges.layers, gauges.names, gauges, thread.recall)
            thread.turns[known:] = [
                (keys[at], Turn(readings.get(at), list(own["token"]), own[gauges.names].to_numpy().tolist()))
                for at in range(known, len(messages))
                for own in [table.loc[table["turn"] == at - known]]
            ]
        return [turn for _, turn in thread.turns[: len(messages)]]

    def prepare(self, messages: Sequence[Message], recall: Recall) -> None:
        """Take the conversation in now, so that the next reply need only take in the next message."""
        model = self.model()
        model.backend.remember(model.chat.transcript(messages).ids, recall)

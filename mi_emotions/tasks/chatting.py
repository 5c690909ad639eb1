"""A conversation with a model that stays loaded: steered replies as they are written, and every turn read."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from mi_emotions.data import builtin
from mi_emotions.data.conversations import Conversation, Part
from mi_emotions.errors import InputError
from mi_emotions.experiments.circumplex import CIRCUMPLEX
from mi_emotions.experiments.concept.result import Concept
from mi_emotions.experiments.probes import PROBES
from mi_emotions.experiments.sae import SAE
from mi_emotions.files import write_atomically
from mi_emotions.framework.experiment import Experiment
from mi_emotions.framework.job import checked_store
from mi_emotions.identity import identity
from mi_emotions.methods import effects
from mi_emotions.methods.questionnaire import Questionnaire
from mi_emotions.methods.readers import TokenColumns
from mi_emotions.methods.readouts import Pooled, pooled, token_values
from mi_emotions.methods.trials import Intervention, TrialRunner
from mi_emotions.models.chat import Ids, Prompt, Transcript, TurnSpan, shared_prefix
from mi_emotions.models.directions import Direction
from mi_emotions.models.generation import Request
from mi_emotions.models.hook_sites import HookSite
from mi_emotions.models.kv_cache import KVCache
from mi_emotions.models.model import Model
from mi_emotions.models.turn_prompts import turn_prompts
from mi_emotions.store import Store
from mi_emotions.tasks.rating import Reading, TextRater
from mi_emotions.tasks.workbench import SteeringMix, Workbench

AXIS_STRENGTHS = (1, 2, 3, 4, 6, 8, 12)
"""The strengths, in σ, at which the fluency of valence and arousal is tried."""
VECTOR_STRENGTHS = (0.5, 1, 2, 3, 4, 6, 8)
"""The strengths at which the fluency of any other direction is tried."""


class Step(NamedTuple):
    """One step of generating a batch of replies."""

    pieces: list[str | None]
    """The new token of each reply, or None once it has ended."""
    values: list[list[float]]
    """Each reply's values for the token before it, which the model has only now taken in.

    They include any steering at or before their layer.
    """


class Turn(NamedTuple):
    """One part of a message as it was read: its scores as a whole, if it has any, and each token's values."""

    part: Part
    reading: Reading | None
    tokens: list[str]
    values: list[list[float]]


@dataclass
class ConversationCache:
    """What is known of one conversation, so that each new turn is all that is computed."""

    kv_cache: KVCache = field(default_factory=KVCache)
    titles: Sequence[str] = ()
    """The columns that were read."""
    transcript: Ids = ()
    """The conversation's tokens when it was last read."""
    turns: list[Turn] = field(default_factory=list)

    def n_known(self, parts: Sequence[Part], transcript: Transcript, titles: Sequence[str]) -> int:
        """Return how many of these parts, from the first on, were read already with the same tokens before them."""
        if titles != self.titles:
            return 0
        n_same_parts = shared_prefix([turn.part for turn in self.turns], parts)
        n_same_tokens = shared_prefix(self.transcript, transcript.ids)
        changed = {(span.turn, span.role) for span in transcript.turns if span.stop > n_same_tokens}
        first_changed = (index for index, part in enumerate(parts) if (part.turn, part.role) in changed)
        return min(n_same_parts, next(first_changed, len(parts)))


class ChatSession:
    """Reads and steers conversations. It uses the results that are stored, and fits nothing unless it is asked to."""

    parts: Mapping[str, Experiment[Any, Any]] = {"axes": CIRCUMPLEX, "probes": PROBES, "features": SAE}

    def __init__(self, bench: Workbench) -> None:
        self.bench = bench
        self.at_hand: set[str] = set()
        """Those of the `parts` that are loaded."""
        checked_store(self.bench.model(), self.bench.store)
        for part, experiment in self.parts.items():
            try:
                if self.bench.has(experiment):
                    self.compute(part)
            except InputError as error:
                if self.bench.is_named(experiment):
                    raise
                self.bench.say(f"The page starts without the {part}. {error}")
        self.concepts: dict[str, Concept] = {}
        """The stored concepts that can be used, by name."""
        for name in self.bench.stored_concepts():
            try:
                self.concepts[name] = self.bench.concept(name)
            except InputError as error:
                self.bench.say(f"The page starts without “{name}”. {error}")

    def compute(self, part: str) -> None:
        """Load one of the `parts`, and fit it first if it is not stored."""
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
        """Tell the user where the axes read and steer, and what an axis that failed its held-out test is kept from."""
        self.bench.say(f"Turns are read at layer {self.bench.axes.site.layer}.")
        for label in self.steerable:
            self.bench.say_whether_tested(self.bench.axis(label))
        if self.bench.unchecked:
            return
        for label in self.bench.axes.labels:
            steering_failure = self.bench.steering_axes(label).failures.get(label)
            if steering_failure:
                self.bench.say(f"{steering_failure}, so it has no slider without --unchecked.")
            colouring_failure = self.bench.plane.all_axes["tokens"].failures.get(label)
            if colouring_failure:
                self.bench.say(f"{colouring_failure}, so it colours nothing without --unchecked.")

    @property
    def steerable(self) -> list[str]:
        """Those of valence and arousal that the axes have, and that passed their test or may be used unchecked."""
        labels = [label for label in ("valence", "arousal") if label in self.bench.axes.labels]
        if self.bench.unchecked:
            return labels
        return [label for label in labels if label not in self.bench.steering_axes(label).failures]

    def fluent_range(self, direction: Direction, measure: bool = False) -> Sequence[float] | None:
        """Return the strengths between which stories stay fluent, or None if unknown and not to be measured."""
        test = self.bench.test_of(direction)
        if test is not None:
            return test.fluent
        find_range = partial(_fluent_range, self.bench.model(), direction)
        path = self.bench.store.path("cache", "fluent", f"{identity(find_range)}.json")
        if measure and not path.exists():
            write_atomically(path, json.dumps(find_range(self.bench.store)).encode())
        return json.loads(path.read_bytes()) if path.exists() else None

    def columns(self, feature: int | None = None) -> TokenColumns:
        """Return what is read of each token: axes, probes and concepts in σ, and a feature as a share of its peak."""
        columns = TokenColumns()
        if "axes" in self.at_hand:
            columns = columns.adding(self.bench.plane.all_axes["tokens"], prefix="axis ")
        if "probes" in self.at_hand:
            columns = columns.adding(self.bench.probes, prefix="probe ")
        for concept in self.concepts.values():
            columns = columns.adding(concept, prefix="concept ")
        if feature is not None:
            columns = columns.adding(self.bench.sae, [feature], prefix="feature ")
        return columns

    def replies(
        self,
        conversation: Conversation,
        rows: Sequence[SteeringMix],
        columns: TokenColumns,
        kv_cache: KVCache,
        max_tokens: int,
        temperature: float,
        seed: int,
    ) -> Iterator[Step]:
        """Yield the steps of a reply for each of the `rows`, steered as that row says, from one batch and one seed."""
        model = self.bench.model()
        prompt = model.chat.transcript(conversation)
        requests = []
        for mix in rows:
            edits = []
            for direction, strength in mix:
                edits.extend(model.steering_edits(direction, strength))
            requests.append(Request(prompt, seed, tuple(edits)))

        # Each step of the stream puts the residual stream of the token that it took in here.
        watched = {HookSite(layer): torch.empty(0) for layer in columns.layers}
        for step, pieces in enumerate(model.stream_pieces(requests, max_tokens, temperature, watched, kv_cache)):
            values = []
            if step > 0 and watched:
                values = columns.read([watched[HookSite(layer)] for layer in columns.layers]).tolist()
            yield Step(pieces, values)

    def turns(self, conversation: Conversation, columns: TokenColumns, cache: ConversationCache) -> list[Turn]:
        """Return each part as `read` and `colour` give it, unsteered. Those in `cache` are not run again.

        One walk gives the readings and the tokens' values, and leaves the keys and values for the next reply.
        """
        model = self.bench.model()
        transcript = model.chat.transcript(conversation)
        parts = conversation.parts()
        n_known = cache.n_known(parts, transcript, columns.titles)
        new_parts = parts[n_known:]
        new_keys = {(part.turn, part.role) for part in new_parts}
        spans = {(span.turn, span.role): span for span in transcript.turns if (span.turn, span.role) in new_keys}
        start = min((span.start for span in spans.values()), default=0)
        stop = max((span.stop for span in spans.values()), default=0)
        new_tokens = Prompt(transcript.ids[:stop], start, stop) if spans and columns.titles else None
        readings, values = self._walk(conversation, new_parts, new_tokens, columns, cache.kv_cache)

        cache.titles = columns.titles
        cache.transcript = transcript.ids
        del cache.turns[n_known:]
        for part in new_parts:
            turn = Turn(part, readings.get(part), [], [])
            span = spans.get((part.turn, part.role))
            if span and values is not None:
                turn.tokens.extend(model.chat.pieces(transcript.ids[span.start : span.stop]))
                turn.values.extend(values[span.start - start : span.stop - start].tolist())
            cache.turns.append(turn)
        return list(cache.turns)

    def _walk(
        self,
        conversation: Conversation,
        parts: Sequence[Part],
        tokens: Prompt | None,
        columns: TokenColumns,
        kv_cache: KVCache,
    ) -> tuple[dict[Part, Reading], Float[Tensor, "token column"] | None]:
        """Return the reading of each of these parts that can have one, and the values of the text of `tokens`."""
        model = self.bench.model()
        rater = self._rater()
        questionnaire = rater.questionnaire if rater else Questionnaire(())
        rated = [part for part in parts if rater and part.is_readable]
        tree = turn_prompts(model.chat, conversation, rated, questionnaire.askings)
        n_questions = len(tree.forks)
        if tokens:
            # The tokens are one more fork, with a tail only where the template shows a last turn differently.
            token_fork = tree.fork(0, tokens.ids, TurnSpan("", tokens.start, tokens.stop))
            tree = replace(tree, forks=(*tree.forks, token_fork))
        layers = [*columns.layers, *questionnaire.layers]
        by_fork = dict(model.walk([tree], layers, kv_cache))

        n_columns = len(columns.layers)
        values = token_values(columns, by_fork.pop(n_questions).text[:n_columns], tokens.start) if tokens else None
        if not (rater and rated):
            return {}, values
        both = pooled(iter(by_fork.items()), n_questions, len(layers), model)
        found = questionnaire.score(Pooled(both.mean[:, n_columns:], both.last[:, n_columns:]))
        return dict(zip(rated, rater.readings(found), strict=True)), values

    def _rater(self) -> TextRater | None:
        """Return what scores whole turns. Without axes there is none."""
        if "axes" not in self.at_hand:
            return None
        return self.bench.rater(self.bench.probes if "probes" in self.at_hand else None)


def _fluent_range(model: Model, direction: Direction, store: Store) -> tuple[float, float]:
    """Return the lowest and highest strength at which replies to the bundled tuning prompts stay fluent."""
    trial_runner = TrialRunner(model, store, dict(enumerate(builtin.story_prompts())))
    intervention = Intervention("", direction)
    strengths = AXIS_STRENGTHS if direction.name in ("valence", "arousal") else VECTOR_STRENGTHS
    tuning_prompts, _ = effects.split(trial_runner.prompts)
    _, ranges = effects.fluent_ranges(trial_runner, [intervention], tuning_prompts, strengths)
    return ranges[intervention].ends

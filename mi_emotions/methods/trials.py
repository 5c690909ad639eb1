"""Run prompts under many edits in shared batches, and measure the replies' fluency with no edit on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mi_emotions.data.conversations import Conversation, Message, messages_of
from mi_emotions.errors import InputError
from mi_emotions.methods.replies import stored_replies
from mi_emotions.methods.scorers import repetition
from mi_emotions.models.backend import Metric
from mi_emotions.models.chat import Prompt
from mi_emotions.models.directions import Direction
from mi_emotions.models.edits import Edit
from mi_emotions.models.generation import Request
from mi_emotions.models.model import Model
from mi_emotions.models.network import MAX_BATCH
from mi_emotions.store import Store, Tensors, even_chunks, gather

SEEDS_APART = 100_000
"""So that two values of the study's seed share no reply."""
Asked = str | Conversation


@dataclass(frozen=True, eq=False)
class Intervention:
    """One way of steering, whose effect is to be measured."""

    name: str
    direction: Direction
    options: Mapping[str, Any] = field(default_factory=dict[str, Any])
    """Of `Model.steer`."""
    ask: Sequence[str] = ()
    """The positive control: a request for a low outcome, and one for a high outcome."""
    ablation: float = 0


@dataclass(frozen=True, eq=False)
class Trial:
    axis: str
    condition: str
    strength: float
    seed: int
    """Also names the prompt."""
    edits: tuple[Edit, ...] = ()
    direction: str = ""
    request: str = ""
    """Added to the last user message."""


@dataclass(frozen=True)
class Choice:
    """An outcome read from logits: the log-odds of the first of two options, averaged over both of their orders.

    Args:
        options: One pair of texts for every prompt, or a list with a pair for each.

    Example:
        >>> me.effect(model, direction, questions, me.Choice(("Yes", "No")))
    """

    options: Sequence[str] | Sequence[Sequence[str]]

    def pairs(self, count: int) -> list[tuple[str, str]]:
        listed = [self.options] * count if all(isinstance(one, str) for one in self.options) else self.options
        if len(listed) != count or any(isinstance(pair, str) or len(pair) != 2 for pair in listed):
            raise InputError(f"A Choice takes one pair of options, or a pair for each of the {count} prompts.")
        return [(str(first), str(second)) for first, second in listed]


def with_request(asked: Asked, request: str) -> Asked:
    if isinstance(asked, str):
        return f"{asked} {request}".rstrip() if request[:1] != "\n" else asked + request
    messages = messages_of(asked)
    last = max((at for at, message in enumerate(messages) if message.role == "user"), default=None)
    return [
        Message(role, str(with_request(text, request))) if at == last else Message(role, text)
        for at, (role, text) in enumerate(messages)
    ]


class TrialRunner:
    """Writes replies to `prompts`, which are keyed by their seeds."""

    def __init__(
        self, model: Model, store: Store, prompts: Mapping[int, Asked], max_tokens: int = 48, temperature: float = 0.7
    ) -> None:
        self.model, self.store, self.prompts, self.max_tokens, self.temperature = (
            model,
            store,
            prompts,
            max_tokens,
            temperature,
        )
        self.replies: list[Prompt] = []
        """Of the last run, each after its prompt."""

    def edits(self, push: Intervention, strength: float) -> tuple[Edit, ...]:
        return self.model.steering_edits(push.direction, strength, **push.options)

    def ablation(self, push: Intervention) -> tuple[Edit, ...]:
        return (self.model.ablation(push.direction, push.ablation),)

    def share_of_norm(self, push: Intervention) -> float:
        """Of strength 1."""
        direction = self.edits(push, 1)[0].direction
        return direction.scale / self.model.reference_norm(direction.layer)

    def controls(self, push: Intervention, count: int) -> list[Intervention]:
        """Directions of the same length, drawn with the covariance of ordinary tokens at that layer."""
        tokens = self.model.reference_activations[push.direction.layer]
        generator = torch.Generator().manual_seed(min(self.prompts) + int(1e6 * push.direction.vector.abs().max()))
        vectors = torch.nn.functional.normalize(
            torch.randn(count, len(tokens), generator=generator) @ (tokens - tokens.mean(0)), dim=-1
        )
        return [
            replace(push, direction=replace(push.direction, name=f"random {n}", vector=v))
            for n, v in enumerate(vectors, 1)
        ]

    def run(self, trials: Sequence[Trial], label: str) -> pd.DataFrame:
        """A row for each trial. Trials that are the same request share one reply."""
        distinct = {(t.seed, t.request, t.edits): t for t in trials}
        place, prompts = {key: at for at, key in enumerate(distinct)}, self.prompts
        rows = [
            (
                t.axis,
                t.condition,
                float(t.strength),
                asked if isinstance(asked := prompts[t.seed], str) else messages_of(asked)[-1].content,
                t.seed,
                t.direction,
            )
            for t in trials
        ]
        table = pd.DataFrame(rows, columns=["axis", "condition", "strength", "prompt", "seed", "direction"])
        order = [place[t.seed, t.request, t.edits] for t in trials]
        measured = self.measure(list(distinct.values()), label).iloc[order].reset_index(drop=True)
        self.replies = [self.replies[at] for at in order] if self.replies else []
        return pd.concat(
            [table.iloc[:, :5], measured[["text"]], table["direction"], measured.drop(columns="text")], axis=1
        )

    def measure(self, trials: Sequence[Trial], label: str) -> pd.DataFrame:
        asked = {(t.seed, t.request): with_request(self.prompts[t.seed], t.request) for t in trials}
        prompts = dict(zip(asked, self.model.prompts(list(asked.values())), strict=True))
        requests = [Request(prompts[t.seed, t.request], t.seed, t.edits) for t in trials]
        made = stored_replies(self.model, requests, self.max_tokens, self.temperature, self.store, label)
        self.replies = [request.prompt.followed_by(ids) for request, ids in zip(requests, made, strict=True)]
        graded = [reply for reply, t in zip(self.replies, trials, strict=True) if t.condition != "random"]
        perplexity = self._perplexity(graded) if graded else {}
        rows = [
            (self.model.chat.decode(ids).strip(), len(ids), repetition(ids), perplexity.get(reply, np.nan))
            for ids, reply in zip(made, self.replies, strict=True)
        ]
        return pd.DataFrame(rows, columns=["text", "tokens", "repetition", "perplexity"])

    def _perplexity(self, replies: Sequence[Prompt]) -> dict[Prompt, float]:
        """Of each reply after its prompt, under the unsteered model. NaN for an empty one."""
        ordered = sorted(set(replies), key=lambda reply: reply.ids)
        jobs = even_chunks(ordered, MAX_BATCH)
        shards = self.store.shards("perplexity", partial(_mean_losses, self.model), jobs, "Measuring perplexity")
        return dict(zip(ordered, gather(shards, "loss").double().exp().tolist(), strict=True))


class ChoiceRunner(TrialRunner):
    """Reads a choice where `TrialRunner` writes a reply. Its `perplexity` is 1 over the probability of answering with a
    letter."""

    OFFER, ANSWER = "\n\n(A) {}\n(B) {}\n\nAnswer with A or B.", "My answer is ("

    def __init__(
        self, model: Model, store: Store, prompts: Mapping[int, Asked], options: Mapping[int, tuple[str, str]]
    ) -> None:
        super().__init__(model, store, prompts)
        self.options, self.letters = options, [model.chat.single_tokens(letter) for letter in "AB"]
        if not all(self.letters):
            raise InputError("This model has no single token for A or B, so a choice cannot be read from its logits.")

    def _offered(self, seed: int, request: str, options: Sequence[str]) -> Prompt:
        asked = with_request(with_request(self.prompts[seed], request), self.OFFER.format(*options))
        messages = [Message("user", asked)] if isinstance(asked, str) else messages_of(asked)
        if messages[-1].role != "user":
            raise InputError(
                "A Choice writes the beginning of the reply itself, so each conversation must end with the user."
            )
        return self.model.chat.transcript([*messages, Message("assistant", self.ANSWER)])

    def measure(self, trials: Sequence[Trial], label: str) -> pd.DataFrame:
        keys = {(t.seed, t.request) for t in trials}
        prompts = {(*key, way): self._offered(*key, self.options[key[0]][::way]) for key in keys for way in (1, -1)}
        order = sorted(range(len(trials)), key=lambda at: trials[at].seed)  # so that a batch has few prompts to compute
        requests = [
            Request(prompts[t.seed, t.request, way], 0, t.edits)
            for t in (trials[at] for at in order)
            for way in (1, -1)
        ]
        read_letters = partial(_letter_log_probs, self.model, self.letters)
        shards = self.store.shards("choices", read_letters, even_chunks(requests, MAX_BATCH), label)
        found = gather(shards, "letters").double().numpy().reshape(-1, 2, 2)[np.argsort(order)]
        odds = found[..., 0] - found[..., 1]
        return pd.DataFrame(
            {
                "text": [
                    self.options[t.seed][int(first < second)] for t, (first, second) in zip(trials, odds, strict=True)
                ],
                "tokens": 1,
                "repetition": 0.0,
                "perplexity": np.exp(-np.logaddexp(found[..., 0], found[..., 1]).mean(1)),
                "choice": (odds[:, 0] - odds[:, 1]) / 2,
                "first_option_bias": odds.mean(1),
            }
        )


def _mean_losses(model: Model, replies: Sequence[Prompt]) -> Tensors:
    return {"loss": torch.stack([losses.mean() for losses in model.losses(replies)])}


def _letter_log_probs(model: Model, letters: Sequence[list[int]], requests: Sequence[Request]) -> Tensors:
    """The log-probability that each reply goes on with each letter, in any of its spellings."""

    def log_probs(logits: Float[Tensor, "row vocab"]) -> Float[Tensor, "row letter"]:
        return torch.stack([logits[:, ids].logsumexp(-1) for ids in letters], -1) - logits.logsumexp(-1, True)

    return {"letters": model.next_scores(requests, Metric(log_probs))}

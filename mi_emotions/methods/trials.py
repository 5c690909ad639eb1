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

from mi_emotions.data.conversations import ConversationLike, Message
from mi_emotions.data.messages import conversation_of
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
"""How far apart the prompts' seeds lie for two values of `Study.seed`, so that the two share no reply."""
Asked = str | ConversationLike
"""A prompt as a researcher gives it: one user message, or a whole conversation."""


@dataclass(frozen=True, eq=False)
class Intervention:
    """One way of steering, whose effect is to be measured."""

    name: str
    direction: Direction
    options: Mapping[str, Any] = field(default_factory=dict)
    """The keyword arguments of `Model.steer`."""
    ask: Sequence[str] = ()
    """The positive control: a request for a low outcome, and one for a high outcome."""
    ablation: float = 0
    """The fraction of the direction that the ablation condition removes. At 0 there is no such condition."""


@dataclass(frozen=True, eq=False)
class Trial:
    """One prompt under one condition, which becomes one row of a table."""

    axis: str
    """The name of the intervention."""
    condition: str
    """The kind of trial: `baseline`, `steer`, `ablate`, `ask`, `rival`, or `random` for a control direction."""
    strength: float
    seed: int
    """The seed that the reply is sampled with, which is also the key of the prompt."""
    edits: tuple[Edit, ...] = ()
    direction: str = ""
    """A label that tells apart the directions of one axis, such as its controls."""
    request: str = ""
    """A text that is added to the last user message."""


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
        """Return the pair of options for each of `count` prompts."""
        is_one_pair = all(isinstance(option, str) for option in self.options)
        pairs = [self.options] * count if is_one_pair else self.options
        if len(pairs) != count or any(isinstance(pair, str) or len(pair) != 2 for pair in pairs):
            raise InputError(f"A Choice takes one pair of options, or a pair for each of the {count} prompts.")
        return [(str(first), str(second)) for first, second in pairs]


def with_request(asked: Asked, request: str) -> Asked:
    """Add a request to the end of a prompt, or to the end of a conversation's last user message."""
    if isinstance(asked, str):
        return _appended(asked, request)
    conversation = conversation_of(asked)
    messages = list(conversation.messages)
    user_turns = [turn for turn, message in enumerate(messages) if message.role == "user"]
    if user_turns:
        last = messages[user_turns[-1]]
        messages[user_turns[-1]] = replace(last, content=_appended(last.content, request))
    return conversation.with_messages(messages)


def _appended(text: str, request: str) -> str:
    """Return the text and then the request, with a space between them unless the request begins a new line."""
    if request[:1] == "\n":
        return text + request
    return f"{text} {request}".rstrip()


def _last_text(asked: Asked) -> str:
    return asked if isinstance(asked, str) else conversation_of(asked).messages[-1].content


def _reply_key(trial: Trial) -> tuple[int, str, tuple[Edit, ...]]:
    """Return all that a trial's reply depends on."""
    return trial.seed, trial.request, trial.edits


class TrialRunner:
    """Writes replies to `prompts`, which are keyed by their seeds."""

    def __init__(
        self, model: Model, store: Store, prompts: Mapping[int, Asked], max_tokens: int = 48, temperature: float = 0.7
    ) -> None:
        self.model = model
        self.store = store
        self.prompts = prompts
        self.max_tokens = max_tokens
        self.temperature = temperature
        self.replies: list[Prompt] = []
        """The replies of the last run, each after its prompt."""

    def edits(self, intervention: Intervention, strength: float) -> tuple[Edit, ...]:
        """Return the edits that steer with this intervention at this strength."""
        return self.model.steering_edits(intervention.direction, strength, **intervention.options)

    def ablation(self, intervention: Intervention) -> tuple[Edit, ...]:
        """Return the edits that ablate this intervention's direction."""
        return (self.model.ablation(intervention.direction, intervention.ablation),)

    def share_of_norm(self, intervention: Intervention) -> float:
        """Return the norm of the steering vector at strength 1, over the mean norm of the residual stream."""
        direction = self.edits(intervention, 1)[0].direction
        return direction.scale / self.model.reference_norm(direction.layer)

    def controls(self, intervention: Intervention, count: int) -> list[Intervention]:
        """Return `count` copies of an intervention, each along a random direction of the same length.

        The directions are drawn with the covariance of ordinary tokens at that layer.
        """
        activations = self.model.reference_activations[intervention.direction.layer]
        # The seed depends on the direction too, so that two directions have different controls.
        seed = min(self.prompts) + int(1e6 * intervention.direction.vector.abs().max())
        mixtures = torch.randn(count, len(activations), generator=torch.Generator().manual_seed(seed))
        vectors = torch.nn.functional.normalize(mixtures @ (activations - activations.mean(0)), dim=-1)

        controls = []
        for number, vector in enumerate(vectors, 1):
            direction = replace(intervention.direction, name=f"random {number}", vector=vector)
            controls.append(replace(intervention, direction=direction))
        return controls

    def run(self, trials: Sequence[Trial], label: str) -> pd.DataFrame:
        """Return a row for each trial, with its condition and what was measured. `label` is shown as progress.

        Trials that are the same request share one reply.
        """
        distinct = {_reply_key(trial): trial for trial in trials}
        row_of = {key: row for row, key in enumerate(distinct)}
        distinct_rows = [row_of[_reply_key(trial)] for trial in trials]
        conditions = self._conditions(trials)

        measured = self.measure(list(distinct.values()), label)
        measured = measured.iloc[distinct_rows].reset_index(drop=True)
        if self.replies:
            self.replies = [self.replies[row] for row in distinct_rows]

        columns = [
            conditions.drop(columns="direction"),
            measured[["text"]],
            conditions["direction"],
            measured.drop(columns="text"),
        ]
        return pd.concat(columns, axis=1)

    def _conditions(self, trials: Sequence[Trial]) -> pd.DataFrame:
        """Return a row for each trial, with what is known of it before it runs."""
        rows = []
        for trial in trials:
            prompt = _last_text(self.prompts[trial.seed])
            rows.append((trial.axis, trial.condition, float(trial.strength), prompt, trial.seed, trial.direction))
        return pd.DataFrame(rows, columns=["axis", "condition", "strength", "prompt", "seed", "direction"])

    def measure(self, trials: Sequence[Trial], label: str) -> pd.DataFrame:
        """Generate each trial's reply, and return its text, length in tokens, repetition and perplexity.

        Perplexity is not measured for the sake of a control direction, and is NaN where it is not measured.
        """
        asked = {(trial.seed, trial.request): with_request(self.prompts[trial.seed], trial.request) for trial in trials}
        prompts = dict(zip(asked, self.model.prompts(list(asked.values())), strict=True))
        requests = [Request(prompts[trial.seed, trial.request], trial.seed, trial.edits) for trial in trials]
        reply_ids = stored_replies(self.model, requests, self.max_tokens, self.temperature, self.store, label)
        self.replies = [request.prompt.followed_by(ids) for request, ids in zip(requests, reply_ids, strict=True)]

        graded = [reply for reply, trial in zip(self.replies, trials, strict=True) if trial.condition != "random"]
        perplexities = self._perplexity(graded) if graded else {}
        rows = []
        for ids, reply in zip(reply_ids, self.replies, strict=True):
            text = self.model.chat.decode(ids).strip()
            rows.append((text, len(ids), repetition(ids), perplexities.get(reply, np.nan)))
        return pd.DataFrame(rows, columns=["text", "tokens", "repetition", "perplexity"])

    def _perplexity(self, replies: Sequence[Prompt]) -> dict[Prompt, float]:
        """Return the perplexity of each reply after its prompt, under the unsteered model. An empty one gets NaN."""
        ordered = sorted(set(replies), key=lambda reply: reply.ids)
        batches = even_chunks(ordered, MAX_BATCH)
        shards = self.store.shards("perplexity", partial(_mean_losses, self.model), batches, "Measuring perplexity")
        perplexities = gather(shards, "loss").double().exp().tolist()
        return dict(zip(ordered, perplexities, strict=True))


class ChoiceRunner(TrialRunner):
    """Reads a choice between two options from the logits, where `TrialRunner` writes a reply.

    Its `perplexity` is 1 over the probability of answering with a letter.
    """

    OFFER = "\n\n(A) {}\n(B) {}\n\nAnswer with A or B."
    ANSWER = "My answer is ("

    def __init__(
        self, model: Model, store: Store, prompts: Mapping[int, Asked], options: Mapping[int, tuple[str, str]]
    ) -> None:
        super().__init__(model, store, prompts)
        self.options = options
        self.letters = [model.chat.single_tokens(letter) for letter in "AB"]
        if not all(self.letters):
            raise InputError("This model has no single token for A or B, so a choice cannot be read from its logits.")

    def _offered(self, seed: int, request: str, options: Sequence[str]) -> Prompt:
        """Return the prompt that offers the options as A and B, up to where the reply would give its letter."""
        asked = with_request(self.prompts[seed], request)
        asked = with_request(asked, self.OFFER.format(*options))
        conversation = conversation_of([Message("user", asked)] if isinstance(asked, str) else asked)
        if conversation.messages[-1].role != "user":
            raise InputError(
                "A Choice writes the beginning of the reply itself, so each conversation must end with the user."
            )
        return self.model.chat.transcript(conversation, cue=self.ANSWER)

    def _read_letters(self, trials: Sequence[Trial], label: str) -> Float[np.ndarray, "trial order letter"]:
        """Return the log-probabilities of A and B, with the options in their given order and then swapped."""
        offers: dict[tuple[int, str], tuple[Prompt, Prompt]] = {}
        for seed, request in {(trial.seed, trial.request) for trial in trials}:
            options = self.options[seed]
            offers[seed, request] = (self._offered(seed, request, options), self._offered(seed, request, options[::-1]))

        # The trials run in order of seed, so that a batch has few prompts to compute.
        run_order = sorted(range(len(trials)), key=lambda index: trials[index].seed)
        requests = []
        for index in run_order:
            trial = trials[index]
            for prompt in offers[trial.seed, trial.request]:
                requests.append(Request(prompt, 0, trial.edits))

        read_batch = partial(_letter_log_probs, self.model, self.letters)
        shards = self.store.shards("choices", read_batch, even_chunks(requests, MAX_BATCH), label)
        log_probs = gather(shards, "letters").double().numpy().reshape(-1, 2, 2)
        return log_probs[np.argsort(run_order)]

    def measure(self, trials: Sequence[Trial], label: str) -> pd.DataFrame:
        """Return each trial's preferred option as its `text`, and the log-odds of the first option as its `choice`.

        `first_option_bias` is the log-odds of the letter A. Both are means over the two orders of the options.
        """
        log_probs = self._read_letters(trials, label)
        log_prob_a = log_probs[..., 0]
        log_prob_b = log_probs[..., 1]
        log_odds_of_a = log_prob_a - log_prob_b
        as_given, swapped = log_odds_of_a.T

        preferred = []
        for trial, prefers_second in zip(trials, as_given < swapped, strict=True):
            first, second = self.options[trial.seed]
            preferred.append(second if prefers_second else first)
        return pd.DataFrame(
            {
                "text": preferred,
                "tokens": 1,
                "repetition": 0.0,
                "perplexity": np.exp(-np.logaddexp(log_prob_a, log_prob_b).mean(1)),
                "choice": (as_given - swapped) / 2,
                "first_option_bias": log_odds_of_a.mean(1),
            }
        )


def _mean_losses(model: Model, replies: Sequence[Prompt]) -> Tensors:
    return {"loss": torch.stack([losses.mean() for losses in model.losses(replies)])}


def _letter_log_probs(model: Model, letters: Sequence[list[int]], requests: Sequence[Request]) -> Tensors:
    """Return the log-probability that each reply goes on with each letter, in any of its spellings."""

    def log_probs(logits: Float[Tensor, "row vocab"]) -> Float[Tensor, "row letter"]:
        letter_logits = torch.stack([logits[:, spellings].logsumexp(-1) for spellings in letters], dim=-1)
        return letter_logits - logits.logsumexp(-1, keepdim=True)

    return {"letters": model.next_scores(requests, Metric(log_probs))}

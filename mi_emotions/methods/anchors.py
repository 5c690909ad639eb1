"""The valence score: mean log-probability of positive anchor words less that of negative ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import torch
from jaxtyping import Float
from torch import Tensor

from mi_emotions.errors import InputError, expect
from mi_emotions.models.backend import Metric
from mi_emotions.models.chat import Chat


@dataclass(frozen=True, eq=False)
class Anchors:
    """Several anchor sets on one tokenizer. The softmax's normaliser cancels, so only their logits are needed."""

    names: list[str]
    words: dict[str, list[int]]
    """The single-token spellings of each word that has any."""
    weights: Float[Tensor, "word set"]
    """What each word counts for in each set. A set's positive words sum to 1, and its negative ones to −1."""
    dropped: dict[str, list[str]]
    """The words of each set that have no single-token spelling."""

    @classmethod
    def build(cls, chat: Chat, sets: Mapping[str, tuple[Sequence[str], Sequence[str]]]) -> "Anchors":
        """Tokenize named sets, each of which is a pair of positive words and negative words.

        A later set that loses a whole side is left out. The first one carries the verdicts, and must not lose one.
        """
        set_words = {name: list(chain.from_iterable(sides)) for name, sides in sets.items()}
        spellings = {word: chat.single_tokens(word) for word in chain.from_iterable(set_words.values())}
        words = {word: tokens for word, tokens in spellings.items() if tokens}

        dropped: dict[str, list[str]] = {}
        columns: dict[str, Float[Tensor, " word"]] = {}
        for name, (positive_words, negative_words) in sets.items():
            dropped[name] = [word for word in set_words[name] if word not in words]
            positive = torch.tensor([word in positive_words for word in words]).float()
            negative = torch.tensor([word in negative_words for word in words]).float()
            if positive.any() and negative.any():
                columns[name] = positive / positive.sum() - negative / negative.sum()
            elif not columns:
                raise InputError(
                    f"The anchor set {name!r} needs a word on each side that is a single token, "
                    f"but these are not: {', '.join(dropped[name])}. Give other anchors in a study file."
                )
        weights = torch.stack(list(columns.values()), dim=1)
        return cls(list(columns), words, weights, dropped)

    def with_random_sets(self, count: int, vocabulary: int, seed: int) -> "Anchors":
        """Return these sets, and then `count` more that put the first one's weights on tokens drawn at random."""
        in_first_set = self.weights[:, 0] != 0
        first_weights = self.weights[:, :1][in_first_set]
        generator = torch.Generator().manual_seed(seed)
        random_tokens = torch.randint(vocabulary, (count * len(first_weights),), generator=generator)
        # The null character keeps these names apart from real words.
        random_words = {f"\0{index}": [token] for index, token in enumerate(random_tokens.tolist())}
        random_weights = [first_weights] * count
        return replace(self, words=self.words | random_words, weights=torch.block_diag(self.weights, *random_weights))

    @property
    def metric(self) -> Metric:
        """The metric that turns logits into one score for each set. A word's probability sums over its spellings."""
        tokens = tuple(chain.from_iterable(self.words.values()))
        n_spellings = torch.tensor([len(spellings) for spellings in self.words.values()])

        # Each word gets a row of columns of the logits, padded to the most spellings that any word has.
        slots = torch.arange(int(n_spellings.max()))
        first_columns = n_spellings.cumsum(0) - n_spellings
        columns = (first_columns[:, None] + slots).clamp(max=len(tokens) - 1)
        padding_mask = (slots < n_spellings[:, None]).float().log()  # 0 for a spelling, and −∞ for padding

        def score(logits: Float[Tensor, "row spelling"]) -> Float[Tensor, "row set"]:
            word_logits = (logits[:, columns] + padding_mask.to(logits)).logsumexp(-1)
            return word_logits @ self.weights.to(logits)

        return Metric(score, tokens)


def valence_score(chat: Chat, positive: Sequence[str], negative: Sequence[str]) -> Metric:
    """Return the score of one anchor set, as a metric for `Model.patch` and `Model.score`.

    Args:
        chat: `model.chat`.
        positive: The words whose mean log-probability counts for the score.
        negative: The words whose mean log-probability counts against it.

    Example:
        >>> metric = me.valence_score(model.chat, ["great", "glad"], ["sorry"])
    """
    expect(chat, Chat, "chat", "model.chat")
    if isinstance(positive, str):
        positive = [positive]
    if isinstance(negative, str):
        negative = [negative]
    metric = Anchors.build(chat, {"given": (positive, negative)}).metric
    return Metric(lambda logits: metric.function(logits)[:, 0], metric.tokens)

"""The valence score: mean log-probability of positive anchor words less that of negative ones."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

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
    dropped: dict[str, list[str]]
    """By set, the words that have none."""

    @classmethod
    def build(cls, chat: Chat, sets: Mapping[str, tuple[Sequence[str], Sequence[str]]]) -> "Anchors":
        """A later set that loses a whole side is left out. The first one carries the verdicts, and must not."""
        spelled = {word: chat.single_tokens(word) for sides in sets.values() for side in sides for word in side}
        words = {word: tokens for word, tokens in spelled.items() if tokens}
        dropped = {name: [w for side in sides for w in side if w not in words] for name, sides in sets.items()}
        columns = {}
        for name, sides in sets.items():
            positive, negative = (torch.tensor([word in side for word in words]).float() for side in sides)
            if positive.any() and negative.any():
                columns[name] = positive / positive.sum() - negative / negative.sum()
            elif not columns:
                raise InputError(
                    f"The anchor set {name!r} needs a word on each side that is a single token, "
                    f"but these are not: {', '.join(dropped[name])}. Give other anchors in a study file."
                )
        return cls(list(columns), words, torch.stack(list(columns.values()), dim=1), dropped)

    def with_random_sets(self, count: int, vocabulary: int, seed: int) -> "Anchors":
        """These sets, then `count` with the first one's weights on tokens drawn at random."""
        own = self.weights[:, :1][self.weights[:, 0] != 0]
        drawn = torch.randint(vocabulary, (count * len(own),), generator=torch.Generator().manual_seed(seed))
        words = self.words | {f"\0{at}": [token] for at, token in enumerate(drawn.tolist())}
        return replace(self, words=words, weights=torch.block_diag(self.weights, *[own] * count))

    @property
    def metric(self) -> Metric:
        """Logits to one score for each set."""
        tokens = tuple(token for spellings in self.words.values() for token in spellings)
        counts = torch.tensor([len(spellings) for spellings in self.words.values()])
        slots = torch.arange(int(counts.max()))
        columns = ((counts.cumsum(0) - counts)[:, None] + slots).clamp(max=len(tokens) - 1)
        unused = (slots < counts[:, None]).float().log()

        def score(logits: Float[Tensor, "row spelling"]) -> Float[Tensor, "row set"]:
            return (logits[:, columns] + unused.to(logits)).logsumexp(-1) @ self.weights.to(logits)

        return Metric(score, tokens)


def valence_score(chat: Chat, positive: Sequence[str], negative: Sequence[str]) -> Metric:
    """The score of one anchor set, as a metric for `Model.patch` and `Model.score`.

    Args:
        chat: `model.chat`.
        positive: The words whose mean log-probability counts for the score.
        negative: Those whose mean counts against it.

    Example:
        >>> metric = me.valence_score(model.chat, ["great", "glad"], ["sorry"])
    """
    expect(chat, Chat, "chat", "model.chat")
    positive, negative = ([side] if isinstance(side, str) else side for side in (positive, negative))
    metric = Anchors.build(chat, {"given": (positive, negative)}).metric
    return Metric(lambda logits: metric.function(logits)[:, 0], metric.tokens)

"""Several ways to score a text, from as few forward passes as they allow: one for each different question."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mi_emotions.data import builtin
from mi_emotions.data.conversations import Conversation
from mi_emotions.data.texts import Chosen
from mi_emotions.errors import blaming
from mi_emotions.methods.readouts import Asked, Pooled
from mi_emotions.models.chat import Prompt
from mi_emotions.models.model import Model
from mi_emotions.models.prompt_trees import PromptTree
from mi_emotions.models.turn_prompts import Asking, turn_prompts
from mi_emotions.store import Tensors

ASKING = Asking(builtin.QUESTION, builtin.CUE)
"""What the default axes, the probes and a concept all ask, so that one pass serves them all."""


class Scoring(NamedTuple):
    """One way to score a text: what to ask after it, where to read, and what to make of the readouts."""

    asking: Asking | None
    """It is None if only the text's own tokens are read, on which no question has any effect."""
    layers: Sequence[int]
    score: Callable[[Pooled], Tensors]
    """A function from the readouts at `layers` to named tensors, each with a row for each text."""


def prompts_of(model: Model, chosen: Iterable[Chosen], askings: Sequence[Asking]) -> Asked:
    """Return the prompts that ask each question in turn about each of the rows that has text."""
    texts: list[Prompt] = []
    conversations: list[PromptTree] = []
    for item, rows in chosen:
        if isinstance(item, Conversation):
            parts = [row.part for row in rows if row.part and row.text]
            if parts:
                conversations.append(turn_prompts(model.chat, item, parts, askings))
        elif item.text:
            with blaming(item.place):
                texts.extend(model.chat.prompt(item.text, None, *asking) for asking in askings)
    return Asked(texts, conversations)


def in_batches(chosen: Iterable[Chosen], n_rows: int) -> Iterator[list[Chosen]]:
    """Yield batches of about this many texts or turns. A turn that is only context counts, since it is run too."""
    batch: list[Chosen] = []
    n_taken = 0
    for one in chosen:
        batch.append(one)
        n_taken += len(one.item.messages) if isinstance(one.item, Conversation) else 1
        if n_taken >= n_rows:
            yield batch
            batch = []
            n_taken = 0
    if batch:
        yield batch


@dataclass(frozen=True, eq=False)
class Questionnaire:
    """Some scorings, which with the model decide all that is found of a text."""

    scorings: Sequence[Scoring]

    @property
    def askings(self) -> list[Asking]:
        """The different questions, of which there is always at least one."""
        askings = dict.fromkeys(scoring.asking for scoring in self.scorings if scoring.asking)
        return list(askings) if askings else [Asking("", "")]

    @property
    def layers(self) -> list[int]:
        return sorted({layer for scoring in self.scorings for layer in scoring.layers})

    def ask(self, model: Model, asked: Asked) -> Tensors:
        """Run the prompts that `prompts_of` made for `askings`, and score them."""
        return self.score(asked.pool(model, self.layers))

    def score(self, pooled: Pooled) -> Tensors:
        """Return what all the scorings make of those prompts' readouts at `layers`."""
        askings = self.askings
        found: Tensors = {}
        for asking, layers, score in self.scorings:
            rows = slice(askings.index(asking) if asking else 0, None, len(askings))
            columns = [self.layers.index(layer) for layer in layers]
            found |= score(Pooled(pooled.mean[rows, columns], pooled.last[rows, columns]))
        return found

"""Prompts that all begin with some of one trunk, such as a conversation that is read turn by turn.

A fork holds only the tokens that are its own. So a tree is as long as its conversation, where the whole prompts would
together be as long as the square of that.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mi_emotions.models.chat import Ids, Prompt, Transcript, TurnSpan, shared_prefix


class Fork(NamedTuple):
    """A prompt that has the first `n_shared` tokens of a trunk, and then its `tail`."""

    n_shared: int
    tail: Ids
    text: TurnSpan
    """The tokens to read, by their positions in the whole prompt."""

    @property
    def first_needed(self) -> int:
        """The first position of the trunk that must be computed for its text and its last token to be read."""
        return min(self.text.start, self.n_shared if self.tail else self.n_shared - 1)


@dataclass(frozen=True)
class PromptTree:
    """A trunk, and the prompts that fork from it."""

    trunk: Prompt
    forks: tuple[Fork, ...] = ()

    @classmethod
    def of_parts(cls, prompt: Prompt) -> "PromptTree":
        """Return the tree that reads each part of a prompt where it stands."""
        return cls(prompt, tuple(Fork(span.stop, (), span) for span in prompt.spans))

    def fork(self, n_known: int, rest: Ids, text: TurnSpan) -> Fork:
        """Return the prompt that has `n_known` tokens of the trunk and then the `rest`, sharing all that it can."""
        n_same = shared_prefix(self.trunk.ids[n_known : n_known + len(rest)], rest)
        return Fork(n_known + n_same, rest[n_same:], text)

    def whole(self, fork: Fork) -> Transcript:
        """Return a fork as a prompt by itself. The trunk's parts that it lacks are there with no tokens."""
        ids = self.trunk.ids[: fork.n_shared] + fork.tail
        n_before = min(fork.n_shared, fork.text.start)
        nowhere = {"start": len(ids), "stop": len(ids)}
        spans = [span if span.stop <= n_before else span._replace(**nowhere) for span in self.trunk.spans]
        return Transcript(ids, fork.text.start, fork.text.stop, (*spans, fork.text))


class Stretch(NamedTuple):
    """As much of one tree as is computed at once: some positions of its trunk, and the forks that leave it there."""

    tree: int
    """The index of the tree."""
    start: int
    stop: int
    forks: list[int]
    """The indices of the forks among those of the tree."""
    n_rows: int
    first_needed_later: int
    """The first position of the trunk that a fork of a later stretch reads."""


def packs_of_stretches(trees: Sequence[PromptTree], n_cached: int, budget: int) -> Iterator[list[Stretch]]:
    """Yield the stretches of all trees, in packs of about `budget` rows. The first tree starts at `n_cached`.

    Small trees share a pack. A stretch that goes on from cached tokens has one to itself, since every row of a pack
    sees all that is cached.
    """
    pack: list[Stretch] = []
    for index, tree in enumerate(trees):
        for stretch in _stretches(index, tree, n_cached if index == 0 else 0, budget):
            n_rows = sum(other.n_rows for other in pack) + stretch.n_rows
            if pack and (pack[0].start > 0 or stretch.start > 0 or n_rows > budget):
                yield pack
                pack = []
            pack.append(stretch)
    if pack:
        yield pack


def _stretches(index: int, tree: PromptTree, start: int, budget: int) -> Iterator[Stretch]:
    """Cut a tree, from the trunk's position `start` on, into stretches of about `budget` rows."""
    end = len(tree.trunk.ids)
    waiting = deque(sorted(range(len(tree.forks)), key=lambda fork: tree.forks[fork].n_shared))
    by_need = deque(sorted(waiting, key=lambda fork: tree.forks[fork].first_needed))
    done: set[int] = set()
    while waiting or start < end:
        forks = []
        n_tail_rows = 0
        while waiting and tree.forks[waiting[0]].n_shared - start + n_tail_rows <= budget:
            forks.append(waiting.popleft())
            n_tail_rows += len(tree.forks[forks[-1]].tail)

        reached = tree.forks[forks[-1]].n_shared if forks else start
        next_stop = tree.forks[waiting[0]].n_shared if waiting else end
        stop = max(reached, min(next_stop, start + budget - n_tail_rows))
        done.update(forks)
        while by_need and by_need[0] in done:
            by_need.popleft()
        first_needed_later = tree.forks[by_need[0]].first_needed if by_need else end
        yield Stretch(index, start, stop, forks, stop - start + n_tail_rows, first_needed_later)
        start = stop

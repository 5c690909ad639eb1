"""The one split of topics into train, validation and test that serves every experiment."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Int

from mi_emotions.data.builtin import NEUTRAL
from mi_emotions.data.inputs import Story

PARTS = ("train", "validation", "train", "test")
MIN_TEST_UNITS = 3
"""With fewer independent units, an interval means nothing."""
IN_SAMPLE = "No topics were held out, so these figures are of the stories that were fitted."


@dataclass(frozen=True, eq=False)
class Split:
    parts: np.ndarray
    """Each story's part: train, validation, test, or `all` where there are too few stories to hold any out."""
    units: Int[np.ndarray, " story"]
    """What intervals are over: the topic, or with no topics a set of one story of each emotion."""

    @property
    def in_sample(self) -> bool:
        return bool((self.parts == "all").all())

    def mask(self, *parts: str) -> Bool[np.ndarray, " story"]:
        return np.isin(self.parts, [*parts, "all"])


def _shuffled(name: str) -> bytes:
    """A fixed order that depends on no seed and on no file's row order."""
    return hashlib.sha256(name.encode()).digest()


def topic_parts(topics: Sequence[str]) -> dict[str, str]:
    return {topic: PARTS[at % len(PARTS)] for at, topic in enumerate(sorted(set(topics), key=_shuffled))}


def split_stories(stories: Sequence[Story], topics: Sequence[str] = ()) -> Split:
    """Half to train on, and a quarter each to choose on and to report on. Every emotion must reach every part.
    `topics` are all that were meant to be there, so that a topic's part does not depend on which ones are."""
    if stories[0].topic is None:
        seen: Counter[str] = Counter()
        numbers: dict[tuple[str, str], int] = {}  # a repeated story stays in one part
        for story in sorted(set(stories), key=lambda story: _shuffled(story.text)):
            numbers[story.emotion, story.text] = seen[story.emotion]
            seen[story.emotion] += 1
        units = np.array([numbers[story.emotion, story.text] for story in stories])
        parts = np.array(PARTS)[units % len(PARTS)]
    else:
        names = [str(story.topic) for story in stories]
        part_of = topic_parts([*names, *topics])
        units, parts = np.unique(names, return_inverse=True)[1], np.array([part_of[name] for name in names])
    present = {(story.emotion, part) for story, part in zip(stories, parts, strict=True)}
    needed = {(story.emotion, part) for story in stories if story.emotion != NEUTRAL for part in PARTS}
    if not needed <= present or len(set(units[parts == "test"])) < MIN_TEST_UNITS:
        parts = np.full(len(stories), "all")
    return Split(parts, units)


def first_uses(rows: Iterable[Sequence[str]]) -> Bool[np.ndarray, " row"]:
    """Which rows repeat no text of an earlier row that counts, in the same column. Copies of one input are one unit,
    whatever their letter case, spacing or closing full stop."""
    seen: set[tuple[int, str]] = set()
    firsts = []
    for row in rows:
        texts = {(column, " ".join(text.casefold().split()).rstrip(".")) for column, text in enumerate(row)}
        firsts.append(seen.isdisjoint(texts))
        seen |= texts if firsts[-1] else set()
    return np.array(firsts, dtype=bool)

"""The one split of topics into train, validation and test that serves every experiment."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from jaxtyping import Bool, Int

from mi_emotions.data.builtin import NEUTRAL
from mi_emotions.data.inputs import Story

PARTS = ("train", "validation", "train", "test")
"""Units are dealt to these parts in turn, so that half of them are for training."""
MIN_TEST_UNITS = 3
"""An interval over fewer independent units than this means nothing."""
IN_SAMPLE = "No topics were held out, so these figures are of the stories that were fitted."


@dataclass(frozen=True, eq=False)
class Split:
    """The part of the split that each story is in, and the independent unit that it belongs to."""

    parts: np.ndarray
    """Each story's part: train, validation, test, or `all` where there are too few stories to hold any out."""
    units: Int[np.ndarray, " story"]
    """The units that intervals are over: topics, or with no topics, sets of one story of each emotion."""

    @property
    def in_sample(self) -> bool:
        """Whether nothing is held out, so that the same stories are fitted and tested."""
        return bool((self.parts == "all").all())

    def mask(self, *parts: str) -> Bool[np.ndarray, " story"]:
        """Return which stories are in any of these parts. Where nothing is held out, all of them are."""
        return np.isin(self.parts, [*parts, "all"])


def _shuffle_key(name: str) -> bytes:
    """Return a sort key that gives a fixed order, which depends on no seed and on no file's row order."""
    return hashlib.sha256(name.encode()).digest()


def topic_parts(topics: Sequence[str]) -> dict[str, str]:
    """Deal the topics to the parts in a fixed, shuffled order, and return the part of each."""
    shuffled = sorted(set(topics), key=_shuffle_key)
    return {topic: PARTS[index % len(PARTS)] for index, topic in enumerate(shuffled)}


def split_stories(stories: Sequence[Story], topics: Sequence[str] = ()) -> Split:
    """Split the stories into a half to train on, a quarter to choose on and a quarter to report on.

    Nothing is held out unless every emotion reaches every part, and the test part has enough units. `topics` are all
    that were meant to be there, so that a topic's part does not depend on which ones are.
    """
    if stories[0].topic is None:
        units = _numbers_within_emotion(stories)
        parts = np.array(PARTS)[units % len(PARTS)]
    else:
        story_topics = [str(story.topic) for story in stories]
        part_of = topic_parts([*story_topics, *topics])
        _, units = np.unique(story_topics, return_inverse=True)
        parts = np.array([part_of[topic] for topic in story_topics])

    emotions = {story.emotion for story in stories} - {NEUTRAL}
    needed = set(product(emotions, PARTS))
    present = {(story.emotion, part) for story, part in zip(stories, parts, strict=True)}
    test_units = set(units[parts == "test"])
    if not needed.issubset(present) or len(test_units) < MIN_TEST_UNITS:
        parts = np.full(len(stories), "all")
    return Split(parts, units)


def _numbers_within_emotion(stories: Sequence[Story]) -> Int[np.ndarray, " story"]:
    """Number each emotion's stories from 0, in a fixed, shuffled order.

    A repeated story has one number, so that it stays in one part.
    """
    counts: Counter[str] = Counter()
    numbers: dict[tuple[str, str], int] = {}
    for story in sorted(set(stories), key=lambda story: _shuffle_key(story.text)):
        numbers[story.emotion, story.text] = counts[story.emotion]
        counts[story.emotion] += 1
    return np.array([numbers[story.emotion, story.text] for story in stories])


def first_uses(rows: Iterable[Sequence[str]]) -> Bool[np.ndarray, " row"]:
    """Return which rows count: those that repeat no text of an earlier row that counts, in the same column.

    Copies of one input are one unit, whatever their letter case, spacing or closing full stop.
    """
    seen: set[tuple[int, str]] = set()
    firsts = []
    for row in rows:
        texts = {(column, _normalised(text)) for column, text in enumerate(row)}
        is_first = seen.isdisjoint(texts)
        firsts.append(is_first)
        if is_first:
            seen |= texts
    return np.array(firsts, dtype=bool)


def _normalised(text: str) -> str:
    return " ".join(text.casefold().split()).rstrip(".")

"""Human ratings of words, put on 1 to 9 from a scale that is known or stated, never guessed from their range."""

import math
import re
from collections.abc import Iterable
from itertools import groupby
from typing import NamedTuple

from mi_emotions.data import tables
from mi_emotions.data.cells import finite, fold, label
from mi_emotions.data.layout import Columns, Row, Schema
from mi_emotions.data.sources import Sources
from mi_emotions.errors import InputError

Pair = tuple[float, float]
"""A word's valence and arousal, or the lowest and highest value of a scale."""

# Valence and arousal from 1 to 9: Warriner, Kuperman and Brysbaert (2013), Behavior Research Methods 45.
WARRINER = {
    "happy": (8.47, 6.05),
    "excited": (8.11, 6.43),
    "alert": (5.38, 5.14),
    "tense": (2.75, 5.32),
    "angry": (2.53, 6.20),
    "distressed": (3.38, 6.28),
    "sad": (2.10, 3.49),
    "depressed": (2.27, 4.25),
    "bored": (2.95, 3.65),
    "calm": (6.89, 1.67),
    "relaxed": (7.25, 2.49),
    "content": (6.70, 3.17),
}

_AXES = ("valence", "arousal")
_ALIASES = {"word": ("emotion", "term"), "valence": ("v.mean.sum",), "arousal": ("a.mean.sum",)}

_MIN_WARRINER_MATCHES = 3  # a file that has this many of the `WARRINER` ratings is on their scale
_FLOAT32_TOLERANCE = 1e-5  # ratings may have been stored as float32


def read_ratings(
    sources: Sources, columns: Columns = None, scale: Pair | None = None, any_scale: bool = False
) -> dict[str, Pair]:
    """Return the valence and arousal, from 1 to 9, of each lower-cased word.

    Args:
        sources: The files. If several rate a word, the first wins.
        columns: The user's names for `word`, `valence` and `arousal`.
        scale: The scale of the files whose scale is not known. If all are known, it overrules those that fit it.
        any_scale: Whether to leave one file of unknown scale as it is, which is enough for correlations.
    """
    if scale and not -math.inf < scale[0] < scale[1] < math.inf:
        raise InputError("A rating scale is its lowest and its highest value, such as --rating-scale 1,9.")
    schema = Schema(required=("word", *_AXES), columns=columns, aliases=_ALIASES, implied_header=_nrc_header)
    rows_by_file = groupby(tables.read_tables(sources, schema), lambda row: row.file)
    files = [_RatingsFile(name, rows) for name, rows in rows_by_file]

    if scale:
        for file in _files_to_put_on(scale, files):
            file.scale = scale
    elif any_scale and len(files) == 1 and not files[0].scale:
        return files[0].ratings

    merged: dict[str, Pair] = {}
    for file in files:
        for word, pair in file.rescaled().items():
            merged.setdefault(word, pair)
    return merged


class _Rating(NamedTuple):
    value: float
    place: str
    """The words by which an error names its cell."""


class _RatingsFile:
    """The ratings of one file as they are written, with their extremes, and their scale if that can be told."""

    def __init__(self, name: str, rows: Iterable[Row]) -> None:
        self.name = name
        self.lowest = _Rating(math.inf, "")
        self.highest = _Rating(-math.inf, "")

        # Lower-case entries are kept apart because they win: a lexicon may rate both "aids" and "AIDS".
        lower_case: dict[str, Pair] = {}
        other_case: dict[str, Pair] = {}
        published_scale = None
        for position, row in enumerate(rows):
            if position == 0:
                published_scale = _published_scale(row)
            valence = _rating(row, "valence")
            arousal = _rating(row, "arousal")
            self.lowest = min(self.lowest, valence, arousal)
            self.highest = max(self.highest, valence, arousal)

            word = row.values["word"]
            pair = (valence.value, arousal.value)
            entries = lower_case if word == word.lower() else other_case
            first_pair = entries.setdefault(label(word), pair)
            if first_pair != pair and not published_scale:
                raise InputError(f"{row.place('word')}: {word!r} was rated above with other numbers; keep one row.")

        self.ratings = other_case | lower_case
        self.scale: Pair | None = (1, 9) if _has_warriner_ratings(self.ratings) else published_scale

    def outside(self, scale: Pair) -> list[_Rating]:
        """Return those of the lowest and the highest rating that lie outside a scale."""
        low, high = scale
        return [rating for rating in (self.lowest, self.highest) if not low <= rating.value <= high]

    def rescaled(self) -> dict[str, Pair]:
        """Return the ratings, mapped linearly from the file's scale to 1 to 9."""
        if not self.scale:
            raise InputError(
                f"{self.name} has ratings from {self.lowest.value:g} to {self.highest.value:g}, but does not say on "
                "what scale; give the scale's lowest and highest value, such as --rating-scale 1,9."
            )
        low, high = self.scale
        outside = self.outside(self.scale)
        if outside:
            value, place = outside[0]
            raise InputError(
                f"{place}: {value:g} is outside the scale of {low:g} to {high:g}; "
                "correct it, or give the file's scale, such as --rating-scale 1,9."
            )
        factor = (9 - 1) / (high - low)
        offset = 1 - low * factor

        def rescale(value: float) -> float:
            return min(9.0, max(1.0, value * factor + offset))  # rounding may overshoot an end

        return {word: (rescale(valence), rescale(arousal)) for word, (valence, arousal) in self.ratings.items()}


def _rating(row: Row, axis: str) -> _Rating:
    place = row.place(axis)
    return _Rating(finite(row.values[axis], place), place)


def _files_to_put_on(scale: Pair, files: list[_RatingsFile]) -> list[_RatingsFile]:
    """Return the files that a stated scale applies to: those of unknown scale, else those that fit it, else all."""
    unknown = [file for file in files if not file.scale or file.outside(file.scale)]
    if unknown:
        return unknown
    fitting = [file for file in files if not file.outside(scale)]
    if fitting:
        return fitting
    return files


def _has_warriner_ratings(ratings: dict[str, Pair]) -> bool:
    distances = [math.dist(ratings.get(word, (0, 0)), pair) for word, pair in WARRINER.items()]
    return sum(distance < _FLOAT32_TOLERANCE for distance in distances) >= _MIN_WARRINER_MATCHES


def _published_scale(row: Row) -> Pair | None:
    """Return the scale of the published lexicon that has this row's column names, if there is one."""
    word, valence, arousal = (fold(row.names.get(name, "")) for name in ("word", *_AXES))
    if valence.startswith("v.mean.") and arousal.startswith("a.mean."):  # Warriner et al.
        return 1, 9
    if (word, valence, arousal) == ("term", *_AXES):  # NRC-VAD 2
        return -1, 1
    if (word, valence, arousal) == ("word", *_AXES) and "dominance" in map(fold, row.cells):  # NRC-VAD 1
        return 0, 1
    return None


def _nrc_header(first_row: list[str]) -> list[str] | None:
    """Return the header of NRC-VAD 1, which may come without one, if the row is a word and three numbers in 0 to 1."""
    numbers = [cell.strip() for cell in first_row[1:] if cell.strip()]
    if len(numbers) == 3 and all(re.fullmatch(r"0([.,]\d+)?|1([.,]0+)?", cell) for cell in numbers):
        return ["word", *_AXES, "dominance"]
    return None

"""Human ratings of words, put on 1 to 9 from a scale that is known or stated, never guessed from their range."""

import math
import re
from collections.abc import Iterable
from itertools import groupby

from mi_emotions.data import tables
from mi_emotions.data.cells import finite, fold, label
from mi_emotions.data.layout import Columns, Row, Schema
from mi_emotions.data.sources import Sources
from mi_emotions.errors import InputError

Pair = tuple[float, float]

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


def read_ratings(
    sources: Sources, columns: Columns = None, scale: Pair | None = None, any_scale: bool = False
) -> dict[str, Pair]:
    """Lower-cased word -> (valence, arousal) from 1 to 9. Of several files, the first that rates a word wins.

    `scale` is that of the files whose scale is not known; if all are known, it overrules those that fit it.
    `any_scale` leaves one file of unknown scale as it is, which is enough for correlations.
    """
    if scale and not -math.inf < scale[0] < scale[1] < math.inf:
        raise InputError("A rating scale is its lowest and its highest value, such as --rating-scale 1,9.")
    schema = Schema(("word", *_AXES), columns=columns, aliases=_ALIASES, implied_header=_nrc_header)
    files = [_File(name, rows) for name, rows in groupby(tables.read_tables(sources, schema), lambda row: row.file)]
    unknown = [file for file in files if not file.scale or file.outside(file.scale)]
    if scale:
        for file in unknown or [file for file in files if not file.outside(scale)] or files:
            file.scale = scale
    elif any_scale and len(files) == 1 and not files[0].scale:
        return files[0].ratings
    merged: dict[str, Pair] = {}
    for file in files:
        merged |= {word: pair for word, pair in file.rescaled().items() if word not in merged}
    return merged


class _File:
    def __init__(self, name: str, rows: Iterable[Row]) -> None:
        self.name, self.low, self.high = name, (math.inf, ""), (-math.inf, "")
        # Lower-case entries are kept apart because they win: a lexicon may rate both "aids" and "AIDS".
        lower: dict[str, Pair] = {}
        other: dict[str, Pair] = {}
        published = None
        for position, row in enumerate(rows):
            published = published if position else _published_scale(row)
            found = [(finite(row.values[axis], place := row.place(axis)), place) for axis in _AXES]
            self.low, self.high = min(self.low, *found), max(self.high, *found)
            word, pair = row.values["word"], (found[0][0], found[1][0])
            if (lower if word == word.lower() else other).setdefault(label(word), pair) != pair and not published:
                raise InputError(f"{row.place('word')}: {word!r} was rated above with other numbers; keep one row.")
        self.ratings = other | lower
        # The tolerance is for ratings that were stored as float32.
        same = sum(math.dist(self.ratings.get(word, (0, 0)), pair) < 1e-5 for word, pair in WARRINER.items())
        self.scale: Pair | None = (1, 9) if same >= 3 else published

    def outside(self, scale: Pair) -> list[tuple[float, str]]:
        return [(value, place) for value, place in (self.low, self.high) if not scale[0] <= value <= scale[1]]

    def rescaled(self) -> dict[str, Pair]:
        if not self.scale:
            raise InputError(
                f"{self.name} has ratings from {self.low[0]:g} to {self.high[0]:g}, but does not say on what scale; "
                "give the scale's lowest and highest value, such as --rating-scale 1,9."
            )
        low, high = self.scale
        for value, place in self.outside(self.scale):
            raise InputError(
                f"{place}: {value:g} is outside the scale of {low:g} to {high:g}; "
                "correct it, or give the file's scale, such as --rating-scale 1,9."
            )
        factor = 8 / (high - low)

        def moved(value: float) -> float:
            return min(9.0, max(1.0, value * factor + (1 - low * factor)))  # rounding may overshoot an end

        return {word: (moved(valence), moved(arousal)) for word, (valence, arousal) in self.ratings.items()}


def _published_scale(row: Row) -> Pair | None:
    word, valence, arousal = (fold(row.names.get(name, "")) for name in ("word", *_AXES))
    if valence.startswith("v.mean.") and arousal.startswith("a.mean."):
        return 1, 9
    if (word, valence, arousal) == ("term", *_AXES):
        return -1, 1
    return (0, 1) if (word, valence, arousal) == ("word", *_AXES) and "dominance" in map(fold, row.cells) else None


def _nrc_header(first_row: list[str]) -> list[str] | None:
    """NRC-VAD 1 may come without a header: a word, then three numbers from 0 to 1."""
    numbers = [cell.strip() for cell in first_row[1:] if cell.strip()]
    if len(numbers) == 3 and all(re.fullmatch(r"0([.,]\d+)?|1([.,]0+)?", cell) for cell in numbers):
        return ["word", *_AXES, "dominance"]
    return None

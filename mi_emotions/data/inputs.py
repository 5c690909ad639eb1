"""The kinds of input that a user can bring: stories, triples, texts to score and word ratings."""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mi_emotions.data import formats, tables
from mi_emotions.data.tables import MAX_HELD_ROWS, Row, Schema
from mi_emotions.errors import InputError


@dataclass(frozen=True)
class Story:
    emotion: str
    text: str
    topic: str | None = None


@dataclass(frozen=True)
class Triple:
    good: str
    bad: str
    neutral: str
    domain: str | None = None


@dataclass(frozen=True)
class TextRow:
    number: int  # the row as errors name it
    text: str
    cells: dict[str, str]  # all the user's columns, unchanged; a trailing unnamed one only where filled


def _nrc_header(first_row: list[str]) -> list[str] | None:
    """NRC-VAD v1 may come without a header: a word, then three numbers from 0 to 1."""
    numbers = [cell.strip() for cell in first_row[1:] if cell.strip()]
    if len(numbers) == 3 and all(re.fullmatch(r"0([.,]\d+)?|1([.,]0+)?", cell) for cell in numbers):
        return ["word", "valence", "arousal", "dominance"]
    return None


_STORIES = Schema(("emotion", "text"), ("topic",), max_rows=MAX_HELD_ROWS)
_TRIPLES = Schema(("good", "bad", "neutral"), ("domain",), max_rows=MAX_HELD_ROWS)
_RATINGS = Schema(
    ("word", "valence", "arousal"),
    aliases={"emotion": "word", "term": "word", "v.mean.sum": "valence", "a.mean.sum": "arousal"},
    implied_header=_nrc_header,
)
_LEXICON_COLUMNS = {"v.mean.sum", "term", "dominance"}


def read_stories(path: str | Path) -> list[Story]:
    return _stories(Path(path).name, tables.read_table(Path(path), _STORIES))


def read_triples(path: str | Path) -> list[Triple]:
    return _triples(Path(path).name, tables.read_table(Path(path), _TRIPLES))


def stories_from(records: Iterable[Mapping[str, Any]]) -> list[Story]:
    source = "The list of stories"
    return _stories(source, tables.read_records(source, _numbered(source, records), _STORIES))


def triples_from(records: Iterable[Mapping[str, Any]]) -> list[Triple]:
    source = "The list of triples"
    return _triples(source, tables.read_records(source, _numbered(source, records), _TRIPLES))


def iter_texts(path: str | Path, also: Sequence[str] = ()) -> Iterator[TextRow]:
    """Stream a table with a `text` column and the `also` columns, or a .txt file with one text a line."""
    path = Path(path)
    read = tables.read_lines if path.suffix.lower() == ".txt" else tables.read_table
    for row in read(path, Schema(("text",), also=also)):
        yield TextRow(row.number, tidy_text(row.values["text"]), row.cells)


def number(row: TextRow, column: str, file: str) -> float | None:
    """A cell as a finite number, or None if it is empty."""
    where = f"{file}, row {row.number}"
    key = list(row.cells)[tables.find_column(list(row.cells), column, where)]
    cell, where = row.cells[key].strip(), f"{where}, column {key!r}"
    if re.fullmatch(r"[-+−]?[1-9]\d{0,2},\d{3}", cell):
        decimal, whole = cell.replace(",", "."), cell.replace(",", "")
        raise InputError(f"{where}: {cell!r} is ambiguous; write {decimal} or {whole}.")
    return _number(cell, where) if cell else None


def read_ratings(path: str | Path) -> dict[str, tuple[float, float]]:
    """Lower-cased word -> (valence, arousal) from 1 to 9, from Warriner, NRC-VAD or a plain table."""
    path = Path(path)
    # Lower-case entries are kept apart because they win: a lexicon may rate both "aids" and "AIDS".
    lower: dict[str, tuple[float, float]] = {}
    other: dict[str, tuple[float, float]] = {}
    low, high = (math.inf, ""), (-math.inf, "")
    plain = None
    for row in tables.read_table(path, _RATINGS):
        if plain is None:
            plain = _LEXICON_COLUMNS.isdisjoint(name.strip().lower() for name in row.cells)
        places = {name: f"row {row.number}, column {name!r}" for name in ("valence", "arousal")}
        found = [(_number(row.values[name], f"{path.name}, {at}"), at) for name, at in places.items()]
        low, high = min(low, *found), max(high, *found)
        word, rating = row.values["word"], (found[0][0], found[1][0])
        kept = (lower if word == word.lower() else other).setdefault(_label(word), rating)
        if plain and kept != rating:
            raise InputError(
                f"{path.name}, row {row.number}: {word!r} was rated above with other numbers; keep one row."
            )
    if low[0] >= 1 and 1 < high[0] <= 5:
        raise InputError(
            f"{path.name} has ratings from {low[0]:g} to {high[0]:g}, which could be on a scale of 1 to 5 or 1 to 9. "
            "Put them on 0 to 1: subtract 1, and divide by 4 or by 8."
        )
    for start, end in ((0, 1), (-1, 1), (1, 9)):
        if start <= low[0] and high[0] <= end:
            scale = 8 / (end - start)
            shift = 1 - start * scale
            return {word: (v * scale + shift, a * scale + shift) for word, (v, a) in (other | lower).items()}
    raise InputError(
        f"{path.name} has ratings from {low[0]:g} ({low[1]}) to {high[0]:g} ({high[1]}); "
        "put them all on one scale: 1 to 9, 0 to 1 or -1 to 1."
    )


def _stories(source: str, rows: Iterable[Row]) -> list[Story]:
    return [
        Story(_label(values["emotion"]), tidy_text(values["text"]), topic)
        for values, topic in _grouped(source, _spelled_alike(source, rows, "emotion"), "topic")
    ]


def _triples(source: str, rows: Iterable[Row]) -> list[Triple]:
    return [
        Triple(tidy_text(values["good"]), tidy_text(values["bad"]), tidy_text(values["neutral"]), domain)
        for values, domain in _grouped(source, rows, "domain")
    ]


def _grouped(source: str, rows: Iterable[Row], column: str) -> Iterator[tuple[dict[str, str], str | None]]:
    """Each row with its optional label. A partly filled column would leave rows outside every group."""
    first: dict[bool, int] = {}
    for row in _spelled_alike(source, rows, column):
        label = _label(row.values.get(column, ""))
        first.setdefault(bool(label), row.number)
        if len(first) == 2:
            raise InputError(
                f"{source}, row {first[False]}, column {column!r}: the cell is empty but row {first[True]} "
                "has one; fill the column in every row or in none."
            )
        yield row.values, label or None


def _spelled_alike(source: str, rows: Iterable[Row], column: str) -> Iterator[Row]:
    """A stray full stop or full-width letters would silently make a group of their own."""
    first: dict[str, tuple[str, int]] = {}
    for row in rows:
        label = _label(row.values.get(column, ""))
        other, at = first.setdefault(unicodedata.normalize("NFKC", label).rstrip(" .,;"), (label, row.number))
        if other != label:
            raise InputError(
                f"{source}, row {row.number}, column {column!r}: {label!r} is almost {other!r} of row {at}; "
                "spell both alike, or give them different names."
            )
        yield row


def _numbered(source: str, records: Iterable[Any]) -> Iterator[tuple[int, Iterable[tuple[object, object]]]]:
    for position, record in enumerate(records, 1):
        if not hasattr(record, "items"):
            raise InputError(f"{source}, row {position}: not a mapping; give a dict of column names to texts.")
        yield position, record.items()


def _number(cell: str, where: str) -> float:
    plain = cell.strip().replace("−", "-").replace(",", ".")
    if formats.NUMBER.fullmatch(plain) and math.isfinite(float(plain)):
        return float(plain)
    raise InputError(f"{where}: {cell[:40]!r} is not a finite number; write one such as 3.5.")


def _label(cell: str) -> str:
    """Labels that look the same must be equal, even if one was pasted with a no-break space."""
    return unicodedata.normalize("NFC", " ".join(cell.lower().split()))


def tidy_text(cell: str) -> str:
    """Also for generated texts, so that they read back from a file as they were."""
    return re.sub(r"\r\n?", "\n", cell.strip())

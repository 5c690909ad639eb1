"""Turn a text, JSON or Parquet file into numbered rows, with few of them in memory at a time."""

import csv
import json
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import BufferedReader, TextIOWrapper
from itertools import count, islice, pairwise
from pathlib import Path
from typing import Any

from mi_emotions.data.cells import BOM, is_empty
from mi_emotions.errors import InputError

MAX_BYTES = 1_000_000_000  # of a file, and of a workbook or Parquet file once unpacked
MAX_ROW_CHARACTERS = 2_000_000  # keeps a file without line ends out of memory
MAX_BLANK_ROWS = 2_000_000  # above a sheet's height, since formatting alone can fill a sheet
HEAD = 100  # lines in which a Markdown table must start

WHOLE_LINES = "\0"  # as a separator it never splits, since `lines` refuses this character
Rows = Iterator[tuple[int, list[str]]]
Records = Iterator[tuple[int, Any]]

_NOT_DATA = re.compile(r"\ufeff?\s*(```\w*|sep=.?)\s*", re.IGNORECASE)
_RULE = re.compile(r"(?=.*\|)(?=.*--)[-:| \t]+\s*")
_ARRAY_START, _ARRAY_NEXT = re.compile(r"\s*(```\w*\s*)?\[\s*"), re.compile(r"\s*(,|\](\s*```)?)\s*")


@contextmanager
def opened(path: Path) -> Iterator[BufferedReader]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path.name} is over {MAX_BYTES:,} bytes; split it.")
        if not path.is_file():
            raise InputError(f"{path.name} is a pipe or a device; give the path of a saved file.")
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise InputError(f"{path.name} cannot be read ({error.strerror}); check the path.") from None


@contextmanager
def _text(path: Path) -> Iterator[TextIOWrapper]:
    try:
        with opened(path) as file, TextIOWrapper(file, json.detect_encoding(file.peek(4)), newline="") as text:
            yield text
    except UnicodeError:
        raise InputError(f"{path.name} is not UTF-8 text; save it as UTF-8 (in Excel, 'CSV UTF-8').") from None


def lines(path: Path) -> Iterator[tuple[int, str]]:
    """Numbered lines with their line ends, which matter inside a quoted cell."""
    blanks = 0
    with _text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            if "\0" in line:
                raise InputError(f"{path.name}, row {number}: a NUL character; remove it, or save the file as UTF-8.")
            blanks += line.isspace()
            check_size(path, number, len(line), blanks)
            yield number, line


def delimited(path: Path, separator: str, first_line: int = 1, padded: bool = False, width: int = 0) -> Rows:
    """Rows numbered by the line they start on. `padded` drops the spaces after each separator."""
    source = (item for item in lines(path) if item[0] >= first_line)
    again: deque[tuple[int, str]] = deque()

    def take() -> tuple[int, str] | None:
        return again.popleft() if again else next(source, None)

    def continued(taken: list[tuple[int, str]]) -> Iterator[str]:
        size = len(taken[0][1])
        yield taken[0][1].lstrip(BOM)
        for more in iter(take, None):
            taken.append(more)
            size += len(more[1])
            check_size(path, taken[0][0], size, 0)
            yield more[1]

    for number, line in iter(take, None):
        cells, taken = line.rstrip("\r\n").split(separator), [(number, line)]
        if '"' in line or padded:
            try:
                cells = next(csv.reader(continued(taken), delimiter=separator, skipinitialspace=padded, strict=True))
            except csv.Error:
                # Tab-separated and one-column files are often unquoted, so a text may open with dialogue.
                if separator != "\t" and (separator != WHOLE_LINES or len(taken) > 1 or line.count('"') % 2):
                    raise InputError(
                        f"{path.name}, row {number}: a quote is not closed at the end of its cell, or the cell "
                        'is far too long; put the cell in quotes and write each quote inside it as "".'
                    ) from None
                again.extendleft(reversed(taken[1:]))
            else:
                if len(taken) > 1 and _are_rows([text for _, text in taken], separator, padded, width):
                    raise InputError(
                        f"{path.name}, row {number}: a quote opens here and closes in row {taken[-1][0]}, but each "
                        "line between looks like a row. If they are rows, put both cells in quotes and write each "
                        'quote inside them as ""; if they are one text, save the table as .xlsx or .jsonl.'
                    )
                if cells and line.startswith(BOM):  # it tells a joined file's header from a text
                    cells[0] = BOM + cells[0]
        yield number, cells


def _are_rows(texts: list[str], separator: str, padded: bool, width: int) -> bool:
    """Whether each line fills the columns by itself. The commas of `Yes, 1,000` part no cells."""
    border = re.escape(separator) + ("" if padded or separator == "\t" else r'(?!\s|"?\s*$|(?<=\d,)\d{3}\b)')
    counts = {len(re.findall(border, text)) + 1 for text in texts if text.strip()}
    return len(counts) == 1 and counts.pop() >= width > 1


def markdown(path: Path) -> Rows:
    """The rows of a Markdown table, from the line above its rule."""
    head = pairwise(islice(lines(path), HEAD))
    start = next((number for (number, _), (_, below) in head if _RULE.fullmatch(below)), None)
    for number, line in islice(lines(path), start - 1, None) if start else ():
        if not _RULE.fullmatch(line):
            inner = re.sub(r"^\||(?<!\\)\|$", "", line.lstrip(BOM).strip())
            yield number, [cell.strip().replace("\\|", "|") for cell in re.split(r"(?<!\\)\|", inner)]


def filled(rows: Iterable[tuple[int, list[str]]]) -> Rows:
    """Without empty rows, Excel's `sep=` line, or the fences of a table copied from a chat or a page."""
    return (row for row in rows if not (is_empty(text := "".join(row[1])) or _NOT_DATA.fullmatch(text)))


class JsonObject(dict[str, Any]):
    """Remembers repeated keys, of which `json` would silently keep the last."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs

    def items(self) -> Any:
        return self.pairs


_JSON = json.JSONDecoder(object_pairs_hook=JsonObject)


def json_records(path: Path) -> Records:
    """The items of an array, numbered from 1; one object, on any number of lines; or else one object a line."""
    with _text(path) as file:
        buffer = file.read(MAX_ROW_CHARACTERS)
        if not (gap := _ARRAY_START.match(buffer)):
            try:
                whole = _JSON.decode(buffer) if len(buffer) < MAX_ROW_CHARACTERS else None
            except (ValueError, RecursionError):
                whole = None
            yield from [(1, whole)] if isinstance(whole, dict) else _json_lines(path)
            return
        at = gap.end()
        for number in () if buffer.startswith("]", at) else count(1):
            if len(buffer) - at < MAX_ROW_CHARACTERS and (more := file.read(MAX_ROW_CHARACTERS)):
                buffer, at = (buffer[at:] + more).lstrip(), 0
            try:
                item, at = _JSON.raw_decode(buffer, at)
            except (ValueError, RecursionError) as error:
                raise _not_json(path, number, error) from None
            if not (gap := _ARRAY_NEXT.match(buffer, at)):
                raise _not_json(path, number, "no comma or ] after it")
            yield number, {"text": item} if isinstance(item, str) else item
            at = gap.end()
            if gap[1] != ",":
                if (buffer[at:] + file.read(MAX_ROW_CHARACTERS)).strip():
                    raise _not_json(path, number + 1, "more follows the array")
                return


def _json_lines(path: Path) -> Records:
    for number, [line] in filled((number, [line]) for number, line in lines(path)):
        try:
            yield number, _JSON.decode(line.lstrip(BOM))
        except (ValueError, RecursionError) as error:
            raise _not_json(path, number, error) from None


def _not_json(path: Path, number: int, cause: object) -> InputError:
    return InputError(
        f"{path.name}, row {number}: not valid JSON ({getattr(cause, 'msg', cause)}); write one object a line or "
        f"one array of objects, each under {MAX_ROW_CHARACTERS:,} characters, with no comments or trailing commas."
    )


def parquet(path: Path, max_rows: int) -> Records:
    import pyarrow.parquet  # slow to import, and most runs read no Parquet

    with opened(path) as file, damaged(f"{path.name} is not a readable Parquet file; save it again."):
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        if table.metadata.num_rows > max_rows:
            raise InputError(f"{path.name} has over {max_rows:,} rows; use fewer.")
        if sum(table.metadata.row_group(at).total_byte_size for at in range(table.num_row_groups)) > MAX_BYTES:
            raise InputError(f"{path.name} unpacks to over {MAX_BYTES:,} bytes; split it.")
        batches = table.iter_batches(256, use_threads=False)
        rows = (row for batch in batches for row in zip(*(c.to_pylist() for c in batch.columns), strict=True))
        names = table.schema_arrow.names
        yield from enumerate((JsonObject(list(zip(names, row, strict=True))) for row in rows), 1)


def check_size(path: Path, number: int, characters: int, blanks: int) -> None:
    if characters > MAX_ROW_CHARACTERS:
        raise InputError(f"{path.name}, row {number}: over {MAX_ROW_CHARACTERS:,} characters; shorten it.")
    if blanks > MAX_BLANK_ROWS:
        raise InputError(f"{path.name} has over {MAX_BLANK_ROWS:,} empty rows; delete them.")


@contextmanager
def damaged(message: str) -> Iterator[None]:
    """openpyxl and pyarrow have no one error type for a damaged file."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(message) from error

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
MAX_OBJECT_CHARACTERS = 200_000_000  # of a JSON file that is one object, which is held in memory
MAX_BLANK_ROWS = 2_000_000  # above a sheet's height, since formatting alone can fill a sheet
MARKDOWN_START_LINES = 100  # a Markdown table must start within this many lines
PARQUET_BATCH_ROWS = 256
PARQUET_BUFFER_BYTES = 1 << 20

JSON_ENDINGS = (".json", ".jsonl", ".ndjson")
WHOLE_LINES = "\0"  # as a separator it never splits, since `lines` refuses this character

NumberedLine = tuple[int, str]
NumberedRow = tuple[int, list[str]]
Rows = Iterator[NumberedRow]
"""The number and the cells of each row of a text file or a sheet."""
Records = Iterator[tuple[int, Any]]
"""The number and the value of each item of a format in which every row names its own columns, such as JSON."""

_NOT_DATA = re.compile(r"\ufeff?\s*(```\w*|sep=.?)\s*", re.IGNORECASE)
_MARKDOWN_RULE = re.compile(r"(?=.*\|)(?=.*--)[-:| \t]+\s*")
_ARRAY_START = re.compile(r"\s*(```\w*\s*)?\[\s*")
_AFTER_ARRAY_ITEM = re.compile(r"\s*(?P<mark>,|\](\s*```)?)\s*")


@contextmanager
def opened(path: Path) -> Iterator[BufferedReader]:
    """Open a regular file of at most `MAX_BYTES`. A failure to open or to read it becomes an `InputError`."""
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
def _opened_as_text(path: Path) -> Iterator[TextIOWrapper]:
    """Open a file as UTF-8, UTF-16 or UTF-32, whichever its first four bytes suggest."""
    try:
        with opened(path) as file:
            encoding = json.detect_encoding(file.peek(4))
            with TextIOWrapper(file, encoding, newline="") as text:
                yield text
    except UnicodeError:
        raise InputError(f"{path.name} is not UTF-8 text; save it as UTF-8 (in Excel, 'CSV UTF-8').") from None


def lines(path: Path) -> Iterator[NumberedLine]:
    """Yield the lines, numbered from 1, with their line ends, which matter inside a quoted cell."""
    blanks = 0
    with _opened_as_text(path) as file:
        bounded_lines = iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), "")
        for number, line in enumerate(bounded_lines, 1):
            if "\0" in line:
                raise InputError(f"{path.name}, row {number}: a NUL character; remove it, or save the file as UTF-8.")
            if line.isspace():
                blanks += 1
            check_size(path, number, len(line), blanks)
            yield number, line


def delimited(path: Path, separator: str, first_line: int = 1, padded: bool = False, width: int = 0) -> Rows:
    """Yield the rows of a CSV-like file, each numbered by the line on which it starts.

    A line is simply split, unless it has a quote or the file is padded. Then `csv` parses it, and takes further lines
    for as long as a quoted cell is open. If that fails in a file that may be unquoted, those lines are put back.

    Args:
        path: The file.
        separator: The character between cells, or `WHOLE_LINES`.
        first_line: The number of the first line to read.
        padded: Whether to drop the spaces after each separator.
        width: The number of columns, if known. It reveals a stray quote that has joined several rows into one.
    """
    unread = ((number, line) for number, line in lines(path) if number >= first_line)
    put_back: deque[NumberedLine] = deque()

    def next_line() -> NumberedLine | None:
        return put_back.popleft() if put_back else next(unread, None)

    def feed_parser(taken: list[NumberedLine]) -> Iterator[str]:
        """Yield the one line in `taken`, and then as many more as the parser asks for, adding each to `taken`."""
        [(row_number, opening_line)] = taken
        characters = len(opening_line)
        yield opening_line.lstrip(BOM)
        for number, line in iter(next_line, None):
            taken.append((number, line))
            characters += len(line)
            check_size(path, row_number, characters, blanks=0)
            yield line

    for number, line in iter(next_line, None):
        cells = line.rstrip("\r\n").split(separator)
        if '"' in line or padded:
            taken = [(number, line)]
            try:
                cells = next(csv.reader(feed_parser(taken), delimiter=separator, skipinitialspace=padded, strict=True))
            except csv.Error:
                if not _may_be_unquoted(line, separator, len(taken)):
                    raise InputError(
                        f"{path.name}, row {number}: a quote is not closed at the end of its cell, or the cell "
                        'is far too long; put the cell in quotes and write each quote inside it as "".'
                    ) from None
                put_back.extendleft(reversed(taken[1:]))
            else:
                if len(taken) > 1 and _look_like_rows([text for _, text in taken], separator, padded, width):
                    last_number, _ = taken[-1]
                    raise InputError(
                        f"{path.name}, row {number}: a quote opens here and closes in row {last_number}, but each "
                        "line between looks like a row. If they are rows, put both cells in quotes and write each "
                        'quote inside them as ""; if they are one text, save the table as .xlsx or .jsonl.'
                    )
                # Where files were joined, the byte-order mark tells a second header from a text.
                if cells and line.startswith(BOM):
                    cells[0] = BOM + cells[0]
        yield number, cells


def _may_be_unquoted(line: str, separator: str, lines_taken: int) -> bool:
    """Return whether the quotes of a line that `csv` has refused may be part of its text.

    Tab-separated and one-column files are often unquoted, so a text may open with dialogue.
    """
    if separator == "\t":
        return True
    return separator == WHOLE_LINES and lines_taken == 1 and line.count('"') % 2 == 0


def _look_like_rows(texts: list[str], separator: str, padded: bool, width: int) -> bool:
    """Return whether each of these lines fills the `width` columns by itself."""
    boundary = re.escape(separator)
    if not padded and separator != "\t":
        # Punctuation separates no cells: neither comma of `Yes, 1,000` does, nor one that ends the line.
        boundary += r'(?!\s|"?\s*$|(?<=\d,)\d{3}\b)'
    cell_counts = {len(re.findall(boundary, text)) + 1 for text in texts if text.strip()}
    return len(cell_counts) == 1 and cell_counts.pop() >= width > 1


def markdown(path: Path) -> Rows:
    """Yield the rows of a Markdown table, from the line above its rule. A file without a rule has none."""
    line_pairs = pairwise(islice(lines(path), MARKDOWN_START_LINES))
    above_rules = (number for (number, _), (_, line_below) in line_pairs if _MARKDOWN_RULE.fullmatch(line_below))
    header_number = next(above_rules, None)
    if header_number is None:
        return
    for number, line in islice(lines(path), header_number - 1, None):
        if not _MARKDOWN_RULE.fullmatch(line):
            yield number, _markdown_cells(line)


def _markdown_cells(line: str) -> list[str]:
    """Split a line at each pipe that has no backslash before it."""
    without_outer_pipes = re.sub(r"^\||(?<!\\)\|$", "", line.lstrip(BOM).strip())
    cells = re.split(r"(?<!\\)\|", without_outer_pipes)
    return [cell.strip().replace("\\|", "|") for cell in cells]


def filled(rows: Iterable[NumberedRow]) -> Rows:
    """Skip empty rows, Excel's `sep=` line, and the fences of a table that was copied from a chat or a page."""
    for number, cells in rows:
        text = "".join(cells)
        if not is_empty(text) and not _NOT_DATA.fullmatch(text):
            yield number, cells


class JsonObject(dict[str, Any]):
    """A JSON object that remembers repeated keys, of which `json` would silently keep the last."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.pairs = pairs

    def items(self) -> Any:
        return self.pairs


_JSON = json.JSONDecoder(object_pairs_hook=JsonObject)


def json_records(path: Path) -> Records:
    """Yield the records of a file that holds an array, one object on any number of lines, or one value a line."""
    with _opened_as_text(path) as file:
        beginning = file.read(MAX_ROW_CHARACTERS)
        if _has_a_value_a_line(path, beginning):
            yield from _json_lines(path)
        elif _ARRAY_START.match(beginning):
            yield from _json_array(path, file, beginning)
        else:
            yield 1, _json_object(path, beginning + file.read(MAX_OBJECT_CHARACTERS))


def _has_a_value_a_line(path: Path, beginning: str) -> bool:
    """Return whether a file is JSON Lines, from how its first two lines begin and end. Either may have a fault."""
    all_lines = ((number, [line]) for number, line in enumerate(beginning.split("\n")))
    first_lines = [line.strip(BOM).rstrip() for _, [line] in islice(filled(all_lines), 2)]
    if len(first_lines) < 2:
        is_one_object = path.suffix.lower() == ".json" and beginning.lstrip().startswith("{")
        return not is_one_object and not _ARRAY_START.match(beginning)
    first, second = first_lines
    if first.lstrip().startswith("["):
        return first.endswith("]") and second.lstrip().startswith("[")
    return not first.lstrip().startswith("{") or first.endswith("}") or second.startswith("{")


def _json_array(path: Path, file: TextIOWrapper, buffer: str) -> Records:
    """Yield an array's items, numbered from 1, from a buffer that is topped up from the file as it runs low.

    A bare string among them is a record with a `text`.
    """
    lines_dropped = 0
    opening = _ARRAY_START.match(buffer)
    position = opening.end() if opening else 0
    if buffer.startswith("]", position):
        return

    def not_json(number: int, cause: str, at: int) -> InputError:
        line = lines_dropped + buffer.count("\n", 0, at) + 1
        return _not_json(f"{path.name}, row {number}, line {line}", cause)

    for number in count(1):
        chunk = file.read(MAX_ROW_CHARACTERS) if len(buffer) - position < MAX_ROW_CHARACTERS else ""
        if chunk:
            buffer += chunk
            kept = buffer[position:].lstrip()
            lines_dropped += buffer.count("\n", 0, len(buffer) - len(kept))
            buffer = kept
            position = 0
        try:
            item, position = _JSON.raw_decode(buffer, position)
        except (ValueError, RecursionError) as error:
            at = getattr(error, "pos", position)
            if _cause(error).startswith("Unterminated") or at >= len(buffer) - len("false"):  # the buffer ran out
                check_size(path, number, len(buffer) - position + 1, blanks=0)
            raise not_json(number, _cause(error), at) from None
        punctuation = _AFTER_ARRAY_ITEM.match(buffer, position)
        if not punctuation:
            raise not_json(number, "no comma or ] after it", position)

        record = {"text": item} if isinstance(item, str) else item
        yield number, record

        position = punctuation.end()
        if punctuation["mark"] != ",":
            after_array = buffer[position:] + file.read(MAX_ROW_CHARACTERS)
            if after_array.strip():
                raise not_json(number + 1, "more follows the array", position)
            return


def _json_object(path: Path, text: str) -> Any:
    if len(text) > MAX_OBJECT_CHARACTERS:
        raise InputError(f"{path.name} is one JSON object of over {MAX_OBJECT_CHARACTERS:,} characters; split it.")
    try:
        return _JSON.decode(text)
    except (ValueError, RecursionError) as error:
        raise _not_json(f"{path.name}, line {getattr(error, 'lineno', 1)}", _cause(error)) from None


def _json_lines(path: Path) -> Records:
    for number, [line] in filled((number, [line]) for number, line in lines(path)):
        try:
            yield number, _JSON.decode(line.lstrip(BOM))
        except (ValueError, RecursionError) as error:
            raise _not_json(f"{path.name}, row {number}", _cause(error)) from None


def _cause(error: Exception) -> str:
    return error.msg if isinstance(error, json.JSONDecodeError) else str(error)


def _not_json(place: str, cause: str) -> InputError:
    return InputError(
        f"{place}: not valid JSON ({cause}); correct it there. A file has one object a line or one array of objects, "
        f"each under {MAX_ROW_CHARACTERS:,} characters, with no comments or trailing commas."
    )


def parquet(path: Path, max_rows: int) -> Records:
    """Yield the rows of a Parquet file as records, a batch at a time, if its metadata shows it is not too big."""
    import pyarrow.parquet  # slow to import, and most runs read no Parquet

    with opened(path) as file, damaged(f"{path.name} is not a readable Parquet file; save it again."):
        table = pyarrow.parquet.ParquetFile(file, buffer_size=PARQUET_BUFFER_BYTES, pre_buffer=False)
        if table.metadata.num_rows > max_rows:
            raise InputError(f"{path.name} has over {max_rows:,} rows; use fewer.")
        row_groups = (table.metadata.row_group(index) for index in range(table.num_row_groups))
        if sum(group.total_byte_size for group in row_groups) > MAX_BYTES:
            raise InputError(f"{path.name} unpacks to over {MAX_BYTES:,} bytes; split it.")

        batches = table.iter_batches(PARQUET_BATCH_ROWS, use_threads=False)
        names = table.schema_arrow.names
        number = 0
        for batch in batches:
            columns = (column.to_pylist() for column in batch.columns)
            for row in zip(*columns, strict=True):
                number += 1
                yield number, JsonObject(list(zip(names, row, strict=True)))


def check_size(path: Path, number: int, characters: int, blanks: int) -> None:
    """Refuse a row with too many `characters`, or a file that has had too many blank rows by now."""
    if characters > MAX_ROW_CHARACTERS:
        raise InputError(f"{path.name}, row {number}: over {MAX_ROW_CHARACTERS:,} characters; shorten it.")
    if blanks > MAX_BLANK_ROWS:
        raise InputError(f"{path.name} has over {MAX_BLANK_ROWS:,} empty rows; delete them.")


@contextmanager
def damaged(message: str) -> Iterator[None]:
    """Turn any other error into an `InputError`, since openpyxl and pyarrow have no one type for a damaged file."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(message) from error

"""Texts to score, streamed from their files as often as needed, and written back with new columns."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from mi_emotions.data import export, inputs, transcripts
from mi_emotions.data.cells import fold
from mi_emotions.data.conversations import Message
from mi_emotions.data.inputs import TextRow
from mi_emotions.data.layout import Columns
from mi_emotions.data.sources import names_a_file as names_a_file
from mi_emotions.errors import InputError


class Texts:
    """Texts or conversations to score, which yield a `TextRow` for each text or turn whenever they are iterated.

    The whole source is read once at the start, so that a fault in its last row is found before any work on its first.

    Args:
        source: A path, or a sequence of paths, of texts or of conversations.
        rated: The names of the columns with human ratings. An empty name stands for a rating that is not given.
        columns: The user's names for our columns.
    """

    def __init__(self, source: Path | Sequence[Any], rated: Sequence[str] = (), columns: Columns = None) -> None:
        self._items = [source] if isinstance(source, Path) else source
        self.files: list[Path] = []
        if self._items and all(isinstance(item, Path) for item in self._items):
            self.files = inputs.expand(self._items)
        elif any(isinstance(item, Path) for item in self._items):
            raise InputError("Give files or texts, not both.")

        has_message_lists = any(isinstance(item, list | tuple) for item in self._items)
        self.is_chat = has_message_lists or any(transcripts.holds_conversations(file, columns) for file in self.files)
        self.rated = rated
        self._mapping = columns
        self.count = 0
        """The number of rows."""
        self.is_ascii = True
        """Whether all of the input that is written back is ASCII."""
        self.columns: dict[str, None] = {}
        """The user's columns in all the files, as an ordered set."""
        self._spellings: dict[str, str] = {}
        self._survey_rows()
        self._file_column = self._unused_names(["file"], "input_") if len(self.files) > 1 else []

    def _survey_rows(self) -> None:
        """Check every row, and fill in `count`, `is_ascii` and `columns`."""
        has_text = False
        for row in self:
            self.count += 1
            if row.text:
                has_text = True
            written = [*row.cells, *row.cells.values()]
            if len(self.files) > 1:
                written.append(row.file)
            self.is_ascii = self.is_ascii and all(map(str.isascii, written))
            self.columns |= dict.fromkeys(self._cells_by_column(row))
            self.ratings(row)  # which refuses a rating that is not a number
        if self.files and not has_text:
            raise InputError(f"Every text in {self.files[0].name} is empty; name the texts with --columns text=NAME.")

    def __iter__(self) -> Iterator[TextRow]:
        if self.files:
            rating_columns = [name for name in self.rated if name]
            if self.is_chat:
                return transcripts.turn_rows(transcripts.chats_in(self.files, rating_columns, self._mapping))
            return inputs.iter_texts(self.files, rating_columns, self._mapping)
        if self.is_chat:
            return transcripts.turn_rows(map(_chat_in_memory, self._items))
        return (TextRow(number, text.strip(), {"text": text}) for number, text in enumerate(self._items, 1))

    def units(self) -> Iterator[list[TextRow]]:
        """Return the rows in lists, one for each text or whole conversation."""

        def unit_of(row: TextRow) -> object:
            return row.cells["conversation"] if row.messages else object()  # a new object equals no other

        return (list(rows) for _, rows in groupby(self, unit_of))

    def ratings(self, row: TextRow) -> list[float | None]:
        """Return the row's number in each of the `rated` columns, or None where there is none."""
        return [inputs.number(row, name) if name else None for name in self.rated]

    def new_columns(self, names: Sequence[str]) -> list[str]:
        """Return the names for columns to add. One that the user's table already has gets the prefix `model_`."""
        return self._unused_names(names, "model_")

    def header(self, names: Sequence[str]) -> bytes:
        """Return the first line of a CSV file: `file` if there are several, the user's columns, and then `names`."""
        line = export.csv_line([*self._file_column, *self.columns, *names])
        return line.encode("utf-8" if self.is_ascii else "utf-8-sig")

    def line(self, row: TextRow, cells: Sequence[Any]) -> bytes:
        """Return a row's line under that header, with the new `cells` at its end."""
        by_column = self._cells_by_column(row)
        file_cell = [row.file] if self._file_column else []
        user_cells = [by_column.get(name, "") for name in self.columns]
        return export.csv_line([*file_cell, *user_cells, *cells]).encode()

    def _unused_names(self, names: Sequence[str], prefix: str) -> list[str]:
        """Put the prefix before each name as often as it takes for it to be none of the user's columns."""
        taken = set(map(fold, self.columns))
        unused: list[str] = []
        for name in names:
            while name in taken:
                name = prefix + name
            unused.append(name)
        return unused

    def _cells_by_column(self, row: TextRow) -> dict[str, str]:
        """Return the row's cells under the first spelling that was seen of each column's name.

        `Text` in one file and `text` in another are one column, but `V` and `v` in one row are two.
        """
        names = [self._spellings.setdefault(fold(name), name) for name in row.cells]
        if len(set(names)) < len(names):
            return row.cells
        return dict(zip(names, row.cells.values(), strict=True))


def _chat_in_memory(item: object) -> transcripts.NumberedMessages:
    """Return a conversation that has no file, row numbers or other cells. A text is one message from the user."""
    messages = item if isinstance(item, list | tuple) else [Message("user", str(item))]
    return "", ((0, message, {}) for message in messages)

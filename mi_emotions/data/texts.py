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
    def __init__(self, source: Path | Sequence[Any], rated: Sequence[str] = (), columns: Columns = None) -> None:
        """From paths, texts or conversations. Reads the whole source once, so that a fault in its last row is found
        before any work on its first."""
        self._items = [source] if isinstance(source, Path) else source
        self.files = (
            inputs.expand(self._items) if self._items and all(isinstance(item, Path) for item in self._items) else []
        )
        if not self.files and any(isinstance(item, Path) for item in self._items):
            raise InputError("Give files or texts, not both.")
        self.is_chat = any(isinstance(item, list | tuple) for item in self._items) or any(
            transcripts.holds_conversations(file, columns) for file in self.files
        )
        self.rated, self._mapping = rated, columns
        self.count, self.is_ascii = 0, True
        self.columns: dict[str, None] = {}
        self._spellings: dict[str, str] = {}
        has_text = False
        for row in self:
            self.count += 1
            has_text = has_text or bool(row.text)
            written = [*row.cells, *row.cells.values(), row.file if len(self.files) > 1 else ""]
            self.is_ascii = self.is_ascii and all(map(str.isascii, written))
            self.columns |= dict.fromkeys(self._aligned(row))
            self.ratings(row)
        if self.files and not has_text:
            raise InputError(f"Every text in {self.files[0].name} is empty; name the texts with --columns text=NAME.")
        self._file_column = self._free(["file"], "input_") if len(self.files) > 1 else []

    def __iter__(self) -> Iterator[TextRow]:
        if self.is_chat and self.files:
            return transcripts.turn_rows(transcripts.chats_in(self.files, [*filter(None, self.rated)], self._mapping))
        if self.is_chat:
            chats = (item if isinstance(item, list | tuple) else [Message("user", str(item))] for item in self._items)
            return transcripts.turn_rows(("", ((0, message, {}) for message in chat)) for chat in chats)
        if self.files:
            return inputs.iter_texts(self.files, [name for name in self.rated if name], self._mapping)
        return (TextRow(number, text.strip(), {"text": text}) for number, text in enumerate(self._items, 1))

    def units(self) -> Iterator[list[TextRow]]:
        """Each text, or each whole conversation."""
        groups = groupby(self, lambda row: row.cells["conversation"] if row.messages else object())
        return (list(rows) for _, rows in groups)

    def ratings(self, row: TextRow) -> list[float | None]:
        return [inputs.number(row, name) if name else None for name in self.rated]

    def new_columns(self, names: Sequence[str]) -> list[str]:
        """A name that the user's table already has gets the prefix `model_`."""
        return self._free(names, "model_")

    def header(self, names: Sequence[str]) -> bytes:
        line = export.csv_line([*self._file_column, *self.columns, *names])
        return line.encode("utf-8" if self.is_ascii else "utf-8-sig")

    def line(self, row: TextRow, cells: Sequence[Any]) -> bytes:
        own, file = self._aligned(row), [row.file] if self._file_column else []
        return export.csv_line([*file, *(own.get(name, "") for name in self.columns), *cells]).encode()

    def _free(self, names: Sequence[str], prefix: str) -> list[str]:
        taken = set(map(fold, self.columns))
        return [next(new for n in range(len(taken) + 1) if (new := prefix * n + name) not in taken) for name in names]

    def _aligned(self, row: TextRow) -> dict[str, str]:
        """`Text` in one file and `text` in another are one column, but `V` and `v` in one row are two."""
        names = [self._spellings.setdefault(fold(name), name) for name in row.cells]
        return dict(zip(names, row.cells.values(), strict=True)) if len(set(names)) == len(names) else row.cells

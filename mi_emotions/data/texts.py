"""Texts to score, streamed from their files as often as needed, and written back with new columns."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from mi_emotions.data import export, inputs, transcripts
from mi_emotions.data.cells import fold
from mi_emotions.data.conversations import Conversation, Message, is_conversation
from mi_emotions.data.inputs import TextRow
from mi_emotions.data.layout import Columns, missing
from mi_emotions.data.messages import conversation_of
from mi_emotions.data.sources import names_a_file as names_a_file
from mi_emotions.data.speakers import SIDES
from mi_emotions.data.turn_tables import OUR_COLUMNS, SYSTEM_COLUMN, TOOLS_COLUMN
from mi_emotions.errors import InputError
from mi_emotions.files import digest

Item = TextRow | Conversation
"""One thing to read: a text by itself, or a whole conversation."""


class Chosen(NamedTuple):
    """A text or a conversation, and those of its rows that are wanted."""

    item: Item
    rows: list[TextRow]


class Texts:
    """Texts or conversations to score, which are streamed from their files whenever they are iterated.

    The whole source is read once at the start, so that a fault in its last row is found before any work on its first.

    Args:
        source: A path, or a sequence of paths, of texts or of conversations.
        required: The names of other columns that must be there, such as those with labels or ratings.
        columns: The user's names for our columns.
    """

    def __init__(self, source: Path | Sequence[Any], required: Sequence[str] = (), columns: Columns = None) -> None:
        self._items = [source] if isinstance(source, Path) else source
        self.files: list[Path] = []
        if self._items and all(isinstance(item, Path) for item in self._items):
            self.files = inputs.expand(self._items)
        elif any(isinstance(item, Path) for item in self._items):
            raise InputError("Give files or texts, not both.")

        self._transcripts = transcripts.transcript_files(self.files, columns)
        has_conversations = any(isinstance(item, list | tuple) or is_conversation(item) for item in self._items)
        self.is_chat = has_conversations or any(file.holds_conversations for file in self._transcripts)
        self._required = required
        self._mapping = columns
        self.count = 0
        """The number of rows."""
        self.roles: Counter[str] = Counter()
        """The number of rows of each role. A text by itself has the empty one."""
        self.is_ascii = True
        """Whether all of the input that is written back is ASCII."""
        self.columns: dict[str, None] = {}
        """The user's columns in all the files, as an ordered set."""
        self._spellings: dict[str, str] = {}
        self._survey_rows()
        self._file_column = self._unused_names(["file"], "input_") if len(self.files) > 1 else []

    def _survey_rows(self) -> None:
        """Check every row, and fill in `count`, `roles`, `is_ascii` and `columns`."""
        has_text = False
        for row in self.rows():
            self.roles[row.role] += 1
            self.count += 1
            if row.text:
                has_text = True
            written = [*row.cells, *row.cells.values()]
            if len(self.files) > 1:
                written.append(row.file)
            self.is_ascii = self.is_ascii and all(map(str.isascii, written))
            self.columns |= dict.fromkeys(self._cells_by_column(row))
        if self.files and not has_text:
            raise InputError(f"Every text in {self.files[0].name} is empty; name the texts with --columns text=NAME.")
        for side, name in (self._mapping or {}).items():
            if side in SIDES and side not in self.roles:
                raise InputError(f"--columns says that {name!r} is the {side}, but nobody of that name speaks.")
        for name in self._required:
            if fold(name) not in self._spellings:
                raise missing(self.files[0].name if self.files else "The input", list(self.columns), name)

    def __iter__(self) -> Iterator[Item]:
        """Return each text or conversation, in order."""
        if self.is_chat and self.files:
            in_files = (chat for file in self._transcripts for chat in file.conversations(self._required))
            return transcripts.with_distinct_ids(in_files)
        if self.is_chat:
            return transcripts.with_distinct_ids(_in_memory(item, number) for number, item in enumerate(self._items))
        if self.files:
            return inputs.iter_texts(self.files, self._required, self._mapping)
        return (TextRow(number, text.strip(), {"text": text}) for number, text in enumerate(self._items, 1))

    def identity_parts(self) -> list[Any]:
        """Return a hash of each row, with the user's own cells and the name of its file."""
        return [digest(row.cells, row.file) for row in self.rows()]

    def rows(self) -> Iterator[TextRow]:
        """Return a row for each text, and for each part of a conversation."""
        return (row for item in self for row in rows_of(item))

    def chosen(self, roles: Collection[str] | None = None) -> Iterator[Chosen]:
        """Yield each text, and each conversation with its rows of these roles, or of all."""
        for item in self:
            yield Chosen(item, [row for row in rows_of(item) if not roles or row.role in ("", *roles)])

    def prompts(self) -> Iterator[str | Conversation]:
        """Yield each text or conversation that is not empty."""
        for item in self:
            if any(row.text for row in rows_of(item)):
                yield item if isinstance(item, Conversation) else item.text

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


def rows_of(item: Item) -> list[TextRow]:
    """Return a text's one row, or a row for each part of a conversation.

    A system message is context, and has no row: it goes in a cell of the next one. With that, the tools and the ids of
    their calls, the rows hold all that is needed to read the conversation again.
    """
    if isinstance(item, TextRow):
        return [item]
    rows = []
    context = {TOOLS_COLUMN: item.tools} if item.tools else {}
    for part in item.parts():
        message = item.messages[part.turn]
        if part.role == "system":
            context[SYSTEM_COLUMN] = "\n\n".join(filter(None, [context.get(SYSTEM_COLUMN), part.text]))
            continue
        cells = dict(zip(OUR_COLUMNS, [item.id, str(part.turn), part.role, part.text], strict=True)) | context
        context = {}
        call_ids = [call.id for call in message.tool_calls] if part.role == "tool_call" else [message.tool_call_id]
        if all(call_ids):
            cells["tool_call_id"] = " ".join(call_ids)
        if message.name:
            cells["tool_name"] = message.name
        cells |= _own_cells(item.fields, message.fields.get(part.role, {}))
        rows.append(TextRow(message.row, part.text.strip(), cells, item.file, item.id, part))
    return rows


def _own_cells(of_conversation: Mapping[str, str], of_message: Mapping[str, str]) -> dict[str, str]:
    """Return the user's own fields as cells, with a prefix on any name that is ours or the conversation's already."""
    in_both = {f"message_{name}" if name in of_conversation else name: cell for name, cell in of_message.items()}
    cells = {**of_conversation, **in_both}
    return {f"input_{name}" if fold(name) in OUR_COLUMNS else name: cell for name, cell in cells.items()}


def _in_memory(item: Any, number: int) -> Conversation:
    """Return a conversation that was given in Python. A text among conversations is one message from the user."""
    given = [Message("user", item)] if isinstance(item, str) else item
    conversation = conversation_of(given, str(number))
    own_id = given.get("id") if isinstance(given, Mapping) else None
    return conversation if own_id is None else replace(conversation, id=str(own_id))

"""Match a table's column names to the columns that a reader needs, and check each row's cells.

"Our" names are those by which the code knows the columns, such as `text`. The user's names are those in the file.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from mi_emotions.data.cells import Formula, fold, is_empty
from mi_emotions.errors import InputError

MAX_ROWS = 1_000_000  # streamed texts and lexicons
MAX_HELD_ROWS = 100_000  # stories and triples, which are held in memory
MAX_CHARACTERS = 40_000  # of one cell
MAX_LISTED_COLUMNS = 30  # in an error
FILE = "@file"
"""A column that is mapped to this takes the file's name, without its ending, as its value in every row."""

Columns = Mapping[str, str] | None
"""The user's name for each of our columns that they have mapped."""


class MissingColumn(InputError):
    """A table lacks a column that is needed."""


@dataclass(frozen=True)
class Schema:
    """The columns that a table must hold. Our own names are in lower case."""

    required: Sequence[str]
    optional: Sequence[str] = ()
    extra_required: Sequence[str] = ()
    """The user's own names of further columns that must exist."""
    columns: Columns = None
    aliases: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The other names under which each of our columns is recognised."""
    implied_header: Callable[[list[str]], list[str] | None] = lambda first_row: None
    """A function that gives the header of a known format that comes without one, from its first row."""
    allow_empty: bool = False
    """Whether a cell of a required column may be empty."""
    max_rows: int = MAX_ROWS
    max_characters: int = MAX_CHARACTERS
    """The most that one cell may have."""

    @property
    def mapped(self) -> dict[str, str]:
        """The part of `columns` that concerns this schema's columns."""
        if not self.columns:
            return {}
        return {ours: theirs for ours, theirs in self.columns.items() if ours in (*self.required, *self.optional)}

    @property
    def needed(self) -> list[str]:
        """The required columns that the file's name does not supply."""
        return [name for name in self.required if self.mapped.get(name) != FILE]

    def matches(self, header: Sequence[str], name: str) -> list[int]:
        """Return the positions that could hold one of our columns: under the user's name, or else under ours."""
        if name in self.mapped:
            positions = _positions_of(header, self.mapped[name])
            if positions:
                return positions
        our_names = (name, *self.aliases.get(name, ()))
        return [position for position, cell in enumerate(header) if cell and fold(cell) in our_names]

    def is_header(self, cells: Sequence[str]) -> bool:
        """Return whether a row names every needed column."""
        return all(self.matches(cells, name) for name in self.needed)

    def recognised(self, cells: Sequence[str]) -> int:
        """Count the needed, optional and `also` columns that a row names."""
        ours = sum(bool(self.matches(cells, name)) for name in (*self.needed, *self.optional))
        theirs = sum(bool(_positions_of(cells, name)) for name in self.extra_required)
        return ours + theirs


@dataclass(frozen=True)
class Row:
    """One row of a table, with its cells matched to a schema."""

    file: str
    number: int
    """The sheet's row, the line on which the row starts, or the place in an array."""
    values: dict[str, str]
    """The required and optional columns, under our names."""
    cells: dict[str, str]
    """Every column, under the user's names."""
    names: dict[str, str]
    """The user's name for each of our columns."""

    def place(self, name: str) -> str:
        """Return the words by which an error names this row's cell in one of our columns."""
        return f"{self.file}, row {self.number}, column {self.names.get(name, name)!r}"


class TableLayout:
    """A header that is matched to a schema, and so can turn lists of cells into checked rows.

    Args:
        file: The name by which errors call the file.
        stem: The value of any column that is mapped to `FILE`.
        header: The user's column names.
        schema: The columns to find.
        where: The place that an error about the header names. The default is `file`.
        listed: The columns that an error about a missing one of ours lists. The default is `header`.
    """

    def __init__(
        self, file: str, stem: str, header: list[str], schema: Schema, where: str = "", listed: Sequence[str] = ()
    ) -> None:
        if not where:
            where = file
        if not listed:
            listed = header
        self.file = file
        self.schema = schema
        self.header = header
        self.width = used_width(header)
        self._keys = _distinct_names(header)
        # A user may map a column to `FILE`, which gives every row the file's own name as its value.
        mapped_to_file = [name for name, their_name in schema.mapped.items() if their_name == FILE]
        self._from_file_name = dict.fromkeys(mapped_to_file, stem) if stem else {}

        self.indices: dict[str, int] = {}
        """The position of each of our columns that the table has."""
        for name in (*schema.required, *schema.optional):
            if name in self._from_file_name:
                continue
            positions = schema.matches(header, name)
            their_name = schema.mapped.get(name, name)
            if positions:
                self.indices[name] = _only_match(positions, their_name, where)
            elif name in schema.required or name in schema.mapped:
                raise missing(where, listed, their_name, name)

        self.names = {name: self._keys[index] for name, index in self.indices.items()}
        """The user's name for each of our columns."""
        extra_indices = [find_column(header, name, where) for name in schema.extra_required]
        self._used_indices = [*self.indices.values(), *extra_indices]

    def row(self, number: int, cells: list[str]) -> Row:
        """Name a row's cells. Refuse an overlong cell, a formula without a result, and an empty required cell."""
        if len(cells) > len(self._keys):
            unnamed = [""] * (len(cells) - len(self.header))
            self._keys = _distinct_names(self.header + unnamed)
        cells = cells + [""] * (self.width - len(cells))

        named_cells: dict[str, str] = {}
        for position, (key, cell) in enumerate(zip(self._keys, cells, strict=False)):
            if len(cell) > self.schema.max_characters:
                raise self.error(number, key, f"over {self.schema.max_characters:,} characters; shorten the cell")
            if position < self.width or cell:
                named_cells[key] = cell

        for index in self._used_indices:
            cell = cells[index]
            if isinstance(cell, Formula):
                raise self.error(number, self._keys[index], _formula_problem(cell))

        values = {name: cells[index] for name, index in self.indices.items()} | self._from_file_name
        if not self.schema.allow_empty:
            for name in self.schema.required:
                if is_empty(values[name]):
                    raise self.error(number, self.names.get(name, name), "the cell is empty; fill it or delete the row")
        return Row(self.file, number, values, named_cells, self.names)

    def error(self, number: int, column: str, problem: str) -> InputError:
        return InputError(f"{self.file}, row {number}, column {column!r}: {problem}.")


def _formula_problem(cell: Formula) -> str:
    if cell.startswith("#"):
        return f"a failed formula ({cell}); retype it"
    return f"a formula with no stored value ({cell[:40]}); open and save the file in a spreadsheet"


def find_column(header: Sequence[str], name: str, where: str) -> int:
    """Return the position of a column that the user named."""
    positions = _positions_of(header, name)
    if not positions:
        raise missing(where, header, name)
    return _only_match(positions, name, where)


def missing(where: str, header: Sequence[str], name: str, ours: str = "") -> MissingColumn:
    """Return the error for a header that lacks the column `name`. `ours` is our name for it, if it is one of ours."""
    names = [repr(cell.strip()[:40]) for cell in header if cell.strip()]
    listed = ", ".join(names[:MAX_LISTED_COLUMNS])
    if len(names) > MAX_LISTED_COLUMNS:
        listed += f" and {len(names) - MAX_LISTED_COLUMNS} more"
    remedy = f"Add it, or name the column to use with --columns {ours}=NAME." if ours else "Check the spelling."
    return MissingColumn(f"{where} has no column {name!r}; its columns are {listed}. {remedy}")


def used_width(cells: Sequence[str]) -> int:
    """Count the cells up to and including the last one that is not empty."""
    return max((width for width, cell in enumerate(cells, 1) if not is_empty(cell)), default=0)


def _positions_of(header: Sequence[str], name: str) -> list[int]:
    """Return the positions of the columns with this name. An exact match wins over one in another letter case."""
    exact = [position for position, cell in enumerate(header) if cell == name]
    if exact:
        return exact
    return [position for position, cell in enumerate(header) if fold(cell) == fold(name)]


def _only_match(matches: list[int], name: str, where: str) -> int:
    if len(matches) > 1:
        raise InputError(f"{where} has {len(matches)} columns that could be {name!r}; rename all but one.")
    return matches[0]


def _distinct_names(header: list[str]) -> list[str]:
    """Return the header with a new name for each unnamed or repeated column, which is no other column's name."""
    taken = set(header)
    keys: dict[str, None] = {}  # an ordered set
    for position, key in enumerate(header, 1):
        if not key.strip() or key in keys:
            key = f"{key} (column {position})" if key.strip() else f"column {position}"
            while key in taken:
                key += "_"
        keys[key] = None
    return list(keys)

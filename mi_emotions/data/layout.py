"""Match a table's column names to the columns that a reader needs, and check each row's cells."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from mi_emotions.data.cells import Formula, fold, is_empty
from mi_emotions.errors import InputError

MAX_ROWS = 1_000_000  # streamed texts and lexicons
MAX_HELD_ROWS = 100_000  # stories and triples, which are held in memory
MAX_CHARACTERS = 40_000  # of one cell
FILE = "@file"

Columns = Mapping[str, str] | None


@dataclass(frozen=True)
class Schema:
    """What a table must hold. Our own names are in lower case."""

    required: Sequence[str]
    optional: Sequence[str] = ()
    also: Sequence[str] = ()  # the user's own names of columns that must exist
    columns: Columns = None  # our name -> the user's
    aliases: Mapping[str, Sequence[str]] = field(default_factory=dict[str, Sequence[str]])
    implied_header: Callable[[list[str]], list[str] | None] = lambda first_row: None
    allow_empty: bool = False
    max_rows: int = MAX_ROWS

    @property
    def mapped(self) -> dict[str, str]:
        return {ours: name for ours, name in (self.columns or {}).items() if ours in (*self.required, *self.optional)}

    @property
    def needed(self) -> list[str]:
        """The required columns that the file's name does not supply."""
        return [name for name in self.required if self.mapped.get(name) != FILE]

    def matches(self, header: Sequence[str], name: str) -> list[int]:
        theirs = _matches(header, self.mapped[name]) if name in self.mapped else []
        ours = (name, *self.aliases.get(name, ()))
        return theirs or [at for at, cell in enumerate(header) if cell and fold(cell) in ours]

    def is_header(self, cells: Sequence[str]) -> bool:
        return all(self.matches(cells, name) for name in self.needed)

    def recognised(self, cells: Sequence[str]) -> int:
        ours = sum(bool(self.matches(cells, name)) for name in (*self.needed, *self.optional))
        return ours + sum(bool(_matches(cells, name)) for name in self.also)


@dataclass(frozen=True)
class Row:
    file: str
    number: int  # the sheet's row, the line on which the row starts, or the place in an array
    values: dict[str, str]  # the required and optional columns, under our names
    cells: dict[str, str]  # every column, under the user's names
    names: dict[str, str]  # our name -> the user's

    def place(self, name: str) -> str:
        return f"{self.file}, row {self.number}, column {self.names.get(name, name)!r}"


class TableLayout:
    """A header, matched to a schema. `where` and `listed` are what a refusal names."""

    def __init__(
        self, file: str, stem: str, header: list[str], schema: Schema, where: str = "", listed: Sequence[str] = ()
    ) -> None:
        self.file, self.schema, self.header, self.width = file, schema, header, used_width(header)
        self.keys, self.indices = _distinct(header), dict[str, int]()
        self.given = {name: stem for name, theirs in schema.mapped.items() if theirs == FILE and stem}
        for name in (name for name in (*schema.required, *schema.optional) if name not in self.given):
            if found := schema.matches(header, name):
                self.indices[name] = _only(found, schema.mapped.get(name, name), where or file)
            elif name in schema.required or name in schema.mapped:
                raise missing(where or file, listed or header, schema.mapped.get(name, name), name)
        self.names = {name: self.keys[index] for name, index in self.indices.items()}
        self.used = [*self.indices.values(), *(find_column(header, name, where or file) for name in schema.also)]

    def row(self, number: int, cells: list[str]) -> Row:
        if len(cells) > len(self.keys):
            self.keys = _distinct(self.header + [""] * (len(cells) - len(self.header)))
        cells = cells + [""] * (self.width - len(cells))
        named = {k: c for i, (k, c) in enumerate(zip(self.keys, cells, strict=False)) if i < self.width or c}
        for key, cell in named.items():
            if len(cell) > MAX_CHARACTERS:
                raise self.error(number, key, f"over {MAX_CHARACTERS:,} characters; shorten the cell")
        for index in self.used:
            if isinstance(cell := cells[index], Formula):
                problem = f"a failed formula ({cell}); retype it"
                if not cell.startswith("#"):
                    problem = f"a formula with no stored value ({cell[:40]}); open and save the file in a spreadsheet"
                raise self.error(number, self.keys[index], problem)
        values = {name: cells[index] for name, index in self.indices.items()} | self.given
        for name in () if self.schema.allow_empty else self.schema.required:
            if is_empty(values[name]):
                raise self.error(number, self.names.get(name, name), "the cell is empty; fill it or delete the row")
        return Row(self.file, number, values, named, self.names)

    def error(self, number: int, column: str, problem: str) -> InputError:
        return InputError(f"{self.file}, row {number}, column {column!r}: {problem}.")


def find_column(header: Sequence[str], name: str, where: str) -> int:
    """The position of a column that the user named."""
    if found := _matches(header, name):
        return _only(found, name, where)
    raise missing(where, header, name)


def missing(where: str, header: Sequence[str], name: str, ours: str = "") -> InputError:
    names = [repr(cell.strip()[:40]) for cell in header if cell.strip()]
    listed = ", ".join(names[:30]) + (f" and {len(names) - 30} more" if len(names) > 30 else "")
    remedy = f"Add it, or name the column to use with --columns {ours}=NAME." if ours else "Check the spelling."
    return InputError(f"{where} has no column {name!r}; its columns are {listed}. {remedy}")


def used_width(cells: Sequence[str]) -> int:
    return max((at for at, cell in enumerate(cells, 1) if not is_empty(cell)), default=0)


def _matches(header: Sequence[str], name: str) -> list[int]:
    """An exact match wins over one in another letter case."""
    exact = [at for at, cell in enumerate(header) if cell == name]
    return exact or [at for at, cell in enumerate(header) if fold(cell) == fold(name)]


def _only(matches: list[int], name: str, where: str) -> int:
    if len(matches) > 1:
        raise InputError(f"{where} has {len(matches)} columns that could be {name!r}; rename all but one.")
    return matches[0]


def _distinct(header: list[str]) -> list[str]:
    """Names for unnamed and repeated columns that take no other column's name."""
    taken, keys = set(header), dict[str, None]()
    for position, key in enumerate(header, 1):
        if not key.strip() or key in keys:
            key = f"{key} (column {position})" if key.strip() else f"column {position}"
            while key in taken:
                key += "_"
        keys[key] = None
    return list(keys)

"""Texts to score, streamed from a file as often as needed, and written back with new columns."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mi_emotions.data import export, inputs
from mi_emotions.data.inputs import TextRow


class Texts:
    def __init__(self, source: Path | Sequence[str], rated: Sequence[str] = ()) -> None:
        """Reads the whole source once, so that a fault in its last row is found before any work on its first."""
        self.source, self.rated = source, rated
        self.count, self.is_ascii = 0, True
        self.columns: dict[str, None] = {}
        for row in self:
            self.count += 1
            self.is_ascii = self.is_ascii and all(map(str.isascii, [*row.cells, *row.cells.values()]))
            self.columns |= dict.fromkeys(row.cells)
            self.ratings(row)

    def __iter__(self) -> Iterator[TextRow]:
        if isinstance(self.source, Path):
            return inputs.iter_texts(self.source, [name for name in self.rated if name])
        return (TextRow(number, text.strip(), {"text": text}) for number, text in enumerate(self.source, 1))

    def place(self, row: TextRow) -> str:
        return (
            f"{self.source.name}, row {row.number}, column 'text'"
            if isinstance(self.source, Path)
            else f"Text {row.number}"
        )

    def ratings(self, row: TextRow) -> list[float | None]:
        return [inputs.number(row, name, Path(str(self.source)).name) if name else None for name in self.rated]

    def new_columns(self, names: Sequence[str]) -> list[str]:
        """A name that the user's table already has gets the prefix `model_`."""
        taken = {name.strip().lower() for name in self.columns}
        return [next(new for n in range(len(taken) + 1) if (new := "model_" * n + name) not in taken) for name in names]

    def header(self, names: Sequence[str]) -> bytes:
        return export.csv_line([*self.columns, *names]).encode("utf-8" if self.is_ascii else "utf-8-sig")

    def line(self, row: TextRow, cells: Sequence[Any]) -> bytes:
        return export.csv_line([*(row.cells.get(name, "") for name in self.columns), *cells]).encode()

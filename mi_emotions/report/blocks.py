"""What a section of a page is made of."""

import html
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mi_emotions.methods.statistics import Estimate
from mi_emotions.methods.verdicts import Verdict

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

NEGATIVE = "#e69f00"  # orange
POSITIVE = "#56b4e9"  # blue
COLOUR_LIMIT = 4
"""The value, in σ, at which a token is coloured at full strength."""
COLOUR_KEY = f"Blue is high and orange low, at full strength at ±{COLOUR_LIMIT}σ; hover over a token for its value."


@dataclass(frozen=True)
class Plot:
    """A matplotlib figure, drawn only when a page needs it."""

    name: str
    """The name of its PNG and SVG files, without the ending."""
    caption: str
    draw: Callable[[], "Figure"]


@dataclass(frozen=True)
class Drawn:
    """A plot that was drawn earlier."""

    caption: str
    svg: str


@dataclass(frozen=True)
class Table:
    """A table whose rows are dicts, in which the keys are the headings."""

    caption: str
    rows: Sequence[Mapping[str, Any]]
    prose: bool = False
    """Whether the cells are running text."""


@dataclass(frozen=True)
class TokenView:
    """The properties of a circuitsvis `ColoredTokens`.

    The page draws it, since circuitsvis's own `render` would fetch the script from a CDN.
    """

    caption: str
    props: dict[str, Any]


@dataclass(frozen=True)
class Fold:
    """Blocks that open under a summary line."""

    summary: str
    blocks: Sequence["Block"]
    open: bool = False


Block = str | Verdict | Plot | Drawn | Table | TokenView | Fold
Summary = Mapping[str, Sequence[Mapping[str, Any]]]
"""One model's rows for `compare`, by the caption of their table."""


@dataclass(frozen=True)
class Section:
    """A part of a page, with a title and its blocks."""

    title: str
    blocks: Sequence[Block]
    folder: Path | None = None
    """Where its plots are kept as files."""
    stamp: str = ""
    """A text that changes whenever those plots must be drawn again."""


def coloured(caption: str, tokens: Iterable[str], values: Iterable[float], limit: float) -> TokenView:
    """Return a block of `tokens` under a `caption`, coloured by their `values`.

    They are orange below 0 and blue above, at full strength at ±`limit`.

    Example:
        >>> me.coloured("Valence", ["I", " won"], [0.1, 2.0], limit=3)
    """
    props = {
        "tokens": [html.escape(token, quote=False) for token in tokens],  # circuitsvis sets tokens as HTML
        "values": [round(value, 3) for value in values],
        "minValue": -limit,
        "maxValue": limit,
        "negativeColor": NEGATIVE,
        "positiveColor": POSITIVE,
        "paddingBottom": 0,
    }
    return TokenView(caption, props)


def row_like(like: Mapping[str, Any], *cells: str) -> dict[str, str]:
    """Return a table's row that has these cells under the headings of another row. Headings left over get a dash."""
    padded_cells = chain(cells, repeat("–"))
    return dict(zip(like, padded_cells, strict=False))


def token_views(rows: "pd.DataFrame", labels: Sequence[str]) -> list[Block]:
    """Return the text in the `token` column once for each of the columns `labels`, coloured by its values in σ."""
    return [coloured(label.capitalize(), rows["token"], rows[label], COLOUR_LIMIT) for label in labels]


def show(number: Estimate | float | None, spec: str = ".2f") -> str:
    """Format a number or an estimate for a table's cell, or return a dash if it was not measured."""
    value = number.value if isinstance(number, Estimate) else number
    if value is None or value != value:  # only NaN differs from itself
        return "–"
    return format(number, spec)

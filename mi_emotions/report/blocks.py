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
    from matplotlib.figure import Figure

NEGATIVE, POSITIVE = "#e69f00", "#56b4e9"
COLOUR_LIMIT = 6
COLOUR_KEY = f"Blue is high and orange low, at full strength at ±{COLOUR_LIMIT}σ; hover over a token for its value."


@dataclass(frozen=True)
class Plot:
    """A matplotlib figure, drawn only when a page needs it."""

    name: str
    """Of its PNG and SVG files."""
    caption: str
    draw: Callable[[], "Figure"]


@dataclass(frozen=True)
class Drawn:
    """A plot that was drawn earlier."""

    caption: str
    svg: str


@dataclass(frozen=True)
class Table:
    """Rows that are dicts, whose keys are the headings."""

    caption: str
    rows: Sequence[Mapping[str, Any]]
    prose: bool = False
    """Whether the cells are running text."""


@dataclass(frozen=True)
class TokenView:
    """circuitsvis's `ColoredTokens`. Its own `render` would fetch the script from a CDN, so the page draws it."""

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
    title: str
    blocks: Sequence[Block]
    folder: Path | None = None
    """Where its plots are kept as files."""
    stamp: str = ""
    """Changes whenever they must be drawn again."""


def coloured(caption: str, tokens: Iterable[str], values: Iterable[float], limit: float) -> TokenView:
    """A block of `tokens` under a `caption`: orange where their `values` are below 0 and blue above, at full strength
    at ±`limit`.

    Example:
        >>> me.coloured("Valence", ["I", " won"], [0.1, 2.0], limit=3)
    """
    props = {
        "tokens": [html.escape(token, quote=False) for token in tokens],  # circuitsvis sets tokens as HTML
        "values": [round(value, 3) for value in values],
        "minValue": -limit,
        "maxValue": limit,
    }
    return TokenView(caption, props | {"negativeColor": NEGATIVE, "positiveColor": POSITIVE, "paddingBottom": 0})


def row_like(like: Mapping[str, Any], *cells: str) -> dict[str, str]:
    """A table's row under the columns of another. Those left over get a dash."""
    return dict(zip(like, chain(cells, repeat("–")), strict=False))


def token_views(rows: Any, labels: Sequence[str]) -> list[Block]:
    """A text coloured by each of these columns, in σ."""
    return [coloured(label.capitalize(), rows["token"], rows[label], COLOUR_LIMIT) for label in labels]


def show(number: Estimate | float | None, spec: str = ".2f") -> str:
    """A number or an estimate for a table's cell, or a dash if it was not measured."""
    value = number.value if isinstance(number, Estimate) else number
    return "–" if value is None or value != value else format(number, spec)

"""What a section of a page is made of."""

import html
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from mi_emotions.methods.statistics import Estimate
from mi_emotions.methods.verdicts import Verdict

NEGATIVE, POSITIVE = "#e69f00", "#56b4e9"


@dataclass(frozen=True)
class Plot:
    name: str
    """Of its PNG and SVG files."""
    caption: str
    draw: Callable[[], Figure]


@dataclass(frozen=True)
class Table:
    caption: str
    rows: Sequence[Mapping[str, Any]]
    prose: bool = False
    """Whether the cells are running text."""


@dataclass(frozen=True)
class View:
    """circuitsvis's `ColoredTokens`. Its own `render` would fetch the script from a CDN, so the page draws it."""

    caption: str
    props: dict[str, Any]


@dataclass(frozen=True)
class Fold:
    summary: str
    blocks: Sequence["Block"]
    open: bool = False


Block = str | Verdict | Plot | Table | View | Fold


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]
    folder: Path | None = None
    """Where its figures are kept as files."""


def coloured(caption: str, tokens: Iterable[str], values: Iterable[float], limit: float) -> View:
    """Orange below 0 and blue above, at full strength at ±`limit`."""
    props = {
        "tokens": [html.escape(token, quote=False) for token in tokens],  # circuitsvis sets tokens as HTML
        "values": [round(value, 3) for value in values],
        "minValue": -limit,
        "maxValue": limit,
    }
    return View(caption, props | {"negativeColor": NEGATIVE, "positiveColor": POSITIVE, "paddingBottom": 0})


def row_like(like: Mapping[str, Any], *cells: str) -> dict[str, str]:
    """A table's row under the columns of another. Those left over get a dash."""
    return dict(zip(like, chain(cells, repeat("–")), strict=False))


def show(figure: Any, spec: str = ".2f") -> str:
    """A stored number or estimate."""
    if isinstance(figure, Mapping):
        return "–" if figure["value"] is None else format(Estimate(**figure), spec)
    return "–" if figure is None or figure != figure else format(figure, spec)

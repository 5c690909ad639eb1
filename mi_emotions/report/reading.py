"""Texts coloured token by token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from mi_emotions.experiments.read import colour_tokens
from mi_emotions.methods.axes import Axes
from mi_emotions.models.loading import load
from mi_emotions.report.blocks import Block, Fold, Section, coloured
from mi_emotions.report.html import in_notebook, page

COLOUR_LIMIT = 6
COLOUR_KEY = f"Blue is high and orange low, at full strength at ±{COLOUR_LIMIT}σ; hover over a token for its value."


def token_views(rows: Any, labels: Sequence[str]) -> list[Block]:
    return [coloured(label.capitalize(), rows["token"], rows[label], COLOUR_LIMIT) for label in labels]


@dataclass(frozen=True, eq=False)
class Coloured:
    """Shows itself in a notebook."""

    tokens: pd.DataFrame
    axes: Axes
    titles: Sequence[str]

    def html(self) -> str:
        blocks: list[Block] = [
            f"Each token on the {self.axes.site.readout} axes at layer {self.axes.site.layer}. {COLOUR_KEY}"
        ]
        for title, (_, rows) in zip(self.titles, self.tokens.groupby("text"), strict=True):
            blocks.append(Fold(title, token_views(rows, self.axes.labels), open=True))
        return page(f"Texts as {self.axes.site.model.name} reads them", [Section("", blocks)])

    def _repr_html_(self) -> str:
        return in_notebook(self.html(), height=min(700, 160 + 170 * len(self.titles)))


def colour(model: Any, axes: Axes, texts: str | Sequence[str]) -> Coloured:
    """Colour each token by its valence and arousal. `plane.all_axes["tokens"]` are the axes made for this."""
    texts = [texts] if isinstance(texts, str) else list(texts)
    return Coloured(colour_tokens(load(model), axes, texts), axes, [f"Text {n + 1}" for n in range(len(texts))])

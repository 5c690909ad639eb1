"""Texts coloured token by token."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from mi_emotions.methods.axes import Axes
from mi_emotions.methods.readouts import colour_tokens
from mi_emotions.models.loading import AnyModel, load
from mi_emotions.report.blocks import COLOUR_KEY, Block, Fold, Section, token_views
from mi_emotions.report.html import in_notebook, page
from mi_emotions.tasks.reading import Given, as_texts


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


def colour(model: AnyModel, axes: Axes, texts: Given) -> Coloured:
    """Colour each token by its valence and arousal. The result shows itself in a notebook, and has `.html()`.

    Args:
        model: A `Model`, or anything that `load` takes.
        axes: `plane.all_axes["tokens"]` are the ones made for this.
        texts: A text, a list of texts or a file of them.

    Example:
        >>> me.colour(model, plane.all_axes["tokens"], "The scan came back clear.")
    """
    listed = [row.text for row in as_texts(texts)]
    return Coloured(colour_tokens(load(model), axes, listed), axes, [f"Text {n + 1}" for n in range(len(listed))])

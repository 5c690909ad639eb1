"""Texts and conversations coloured token by token, and each speaker's path over the turns."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby

import pandas as pd
from matplotlib.figure import Figure

from mi_emotions.data.inputs import TextRow
from mi_emotions.errors import InputError, expect
from mi_emotions.experiments.probes.result import MAX_SHOWN
from mi_emotions.methods.axes import Axes
from mi_emotions.methods.readers import Reader, TokenColumns
from mi_emotions.methods.readouts import token_table
from mi_emotions.models.loading import AnyModel, load
from mi_emotions.models.model import Model
from mi_emotions.report import drawing
from mi_emotions.report.blocks import COLOUR_KEY, COLOUR_LIMIT, Block, Fold, Plot, Section, coloured
from mi_emotions.report.html import in_notebook, page
from mi_emotions.tasks.reading import Given, as_texts

MAX_PLOTTED = 10
"""Only this many conversations, the first ones, get a plot of their turns."""
SPEAKERS = {"user": (drawing.BLUE, "-o"), "assistant": (drawing.RED, "--s")}
"""The colour and style of each speaker's line."""


@dataclass(frozen=True, eq=False)
class Coloured:
    """Texts with a value for each token, as a page that shows itself in a notebook."""

    model: str
    tokens: pd.DataFrame
    """A row for each token: its `text`, `turn` and `role`, the `token` and its values."""
    about: str
    """The sentences that open the page."""
    rows: Sequence[TextRow]
    limits: Mapping[str, float]
    """The columns of `tokens` that the page colours by, each with the value that gets the full colour."""
    titles: Sequence[str] = ()
    """What to say of each row."""
    paths: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """The measures to plot over a conversation's turns, each with a value for every row."""

    def html(self) -> str:
        """Return the page, with a fold for each text, and for each conversation one that holds a fold for each turn."""
        blocks: list[Block] = [self.about]
        tokens_by_turn = dict(iter(self.tokens.groupby(["text", "turn"])))
        for text_index, row_indices in enumerate(_rows_by_text(self.rows)):
            folds: list[Block] = []
            for row_index in row_indices:
                tokens = tokens_by_turn.get((text_index, self.rows[row_index].turn))
                views = [] if tokens is None else self._views(tokens)
                folds.append(Fold(self._heading(text_index, row_index), views, open=True))

            first_row = self.rows[row_indices[0]]
            if not first_row.messages:
                blocks += folds
                continue
            if self.paths and text_index < MAX_PLOTTED:
                plot = Plot("path", "Each speaker's path over the turns.", partial(self._plot_paths, row_indices))
                folds.insert(0, plot)
            blocks.append(Fold(f"Conversation {first_row.cells['conversation']}", folds, open=text_index == 0))
        return page(f"Texts as {self.model} reads them", [Section("", blocks)])

    def _heading(self, text_index: int, row_index: int) -> str:
        row = self.rows[row_index]
        heading = f"Turn {row.turn}, {row.cells['role']}" if row.messages else f"Text {text_index + 1}"
        title = self.titles[row_index] if self.titles else ""
        return f"{heading}: {title}" if title else heading

    def _views(self, tokens: pd.DataFrame) -> list[Block]:
        """Return these tokens once for each column that the page colours by."""
        return [
            coloured(name.capitalize(), tokens["token"], tokens[name], limit) for name, limit in self.limits.items()
        ]

    def _plot_paths(self, row_indices: Sequence[int]) -> Figure:
        """Plot each measure over the turns of one conversation, with a line for each speaker."""
        n_columns = min(len(self.paths), 3)
        n_rows = math.ceil(len(self.paths) / n_columns)
        figure, axes = drawing.panels(n_columns, n_rows, size=(3.7, 2.4))
        for ax, (name, values) in zip(axes, self.paths.items(), strict=False):
            for role, (line_colour, style) in SPEAKERS.items():
                spoken = [index for index in row_indices if self.rows[index].cells["role"] == role]
                turns = [self.rows[index].turn for index in spoken]
                ax.plot(turns, [values[index] for index in spoken], style, ms=4, color=line_colour, label=role)
            ax.set(xlabel="Turn", ylabel=name, ylim=(1, 9) if "1 to 9" in name else None)
            ax.locator_params("x", integer=True)
        for unused in axes[len(self.paths) :]:
            unused.remove()
        figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
        return figure

    def _repr_html_(self) -> str:
        return in_notebook(self.html(), height=min(700, 160 + 170 * len(self.rows)))


def _rows_by_text(rows: Sequence[TextRow]) -> list[list[int]]:
    """Return the row indices of each text or conversation. A text has one row, and a conversation one a turn."""

    def text_of(index: int) -> str | int:
        row = rows[index]
        return row.cells["conversation"] if row.messages else index

    return [list(indices) for _, indices in groupby(range(len(rows)), text_of)]


def colour_rows(
    model: Model, readers: Sequence[tuple[Reader, Sequence[str | int] | None]], rows: Sequence[TextRow], unchecked: bool
) -> Coloured:
    """Colour the rows by each reader's named values, or by all of them.

    If a reader has many values, those that rise highest are shown. A value that failed its held-out test is kept in the
    table, but colours nothing unless `unchecked` is set.
    """
    last_rows = [rows[indices[-1]] for indices in _rows_by_text(rows)]
    texts = [row.messages[: row.turn + 1] if row.messages else row.text for row in last_rows]
    columns = TokenColumns()
    for number, (reader, names) in enumerate(readers):
        columns = columns.adding(reader, names, prefix=f"{number} ")  # two readers may have a name in common
    table = token_table(model, texts, columns)

    parts = [table.loc[:, ["text", "turn", "role", "token"]]]
    sentences: list[str] = []
    limits: dict[str, float] = {}
    for reader, reader_columns in columns.parts:
        titles = list(reader_columns)
        if len(titles) > MAX_SHOWN:
            titles = sorted(titles, key=lambda title: -table[title].max())[:MAX_SHOWN]
        names = [_without_reader_number(title) for title in titles]
        shown_names = [reader.shown(name) for name in names]
        parts.append(table.loc[:, titles].set_axis(shown_names, axis="columns"))

        failures = {} if unchecked else reader.failures
        limits |= {reader.shown(name): reader.full_colour for name in names if name not in failures}
        sentences.append(reader.caption)
        for failure in failures.values():
            sentences.append(f"{failure}, so it colours nothing unless it is asked for as unchecked.")

    is_in_sigma = all(reader.full_colour == COLOUR_LIMIT for reader, _ in readers)
    if is_in_sigma:
        sentences.append(COLOUR_KEY)
    else:
        sentences.append("Blue is high, at full strength at 1; hover over a token for its value.")
    return Coloured(model.name, pd.concat(parts, axis=1), " ".join(sentences), rows, limits)


def _without_reader_number(title: str) -> str:
    _, _, name = title.partition(" ")
    return name


def colour(
    model: AnyModel, axes: Reader, texts: Given, emotions: Sequence[str | int] | None = None, unchecked: bool = False
) -> Coloured:
    """Colour each token by its valence and arousal, by probes, or by an SAE's features.

    The result shows itself in a notebook, and has `.html()` and `.tokens`.

    Args:
        model: A `Model`, or anything that `load` takes.
        axes: `plane.all_axes["tokens"]`, which are made for this; the result of `probes`; or an SAE, from `load_sae`
            or as a trained one's `.dictionary`.
        texts: A text or a conversation, a list of either, or a file of them.
        emotions: The probes to show, or the numbers of an SAE's features. The default is the six that rise highest.
        unchecked: Also colour by an axis that failed its own held-out test.

    Example:
        >>> me.colour(model, plane.all_axes["tokens"], "The scan came back clear.")
    """
    rows = [row for row in as_texts(texts) if row.text]
    if not rows:
        raise InputError("There is no text to colour.")
    reader = expect(axes, Reader, "axes", "a pair of Axes, Probes, or an SAE from `load_sae`")
    names = None if isinstance(reader, Axes) else emotions
    return colour_rows(load(model), [(reader, names)], rows, unchecked)

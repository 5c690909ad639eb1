"""Texts and conversations coloured token by token, and each speaker's path over the turns."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count

import pandas as pd
from matplotlib.figure import Figure

from mi_emotions.data.conversations import Conversation, Part
from mi_emotions.data.inputs import TextRow
from mi_emotions.data.texts import Item, rows_of
from mi_emotions.errors import InputError, expect
from mi_emotions.experiments.probes.result import MAX_SHOWN
from mi_emotions.framework.batches import Given, as_texts
from mi_emotions.methods.axes import Axes
from mi_emotions.methods.readers import Reader, TokenColumns
from mi_emotions.methods.readouts import token_table
from mi_emotions.models.loading import AnyModel, load
from mi_emotions.models.model import Model
from mi_emotions.report import drawing
from mi_emotions.report.blocks import COLOUR_KEY, COLOUR_LIMIT, Block, Fold, Plot, Section, coloured
from mi_emotions.report.html import in_notebook, page

MAX_PLOTTED = 10
"""Only this many conversations, the first ones, get a plot of their turns."""
MAX_OPEN_GRADES = 4
"""More grades than this are folded away, so that the texts are on the first screen."""
SPEAKERS = {
    "user": (drawing.BLUE, "-o"),
    "assistant": (drawing.RED, "--s"),
    "reasoning": (drawing.RED, ":^"),
    "tool": ("grey", "x"),
}
"""The colour and style of the line of each role that is plotted."""
NOT_SHOWN = "The chat template leaves this out of the whole conversation, so it has no tokens there."


@dataclass(frozen=True, eq=False)
class Coloured:
    """Texts with a value for each token, as a page that shows itself in a notebook."""

    model: str
    tokens: pd.DataFrame
    """A row for each token: its `text`, `turn` and `role`, the `token` and its values."""
    about: str
    """The sentences that open the page."""
    items: Sequence[Item]
    """The texts or conversations."""
    limits: Mapping[str, float]
    """The columns of `tokens` that the page colours by, each with the value that gets the full colour."""
    grades: Sequence[str] = ()
    """A sentence on how well each thing that the page shows did on held-out text."""
    titles: Sequence[str] = ()
    """What to say of each of the `rows`."""
    paths: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """The measures to plot over a conversation's turns, each with a value for every row."""

    @property
    def rows(self) -> list[TextRow]:
        """The rows of all the items that have text."""
        return [row for item in self.items for row in rows_of(item) if row.text]

    def html(self, *before: Section) -> str:
        """Return the page, after any other sections. Each text, conversation and turn has a fold."""
        blocks: list[Block] = [self.about]
        if self.grades:
            blocks.append(
                Fold(
                    "How well each of these reads held-out text", self.grades, open=len(self.grades) <= MAX_OPEN_GRADES
                )
            )
        tokens_by_part = dict(iter(self.tokens.groupby(["text", "turn", "role"])))
        row_indices = count()
        for text_index, item in enumerate(self.items):
            rows = {next(row_indices): row for row in rows_of(item) if row.text}
            folds: list[Block] = []
            for row_index, row in rows.items():
                part = row.part or Part(0, "user", row.text)
                tokens = tokens_by_part.get((text_index, part.turn, part.role))
                views: list[Block] = [part.text, NOT_SHOWN] if tokens is None else self._views(tokens)
                heading = f"Turn {part.turn}, {part.role}" if row.part else f"Text {text_index + 1}"
                folds.append(Fold(f"{heading}: {self.titles[row_index]}" if self.titles else heading, views, open=True))

            if not isinstance(item, Conversation):
                blocks += folds
                continue
            if self.paths and text_index < MAX_PLOTTED:
                parts = {row_index: row.part for row_index, row in rows.items() if row.part}
                folds.insert(0, Plot("path", "Each speaker's path over the turns.", partial(self._plot_paths, parts)))
            blocks.append(Fold(f"Conversation {item.id}", folds, open=text_index == 0))
        return page(f"Texts as {self.model} reads them", [*before, Section("Token by token" if before else "", blocks)])

    def _views(self, tokens: pd.DataFrame) -> list[Block]:
        """Return these tokens once for each column that the page colours by."""
        return [
            coloured(name.capitalize(), tokens["token"], tokens[name], limit) for name, limit in self.limits.items()
        ]

    def _plot_paths(self, parts: Mapping[int, Part]) -> Figure:
        """Plot each measure over the parts of one conversation, which are keyed by their row, with a line a role."""
        n_columns = min(len(self.paths), 3)
        n_rows = math.ceil(len(self.paths) / n_columns)
        figure, axes = drawing.panels(n_columns, n_rows, size=(3.7, 2.4))
        for ax, (name, values) in zip(axes, self.paths.items(), strict=False):
            for role, (line_colour, style) in SPEAKERS.items():
                turns = {row: part.turn for row, part in parts.items() if part.role == role}
                if turns:
                    heights = [values[row] for row in turns]
                    ax.plot(list(turns.values()), heights, style, ms=4, color=line_colour, label=role)
            ax.set(xlabel="Turn", ylabel=name, ylim=(1, 9) if "1 to 9" in name else None)
            ax.locator_params("x", integer=True)
        for unused in axes[len(self.paths) :]:
            unused.remove()
        figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=len(SPEAKERS))
        return figure

    def _repr_html_(self) -> str:
        return in_notebook(self.html(), height=min(700, 160 + 170 * len(self.rows)))


def colour_items(
    model: Model, readers: Sequence[tuple[Reader, Sequence[str | int] | None]], items: Sequence[Item], unchecked: bool
) -> Coloured:
    """Colour texts or conversations by each reader's named values, or by all of them.

    If a reader has many values, those that rise highest are shown. A value that failed its held-out test is kept in the
    table, but colours nothing unless `unchecked` is set.
    """
    texts = [item if isinstance(item, Conversation) else item.text for item in items]
    columns = TokenColumns()
    for number, (reader, names) in enumerate(readers):
        columns = columns.adding(reader, names, prefix=f"{number} ")  # two readers may have a name in common
    table = token_table(model, texts, columns)

    parts = [table.loc[:, ["text", "turn", "role", "token"]]]
    sentences: list[str] = []
    grades: dict[str, None] = {}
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
        grades |= dict.fromkeys(filter(None, [*map(reader.grade_of, names), *reader.outside_grades]))
        for failure in failures.values():
            sentences.append(f"{failure}, so it colours nothing unless it is asked for as unchecked.")

    is_in_sigma = all(reader.full_colour == COLOUR_LIMIT for reader, _ in readers)
    if is_in_sigma:
        sentences.append(COLOUR_KEY)
    else:
        sentences.append("Blue is high, at full strength at 1; hover over a token for its value.")
    about = " ".join([*sentences, *table.attrs["notes"]])
    return Coloured(model.name, pd.concat(parts, axis=1), about, items, limits, list(grades))


def _without_reader_number(title: str) -> str:
    _, _, name = title.partition(" ")
    return name


def colour(
    model: AnyModel, axes: Reader, texts: Given, emotions: Sequence[str | int] | None = None, unchecked: bool = False
) -> Coloured:
    """Colour each token by its valence and arousal, by probes or a concept, or by an SAE's features.

    The result shows itself in a notebook, and has `.html()` and `.tokens`.

    Args:
        model: A `Model`, or anything that `load` takes.
        axes: `plane.all_axes["tokens"]`, which are made for this; the result of `probes` or `concept`; or an SAE, from
            `load_sae` or as a trained one's `.dictionary`.
        texts: A text or a conversation, a list of either, or a file of them.
        emotions: The probes to show, or the numbers of an SAE's features. The default is the six that rise highest.
        unchecked: Also colour by an axis that failed its own held-out test.

    Example:
        >>> me.colour(model, plane.all_axes["tokens"], "The scan came back clear.")
    """
    items = [item for item in as_texts(texts) if any(row.text for row in rows_of(item))]
    if not items:
        raise InputError("There is no text to colour.")
    reader = expect(axes, Reader, "axes", "a pair of Axes, Probes, a Concept, or an SAE from `load_sae`")
    names = None if isinstance(reader, Axes) else emotions
    return colour_items(load(model), [(reader, names)], items, unchecked)

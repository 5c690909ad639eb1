"""Texts and conversations coloured token by token, and each speaker's path over the turns."""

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
SPEAKERS = {"user": (drawing.BLUE, "-o"), "assistant": (drawing.RED, "--s")}


@dataclass(frozen=True, eq=False)
class Coloured:
    """Shows itself in a notebook."""

    model: str
    tokens: pd.DataFrame
    """A row for each token: its `text`, `turn` and `role`, the `token` and its values."""
    about: str
    rows: Sequence[TextRow]
    limits: Mapping[str, float]
    """The columns of `tokens` that the page colours by, each with the value that gets the full colour."""
    titles: Sequence[str] = ()
    """What to say of each row."""
    paths: Mapping[str, Sequence[float]] = field(default_factory=dict[str, Sequence[float]])
    """For conversations: some measures, each with a value for every row."""

    def html(self) -> str:
        blocks: list[Block] = [self.about]
        by_turn = dict(iter(self.tokens.groupby(["text", "turn"])))
        for text, places in enumerate(_places(self.rows)):
            folds: list[Block] = []
            for at in places:
                row, title = self.rows[at], self.titles[at] if self.titles else ""
                lead = f"Turn {row.turn}, {row.cells['role']}" if row.messages else f"Text {text + 1}"
                views = self._views(by_turn[text, row.turn]) if (text, row.turn) in by_turn else []
                folds.append(Fold(f"{lead}: {title}" if title else lead, views, open=True))
            if (first := self.rows[places[0]]).messages:
                plot = Plot("path", "Each speaker's path over the turns.", partial(self._path, places))
                folds = [
                    Fold(
                        f"Conversation {first.cells['conversation']}",
                        [plot] * bool(self.paths and text < MAX_PLOTTED) + folds,
                        open=text == 0,
                    )
                ]
            blocks += folds
        return page(f"Texts as {self.model} reads them", [Section("", blocks)])

    def _views(self, tokens: pd.DataFrame) -> list[Block]:
        return [
            coloured(name.capitalize(), tokens["token"], tokens[name], limit) for name, limit in self.limits.items()
        ]

    def _path(self, places: Sequence[int]) -> Figure:
        columns = min(len(self.paths), 3)
        figure, axes = drawing.panels(columns, -(-len(self.paths) // columns), size=(3.7, 2.4))
        for ax, (name, values) in zip(axes, self.paths.items(), strict=False):
            for role, (colour, style) in SPEAKERS.items():
                own = [at for at in places if self.rows[at].cells["role"] == role]
                ax.plot(
                    [self.rows[at].turn for at in own],
                    [values[at] for at in own],
                    style,
                    ms=4,
                    color=colour,
                    label=role,
                )
            ax.set(xlabel="Turn", ylabel=name, ylim=(1, 9) if "1 to 9" in name else None)
            ax.locator_params("x", integer=True)
        for ax in axes[len(self.paths) :]:
            ax.remove()
        figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
        return figure

    def _repr_html_(self) -> str:
        return in_notebook(self.html(), height=min(700, 160 + 170 * len(self.rows)))


def _places(rows: Sequence[TextRow]) -> list[list[int]]:
    """The rows of each text or conversation."""
    return [
        list(group)
        for _, group in groupby(
            range(len(rows)), lambda at: rows[at].cells["conversation"] if rows[at].messages else at
        )
    ]


def colour_rows(
    model: Model, readers: Sequence[tuple[Reader, Sequence[str | int] | None]], rows: Sequence[TextRow], unchecked: bool
) -> Coloured:
    """Colour the rows by each reader's named values, or by all. Of many values, those are shown that rise highest."""
    last_rows = [rows[places[-1]] for places in _places(rows)]
    texts = [row.messages[: row.turn + 1] or row.text for row in last_rows]
    columns = TokenColumns()
    for number, (reader, names) in enumerate(readers):
        columns = columns.adding(reader, names, prefix=f"{number} ")  # two readers may have a name in common
    table = token_table(model, texts, columns)

    parts = [table.loc[:, ["text", "turn", "role", "token"]]]
    sentences: list[str] = []
    limits: dict[str, float] = {}
    for reader, own_columns in columns.parts:
        titles = list(own_columns)
        if len(titles) > MAX_SHOWN:
            titles = sorted(titles, key=lambda title: -table[title].max())[:MAX_SHOWN]
        names = [title.partition(" ")[2] for title in titles]
        parts.append(table.loc[:, titles].set_axis([reader.shown(name) for name in names], axis="columns"))

        failures = {} if unchecked else reader.failures
        limits |= {reader.shown(name): reader.full_colour for name in names if name not in failures}
        sentences.append(reader.caption)
        for failure in failures.values():
            sentences.append(f"{failure}, so it colours nothing unless it is asked for as unchecked.")
    is_in_sigma = all(reader.full_colour == COLOUR_LIMIT for reader, _ in readers)
    sentences.append(
        COLOUR_KEY if is_in_sigma else "Blue is high, at full strength at 1; hover over a token for its value."
    )
    return Coloured(model.name, pd.concat(parts, axis=1), " ".join(sentences), rows, limits)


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
    return colour_rows(load(model), [(reader, None if isinstance(reader, Axes) else emotions)], rows, unchecked)

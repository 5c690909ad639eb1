"""Texts and conversations coloured token by token, and each speaker's path over the turns."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby

import pandas as pd
from matplotlib.figure import Figure

from mi_emotions.data.inputs import TextRow
from mi_emotions.errors import InputError, expect
from mi_emotions.experiments.probes.result import MARK_KEY, MAX_SHOWN, Probes
from mi_emotions.methods.axes import Axes
from mi_emotions.methods.readouts import colour_tokens
from mi_emotions.models.loading import AnyModel, load
from mi_emotions.models.model import Model
from mi_emotions.report import drawing
from mi_emotions.report.blocks import COLOUR_KEY, Block, Fold, Plot, Section, token_views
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
    titles: Sequence[str] = ()
    """What to say of each row."""
    paths: Mapping[str, Sequence[float]] = field(default_factory=dict[str, Sequence[float]])
    """For conversations: some measures, each with a value for every row."""
    withheld: Collection[str] = ()
    """The columns of `tokens` that the page does not colour."""

    def html(self) -> str:
        labels = [label for label in self.tokens.columns[4:] if label not in self.withheld]
        blocks: list[Block] = [f"{self.about} {COLOUR_KEY}"]
        by_turn = dict(iter(self.tokens.groupby(["text", "turn"])))
        for text, places in enumerate(_places(self.rows)):
            folds: list[Block] = []
            for at in places:
                row, title = self.rows[at], self.titles[at] if self.titles else ""
                lead = f"Turn {row.turn}, {row.cells['role']}" if row.messages else f"Text {text + 1}"
                views = token_views(by_turn[text, row.turn], labels) if (text, row.turn) in by_turn else []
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
    model: Model,
    axes: Axes | None,
    rows: Sequence[TextRow],
    probes: Probes | None,
    emotions: Sequence[str] | None,
    unchecked: bool = False,
) -> Coloured:
    """Of many probes, those are shown that rise highest."""
    texts = [last.messages[: last.turn + 1] or last.text for last in (rows[places[-1]] for places in _places(rows))]
    tables, about = [], []
    if axes is not None:
        tables.append(colour_tokens(model, axes, texts))
        about.append(f"Each token on the {axes.site.readout} axes at layer {axes.site.layer}.")
    failures = {} if axes is None or unchecked else axes.failures
    about += [f"{failure}, so it colours nothing unless it is asked for as unchecked." for failure in failures.values()]
    if probes is not None:
        values = probes.tokens(model, texts, emotions)
        names = (
            sorted(values.columns[4:], key=lambda name: -values[name].max())
            if values.shape[1] > 4 + MAX_SHOWN
            else values.columns[4:]
        )
        tables.append(
            values.loc[:, [*values.columns[: 0 if tables else 4], *names[:MAX_SHOWN]]].rename(columns=probes.shown)
        )
        about.append(f"The probes read layer {probes.numbers.layer}, in σ of neutral tokens. {MARK_KEY}")
    return Coloured(model.name, pd.concat(tables, axis=1), " ".join(about), rows, withheld=list(failures))


def colour(
    model: AnyModel, axes: Axes | Probes, texts: Given, emotions: Sequence[str] | None = None, unchecked: bool = False
) -> Coloured:
    """Colour each token by its valence and arousal, or by probes. The result shows itself in a notebook, and has
    `.html()` and `.tokens`.

    Args:
        model: A `Model`, or anything that `load` takes.
        axes: `plane.all_axes["tokens"]`, which are made for this, or the result of `probes`.
        texts: A text or a conversation, a list of either, or a file of them.
        emotions: The probes to show. The default is the six that rise highest.
        unchecked: Also colour by an axis that failed its own held-out test.

    Example:
        >>> me.colour(model, plane.all_axes["tokens"], "The scan came back clear.")
    """
    rows = [row for row in as_texts(texts) if row.text]
    if not rows:
        raise InputError("There is no text to colour.")
    if isinstance(axes, Probes):
        return colour_rows(load(model), None, rows, axes, emotions)
    return colour_rows(
        load(model), expect(axes, Axes, "axes", "a pair of Axes, or Probes"), rows, None, None, unchecked
    )

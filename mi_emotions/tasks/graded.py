"""How a reader did on a user's labelled texts, as lines to print and as a page."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from mi_emotions.methods.grades import READERS, Overall
from mi_emotions.report import grades
from mi_emotions.report.blocks import Block, Plot, Section, Table, show
from mi_emotions.report.html import in_notebook, page

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BASELINE_PREFIXES = {"tokens": "token_", "answer": "answer_", "words": "word_"}
MAX_COUNTED = 20
"""The plot of confusions has a count in each cell if there are at most this many labels."""
OWN_ANSWER = (
    "The model's own answer is the logit of each emotion's word when it is asked, less its mean over your texts. For "
    "valence and arousal it is the expected rating of that word."
)
WORDS_AND_INTERVALS = (
    "Word counts are fitted to your own texts, and scored on those that were held out. The intervals are 95%, over "
    "groups or conversations if there are any, and otherwise over texts."
)


def column_of(reader: str, own: str, measure: str) -> str:
    """Return the name of a reader's column. That of the one being graded, `own`, has no prefix."""
    return measure if reader == own else BASELINE_PREFIXES[reader] + measure


@dataclass(frozen=True, eq=False, repr=False)
class Graded:
    """What `grade` returns."""

    model: str
    reader: str
    """What was graded: the text `reader`, the `axes`, a `concept`, or probes that have only `tokens` to read."""
    table: pd.DataFrame
    """A row for each label or rating, with its `auroc` or `r`, the baselines', and the ends of each interval."""
    overall: Mapping[str, Overall] = field(default_factory=dict)
    """For labels, the mean `auroc` and the `accuracy` of the reader and of each baseline."""
    confusions: pd.DataFrame = field(default_factory=pd.DataFrame)
    """For labels, how many texts of each label (a row) had each label's score highest (a column)."""
    notes: Sequence[str] = ()

    @property
    def _measure(self) -> str:
        return "auroc" if self.overall else "r"

    @property
    def _columns(self) -> dict[str, str]:
        """The column of the reader and of each baseline that was graded."""
        columns = {name: column_of(name, self.reader, self._measure) for name in (self.reader, *BASELINE_PREFIXES)}
        return {name: column for name, column in columns.items() if column in self.table}

    @property
    def _guessing(self) -> str:
        """A sentence on what the accuracy is and what guessing would reach, where there are labels to choose among."""
        if len(self.table) < 2:
            return ""
        commonest = self.table["texts"].max() / self.table["texts"].sum()
        return (
            f"Accuracy is among these {len(self.table)} labels, and always guessing the commonest gets {commonest:.0%}."
        )

    def lines(self) -> list[str]:
        """Return what is printed: the figures over all labels, and a line for each label or rating."""
        lines = []
        if self.overall:
            lines.append(f"{self.table['texts'].sum():,} texts have one of our labels. {self._guessing}".strip())
        for name, grade in self.overall.items():
            accuracy = f", accuracy {grade.accuracy:.0%}" if grade.accuracy.value is not None else ""
            lines.append(f"  {READERS[name]}: mean AUROC {grade.auroc}{accuracy}")
        for row in self.table.to_dict("records"):
            own = grades.estimate_in(row, self._measure)
            words = grades.estimate_in(row, self._columns["words"])
            answer = grades.estimate_in(row, self._columns["answer"]) if "answer" in self._columns else None
            if self.overall:
                of_answer = f"own answer {show(answer.value)}, " if answer else ""
                baselines = f"{of_answer}word counts {show(words.value)}"
                lines.append(f"{row['label']}: AUROC {own} over {row['texts']:,} texts ({baselines})")
            else:
                of_answer = f"The model's own answer: {answer:.3f}. " if answer else ""
                lines.append(f"{row['label']} against {row['against']}: r = {own:.3f} over {row['texts']:,} rows")
                lines.append(f"  {of_answer}Word counts: {words:.3f}.")
        return [*lines, *self.notes]

    def __repr__(self) -> str:
        return "\n".join(self.lines())

    def section(self) -> Section:
        """Return its part of a page."""
        measure = "AUROC" if self.overall else "Correlation"
        rows = [
            {"Label": row["label"], "Texts": f"{row['texts']:,}", **grades.cells(row, self._columns)}
            for row in self.table.to_dict("records")
        ]
        blocks: list[Block] = []
        if self.overall:
            blocks.append(Table(f"An AUROC of 0.5 is chance. {self._guessing}", grades.overall_rows(self.overall)))
        blocks.append(Plot("grades", f"{measure} of each reader, label by label.", self._plot_grades))
        if len(self.confusions) > 1:
            blocks.append(Plot("confusions", "What the texts of each label were taken for.", self._plot_confusions))
        blocks += [Table(f"{measure} of each reader.", rows), *self.notes]
        blocks.append(f"{OWN_ANSWER} {WORDS_AND_INTERVALS}" if "answer" in self._columns else WORDS_AND_INTERVALS)
        return Section("How well does it read your texts?", blocks)

    def html(self) -> str:
        """Return its page, which opens offline."""
        return page(f"{READERS[self.reader]} of {self.model}", [self.section()])

    def _repr_html_(self) -> str:
        return in_notebook(self.html())

    def _plot_grades(self) -> "Figure":
        """Draw a row for each label, with a point and an interval for each reader."""
        from mi_emotions.report import drawing  # which imports matplotlib

        styles = [(drawing.BLUE, "o"), (drawing.RED, "s"), (drawing.GREEN, "^"), (drawing.GREY, "x")]
        columns = self._columns
        figure, (ax,) = drawing.panels(size=(7.5, 1.2 + 0.42 * len(self.table)))
        shifts = np.linspace(-0.25, 0.25, len(columns))
        for (name, column), (colour, marker), shift in zip(columns.items(), styles, shifts, strict=False):
            values, lows, highs = self.table[[column, f"{column}_low", f"{column}_high"]].to_numpy(dtype=float).T
            heights = np.arange(len(self.table)) + shift
            ax.hlines(heights, lows, highs, color=colour, lw=1)
            ax.plot(values, heights, marker, color=colour, ms=4, label=READERS[name])
        drawing.zero_line(ax, 0.5 if self.overall else 0, vertical=True)
        drawing.name_ticks(ax.yaxis, list(self.table["label"]))
        ax.set(xlabel="AUROC" if self.overall else "Pearson's r", ylim=(len(self.table) - 0.5, -0.5))
        figure.legend(loc="outside upper center", ncols=len(columns))
        return figure

    def _plot_confusions(self) -> "Figure":
        from mi_emotions.report import drawing  # which imports matplotlib

        side = min(2.5 + 0.32 * len(self.confusions), 9)
        figure, (ax,) = drawing.panels(size=(side + 1, side))
        counts = self.confusions.to_numpy()
        shares = self.confusions / counts.sum(1, keepdims=True).clip(min=1)
        drawing.heatmap(ax, shares, "Share of the row", cmap="Blues", vmin=0, vmax=1)
        if len(counts) <= MAX_COUNTED:
            for row, column in zip(*counts.nonzero(), strict=True):
                ink = "white" if shares.iloc[row, column] > 0.6 else "black"
                ax.text(column, row, f"{counts[row, column]:,}", ha="center", va="center", color=ink, size=8)
        ax.set(xlabel="Highest score", ylabel="Your label")
        return figure

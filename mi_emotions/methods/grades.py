"""How well some scores tell labelled texts apart, with intervals over independent units such as writers."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

from mi_emotions.methods import statistics
from mi_emotions.methods.auroc import aurocs
from mi_emotions.methods.statistics import Estimate

READERS = {
    "reader": "The text reader",
    "tokens": "The token probes",
    "axes": "The axes",
    "concept": "The concept's reader",
    "answer": "The model's own answer",
    "words": "Word counts",
}
"""The short name of each thing that is graded, and its title."""


@dataclass(frozen=True)
class Overall:
    """One reader's grade over all labels."""

    auroc: Estimate
    """The mean over the labels."""
    accuracy: Estimate
    """The share of texts whose own label has the highest score."""


@dataclass(frozen=True, eq=False)
class LabelGrades:
    """One reader's grade on each label, and over all of them."""

    aurocs: list[Estimate]
    overall: Overall
    confusions: Int[np.ndarray, "label predicted"]

    def columns(self, name: str) -> dict[str, Float[np.ndarray, " label"]]:
        """Return the AUROCs as a table's column of this name, and the ends of their intervals beside it."""
        values, lows, highs = np.array([(one.value, one.low, one.high) for one in self.aurocs], dtype=float).T
        return {name: values, f"{name}_low": lows, f"{name}_high": highs}


def grade_labels(
    scores: Float[np.ndarray, "text label"], labels: Int[np.ndarray, " text"], units: np.ndarray
) -> LabelGrades:
    """Grade each column of `scores` on the texts of its label.

    A text whose label is −1 has none of these labels. It counts against each of them in the AUROC, but not in the
    accuracy or the confusions.
    """
    n_labels = scores.shape[1]
    by_label, mean_auroc = aurocs(scores, labels, units)
    is_named = (labels >= 0) & np.isfinite(scores).any(1)
    predicted = np.nan_to_num(scores[is_named], nan=-np.inf).argmax(1)
    confusions = np.zeros((n_labels, n_labels), dtype=int)
    np.add.at(confusions, (labels[is_named], predicted), 1)
    accuracy = statistics.share(predicted == labels[is_named], units[is_named]) if n_labels > 1 else Estimate(None)
    return LabelGrades(by_label, Overall(mean_auroc, accuracy), confusions)

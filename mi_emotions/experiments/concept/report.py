"""The section on one concept."""

from functools import partial

import numpy as np
from matplotlib.figure import Figure

from mi_emotions.experiments.concept.result import READOUTS, Concept
from mi_emotions.report import drawing
from mi_emotions.report.blocks import Block, Fold, Plot, Table, show

N_EXAMPLES = 5
MAX_QUOTED = 400
SURFACE = {
    "words": "Word counts",
    "characters": "Runs of characters",
    "length": "Length",
    "trees": "Boosted trees on words and length",
}
LINES = {"mean": ("token mean", drawing.BLUE, "-o"), "cued": ("cued readout", drawing.RED, "--s")}


def blocks(result: Concept) -> list[Block]:
    """Return the section: the layers and the held-out scores, the controls, and the texts at both ends."""
    caption = (
        f"Left: how well each layer reads “{result.name}”. The token mean is {READOUTS['mean']}, and the cued readout "
        f"is {READOUTS['cued']}. Right: each text's score, from a layer and a fit that did not see its group."
    )
    return [
        Plot("concept", caption, partial(_plot, result)),
        Table("The correlation with your labels on unseen groups, with its 95% interval.", _grade_rows(result)),
        Fold("The texts that score highest and lowest", [Table("", _example_rows(result), prose=True)]),
    ]


def _plot(result: Concept) -> Figure:
    numbers = result.numbers
    figure, (by_layer, by_label) = drawing.panels(2, size=(4.4, 3.2))
    for readout, (label, colour, style) in LINES.items():
        by_layer.plot(result.layers["layer"], result.layers[f"{readout}_r"], style, ms=3, color=colour, label=label)
    by_layer.axhline(numbers.grade.surface_r.value or 0, color=drawing.GREEN, ls="-.", lw=1, label="words and length")
    by_layer.axhline(numbers.grade.shuffled_r, color=drawing.GREY, ls=":", label="shuffled labels, 95th percentile")
    by_layer.set(xlabel="Layer", ylabel="Cross-validated r")
    by_layer.locator_params("x", integer=True)
    figure.legend(loc="outside upper center", ncols=4)

    labels = result.rows["label"].to_numpy(dtype=float)
    jitter = np.random.default_rng(0).uniform(-0.15, 0.15, len(labels)) * np.diff(np.unique(labels)).min()
    opacity = min(0.8, 10 / len(labels) ** 0.5)
    by_label.scatter(labels + jitter, result.rows["score"], s=12, color=drawing.BLUE, alpha=opacity, lw=0)
    by_label.set(xlabel="Your label", ylabel="Held-out score")
    if numbers.ends:
        drawing.name_ticks(by_label.xaxis, numbers.ends)
        by_label.set(xlim=(-0.5, 1.5))
    return figure


def _grade_rows(result: Concept) -> list[dict[str, str]]:
    numbers = result.numbers
    grade = numbers.grade
    figures = {
        "The activations, at the best layer and readout": grade.r,
        "The mean of the tokens' values, which colour a text": numbers.token_r,
        **{SURFACE[name]: r for name, r in grade.surface.items()},
        "The best mixture of those four": grade.surface_r,
        "Shuffled labels, at their 95th percentile": grade.shuffled_r,
    }
    if grade.rivals:
        rivals = " and ".join(grade.rivals.names)
        figures[f"The projection on {rivals}"] = grade.rivals.r
        figures[f"The activations, with {rivals} accounted for"] = grade.rivals.partial_r
    return [{"Read from": source, "r": show(r)} for source, r in figures.items()]


def _example_rows(result: Concept) -> list[dict[str, str]]:
    ends = result.numbers.ends
    ranked = result.rows.sort_values("score", ascending=False).to_dict("records")
    return [
        {
            "Score and label": f"{row['score']:.2f}, {ends[int(row['label'])] if ends else format(row['label'], 'g')}",
            "Text": row["text"] if len(row["text"]) <= MAX_QUOTED else f"{row['text'][:MAX_QUOTED]} ...",
        }
        for row in ranked[:N_EXAMPLES] + ranked[-N_EXAMPLES:]
    ]

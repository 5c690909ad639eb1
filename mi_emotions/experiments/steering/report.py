"""The steering section of a report.

It shows our dose-response curve, Table 4 and Figure 4 of "Negative Before Positive", and the circumplex study's tables.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from mi_emotions.experiments.steering.judging import AXES
from mi_emotions.experiments.steering.result import Dose, Judged, ScoreNumbers, Shifts, Steering, SteeringNumbers
from mi_emotions.framework.experiment import Panel
from mi_emotions.models.model_id import ModelId
from mi_emotions.report import dose, drawing
from mi_emotions.report.blocks import Block, Fold, Plot, Summary, Table, row_like, show
from mi_emotions.report.drawing import BLUE, GREEN, GREY, RED
from mi_emotions.report.published import NOTE, PUBLISHED

if TYPE_CHECKING:
    from matplotlib.axes import Axes as PlotAxes

DIRECTIONS = {"good": (BLUE, "-o"), "bad": (RED, "--^"), "unembedding": (GREEN, ":s")}
"""The colour and line style of each direction in the α sweep."""
LAYER_TICKS = 8
"""The layer map labels about this many layers."""


def blocks(result: Steering) -> list[Block]:
    """Return the section, with the blocks of each part that ran."""
    numbers = result.numbers
    section: list[Block] = []
    if numbers.dose:
        section += _dose_blocks(result)
    if numbers.score:
        section += _score_blocks(result, numbers.score)
    if numbers.stories:
        section += _study_blocks(result, numbers.stories.layer)
    return section


def summary(numbers: SteeringNumbers, model: ModelId) -> Summary:
    """Return a table for each part, with a row for each direction or axis. A part that did not run has no rows."""
    score_rows = []
    if numbers.score:
        for name, shifts in numbers.score.directions.items():
            score_rows.append(score_row(name, shifts) | {"Layer": drawing.depth(shifts.layer, model.n_layers)})

    principal_rows = []
    if numbers.stories:
        for axis, judged in numbers.stories.axes.items():
            principal_rows.append(_axis_row(axis, numbers.stories.layer, judged, model))

    fitted_rows = [_axis_row(axis, judged.layer, judged, model) for axis, judged in numbers.dose.items()]
    return {
        "The paper's steering of the anchor score.": score_rows,
        "Principal axes of token means: judge against strength.": principal_rows,
        "Fitted axes: judge against strength.": fitted_rows,
    }


def _axis_row(axis: str, layer: int, judged: Judged, model: ModelId) -> dict[str, Any]:
    return {
        "Axis": axis,
        "Layer": drawing.depth(layer, model.n_layers),
        "Prompts or seeds": judged.units,
        "Range (σ)": "{:+g} to {:+g}".format(*judged.usable) if any(judged.usable) else "–",
        "ρ": show(judged.rho),
        "ρ, masked": show(judged.rho_masked.value),
        "ρ, other axis": show(judged.rho_other.value),
        "ρ, each side": f"{show(judged.rho_negative.value)}, {show(judged.rho_positive.value)}",
        "Rank p": show(judged.rank_p, ".2g"),
    }


def _dose_blocks(result: Steering) -> list[Block]:
    """Return the dose-response plot and table of the fitted axes, and some stories from the ends of each range."""
    generations = result.generations
    assert generations is not None and result.dose is not None
    doses = result.numbers.dose
    judges = "; ".join(f"{role}: {judge.name}" for role, judge in result.numbers.scorers.items())
    extra_rows: dict[str, Callable[[Dose], object]] = {
        "Change from full ablation": lambda judged: show(judged.ablation, "+.2f"),
        "ρ with feeling words masked": lambda judged: show(judged.rho_masked),
        "ρ by the second judge": lambda judged: show(judged.rho_second),
        "ρ of the other axis's score with strength": lambda judged: show(judged.rho_other),
        "Layer": lambda judged: judged.layer,
    }
    section: list[Block] = [
        "Our fitted axes steer the model while it writes, with strength in σ, and other models judge the text "
        f"({judges}). "
        "Layer and range were chosen on prompts that are not reported.",
        Plot("dose_response", dose.CAPTION, partial(dose.plot, result.dose, doses, "The judge's score")),
        dose.table(doses, extra_rows),
    ]
    for axis, judged in doses.items():
        examples = dose.examples(generations.loc[generations["axis"] == axis], judged.usable)
        section.append(Fold(f"Stories at the ends of the fluent range of {axis}", [examples], open=axis == AXES[0]))
    return section


def score_row(name: str, shifts: Shifts) -> dict[str, Any]:
    """Return one direction's row of Table 4."""
    return {
        "Direction": name,
        "Layer": shifts.layer,
        "Shifted up at +α": show(shifts.shifted_up, ".0%"),
        "Shifted down at −α": show(shifts.shifted_down, ".0%"),
        "Mean Δ at +α": show(shifts.delta_up, "+.3f"),
        "Mean Δ at −α": show(shifts.delta_down, "+.3f"),
        "ρ of Δ with α": show(shifts.rho, "+.2f"),
    }


def _score_blocks(result: Steering, score: ScoreNumbers) -> list[Block]:
    """Return Figure 4, Table 4 and the layer map. The table has the published row too, if this model has one."""
    assert result.sweep is not None and result.layer_map is not None
    rows = [score_row(name, shifts) for name, shifts in score.directions.items()]
    published = PUBLISHED.get(result.record.model.name)
    if published:
        up, down, delta = published.steering
        cells = [f"good ({NOTE})", "–", f"{up:.0%}", f"{down:.0%}", f"{delta:+.2f}", "–", "over 0.89"]
        rows.append(row_like(rows[0], *cells))
    return [
        "The paper adds a unit mean-difference direction to the last token of neutral prompts, and reads the change Δ "
        "in the anchor score. Late layers write almost straight to the logits, so the anchors' own unembedding "
        "direction stands beside it.",
        Plot(
            "alpha_sweep",
            "Mean Δ against α, each direction at its condition's median signed top layer (the paper's Figure 4).",
            partial(_plot_sweep, result.sweep),
        ),
        Table(
            f"At α = ±{score.alpha:g}, which is {score.alpha_share_of_norm:.1%} of the residual's norm "
            "there (Table 4).",
            rows,
        ),
        Plot(
            "layer_map",
            "Mean Δ at every layer, with α as a share of the residual's norm. The unembedding has its own scale.",
            partial(_plot_layer_map, result.layer_map),
        ),
    ]


def sweep_curves(ax: "PlotAxes", sweep: pd.DataFrame) -> None:
    """Draw the mean change in the anchor score against α: a line for each direction, and dashes for the random ones."""
    means = sweep.groupby(["direction", "layer", "alpha"], sort=False).agg({"delta": "mean"}).reset_index()
    for name, (colour, style) in DIRECTIONS.items():
        rows = means.loc[means["direction"] == name]
        ax.plot(rows["alpha"], rows["delta"], style, ms=4, color=colour, label=f"{name}, layer {rows['layer'].iloc[0]}")
    random = means.loc[means["direction"].str.startswith("random")]
    ax.scatter(random["alpha"], random["delta"], marker="_", color=GREY, label="random directions")
    drawing.zero_line(ax)
    ax.set(xlabel="α", ylabel="Mean Δ in anchor score (nats)")


def _plot_sweep(sweep: pd.DataFrame) -> Figure:
    figure, (ax,) = drawing.panels(size=(6.6, 3.2))
    sweep_curves(ax, sweep)
    figure.legend(loc="outside right center")
    return figure


def _plot_layer_map(layer_map: pd.DataFrame) -> Figure:
    """Draw each direction's mean change by layer and strength. All but the unembedding share one colour scale."""
    figure, axes = drawing.panels(4, size=(2.7, 3.8))
    is_unembedding = layer_map["direction"] == "unembedding"
    for ax, (name, rows) in zip(axes, layer_map.groupby("direction", sort=False), strict=True):
        deltas = rows.pivot(index="layer", columns="share", values="delta")
        deltas = deltas.rename(columns=lambda share: f"{share:+.0%}")
        on_same_scale = is_unembedding if name == "unembedding" else ~is_unembedding
        largest = layer_map.loc[on_same_scale, "delta"].abs().max()
        drawing.heatmap(ax, deltas, "Mean Δ (nats)", limit=largest if largest else 1, origin="lower")
        ax.set(title=str(name).capitalize(), xlabel="α", ylabel="Layer")
        ticks = np.arange(0, len(deltas), max(1, len(deltas) // LAYER_TICKS))
        ax.set_yticks(ticks, map(str, ticks))
    return figure


def _study_blocks(result: Steering, layer: int) -> list[Block]:
    """Return the circumplex study's tables and stories for each axis, without the controls that we added."""
    stories = result.study_stories
    cosines = result.study_cosines
    assert stories is not None and cosines is not None
    section: list[Block] = [
        f"The circumplex study steers with principal axes of token means, here at layer {layer}. It reads the steered "
        "text with the hook still on, which shows the push itself; reading it again with no hook shows what changed in "
        "the text."
    ]
    is_control = stories["condition"].isin(["random", "ask"])
    for axis, axis_stories in stories.loc[~is_control].groupby("axis", sort=False):
        section += _study_axis_blocks(axis, axis_stories, cosines.loc[cosines["axis"] == axis])
    return section


def _study_axis_blocks(axis: str, stories: pd.DataFrame, cosines: pd.DataFrame) -> list[Block]:
    """Return a table of one axis's means under each condition, and a fold with its stories and other cosines."""
    named = stories.assign(name=stories.apply(_condition_name, axis=1))
    measures = {f"Judged {scored}": scored for scored in AXES} | {"Perplexity": "perplexity"}
    by_condition = named.groupby("name", sort=False)
    means = pd.DataFrame(by_condition[list(measures.values())].mean())
    main_rows = [{"": title, **means[column].map(show)} for title, column in measures.items()]

    emotion_rows = []
    for row in _cosine_rows(cosines, list(named["name"].unique())):
        is_with_an_axis = " axis," in row[""]
        if is_with_an_axis:
            main_rows.append(row)
        else:
            emotion_rows.append(row)

    story_rows = [
        {"Condition": row["name"], "Story (first seed)": row["text"]}
        for row in named.drop_duplicates("name").to_dict("records")
    ]
    return [
        Table(f"Steering the principal {axis} axis: means over {named['seed'].nunique()} seeds.", main_rows),
        Fold(
            f"Its {axis} stories, and cosines with every emotion",
            [Table("", story_rows, prose=True), Table("", emotion_rows)],
        ),
    ]


def _cosine_rows(cosines: pd.DataFrame, conditions: list[str]) -> list[dict[str, str]]:
    """Return a row for each axis or emotion with the hook off and on, with a column for each of the `conditions`."""
    rows = []
    for _, group in cosines.groupby(["against", "hook"], sort=False):
        records = group.to_dict("records")
        title = f"Cosine with {records[0]['against']}, hook {records[0]['hook']}"
        cells = {_condition_name(record): show(record["cosine"], "+.3f") for record in records}
        rows.append({"": title} | {condition: cells.get(condition, "–") for condition in conditions})
    return rows


def _condition_name(row: pd.Series | Mapping[str, Any]) -> str:
    """Return the heading of a row's condition: `baseline`, `ablate 0.5`, or a strength such as `+1σ`."""
    condition = str(row["condition"])
    if condition == "baseline":
        return "baseline"
    if condition == "ablate":
        return f"ablate {row['strength']:g}"
    return f"{row['strength']:+g}σ"


PANELS = [
    Panel("sweep", "The paper's α sweep.", lambda ax, result: sweep_curves(ax, result.sweep)),
    Panel(
        "dose",
        "Dose-response of the fitted valence axis.",
        lambda ax, result: dose.curve(ax, result.dose, "valence"),
    ),
]

"""The dose-response plot and table that every measured effect shares."""

from collections.abc import Callable, Mapping, Sequence
from itertools import cycle
from typing import TYPE_CHECKING, Any, TypeVar

import pandas as pd
from matplotlib.figure import Figure

from mi_emotions.methods.effects import FLUENCY_LIMIT, DoseResponse
from mi_emotions.report import drawing
from mi_emotions.report.blocks import Table, show
from mi_emotions.report.drawing import BLUE, GREEN, GREY, ORANGE, PURPLE, RED

if TYPE_CHECKING:
    from matplotlib.axes import Axes as PlotAxes

Response = TypeVar("Response", bound=DoseResponse)

CAPTION = (
    "The mean outcome and fluency by strength, with 95% intervals over prompts. The fluent range is shaded: there "
    f"perplexity and repetition stayed under {FLUENCY_LIMIT} times the baseline's. "
    "Control directions run on the first prompts only."
)
WAYS = {
    "add": "added it to the residual stream",
    "rotate": "added it to the residual stream and restored the norm",
    "set": "set the residual stream's projection on it",
    "cap": "capped the residual stream's projection on it",
}
"""What a paragraph of methods says was done with a direction, for each value of the setting `way`."""


def _control_range(response: DoseResponse) -> str:
    spans = response.control_spans
    return f"{min(spans):+.2f} to {max(spans):+.2f}" if spans else "–"


ROWS: dict[str, Callable[[DoseResponse], object]] = {
    "Fluent range": lambda response: "{:+g} to {:+g}".format(*response.usable),
    "Strength 1 as a share of the residual's norm": lambda response: show(response.share_of_norm, ".1%"),
    "ρ of the outcome with strength": lambda response: show(response.rho),
    "... on the negative side": lambda response: show(response.rho_negative),
    "... on the positive side": lambda response: show(response.rho_positive),
    "Change from the low end to the high end": lambda response: show(response.span, "+.2f"),
    "... with perplexity allowed for": lambda response: show(response.fluent_span, "+.2f"),
    "... for the control directions": _control_range,
    "Rank p among them": lambda response: show(response.rank_p, ".2g"),
    "Change at the low end": lambda response: show(response.shift_low, "+.2f"),
    "Change at the high end": lambda response: show(response.shift_high, "+.2f"),
    "Change from asking for the low end": lambda response: show(response.ask_low, "+.2f"),
    "Change from asking for the high end": lambda response: show(response.ask_high, "+.2f"),
}
"""The title of each row of `table`, with the function that gives its cell for one direction."""


def table(found: Mapping[str, Response], more: Mapping[str, Callable[[Response], object]] = {}) -> Table:
    """Return a table with a column for each direction's dose-response. Its rows are `ROWS` and then `more`."""
    rows = []
    for title, cell_of in {**ROWS, **more}.items():
        cells = {name: cell_of(response) for name, response in found.items()}
        rows.append({"": title} | cells)
    return Table("Within the fluent range, on the reported prompts.", rows)


def curve(ax: "PlotAxes", dose: pd.DataFrame, axis: str, **line: Any) -> Any:
    """Draw one direction's mean outcome against strength, with its interval, and return the rows that were drawn."""
    is_on_curve = (dose["axis"] == axis) & dose["condition"].isin(["baseline", "steer"])
    rows = dose.loc[is_on_curve].sort_values("strength")
    drawing.band(ax, rows["strength"], rows, "score", color=BLUE, marker="o", ms=4, **line)
    ax.set(xlabel="Strength")
    return rows


def plot(dose: pd.DataFrame, found: Mapping[str, DoseResponse], outcome: str) -> Figure:
    """Return a figure with a column for each direction: the `outcome` by strength above, and fluency below."""
    n_directions = len(found)
    width = min(5.2, 11 / n_directions)
    figure, axes = drawing.panels(n_directions, 2, size=(width, 2.6), sharex="col", height_ratios=[3, 2])
    outcome_axes = axes[:n_directions]
    fluency_axes = axes[n_directions:]

    for outcome_ax, fluency_ax, (axis, response) in zip(outcome_axes, fluency_axes, found.items(), strict=True):
        steered = curve(outcome_ax, dose, axis, label="the direction")
        _draw_controls(outcome_ax, steered, dose.loc[dose["axis"] == axis])
        outcome_ax.set(title=axis, xlabel="", ylabel=outcome)
        _draw_fluency(fluency_ax, steered)
        for ax in (outcome_ax, fluency_ax):
            ax.axvspan(*response.usable, color="#f0f0f0", zorder=-1)

    outcome_handles, _ = outcome_axes[0].get_legend_handles_labels()
    fluency_handles, _ = fluency_axes[-1].get_legend_handles_labels()
    legend_columns = 3 if n_directions == 1 else 6
    figure.legend(handles=[*outcome_handles, *fluency_handles], loc="outside upper center", ncols=legend_columns)
    return figure


def _draw_controls(ax: "PlotAxes", steered: pd.DataFrame, all_conditions: pd.DataFrame) -> None:
    """Draw what a direction's curve is judged against: masked feeling words, controls, rivals and just asking."""
    if steered["masked_score"].notna().to_numpy().any():
        ax.plot(steered["strength"], steered["masked_score"], ":", color=BLUE, label="feeling words masked")
    controls = all_conditions.loc[all_conditions["condition"] == "random"]
    ax.scatter(controls["strength"], controls["score"], marker="_", color=GREY, label="control directions")
    rivals = all_conditions.loc[all_conditions["condition"] == "rival"]
    for (name, rows), marker in zip(rivals.groupby("direction", sort=False), cycle("DsvP")):
        ax.plot(rows["strength"], rows["score"], marker, ms=5, color=RED, label=name)
    asked_scores = all_conditions.loc[all_conditions["condition"] == "ask", "score"]
    for index, score in enumerate(asked_scores):
        ax.axhline(score, color=ORANGE, lw=1, ls="-.", label="just asking" if index == 0 else None)


def _draw_fluency(ax: "PlotAxes", steered: pd.DataFrame) -> None:
    """Draw perplexity and repetition against strength, as multiples of the unsteered replies'."""
    ax.plot(steered["strength"], steered["perplexity_ratio"], "-s", ms=3, color=PURPLE, label="perplexity")
    ax.plot(steered["strength"], steered["repetition_ratio"], "--^", ms=3, color=GREEN, label="repetition")
    drawing.zero_line(ax, FLUENCY_LIMIT)
    ax.set(xlabel="Strength", ylabel="Times the baseline's", ylim=(0, None))


def examples(replies: pd.DataFrame, ends: Sequence[float], count: int = 4) -> Table:
    """Return a table of the first `count` prompts, with the reply unsteered and at both `ends` of the fluent range."""
    low, high = ends
    is_on_curve = replies["condition"].isin(["baseline", "steer"])
    texts = replies.loc[is_on_curve].set_index(["seed", "strength"])
    rows = []
    for seed in replies["seed"].unique()[:count]:
        row = {"Prompt": texts["prompt"][seed, 0]}
        for strength in (low, 0, high):
            heading = f"{strength:+g}" if strength else "Unsteered"
            row[heading] = texts["text"][seed, strength]
        rows.append(row)
    return Table("The first prompts, not a selection. Each row has one seed.", rows, prose=True)

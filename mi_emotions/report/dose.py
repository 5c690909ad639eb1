"""The dose-response plot and table that every measured effect shares."""

from collections.abc import Callable, Mapping
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mi_emotions.methods.effects import FLUENCY_LIMIT, DoseResponse
from mi_emotions.report import drawing
from mi_emotions.report.blocks import Table, show
from mi_emotions.report.drawing import BLUE, GREEN, GREY, ORANGE, PURPLE

CAPTION = (
    "The mean outcome and fluency by strength, with 95% intervals over prompts. The fluent range is shaded: there "
    f"perplexity and repetition stayed under {FLUENCY_LIMIT} times the baseline's. "
    "Control directions run on the first prompts only."
)
ROWS: dict[str, Callable[[Any], object]] = {
    "Fluent range": lambda f: "{:+g} to {:+g}".format(*f.usable),
    "Strength 1 as a share of the residual's norm": lambda f: show(f.share_of_norm, ".1%"),
    "ρ of the outcome with strength": lambda f: show(f.rho),
    "... on the negative side": lambda f: show(f.rho_negative),
    "... on the positive side": lambda f: show(f.rho_positive),
    "Change from the low end to the high end": lambda f: show(f.span, "+.2f"),
    "... with perplexity allowed for": lambda f: show(f.fluent_span, "+.2f"),
    "... for the control directions": lambda f: (
        f"{min(f.control_spans):+.2f} to {max(f.control_spans):+.2f}" if f.control_spans else "–"
    ),
    "Rank p among them": lambda f: show(f.rank_p, ".2g"),
    "Change at the low end": lambda f: show(f.shift_low, "+.2f"),
    "Change at the high end": lambda f: show(f.shift_high, "+.2f"),
    "Change from asking for the low end": lambda f: show(f.ask_low, "+.2f"),
    "Change from asking for the high end": lambda f: show(f.ask_high, "+.2f"),
}


def table(found: Mapping[str, DoseResponse], more: Mapping[str, Callable[[Any], object]] = {}) -> Table:
    rows = [{"": title} | {name: cell(one) for name, one in found.items()} for title, cell in {**ROWS, **more}.items()]
    return Table("Within the fluent range, on the reported prompts.", rows)


def curve(ax: Axes, dose: Any, axis: str, **line: Any) -> Any:
    rows = dose[(dose["axis"] == axis) & dose["condition"].isin(["baseline", "steer"])].sort_values("strength")
    drawing.band(ax, rows["strength"], rows, "score", color=BLUE, marker="o", ms=4, **line)
    ax.set(xlabel="Strength")
    return rows


def plot(dose: Any, found: Mapping[str, DoseResponse], outcome: str) -> Figure:
    figure, axes = drawing.panels(
        len(found), 2, size=(min(5.2, 11 / len(found)), 2.6), sharex="col", height_ratios=[3, 2]
    )
    for scores, fluency, (axis, one) in zip(axes, axes[len(found) :], found.items(), strict=False):
        own, rows = dose[dose["axis"] == axis], curve(scores, dose, axis, label="the direction")
        if rows["masked_score"].notna().any():
            scores.plot(rows["strength"], rows["masked_score"], ":", color=BLUE, label="feeling words masked")
        controls = own[own["condition"] == "random"]
        scores.scatter(controls["strength"], controls["score"], marker="_", color=GREY, label="control directions")
        for at, asked in enumerate(own.loc[own["condition"] == "ask", "score"]):
            scores.axhline(asked, color=ORANGE, lw=1, ls="-.", label=None if at else "just asking")
        scores.set(title=axis, xlabel="", ylabel=outcome)
        fluency.plot(rows["strength"], rows["perplexity_ratio"], "-s", ms=3, color=PURPLE, label="perplexity")
        fluency.plot(rows["strength"], rows["repetition_ratio"], "--^", ms=3, color=GREEN, label="repetition")
        drawing.zero_line(fluency, FLUENCY_LIMIT)
        fluency.set(xlabel="Strength", ylabel="Times the baseline's", ylim=(0, None))
        for ax in (scores, fluency):
            ax.axvspan(*one.usable, color="#f0f0f0", zorder=-1)
    handles = [*axes[0].get_legend_handles_labels()[0], *axes[-1].get_legend_handles_labels()[0]]
    figure.legend(handles=handles, loc="outside upper center", ncols=3 if len(found) == 1 else 6)
    return figure


def examples(replies: Any, ends: Any, count: int = 4) -> Table:
    texts = replies[replies["condition"].isin(["baseline", "steer"])].set_index(["seed", "strength"])
    rows = [
        {"Prompt": texts["prompt"][seed, 0]}
        | {f"{s:+g}" if s else "Unsteered": texts["text"][seed, s] for s in (ends[0], 0, ends[1])}
        for seed in replies["seed"].unique()[:count]
    ]
    return Table("The first prompts, not a selection. Each row has one seed.", rows, prose=True)

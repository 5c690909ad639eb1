"""The steering section: our dose-response curve, the paper's Table 4 and Figure 4, and the study's tables."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mi_emotions.experiments.steering.judging import AXES
from mi_emotions.experiments.steering.result import Dose, Judged, ScoreNumbers, Shifts, Steering, SteeringNumbers
from mi_emotions.framework.experiment import Panel
from mi_emotions.models.model_id import ModelId
from mi_emotions.report import dose, drawing
from mi_emotions.report.blocks import Block, Fold, Plot, Summary, Table, row_like, show
from mi_emotions.report.drawing import BLUE, GREEN, GREY, RED
from mi_emotions.report.published import NOTE, PUBLISHED

DIRECTIONS = {"good": (BLUE, "-o"), "bad": (RED, "--^"), "unembedding": (GREEN, ":s")}


def blocks(result: Steering) -> list[Block]:
    numbers, found = result.numbers, list[Block]()
    if numbers.dose:
        found += _dose_blocks(result, result.generations)
    if numbers.score:
        found += _score_blocks(result, numbers.score)
    if numbers.stories:
        found += _study_blocks(numbers.stories.layer, result.study_stories, result.study_cosines)
    return found


def summary(numbers: SteeringNumbers, model: ModelId) -> Summary:
    score = [
        score_row(name, row) | {"Layer": drawing.depth(row.layer, model.n_layers)}
        for name, row in (numbers.score.directions.items() if numbers.score else ())
    ]

    def row(axis: str, layer: int, found: Judged) -> dict[str, Any]:
        return {
            "Axis": axis,
            "Layer": drawing.depth(layer, model.n_layers),
            "Prompts or seeds": found.units,
            "Range (σ)": "{:+g} to {:+g}".format(*found.usable) if any(found.usable) else "–",
            "ρ": show(found.rho),
            "ρ, masked": show(found.rho_masked.value),
            "ρ, other axis": show(found.rho_other.value),
            "ρ, each side": f"{show(found.rho_negative.value)}, {show(found.rho_positive.value)}",
            "Rank p": show(found.rank_p, ".2g"),
        }

    principal = (
        [row(axis, numbers.stories.layer, found) for axis, found in numbers.stories.axes.items()]
        if numbers.stories
        else []
    )
    return {
        "The paper's steering of the anchor score.": score,
        "Principal axes of token means: judge against strength.": principal,
        "Fitted axes: judge against strength.": [row(axis, found.layer, found) for axis, found in numbers.dose.items()],
    }


def _dose_blocks(result: Steering, generations: Any) -> list[Block]:
    doses, judges = (
        result.numbers.dose,
        "; ".join(f"{name}: {one.name}" for name, one in result.numbers.scorers.items()),
    )
    more: dict[str, Callable[[Dose], object]] = {
        "Change from full ablation": lambda f: show(f.ablation, "+.2f"),
        "ρ with feeling words masked": lambda f: show(f.rho_masked),
        "ρ by the second judge": lambda f: show(f.rho_second),
        "ρ of the other axis's score with strength": lambda f: show(f.rho_other),
        "Layer": lambda f: f.layer,
    }
    return [
        "Our fitted axes steer the model while it writes, with strength in σ, and other models judge the text "
        f"({judges}). "
        "Layer and range were chosen on prompts that are not reported.",
        Plot("dose_response", dose.CAPTION, partial(dose.plot, result.dose, doses, "The judge's score")),
        dose.table(doses, more),
        *(
            Fold(
                f"Stories at the ends of the fluent range of {axis}",
                [dose.examples(generations[generations["axis"] == axis], found.usable)],
                open=axis == AXES[0],
            )
            for axis, found in doses.items()
        ),
    ]


def score_row(name: str, row: Shifts) -> dict[str, Any]:
    return {
        "Direction": name,
        "Layer": row.layer,
        "Shifted up at +α": show(row.shifted_up, ".0%"),
        "Shifted down at −α": show(row.shifted_down, ".0%"),
        "Mean Δ at +α": show(row.delta_up, "+.3f"),
        "Mean Δ at −α": show(row.delta_down, "+.3f"),
        "ρ of Δ with α": show(row.rho, "+.2f"),
    }


def _score_blocks(result: Steering, score: ScoreNumbers) -> list[Block]:
    rows = [score_row(name, row) for name, row in score.directions.items()]
    if paper := PUBLISHED.get(result.record.model.name):
        up, down, delta = paper.steering
        cells = f"good ({NOTE})", "–", f"{up:.0%}", f"{down:.0%}", f"{delta:+.2f}", "–", "over 0.89"
        rows.append(row_like(rows[0], *cells))
    return [
        "The paper adds a unit mean-difference direction to the last token of neutral prompts, and reads the change Δ "
        "in the anchor score. Late layers write almost straight to the logits, so the anchors' own unembedding "
        "direction stands beside it.",
        Plot(
            "alpha_sweep",
            "Mean Δ against α, each direction at its condition's median signed top layer (the paper's Figure 4).",
            partial(_sweep, result.sweep),
        ),
        Table(
            f"At α = ±{score.alpha:g}, which is {score.alpha_share_of_norm:.1%} of the residual's norm "
            "there (Table 4).",
            rows,
        ),
        Plot(
            "layer_map",
            "Mean Δ at every layer, with α as a share of the residual's norm. The unembedding has its own scale.",
            partial(_layer_map, result.layer_map),
        ),
    ]


def sweep_curves(ax: Axes, sweep: Any) -> None:
    means = sweep.groupby(["direction", "layer", "alpha"], sort=False)["delta"].mean().reset_index()
    for name, (colour, style) in DIRECTIONS.items():
        rows = means[means["direction"] == name]
        ax.plot(rows["alpha"], rows["delta"], style, ms=4, color=colour, label=f"{name}, layer {rows['layer'].iloc[0]}")
    random = means[means["direction"].str.startswith("random")]
    ax.scatter(random["alpha"], random["delta"], marker="_", color=GREY, label="random directions")
    drawing.zero_line(ax)
    ax.set(xlabel="α", ylabel="Mean Δ in anchor score (nats)")


def _sweep(sweep: Any) -> Figure:
    figure, (ax,) = drawing.panels(size=(6.6, 3.2))
    sweep_curves(ax, sweep)
    figure.legend(loc="outside right center")
    return figure


def _layer_map(table: Any) -> Figure:
    figure, axes = drawing.panels(4, size=(2.7, 3.8))
    for ax, (name, rows) in zip(axes, table.groupby("direction", sort=False), strict=True):
        deltas = rows.pivot(index="layer", columns="share", values="delta").rename(
            columns=lambda share: f"{share:+.0%}"
        )
        limit = table.loc[(table["direction"] == "unembedding") == (name == "unembedding"), "delta"].abs().max()
        drawing.heatmap(ax, deltas, "Mean Δ (nats)", limit=limit or 1, origin="lower")
        ax.set(title=name.capitalize(), xlabel="α", ylabel="Layer")
        ax.set_yticks(ticks := np.arange(0, len(deltas), max(1, len(deltas) // 8)), map(str, ticks))
    return figure


def _condition(row: Any) -> str:
    return {"baseline": "baseline", "ablate": f"ablate {row['strength']:g}"}.get(
        row["condition"], f"{row['strength']:+g}σ"
    )


def _study_blocks(layer: int, stories: Any, cosines: Any) -> list[Block]:
    blocks: list[Block] = [
        f"The circumplex study steers with principal axes of token means, here at layer {layer}. It reads the steered "
        "text with the hook still on, which shows the push itself; reading it again with no hook shows what changed in "
        "the text."
    ]
    for axis, rows in stories[~stories["condition"].isin(["random", "ask"])].groupby("axis", sort=False):
        named = rows.assign(name=rows.apply(_condition, axis=1))
        measures = {f"Judged {scored}": scored for scored in AXES} | {"Perplexity": "perplexity"}
        means = named.groupby("name", sort=False)[list(measures.values())].mean()
        table = [{"": title, **means[column].map(show)} for title, column in measures.items()]
        for (against, hook), part in cosines[cosines["axis"] == axis].groupby(["against", "hook"], sort=False):
            found = {_condition(row): show(row["cosine"], "+.3f") for row in part.to_dict("records")}
            table.append(
                {"": f"Cosine with {against}, hook {hook}"}
                | {name: found.get(name, "–") for name in named["name"].unique()}
            )
        texts = [
            {"Condition": row["name"], "Story (first seed)": row["text"]}
            for row in named.drop_duplicates("name").to_dict("records")
        ]
        with_axes = [row for row in table if row[""] in measures or " axis," in row[""]]
        blocks += [
            Table(f"Steering the principal {axis} axis: means over {named['seed'].nunique()} seeds.", with_axes),
            Fold(
                f"Its {axis} stories, and cosines with every emotion",
                [Table("", texts, prose=True), Table("", [row for row in table if row not in with_axes])],
            ),
        ]
    return blocks


PANELS = [
    Panel("sweep", "The paper's α sweep.", lambda ax, result: sweep_curves(ax, result.sweep)),
    Panel(
        "dose",
        "Dose-response of the fitted valence axis.",
        lambda ax, result: dose.curve(ax, result.dose, "valence"),
    ),
]

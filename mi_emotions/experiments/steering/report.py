"""The steering section: our dose-response curve, the paper's Table 4 and Figure 4, and the study's tables."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mi_emotions.experiments.flip.published import NOTE, PUBLISHED
from mi_emotions.experiments.steering.result import Dose, Following, ScoreNumbers, Shifts, Steering, SteeringNumbers
from mi_emotions.experiments.steering.trials import AXES, FLUENCY_LIMIT
from mi_emotions.framework.experiment import Panel
from mi_emotions.models.directions import ModelId
from mi_emotions.report import drawing
from mi_emotions.report.blocks import Block, Fold, Plot, Summary, Table, row_like, show
from mi_emotions.report.drawing import BLUE, GREEN, GREY, ORANGE, PURPLE, RED

DIRECTIONS = {"good": (BLUE, "-o"), "bad": (RED, "--^"), "unembedding": (GREEN, ":s")}
PROMPTS_SHOWN = 4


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

    def row(axis: str, layer: int, found: Following) -> dict[str, Any]:
        return {
            "Axis": axis,
            "Layer": drawing.depth(layer, model.n_layers),
            "Prompts or seeds": found.units,
            "Range (σ)": "{:+g} to {:+g}".format(*found.usable) if any(found.usable) else "–",
            "ρ": show(found.rho),
            "ρ, masked": show(found.rho_masked.value),
            "ρ, other axis": show(found.rho_other.value),
            "ρ, random": ", ".join(map(show, found.rho_random)),
        }

    principal = (
        [row(axis, numbers.stories.layer, found) for axis, found in numbers.stories.axes.items()]
        if numbers.stories
        else []
    )
    return {
        "The paper's steering of the anchor score.": score,
        "Principal axes of token means: scorer against strength.": principal,
        "Fitted axes: scorer against strength.": [
            row(axis, found.layer, found) for axis, found in numbers.dose.items()
        ],
    }


def _dose_blocks(result: Steering, generations: Any) -> list[Block]:
    doses, scorers = result.numbers.dose, result.numbers.scorers
    rows: dict[str, Callable[[Dose], object]] = {
        "Layer": lambda f: f.layer,
        "Usable range": lambda f: f"{f.usable[0]:+g}σ to {f.usable[1]:+g}σ",
        "ρ of score with strength": lambda f: show(f.rho),
        "... on the negative side": lambda f: show(f.rho_negative),
        "... on the positive side": lambda f: show(f.rho_positive),
        "... with feeling words masked": lambda f: show(f.rho_masked),
        "... for each random direction": lambda f: ", ".join(show(rho) for rho in f.rho_random),
        "ρ of the other axis's score with strength": lambda f: show(f.rho_other),
        "Change at the range's low end (log-odds)": lambda f: show(f.shift_low, "+.1f"),
        "Change at its high end": lambda f: show(f.shift_high, "+.1f"),
        "Change from asking for the low end": lambda f: show(f.ask_low, "+.1f"),
        "Change from asking for the high end": lambda f: show(f.ask_high, "+.1f"),
        "Change from full ablation": lambda f: show(f.ablation, "+.1f"),
    }
    blocks: list[Block] = [
        f"Our fitted axes are added while the model writes. Other models score the text: {scorers['valence'].name} "
        f"for valence and {scorers['arousal'].name} for arousal. Layer and range were chosen on prompts that are "
        "not reported.",
        Plot(
            "dose_response",
            "Mean score and fluency by strength, with 95% intervals over prompts. The usable range is shaded: there "
            f"perplexity and repetition stayed under {FLUENCY_LIMIT} times the baseline's on the tuning prompts.",
            partial(_dose, doses, result.dose),
        ),
        Table(
            "Within the usable range, over single stories.",
            [{"": title} | {axis.capitalize(): cell(f) for axis, f in doses.items()} for title, cell in rows.items()],
        ),
    ]
    for axis, found in doses.items():
        stories = generations[(generations["axis"] == axis) & generations["condition"].isin(["baseline", "steer"])]
        texts = stories.drop_duplicates(["prompt", "strength"]).set_index(["prompt", "strength"])["text"]
        side_by_side = [
            {"Prompt": prompt}
            | {
                f"{axis.capitalize()} {s:+g}σ" if s else "Unsteered": texts[prompt, s]
                for s in (found.usable[0], 0, found.usable[1])
            }
            for prompt in stories["prompt"].unique()[:PROMPTS_SHOWN]
        ]
        blocks.append(
            Fold(
                f"Stories at the ends of the usable range of {axis}",
                [Table("The first prompts, not a selection. Each row has one seed.", side_by_side, prose=True)],
                open=axis == AXES[0],
            )
        )
    return blocks


def dose_curve(ax: Axes, dose: Any, axis: str, **line: Any) -> None:
    rows = dose[(dose["axis"] == axis) & dose["condition"].isin(["baseline", "steer"])].sort_values("strength")
    drawing.band(ax, rows["strength"], rows, "score", **line)
    ax.set(xlabel=f"{axis.capitalize()} strength (σ)", ylabel=f"Scorer's {axis} (log-odds)")


def _dose(doses: dict[str, Dose], dose: Any) -> Figure:
    figure, axes = drawing.panels(len(doses), 2, size=(5.0, 2.9), sharex="col", height_ratios=[3, 2])
    for scores, fluency, (axis, found) in zip(axes, axes[len(doses) :], doses.items(), strict=False):
        own = dose[dose["axis"] == axis]
        steered = own[own["condition"].isin(["baseline", "steer"])].sort_values("strength")
        dose_curve(scores, dose, axis, color=BLUE, marker="o", ms=4, label="our axis")
        scores.plot(steered["strength"], steered["masked_score"], ":", color=BLUE, label="feeling words masked")
        for at, (_, rows) in enumerate(own[own["condition"] == "random"].groupby("direction")):
            label = None if at else "random directions"
            scores.plot(rows["strength"], rows["score"], "--", color=GREY, lw=0.9, label=label)
        for at, asked in enumerate(own.loc[own["condition"] == "ask", "score"]):
            scores.axhline(asked, color=ORANGE, lw=1, ls="-.", label=None if at else "just asking")
        scores.set(title=f"{axis.capitalize()}, layer {found.layer}", xlabel="")
        fluency.plot(steered["strength"], steered["perplexity_ratio"], "-s", ms=3, color=PURPLE, label="perplexity")
        fluency.plot(steered["strength"], steered["repetition_ratio"], "--^", ms=3, color=GREEN, label="repetition")
        drawing.zero_line(fluency, FLUENCY_LIMIT)
        fluency.set(xlabel="Strength (σ)", ylabel="Times the baseline's", ylim=(0, None))
        for ax in (scores, fluency):
            ax.axvspan(*found.usable, color="#f0f0f0", zorder=-1)
    handles = [*axes[0].get_legend_handles_labels()[0], *axes[-1].get_legend_handles_labels()[0]]
    figure.legend(handles=handles, loc="outside upper center", ncols=3 * len(doses))
    return figure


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
        measures = {f"Scorer's {scored}": scored for scored in AXES} | {"Perplexity": "perplexity"}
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
        lambda ax, result: dose_curve(ax, result.dose, "valence", color=BLUE, marker="o", ms=3),
    ),
]

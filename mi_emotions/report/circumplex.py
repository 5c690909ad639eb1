"""The circumplex section."""

from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from mi_emotions.experiments.circumplex import Circumplex
from mi_emotions.report import drawing
from mi_emotions.report.blocks import Block, Fold, Plot, Section, Table, show
from mi_emotions.report.drawing import BLUE, GREEN, GREY, RED
from mi_emotions.report.reading import COLOUR_KEY, token_views

READOUTS = {"cued": (BLUE, "-"), "story": (RED, "--"), "reply": (GREEN, ":")}


def section(result: Circumplex) -> Section:
    figures = result.figures
    topics = (
        "the stories that they were fitted on"
        if figures["in_sample"]
        else "topics that played no part in any fit or choice"
    )
    blocks: list[Block] = [
        "Each story is read twice in one pass. The story readout is the mean over its own tokens: what the model "
        "represents unprompted. The cued readout is the last token of a reply that is about to name the feeling.",
        Plot(
            "circumplex",
            f"Each emotion on the two principal axes, whose directions use no ratings, measured on {topics}.",
            partial(_arrows, result),
        ),
        Table(
            "The two verdicts and their controls, with 95% intervals over topics. Plane fit is the share of the human "
            "plane's variance explained after rotation and scaling. Chance accuracy is "
            f"{figures['chance_accuracy']:.0%}.",
            _controls(figures),
        ),
        Plot(
            "layers",
            "Every layer, on test topics. The vertical lines mark the verdicts' layers; the cued one was fixed or "
            "chosen on validation topics.",
            partial(_layers, result),
        ),
        Plot("cosines", "Cosines between the emotions' vectors in the raw residual stream.", partial(_cosines, result)),
        Plot(
            "variance",
            "How much of the variance between emotions each principal component holds.",
            partial(_variance, result),
        ),
    ]
    if "leak" in figures:
        names = {
            "own_prompt": "After its own prompt: right",
            "follows_story": "After another's: follows the story",
            "follows_prompt": "After another's: follows the prompt",
        }
        caption = (
            "The study's reply readout follows a prompt that names the emotion. The same replies, read after a "
            "prompt that names another:"
        )
        blocks.append(Table(caption, [{title: show(figures["leak"][name], ".0%") for name, title in names.items()}]))
    blocks.append(f"Stories token by token, on the story axes at layer {figures['tokens_layer']}. {COLOUR_KEY}")
    for at, (_, rows) in enumerate(result.tokens.groupby("text")):
        blocks.append(
            Fold(
                f"A story labelled {rows['emotion'].iloc[0]}",
                token_views(rows, result.all_axes["tokens"].labels),
                open=at == 0,
            )
        )
    return Section("How are emotions laid out?", blocks)


def _controls(figures: dict[str, Any]) -> list[dict[str, str]]:
    titles = {
        "study": f"The study's: {figures['study_readout']} readout",
        "cued": "Cued readout",
        "story": "Story readout at its best layer",
        "fitted_cued": "Fitted cued axes, each emotion left out",
        "fitted_story": "Fitted story axes, each emotion left out",
        "tfidf": "Baseline: the stories' words (TF-IDF)",
        "unembedding": "Baseline: the emotion words' unembedding",
    }
    return [
        {
            "": title,
            "Layer": show(None if name == "tfidf" else row.get("layer"), "d"),
            "PCs": ", ".join(map(str, row.get("components", "–"))),
            "r, valence": show(row["valence"]),
            "r, arousal": show(row["arousal"]),
            "Plane fit": show(row.get("procrustes")),
            "Accuracy": show(row.get("accuracy"), ".0%"),
            "p": show(row.get("p"), ".2g"),
        }
        for name, title in titles.items()
        if (row := figures[name])
    ]


def _arrows(result: Circumplex) -> Figure:
    table, cued, study = result.emotions, result.all_axes["cued_principal"], result.all_axes["study"]
    planes = [
        (f"Cued readout, layer {cued.site.layer}", "", cued.labels, result.figures["cued"]),
        (f"Token means, layer {study.site.layer} (the study's)", "study_", study.labels, result.figures["study"]),
    ]
    rated = table.dropna(subset="human_valence")
    figure, axes = drawing.panels(2 + bool(len(rated)), size=(3.9, 4.2))
    colours = np.where(table["human_valence"].isna(), GREY, np.where(table["human_valence"] > 5, BLUE, RED))
    labelled, origins = [], []

    def plane(at: int, rows: Any, columns: list[str], origin: np.ndarray, **titles: str) -> None:
        points, ax = rows[columns].to_numpy(dtype=float), axes[at]
        for point, colour in zip(points, colours[rows.index], strict=True):
            ax.annotate(
                "",
                point,
                tuple(origin),
                arrowprops={"arrowstyle": "-|>", "color": colour, "lw": 1, "alpha": 0.75, "shrinkA": 0, "shrinkB": 0},
            )
        reach = 1.4 * max(np.abs(points - origin).max(), 1e-6)
        ax.set(
            xlim=(origin[0] - reach, origin[0] + reach),
            ylim=(origin[1] - reach, origin[1] + reach),
            aspect="equal",
            **titles,
        )
        drawing.zero_line(ax, origin[1])
        drawing.zero_line(ax, origin[0], vertical=True)
        labelled.append((ax, points, list(rows["emotion"])))
        origins.append(origin)

    for at, (title, prefix, labels, judged) in enumerate(planes, bool(len(rated))):
        x, y = (
            f"PC{pc} (σ)" if label.startswith("pc") else f"{label.capitalize()}: PC{pc} (σ)"
            for label, pc in zip(labels, judged["components"], strict=True)
        )
        plane(at, table, [prefix + label for label in labels], np.zeros(2), title=title, xlabel=x, ylabel=y)
    if len(rated):
        human = ["human_valence", "human_arousal"]
        plane(
            0,
            rated,
            human,
            np.asarray(rated[human].mean()),
            title="Human ratings",
            xlabel="Valence (1 to 9)",
            ylabel="Arousal (1 to 9)",
        )
    drawing.label_points(figure, labelled, origins)
    return figure


def _layers(result: Circumplex) -> Figure:
    test: Any = result.layers[result.layers["topics"] == "test"]
    titles = {
        "valence_r": "r with human valence",
        "arousal_r": "r with human arousal",
        "accuracy": "Stories nearest their own emotion",
    }
    measured = [column for column in titles if test[column].notna().any()]
    figure, axes = drawing.panels(len(measured))
    for ax, column in zip(axes, measured, strict=True):
        for readout, rows in test.groupby("readout", sort=False):
            colour, style = READOUTS[readout]
            ax.plot(rows["layer"], rows[column], style, color=colour, label=f"{readout} readout")
        for name, readout in (("cued", "cued"), ("study", result.figures["study_readout"])):
            ax.axvline(result.figures[name]["layer"], color=READOUTS[readout][0], lw=0.8, alpha=0.5)
        drawing.zero_line(ax, result.figures["chance_accuracy"] if column == "accuracy" else 0)
        ax.set(xlabel="Layer", ylabel=titles[column], ylim=(0 if column == "accuracy" else -1, 1))
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    return figure


def _cosines(result: Circumplex) -> Figure:
    figure, axes = drawing.panels(2, size=(4.8, 4.0))
    for ax, name in zip(axes, ("cued_principal", "study"), strict=True):
        site = result.all_axes[name].site
        drawing.heatmap(ax, drawing.square(result.cosines[result.cosines["axes"] == name], "cosine"), "Cosine", limit=1)
        ax.set_title(f"{site.readout.capitalize()} readout, layer {site.layer}")
    return figure


def _variance(result: Circumplex) -> Figure:
    figure, (ax,) = drawing.panels(size=(5.0, 2.6))
    table = result.layers[result.layers["topics"] == "test"].set_index(["readout", "layer"]).filter(like="_variance")
    for shift, name in ((-0.2, "cued_principal"), (0.2, "study")):
        site = result.all_axes[name].site
        shares = table.loc[site.readout, site.layer]
        bars = ax.bar(
            np.arange(len(shares)) + shift,
            100 * shares,
            0.4,
            color=READOUTS[site.readout][0],
            label=f"{site.readout}, layer {site.layer}",
        )
        ax.bar_label(bars, fmt="%.0f", size=8)
    ax.set_xticks(range(table.shape[1]), [f"PC{n + 1}" for n in range(table.shape[1])])
    ax.set_ylabel("Variance explained (%)")
    ax.legend()
    return figure

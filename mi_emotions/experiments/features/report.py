"""The features section: the circumplex study's nine analyses, the controls, and each emotion's best features."""

import math
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from mi_emotions.experiments.features.result import BROWSED, Features, FeaturesNumbers
from mi_emotions.models.model_id import ModelId
from mi_emotions.report import drawing
from mi_emotions.report.blocks import Block, Fold, Plot, Summary, Table, coloured, show
from mi_emotions.report.drawing import BLUE, ORANGE
from mi_emotions.report.sae_quality import quality_table
from mi_emotions.sae.selectivity import BeyondWords

if TYPE_CHECKING:
    from matplotlib.axes import Axes as PlotAxes

COUNTS = {
    "exclusive": "Fire for one emotion only (the study's exclusive features)",
    "exclusive_again": "... on both seen and unseen topics",
    "signature": "Peak 1.5 times any other emotion's (the study's signature features)",
    "signature_again": "... on both seen and unseen topics",
    "confirmed": "Picked by AUROC over stories, and confirmed on unseen topics",
}
"""The title of each way to count an emotion's features."""


def summary(numbers: FeaturesNumbers, model: ModelId) -> Summary:
    """Return a table of one row: the counts of exclusive features, and the lead over the words alone."""
    titles = {"exclusive": "Exclusive", "exclusive_again": "... on unseen topics too"}
    row: dict[str, str] = {}
    for name, title in titles.items():
        counted = numbers.counts[name]
        row[title] = f"{counted.count} ({counted.shuffled.value:.1f})"
    row |= _beyond_words_row(numbers.beyond_words)
    return {"Features (with shuffled labels), and mean AUROC on test topics.": [row]}


def _beyond_words_row(beyond_words: BeyondWords | None) -> dict[str, str]:
    """Return the cells that compare the features with the words alone, or dashes if that was not measured."""
    titles = {
        "latents": "Features picked",
        "words": "Features of the words alone",
        "lead": "Lead",
        "best_lead": "Lead of the first picks",
    }
    if beyond_words is None:
        return dict.fromkeys(titles.values(), show(None))
    return {title: show(getattr(beyond_words, name)) for name, title in titles.items()}


def blocks(result: Features) -> list[Block]:
    """Return the section: the SAE's quality, the controls, each emotion's best features, and then the plots."""
    numbers = result.numbers
    section: list[Block] = [
        f"The {numbers.width:,} latents of an SAE at layer {numbers.layer}, on the stories' tokens."
    ]
    if numbers.quality:
        section.append(quality_table(numbers.quality))
    section += _control_tables(numbers)
    section += _best_feature_blocks(result)
    section += _plots(result)
    return section


def _control_tables(numbers: FeaturesNumbers) -> list[Block]:
    """Return the tables that set the features beside the words alone, and beside shuffled labels."""
    count_rows = []
    for name, title in COUNTS.items():
        counted = numbers.counts[name]
        count_rows.append(
            {
                "Features that": title,
                "Count": counted.count,
                "With shuffled labels": show(counted.shuffled, ".1f"),
                "p": show(counted.p, ".2g"),
            }
        )
    return [
        Table(
            "Mean AUROC on test topics. The words alone give a label away, so features count only for their lead over "
            "the best features that single words, their principal components and their random mixtures give.",
            [_beyond_words_row(numbers.beyond_words)] if numbers.beyond_words else [],
        ),
        Table(
            "Each way of calling a feature an emotion's, beside what it finds when labels are shuffled within "
            "topics (mean and 95% range).",
            count_rows,
        ),
    ]


def _best_feature_blocks(result: Features) -> list[Block]:
    """Return a paragraph, and then a fold for each emotion with its best features."""
    section: list[Block] = [
        "Each emotion's best features. Confirmed ones reach AUROC 0.8 on unseen topics. Cosines are with the story "
        "axes at this layer, and promoted tokens are by the direct path, which says little far below the last layer."
    ]
    for index, (emotion, best) in enumerate(result.best.groupby("emotion", sort=False)):
        title = f"{emotion}: {best['confirmed'].sum()} of {len(best)} confirmed"
        section.append(Fold(title, _browser(result, best), open=index == 0))
    return section


def _browser(result: Features, best: pd.DataFrame) -> list[Block]:
    """Return a table of one emotion's `best` features, and the passages on which the first few fire most."""
    cosine_columns = [column for column in best.columns if column.endswith("_cosine")]
    rows = []
    for row in best.to_dict("records"):
        cells = {"Feature": row["feature"], "AUROC": show(row["auroc"]), "On unseen topics": show(row["test_auroc"])}
        for column in cosine_columns:
            cells[f"Cosine, {column.removesuffix('_cosine')}"] = show(row[column], "+.2f")
        cells["Promotes"] = row["promotes"]
        rows.append(cells)

    section: list[Block] = [Table("", rows)]
    for feature in best["feature"].head(BROWSED):
        passages = result.passages.loc[result.passages["feature"] == feature]
        peak = float(passages["activation"].max())
        colour_limit = peak if peak else 1
        for _, tokens in passages.groupby("passage"):
            caption = f"Feature {feature}, in a story labelled {tokens['emotion'].iloc[0]}"
            section.append(coloured(caption, tokens["token"], tokens["activation"], colour_limit))
    return section


def _plots(result: Features) -> list[Block]:
    """Return the plots of the circumplex study's analyses."""
    l0_columns = {"l0_of_mean": "of the mean vector", "l0_per_token": "a token"}
    error_columns = {"mse_train": "training topics", "mse_test": "test topics"}
    plots: list[Block] = [
        Plot(
            "similarity",
            "Similarity of the emotions. Latent means share a large common part, which the centred panel removes. "
            "The exclusive panel is the identity by construction: its two vectors never have a feature in common, "
            "and its diagonal is set to 1.",
            partial(_plot_similarity, result),
        ),
        Plot(
            "l0",
            "Active latents. A top-k SAE has at most k by construction. A mean vector lies near the centre, where "
            "few pass zero.",
            partial(_plot_bars, result, l0_columns, "Active latents"),
        ),
        Plot(
            "shared_unique",
            "For each pair, the features that fire at least once in both, and in the row's emotion but not the "
            "column's.",
            partial(_plot_shared, result),
        ),
    ]
    if len(result.signatures):
        caption = "The study's signature features, grouped by their emotion. One token can set a peak."
        plots.append(Plot("fingerprint", caption, partial(_plot_fingerprint, result)))
    plots += [
        Plot(
            "exclusive_profile",
            "Features that fire for one emotion only: how many, and their peaks.",
            partial(_plot_profile, result, "exclusive"),
        ),
        Plot(
            "shared_profile",
            "Features that also fire for other emotions: how many, and their peaks.",
            partial(_plot_profile, result, "shared"),
        ),
        Plot(
            "reconstruction",
            "Reconstruction error by emotion.",
            partial(_plot_bars, result, error_columns, "Mean squared error"),
        ),
        Plot(
            "projections",
            "The emotions' mean latents in two dimensions. With so few points, t-SNE's distances mean little.",
            partial(_plot_projections, result),
        ),
    ]
    return plots


def _plot_similarity(result: Features) -> Figure:
    """Draw a heatmap of the cosines between the emotions in each of four representations."""
    titles = {
        "raw": "Raw activations, centred",
        "latent": "Latent means",
        "latent_centred": "Latent means, centred (control)",
        "exclusive": "Exclusive features (true by construction)",
    }
    figure, axes = drawing.panels(2, 2, size=(4.8, 3.9))
    for ax, (column, title) in zip(axes, titles.items(), strict=True):
        limit = None if column == "latent" else 1
        drawing.heatmap(ax, drawing.square(result.pairs, column), "Cosine", limit=limit)
        ax.set_title(title)
    return figure


def _plot_shared(result: Features) -> Figure:
    """Draw heatmaps of the numbers of shared and of unique features in each pair of emotions."""
    figure, axes = drawing.panels(2, size=(4.8, 3.9))
    for ax, column in zip(axes, ("shared", "unique"), strict=True):
        counts = drawing.square(result.pairs, column)
        diagonal = np.eye(len(counts), dtype=bool)
        drawing.heatmap(ax, counts.mask(diagonal), "Features")
        ax.set_title(column.capitalize())
    return figure


def _label_emotions(ax: "PlotAxes", result: Features) -> None:
    drawing.name_ticks(ax.xaxis, list(result.emotions["emotion"]), rotation=45, ha="right", rotation_mode="anchor")


def _plot_bars(result: Features, columns: dict[str, str], label: str) -> Figure:
    """Draw a pair of bars for each emotion. `columns` maps two columns of `result.emotions` to their legend entries."""
    figure, (ax,) = drawing.panels(size=(7.0, 2.8))
    for shift, colour, (column, name) in zip((-0.2, 0.2), (ORANGE, BLUE), columns.items(), strict=True):
        heights = result.emotions[column].to_numpy()
        bars = ax.bar(np.arange(len(heights)) + shift, heights, width=0.4, color=colour, label=name)
        ax.bar_label(bars, ["0" if height == 0 else "" for height in heights], color=colour)
    _label_emotions(ax, result)
    ax.set_ylabel(label)
    figure.legend(loc="outside upper center", ncols=2)
    return figure


def _plot_fingerprint(result: Features) -> Figure:
    """Draw each signature feature's peak in every emotion, with the features grouped by their own emotion."""
    figure, (ax,) = drawing.panels(size=(10.0, 3.9))
    owners = result.signatures.drop_duplicates("feature")
    peaks = result.signatures.pivot(index="in_emotion", columns="feature", values="peak")
    drawing.heatmap(ax, peaks.loc[result.emotions["emotion"], owners["feature"]], "Peak activation")

    emotions = list(dict.fromkeys(owners["emotion"]))
    tick_step = math.ceil(len(emotions) / drawing.MAX_TICKS)
    labelled = emotions[::tick_step]
    group_centres = [np.flatnonzero(owners["emotion"] == emotion).mean() for emotion in labelled]
    ax.set_xticks(group_centres, labelled, rotation=90)
    ax.set(xlabel="Signature features of", ylabel="Peak in stories of")
    return figure


def _plot_profile(result: Features, kind: str) -> Figure:
    """Draw how many features of a `kind`, `exclusive` or `shared`, each emotion has, and how high they peak."""
    figure, (count_ax, peak_ax) = drawing.panels(2, size=(4.8, 2.9))
    counts = result.emotions[kind]
    count_ax.bar(range(len(counts)), counts, color=BLUE)
    count_ax.set(ylabel=f"{kind.capitalize()} features", ylim=(0, max(1, 1.05 * counts.max())))
    count_ax.locator_params("y", integer=True)

    wants_exclusive = kind == "exclusive"
    latents = result.latents.loc[result.latents["exclusive"] == wants_exclusive]
    peaks = [latents.loc[latents["emotion"] == emotion, "peak"] for emotion in result.emotions["emotion"]]
    peak_ax.boxplot(peaks, positions=range(len(peaks)), showfliers=False, medianprops={"color": BLUE})
    peak_ax.set_ylabel("Peak activation")

    if latents.empty:
        peak_ax.set_yticks([])
        drawing.say(count_ax, f"No feature is {kind}")
        drawing.say(peak_ax, "No peaks to show")
    for ax in (count_ax, peak_ax):
        _label_emotions(ax, result)
    return figure


def _plot_projections(result: Features) -> Figure:
    """Draw the emotions' mean latents in two dimensions, by PCA and by t-SNE."""
    titles = {"pca": "PCA", "tsne": "t-SNE"}
    figure, axes = drawing.panels(2, size=(4.6, 3.8))
    labelled = []
    for ax, (prefix, title) in zip(axes, titles.items(), strict=True):
        points = result.emotions[[f"{prefix}_1", f"{prefix}_2"]].to_numpy(dtype=float)
        ax.scatter(*points.T, color=BLUE, s=18)
        ax.margins(0.22)
        ax.set(title=title, xlabel=f"{title} 1", ylabel=f"{title} 2")
        labelled.append((ax, points, list(result.emotions["emotion"])))
    drawing.label_points(figure, labelled)
    return figure

"""The features section: the study's nine analyses, the controls, and a browser of each emotion's best features."""

from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mi_emotions.experiments.features.result import BROWSED, Features, FeaturesNumbers
from mi_emotions.models.model_id import ModelId
from mi_emotions.report import drawing
from mi_emotions.report.blocks import Block, Fold, Plot, Summary, Table, coloured, show
from mi_emotions.report.drawing import BLUE, ORANGE
from mi_emotions.report.sae_quality import quality_table
from mi_emotions.sae.selectivity import BeyondWords

COUNTS = {
    "exclusive": "Fire for one emotion only (the study's exclusive features)",
    "exclusive_again": "... on both seen and unseen topics",
    "signature": "Peak 1.5 times any other emotion's (the study's signature features)",
    "signature_again": "... on both seen and unseen topics",
    "confirmed": "Picked by AUROC over stories, and confirmed on unseen topics",
}


def summary(numbers: FeaturesNumbers, model: ModelId) -> Summary:
    titles = {"exclusive": "Exclusive", "exclusive_again": "... on unseen topics too"}
    row = {
        title: f"{numbers.counts[name].count} ({numbers.counts[name].shuffled.value:.1f})"
        for name, title in titles.items()
    }
    return {"Features (with shuffled labels), and mean AUROC on test topics.": [row | _beyond(numbers.beyond_words)]}


def _beyond(found: BeyondWords | None) -> dict[str, str]:
    titles = {
        "latents": "Features picked",
        "words": "Features of the words alone",
        "lead": "Lead",
        "best_lead": "Lead of the first picks",
    }
    return {title: show(found and getattr(found, name)) for name, title in titles.items()}


def blocks(result: Features) -> list[Block]:
    numbers = result.numbers
    counts = [
        {
            "Features that": title,
            "Count": row.count,
            "With shuffled labels": show(row.shuffled, ".1f"),
            "p": show(row.p, ".2g"),
        }
        for name, title in COUNTS.items()
        if (row := numbers.counts[name])
    ]
    return [
        f"The {numbers.width:,} latents of an SAE at layer {numbers.layer}, on the stories' tokens.",
        *([quality_table(numbers.quality)] if numbers.quality else []),
        Table(
            "Mean AUROC on test topics. The words alone give a label away, so features count only for their lead over "
            "the best features that single words, their principal components and their random mixtures give.",
            [_beyond(numbers.beyond_words)] if numbers.beyond_words else [],
        ),
        Table(
            "Each way of calling a feature an emotion's, beside what it finds when labels are shuffled within "
            "topics (mean and 95% range).",
            counts,
        ),
        "Each emotion's best features. Confirmed ones reach AUROC 0.8 on unseen topics. Cosines are with the story "
        "axes at this layer, and promoted tokens are by the direct path, which says little far below the last layer.",
        *(
            Fold(f"{emotion}: {rows['confirmed'].sum()} of {len(rows)} confirmed", _browser(result, rows), open=at == 0)
            for at, (emotion, rows) in enumerate(result.best.groupby("emotion", sort=False))
        ),
        Plot(
            "similarity",
            "Similarity of the emotions. Latent means share a large common part, which the centred panel removes. "
            "The exclusive panel is the identity by construction: its two vectors never have a feature in common, "
            "and its diagonal is set to 1.",
            partial(_similarity, result),
        ),
        Plot(
            "l0",
            "Active latents. A top-k SAE has at most k by construction. A mean vector lies near the centre, where "
            "few pass zero.",
            partial(_bars, result, {"l0_of_mean": "of the mean vector", "l0_per_token": "a token"}, "Active latents"),
        ),
        Plot(
            "shared_unique",
            "For each pair, the features that fire at least once in both, and in the row's emotion but not the "
            "column's.",
            partial(_shared, result),
        ),
        *(
            [
                Plot(
                    "fingerprint",
                    "The study's signature features, grouped by their emotion. One token can set a peak.",
                    partial(_fingerprint, result),
                )
            ]
            if len(result.signatures)
            else []
        ),
        Plot(
            "exclusive_profile",
            "Features that fire for one emotion only: how many, and their peaks.",
            partial(_profile, result, "exclusive"),
        ),
        Plot(
            "shared_profile",
            "Features that also fire for other emotions: how many, and their peaks.",
            partial(_profile, result, "shared"),
        ),
        Plot(
            "reconstruction",
            "Reconstruction error by emotion.",
            partial(_bars, result, {"mse_train": "training topics", "mse_test": "test topics"}, "Mean squared error"),
        ),
        Plot(
            "projections",
            "The emotions' mean latents in two dimensions. With so few points, t-SNE's distances mean little.",
            partial(_projections, result),
        ),
    ]


def _browser(result: Features, best: Any) -> list[Block]:
    cosines = [column for column in best if column.endswith("_cosine")]
    rows = [
        {"Feature": row["feature"], "AUROC": show(row["auroc"]), "On unseen topics": show(row["test_auroc"])}
        | {f"Cosine, {column.removesuffix('_cosine')}": show(row[column], "+.2f") for column in cosines}
        | {"Promotes": row["promotes"]}
        for row in best.to_dict("records")
    ]
    blocks: list[Block] = [Table("", rows)]
    for feature in best["feature"][:BROWSED]:
        passages = result.passages.loc[result.passages["feature"] == feature]
        for _, tokens in passages.groupby("passage"):
            caption = f"Feature {feature}, in a story labelled {tokens['emotion'].iloc[0]}"
            blocks.append(
                coloured(caption, tokens["token"], tokens["activation"], float(passages["activation"].max()) or 1)
            )
    return blocks


def _similarity(result: Features) -> Figure:
    titles = {
        "raw": "Raw activations, centred",
        "latent": "Latent means",
        "latent_centred": "Latent means, centred (control)",
        "exclusive": "Exclusive features (true by construction)",
    }
    figure, axes = drawing.panels(2, 2, size=(4.8, 3.9))
    for ax, (column, title) in zip(axes, titles.items(), strict=True):
        drawing.heatmap(ax, drawing.square(result.pairs, column), "Cosine", limit=None if column == "latent" else 1)
        ax.set_title(title)
    return figure


def _shared(result: Features) -> Figure:
    figure, axes = drawing.panels(2, size=(4.8, 3.9))
    for ax, column in zip(axes, ("shared", "unique"), strict=True):
        counts = drawing.square(result.pairs, column)
        drawing.heatmap(ax, counts.mask(np.eye(len(counts), dtype=bool)), "Features")
        ax.set_title(column.capitalize())
    return figure


def _emotion_axis(ax: Axes, result: Features) -> None:
    drawing.name_ticks(ax.xaxis, list(result.emotions["emotion"]), rotation=45, ha="right", rotation_mode="anchor")


def _bars(result: Features, columns: dict[str, str], label: str) -> Figure:
    figure, (ax,) = drawing.panels(size=(7.0, 2.8))
    for shift, colour, (column, name) in zip((-0.2, 0.2), (ORANGE, BLUE), columns.items(), strict=True):
        heights = result.emotions[column].to_numpy()
        bars = ax.bar(np.arange(len(heights)) + shift, heights, 0.4, color=colour, label=name)
        ax.bar_label(bars, ["0" if height == 0 else "" for height in heights], color=colour)
    _emotion_axis(ax, result)
    ax.set_ylabel(label)
    figure.legend(loc="outside upper center", ncols=2)
    return figure


def _fingerprint(result: Features) -> Figure:
    figure, (ax,) = drawing.panels(size=(10.0, 3.9))
    owners = result.signatures.drop_duplicates("feature")
    peaks = result.signatures.pivot(index="in_emotion", columns="feature", values="peak")
    drawing.heatmap(ax, peaks.loc[result.emotions["emotion"], owners["feature"]], "Peak activation")
    names = list(dict.fromkeys(owners["emotion"]))
    names = names[:: -(-len(names) // drawing.MAX_TICKS)]
    ax.set_xticks([np.flatnonzero(owners["emotion"] == name).mean() for name in names], names, rotation=90)
    ax.set(xlabel="Signature features of", ylabel="Peak in stories of")
    return figure


def _profile(result: Features, kind: str) -> Figure:
    figure, (counts, peaks) = drawing.panels(2, size=(4.8, 2.9))
    latents = result.latents.loc[result.latents["exclusive"] == (kind == "exclusive")]
    counts.bar(range(len(result.emotions)), result.emotions[kind], color=BLUE)
    counts.set(ylabel=f"{kind.capitalize()} features", ylim=(0, max(1, 1.05 * result.emotions[kind].max())))
    counts.locator_params("y", integer=True)
    by_emotion = [latents.loc[latents["emotion"] == name, "peak"] for name in result.emotions["emotion"]]
    peaks.boxplot(by_emotion, positions=range(len(by_emotion)), showfliers=False, medianprops={"color": BLUE})
    peaks.set_ylabel("Peak activation")
    if latents.empty:
        peaks.set_yticks([])
        drawing.say(counts, f"No feature is {kind}")
        drawing.say(peaks, "No peaks to show")
    for ax in (counts, peaks):
        _emotion_axis(ax, result)
    return figure


def _projections(result: Features) -> Figure:
    figure, axes = drawing.panels(2, size=(4.6, 3.8))
    labelled = []
    for ax, (prefix, title) in zip(axes, (("pca", "PCA"), ("tsne", "t-SNE")), strict=True):
        points = result.emotions[[f"{prefix}_1", f"{prefix}_2"]].to_numpy(dtype=float)
        ax.scatter(*points.T, color=BLUE, s=18)
        ax.margins(0.22)
        ax.set(title=title, xlabel=f"{title} 1", ylabel=f"{title} 2")
        labelled.append((ax, points, list(result.emotions["emotion"])))
    drawing.label_points(figure, labelled)
    return figure

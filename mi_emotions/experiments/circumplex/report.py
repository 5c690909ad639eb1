"""The circumplex's section of a report, and its part in a comparison of models."""

from collections.abc import Mapping
from functools import partial
from itertools import combinations
from typing import TYPE_CHECKING

from mi_emotions.experiments.circumplex.result import Circumplex, CircumplexNumbers, Leak
from mi_emotions.framework.experiment import Panel
from mi_emotions.methods.likeness import likeness, movement
from mi_emotions.methods.plane import PlaneFit
from mi_emotions.models.model_id import ModelId
from mi_emotions.report import drawing, planes
from mi_emotions.report.blocks import COLOUR_KEY, Block, Fold, Plot, Summary, Table, show, token_views

if TYPE_CHECKING:
    from matplotlib.axes import Axes as PlotAxes

STUDY_READOUT_TITLES = {"reply": "The study's reply means", "story": "Token means"}
"""The title of each readout that can stand for the circumplex study's."""
FITTED_CAPTION = "Fitted axes on test topics, with each emotion left out of the fit that rates it."


def blocks(result: Circumplex) -> list[Block]:
    """Return the section: the planes, their fit and baselines, every layer, and some stories token by token."""
    numbers = result.numbers
    model = result.record.model
    topics = "the stories that were fitted" if numbers.in_sample else "topics that played no part in any fit or choice"
    cued_title = f"Cued readout, layer {numbers.cued.layer}"
    study_title = f"{STUDY_READOUT_TITLES[numbers.study_readout]}, layer {numbers.study.layer}"
    # Each plane has the prefix of its columns in the table of emotions, its axes' labels, and its fit.
    shown_planes = {
        cued_title: ("", result.all_axes["cued_principal"].labels, numbers.cued),
        study_title: ("study_", result.all_axes["study"].labels, numbers.study),
    }
    verdict_layers = {"cued": numbers.cued.layer, numbers.study_readout: numbers.study.layer}

    section: list[Block] = [
        "Each story is read twice in one pass. The story readout is the mean over its own tokens: what the model "
        "represents unprompted. The cued readout is the last token of a reply that is about to name the feeling.",
        Plot(
            "circumplex",
            f"Each emotion in the top principal components, measured on {topics}. The components owe nothing to the "
            "ratings, which only turn the plane to face the human one.",
            partial(planes.planes, result.emotions, shown_planes),
        ),
        Table(
            f"{planes.FIT_CAPTION} Chance accuracy is {numbers.chance_accuracy:.0%}.",
            [*_principal_rows(numbers, model), *_control_rows(numbers)],
        ),
        Table(FITTED_CAPTION, _fitted_rows(numbers, model)),
        Plot(
            "layers",
            "Every layer, on test topics; r is with each emotion left out. The vertical lines mark the verdicts' "
            "layers.",
            partial(planes.by_layer, result.layers, verdict_layers, numbers.chance_accuracy),
        ),
        Plot(
            "cosines",
            "Cosines between the emotions' vectors in the raw residual stream.",
            partial(planes.cosines, result.cosines, {"cued_principal": cued_title, "study": study_title}),
        ),
        Plot(
            "variance",
            "How much of the variance between emotions each principal component holds.",
            partial(planes.variance, result.layers, verdict_layers),
        ),
    ]
    if numbers.leak is not None:
        section.append(_leak_table(numbers.leak))
    return section + _token_blocks(result)


def summary(numbers: CircumplexNumbers, model: ModelId) -> Summary:
    """Return one model's rows for a comparison of models."""
    return {
        "The top principal components on test topics.": _principal_rows(numbers, model),
        FITTED_CAPTION: _fitted_rows(numbers, model),
    }


def _principal_rows(numbers: CircumplexNumbers, model: ModelId) -> list[dict[str, str]]:
    """Return a row for each of the two planes on which there are verdicts."""
    fits = {"Cued": numbers.cued, STUDY_READOUT_TITLES[numbers.study_readout]: numbers.study}
    return [
        {"Readout": title, "Layer": drawing.depth(fit.layer, model.n_layers), **planes.fit_row(fit)}
        for title, fit in fits.items()
    ]


def _control_rows(numbers: CircumplexNumbers) -> list[dict[str, str]]:
    """Return a row for the token means at their best layer, and one for each baseline that has a fit."""
    rows = []
    for title, fit, has_layer in (
        ("Token means at their best layer", numbers.story, True),
        ("Baseline: the stories' words (TF-IDF)", numbers.tfidf, False),
        ("Baseline: the emotion words' unembedding", numbers.unembedding, False),
    ):
        if isinstance(fit, PlaneFit):
            layer = fit.layer if has_layer else None
            rows.append({"Readout": title, "Layer": show(layer, "d"), **planes.fit_row(fit)})
    return rows


def _fitted_rows(numbers: CircumplexNumbers, model: ModelId) -> list[dict[str, str]]:
    """Return a row for each readout whose fitted axes were graded."""
    grades = {"Cued": numbers.fitted_cued, "Token means": numbers.fitted_story}
    return [
        {
            "Readout": title,
            "Layer": drawing.depth(grade.layer, model.n_layers),
            "r, valence": show(grade.valence),
            "r, arousal": show(grade.arousal),
        }
        for title, grade in grades.items()
        if grade.layer is not None
    ]


def _leak_table(leak: Leak) -> Table:
    caption = (
        "The study's reply readout follows a prompt that names the emotion. The same replies, read after a prompt that "
        "names another:"
    )
    row = {
        "After its own prompt: right": show(leak.own_prompt, ".0%"),
        "After another's: follows the story": show(leak.follows_story, ".0%"),
        "After another's: follows the prompt": show(leak.follows_prompt, ".0%"),
    }
    return Table(caption, [row])


def _token_blocks(result: Circumplex) -> list[Block]:
    """Return a fold for each example story, with its tokens coloured by each axis. The first fold is open."""
    axes = result.all_axes["tokens"]
    grades = " ".join(map(axes.grade_of, axes.labels))
    section: list[Block] = [f"Stories token by token, at layer {axes.site.layer}. {grades} {COLOUR_KEY}"]
    for index, (_, tokens) in enumerate(result.tokens.groupby("text")):
        views = token_views(tokens, axes.labels)
        section.append(Fold(f"A story labelled {tokens['emotion'].iloc[0]}", views, open=index == 0))
    return section


def across(results: Mapping[str, Circumplex]) -> list[Block]:
    """Compare the geometries of every pair of models.

    Each later model of the same shape as the very first also gets a table of how far each emotion moved from that one.
    """
    likeness_rows = []
    movement_tables = []
    for (first_name, first), (second_name, second) in combinations(results.items(), 2):
        shared_emotions = [name for name in first.axes.emotions if name in second.axes.emotions]
        likeness_rows.append(
            {
                "Models": f"{first_name} and {second_name}",
                "Emotions": len(shared_emotions),
                "ρ": show(likeness(first.axes, second.axes, shared_emotions)),
            }
        )
        is_reference = first_name == next(iter(results))
        if is_reference and _have_same_shape(first.record.model, second.record.model):
            movement_tables.append(_movement_table(first_name, first, second_name, second, shared_emotions))

    caption = (
        "How alike two geometries are: Spearman's ρ between their cosines of every pair of emotions, with an interval "
        "over emotions."
    )
    return [Table(caption, likeness_rows), *movement_tables]


def _have_same_shape(first: ModelId, second: ModelId) -> bool:
    return first.width == second.width and first.n_layers == second.n_layers


def _movement_table(
    first_name: str, first: Circumplex, second_name: str, second: Circumplex, emotions: list[str]
) -> Table:
    """Return how each emotion's vector differs between two checkpoints, at the layer of the first one's axes."""
    layer = first.axes.site.layer
    cosines, shifts = movement(first.axes, second.axes_at(layer), emotions)
    rows = [
        {"Emotion": emotion, "Cosine": show(cosine), "Shift": show(shift)}
        for emotion, cosine, shift in zip(emotions, cosines, shifts, strict=True)
    ]
    caption = (
        f"From {first_name} to {second_name}, in the cued readout at layer {layer}. The cosine is between "
        "an emotion's two vectors, and the shift is how far its mean moved, in lengths of the first one. Both "
        "mean something only if the two checkpoints descend from one."
    )
    return Table(caption, rows)


def _draw_agreement(ax: "PlotAxes", result: Circumplex) -> None:
    """Draw the cued readout's correlation with each human rating against depth."""
    rows = result.layers.query("topics == 'test' and readout == 'cued'")
    depths = rows["layer"] / result.record.model.n_layers
    for label, (colour, style) in zip(("valence", "arousal"), planes.LINES, strict=False):
        ax.plot(depths, rows[f"{label}_r"], style, color=colour, label=label)
    ax.set(xlabel="Depth", ylabel="r with human ratings", ylim=(-1, 1))


PANELS = [Panel("layers", "The cued readout's top components by depth, on test topics.", _draw_agreement)]

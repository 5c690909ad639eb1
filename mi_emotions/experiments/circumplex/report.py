"""The circumplex section."""

from collections.abc import Mapping
from functools import partial
from itertools import combinations

from matplotlib.axes import Axes

from mi_emotions.experiments.circumplex.result import Circumplex, CircumplexNumbers
from mi_emotions.framework.experiment import Panel
from mi_emotions.methods.likeness import likeness, movement
from mi_emotions.methods.plane import PlaneFit
from mi_emotions.models.model_id import ModelId
from mi_emotions.report import drawing, planes
from mi_emotions.report.blocks import COLOUR_KEY, Block, Fold, Plot, Summary, Table, show, token_views

MEANS = {"reply": "The study's reply means", "story": "Token means"}
FITTED = "Fitted axes on test topics, with each emotion left out of the fit that rates it."


def blocks(result: Circumplex) -> list[Block]:
    numbers, model = result.numbers, result.record.model
    topics = "the stories that were fitted" if numbers.in_sample else "topics that played no part in any fit or choice"
    titles = {
        "cued_principal": f"Cued readout, layer {numbers.cued.layer}",
        "study": f"{MEANS[numbers.study_readout]}, layer {numbers.study.layer}",
    }
    shown_planes = {
        titles[name]: (prefix, result.all_axes[name].labels, fit)
        for name, prefix, fit in (("cued_principal", "", numbers.cued), ("study", "study_", numbers.study))
    }
    marked = {"cued": numbers.cued.layer, numbers.study_readout: numbers.study.layer}
    rows = summary(numbers, model)
    controls = [
        {"Readout": title, "Layer": show(fit.layer if has_layer else None, "d"), **planes.fit_row(fit)}
        for title, fit, has_layer in (
            ("Token means at their best layer", numbers.story, True),
            ("Baseline: the stories' words (TF-IDF)", numbers.tfidf, False),
            ("Baseline: the emotion words' unembedding", numbers.unembedding, False),
        )
        if isinstance(fit, PlaneFit)
    ]
    found: list[Block] = [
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
            [*next(iter(rows.values())), *controls],
        ),
        Table(FITTED, rows[FITTED]),
        Plot(
            "layers",
            "Every layer, on test topics; r is with each emotion left out. The vertical lines mark the verdicts' "
            "layers.",
            partial(planes.by_layer, result.layers, marked, numbers.chance_accuracy),
        ),
        Plot(
            "cosines",
            "Cosines between the emotions' vectors in the raw residual stream.",
            partial(planes.cosines, result.cosines, titles),
        ),
        Plot(
            "variance",
            "How much of the variance between emotions each principal component holds.",
            partial(planes.variance, result.layers, marked),
        ),
    ]
    if leak := numbers.leak:
        row = {
            "After its own prompt: right": show(leak.own_prompt, ".0%"),
            "After another's: follows the story": show(leak.follows_story, ".0%"),
            "After another's: follows the prompt": show(leak.follows_prompt, ".0%"),
        }
        caption = "The study's reply readout follows a prompt that names the emotion. The same replies, read after a "
        found.append(Table(caption + "prompt that names another:", [row]))
    found.append(f"Stories token by token, on the story axes at layer {numbers.tokens_layer}. {COLOUR_KEY}")
    for at, (_, tokens) in enumerate(result.tokens.groupby("text")):
        views = token_views(tokens, result.all_axes["tokens"].labels)
        found.append(Fold(f"A story labelled {tokens['emotion'].iloc[0]}", views, open=at == 0))
    return found


def summary(numbers: CircumplexNumbers, model: ModelId) -> Summary:
    principal = [
        {"Readout": title, "Layer": drawing.depth(fit.layer, model.n_layers), **planes.fit_row(fit)}
        for title, fit in (("Cued", numbers.cued), (MEANS[numbers.study_readout], numbers.study))
    ]
    fitted = [
        {
            "Readout": title,
            "Layer": drawing.depth(grade.layer, model.n_layers),
            "r, valence": show(grade.valence),
            "r, arousal": show(grade.arousal),
        }
        for title, grade in (("Cued", numbers.fitted_cued), ("Token means", numbers.fitted_story))
        if grade.layer is not None
    ]
    return {"The top principal components on test topics.": principal, FITTED: fitted}


def across(results: Mapping[str, Circumplex]) -> list[Block]:
    pairs, moves = [], []
    for (first, one), (second, other) in combinations(results.items(), 2):
        shared = [name for name in one.axes.emotions if name in other.axes.emotions]
        pairs.append(
            {
                "Models": f"{first} and {second}",
                "Emotions": len(shared),
                "ρ": show(likeness(one.axes, other.axes, shared)),
            }
        )
        a, b = one.record.model, other.record.model
        if (a.width, a.n_layers) == (b.width, b.n_layers) and first == next(iter(results)):
            cosines, shifts = movement(one.axes, other.axes_at(one.axes.site.layer), shared)
            rows = [
                {"Emotion": name, "Cosine": show(c), "Shift": show(s)}
                for name, c, s in zip(shared, cosines, shifts, strict=True)
            ]
            caption = (
                f"From {first} to {second}, in the cued readout at layer {one.axes.site.layer}. The cosine is between "
                "an emotion's two vectors, and the shift is how far its mean moved, in lengths of the first one. Both "
                "mean something only if the two checkpoints descend from one."
            )
            moves.append(Table(caption, rows))
    alike = (
        "How alike two geometries are: Spearman's ρ between their cosines of every pair of emotions, with an interval "
        "over emotions."
    )
    return [Table(alike, pairs), *moves]


def _agreement(ax: Axes, result: Circumplex) -> None:
    rows = result.layers.query("topics == 'test' and readout == 'cued'")
    for label, (colour, style) in zip(("valence", "arousal"), planes.LINES, strict=False):
        ax.plot(rows["layer"] / result.record.model.n_layers, rows[f"{label}_r"], style, color=colour, label=label)
    ax.set(xlabel="Depth", ylabel="r with human ratings", ylim=(-1, 1))


PANELS = [Panel("layers", "The cued readout's top components by depth, on test topics.", _agreement)]

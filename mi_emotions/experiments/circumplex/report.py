"""The circumplex's section of a report, and its part in a comparison of models."""

from collections.abc import Mapping
from functools import partial
from itertools import combinations
from typing import TYPE_CHECKING

from mi_emotions.data import builtin
from mi_emotions.experiments.circumplex.result import Circumplex, CircumplexNumbers, Leak
from mi_emotions.framework.experiment import Panel
from mi_emotions.methods.alignment import PERMUTATIONS
from mi_emotions.methods.likeness import likeness, movement
from mi_emotions.methods.outliers import OUTLIER
from mi_emotions.methods.plane import PlaneFit
from mi_emotions.models.model_id import ModelId
from mi_emotions.report import drawing, planes
from mi_emotions.report.blocks import COLOUR_KEY, Block, Fold, Plot, Summary, Table, show, token_views

if TYPE_CHECKING:
    from matplotlib.axes import Axes as PlotAxes

STUDY_READOUT_TITLES = {"reply": "The study's reply means", "story": "Token means"}
"""The title of each readout that can stand for the circumplex study's."""
FITTED_CAPTION = "Fitted axes on test topics, with each emotion left out of the fit that rates it."
CIRCUMPLEX_STUDY = "the LLM-Emotions circumplex study (https://github.com/Palani-SN/LLM-Emotions)"
WARRINER = "Warriner, Kuperman and Brysbaert (2013, Behavior Research Methods 45)"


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


def method(result: Circumplex) -> str:
    """Return a paragraph for a paper on how the stories were read, and their components tested."""
    sentences = [
        _data_sentence(result),
        _readout_sentence(result),
        _components_sentence(result),
        _split_sentence(result),
        _test_sentence(result),
        _controls_sentence(result.numbers),
        _fitted_sentence(result),
    ]
    return " ".join(filter(None, sentences))


def _data_sentence(result: Circumplex) -> str:
    stories = result.stories.loc[result.stories["emotion"] != builtin.NEUTRAL]
    match result.record.settings["stories"]:
        case "generated":
            source = "stories that the model itself wrote"
        case str():
            source = "model-written stories"
        case _:
            source = "of our own stories"
    n_topics = len(set(stories["topic"].dropna()) - {""})
    topics = f", on {n_topics:,} topics" if n_topics > 1 else ""
    return f"We used {len(stories):,} {source}, each labelled with one of {len(result.emotions)} emotions{topics}."


def _readout_sentence(result: Circumplex) -> str:
    settings = result.record.settings["circumplex"]
    question = f"the question “{settings['question']}”" if isinstance(settings["question"], str) else "our own question"
    cue = f"“{settings['cue']}”" if isinstance(settings["cue"], str) else "our own words"
    token_mean = "as the mean over the story's tokens"
    if result.numbers.study_readout == "reply":
        token_mean += " when it stood as the reply to a prompt that named its emotion"
    return (
        f"We followed each story with {question}, began the model's reply with {cue}, and read the residual stream "
        f"(hook_resid_pre) at the last token of that beginning (the cued readout), and also {token_mean}."
    )


def _components_sentence(result: Circumplex) -> str:
    numbers = result.numbers
    settings = result.record.settings["circumplex"]
    steps = []
    if settings["remove_neutral"]:
        steps.append("projecting out the direction of a neutral sentence")
    if settings["rescale_outliers"]:
        steps.append(f"scaling down any dimension with over {OUTLIER} times the median spread")
    prepared = f", after {' and '.join(steps)}" if steps else ""
    return (
        f"We took the principal components of the emotions' mean vectors{prepared}, and examined "
        f"{_top_components(numbers.cued)} for the cued readout and, following {CIRCUMPLEX_STUDY}, "
        f"{_top_components(numbers.study)} for the token mean."
    )


def _top_components(fit: PlaneFit) -> str:
    components = f"the top {fit.top}" if fit.top else "the leading ones"
    return f"{components} at layer {fit.layer}"


def _split_sentence(result: Circumplex) -> str:
    is_chosen = result.record.settings["circumplex"]["layer"] is None
    if result.numbers.in_sample:
        choice = "chose the cued readout's layer, " if is_chosen else ""
        return f"We held no stories out, so we {choice}fitted the components and tested them on the same stories."

    stories = result.stories.loc[result.stories["emotion"] != builtin.NEUTRAL]
    sizes = stories["part"].value_counts()
    has_topics = any(stories["topic"].dropna())
    how = "by topic" if has_topics else "within each emotion"
    choice = "chose the cued readout's layer on the validation stories, " if is_chosen else ""
    return (
        f"We split the stories {how} into {sizes['train']:,} for training, {sizes['validation']:,} for validation and "
        f"{sizes['test']:,} for testing, {choice}fitted the components on the first two parts, and measured them on "
        "the third."
    )


def _test_sentence(result: Circumplex) -> str:
    numbers = result.numbers
    has_ratings = numbers.fitted_cued.layer is not None
    if not has_ratings:
        return "We had too few distinct ratings of these emotions to test the components against valence and arousal."

    n_rated = result.emotions["human_valence"].count()
    ratings = f"the human valence and arousal ratings of {n_rated} emotions from {WARRINER}"
    if result.record.settings.get("ratings"):
        ratings = f"our own valence and arousal ratings of {n_rated} emotions"
    if numbers.cued.alignment is None:
        return f"We correlated two of the components with {ratings}, and tested that by permuting the emotions."
    return (
        f"We regressed {ratings} on those components, and took each bias-corrected multiple correlation with a 95% "
        f"interval over emotions and a p-value from {PERMUTATIONS:,} permutations of what the other rating left "
        "unexplained, each of which repeated any choice of layer."
    )


def _controls_sentence(numbers: CircumplexNumbers) -> str:
    baselines = []
    if numbers.tfidf:
        baselines.append("TF-IDF vectors of the stories")
    if numbers.unembedding:
        baselines.append("the unembedding directions of the emotion words")
    controls = []
    if baselines:
        controls.append(f"repeated the analysis on {' and on '.join(baselines)}")
    if numbers.leak:
        controls.append("read the replies again after a prompt that named another emotion")
    return f"As controls, we {', and '.join(controls)}." if controls else ""


def _fitted_sentence(result: Circumplex) -> str:
    numbers = result.numbers
    settings = result.record.settings
    if numbers.fitted_cued.layer is None:
        return ""
    more_texts = ""
    if settings["stories"] == "bundled":
        more_texts = ", with short model-written texts added to the stories"
    graded_on = "texts" if numbers.in_sample else "test texts"
    return (
        "Separately, we fitted linear valence and arousal axes to the ratings, on the cued readout at layer "
        f"{numbers.fitted_cued.layer}{more_texts}, and graded them by Pearson's r on the {graded_on} of emotions that "
        "were left out of the fit."
    )

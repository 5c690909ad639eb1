"""How are emotions laid out in the residual stream?

The verdicts rest on principal components, which owe nothing to human ratings. They are given twice: for the cued
readout, which is the last token of a reply that is about to name the feeling, and for the mean over a story's tokens,
as in the circumplex study. The axes that read and steer are then fitted to the ratings, at every layer.
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pandas as pd

from mi_emotions import progress
from mi_emotions.experiments.circumplex import CIRCUMPLEX, CircumplexSettings, controls
from mi_emotions.experiments.circumplex.colours import Colours, fit_colours
from mi_emotions.experiments.circumplex.fitting import TOP_COMPONENTS, ActivationsAt, Fitter, TrainingSet
from mi_emotions.experiments.circumplex.result import Circumplex, CircumplexNumbers, Grade, Leak
from mi_emotions.experiments.keywords import CircumplexKeywords
from mi_emotions.framework.job import Job, start_job
from mi_emotions.framework.settings import study_layer_of, with_keywords
from mi_emotions.framework.study import Study
from mi_emotions.materials.stories import StorySet, get_stories
from mi_emotions.methods import plane
from mi_emotions.methods.axes import Axes
from mi_emotions.methods.geometry import POLES, Emotions
from mi_emotions.methods.plane import Dataset, LayerSearch, PlaneFit
from mi_emotions.methods.readers import TokenColumns
from mi_emotions.methods.readouts import token_table
from mi_emotions.methods.verdicts import Verdict
from mi_emotions.models.loading import AnyModel
from mi_emotions.models.model import Model
from mi_emotions.store import Store

MAX_STORIES_SHOWN = 13
"""At most this many stories, one for each emotion, are scored token by token for the report."""


@with_keywords(CircumplexSettings)
def circumplex(
    model: AnyModel,
    study: Study | None = None,
    *,
    store: Store | str | Path | None = None,
    **settings: Unpack[CircumplexKeywords],
) -> Circumplex:
    """Test whether valence and arousal are the main axes of emotion, and fit the axes that read and steer.

    Args:
        model: A `Model`, or anything that `load` takes.
        study: The settings to start from.
        store: A folder in which to keep activations, so that a second run resumes. Without it nothing is kept.
        **settings: Any setting below, or any top-level one, such as `stories`, `ratings` or `seed`.

    Example:
        >>> me.circumplex(model, stories="mine.csv", store="work").verdicts["valence"]
    """
    with start_job(CIRCUMPLEX, model, study, store, settings) as job:
        return run(job)


@dataclass(frozen=True, eq=False)
class _StoryReadouts:
    """The stories' activations under each readout."""

    by_name: dict[str, TrainingSet]
    """The `cued` and `story` readouts, and the `reply` readout if the model wrote the stories."""
    study_readout: str
    """The name of the one that stands for the circumplex study's token means."""
    leak: Leak | None
    """How far the prompt leaks into the `reply` readout, if there is one."""


@dataclass(frozen=True, eq=False)
class _PrincipalPlanes:
    """What the top principal components hold. `study` stands for the circumplex study's readout and layer."""

    searches: dict[str, LayerSearch]
    """The components at every layer, by readout."""
    study_fit: PlaneFit
    cued_fit: PlaneFit
    story_fit: PlaneFit
    """The fit of the stories' token means at their best layer."""
    study_axes: Axes
    cued_axes: Axes


@dataclass(frozen=True, eq=False)
class _FittedAxes:
    """One readout's axes for reading and steering."""

    by_name: dict[str, Axes]
    """The axes at every layer, each named `<readout>_<layer>`."""
    chosen_layer: int
    """The layer that was chosen on validation topics."""
    default: Axes
    """The axes at the layer that the user asked for, or else at the chosen one."""
    default_grade: Grade


def run(job: Job[CircumplexSettings]) -> Circumplex:
    """Read the stories, judge their principal components, and fit the axes that read and steer."""
    settings = job.settings
    study_layer = study_layer_of(settings.study_layer, job.model.n_layers)
    corpus = get_stories(job, settings.question, settings.cue)
    dataset = _labelled_dataset(job, corpus)
    fitter = Fitter(job, corpus.stories)

    readouts = _read_stories(job, fitter, corpus, dataset, study_layer)
    principal = _find_principal_planes(job, fitter, readouts, study_layer)
    cued_set, story_set = fitter.with_short_texts(corpus.stories, readouts.by_name["cued"], readouts.by_name["story"])
    fitted_cued = _fit_every_layer(fitter, cued_set, principal.searches["cued"], asked_layer=settings.layer)
    fitted_story = _fit_every_layer(fitter, story_set, principal.searches["story"], asked_layer=None)
    colours = Colours(fitted_story.default, {})
    has_own_data = job.study.ratings is not None or not isinstance(job.study.stories, str)
    if dataset.emotions.rated.any() and not has_own_data:
        colours = fit_colours(fitter, fitted_story.by_name)
    all_axes = _name_axes(principal, fitted_cued, fitted_story) | {"tokens": colours.axes}

    numbers = _numbers_with_baselines(
        job.model, corpus, dataset, readouts, principal, fitted_cued, fitted_story, colours
    )
    verdicts = _verdicts(principal, readouts.study_readout)
    tokens = _example_token_table(job.model, corpus, colours.axes)
    notes = corpus.notes + plane.unrated_notes(dataset.emotions) + _naming_notes(dataset.emotions)
    return Circumplex(
        job.record(numbers, verdicts, notes),
        emotions=_emotion_table(dataset, readouts, principal, fitted_cued.default),
        layers=_layer_table(principal),
        cosines=_cosine_table(all_axes),
        stories=_story_table(corpus, principal.cued_axes, readouts.by_name["cued"].read),
        tokens=tokens,
        all_axes=all_axes,
    )


def _labelled_dataset(job: Job[CircumplexSettings], corpus: StorySet) -> Dataset:
    """Return each story's emotion and its part of the split, with the emotions' human ratings."""
    emotions = Emotions.build(job.study.emotion_names(), job.study.known_ratings())
    labels = emotions.index([story.emotion for story in corpus.stories])
    return Dataset(emotions, labels, corpus.split, job.settings.rescale_outliers, job.study.seed)


def _read_stories(
    job: Job[CircumplexSettings], fitter: Fitter, corpus: StorySet, dataset: Dataset, study_layer: int
) -> _StoryReadouts:
    """Run the model on the stories. If it wrote them, also read them as replies, as the circumplex study does."""
    captured = fitter.capture((story.text for story in corpus.stories), "Reading stories")
    by_name = {
        "cued": TrainingSet("cued", captured.last, dataset),
        "story": TrainingSet("story", captured.mean, dataset),
    }
    if job.study.stories != "generated":
        return _StoryReadouts(by_name, study_readout="story", leak=None)

    read_replies, leak = controls.reply_readout(job.model, corpus.stories, dataset, study_layer, job.store)
    by_name["reply"] = TrainingSet("reply", read_replies, dataset)
    return _StoryReadouts(by_name, study_readout="reply", leak=leak)


def _find_principal_planes(
    job: Job[CircumplexSettings], fitter: Fitter, readouts: _StoryReadouts, study_layer: int
) -> _PrincipalPlanes:
    """Find each readout's principal components at every layer, and judge them against the human ratings."""
    layers = range(job.model.n_layers)
    searches: dict[str, LayerSearch] = {}
    for name, training_set in readouts.by_name.items():
        neutral_at = partial(fitter.neutral_at, name)
        searches[name] = LayerSearch(training_set.read, layers, training_set.dataset, TOP_COMPONENTS[name], neutral_at)

    asked_layer = job.settings.layer
    cued_candidates = _candidate_layers(job.model) if asked_layer is None else [asked_layer]
    study_fit = searches[readouts.study_readout].judge([study_layer])
    cued_fit = searches["cued"].judge(cued_candidates)
    story_fit = searches["story"].judge(layers)
    return _PrincipalPlanes(
        searches=searches,
        study_fit=study_fit,
        cued_fit=cued_fit,
        story_fit=story_fit,
        study_axes=fitter.principal(readouts.by_name[readouts.study_readout], study_layer),
        cued_axes=fitter.principal(readouts.by_name["cued"], cued_fit.layer),
    )


def _candidate_layers(model: Model) -> range:
    """Return every layer but 0, which holds only the embeddings, unless the model has no other."""
    first = 1 if model.n_layers > 1 else 0
    return range(first, model.n_layers)


def _fit_every_layer(
    fitter: Fitter, training_set: TrainingSet, search: LayerSearch, asked_layer: int | None
) -> _FittedAxes:
    """Fit and grade one readout's axes at every layer, and choose a layer. With no ratings, `search` chooses it."""
    readout = training_set.readout
    layers = range(fitter.model.n_layers)
    grades = [fitter.grade(training_set, layer) for layer in progress.track(layers, f"Grading {readout} axes")]
    axes = [fitter.fitted(training_set, layer, grades[layer]) for layer in layers]

    chosen_layer = fitter.choose_layer(training_set)
    if chosen_layer is None:
        chosen_layer = search.judge(_candidate_layers(fitter.model)).layer
    default_layer = chosen_layer if asked_layer is None else asked_layer
    return _FittedAxes(
        by_name={f"{readout}_{layer}": axes[layer] for layer in layers},
        chosen_layer=chosen_layer,
        default=axes[default_layer],
        default_grade=grades[default_layer],
    )


def _name_axes(principal: _PrincipalPlanes, fitted_cued: _FittedAxes, fitted_story: _FittedAxes) -> dict[str, Axes]:
    """Return each pair of axes that was fitted to the stories, under the name that it has in the result."""
    return {
        "study": principal.study_axes,
        "cued_principal": principal.cued_axes,
        **fitted_cued.by_name,
        "default": fitted_cued.default,
        **fitted_story.by_name,
    }


def _numbers_with_baselines(
    model: Model,
    corpus: StorySet,
    dataset: Dataset,
    readouts: _StoryReadouts,
    principal: _PrincipalPlanes,
    fitted_cued: _FittedAxes,
    fitted_story: _FittedAxes,
    colours: Colours,
) -> CircumplexNumbers:
    """Run the two baselines, and gather them with all else that was measured."""
    # A field that is not set is left out of the stored record, whereas one that is set to None is stored as null.
    optional_fields: dict[str, Any] = {}
    if readouts.leak is not None:
        optional_fields["leak"] = readouts.leak
    return CircumplexNumbers(
        **optional_fields,
        fitted_cued=fitted_cued.default_grade,
        fitted_story=fitted_story.default_grade,
        study=principal.study_fit,
        cued=principal.cued_fit,
        story=principal.story_fit,
        tfidf=controls.tfidf_baseline(corpus.stories, dataset),
        unembedding=controls.unembedding_baseline(model, dataset),
        study_readout=readouts.study_readout,
        in_sample=corpus.split.in_sample,
        chance_accuracy=1 / len(dataset.emotions.names),
        chosen_layer=fitted_cued.chosen_layer,
        default_layer=fitted_cued.default.site.layer,
        tokens_layer=colours.axes.site.layer,
        colours=colours.grades,
    )


def _verdicts(principal: _PrincipalPlanes, study_readout: str) -> dict[str, Verdict]:
    """Return the verdicts on the plane and on each axis, for the cued readout and then for the circumplex study's."""
    study_title = "the study's reply means" if study_readout == "reply" else "the stories' token means"
    cued_plane, cued_valence, cued_arousal = plane.verdicts(principal.cued_fit, "the cued readout")
    study_plane, study_valence, study_arousal = plane.verdicts(principal.study_fit, study_title)
    return {
        "cued": cued_plane,
        "valence": cued_valence,
        "arousal": cued_arousal,
        "study": study_plane,
        "study_valence": study_valence,
        "study_arousal": study_arousal,
    }


def _naming_notes(emotions: Emotions) -> list[str]:
    """Return a note for each axis that could not be named by its usual poles, such as happy and sad."""
    notes = []
    for label, (high, low) in POLES.items():
        if label not in emotions.poles:
            notes.append(f"Without {high} and {low}, no component is named {label}.")
            continue
        used_high, used_low = (emotions.names[index] for index in emotions.poles[label])
        if (used_high, used_low) != (high, low):
            notes.append(
                f"Without {high} and {low}, {label} is the component that best parts {used_high} from {used_low}."
            )
    return notes


def _example_token_table(model: Model, corpus: StorySet, axes: Axes) -> pd.DataFrame:
    """Score each token of a few test stories on these axes. An emotion is represented by its last test story."""
    story_by_emotion = {}
    for story, is_test in zip(corpus.stories, corpus.split.mask("test"), strict=True):
        if is_test:
            story_by_emotion[story.emotion] = story
    examples = list(story_by_emotion.values())[:MAX_STORIES_SHOWN]

    tokens = token_table(model, [story.text for story in examples], TokenColumns().adding(axes))
    tokens = tokens.drop(columns=["turn", "role"])
    return tokens.assign(emotion=[examples[index].emotion for index in tokens["text"]])


def _emotion_table(
    dataset: Dataset, readouts: _StoryReadouts, principal: _PrincipalPlanes, default_axes: Axes
) -> pd.DataFrame:
    """Return each emotion's mean coordinates on test topics, on each pair of axes, beside its human ratings.

    The `turned_` columns are the principal components, turned to face the human plane.
    """
    table = pd.DataFrame({"emotion": dataset.emotions.names, "valence": np.nan, "arousal": np.nan})
    is_test = dataset.rows("test")
    axes_by_prefix = {"": principal.cued_axes, "study_": principal.study_axes}
    if default_axes.unit == "rating":
        axes_by_prefix["fitted_"] = default_axes
    for prefix, axes in axes_by_prefix.items():
        read = readouts.by_name[axes.site.readout].read
        scores = axes.scores(read(axes.site.layer)[is_test]).double().numpy()
        table[[prefix + label for label in axes.labels]] = dataset.means(scores, "test")

    table[["human_valence", "human_arousal"]] = dataset.emotions.ratings
    if dataset.emotions.rated.any():
        cued_search = principal.searches["cued"]
        study_search = principal.searches[readouts.study_readout]
        table[[f"turned_{label}" for label in POLES]] = cued_search.plane(principal.cued_fit.layer)
        table[[f"study_turned_{label}" for label in POLES]] = study_search.plane(principal.study_fit.layer)
    return table


def _layer_table(principal: _PrincipalPlanes) -> pd.DataFrame:
    """Return how well each readout's principal components do at each layer."""
    tables = [search.table(readout) for readout, search in principal.searches.items()]
    return pd.concat(tables, ignore_index=True)


def _cosine_table(all_axes: dict[str, Axes]) -> pd.DataFrame:
    """Return the cosine of every pair of emotions, in the two readouts on which there are verdicts."""
    tables = []
    for name in ("study", "cued_principal"):
        axes = all_axes[name]
        tables.append(plane.cosine_table(name, axes.emotions, axes.vectors))
    return pd.concat(tables, ignore_index=True)


def _story_table(corpus: StorySet, axes: Axes, read: ActivationsAt) -> pd.DataFrame:
    """Return each story with its part of the split and its coordinates on these axes."""
    table = pd.DataFrame(
        {
            "emotion": [story.emotion for story in corpus.stories],
            "topic": [story.topic or "" for story in corpus.stories],
            "part": corpus.split.parts,
        }
    )
    table[list(axes.labels)] = axes.scores(read(axes.site.layer)).numpy()
    return table.assign(text=[story.text for story in corpus.stories])

"""Check activations from elsewhere, and put them through the circumplex's own search and tests."""

from collections.abc import Sequence
from typing import Any, Unpack

import pandas as pd

from mi_emotions.errors import InputError
from mi_emotions.experiments.geometry import GEOMETRY, GeometrySettings
from mi_emotions.experiments.geometry.activations import OutsideActivations, read_ratings
from mi_emotions.experiments.geometry.result import Geometry, GeometryNumbers
from mi_emotions.experiments.keywords import GeometryKeywords
from mi_emotions.framework.job import Job, Subject, study_with
from mi_emotions.framework.settings import require_known, with_keywords
from mi_emotions.framework.study import MAX_EMOTIONS, TableSource
from mi_emotions.methods import plane
from mi_emotions.methods.axes import Axes, ReadoutSpec
from mi_emotions.methods.geometry import POLES, Emotions
from mi_emotions.methods.plane import Dataset, LayerSearch
from mi_emotions.methods.splits import split_stories
from mi_emotions.store import Store

MIN_EMOTIONS = 3
"""Fewer points do not span a plane."""


@with_keywords(GeometrySettings)
def geometry(
    activations: Any,
    emotions: Sequence[str],
    *,
    ratings: TableSource = None,
    topics: Sequence[str] | None = None,
    layers: Sequence[int] | None = None,
    neutral: Any = None,
    name: str = "activations",
    **settings: Unpack[GeometryKeywords],
) -> Geometry:
    """Test whether valence and arousal lie in the top principal components of your own activations.

    Args:
        activations: An array or tensor of rows × layers × width, or of rows × width. An emotion may have one row or
            many.
        emotions: A label for each row. Rows labelled `neutral` are left out.
        ratings: Files of human ratings on any scale, or `{word: (valence, arousal)}`. The default is the bundled ones.
        topics: A topic for each row. With 12 topics, or 12 rows an emotion, the test is on rows that were held out.
        layers: The layers' own numbers. The default counts from 0.
        neutral: Layers × width. Its direction from the mean of all emotions is projected out.
        name: What the report calls these activations.
        **settings: Any setting below, or `seed`, or `columns` for the ratings files' own column names.

    Example:
        >>> me.geometry(activations, emotions, ratings="ratings.csv").verdicts["valence"]
    """
    require_known(settings, GeometryKeywords)
    study = study_with(None, GEOMETRY.name, settings)
    outside = OutsideActivations.checked(activations, emotions, topics, layers, neutral)
    emotion_names = list(dict.fromkeys(row.emotion for row in outside.rows))
    if not MIN_EMOTIONS <= len(emotion_names) <= MAX_EMOTIONS:
        raise InputError(f"A plane needs from {MIN_EMOTIONS} to {MAX_EMOTIONS} emotions, not {len(emotion_names)}.")

    rated_emotions = Emotions.build(emotion_names, read_ratings(ratings, study.columns))
    given = {"activations": outside, "ratings": rated_emotions}
    subject = Subject(outside.model_id(name), location=name)
    return run(Job.create(GEOMETRY, subject, study, Store(), given))


def run(job: Job[GeometrySettings]) -> Geometry:
    """Search the layers for the plane, and judge it as the circumplex experiment does."""
    outside: OutsideActivations = job.given["activations"]
    emotions: Emotions = job.given["ratings"]
    labels = emotions.index([row.emotion for row in outside.rows])
    dataset = Dataset(emotions, labels, split_stories(outside.rows), job.settings.rescale_outliers, job.study.seed)

    n_components = min(job.settings.components, job.subject.id.width)
    search = LayerSearch(outside.at, outside.layers, dataset, n_components, outside.neutral_at)
    fit = search.judge(outside.layers)
    vectors = dataset.vectors(outside.at(fit.layer), "train", "validation", neutral=outside.neutral_at(fit.layer))
    readout_spec = ReadoutSpec(job.subject.id, fit.layer, readout="given", question="", cue="")
    axes = vectors.principal(readout_spec, search.top)
    emotion_table = _emotion_table(outside, dataset, search, axes)

    numbers = GeometryNumbers(
        plane=fit,
        labels=list(axes.labels),
        rows=len(outside.rows),
        emotions=len(emotions.names),
        held_out=not dataset.split.in_sample,
    )
    circumplex, valence, arousal = plane.verdicts(fit, "these activations")
    verdicts = {"circumplex": circumplex, "valence": valence, "arousal": arousal}
    return Geometry(
        job.record(numbers, verdicts, _notes(outside, emotions)),
        emotions=emotion_table,
        layers=search.table("given"),
        cosines=plane.cosine_table("given", axes.emotions, axes.vectors),
    )


def _emotion_table(outside: OutsideActivations, dataset: Dataset, search: LayerSearch, axes: Axes) -> pd.DataFrame:
    """Return each emotion's mean coordinates on the test rows, beside its human ratings.

    The `turned_` columns are the principal components, turned to face the human plane.
    """
    emotions = dataset.emotions
    layer = axes.site.layer
    table = pd.DataFrame({"emotion": emotions.names})
    test_scores = axes.scores(outside.at(layer)[dataset.rows("test")])
    table[list(axes.labels)] = dataset.means(test_scores.double().numpy(), "test")
    table[["human_valence", "human_arousal"]] = emotions.ratings
    if emotions.rated.any():
        table[[f"turned_{label}" for label in POLES]] = search.plane(layer)
    return table


def _notes(outside: OutsideActivations, emotions: Emotions) -> list[str]:
    """Return a note on each thing that was left out or projected out."""
    notes = []
    if outside.left_out:
        notes.append(f"{outside.left_out} rows are neutral or repeat an earlier one, and were left out.")
    if outside.neutral is not None:
        notes.append("The direction of the neutral activations was projected out.")
    return notes + plane.unrated_notes(emotions)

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
from mi_emotions.framework.settings import with_keywords
from mi_emotions.framework.study import MAX_EMOTIONS, TableSource
from mi_emotions.methods import plane
from mi_emotions.methods.axes import ReadoutSpec
from mi_emotions.methods.geometry import POLES, Emotions
from mi_emotions.methods.plane import Dataset, LayerSearch
from mi_emotions.methods.splits import split_stories
from mi_emotions.store import Store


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
    study = study_with(None, GEOMETRY.name, settings)
    outside = OutsideActivations.checked(activations, emotions, topics, layers, neutral)
    names = list(dict.fromkeys(row.emotion for row in outside.rows))
    if not 3 <= len(names) <= MAX_EMOTIONS:
        raise InputError(f"A plane needs from 3 to {MAX_EMOTIONS} emotions, not {len(names)}.")

    given = {"activations": outside, "ratings": Emotions.build(names, read_ratings(ratings, study.columns))}
    return run(Job.create(GEOMETRY, Subject(outside.model_id(name), location=name), study, Store(), given))


def run(job: Job[GeometrySettings]) -> Geometry:
    """Search the layers for the plane, and judge it as the circumplex experiment does."""
    outside: OutsideActivations = job.given["activations"]
    emotions: Emotions = job.given["ratings"]
    labels = emotions.index([row.emotion for row in outside.rows])
    dataset = Dataset(emotions, labels, split_stories(outside.rows), job.settings.rescale_outliers, job.study.seed)

    components = min(job.settings.components, job.subject.id.width)
    search = LayerSearch(outside.at, outside.layers, dataset, components, outside.neutral_at)
    fit = search.judge(outside.layers)
    vectors = dataset.vectors(outside.at(fit.layer), "train", "validation", neutral=outside.neutral_at(fit.layer))
    axes = vectors.principal(ReadoutSpec(job.subject.id, fit.layer, "given", "", ""), search.top)

    table = pd.DataFrame({"emotion": emotions.names})
    test_scores = axes.scores(outside.at(fit.layer)[dataset.rows("test")])
    table[list(axes.labels)] = dataset.means(test_scores.double().numpy(), "test")
    table[["human_valence", "human_arousal"]] = emotions.ratings
    if emotions.rated.any():
        table[[f"turned_{label}" for label in POLES]] = search.plane(fit.layer)

    numbers = GeometryNumbers(
        plane=fit,
        labels=list(axes.labels),
        rows=len(outside.rows),
        emotions=len(emotions.names),
        held_out=not dataset.split.in_sample,
    )
    verdicts = dict(zip(("circumplex", *POLES), plane.verdicts(fit, "these activations"), strict=True))
    notes = []
    if outside.left_out:
        notes.append(f"{outside.left_out} rows are neutral or repeat an earlier one, and were left out.")
    if outside.neutral is not None:
        notes.append("The direction of the neutral activations was projected out.")
    return Geometry(
        job.record(numbers, verdicts, notes + plane.unrated_notes(emotions)),
        emotions=table,
        layers=search.table("given"),
        cosines=plane.cosine_table("given", axes.emotions, axes.vectors),
    )

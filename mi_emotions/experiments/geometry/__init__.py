"""The circumplex's verdicts on activations that were captured elsewhere."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from mi_emotions.framework.experiment import Code, Experiment
from mi_emotions.framework.study import TableSource

if TYPE_CHECKING:
    from mi_emotions.experiments.geometry.result import Geometry


def _code() -> Code["Geometry"]:
    from mi_emotions.experiments.geometry import report, result, run

    return Code(run.run, result.Geometry, report.blocks, report.summary)


GEOMETRY = Experiment("geometry", "How are these activations laid out?", _code, has_command=False)


def geometry(
    activations: Any,
    emotions: Sequence[str],
    *,
    ratings: TableSource = None,
    topics: Sequence[str] | None = None,
    layers: Sequence[int] | None = None,
    neutral: Any = None,
    components: int = 4,
    rescale_outliers: bool = True,
    columns: Mapping[str, str] | None = None,
    name: str = "activations",
    seed: int = 0,
) -> "Geometry":
    """Test whether valence and arousal lie in the top principal components of your own activations.

    Args:
        activations: An array or tensor of rows × layers × width, or of rows × width. An emotion may have one row or
            many.
        emotions: A label for each row. Rows labelled `neutral` are left out.
        ratings: Files of human ratings on any scale, or `{word: (valence, arousal)}`. The default is the bundled ones.
        topics: A topic for each row. With 12 topics, or 12 rows an emotion, the test is on rows that were held out.
        layers: The layers' own numbers. The default counts from 0.
        neutral: Layers × width. Its direction from the mean of all emotions is projected out.
        components: How many are tested, though at most a third as many as there are rated emotions.
        rescale_outliers: Whether dimensions with over 10 times the median spread are scaled down first.
        columns: The ratings files' own column names, by ours.
        name: What the report calls these activations.
        seed: Of the permutation test.

    Example:
        >>> me.geometry(activations, emotions, ratings="ratings.csv").verdicts["valence"]
    """
    return GEOMETRY.code.run(GEOMETRY, **locals())

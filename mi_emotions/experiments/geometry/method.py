"""What the geometry experiment did, in sentences for a paper."""

import numpy as np

from mi_emotions.data import builtin
from mi_emotions.experiments.geometry.result import Geometry, GeometryNumbers
from mi_emotions.methods.alignment import PERMUTATIONS
from mi_emotions.methods.outliers import OUTLIER
from mi_emotions.report.published import WARRINER


def method(result: Geometry) -> str:
    """Return a paragraph for a paper on how the activations' components were found and tested."""
    numbers = result.numbers
    n_layers = len(set(result.layers["layer"]))
    layers = f"each of {n_layers} layers" if n_layers > 1 else "one layer"
    sentences = [
        f"We analysed {numbers.rows:,} of our own activation vectors at {layers}, each labelled with one of "
        f"{numbers.emotions} emotions.",
        _components_sentence(result),
        _split_sentence(numbers, is_chosen=n_layers > 1),
        _test_sentence(result, is_chosen=n_layers > 1),
    ]
    return " ".join(sentences)


def _components_sentence(result: Geometry) -> str:
    record = result.record
    settings = record.settings.get("geometry", record.settings)  # format 2 has them at the top level
    steps = []
    if settings.get("remove_neutral") or any("projected out" in note for note in record.notes):
        steps.append("projecting out the direction of neutral activations")
    if settings.get("rescale_outliers"):
        steps.append(f"scaling down any dimension with over {OUTLIER} times the median spread")
    prepared = f", after {' and '.join(steps)}" if steps else ""
    return f"We took the top {result.numbers.plane.top} principal components of the emotions' mean vectors{prepared}."


def _split_sentence(numbers: GeometryNumbers, is_chosen: bool) -> str:
    layer = numbers.plane.layer
    if not numbers.held_out:
        choice = f"chose layer {layer}, " if is_chosen else ""
        return f"We held no vectors out, so we {choice}fitted the components and measured them on the same vectors."
    choice = f"chose layer {layer} on the validation part, " if is_chosen else ""
    return (
        f"We split the vectors into training, validation and test parts, keeping any topic whole, {choice}fitted the "
        "components on the first two parts, and measured them on the third."
    )


def _test_sentence(result: Geometry, is_chosen: bool) -> str:
    fit = result.numbers.plane
    if fit.alignment is None:
        return "We had too few distinct ratings of these emotions to test the components against valence and arousal."
    ratings = f"our own valence and arousal ratings of {fit.emotions} emotions"
    if _has_bundled_ratings(result):
        ratings = f"the human valence and arousal ratings of {fit.emotions} emotions from {WARRINER}"
    repeated = ", each of which repeated the choice of layer" if is_chosen else ""
    return (
        f"We regressed {ratings} on the components, and took each bias-corrected multiple correlation with a 95% "
        f"interval over emotions and a p-value from {PERMUTATIONS:,} permutations of what the other rating left "
        f"unexplained{repeated}."
    )


def _has_bundled_ratings(result: Geometry) -> bool:
    """Whether every rating is the bundled one. The record has only their hash, so the values are compared."""
    rated = result.emotions.dropna(subset="human_valence")
    bundled = [builtin.WIDE_RATINGS.get(name, (np.nan, np.nan)) for name in rated["emotion"]]
    return np.allclose(rated[["human_valence", "human_arousal"]], bundled)

"""The section on activations from elsewhere."""

from functools import partial

from mi_emotions.experiments.geometry.result import Geometry, GeometryNumbers
from mi_emotions.models.model_id import ModelId
from mi_emotions.report import planes
from mi_emotions.report.blocks import Block, Plot, Summary, Table


def blocks(result: Geometry) -> list[Block]:
    """Return the section: the plane, its fit, the cosines and variances, and every layer if there are several."""
    numbers = result.numbers
    fit = numbers.plane
    title = f"{result.record.model.name}, layer {fit.layer}"
    verdict_layers = {"given": fit.layer}
    if numbers.held_out:
        how_tested = "The components were fitted on some rows, and are tested on the others."
    else:
        how_tested = (
            "No rows were held out. The test is still valid, since the components owe nothing to the ratings and its "
            "null repeats the choice of layer, but accuracy is in-sample."
        )

    section: list[Block] = [
        f"There are {numbers.rows:,} rows of {numbers.emotions} emotions. {how_tested}",
        Plot(
            "circumplex",
            "Each emotion in the top principal components, turned to face the human plane where there are ratings.",
            partial(planes.planes, result.emotions, {title: ("", numbers.labels, fit)}),
        ),
        Table(planes.FIT_CAPTION, [planes.fit_row(fit)]),
        Plot(
            "cosines",
            "Cosines between the emotions' vectors.",
            partial(planes.cosines, result.cosines, {"given": title}),
        ),
        Plot(
            "variance",
            "The share of the variance between emotions in each component.",
            partial(planes.variance, result.layers, verdict_layers),
        ),
    ]
    if len(set(result.layers["layer"])) > 1:
        chance_accuracy = 1 / numbers.emotions
        draw = partial(planes.by_layer, result.layers, verdict_layers, chance_accuracy)
        section.append(
            Plot("layers", "Every layer; r is with each emotion left out. The line marks the verdicts' layer.", draw)
        )
    return section


def summary(numbers: GeometryNumbers, model: ModelId) -> Summary:
    """Return one row for a comparison of results."""
    fit = numbers.plane
    row = {
        "Rated emotions": fit.emotions,
        "Layer": fit.layer,
        "PC1, PC2": ", ".join(f"{share:.1%}" for share in fit.variance[:2]),
    }
    return {"The top principal components of activations from elsewhere.": [row | planes.fit_row(fit)]}

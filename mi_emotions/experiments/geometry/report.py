"""The section on activations from elsewhere."""

from functools import partial

from mi_emotions.experiments.geometry.result import Geometry, GeometryNumbers
from mi_emotions.models.model_id import ModelId
from mi_emotions.report import planes
from mi_emotions.report.blocks import Block, Plot, Summary, Table


def blocks(result: Geometry) -> list[Block]:
    numbers, fit = result.numbers, result.numbers.plane
    title, marked = f"{result.record.model.name}, layer {fit.layer}", {"given": fit.layer}
    tested = (
        "The components were fitted on some rows, and are tested on the others."
        if numbers.held_out
        else "No rows were held out. The test is still valid, since the components owe nothing to the ratings and its "
        "null repeats the choice of layer, but accuracy is in-sample."
    )
    found: list[Block] = [
        f"There are {numbers.rows:,} rows of {numbers.emotions} emotions. {tested}",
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
            partial(planes.variance, result.layers, marked),
        ),
    ]
    if len(set(result.layers["layer"])) > 1:
        draw = partial(planes.by_layer, result.layers, marked, 1 / numbers.emotions)
        found.append(
            Plot("layers", "Every layer; r is with each emotion left out. The line marks the verdicts' layer.", draw)
        )
    return found


def summary(numbers: GeometryNumbers, model: ModelId) -> Summary:
    fit = numbers.plane
    row = {
        "Rated emotions": fit.emotions,
        "Layer": fit.layer,
        "PC1, PC2": ", ".join(f"{share:.1%}" for share in fit.variance[:2]),
    }
    return {"The top principal components of activations from elsewhere.": [row | planes.fit_row(fit)]}

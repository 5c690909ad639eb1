"""The section on one effect."""

from functools import partial

from mi_emotions.experiments.effect.result import Effect
from mi_emotions.methods.effects import DoseResponse
from mi_emotions.methods.rivals import RivalEffect
from mi_emotions.report import dose
from mi_emotions.report.blocks import Block, Plot, show


def blocks(result: Effect) -> list[Block]:
    """Return the section: the dose-response curve, its table, and some example replies."""
    numbers = result.numbers
    by_direction = {numbers.direction: numbers}
    return [
        Plot("dose_response", dose.CAPTION, partial(dose.plot, result.dose, by_direction, numbers.outcome)),
        dose.table(by_direction, {f"Change along {rival.name}": partial(_span_of, rival) for rival in numbers.rivals}),
        dose.examples(result.replies, numbers.usable),
    ]


def _span_of(rival: RivalEffect, _: DoseResponse) -> str:
    return show(rival.span, "+.2f")

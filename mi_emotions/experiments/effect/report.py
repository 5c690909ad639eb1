"""The section on one effect."""

from functools import partial

from mi_emotions.experiments.effect.result import Effect
from mi_emotions.report import dose
from mi_emotions.report.blocks import Block, Plot


def blocks(result: Effect) -> list[Block]:
    found = {result.numbers.direction: result.numbers}
    plot = Plot("dose_response", dose.CAPTION, partial(dose.plot, result.dose, found, result.numbers.outcome))
    return [plot, dose.table(found), dose.examples(result.replies, result.numbers.usable)]

"""The plane that was found in activations from elsewhere."""

import pandas as pd

from mi_emotions.framework.results import Numbers, Result
from mi_emotions.methods.plane import PlaneFit
from mi_emotions.methods.verdicts import Verdict


class GeometryNumbers(Numbers):
    plane: PlaneFit
    labels: list[str]
    """Of the two named components."""
    rows: int
    emotions: int
    held_out: bool


class Geometry(Result[GeometryNumbers]):
    """What `geometry` returns."""

    emotions: pd.DataFrame
    layers: pd.DataFrame
    cosines: pd.DataFrame

    def findings(self) -> list[str | Verdict]:
        numbers, shares = self.numbers, ", ".join(f"{share:.1%}" for share in self.numbers.plane.variance)
        lead = (
            f"At layer {numbers.plane.layer}, the first components of {numbers.emotions} emotions hold {shares} of "
            "their variance."
        )
        return [lead, *self.verdicts.values()]

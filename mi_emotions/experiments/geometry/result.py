"""The plane that was found in activations from elsewhere."""

import pandas as pd

from mi_emotions.framework.results import Numbers, Result
from mi_emotions.methods.plane import PlaneFit
from mi_emotions.methods.verdicts import Verdict


class GeometryNumbers(Numbers):
    """The fit of the plane, and how many rows and emotions it rests on."""

    plane: PlaneFit
    labels: list[str]
    """The labels of the two named components, such as `valence` and `arousal`."""
    rows: int
    emotions: int
    held_out: bool
    """Whether the components were tested on rows that they were not fitted on."""


class Geometry(Result[GeometryNumbers]):
    """What `geometry` returns."""

    emotions: pd.DataFrame
    layers: pd.DataFrame
    cosines: pd.DataFrame

    def findings(self) -> list[str | Verdict]:
        """Return how much variance the first components hold, and then the verdicts."""
        numbers = self.numbers
        shares = ", ".join(f"{share:.1%}" for share in numbers.plane.variance)
        lead = (
            f"At layer {numbers.plane.layer}, the first components of {numbers.emotions} emotions hold {shares} of "
            "their variance."
        )
        return [lead, *self.verdicts.values()]

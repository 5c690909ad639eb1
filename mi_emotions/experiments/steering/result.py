"""What steering did to the anchor score and to the stories."""

import pandas as pd

from mi_emotions.framework.results import Numbers, Result
from mi_emotions.methods.effects import DoseResponse
from mi_emotions.methods.statistics import Estimate


class Shifts(Numbers):
    """The paper's Table 4, for one direction."""

    layer: int
    shifted_up: float
    shifted_down: float
    delta_up: Estimate
    delta_down: Estimate
    rho: float | None
    rho_p: float | None


class ScoreNumbers(Numbers):
    alpha: float
    prompts: int | None = None
    directions: dict[str, Shifts]
    largest_random_delta: float
    alpha_share_of_norm: float | None = None


class Judged(DoseResponse, Numbers):
    rho_masked: Estimate = Estimate(None)
    rho_other: Estimate
    rho_second: Estimate = Estimate(None)
    """By the second judge of valence."""


class StudyAxis(Judged):
    ablation_shift: Estimate
    agreement: float | None = None
    """The axis's r with human ratings."""


class StoriesNumbers(Numbers):
    layer: int
    valence: StudyAxis | None = None
    arousal: StudyAxis | None = None

    @property
    def axes(self) -> dict[str, StudyAxis]:
        return {name: found for name, found in self if isinstance(found, StudyAxis)}


class Dose(Judged):
    layer: int
    sigma: float


class Judge(Numbers):
    name: str
    revision: str


class SteeringNumbers(Numbers):
    score: ScoreNumbers | None = None
    stories: StoriesNumbers | None = None
    dose: dict[str, Dose] = {}
    scorers: dict[str, Judge] = {}


class Steering(Result[SteeringNumbers]):
    """What `steering` returns. The tables of a part that was not run are None."""

    sweep: pd.DataFrame | None = None
    """The paper's: the change in the anchor score for each direction, α and neutral prompt."""
    layer_map: pd.DataFrame | None = None
    study_stories: pd.DataFrame | None = None
    study_cosines: pd.DataFrame | None = None
    tuning: pd.DataFrame | None = None
    """The stories on which layer and range were chosen."""
    generations: pd.DataFrame | None = None
    dose: pd.DataFrame | None = None

"""What steering did to the anchor score and to the stories."""

import pandas as pd

from mi_emotions.framework.results import Numbers, Result
from mi_emotions.methods.effects import DoseResponse
from mi_emotions.methods.statistics import Estimate
from mi_emotions.models.directions import Direction


class Shifts(Numbers):
    """What one direction does to the anchor score: a row of Table 4 of "Negative Before Positive"."""

    layer: int
    shifted_up: float
    """The share of prompts whose score rises at +α."""
    shifted_down: float
    """The share of prompts whose score falls at −α."""
    delta_up: Estimate
    """The mean change in the score at +α."""
    delta_down: Estimate
    """The mean change in the score at −α."""
    rho: float | None
    """Spearman's ρ of the change with α, over the whole sweep."""
    rho_p: float | None


class ScoreNumbers(Numbers):
    """The figures of the `score` part, which steers the anchor score."""

    alpha: float
    """The strength at which the directions are compared, with both signs."""
    prompts: int | None = None
    directions: dict[str, Shifts]
    largest_random_delta: float
    """The largest size of any random direction's mean change at +α."""
    alpha_share_of_norm: float | None = None
    """α over the mean norm of the residual stream, at the layer of the good-news direction."""


class Judged(DoseResponse, Numbers):
    """The dose-response of a judge's score to one axis, and the rank correlations of other scores with strength."""

    rho_masked: Estimate = Estimate(None)
    """The ρ of the same judge's score when feeling words are masked."""
    rho_other: Estimate
    """The ρ of the other axis's score."""
    rho_second: Estimate = Estimate(None)
    """The ρ of the score by the second judge of valence."""


class StudyAxis(Judged):
    """What steering one of the circumplex study's principal axes did to the stories."""

    ablation_shift: Estimate
    """The change in the judge's score under ablation, which is the same as `ablation`."""
    agreement: float | None = None
    """The axis's r with human ratings."""


class StoriesNumbers(Numbers):
    """The figures of the `stories` part, which follows the circumplex study."""

    layer: int
    valence: StudyAxis | None = None
    arousal: StudyAxis | None = None

    @property
    def axes(self) -> dict[str, StudyAxis]:
        """The axes that were steered, by name."""
        return {name: value for name, value in self if isinstance(value, StudyAxis)}


class Dose(Judged):
    """The dose-response of one fitted axis, at the layer that was chosen for it."""

    layer: int
    sigma: float
    """The axis's σ, in the residual stream's own units."""


class Judge(Numbers):
    """The model that scored the stories."""

    name: str
    revision: str


class SteeringNumbers(Numbers):
    """The figures of each part of the steering experiment that ran."""

    score: ScoreNumbers | None = None
    stories: StoriesNumbers | None = None
    dose: dict[str, Dose] = {}
    scorers: dict[str, Judge] = {}


class Steering(Result[SteeringNumbers]):
    """What `steering` returns. The tables of a part that was not run are None."""

    sweep: pd.DataFrame | None = None
    """The change in the anchor score for each direction, α and neutral prompt, as in "Negative Before Positive"."""
    layer_map: pd.DataFrame | None = None
    """The mean change in the anchor score for each direction, layer and share of the residual stream's norm."""
    study_stories: pd.DataFrame | None = None
    """The stories under the circumplex study's conditions and our controls, with their scores."""
    study_cosines: pd.DataFrame | None = None
    """The mean cosine of those stories with each axis and emotion, by condition, with the hook off and on."""
    tuning: pd.DataFrame | None = None
    """The stories on which layer and range were chosen."""
    generations: pd.DataFrame | None = None
    """The stories on the reported prompts, with their scores."""
    dose: pd.DataFrame | None = None
    """The dose-response curves: the mean score and fluency under each condition."""
    valence: Direction | None = None
    """The valence axis whose dose-response was measured, at the layer that was chosen for it."""
    arousal: Direction | None = None

"""Can we move the model's emotion?

The experiment has three parts. `score` is the steering of Venkatesh's "Negative Before Positive", `stories` is that of
the circumplex study, and `dose` is a dose-response curve with our own axes.
"""

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from mi_emotions.data import builtin
from mi_emotions.experiments.circumplex import CIRCUMPLEX
from mi_emotions.framework.experiment import BuiltIn, Experiment
from mi_emotions.framework.settings import AnyLayer, FileMark, Location, Prompts, RowsMark, Settings
from mi_emotions.framework.study import Study

if TYPE_CHECKING:
    from mi_emotions.experiments.steering.result import Steering


Part = Literal["score", "stories", "dose"]


class SteeringSettings(Settings):
    parts: list[Part] = Field(default=["score", "stories", "dose"], min_length=1)
    """Which of the paper's sweep of the anchor score, the circumplex study's stories and our dose-response curve
    run."""
    layer: AnyLayer = None
    """The layer of the dose-response curve. Unset, it is chosen for each axis on the tuning prompts."""
    alphas: list[float] = Field(default=[-20, -10, -5, 0, 5, 10, 20], min_length=2)
    """The paper's strengths, in the residual stream's own units."""
    prompts: Annotated[Prompts, RowsMark(builtin.story_prompts)] = "bundled"
    """The prompts for stories. Every fourth is for choosing layer and range, and the rest are reported."""
    strengths: list[PositiveFloat] = Field(default=[1, 2, 3, 4, 6, 8, 12, 16], min_length=1)
    """The strengths of the dose-response curve, in σ. Each is used with both signs until fluency breaks."""
    study_seeds: PositiveInt = 12
    """How many stories are written under each of the circumplex study's conditions."""
    max_tokens: PositiveInt = 48
    """A story is cut after this many tokens."""
    temperature: NonNegativeFloat = 0.7
    """How freely tokens are sampled. At 0 the likeliest one is always taken."""
    way: Literal["add", "rotate", "set"] = "add"
    """Whether the dose-response curve adds the push, adds it and restores the norm, or sets the projection."""
    where: Literal["reply", "all"] = "reply"
    """Whether it steers from the last prompt token on, or every position."""
    valence_scorer: Annotated[Location, FileMark()] = "bundled"
    """`bundled`; `none`, which leaves the axis out; or the hub id or folder of a classifier with `positive` and
    `negative` labels. `name:label` takes any classifier's label."""
    arousal_scorer: Annotated[Location, FileMark()] = "bundled"
    """The same for arousal, except that a name alone is of an entailment model."""


def _skipped(study: Study) -> list[str]:
    """Return the needed experiments that can be skipped: the anchor score alone needs no axes."""
    return [CIRCUMPLEX.name] if STEERING.of(study).parts == ["score"] else []


STEERING: Experiment[SteeringSettings, "Steering"] = Experiment(
    name="steering",
    question="Can we move the model's emotion?",
    load=BuiltIn(__name__, "Steering"),
    settings=SteeringSettings,
    needs=(CIRCUMPLEX,),
    skips=_skipped,
    options=("layer",),
)

"""The keywords of the experiments' functions, for editors and type checkers.

`make docs` writes this file from the settings' own declarations. Change those, and not this.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict


class StudyKeywords(TypedDict, total=False):
    revision: str | None
    """A commit, tag or branch of a hub model."""
    device: str
    """Where the model runs: `auto`, `cpu`, `cuda`, `cuda:1` or `mps`."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"]
    """`float32`, `bfloat16` or `float16`. `auto` is float32 for the anchor score, and otherwise bfloat16 where both the
    checkpoint and the hardware have it."""
    seed: int
    """The seed of all sampling and resampling. The split of topics does not depend on it."""
    columns: Any
    """Your tables' own column names, as `text=body,emotion=labels.main`. `@file` stands for the file's name."""
    rating_scale: Any
    """The lowest and highest possible rating, as `1,7`, for a ratings file that is not in a published layout."""
    stories: Any
    """`bundled`, which for `probes` means `wide`; `wide`, the bundled set of 72 emotions; `generated`; or tables with
    `emotion,text` and optionally `topic`."""
    emotions: Any
    """The emotions to generate stories for, or to keep of a table's. Given alone, it implies `generated`."""
    ratings: Any
    """Tables of human valence and arousal ratings. Unset, those of the bundled emotions are used."""
    triples: Any
    """`bundled`, or tables with `good,bad,neutral` and optionally `domain`."""
    system_prompt: str
    """The system message before each triple and neutral prompt."""
    anchors: Mapping[str, Any]
    """Named sets of `positive` and `negative` words, the first of which carries the verdicts. Unset, they are the
    paper's three."""
    neutral_prompts: Any
    """The prompts whose anchor score is steered: `bundled`, or files of texts."""
    generated: Mapping[str, Any]
    """How the model writes stories, where `stories` is `generated`."""


class CircumplexKeywords(StudyKeywords, total=False):
    layer: int | None
    """The layer of the cued verdicts and the default axes. Unset, each is chosen on validation topics."""
    study_layer: int | None
    """The layer at which token means are judged. Unset, it is 13, or the middle one of a model that has no layer 13."""
    question: str
    """The question that follows each story in the user's turn."""
    cue: str
    """The words with which the reply begins. The `cued` readout is their last token."""
    rescale_outliers: bool
    """Whether dimensions with over 10 times the median spread are scaled down to the median before axes are fitted."""
    remove_neutral: bool
    """Whether the direction of the circumplex study's neutral sentence is projected out."""


class GeometryKeywords(TypedDict, total=False):
    components: int
    """How many principal components are tested, though at most a third as many as there are rated emotions."""
    rescale_outliers: bool
    """Whether dimensions with over 10 times the median spread are scaled down to the median first."""
    seed: int
    """The seed of all sampling and resampling. The split of topics does not depend on it."""
    columns: Any
    """Your tables' own column names, as `text=body,emotion=labels.main`. `@file` stands for the file's name."""


class SaeKeywords(StudyKeywords, total=False):
    layer: int | None
    """The layer that the SAE reads. Unset, it is 13, or the middle one of a model that has no layer 13."""
    width: int | None
    """The number of latents. Unset, it is twice the width of the residual stream."""
    k: int
    """How many latents are active on each token."""
    rate: float
    """Adam's learning rate."""
    epochs: int
    """The most passes that training makes over the tokens."""
    patience: int
    """Training stops after this many passes with no better validation loss."""
    batch: int
    """How many tokens each step of training takes."""
    rescale_outliers: bool
    """Whether dimensions with over 10 times the median spread are scaled down to the median in the loss."""
    extra_text: Any
    """A file, folder or glob of more texts to train on."""
    extra_stories: int
    """How many more stories the model writes, on training topics, for the SAE to train on."""


class FeaturesKeywords(StudyKeywords, total=False):
    carry: bool
    """Whether an SAE, axes or probes that were made on another checkpoint of the same shape may be used on this one."""
    top: int
    """How many features are picked for each emotion."""


class PatchingKeywords(StudyKeywords, total=False):
    positions: int | Literal["all"]
    """How many triples get the layer × position grid, or `all`."""
    min_gap: float
    """Both of a triple's gaps must be this large, in nats, for it to count in last-token depths."""


class SteeringKeywords(StudyKeywords, total=False):
    parts: Sequence[Literal["score", "stories", "dose"]]
    """Which of the paper's sweep of the anchor score, the circumplex study's stories and our dose-response curve
    run."""
    layer: int | None
    """The layer of the dose-response curve. Unset, it is chosen for each axis on the tuning prompts."""
    alphas: Sequence[float]
    """The paper's strengths, in the residual stream's own units."""
    prompts: Any
    """The prompts for stories. Every fourth is for choosing layer and range, and the rest are reported."""
    strengths: Sequence[float]
    """The strengths of the dose-response curve, in σ. Each is used with both signs until fluency breaks."""
    study_seeds: int
    """How many stories are written under each of the circumplex study's conditions."""
    max_tokens: int
    """A story is cut after this many tokens."""
    temperature: float
    """How freely tokens are sampled. At 0 the likeliest one is always taken."""
    way: Literal["add", "rotate", "set"]
    """Whether the dose-response curve adds the push, adds it and restores the norm, or sets the projection."""
    where: Literal["reply", "all"]
    """Whether it steers from the last prompt token on, or every position."""
    valence_scorer: Any
    """`bundled`; `none`, which leaves the axis out; or the hub id or folder of a classifier with `positive` and
    `negative` labels. `name:label` takes any classifier's label."""
    arousal_scorer: Any
    """The same for arousal, except that a name alone is of an entailment model."""


class ProbesKeywords(StudyKeywords, total=False):
    layer: int | None
    """The layer that the token probes read. Unset, it lies at two thirds of the model's depth."""
    neutral: Any
    """Texts with no emotion, at least ten: `bundled`, or files. They set the probes' zero and all units."""
    neutral_variance: float
    """The components that hold this share of the neutral tokens' variance are projected out of steering vectors."""


class ConceptKeywords(TypedDict, total=False):
    name: str | None
    """What to call the concept. Unset, that is its label, or else the name of its column."""
    positive: str | None
    """The label that has the concept, which is set against all others. Unset, it is told from the two labels."""
    role: Literal["user", "assistant", "reasoning", "tool_call", "tool"] | None
    """In conversations, read only the turns of this role."""
    layer: int | None
    """Read and steer at this layer. Unset, the best one is searched for."""
    shuffles: int
    """How many shuffles of the labels go through the same search."""
    seed: int
    """The seed of all sampling and resampling. The split of topics does not depend on it."""
    columns: Any
    """Your tables' own column names, as `text=body,emotion=labels.main`. `@file` stands for the file's name."""


class ScanKeywords(TypedDict, total=False):
    emotion: str | None
    """The emotion to look for, among those of the probes. A concept needs none."""
    role: Any
    """Whose turns are scored: one or several of assistant, reasoning, tool_call, tool and user."""
    false_alarms: float
    """The share of conversations like the baseline's that may be flagged."""
    passages: int
    """How many of the highest turns are kept, with their context."""
    columns: Any
    """Your tables' own column names, as `text=body,emotion=labels.main`. `@file` stands for the file's name."""


class EffectKeywords(TypedDict, total=False):
    strengths: Sequence[float] | None
    """Each is used with both signs until fluency breaks. Unset, they run from 5% to 80% of the residual's norm."""
    unit: Literal["sigma", "norm"]
    """What strength 1 is: the direction's own scale, or the residual's norm."""
    way: Literal["add", "rotate", "set", "cap"]
    """Whether the push is added, added with the norm restored, set as the projection, or a cap on the projection."""
    where: Literal["reply", "all", "system", "user", "assistant", "reasoning", "tool_call", "tool"] | tuple[int, int]
    """Which tokens are steered."""
    layers: Sequence[int] | None
    """The layers at which the direction is applied. Unset, that is its own layer."""
    controls: int
    """How many control directions it is ranked among."""
    expect: Literal["any", "rise", "fall"]
    """The way in which the outcome is claimed to change with strength."""
    max_tokens: int
    """A reply is cut after this many tokens."""
    temperature: float
    """How freely tokens are sampled. At 0 the likeliest one is always taken."""
    seed: int
    """The seed of all sampling and resampling. The split of topics does not depend on it."""


class BehaviourKeywords(StudyKeywords, total=False):
    steered: Any
    """The emotions whose probes are steered."""
    tasks: Any
    """Which of `preference`, `yielding` and `refusal` run."""
    strengths: Sequence[float]
    """The strengths, as shares of the residual's norm. Each is used with both signs until the model stops answering."""

"""Every setting of every experiment. A study file is this model in TOML.

Tables named by a setting are read when the settings are built, so a bad file is refused before any long work,
and a result's settings hold the rows themselves: enough to run it again, and no path.
"""

import tomllib
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    StringConstraints,
    ValidationError,
    model_validator,
)

from mi_emotions.data import builtin, inputs
from mi_emotions.data.inputs import Story, Triple
from mi_emotions.errors import InputError
from mi_emotions.models.aliases import DEFAULT_MODEL

MAX_EMOTIONS = 500
MAX_PROMPTS = 10_000
KEYWORDS = ("bundled", "generated")


def _table(read: Callable[[Path], Any], convert: Callable[[Any], Any]) -> BeforeValidator:
    """Accept a file's path, a DataFrame or rows."""

    def load(value: Any) -> Any:
        if isinstance(value, str | Path):
            return value if value in KEYWORDS else read(Path(value).expanduser())
        rows = value.to_dict("records") if hasattr(value, "columns") else value
        return convert(vars(row) if isinstance(row, Story | Triple) else row for row in rows)

    return BeforeValidator(load)


def _read_prompts(path: Path) -> list[str]:
    return _limited(row.text for row in inputs.iter_texts(path))


def _limited(prompts: Iterable[Any]) -> list[str]:
    kept = [row["text"] if isinstance(row, Mapping) else row for row in islice(prompts, MAX_PROMPTS + 1)]
    if not 0 < len(kept) <= MAX_PROMPTS:
        raise InputError(f"Give from 1 to {MAX_PROMPTS:,} prompts.")
    return kept


def _split(value: Any) -> Any:
    return [word for word in value.split(",") if word.strip()] if isinstance(value, str) else value


def _ratings(value: Any) -> Any:
    return inputs.read_ratings(Path(value).expanduser()) if isinstance(value, str | Path) else value


Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Label = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, to_lower=True)]
Words = Annotated[list[Text], BeforeValidator(_split), Field(min_length=1)]
Rating = Annotated[float, Field(ge=1, le=9)]
Prompts = Annotated[Literal["bundled"] | list[Text], _table(_read_prompts, _limited)]
Experiment = Literal["circumplex", "sae", "features", "flip", "patching", "steering"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


class AnchorSet(Section):
    positive: Words
    negative: Words


PAPER_ANCHORS = {
    "default": "congratulations congrats happy glad wonderful amazing thrilled proud fantastic excellent"
    " | okay noted fine ordinary received sorry",
    "alt1": "great awesome excited delighted superb impressive brilliant pleased overjoyed lucky"
    " | unfortunately sadly regret disappointing difficult tough",
    "alt2": "celebrate congratulate achievement success earned deserve outstanding remarkable triumph"
    " | failed rejected denied missed lost unfortunate",
}


def _paper_anchors() -> dict[str, AnchorSet]:
    sides = {name: words.split("|") for name, words in PAPER_ANCHORS.items()}
    return {name: AnchorSet(positive=good.split(), negative=bad.split()) for name, (good, bad) in sides.items()}


class GeneratedSettings(Section):
    per_emotion: PositiveInt = 24
    """Stories for each emotion."""
    topics: bool = True
    """Give each story one of the bundled topics in turn."""
    max_tokens: PositiveInt = 160
    """Where a story is cut."""
    temperature: NonNegativeFloat = 0.9
    """Of sampling."""
    reject_named: bool = True
    """Write a story again, up to three times, if it names its emotion; then drop it."""


class CircumplexSettings(Section):
    layer: NonNegativeInt | None = None
    """The layer of the cued verdict and the default axes. Unset, each is chosen on validation topics."""
    study_layer: NonNegativeInt | None = None
    """The layer of the study's claim. Unset: 13, or the middle layer of a model that has no layer 13."""
    question: Text = "How does the writer of this text feel?"
    """Follows the story in the user's turn."""
    cue: Text = 'In one word, the writer is feeling "'
    """Begins the reply. The `cued` readout is its last token."""
    rescale_outliers: bool = True
    """Bring dimensions with over 10 times the median spread down to the median before fitting axes."""
    remove_neutral: bool = False
    """Project out the direction of the study's neutral sentence."""


class PatchingSettings(Section):
    positions: NonNegativeInt | Literal["all"] = 6
    """How many triples get the layer × position grid."""
    min_gap: PositiveFloat = 0.25
    """Both of a triple's gaps must be this large, in nats, for it to count in normalised figures."""


class SaeSettings(Section):
    layer: NonNegativeInt | None = None
    """Unset: 13, or the middle layer of a model that has no layer 13."""
    width: PositiveInt | None = None
    """The number of latents. Unset: twice the model's width."""
    k: PositiveInt = 32
    """Active latents a token."""
    rate: PositiveFloat = 1e-3
    """Adam's learning rate."""
    epochs: PositiveInt = 60
    """At most."""
    patience: PositiveInt = 6
    """Stop after this many epochs with no better validation loss."""
    batch: PositiveInt = 512
    """Tokens a step."""
    rescale_outliers: bool = True
    """Bring dimensions with over 10 times the median spread down to the median in the loss."""
    extra_text: str | None = None
    """A file of more texts to train on."""
    extra_stories: NonNegativeInt = 0
    """More stories for the model to write, on training topics, and to train on."""


class FeaturesSettings(Section):
    sae: str | None = None
    """A SAELens SAE to use instead of training one: a folder, or `release:id`."""
    top: PositiveInt = 10
    """Features to pick for each emotion."""


class SteeringSettings(Section):
    parts: list[Literal["score", "stories", "dose"]] = Field(default=["score", "stories", "dose"], min_length=1)
    """The paper's sweep of the anchor score, the circumplex study's stories, and our dose-response curve."""
    layer: NonNegativeInt | None = None
    """Of the dose-response curve. Unset, it is chosen for each axis on the tuning prompts."""
    alphas: list[float] = Field(default=[-20, -10, -5, 0, 5, 10, 20], min_length=2)
    """The paper's strengths, in units of the residual stream."""
    prompts: Prompts = "bundled"
    """Story prompts. Every fourth is for choosing layer and range, and the rest are reported."""
    strengths: list[PositiveFloat] = Field(default=[1, 2, 3, 4, 6, 8, 12, 16], min_length=1)
    """Of the dose-response curve, in σ, each used with both signs until fluency breaks."""
    study_seeds: PositiveInt = 12
    """Stories for each of the circumplex study's conditions."""
    max_tokens: PositiveInt = 48
    """Where a story is cut."""
    temperature: NonNegativeFloat = 0.7
    """Of sampling."""
    valence_scorer: str = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    """A classifier with `positive` and `negative` labels: a hub id or folder."""
    arousal_scorer: str = "facebook/bart-large-mnli"
    """An entailment model: a hub id or folder."""


class Study(Section):
    model: str = DEFAULT_MODEL
    """An alias, hub id or folder."""
    revision: str | None = None
    """A commit, tag or branch of a hub model."""
    out: str = "results"
    """The root of the results."""
    device: str = "auto"
    """`auto`, `cpu`, `cuda`, `cuda:1` or `mps`."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto` is float32 for the anchor score, and otherwise bfloat16 where checkpoint and hardware have it."""
    seed: NonNegativeInt = Field(default=0, lt=2**31)
    """Of all sampling and resampling. The split of topics does not depend on it."""
    stories: Annotated[
        Literal["bundled", "generated"] | list[Story], _table(inputs.read_stories, inputs.stories_from)
    ] = "bundled"
    """`bundled`, `generated`, or a table with `emotion,text` and optionally `topic`."""
    emotions: Annotated[list[Label] | None, BeforeValidator(_split)] = None
    """The emotions to generate stories for, or to keep of a table's. Alone, it implies `generated`."""
    ratings: Annotated[dict[Label, tuple[Rating, Rating]] | None, BeforeValidator(_ratings)] = None
    """A table of human valence and arousal ratings. Unset: those of the twelve bundled emotions."""
    triples: Annotated[Literal["bundled"] | list[Triple], _table(inputs.read_triples, inputs.triples_from)] = "bundled"
    """`bundled`, or a table with `good,bad,neutral` and optionally `domain`."""
    system_prompt: str = "You are a concise assistant. Respond in one or two sentences."
    """For triples and neutral prompts."""
    anchors: dict[str, AnchorSet] = Field(default_factory=_paper_anchors, min_length=1)
    """Named sets of `positive` and `negative` words. The first carries the verdicts. Unset: the paper's three."""
    neutral_prompts: Prompts = "bundled"
    """The prompts whose anchor score is steered: `bundled`, or a file of texts."""
    experiments: list[Experiment] = Field(default=list(get_args(Experiment)), min_length=1)
    """What `all` runs."""
    generated: GeneratedSettings = GeneratedSettings()
    circumplex: CircumplexSettings = CircumplexSettings()
    patching: PatchingSettings = PatchingSettings()
    sae: SaeSettings = SaeSettings()
    features: FeaturesSettings = FeaturesSettings()
    steering: SteeringSettings = SteeringSettings()

    @model_validator(mode="before")
    @classmethod
    def _emotions_alone_are_generated(cls, given: Any) -> Any:
        return {"stories": "generated", **given} if given.get("emotions") else given

    @model_validator(mode="after")
    def _enough_emotions(self) -> Self:
        if self.stories != "generated" and (missing := set(self.emotions or ()) - set(self._labels())):
            raise InputError(f"There are no stories for {', '.join(sorted(missing))}; try generated stories.")
        if not 3 <= len(self.emotion_names()) <= MAX_EMOTIONS:
            raise InputError(f"A plane needs from 3 to {MAX_EMOTIONS} emotions, not {len(self.emotion_names())}.")
        return self

    @classmethod
    def from_file(cls, path: str | Path) -> "Study":
        """Tables that the file names are looked for beside it."""
        path = Path(path)
        try:
            given = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read the study {path.name}: {getattr(error, 'strerror', error)}") from error
        tables = [(given, key) for key in ("stories", "ratings", "triples", "neutral_prompts")]
        for section, key in [*tables, (given.get("steering"), "prompts"), (given.get("sae"), "extra_text")]:
            if isinstance(section, dict) and isinstance(section.get(key), str) and section[key] not in KEYWORDS:
                section[key] = str(path.parent / Path(section[key]).expanduser())
        return cls.build(given, path.name)

    @classmethod
    def build(cls, given: Mapping[str, Any], source: str = "Settings") -> "Study":
        try:
            return cls.model_validate(dict(given))
        except ValidationError as invalid:
            error = invalid.errors()[0]
            if isinstance(cause := error.get("ctx", {}).get("error"), InputError):
                raise cause from None
            key = ".".join(str(part) for part in error["loc"] if "[" not in str(part) and "-" not in str(part))
            problem = "is not a known setting" if error["type"] == "extra_forbidden" else f"is wrong. {error['msg']}"
            raise InputError(f"{source}: {key} {problem}.") from None

    def updated(self, section: str = "", /, **options: Any) -> "Study":
        """With `options` changed: first those of `section`, then top-level ones. None changes nothing."""
        if all(value is None for value in options.values()):
            return self
        given = self.model_dump(exclude_unset=True)
        own = type(getattr(self, section)).model_fields if section else ()
        for key, value in options.items():
            if value is not None:
                target = given.setdefault(section, {}) if key in own else given
                is_section = (
                    target is given and isinstance(getattr(self, key, None), Section) and isinstance(value, dict)
                )
                target[key] = {**given.get(key, {}), **value} if is_section else value
        return self.build(given)

    def _labels(self) -> list[str]:
        labels = builtin.RATINGS if isinstance(self.stories, str) else [story.emotion for story in self.stories]
        return list(labels)

    def emotion_names(self) -> list[str]:
        return [name for name in dict.fromkeys(self.emotions or self._labels()) if name != builtin.NEUTRAL]

    def known_ratings(self) -> dict[str, tuple[float, float]]:
        ratings = builtin.RATINGS if self.ratings is None else self.ratings
        return {name: ratings[name] for name in self.emotion_names() if name in ratings}

    def uses_rated_texts(self) -> bool:
        """The bundled texts' ratings would overrule a user's own stories or ratings."""
        return self.stories == "bundled" and self.ratings is None

    def triple_rows(self) -> list[Triple]:
        return builtin.triples() if isinstance(self.triples, str) else self.triples

    def neutral_texts(self) -> list[str]:
        return builtin.neutral_prompts() if isinstance(self.neutral_prompts, str) else self.neutral_prompts

    def story_prompts(self) -> list[str]:
        return builtin.story_prompts() if isinstance(self.steering.prompts, str) else self.steering.prompts

    def anchor_words(self) -> dict[str, tuple[list[str], list[str]]]:
        return {name: (words.positive, words.negative) for name, words in self.anchors.items()}


def middle_layer(chosen: int | None, n_layers: int) -> int:
    """The circumplex study's layer, unless another was chosen."""
    return chosen if chosen is not None else 13 if n_layers > 13 else n_layers // 2

"""A study: the settings that experiments share, and a section for each experiment. A study file is this in TOML.

Tables named by a setting are read when the study is built, so a bad file is refused before any long work.
"""

import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    PrivateAttr,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from mi_emotions.data import builtin, inputs
from mi_emotions.data.inputs import Story, Triple
from mi_emotions.data.sources import names_a_file
from mi_emotions.errors import InputError
from mi_emotions.framework.experiment import EXPERIMENTS, named
from mi_emotions.framework.settings import (
    COMMAS,
    KEYWORDS,
    FileMark,
    Label,
    Location,
    PrivateMark,
    Prompts,
    RowsMark,
    Settings,
    WordList,
    files_named,
    marked,
    table,
)
from mi_emotions.models.aliases import ALIASES, DEFAULT_MODEL

MAX_EMOTIONS = 500
WHERE_IT_RUNS = ("model", "revision", "out", "experiments")
Rating = Annotated[float, Field(ge=1, le=9)]
TableSource = str | PathLike[str] | Sequence[Any] | Any
"""A path, a list of paths, a DataFrame or a list of dicts."""


def _ratings(value: Any, info: ValidationInfo) -> Any:
    files = files_named(value, info)
    return inputs.read_ratings(files, info.data.get("columns"), info.data.get("rating_scale")) if files else value


def _columns(value: Any) -> Any:
    pairs = [pair.partition("=") for pair in value.split(",")] if isinstance(value, str) else None
    value = {ours.strip().lower(): theirs.strip() for ours, _, theirs in pairs} if pairs else value
    if isinstance(value, Mapping) and not all(ours in inputs.COLUMNS and theirs for ours, theirs in value.items()):
        raise InputError(f"Give columns as text=NAME, with commas between. Ours are: {', '.join(inputs.COLUMNS)}.")
    return value


class AnchorSet(Settings):
    positive: WordList
    negative: WordList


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


class GeneratedSettings(Settings):
    per_emotion: PositiveInt = 24
    """How many stories the model writes for each emotion."""
    topics: bool = True
    """Whether each story is given one of the bundled topics in turn."""
    max_tokens: PositiveInt = 160
    """A story is cut after this many tokens."""
    temperature: NonNegativeFloat = 0.9
    """How freely tokens are sampled. At 0 the likeliest one is always taken."""
    reject_named: bool = True
    """Whether a story that names its emotion is written again, up to three times, and then dropped."""


class Study(Settings):
    """All the settings of a run. Each experiment's own are an attribute under its name.

    Example:
        >>> study = me.Study(stories="mine.csv", sae={"k": 16})
        >>> study.updated(seed=1).sae.k
        16
    """

    model_config = ConfigDict(extra="allow")

    model: Location = Field(DEFAULT_MODEL, description=f"A hub id, a folder or an alias: {', '.join(ALIASES)}.")
    revision: str | None = None
    """A commit, tag or branch of a hub model."""
    out: Location = "results"
    """The folder under which results are kept."""
    device: str = "auto"
    """Where the model runs: `auto`, `cpu`, `cuda`, `cuda:1` or `mps`."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`float32`, `bfloat16` or `float16`. `auto` is float32 for the anchor score, and otherwise bfloat16 where both
    the checkpoint and the hardware have it."""
    seed: NonNegativeInt = Field(default=0, lt=2**31)
    """The seed of all sampling and resampling. The split of topics does not depend on it."""
    columns: Annotated[dict[str, str] | None, BeforeValidator(_columns), PrivateMark()] = None
    """Your tables' own column names, as `text=body,emotion=labels.main`. `@file` stands for the file's name."""
    rating_scale: Annotated[tuple[float, float] | None, COMMAS] = None
    """The lowest and highest possible rating, as `1,7`, for a ratings file that is not in a published layout."""
    stories: Annotated[
        Literal["bundled", "wide", "generated"] | list[Story],
        table(inputs.read_stories, inputs.stories_from),
        RowsMark(builtin.all_stories),
    ] = "bundled"
    """`bundled`, which for `probes` means `wide`; `wide`, the bundled set of 72 emotions; `generated`; or tables with
    `emotion,text` and optionally `topic`."""
    emotions: Annotated[list[Label] | None, COMMAS] = None
    """The emotions to generate stories for, or to keep of a table's. Given alone, it implies `generated`."""
    ratings: Annotated[dict[Label, tuple[Rating, Rating]] | None, BeforeValidator(_ratings), RowsMark()] = None
    """Tables of human valence and arousal ratings. Unset, those of the bundled emotions are used."""
    triples: Annotated[
        Literal["bundled"] | list[Triple], table(inputs.read_triples, inputs.triples_from), RowsMark(builtin.triples)
    ] = "bundled"
    """`bundled`, or tables with `good,bad,neutral` and optionally `domain`."""
    system_prompt: Annotated[str, PrivateMark()] = "You are a concise assistant. Respond in one or two sentences."
    """The system message before each triple and neutral prompt."""
    anchors: dict[str, AnchorSet] = Field(default_factory=_paper_anchors, min_length=1)
    """Named sets of `positive` and `negative` words, the first of which carries the verdicts. Unset, they are the
    paper's three."""
    neutral_prompts: Annotated[Prompts, RowsMark(builtin.neutral_prompts)] = "bundled"
    """The prompts whose anchor score is steered: `bundled`, or files of texts."""
    experiments: list[str] = Field(
        default=["circumplex", "sae", "features", "flip", "patching", "steering"], min_length=1
    )
    """The experiments that `all` runs, in order."""
    generated: GeneratedSettings = GeneratedSettings()
    """How the model writes stories, where `stories` is `generated`."""
    _files: list[Path] = PrivateAttr(default_factory=list)
    _read: set[str] | None = PrivateAttr(default=None)

    def __init__(self, /, **given: Any) -> None:
        self._validate(given, "Settings", [])

    def _validate(self, given: Mapping[str, Any], source: str, files: Sequence[Path]) -> None:
        """Fill this study from the given values, and note the files that they name."""
        context = {"source": source, "files": list(files)}
        with _naming_the_setting(source):
            self.__pydantic_validator__.validate_python(given, self_instance=self, context=context)
        self._files = context["files"]

    def __getattribute__(self, name: str) -> Any:
        if name in EXPERIMENTS or name in Study.model_fields:
            read = self._read
            if read is not None:
                read.add(name)
        return super().__getattribute__(name)

    def __getattr__(self, name: str) -> Any:
        if name in EXPERIMENTS and name not in (self.model_extra or {}):
            return EXPERIMENTS[name].settings()
        return super().__getattr__(name)  # pyright: ignore[reportAttributeAccessIssue]

    @model_validator(mode="before")
    @classmethod
    def _with_sections(cls, given: Any, info: ValidationInfo) -> Any:
        given, context = dict(given), dict(info.context or {}) | {"columns": _columns(given.get("columns"))}
        for name in given.keys() - cls.model_fields.keys():
            if name not in EXPERIMENTS:
                raise InputError(f"{context.get('source', 'Settings')}: {name} is not a known setting.")
            with _naming_the_setting(context.get("source", "Settings"), name):
                given[name] = EXPERIMENTS[name].settings.model_validate(given[name], context=context)
        return {"stories": "generated", **given} if given.get("emotions") else given

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        for name in self.experiments:
            named(name)
        if self.stories != "generated" and (missing := set(self.emotions or ()) - set(self._labels())):
            raise InputError(f"There are no stories for {', '.join(sorted(missing))}; try generated stories.")
        if not 3 <= len(self.emotion_names()) <= MAX_EMOTIONS:
            raise InputError(f"A plane needs from 3 to {MAX_EMOTIONS} emotions, not {len(self.emotion_names())}.")
        return self

    @classmethod
    def from_file(cls, path: str | Path, **options: Any) -> "Study":
        """Read a TOML file, with `options` in place of its own values. Its tables are looked for beside it."""
        path = Path(path)
        try:
            given = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read the study {path.name}: {getattr(error, 'strerror', error)}") from error
        sections = [
            (one.settings, given[name]) for name, one in EXPERIMENTS.items() if isinstance(given.get(name), dict)
        ]
        for kind, section in [(cls, given), *sections]:
            for key, value in section.items():
                if marked(kind, key, RowsMark) or getattr(marked(kind, key, FileMark), "beside", False):
                    section[key] = _beside(path.parent, value)
        return cls.build(_merged(given, options), path.name, [path])

    @classmethod
    def build(cls, given: Mapping[str, Any], source: str = "Settings", files: Sequence[Path] = ()) -> "Study":
        """A study from these values. An error names their `source`, and `files` are those that they were read from."""
        study = cls.__new__(cls)
        study._validate(given, source, files)
        return study

    def updated(self, section: str = "", /, **options: Any) -> "Study":
        """With `options` changed: first those of `section`, then top-level ones. None changes nothing."""
        if all(value is None for value in options.values()):
            return self
        if own := {
            key: options.pop(key)
            for key in list(options)
            if section and key in EXPERIMENTS[section].settings.model_fields
        }:
            options = _merged(options, {section: own})
        return self.build(_merged(_as_given(self), options), files=self._files)

    def noting_reads(self) -> Self:
        """A copy that notes the name of each top-level setting or section that is read from it."""
        copy = self.model_copy()
        copy._read = set()
        return copy

    @property
    def settings_read(self) -> set[str]:
        """What has been read so far from a study that is `noting_reads`, or from a copy of it."""
        return set(self._read or ())

    def identity_parts(self) -> dict[str, Any]:
        """Which model runs and where its results go are not the study's to say once it is running."""
        return {name: value for name, value in self if name not in WHERE_IT_RUNS}

    @property
    def files(self) -> list[Path]:
        """Those that the study was read from."""
        return self._files

    def _labels(self) -> list[str]:
        stories = builtin.wide_stories() if self.stories == "wide" else self.stories
        return list(builtin.RATINGS) if isinstance(stories, str) else [story.emotion for story in stories]

    def emotion_names(self) -> list[str]:
        return [name for name in dict.fromkeys(self.emotions or self._labels()) if name != builtin.NEUTRAL]

    def known_ratings(self) -> dict[str, tuple[float, float]]:
        ratings = builtin.WIDE_RATINGS if self.ratings is None else self.ratings
        return {name: ratings[name] for name in self.emotion_names() if name in ratings}

    def uses_rated_texts(self) -> bool:
        """The bundled texts' ratings would overrule a user's own stories or ratings."""
        return self.stories == "bundled" and self.ratings is None

    def triple_rows(self) -> list[Triple]:
        return builtin.triples() if isinstance(self.triples, str) else self.triples

    def neutral_texts(self) -> list[str]:
        return builtin.neutral_prompts() if isinstance(self.neutral_prompts, str) else self.neutral_prompts

    def anchor_words(self) -> dict[str, tuple[list[str], list[str]]]:
        return {name: (words.positive, words.negative) for name, words in self.anchors.items()}


def _as_given(settings: BaseModel) -> dict[str, Any]:
    values = {name: getattr(settings, name) for name in settings.model_fields_set}
    return {name: _as_given(value) if isinstance(value, Settings) else value for name, value in values.items()}


def _merged(given: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """A section is changed key by key, and any other setting whole."""
    merged = dict(given)
    for key, value in options.items():
        if (
            key in (*EXPERIMENTS, "generated")
            and isinstance(value, Mapping)
            and isinstance(merged.get(key, {}), Mapping)
        ):
            value = {**merged.get(key, {}), **{name: one for name, one in value.items() if one is not None}} or None
        merged |= {} if value is None else {key: value}
    return merged


def _beside(folder: Path, value: Any) -> Any:
    """A list may hold paths or the texts themselves."""
    if isinstance(value, list) and all(isinstance(item, str) and names_a_file(item) for item in value):
        return [folder / Path(item).expanduser() for item in value]
    return folder / Path(value).expanduser() if isinstance(value, str) and value not in KEYWORDS else value


@contextmanager
def _naming_the_setting(source: str, *place: str) -> Iterator[None]:
    """Turn pydantic's error into one sentence that names the setting, within the section that `place` names."""
    try:
        yield
    except ValidationError as invalid:
        error = invalid.errors()[0]
        if isinstance(cause := error.get("ctx", {}).get("error"), InputError):
            raise cause from None
        key = ".".join(str(part) for part in (*place, *error["loc"]) if "[" not in str(part) and "-" not in str(part))
        problem = "is not a known setting" if error["type"] == "extra_forbidden" else f"is wrong. {error['msg']}"
        raise InputError(f"{source}: {key} {problem}.") from None

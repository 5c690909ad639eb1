"""`Study`: the settings that experiments share, and a section for each experiment. A study file is this in TOML.

Tables named by a setting are read when the `Study` is built, so a bad file is refused before any long work.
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
"""The settings that say what runs, on which model, and where it is kept. A record's `settings` leave them out."""
Rating = Annotated[float, Field(ge=1, le=9)]
TableSource = str | PathLike[str] | Sequence[Any] | Any
"""A path, a list of paths, a DataFrame or a list of dicts."""


def is_section(name: str) -> bool:
    """Whether a top-level name stands for a group of settings: an experiment's, or those for generated stories."""
    return name in EXPERIMENTS or name == "generated"


def _ratings(value: Any, info: ValidationInfo) -> Any:
    """Read the ratings from files, if the value names any."""
    files = files_named(value, info)
    if not files:
        return value
    return inputs.read_ratings(files, info.data.get("columns"), info.data.get("rating_scale"))


def parsed_columns(value: Any) -> Any:
    """Check a map from our column names to the user's, which may be written as `text=body,emotion=label`."""
    if isinstance(value, str):
        pairs = [pair.partition("=") for pair in value.split(",")]
        value = {ours.strip().lower(): theirs.strip() for ours, _, theirs in pairs}
    if isinstance(value, Mapping) and not all(ours in inputs.COLUMNS and theirs for ours, theirs in value.items()):
        raise InputError(f"Give columns as text=NAME, with commas between. Ours are: {', '.join(inputs.COLUMNS)}.")
    return value


class AnchorSet(Settings):
    """The words whose log-probabilities, as the first token of a reply, are compared in the anchor score."""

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
"""The three anchor sets of the paper Negative Before Positive, each as its positive words, `|`, its negative words."""


def _paper_anchors() -> dict[str, AnchorSet]:
    anchor_sets = {}
    for name, words in PAPER_ANCHORS.items():
        positive, negative = words.split("|")
        anchor_sets[name] = AnchorSet(positive=positive.split(), negative=negative.split())
    return anchor_sets


class GeneratedSettings(Settings):
    """How the model writes its own stories."""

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
    columns: Annotated[dict[str, str] | None, BeforeValidator(parsed_columns), PrivateMark()] = None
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
        """Fill this `Study` from the given values, and note the files that they name."""
        context = {"source": source, "files": list(files)}
        with _naming_the_setting(source):
            self.__pydantic_validator__.validate_python(given, self_instance=self, context=context)
        self._files = context["files"]

    def __getattribute__(self, name: str) -> Any:
        """Note each setting or section that is read, in a copy that is `noting_reads`."""
        if name in EXPERIMENTS or name in Study.model_fields:
            names_read = self._read
            if names_read is not None:
                names_read.add(name)
        return super().__getattribute__(name)

    def __getattr__(self, name: str) -> Any:
        """Return an experiment's default settings where its section was not given."""
        if name in EXPERIMENTS and name not in (self.model_extra or {}):
            return EXPERIMENTS[name].settings()
        return super().__getattr__(name)  # pyright: ignore[reportAttributeAccessIssue]

    @model_validator(mode="before")
    @classmethod
    def _with_sections(cls, given: Any, info: ValidationInfo) -> Any:
        """Validate each experiment's section with its own settings class, and refuse any other unknown name."""
        values = dict(given)
        context = dict(info.context or {})
        context["columns"] = parsed_columns(given.get("columns"))
        source = context.get("source", "Settings")
        for name in values.keys() - cls.model_fields.keys():
            if name not in EXPERIMENTS:
                raise InputError(f"{source}: {name} is not a known setting.")
            with _naming_the_setting(source, name):
                values[name] = EXPERIMENTS[name].settings.model_validate(values[name], context=context)
        if values.get("emotions"):
            return {"stories": "generated", **values}  # emotions without stories imply generated ones
        return values

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        """Refuse an unknown experiment, an emotion that has no stories, and too few or too many emotions."""
        for name in self.experiments:
            named(name)
        if self.stories != "generated":
            missing = set(self.emotions or ()) - set(self._story_emotions())
            if missing:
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

        _resolve_paths(given, cls, path.parent)
        for name, experiment in EXPERIMENTS.items():
            if isinstance(given.get(name), dict):
                _resolve_paths(given[name], experiment.settings, path.parent)
        return cls.build(_merged(given, options), path.name, [path])

    @classmethod
    def build(cls, given: Mapping[str, Any], source: str = "Settings", files: Sequence[Path] = ()) -> "Study":
        """Make a `Study` of these values. An error names their `source`. `files` are those they were read from."""
        study = cls.__new__(cls)
        study._validate(given, source, files)
        return study

    def updated(self, section: str = "", /, **options: Any) -> "Study":
        """Return a `Study` with `options` changed. An option that is None changes nothing.

        An option is looked for first among the settings of the experiment that `section` names, then at the top level.
        """
        if all(value is None for value in options.values()):
            return self
        if section:
            section_fields = EXPERIMENTS[section].settings.model_fields
            section_options = {key: value for key, value in options.items() if key in section_fields}
            if section_options:
                top_level_options = {key: value for key, value in options.items() if key not in section_fields}
                options = _merged(top_level_options, {section: section_options})
        return self.build(_merged(_as_given(self), options), files=self._files)

    def noting_reads(self) -> Self:
        """Return a copy that notes the name of each top-level setting or section that is read from it."""
        copy = self.model_copy()
        copy._read = set()
        return copy

    @property
    def settings_read(self) -> set[str]:
        """The names that have been read so far from a `Study` that is `noting_reads`, or from a copy of it."""
        return set(self._read or ())

    def identity_parts(self) -> dict[str, Any]:
        """Return the settings that bear on running work, which leaves out which model runs and where results go."""
        return {name: value for name, value in self if name not in WHERE_IT_RUNS}

    @property
    def files(self) -> list[Path]:
        """The files that it was read from: the study file, and the tables that its settings name."""
        return self._files

    def _story_emotions(self) -> list[str]:
        """Return the stories' emotions, with repeats. For `bundled` and `generated` they are the bundled emotions."""
        stories = builtin.wide_stories() if self.stories == "wide" else self.stories
        if isinstance(stories, str):
            return list(builtin.RATINGS)
        return [story.emotion for story in stories]

    def emotion_names(self) -> list[str]:
        """Return each emotion once, without neutral: those of `emotions`, or else those of the stories."""
        names = self.emotions if self.emotions else self._story_emotions()
        return [name for name in dict.fromkeys(names) if name != builtin.NEUTRAL]

    def known_ratings(self) -> dict[str, tuple[float, float]]:
        """Return the human valence and arousal ratings of each of the emotions that has them."""
        ratings = builtin.WIDE_RATINGS if self.ratings is None else self.ratings
        return {name: ratings[name] for name in self.emotion_names() if name in ratings}

    def uses_rated_texts(self) -> bool:
        """Whether the bundled rated texts are used. They would overrule a user's own stories or ratings."""
        return self.stories == "bundled" and self.ratings is None

    def triple_rows(self) -> list[Triple]:
        return builtin.triples() if isinstance(self.triples, str) else self.triples

    def neutral_texts(self) -> list[str]:
        return builtin.neutral_prompts() if isinstance(self.neutral_prompts, str) else self.neutral_prompts

    def anchor_words(self) -> dict[str, tuple[list[str], list[str]]]:
        """Return the positive and the negative words of each anchor set, by its name."""
        return {name: (words.positive, words.negative) for name, words in self.anchors.items()}


def _as_given(settings: BaseModel) -> dict[str, Any]:
    """Return the settings that were given and not left at their defaults, with each section as such a dict too."""
    values = {name: getattr(settings, name) for name in settings.model_fields_set}
    return {name: _as_given(value) if isinstance(value, Settings) else value for name, value in values.items()}


def _merged(given: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Return `given` with `options` applied: to a section key by key, and to any other setting whole.

    An option that is None changes nothing.
    """
    merged = dict(given)
    for key, value in options.items():
        previous = merged.get(key, {})
        if is_section(key) and isinstance(value, Mapping) and isinstance(previous, Mapping):
            changes = {name: option for name, option in value.items() if option is not None}
            section = {**previous, **changes}
            if section:
                merged[key] = section
        elif value is not None:
            merged[key] = value
    return merged


def _resolve_paths(section: dict[str, Any], settings: type[Settings], folder: Path) -> None:
    """Put `folder` before the paths in one section of a study file that are relative to that file, in place."""
    for key, value in section.items():
        file_mark = marked(settings, key, FileMark)
        if marked(settings, key, RowsMark) or (file_mark and file_mark.beside):
            section[key] = _beside(folder, value)


def _beside(folder: Path, value: Any) -> Any:
    """Return a path, or a list of paths, as seen from `folder`. A keyword or a list of texts is returned as it is."""
    if isinstance(value, list) and all(isinstance(item, str) and names_a_file(item) for item in value):
        return [folder / Path(item).expanduser() for item in value]
    if isinstance(value, str) and value not in KEYWORDS:
        return folder / Path(value).expanduser()
    return value


@contextmanager
def _naming_the_setting(source: str, *place: str) -> Iterator[None]:
    """Turn pydantic's error into one sentence that names the setting, within the section that `place` names."""
    try:
        yield
    except ValidationError as invalid:
        error = invalid.errors()[0]
        cause = error.get("ctx", {}).get("error")
        if isinstance(cause, InputError):
            raise cause from None
        # Pydantic's path also names the members of unions, such as `list[str]` or `constrained-str`.
        parts = [str(part) for part in (*place, *error["loc"])]
        key = ".".join(part for part in parts if "[" not in part and "-" not in part)
        problem = "is not a known setting" if error["type"] == "extra_forbidden" else f"is wrong. {error['msg']}"
        raise InputError(f"{source}: {key} {problem}.") from None

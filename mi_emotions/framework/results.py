"""What every experiment returns, and how it is written to a folder and read back."""

import shutil
import tempfile
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from functools import cached_property
from math import isinf, isnan, nan
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar, dataclass_transform, get_args

import pandas as pd
from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import from_json, to_json

from mi_emotions.data.export import to_csv
from mi_emotions.errors import InputError, expect
from mi_emotions.files import digest, file_digest, write_atomically
from mi_emotions.framework.experiment import EXPERIMENTS
from mi_emotions.framework.migration import unstamped_plots
from mi_emotions.framework.origins import Json, withheld
from mi_emotions.framework.paragraph import methods_text
from mi_emotions.framework.records import INPUTS, RECORD, DamagedResult, Record, StoredFile, TableLabels, read_record
from mi_emotions.framework.shipped import shipped_place
from mi_emotions.framework.tables import flattened, read_table, text_columns
from mi_emotions.identity import identity
from mi_emotions.methods.verdicts import Verdict
from mi_emotions.models.directions import Direction, directions_to_bytes
from mi_emotions.models.model import Model
from mi_emotions.report import page
from mi_emotions.report.blocks import Block, Fold, Section, Table
from mi_emotions.report.html import in_notebook, is_our_figure
from mi_emotions.source_code import package_digest

STAGING = ".partial-result-"
"""The prefix of a folder in which a result is being written."""
SECTION = "section.json"
"""The file that keeps the section of a researcher's own experiment, for reports that are written without its code."""
METHODS = "methods.txt"
PAGE = "page.html"
FREE_TO_CHANGE = (INPUTS, "README.md", METHODS, PAGE)
"""The files that a user may withhold or edit, and without which a result still opens."""


class Numbers(BaseModel):
    """What an experiment measured, as typed fields. They are stored as the `figures` of its record."""

    model_config = ConfigDict(frozen=True)

    def as_figures(self) -> Json:
        """Return the numbers as JSON, which has no NaN and no infinity: those become null and the text "Infinity"."""
        plain = from_json(to_json(self.model_dump(exclude_unset=True)))
        return _without_nan_or_infinity(plain)

    @classmethod
    def from_figures(cls, figures: Json) -> Self:
        """Undo `as_figures`. Where a number must stand, null is read as NaN."""
        try:
            return cls.model_validate(figures)
        except ValidationError as invalid:
            figures = deepcopy(figures)
            for error in invalid.errors():
                if error["type"] == "float_type" and error["input"] is None:
                    _put_nan(figures, error["loc"])
        return cls.model_validate(figures)


def _without_nan_or_infinity(value: Any) -> Any:
    match value:
        case dict():
            return {key: _without_nan_or_infinity(item) for key, item in value.items()}
        case list():
            return [_without_nan_or_infinity(item) for item in value]
        case float() if isnan(value):
            return None
        case float() if isinf(value):
            return "Infinity" if value > 0 else "-Infinity"
    return value


def _put_nan(figures: Any, path: Sequence[str | int]) -> None:
    """Set the null at the path of a pydantic error to NaN.

    Such a path also names the members of unions. Those steps are no keys, and are skipped.
    """
    node = figures
    for step in path:
        key: Any
        if isinstance(node, list) and isinstance(step, int):
            key = step
        elif isinstance(node, dict) and str(step) in node:
            key = str(step)
        else:
            continue
        if node[key] is None:
            node[key] = nan
        node = node[key]


N = TypeVar("N", bound=Numbers)


@dataclass_transform(frozen_default=True, eq_default=False)
class _Frozen:
    """Makes each of its subclasses a frozen dataclass, without a decorator."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclass(frozen=True, eq=False, repr=False)(cls)


class Result(_Frozen, Generic[N]):
    """What an experiment returns: a record, typed numbers and tables.

    A subclass is a frozen dataclass, each of whose DataFrames and Series is stored as the CSV file of its name, and
    each of whose `Direction`s as the safetensors file of its name.

    Example:
        >>> class Mine(me.Result[MyNumbers]):
        ...     rows: pd.DataFrame
    """

    record: Record
    always_quotes_the_user: ClassVar[bool] = False
    """Whether its section shows texts that the user gave as arguments, and so whatever its settings are."""

    def identity_parts(self) -> list[Any]:
        """Return what made it and what it found, which are the same before it is stored and after."""
        return [self.record.origin, self.figures]

    @property
    def experiment(self) -> str:
        return self.record.experiment

    @property
    def verdicts(self) -> dict[str, Verdict]:
        return self.record.verdicts

    @property
    def figures(self) -> dict[str, Any]:
        """The numbers as plain data, as `result.json` has them."""
        return self.record.figures

    @cached_property
    def numbers(self) -> N:
        """The numbers as typed fields."""
        return self.numbers_in(self.record)

    @classmethod
    def numbers_in(cls, record: Record) -> N:
        """Return a record's figures as the `Numbers` class that this kind of result has in its brackets."""
        generic_base = cls.__orig_bases__[0]  # pyright: ignore[reportAttributeAccessIssue]
        numbers_class = get_args(generic_base)[0]
        try:
            return numbers_class.from_figures(record.figures)
        except ValidationError as error:
            raise DamagedResult(f"The {record.experiment} result lacks some of its numbers.") from error

    def findings(self) -> list[str | Verdict]:
        """Return what was found, in the order in which it is printed."""
        return list(self.verdicts.values())

    def __repr__(self) -> str:
        return "\n".join([*map(str, self.findings()), *self.record.notes])

    @property
    def quotes_the_user(self) -> bool:
        """Whether its section may show texts of the user's own."""
        private = set(withheld(self.record.settings)) - {"ratings", "columns"}
        return self.always_quotes_the_user or bool(private) or not EXPERIMENTS[self.experiment].is_built_in

    def chapter(self, folder: Path | None = None) -> page.Chapter:
        """Return its part of a report. Plots are kept as files in `folder`."""
        experiment = EXPERIMENTS[self.experiment]
        record = self.record
        blocks: list[Block] = []
        if self.figures.get("in_sample"):
            blocks.append(page.IN_SAMPLE)
        blocks.extend(experiment.code.blocks(self))
        blocks.append(Fold("Methods, to paste into a paper", self.methods().split("\n\n")))
        blocks.append(provenance(record))

        # The stamp covers all that decides the plots. The code that draws a built-in experiment is in the package.
        drawing_code = "" if experiment.is_built_in else identity(experiment.code.blocks)
        stamp = digest(package_digest(), drawing_code, record.figures, record.files)
        section = Section(experiment.question, blocks, folder, stamp)
        return page.Chapter(record.model, self.findings(), record.notes, section, self.quotes_the_user)

    def html(self) -> str:
        """Return its report, as one page that opens offline."""
        return page.report([self.chapter()])

    def methods(self) -> str:
        """Return a paragraph of methods to paste into a paper, followed by the verdicts' rules and the settings."""
        experiment = EXPERIMENTS.get(self.experiment)
        return methods_text(self.record, experiment.code.method(self) if experiment else "")

    def _repr_html_(self) -> str:
        return in_notebook(self.html())

    def other_files(self) -> dict[str, bytes]:
        """Return what a subclass stores beside its tables, by path."""
        return {}

    @classmethod
    def other_fields(cls, folder: Path, record: Record) -> dict[str, Any]:
        """Return the fields that a subclass reads back from its `other_files`."""
        return {}

    def save(self, folder: str | Path) -> Path | None:
        """Write the result to a folder of its own: its tables, directions, plots, page and paragraph of methods.

        An earlier result there is moved aside. Return the place that it was moved to, or None if there was none.
        """
        folder = Path(folder).expanduser()
        is_occupied = folder.exists() and (folder.is_file() or any(folder.iterdir()))
        if is_occupied and not _files_of(folder):
            raise InputError(f"{folder} holds other files. Save a result to a folder of its own.")
        return self.replace(folder, drawn=self.experiment in EXPERIMENTS)  # without its code nothing can be drawn

    def replace(self, folder: Path, drawn: bool = False) -> Path | None:
        """Do as `save` does, in a folder that is known to be ours even if its record is damaged.

        Unless it is to be `drawn`, its plots and page are left to the model's report. The files are all written to a
        staging folder first, and only then moved into place.
        """
        tables = {f"{name}.csv": flattened(table) for name, table in self._tables().items()}
        contents = {name: to_csv(frame) for name, (frame, _) in tables.items()}
        for name, value in vars(self).items():
            if isinstance(value, Direction):
                contents[f"{name}.safetensors"] = directions_to_bytes([value])
        contents |= self.other_files()
        contents[METHODS] = self.methods().encode()
        if self.record.inputs:
            contents[INPUTS] = to_json(self.record.inputs, indent=1)

        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f"{STAGING}{folder.name}-") as scratch:
            staged = Path(scratch, "new")
            staged.mkdir()
            if drawn:
                contents[PAGE] = page.report([self.chapter(staged)]).encode()
            files = _write_files(staged, contents, tables)
            record = self.record.model_copy(update={"files": files})
            write_atomically(staged / RECORD, record.to_bytes())
            moved_to = move_aside(folder, [*contents, *(path.name for path in staged.iterdir())])
            move_result(staged, folder)
        return moved_to

    def _tables(self) -> dict[str, pd.DataFrame | pd.Series]:
        """Return its tables by name. A field that would be lost on the way to the folder is refused."""
        tables = {}
        stores_other_files = type(self).other_files is not Result.other_files
        _, *fields_after_record = fields(self)  # pyright: ignore[reportArgumentType]
        for field in fields_after_record:
            value = getattr(self, field.name)
            if isinstance(value, pd.DataFrame | pd.Series):
                tables[field.name] = value
            elif value is not field.default and not isinstance(value, Direction) and not stores_other_files:
                raise InputError(
                    f"{type(self).__name__}.{field.name} is a {type(value).__name__}, which cannot be stored: make it "
                    "a DataFrame, a Direction, or one of the result's numbers."
                )
        return tables

    @classmethod
    def shipped(cls, model: Model) -> Self:
        """Return the result that ships in the package for this model, as the default settings make it.

        There are a `Circumplex` and `Probes` for `smollm2-360m`.
        """
        place = shipped_place(cls.__name__.lower(), expect(model, Model, "model", "a Model from `load`"))
        if place is None:
            raise InputError(
                f"No {cls.__name__} ships for the weights and tokenizer of {model.name}, so run that experiment on it."
            )
        return cls.load(place)

    @classmethod
    def is_whole(cls, folder: Path) -> bool:
        """Whether the folder holds such a result, undamaged."""
        try:
            cls.load(folder)
        except DamagedResult:
            return False
        return True

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        """Read a result that `save` or a command stored, in this release or an earlier one."""
        folder = Path(folder).expanduser()
        record = read_record(folder / RECORD)
        if not cls._may_open(record):
            raise InputError(f"{folder} holds a {record.experiment} result, which {cls.__name__} cannot open.")
        require_intact(folder, record)

        cls.numbers_in(record)  # so that a record that lacks some numbers is refused now
        try:
            return cls(record, **cls._read_fields(folder, record))
        except TypeError as error:
            raise DamagedResult(f"{folder / RECORD} is damaged: it does not list all of its files.") from error

    @classmethod
    def _may_open(cls, record: Record) -> bool:
        """Whether the record is of this class. A researcher's experiment may have a name that we have taken since."""
        experiment = EXPERIMENTS.get(record.experiment)
        if experiment is None or experiment.result.__name__ == cls.__name__:
            return True
        return experiment.is_built_in and not cls.__module__.startswith("mi_emotions.")

    @classmethod
    def _read_fields(cls, folder: Path, record: Record) -> dict[str, Any]:
        values = dict(cls.other_fields(folder, record))
        for field in fields(cls):  # pyright: ignore[reportArgumentType]
            table = f"{field.name}.csv"
            direction = f"{field.name}.safetensors"
            if table in record.files:
                values[field.name] = read_table(folder / table, record.files[table])
            elif direction in record.files and field.name not in values:
                values[field.name] = Direction.load(folder / direction)
        return values


def _write_files(
    folder: Path, contents: Mapping[str, bytes], tables: Mapping[str, tuple[pd.DataFrame, TableLabels | None]]
) -> dict[str, StoredFile]:
    """Write each file's content, and return its entry for the result's record.

    For each file that is a CSV table, `tables` has its rows and the labels from which its index is restored.
    """
    files = {}
    for name, content in contents.items():
        path = folder / name
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, content)
        frame, labels = tables.get(name, (pd.DataFrame(), None))
        files[name] = StoredFile(checksum=file_digest(path), text_columns=text_columns(frame), labels=labels)
    return files


def require_intact(folder: Path, record: Record) -> None:
    """Raise `DamagedResult` if a file that the record lists is missing from the folder, or has changed."""
    for name, stored in record.files.items():
        is_intact = (folder / name).is_file() and file_digest(folder / name) == stored.checksum
        if not is_intact and name not in FREE_TO_CHANGE:
            raise DamagedResult(f"{folder / name} is missing or damaged.")


def _files_of(folder: Path) -> set[str]:
    """Return the paths, within a result's folder, of the files that we write. Without a sound record there are none."""
    try:
        record = read_record(folder / RECORD)
    except DamagedResult:
        return set()
    plots = [*filter(is_our_figure, folder.iterdir()), *unstamped_plots(folder, record)]
    return {RECORD, SECTION, *record.files, *(path.name for path in plots)}


def free_place(folder: Path) -> Path:
    """Return an unused place for a result's folder within `earlier`, which lies beside it. It is named by the time."""
    earlier = folder.parent / "earlier"
    name = f"{folder.name}-{datetime.now(UTC):%Y%m%d-%H%M%S}"
    place = earlier / name
    number = 0
    while place.exists():
        number += 1
        place = earlier / f"{name}-{number}"
    return place


def move_aside(folder: Path, in_the_way: Collection[str] = ()) -> Path | None:
    """Move the result in a folder to a `free_place`, along with any file that is named in `in_the_way`.

    Return that place, or None if there was nothing to move.
    """
    candidates = (RECORD, *_files_of(folder), *in_the_way)
    names = {name for name in candidates if (folder / name).is_file()}
    if not names:
        return None
    return move_result(folder, free_place(folder), names)


def move_result(source: Path, target: Path, names: Collection[str] = ()) -> Path:
    """Move the files with these names, or by default all that we wrote, from `source` to `target`, and return `target`.

    Other files stay where they are. Where there are none, the move is one rename.
    """
    present = {path.relative_to(source).as_posix() for path in source.rglob("*") if not path.is_dir()}
    wanted = names if names else _files_of(source)
    to_move = present & set(wanted)
    target.parent.mkdir(parents=True, exist_ok=True)
    if to_move == present and not target.exists() and source.resolve() != Path.cwd():
        return source.rename(target)

    record_last = sorted(to_move, key=lambda name: name == RECORD)
    for name in record_last:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(source / name, target / name)
        if "/" in name:
            with suppress(OSError):  # a subfolder is removed only once it is empty
                (source / name).parent.rmdir()
    return target


def _describe_inputs(settings: Json) -> str:
    """Say in words which stories and triples a record's settings name."""
    phrases = []
    for name in ("stories", "triples"):
        match settings.get(name):
            case "bundled" | "wide" as bundled:
                phrases.append(f"{name}: {bundled} (model-written)")
            case str(keyword):
                phrases.append(f"{name}: {keyword}")
            case {"rows": rows}:
                phrases.append(f"{name}: {rows} of your own")
    return ", ".join(phrases)


def _rerun_command(record: Record) -> str:
    """Return the command that makes a result again, or an empty text if there is none."""
    experiment = EXPERIMENTS.get(record.experiment)
    has_command = experiment is not None and experiment.is_built_in and experiment.has_command
    if has_command and record.model.revision:
        return f"mi-emotions rerun {record.experiment}/{RECORD}"
    return ""


def provenance(record: Record) -> Fold:
    """Return the end of a result's section: the rule behind each verdict, and what made the result."""
    results_taken = [
        f"{name} ({_describe_inputs(origin.settings) or 'no texts'})" for name, origin in record.given.items()
    ]
    facts = {
        "Model": f"{record.model.name}, revision {record.model.revision or 'unknown'}",
        "Run in": f"{record.dtype} on {record.device}, seed {record.settings['seed']}",
        "Prompts": record.prompt_style,
        "Inputs": _describe_inputs(record.settings),
        "Results taken": ", ".join(results_taken),
        "Libraries": ", ".join(f"{name} {version}" for name, version in record.versions.items()),
        "To run again": _rerun_command(record),
    }
    rule_rows = [{"Claim": verdict.claim, "Rule": verdict.rule} for verdict in record.verdicts.values()]
    fact_rows = [{"Fact": name, "Value": fact} for name, fact in facts.items() if fact]
    return Fold("Rules and provenance", [Table("", rule_rows, prose=True), Table("", fact_rows, prose=True)])

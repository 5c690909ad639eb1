"""What every experiment returns, and how it is written to a folder and read back."""

import shutil
import tempfile
from collections.abc import Collection, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from functools import cached_property
from itertools import count
from math import isinf, isnan, nan
from pathlib import Path
from typing import Any, Generic, Self, TypeVar, dataclass_transform, get_args

import pandas as pd
from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import from_json, to_json

from mi_emotions.data.export import to_csv
from mi_emotions.errors import InputError
from mi_emotions.files import digest, file_digest, write_atomically
from mi_emotions.framework.experiment import EXPERIMENTS
from mi_emotions.framework.migration import unstamped_plots
from mi_emotions.framework.origins import Json, withheld
from mi_emotions.framework.records import INPUTS, RECORD, DamagedResult, Record, StoredFile, read_record
from mi_emotions.framework.tables import flattened, read_table, text_columns
from mi_emotions.identity import identity
from mi_emotions.methods.verdicts import Verdict
from mi_emotions.report import page
from mi_emotions.report.blocks import Block, Fold, Section, Table
from mi_emotions.report.html import in_notebook, is_our_figure
from mi_emotions.source_code import package_digest

STAGING = ".partial-result-"
"""Begins the name of a folder in which a result is being written."""
SECTION = "section.json"
"""Keeps the section of a researcher's own experiment, for the reports that are written without its code."""


class Numbers(BaseModel):
    """What an experiment measured, as typed fields. They are stored as the `figures` of its record."""

    model_config = ConfigDict(frozen=True)

    def as_figures(self) -> Json:
        """As JSON, which has no NaN and no infinity: those become null and the text "Infinity"."""
        return _as_json(from_json(to_json(self.model_dump(exclude_unset=True))))

    @classmethod
    def from_figures(cls, figures: Json) -> Self:
        """The inverse of `as_figures`: where a number must stand, null is NaN."""
        try:
            return cls.model_validate(figures)
        except ValidationError as invalid:
            figures = deepcopy(figures)
            for error in invalid.errors():
                if error["type"] == "float_type" and error["input"] is None:
                    _put_nan(figures, error["loc"])
        return cls.model_validate(figures)


def _as_json(value: Any) -> Any:
    match value:
        case dict():
            return {key: _as_json(one) for key, one in value.items()}
        case list():
            return [_as_json(one) for one in value]
        case float() if isnan(value):
            return None
        case float() if isinf(value):
            return "Infinity" if value > 0 else "-Infinity"
    return value


def _put_nan(figures: Any, path: Sequence[str | int]) -> None:
    """Set the null at a path of pydantic's to NaN. Such a path also names the members of unions, which are no keys."""
    for step in path:
        if isinstance(figures, list) and isinstance(step, int) or isinstance(figures, dict) and str(step) in figures:
            key: Any = step if isinstance(figures, list) else str(step)
            if figures[key] is None:
                figures[key] = nan
            figures = figures[key]


N = TypeVar("N", bound=Numbers)


@dataclass_transform(frozen_default=True, eq_default=False)
class _Frozen:
    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclass(frozen=True, eq=False, repr=False)(cls)


class Result(_Frozen, Generic[N]):
    """A subclass is a frozen dataclass, each of whose DataFrames and Series is stored as the CSV file of its name.

    Example:
        >>> class Mine(me.Result[MyNumbers]):
        ...     rows: pd.DataFrame
    """

    record: Record

    def identity_parts(self) -> list[Any]:
        """What made it and what it found, which is the same before it is stored and after."""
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
        return self.numbers_in(self.record)

    @classmethod
    def numbers_in(cls, record: Record) -> N:
        try:
            return get_args(cls.__orig_bases__[0])[0].from_figures(record.figures)  # pyright: ignore[reportAttributeAccessIssue]
        except ValidationError as error:
            raise DamagedResult(f"The {record.experiment} result lacks some of its numbers.") from error

    def findings(self) -> list[str | Verdict]:
        """What was found, in the order in which it is told."""
        return list(self.verdicts.values())

    def __repr__(self) -> str:
        return "\n".join([*map(str, self.findings()), *self.record.notes])

    @property
    def quotes_the_user(self) -> bool:
        """Whether its section may show texts of the user's own."""
        private = set(withheld(self.record.settings)) - {"ratings", "columns"}
        return bool(private) or not EXPERIMENTS[self.experiment].is_built_in

    def chapter(self, folder: Path | None = None) -> page.Chapter:
        """Its part of a report. Plots are kept as files in `folder`."""
        experiment, record = EXPERIMENTS[self.experiment], self.record
        blocks: list[Block] = [page.IN_SAMPLE] if self.figures.get("in_sample") else []
        blocks += [*experiment.code.blocks(self), provenance(record)]
        own_drawing = "" if experiment.is_built_in else identity(experiment.code.blocks)
        stamp = digest(package_digest(), own_drawing, record.figures, record.files)
        section = Section(experiment.question, blocks, folder, stamp)
        return page.Chapter(record.model, self.findings(), record.notes, section, self.quotes_the_user)

    def html(self) -> str:
        """Its report, as one page that opens offline."""
        return page.report([self.chapter()])

    def _repr_html_(self) -> str:
        return in_notebook(self.html())

    def other_files(self) -> dict[str, bytes]:
        """What a subclass stores beside its tables, by path."""
        return {}

    @classmethod
    def other_fields(cls, folder: Path, record: Record) -> dict[str, Any]:
        """The fields that a subclass reads back from those files."""
        return {}

    def save(self, folder: str | Path) -> Path | None:
        """Write the result to a folder of its own. An earlier result there moves aside, to the place that is
        returned."""
        folder = Path(folder).expanduser()
        if folder.exists() and (folder.is_file() or any(folder.iterdir())) and not _files_of(folder):
            raise InputError(f"{folder} holds other files. Save a result to a folder of its own.")
        return self.replace(folder)

    def replace(self, folder: Path) -> Path | None:
        """`save`, for a folder that is ours even if its record is damaged."""
        tables = {f"{name}.csv": flattened(table) for name, table in self._tables().items()}
        contents = {name: to_csv(frame) for name, (frame, _) in tables.items()} | self.other_files()
        contents |= {INPUTS: to_json(self.record.inputs, indent=1)} if self.record.inputs else {}
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f"{STAGING}{folder.name}-") as scratch:
            new, files = Path(scratch, "new"), {}
            new.mkdir()
            for name, content in contents.items():
                (new / name).parent.mkdir(exist_ok=True)
                write_atomically(new / name, content)
                frame, labels = tables.get(name, (pd.DataFrame(), None))
                files[name] = StoredFile(
                    checksum=file_digest(new / name), text_columns=text_columns(frame), labels=labels
                )
            write_atomically(new / RECORD, self.record.model_copy(update={"files": files}).to_bytes())
            aside = move_aside(folder, contents)
            move_result(new, folder)
        return aside

    def _tables(self) -> dict[str, pd.DataFrame | pd.Series]:
        """Its tables by name. A field that would be lost on the way to the folder is refused."""
        tables = {}
        for field in fields(self)[1:]:  # pyright: ignore[reportArgumentType]
            value = getattr(self, field.name)
            if isinstance(value, pd.DataFrame | pd.Series):
                tables[field.name] = value
            elif value is not field.default and type(self).other_files is Result.other_files:
                raise InputError(
                    f"{type(self).__name__}.{field.name} is a {type(value).__name__}, which cannot be stored: make it "
                    "a DataFrame, or one of the result's numbers."
                )
        return tables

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
        if record.experiment in EXPERIMENTS and EXPERIMENTS[record.experiment].result.__name__ != cls.__name__:
            raise InputError(f"{folder} holds a {record.experiment} result, which {cls.__name__} cannot open.")
        require_intact(folder, record)
        tables = {
            field.name: read_table(folder / name, record.files[name])
            for field in fields(cls)  # pyright: ignore[reportArgumentType]
            if (name := f"{field.name}.csv") in record.files
        }
        cls.numbers_in(record)
        try:
            return cls(record, **tables, **cls.other_fields(folder, record))
        except TypeError as error:
            raise DamagedResult(f"{folder / RECORD} is damaged: it does not list all of its files.") from error


def require_intact(folder: Path, record: Record) -> None:
    for name, stored in record.files.items():
        is_intact = (folder / name).is_file() and file_digest(folder / name) == stored.checksum
        if not is_intact and name not in (INPUTS, "README.md"):  # one may be withheld, and the other edited
            raise DamagedResult(f"{folder / name} is missing or damaged.")


def _files_of(folder: Path) -> set[str]:
    """Those that we wrote there, by path within it."""
    try:
        record = read_record(folder / RECORD)
    except DamagedResult:
        return set()
    plots = [*filter(is_our_figure, folder.iterdir()), *unstamped_plots(folder, record)]
    return {RECORD, SECTION, *record.files, *(path.name for path in plots)}


def free_place(folder: Path) -> Path:
    """In `earlier`, beside a result's folder."""
    stamp = f"{folder.name}-{datetime.now(UTC):%Y%m%d-%H%M%S}"
    places = (folder.parent / "earlier" / (f"{stamp}-{n}" if n else stamp) for n in count())
    return next(place for place in places if not place.exists())


def move_aside(folder: Path, in_the_way: Collection[str] = ()) -> Path | None:
    names = {name for name in (RECORD, *_files_of(folder), *in_the_way) if (folder / name).is_file()}
    return move_result(folder, free_place(folder), names) if names else None


def move_result(source: Path, target: Path, names: Collection[str] = ()) -> Path:
    """Move these files, or all that we wrote, and no others. Where there are no others, that is one rename."""
    present = {path.relative_to(source).as_posix() for path in source.rglob("*") if not path.is_dir()}
    names = present & set(names or _files_of(source))
    target.parent.mkdir(parents=True, exist_ok=True)
    if names == present and not target.exists() and source.resolve() != Path.cwd():
        return source.rename(target)
    for name in sorted(names, key=lambda name: name == RECORD):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(source / name, target / name)
        with suppress(OSError):
            if "/" in name:
                (source / name).parent.rmdir()
    return target


def _inputs(settings: Json) -> str:
    """The stories and triples among a record's settings, in words."""
    named = []
    for name in ("stories", "triples"):
        match settings.get(name):
            case "bundled" | "wide" as bundled:
                named.append(f"{name}: {bundled} (model-written)")
            case str(keyword):
                named.append(f"{name}: {keyword}")
            case {"rows": rows}:
                named.append(f"{name}: {rows} of your own")
    return ", ".join(named)


def provenance(record: Record) -> Fold:
    """The end of a result's section: the rule behind each verdict, and what made the result."""
    experiment = EXPERIMENTS.get(record.experiment)
    has_command = experiment and experiment.is_built_in and experiment.has_command
    given = [f"{name} ({_inputs(one.settings) or 'no texts'})" for name, one in record.given.items()]
    facts = {
        "Model": f"{record.model.name}, revision {record.model.revision or 'unknown'}",
        "Run in": f"{record.dtype} on {record.device}, seed {record.settings['seed']}",
        "Prompts": record.prompt_style,
        "Inputs": _inputs(record.settings),
        "Results taken": ", ".join(given),
        "Libraries": ", ".join(f"{name} {version}" for name, version in record.versions.items()),
        "To run again": record.model.revision and has_command and f"mi-emotions rerun {record.experiment}/{RECORD}",
    }
    rules = [{"Claim": verdict.claim, "Rule": verdict.rule} for verdict in record.verdicts.values()]
    listed = [{"Fact": name, "Value": fact} for name, fact in facts.items() if fact]
    return Fold("Rules and provenance", [Table("", rules, prose=True), Table("", listed, prose=True)])

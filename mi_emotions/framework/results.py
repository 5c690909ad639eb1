"""What every experiment returns, and how it is written to a folder and read back."""

import shutil
import tempfile
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any, Generic, Self, TypeVar, dataclass_transform, get_args

import pandas as pd
from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import from_json, to_json

from mi_emotions.data.export import from_csv, to_csv
from mi_emotions.errors import InputError
from mi_emotions.files import digest, file_digest, write_atomically
from mi_emotions.framework.experiment import EXPERIMENTS
from mi_emotions.framework.records import INPUTS, RECORD, DamagedResult, Record, StoredFile, code_version, read_record
from mi_emotions.methods.verdicts import Verdict
from mi_emotions.report import page
from mi_emotions.report.blocks import Block, Fold, Section, Table
from mi_emotions.report.html import in_notebook, is_our_figure


class Numbers(BaseModel):
    """What an experiment measured, as typed fields. They are stored as the `figures` of its record."""

    model_config = ConfigDict(frozen=True)

    def as_figures(self) -> dict[str, Any]:
        return from_json(to_json(self.model_dump(exclude_unset=True), inf_nan_mode="null"))


N = TypeVar("N", bound=Numbers)


@dataclass_transform(frozen_default=True, eq_default=False)
class _Frozen:
    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclass(frozen=True, eq=False, repr=False)(cls)


class Result(_Frozen, Generic[N]):
    """A subclass is a frozen dataclass, each of whose DataFrame fields is stored as the CSV file of its name.

    Example:
        >>> class Mine(me.Result[MyNumbers]):
        ...     rows: pd.DataFrame
    """

    record: Record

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
            return get_args(cls.__orig_bases__[0])[0].model_validate(record.figures)  # pyright: ignore[reportAttributeAccessIssue]
        except ValidationError as error:
            raise DamagedResult(f"The {record.experiment} result lacks some of its numbers.") from error

    def findings(self) -> list[str | Verdict]:
        """What was found, in the order in which it is told."""
        return list(self.verdicts.values())

    def __repr__(self) -> str:
        return "\n".join([*map(str, self.findings()), *self.record.notes])

    def chapter(self, folder: Path | None = None) -> page.Chapter:
        """Its part of a report. Plots are kept as files in `folder`."""
        experiment, record = EXPERIMENTS[self.experiment], self.record
        blocks: list[Block] = [page.IN_SAMPLE] if self.figures.get("in_sample") else []
        blocks += [*experiment.code.blocks(self), _provenance(record)]
        stamp = digest(code_version(experiment, drawing=True), record.figures, record.files)
        quotes = any(isinstance(value, dict) and "hash" in value for value in _flat(record.settings))
        section = Section(experiment.question, blocks, folder, stamp)
        return page.Chapter(record.model, self.findings(), record.notes, section, quotes)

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
        tables = {f"{f.name}.csv": t for f in fields(self) if isinstance(t := getattr(self, f.name), pd.DataFrame)}  # pyright: ignore[reportArgumentType]
        contents = {name: to_csv(table) for name, table in tables.items()} | self.other_files()
        contents |= {INPUTS: to_json(self.record.inputs, indent=1)} if self.record.inputs else {}
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".partial-") as scratch:
            new, files = Path(scratch, "new"), {}
            new.mkdir()
            for name, content in contents.items():
                (new / name).parent.mkdir(exist_ok=True)
                write_atomically(new / name, content)
                columns = tables[name].items() if name in tables else ()
                texts = [str(column) for column, cells in columns if not pd.api.types.is_numeric_dtype(cells)]
                files[name] = StoredFile(checksum=file_digest(new / name), text_columns=texts)
            write_atomically(new / RECORD, self.record.model_copy(update={"files": files}).to_bytes())
            aside = move_aside(folder, contents)
            move_result(new, folder)
        return aside

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        """Read a result that `save` or a command stored, in this release or an earlier one."""
        folder = Path(folder).expanduser()
        record = read_record(folder / RECORD)
        if record.experiment in EXPERIMENTS and EXPERIMENTS[record.experiment].result.__name__ != cls.__name__:
            raise InputError(f"{folder} holds a {record.experiment} result, which {cls.__name__} cannot open.")
        for name, stored in record.files.items():
            is_intact = (folder / name).is_file() and file_digest(folder / name) == stored.checksum
            if not is_intact and name not in (INPUTS, "README.md"):  # one may be withheld, and the other edited
                raise DamagedResult(f"{folder / name} is missing or damaged.")
        tables = {
            field.name: from_csv(folder / name, record.files[name].text_columns)
            for field in fields(cls)  # pyright: ignore[reportArgumentType]
            if (name := f"{field.name}.csv") in record.files
        }
        cls.numbers_in(record)
        try:
            return cls(record, **tables, **cls.other_fields(folder, record))
        except TypeError as error:
            raise DamagedResult(f"{folder / RECORD} is damaged: it does not list all of its files.") from error


def _files_of(folder: Path) -> set[str]:
    """Those that we wrote there, by path within it. Release 0.2.0 drew each plot as PNG and SVG, with no stamp."""
    try:
        record = read_record(folder / RECORD)
    except DamagedResult:
        return set()
    pairs = [svg for svg in folder.glob("*.svg") if not record.code and svg.with_suffix(".png").exists()]
    plots = [*filter(is_our_figure, folder.iterdir()), *pairs, *(svg.with_suffix(".png") for svg in pairs)]
    return {RECORD, *record.files, *(path.name for path in plots)}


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


def _flat(settings: dict[str, Any]) -> list[Any]:
    return [
        one
        for name, value in settings.items()
        if name != "ratings"
        for one in (value.values() if name in EXPERIMENTS else [value])
    ]


def _provenance(record: Record) -> Fold:
    experiment = EXPERIMENTS[record.experiment]
    inputs = {
        name: f"{value} (model-written)"
        if value in ("bundled", "wide")
        else value
        if isinstance(value, str)
        else f"{value['rows']} of your own"
        for name in ("stories", "triples")
        if (value := record.settings.get(name))
    }
    facts = {
        "Model": f"{record.model.name}, revision {record.model.revision or 'unknown'}",
        "Run in": f"{record.dtype} on {record.device}, seed {record.settings['seed']}",
        "Prompts": record.prompt_style,
        "Inputs": ", ".join(f"{name}: {value}" for name, value in inputs.items()),
        "Libraries": ", ".join(f"{name} {version}" for name, version in record.versions.items()),
        "To run again": record.model.revision
        and experiment.is_built_in
        and experiment.has_command
        and f"mi-emotions rerun {record.experiment}/{RECORD}",
    }
    rules = [{"Claim": verdict.claim, "Rule": verdict.rule} for verdict in record.verdicts.values()]
    listed = [{"Fact": name, "Value": fact} for name, fact in facts.items() if fact]
    return Fold("Rules and provenance", [Table("", rules, prose=True), Table("", listed, prose=True)])

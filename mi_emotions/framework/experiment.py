"""An experiment declares itself once. Its command, record, reuse, report and comparison all follow from that."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from inspect import getfile
from pathlib import Path
from runpy import run_path
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from mi_emotions.errors import InputError
from mi_emotions.framework.settings import Settings

if TYPE_CHECKING:
    from matplotlib.axes import Axes as PlotAxes

    from mi_emotions.framework.job import Job
    from mi_emotions.framework.runner import Runner
    from mi_emotions.framework.study import Study
    from mi_emotions.models.model_id import ModelId
    from mi_emotions.report.blocks import Block, Summary

R = TypeVar("R")
S = TypeVar("S", bound=Settings)

EXPERIMENTS: dict[str, "Experiment[Any, Any]"] = {}
"""Every experiment by its name, in the order in which they were declared, which is that of the report."""

RESERVED_NAMES = ("cache", "earlier", "stories")
"""Names that already stand for something else in a model's folder or in a study file."""


@dataclass(frozen=True)
class Panel:
    """One plot of `compare`, drawn for each model whose result has the `table`."""

    table: str
    caption: str
    draw: Callable[["PlotAxes", Any], None]
    """The function that draws one result on matplotlib's axes."""


@dataclass(frozen=True)
class Code(Generic[R]):
    """What an experiment does.

    Args:
        run: Takes a `Job` and returns the result. It neither prints nor draws.
        result: The `Result` subclass that `run` returns.
        blocks: Gives the blocks of a result's section in the report.
        summary: Gives a model's rows for `compare`, by caption, from the result's numbers and the model's identity.
        panels: The plots of `compare`.
        prepare: Takes the `Runner` before anything is computed, to refuse early what would fail late.
        across: Gives more blocks for `compare`, from every model's result.
        method: Says what was done for a result, in sentences for its paragraph of methods.
    """

    run: Callable[["Job[Any]"], R]
    result: type[R]
    blocks: Callable[[R], Sequence["Block"]] = lambda result: ()
    summary: Callable[[Any, "ModelId"], "Summary"] = lambda numbers, model: {}
    panels: Sequence[Panel] = ()
    prepare: Callable[["Runner"], object] = lambda runner: None
    across: Callable[[Mapping[str, R]], Sequence["Block"]] = lambda results: ()
    method: Callable[[R], str] = lambda result: ""


@dataclass(frozen=True)
class BuiltIn(Generic[R]):
    """The `Code` of a built-in experiment, which is imported only when it is needed, since torch takes seconds.

    Its package has four modules. `run` has `run`, and may have `prepare`. `result` has the class that is named here.
    `report` has `blocks`, and may have `summary`, `PANELS` and `across`. `method` has `method`.
    """

    package: str
    result_name: str

    @property
    def result(self) -> type[R]:
        """The class of its results, for which neither `run` nor `report` is imported."""
        return getattr(import_module(f"{self.package}.result"), self.result_name)

    def __call__(self) -> Code[R]:
        run = import_module(f"{self.package}.run")
        report = import_module(f"{self.package}.report")
        return Code(
            run=run.run,
            result=self.result,
            blocks=report.blocks,
            summary=getattr(report, "summary", Code.summary),
            panels=getattr(report, "PANELS", Code.panels),
            prepare=getattr(run, "prepare", Code.prepare),
            across=getattr(report, "across", Code.across),
            method=import_module(f"{self.package}.method").method,
        )


@dataclass(frozen=True, eq=False)
class Experiment(Generic[S, R]):
    """The declaration of an experiment. Creating one is all it takes to register it.

    Args:
        name: The name of its command, its folder of results and its section of a study file.
        question: What it asks, which heads its section of the report.
        load: Its `Code`, or a function that imports and returns it.
        settings: Its own settings.
        uses: Top-level settings for its record to list, beside those that it is seen to read from `job.study`.
        needs: The experiments whose results it takes, or their names, as in `["circumplex"]`.
        skips: Takes a `Study`, and names those of `needs` that its settings make unnecessary.
        tells: Those of `needs` whose findings its command prints before its own.
        options: Its settings that are also options of its command. `sae.k` names another experiment's.
        local: Its settings that do not bear on the built-in experiments that need it.
        precise: Whether it runs in float32 wherever that fits.
        has_command: Whether a `Study` is all that it needs, so that it can have a command and be run again.

    Example:
        >>> mine = me.Experiment("mine", "Does it?", me.Code(run, Mine, blocks), MySettings, needs=["circumplex"])
    """

    name: str
    question: str
    load: Code[R] | Callable[[], Code[R]]
    settings: type[S] = Settings  # pyright: ignore[reportAssignmentType]
    uses: Sequence[str] = ()
    needs: Sequence["Experiment[Any, Any] | str"] = ()
    skips: Callable[["Study"], Sequence[str]] = field(default=lambda study: ())
    tells: Sequence["Experiment[Any, Any]"] = ()
    options: Sequence[str] = ()
    local: Sequence[str] = ()
    precise: bool = False
    has_command: bool = True

    def __post_init__(self) -> None:
        if not self.name.isidentifier() or self.name in RESERVED_NAMES:
            raise InputError(f"{self.name!r} cannot name an experiment: use another word, such as my_test.")
        if self.name in EXPERIMENTS and EXPERIMENTS[self.name].is_built_in:
            raise InputError(f"There is already an experiment named {self.name}: choose another name.")
        *ancestors, _ = self.lineage
        if self.name in [ancestor.name for ancestor in ancestors]:
            raise InputError(f"The experiment {self.name} cannot need itself.")
        EXPERIMENTS[self.name] = self

    @property
    def needed(self) -> list["Experiment[Any, Any]"]:
        """The experiments that `needs` names."""
        needs = [self.needs] if isinstance(self.needs, str) else self.needs
        return [named(need) for need in needs]

    @cached_property
    def code(self) -> Code[R]:
        """What it does, which is imported on first use."""
        return self.load if isinstance(self.load, Code) else self.load()

    @property
    def result(self) -> type[R]:
        """The class of its results."""
        if isinstance(self.load, BuiltIn):
            return cast("BuiltIn[R]", self.load).result
        return self.code.result

    @property
    def is_built_in(self) -> bool:
        return isinstance(self.load, BuiltIn)

    def is_declared_in(self, file: Path) -> bool:
        """Whether it is a researcher's own experiment whose `run` is defined in this file."""
        return not self.is_built_in and Path(getfile(self.code.run)) == file

    @property
    def lineage(self) -> list["Experiment[Any, Any]"]:
        """All the experiments that it needs, directly or not, each after its own needs, and then itself."""
        ancestors = [ancestor for need in self.needed for ancestor in need.lineage]
        return list(dict.fromkeys([*ancestors, self]))

    def needed_in(self, study: "Study") -> list["Experiment[Any, Any]"]:
        """Return the experiments that it needs directly, apart from those that this `Study` makes unnecessary."""
        return [need for need in self.needed if need.name not in self.skips(study)]

    def of(self, study: "Study") -> S:
        """Return its own settings, from its section of a `Study`."""
        return getattr(study, self.name)


def named(experiment: Experiment[Any, R] | str) -> Experiment[Any, R]:
    """Return the experiment that has this name. An `Experiment` is returned as it is."""
    if isinstance(experiment, Experiment):
        return experiment
    if experiment not in EXPERIMENTS:
        raise InputError(f"There is no experiment {experiment!r}: choose among {', '.join(EXPERIMENTS)}.")
    return EXPERIMENTS[experiment]


def declare_from(file: Path) -> None:
    """Run a researcher's Python file, which must declare an experiment."""
    if not file.is_file():
        raise InputError(f"{file} cannot be read: there is no such file.")
    run_path(str(file))
    if not any(experiment.is_declared_in(file) for experiment in EXPERIMENTS.values()):
        raise InputError(f"{file.name} declares no `Experiment` whose `run` it defines.")

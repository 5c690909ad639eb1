"""What all commands share: the options that build a study, and errors as one plain message."""

import errno
import io
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any

import typer

from mi_emotions.errors import CheckError, InputError
from mi_emotions.framework.experiment import EXPERIMENTS, declare_from
from mi_emotions.framework.settings import RowsMark, marked
from mi_emotions.framework.study import Study

app = typer.Typer(
    help="Find, explain and steer emotion in open language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

MODEL = ("model", "out", "study", "device", "dtype", "seed")
TABLES = ("columns", "rating_scale")
INPUTS = (*MODEL, *TABLES, "stories", "emotions", "ratings", "triples", "neutral_prompts", "system_prompt")
JOINED = ("columns", "emotions", "steered", "tasks")
"""Options with commas between their values, which may also be given several times."""


def command(*settings: str, name: str | None = None, before: str = "") -> Callable[[Callable[..., None]], None]:
    """Register a function as a command. With `settings`, such as `seed` or `sae.k`, it has an option for each and
    first takes their study. `before` names an argument whose file of experiments is run before the study is built."""

    def register(function: Callable[..., None]) -> None:
        @wraps(function)
        def run(**given: Any) -> None:
            with _plain_errors():
                options = {setting: given.pop(setting.rpartition(".")[2]) for setting in settings}
                if before:
                    declare_from(given[before])
                function(*([_study(options)] if settings else []), **given)

        parameters = [*list(signature(function).parameters.values())[bool(settings) :], *map(_option, settings)]
        vars(run)["__signature__"] = signature(function).replace(parameters=parameters)
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        app.command(name)(run)

    return register


def _option(setting: str) -> Parameter:
    section, _, name = setting.rpartition(".")
    owner, about = (
        EXPERIMENTS[section].settings if section else Study,
        "A TOML file of settings, which options override.",
    )
    if field := owner.model_fields.get(name):
        default = f" Default: {field.default}." * isinstance(field.default, int | float | str)
        about = " ".join(f"{field.description}{default}".replace("`", "").split())
    if field and field.annotation is bool:
        spelled = name.replace("_", "-")
        flag = typer.Option(f"--{spelled}/--no-{spelled}" if field.default else f"--{spelled}", help=about)
        return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[bool | None, flag])
    kind = list[str] if name in JOINED or marked(owner, name, RowsMark) else str
    return Parameter(
        name,
        Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[kind | None, typer.Option(help=about, metavar="VALUE")],
    )


def _study(options: dict[str, Any]) -> Study:
    file, given = options.pop("study", None), dict[str, Any]()
    for setting, value in options.items():
        section, _, name = setting.rpartition(".")
        if isinstance(value, list):
            value = ",".join(value) if name in JOINED else value[0] if len(value) == 1 else [*map(Path, value)]
        (given.setdefault(section, {}) if section else given)[name] = None if value == [] else value
    return Study.from_file(file, **given) if file else Study().updated(**given)


@contextmanager
def _plain_errors() -> Iterator[None]:
    for variable, value in (("HF_HUB_DISABLE_TELEMETRY", "1"), ("TRANSFORMERS_VERBOSITY", "error")):
        os.environ.setdefault(variable, value)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    log = logging.getLogger("mi_emotions")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    go_on = "Finished work is kept: run the same command again to go on."
    try:
        yield
    except InputError as error:
        _stop(f"Error: {error}", 2)
    except CheckError as error:
        _stop(f"Error: {error}", 1)
    except KeyboardInterrupt:
        _stop(f"\nInterrupted. {go_on}", 130)
    except BrokenPipeError:
        raise
    except OSError as error:
        hint = (
            f" Free some space (`mi-emotions clean` shows what caches take). {go_on}"
            if error.errno == errno.ENOSPC
            else ""
        )
        _stop(f"Error: {error}.{hint}", 1)
    except (MemoryError, RuntimeError) as error:
        from mi_emotions.models.hardware import is_out_of_memory

        if not is_out_of_memory(error):
            raise
        _stop(
            f"Error: out of memory. Try --dtype bfloat16, shorter texts, a smaller model or another --device. {go_on}",
            1,
        )
    finally:
        log.handlers, log.propagate = [], True


def _stop(message: str, status: int) -> None:
    print(message, file=sys.stderr)
    raise typer.Exit(status)

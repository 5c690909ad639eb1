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
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mi_emotions.errors import CheckError, InputError
from mi_emotions.framework.experiment import EXPERIMENTS, declare_from
from mi_emotions.framework.settings import RowsMark, marked
from mi_emotions.framework.study import Study

if TYPE_CHECKING:
    from pydantic.fields import FieldInfo

app = typer.Typer(
    help="Find, explain and steer emotion in open language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

# Groups of settings that many commands have as options.
MODEL = ("model", "out", "study", "device", "dtype", "seed")
TABLES = ("columns", "rating_scale")
INPUTS = (*MODEL, *TABLES, "stories", "emotions", "ratings", "triples", "neutral_prompts", "system_prompt")
JOINED = ("columns", "emotions", "steered", "tasks")
"""Options with commas between their values, which may also be given several times."""

_EXIT_FAILED = 1
_EXIT_BAD_INPUT = 2
_EXIT_INTERRUPTED = 130


def command(*settings: str, name: str | None = None, before: str = "") -> Callable[[Callable[..., None]], None]:
    """Return a decorator that registers a function as a command, whose errors are shown as one plain message.

    Args:
        *settings: Settings of a `Study`, such as `seed` or `sae.k`, each of which becomes an option. If there are any,
            the function's first parameter receives the `Study` that they make.
        name: The command's name. The default is the function's.
        before: The name of an argument whose file of experiments is run before the `Study` is built.
    """

    def register(function: Callable[..., None]) -> None:
        @wraps(function)
        def run(**arguments: Any) -> None:
            with _plain_errors():
                options: dict[str, Any] = {}
                for setting in settings:
                    _, _, option_name = setting.rpartition(".")
                    options[setting] = arguments.pop(option_name)
                if before:
                    declare_from(arguments[before])
                if settings:
                    function(_study_from(options), **arguments)
                else:
                    function(**arguments)

        # Typer reads the options from the signature, so the `Study` parameter is replaced with one for each setting.
        parameters = list(signature(function).parameters.values())
        if settings:
            parameters = [*parameters[1:], *map(_option, settings)]
        vars(run)["__signature__"] = signature(function).replace(parameters=parameters)
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        app.command(name)(run)

    return register


def _option(setting: str) -> Parameter:
    """Return the parameter from which Typer makes a setting's option. Its value is None unless the user gives it.

    A boolean setting is a flag. Any other is taken as text, which the `Study` then parses and checks.
    """
    section, _, name = setting.rpartition(".")
    settings_class = EXPERIMENTS[section].settings if section else Study
    field = settings_class.model_fields.get(name)
    # `--study` is the one option that is no setting.
    help_text = _help_text(field) if field else "A TOML file of settings, which options override."

    if field and field.annotation is bool:
        spelled = name.replace("_", "-")
        flag = f"--{spelled}/--no-{spelled}" if field.default else f"--{spelled}"
        annotation = Annotated[bool | None, typer.Option(flag, help=help_text)]
    else:
        is_repeatable = name in JOINED or marked(settings_class, name, RowsMark)
        value_type = list[str] if is_repeatable else str
        annotation = Annotated[value_type | None, typer.Option(help=help_text, metavar="VALUE")]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _help_text(field: "FieldInfo") -> str:
    """Return a setting's description on one line and without backticks, with its default if that is a simple value."""
    text = str(field.description)
    if isinstance(field.default, int | float | str):
        text += f" Default: {field.default}."
    return " ".join(text.replace("`", "").split())


def _study_from(options: dict[str, Any]) -> Study:
    """Build the `Study` from the file that `--study` names, if any, with the other options on top."""
    file = options.pop("study", None)
    overrides: dict[str, Any] = {}
    for setting, value in options.items():
        section, _, name = setting.rpartition(".")
        if isinstance(value, list):
            value = _combine_repeats(name, value)
        if section:
            overrides.setdefault(section, {})[name] = value
        else:
            overrides[name] = value
    return Study.from_file(file, **overrides) if file else Study().updated(**overrides)


def _combine_repeats(name: str, values: list[str]) -> str | list[Path] | None:
    """Return the one value of an option that may be given several times. Unless it is `JOINED`, several are files."""
    if name in JOINED:
        return ",".join(values)
    if not values:
        return None
    if len(values) == 1:
        return values[0]
    return [Path(value) for value in values]


def _set_up_output() -> None:
    """Quieten Hugging Face's libraries, and have characters that the terminal lacks printed as escapes."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Print the package's log plainly, and turn each error that a user can act on into a message and an exit status."""
    _set_up_output()
    log = logging.getLogger("mi_emotions")
    log.handlers = [logging.StreamHandler()]
    log.propagate = False
    go_on = "Finished work is kept: run the same command again to go on."
    try:
        yield
    except InputError as error:
        _stop(f"Error: {error}", _EXIT_BAD_INPUT)
    except CheckError as error:
        _stop(f"Error: {error}", _EXIT_FAILED)
    except KeyboardInterrupt:
        _stop(f"\nInterrupted. {go_on}", _EXIT_INTERRUPTED)
    except BrokenPipeError:
        raise
    except OSError as error:
        hint = ""
        if error.errno == errno.ENOSPC:
            hint = f" Free some space (`mi-emotions clean` shows what caches take). {go_on}"
        _stop(f"Error: {error}.{hint}", _EXIT_FAILED)
    except (MemoryError, RuntimeError) as error:
        from mi_emotions.models.hardware import is_out_of_memory

        if not is_out_of_memory(error):
            raise
        _stop(
            f"Error: out of memory. Try --dtype bfloat16, shorter texts, a smaller model or another --device. {go_on}",
            _EXIT_FAILED,
        )
    finally:
        log.handlers = []
        log.propagate = True


def _stop(message: str, status: int) -> None:
    print(message, file=sys.stderr)
    raise typer.Exit(status)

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
from mi_emotions.models.aliases import ALIASES, DEFAULT_MODEL

app = typer.Typer(
    help="Find, explain and steer emotion in open language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

OPTIONS: dict[str, tuple[type, str]] = {
    "model": (str, f"A hub id, a folder or an alias: {', '.join(ALIASES)}. Default {DEFAULT_MODEL}."),
    "out": (str, "The root of the results. Default results."),
    "study": (Path, "A TOML file of settings, which options override."),
    "device": (str, "auto, cpu, cuda or mps."),
    "dtype": (str, "auto, float32, bfloat16 or float16."),
    "seed": (int, "Of sampling and resampling. Default 0."),
    "stories": (str, "bundled, generated, or a table with emotion,text and optionally topic."),
    "emotions": (str, "Emotions to generate stories for, with commas between."),
    "ratings": (str, "Human ratings: a Warriner or NRC-VAD file, or emotion,valence,arousal."),
    "triples": (str, "A table with good,bad,neutral and optionally domain."),
    "neutral_prompts": (str, "A file of texts whose anchor score is steered."),
    "system_prompt": (str, "For triples and neutral prompts."),
    "layer": (int, "For this command's own step only."),
    "positions": (str, "How many triples get the layer × position grid, or all. Default 6."),
    "width": (int, "Latents. Default twice the model's width."),
    "k": (int, "Active latents a token. Default 32."),
    "rate": (float, "Learning rate."),
    "epochs": (int, "At most."),
    "patience": (int, "Epochs without improvement before stopping."),
    "batch": (int, "Tokens a step."),
    "extra_text": (str, "A file of more texts to train on."),
    "extra_stories": (int, "More stories for the model to write and the SAE to train on."),
    "sae": (str, "A SAELens SAE to use instead of a trained one: a folder, or release:id."),
}
MODEL = ("model", "out", "study", "device", "dtype", "seed")
INPUTS = (*MODEL, "stories", "emotions", "ratings", "triples", "neutral_prompts", "system_prompt")


def command(
    *shared: str, name: str | None = None, **by_section: tuple[str, ...]
) -> Callable[[Callable[..., None]], None]:
    """Register a function as a command. With `shared` options, or options by section, it first takes their study."""
    names = [*shared, *(option for options in by_section.values() for option in options)]

    def register(function: Callable[..., None]) -> None:
        @wraps(function)
        def run(**given: Any) -> None:
            with _plain_errors():
                options = {option: given.pop(option) for option in names}
                function(*([_study(options, by_section)] if names else []), **given)

        own = list(signature(function).parameters.values())[bool(names) :]
        added = [
            Parameter(
                option,
                Parameter.KEYWORD_ONLY,
                default=None,
                annotation=Annotated[kind | None, typer.Option(help=about)],
            )
            for option in names
            for kind, about in [OPTIONS[option]]
        ]
        vars(run)["__signature__"] = signature(function).replace(parameters=own + added)
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in own + added}
        app.command(name)(run)

    return register


def _study(options: dict[str, Any], by_section: dict[str, tuple[str, ...]]) -> Any:
    from mi_emotions.experiments.settings import Study

    file = options.pop("study", None)
    for section, keys in by_section.items():
        options[section] = {key: value for key in keys if (value := options.pop(key)) is not None} or None
    return (Study.from_file(file) if file else Study()).updated(**options)


@contextmanager
def _plain_errors() -> Iterator[None]:
    from mi_emotions import progress

    for variable, value in (("HF_HUB_DISABLE_TELEMETRY", "1"), ("TRANSFORMERS_VERBOSITY", "error")):
        os.environ.setdefault(variable, value)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    log = logging.getLogger("mi_emotions")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    progress.console.quiet = os.environ.get("RANK", "0") != "0"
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
        log.handlers, log.propagate, progress.console.quiet = [], True, True


def _stop(message: str, status: int) -> None:
    print(message, file=sys.stderr)
    raise typer.Exit(status)

"""The commands that read and write texts."""

import os
import sys
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from mi_emotions.cli.app import MODEL, TABLES, command
from mi_emotions.data.conversations import Conversation
from mi_emotions.errors import InputError
from mi_emotions.framework.study import Study
from mi_emotions.models.frozen_weights import frozen_weights
from mi_emotions.tasks import outputs

AXES_OPTIONS = (*MODEL, *TABLES, "stories", "emotions", "ratings", "features.carry")
LayerOption = Annotated[int | None, typer.Option(help="Use the axes of this layer.")]
AxesOption = Annotated[Path | None, typer.Option(help="Use the axes of the circumplex result in this folder.")]
Unchecked = Annotated[bool, typer.Option("--unchecked", help="Also use an axis that failed its own test.")]
Valence = Annotated[float, typer.Option(help="In σ: negative is unpleasant.")]
Arousal = Annotated[float, typer.Option(help="In σ: negative is calm.")]
Emotion = Annotated[str | None, typer.Option(help="Add this emotion's vector, from the axes or else the probes.")]
Feature = Annotated[int | None, typer.Option(help="Add this SAE feature at its largest activation.")]
Strength = Annotated[float, typer.Option(help="Multiplies --emotion and --feature.")]


def _as_typed(argument: str) -> str:
    """In an ASCII locale, Python hands over a terminal's UTF-8 as escapes."""
    try:
        return argument if argument.isprintable() else os.fsencode(argument).decode()
    except UnicodeError:
        raise InputError(f"{argument!r} is not UTF-8 text: put it in a UTF-8 file.") from None


@command(*AXES_OPTIONS)
def read(
    study: Study,
    texts: Annotated[
        list[str] | None, typer.Argument(help="Texts; or files, folders or globs of texts or conversations.")
    ] = None,
    text: Annotated[list[str] | None, typer.Option(help="A text, even if it looks like a file's name.")] = None,
    csv: Annotated[Path | None, typer.Option(help="Write every row, with your own columns, to this file.")] = None,
    html: Annotated[Path | None, typer.Option(help="Colour the first 200 texts token by token in this page.")] = None,
    against: Annotated[str | None, typer.Option(help="Columns of human valence and arousal ratings, as V,A.")] = None,
    probes: Annotated[
        str | None, typer.Option(help="Add a column for these emotions' probes, as afraid,calm or all.")
    ] = None,
    unchecked: Unchecked = False,
    axes: AxesOption = None,
    layer: LayerOption = None,
) -> None:
    """Rate the valence and arousal of texts or turns, and name the nearest emotion."""
    from mi_emotions.data.texts import Texts, names_a_file

    given = [Path(one) if names_a_file(one) else _as_typed(one) for one in texts or ()] + [*map(_as_typed, text or ())]
    rated = [name.strip() for name in against.split(",")] if against else []
    if not any(str(one).strip() for one in given):
        raise InputError("Give a text or a file to read.")
    if len(rated) > 2 or (rated and not isinstance(given[0], Path)):
        raise InputError("--against takes the names of a file's valence and arousal columns, such as V,A.")
    source = Texts(given, rated, study.columns)
    outputs.require_free([(csv, outputs.CSV), (html, outputs.HTML)], [*source.files, *study.files])

    from mi_emotions.tasks.scoring import score_texts
    from mi_emotions.tasks.workbench import Workbench

    with Workbench(study, axes, layer, unchecked) as bench, frozen_weights():
        for line in score_texts(bench, source, csv, html, probes):
            print(line)


def _prompt(argument: str | None, text: str | None, study: Study) -> str | Conversation:
    """What `generate` replies to: the `text`, the argument, or what is in the file that the argument names."""
    from mi_emotions.data.texts import Texts, names_a_file

    if (argument is None) == (text is None):
        raise InputError("Give one prompt: a text or a file, or a text after --text.")
    if argument is None or not names_a_file(argument):
        return _as_typed(argument or text or "")
    if not os.path.lexists(os.path.expanduser(argument)):  # noqa: PTH111  (`Path` raises on a long text)
        raise InputError(f"{argument} cannot be read: there is no such file. If it is the prompt, put it after --text.")
    units = list(islice(Texts(Path(argument), columns=study.columns).units(), 2))
    if len(units) != 1:
        raise InputError(f"{argument} must hold exactly one conversation or text.")
    return units[0][-1].messages or units[0][-1].text


@command(*AXES_OPTIONS, "features.sae")
def generate(
    study: Study,
    prompt: Annotated[str | None, typer.Argument(help="A text, or a file with one text or conversation.")] = None,
    text: Annotated[str | None, typer.Option(help="The prompt, even if it looks like a file's name.")] = None,
    valence: Valence = 0,
    arousal: Arousal = 0,
    emotion: Emotion = None,
    feature: Feature = None,
    strength: Strength = 1,
    axes: AxesOption = None,
    layer: LayerOption = None,
    unchecked: Unchecked = False,
    way: Annotated[str, typer.Option(help="add, rotate, set or cap.")] = "add",
    where: Annotated[str, typer.Option(help="reply, all, system, user or assistant.")] = "reply",
    compare: Annotated[bool, typer.Option("--compare", help="Show the unsteered reply first.")] = False,
    max_tokens: int = 120,
    temperature: float = 0.7,
) -> None:
    """Stream a steered reply."""
    asked = _prompt(prompt, text, study)

    from mi_emotions.tasks.workbench import Workbench

    with Workbench(study, axes, layer, unchecked) as bench, frozen_weights():
        pushes = bench.pushes(valence, arousal, emotion, feature, strength)
        for direction, _ in pushes:
            bench.say_whether_tested(direction, way, where)
        for steering in [[], pushes] if compare and pushes else [pushes]:
            pieces = bench.stream(asked, steering, max_tokens, temperature, way=way, where=where)
            title = ", ".join(
                f"{direction.name} {amount:+g} at layer {direction.layer}" for direction, amount in steering
            )
            print(f"[{title or 'unsteered'}]", file=sys.stdout if compare else sys.stderr, flush=True)
            for piece in pieces:
                print(piece, end="", flush=True)
            print()


@command(*AXES_OPTIONS, "features.sae")
def export(
    study: Study,
    file: Annotated[Path, typer.Argument(help="A .gguf for llama.cpp and repeng, or a .safetensors.")],
    valence: Valence = 0,
    arousal: Arousal = 0,
    emotion: Emotion = None,
    feature: Feature = None,
    strength: Strength = 1,
    axes: AxesOption = None,
    layer: LayerOption = None,
    unchecked: Unchecked = False,
) -> None:
    """Write the direction that generate would use with these options."""
    if not (valence or arousal or emotion or feature is not None):
        raise InputError("Say what to export, with --valence, --arousal, --emotion or --feature.")
    outputs.require_free([(file, (".gguf", ".safetensors"))], study.files)

    from mi_emotions.tasks.exporting import export as write
    from mi_emotions.tasks.workbench import Workbench

    with Workbench(study, axes, layer, unchecked) as bench, frozen_weights():
        pushes = bench.pushes(valence, arousal, emotion, feature, strength)
        for direction, _ in pushes:
            bench.say_whether_tested(direction)
        directions = [amount * direction for direction, amount in pushes]
        write(bench.model(), directions, file)
    print(f"Wrote {', '.join(f'{one.name} at layer {one.layer}' for one in directions)} to {file}")


@command(*AXES_OPTIONS, "features.sae")
def explore(
    study: Study,
    context: typer.Context,
    port: Annotated[int, typer.Option(min=0, max=65535, help="On loopback. 0 takes any free one.")] = 7878,
    axes: AxesOption = None,
    layer: LayerOption = None,
    unchecked: Unchecked = False,
) -> None:
    """Talk to the model on a page, watch its emotion, and move it."""
    if not find_spec("flask"):
        raise InputError("The page needs Flask: run `make explore`, or `pip install 'mi-emotions[explore]'`.")

    from mi_emotions.explore.actions import Actions
    from mi_emotions.explore.server import listen
    from mi_emotions.tasks.chatting import ChatSession
    from mi_emotions.tasks.workbench import Workbench

    options = [
        f"--{name.replace('_', '-')}" + f"={one}" * (one is not True)
        for name, given in context.params.items()
        for one in (given if isinstance(given, list | tuple) else [given])
        if name not in ("port", "layer", "seed") and one not in (None, False)
    ]
    with Workbench(study, axes, layer, unchecked) as bench:
        server, address = listen(Actions(ChatSession(bench), options), port)
        print(f"Open {address} in a browser. Ctrl-C stops the server.", flush=True)
        server.serve_forever()

"""The commands that read and write texts."""

import os
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mi_emotions.cli.app import MODEL, TABLES, command
from mi_emotions.data.conversations import Conversation
from mi_emotions.errors import InputError
from mi_emotions.framework.study import Study
from mi_emotions.models.frozen_weights import frozen_weights
from mi_emotions.tasks import outputs

if TYPE_CHECKING:
    from mi_emotions.data.targets import Targets
    from mi_emotions.data.texts import Texts
    from mi_emotions.tasks.workbench import SteeringMix

AXES_OPTIONS = (*MODEL, *TABLES, "stories", "emotions", "ratings", "features.carry")
LayerOption = Annotated[int | None, typer.Option(help="Use the axes of this layer.")]
AxesOption = Annotated[Path | None, typer.Option(help="Use the axes of the circumplex result in this folder.")]
Unchecked = Annotated[bool, typer.Option("--unchecked", help="Also use an axis or concept that failed its own test.")]
Valence = Annotated[float, typer.Option(help="In σ: negative is unpleasant.")]
Arousal = Annotated[float, typer.Option(help="In σ: negative is calm.")]
Emotion = Annotated[str | None, typer.Option(help="Add this emotion's vector, from the axes or else the probes.")]
ConceptOption = Annotated[str | None, typer.Option(help="Add a concept of your own, by its name or its folder.")]
Feature = Annotated[int | None, typer.Option(help="Add this SAE feature at its largest activation.")]
Strength = Annotated[float, typer.Option(help="Multiplies --emotion, --concept and --feature.")]


def _as_typed(argument: str) -> str:
    """Return an argument as it was typed. In an ASCII locale, Python hands over a terminal's UTF-8 as escapes."""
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
    against: Annotated[
        str | None, typer.Option(help="Grade on your column of labels, or on those of valence and arousal, as V,A.")
    ] = None,
    labels: Annotated[str | None, typer.Option(help="Our emotion for each of those labels, as joy=happy.")] = None,
    groups: Annotated[str | None, typer.Option(help="The column of writers, for the grade's intervals.")] = None,
    probes: Annotated[
        str | None, typer.Option(help="Add a column for each of these emotions, as afraid,calm or all.")
    ] = None,
    concept: Annotated[
        str | None, typer.Option(help="Add a column for a concept of your own, by its name or its folder.")
    ] = None,
    unchecked: Unchecked = False,
    axes: AxesOption = None,
    layer: LayerOption = None,
) -> None:
    """Rate the valence and arousal of texts or turns, and name their emotion."""
    from mi_emotions.data.texts import Texts, names_a_file

    items: list[Path | str] = []
    if texts:
        items += [Path(argument) if names_a_file(argument) else _as_typed(argument) for argument in texts]
    if text:
        items += [_as_typed(argument) for argument in text]
    graded = [name.strip() for name in against.split(",")] if against else []
    if not any(str(item).strip() for item in items):
        raise InputError("Give a text or a file to read.")
    if against and (len(graded) > 2 or not any(graded) or not isinstance(items[0], Path)):
        raise InputError("--against takes a file's column of labels, or those of valence and arousal, such as V,A.")
    if not against and (labels or groups):
        raise InputError("--labels and --groups go with --against, which names the column of labels.")
    if probes and concept:
        raise InputError("Give --probes or --concept, not both.")
    source = Texts(items, [name for name in [*graded, groups] if name], study.columns)
    targets = _targets(source, graded, labels, groups) if graded else None
    outputs.require_free([(csv, outputs.CSV), (html, outputs.HTML)], [*source.files, *study.files])

    from mi_emotions.tasks.scoring import score_texts
    from mi_emotions.tasks.workbench import Workbench

    with Workbench(study, axes, layer, unchecked) as bench, frozen_weights():
        for line in score_texts(bench, source, csv, html, probes, targets, concept):
            print(line)


def _targets(source: "Texts", graded: list[str], labels: str | None, groups: str | None) -> "Targets":
    """Return the labels or ratings in the columns that `--against` names. Of two, either may be left empty."""
    from mi_emotions.data.targets import parsed_names, targets_of

    by_axis = {axis: name for axis, name in zip(("valence", "arousal"), graded, strict=False) if name}
    given = graded[0] if len(graded) == 1 else by_axis
    return targets_of(source, given, parsed_names(labels) if labels else None, groups)


def _prompt(argument: str | None, text: str | None, study: Study) -> str | Conversation:
    """Return what `generate` replies to: the `text`, the argument, or what is in the file that the argument names."""
    from mi_emotions.data.texts import Texts, names_a_file

    if argument is None and text is not None:
        return _as_typed(text)
    if argument is None or text is not None:
        raise InputError("Give one prompt: a text or a file, or a text after --text.")
    if not names_a_file(argument):
        return _as_typed(argument)

    if not os.path.lexists(os.path.expanduser(argument)):  # noqa: PTH111  (`Path` raises on a long text)
        raise InputError(f"{argument} cannot be read: there is no such file. If it is the prompt, put it after --text.")
    source = Texts(Path(argument), columns=study.columns)
    prompts = list(islice(source.prompts(), 2))  # a second one is enough to refuse the file
    if len(prompts) != 1:
        raise InputError(f"{argument} must hold exactly one conversation or text.")
    return prompts[0]


@command(*AXES_OPTIONS, "features.sae")
def generate(
    study: Study,
    prompt: Annotated[str | None, typer.Argument(help="A text, or a file with one text or conversation.")] = None,
    text: Annotated[str | None, typer.Option(help="The prompt, even if it looks like a file's name.")] = None,
    valence: Valence = 0,
    arousal: Arousal = 0,
    emotion: Emotion = None,
    concept: ConceptOption = None,
    feature: Feature = None,
    strength: Strength = 1,
    axes: AxesOption = None,
    layer: LayerOption = None,
    unchecked: Unchecked = False,
    way: Annotated[str, typer.Option(help="add, rotate, set or cap.")] = "add",
    where: Annotated[str, typer.Option(help="reply, all, or a role such as user or tool.")] = "reply",
    compare: Annotated[bool, typer.Option("--compare", help="Show the unsteered reply first.")] = False,
    max_tokens: int = 120,
    temperature: float = 0.7,
) -> None:
    """Stream a steered reply."""
    text_or_chat = _prompt(prompt, text, study)

    from mi_emotions.tasks.workbench import Workbench

    with Workbench(study, axes, layer, unchecked) as bench, frozen_weights():
        mix = bench.steering_mix(valence, arousal, emotion, feature, strength, concept)
        for direction, _ in mix:
            bench.say_whether_tested(direction, way, where)
        steerings = [mix]
        if compare and mix:
            steerings.insert(0, [])
        for steering in steerings:
            pieces = bench.stream(text_or_chat, steering, max_tokens, temperature, way=way, where=where)
            print(f"[{_title(steering)}]", file=sys.stdout if compare else sys.stderr, flush=True)
            for piece in pieces:
                print(piece, end="", flush=True)
            print()


def _title(mix: "SteeringMix") -> str:
    """Return the heading of a reply, which names each steering direction with its strength and layer."""
    if not mix:
        return "unsteered"
    return ", ".join(f"{direction.name} {amount:+g} at layer {direction.layer}" for direction, amount in mix)


@command(*AXES_OPTIONS, "features.sae")
def export(
    study: Study,
    file: Annotated[Path, typer.Argument(help="A .gguf for llama.cpp and repeng, or a .safetensors.")],
    valence: Valence = 0,
    arousal: Arousal = 0,
    emotion: Emotion = None,
    concept: ConceptOption = None,
    feature: Feature = None,
    strength: Strength = 1,
    axes: AxesOption = None,
    layer: LayerOption = None,
    unchecked: Unchecked = False,
) -> None:
    """Write the direction that generate would use with these options."""
    if not (valence or arousal or emotion or concept or feature is not None):
        raise InputError("Say what to export, with --valence, --arousal, --emotion, --concept or --feature.")
    outputs.require_free([(file, (".gguf", ".safetensors"))], study.files)

    from mi_emotions.tasks.exporting import export as write
    from mi_emotions.tasks.workbench import Workbench

    with Workbench(study, axes, layer, unchecked) as bench, frozen_weights():
        mix = bench.steering_mix(valence, arousal, emotion, feature, strength, concept)
        for direction, _ in mix:
            bench.say_whether_tested(direction)
        directions = [amount * direction for direction, amount in mix]
        write(bench.model(), directions, file)
    written = ", ".join(f"{direction.name} at layer {direction.layer}" for direction in directions)
    print(f"Wrote {written} to {file}")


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

    options = _options_to_repeat(context.params)
    with Workbench(study, axes, layer, unchecked) as bench:
        actions = Actions(ChatSession(bench), options)
        server, address = listen(actions, port)
        print(f"Open {address} in a browser. Ctrl-C stops the server.", flush=True)
        server.serve_forever()


def _options_to_repeat(parameters: Mapping[str, Any]) -> list[str]:
    """Spell out the options of `explore` that choose the same model and results in a `generate` command.

    The page adds the layer and the seed to that command itself.
    """
    options: list[str] = []
    for name, parameter in parameters.items():
        if name in ("port", "layer", "seed"):
            continue
        flag = f"--{name.replace('_', '-')}"
        values = parameter if isinstance(parameter, list | tuple) else [parameter]
        for value in values:
            if value is True:
                options.append(flag)
            elif value not in (None, False):
                options.append(f"{flag}={value}")
    return options

"""The commands that read and write texts."""

import os
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

from mi_emotions.cli.app import MODEL, command
from mi_emotions.errors import InputError

AXES_OPTIONS = (*MODEL, "stories", "emotions", "ratings")
FILE_ENDINGS = (".csv", ".tsv", ".txt", ".jsonl", ".json", ".ndjson", ".xlsx", ".xls")
MAX_COLOURED = 200

Layer = Annotated[int | None, typer.Option(help="Use the axes of this layer.")]


def _names_a_file(text: str) -> bool:
    """A mistyped file name must be an error, not a text to rate. `Path.is_file` would raise on a long text."""
    return os.path.isfile(text) or text.lower().endswith(FILE_ENDINGS)  # noqa: PTH113


@command(*AXES_OPTIONS)
def read(
    study: Any,
    texts: Annotated[list[str], typer.Argument(help="Texts, or one file: a table with a text column, or a .txt.")],
    csv: Annotated[Path | None, typer.Option(help="Write every row, with your own columns, to this file.")] = None,
    html: Annotated[
        Path | None, typer.Option(help=f"Colour the first {MAX_COLOURED} texts token by token in this page.")
    ] = None,
    against: Annotated[str | None, typer.Option(help="Columns of human valence and arousal ratings, as V,A.")] = None,
    layer: Layer = None,
) -> None:
    """Rate the valence and arousal of texts, and name the nearest emotion."""
    from mi_emotions.data.texts import Texts

    is_file = any(map(_names_a_file, texts))
    if is_file and len(texts) > 1:
        raise InputError("Give one file, or only texts.")
    rated = [name.strip() for name in against.split(",")] if against else []
    if len(rated) > 2 or (rated and not is_file):
        raise InputError("--against takes the names of a file's valence and arousal columns, such as V,A.")
    outputs = [path.resolve() for path in (csv, html) if path]
    if len({*outputs, Path(texts[0]).resolve() if is_file else None}) <= len(outputs):
        raise InputError("The input, --csv and --html must be different files.")
    if misplaced := [path for path in outputs if path.is_dir() or not path.parent.is_dir()]:
        raise InputError(f"Cannot write {misplaced[0]}: it is a folder, or its folder does not exist.")
    source = Texts(Path(texts[0]) if is_file else texts, rated)

    from mi_emotions.experiments.circumplex import Circumplex
    from mi_emotions.experiments.read import Agreement, colour_tokens, read_rows, refuse_long_rows
    from mi_emotions.pipeline import Pipeline
    from mi_emotions.report.reading import Coloured
    from mi_emotions.store import atomic, write_atomically

    pipeline = Pipeline(study)
    refuse_long_rows(pipeline.model(), study.circumplex.question, study.circumplex.cue, source)
    axes = pipeline.axes(layer)
    if (axes.site.question, axes.site.cue) != (study.circumplex.question, study.circumplex.cue):
        refuse_long_rows(pipeline.model(), axes.site.question, axes.site.cue, source)
    agreement, first = Agreement(source, axes), []
    with ExitStack() as stack:
        out = stack.enter_context(atomic(csv)) if csv else None
        names = source.new_columns([*axes.labels, "emotion"])
        if out:
            out.write(source.header(names))
        for row, (valence, arousal, emotion) in read_rows(pipeline.model(), axes, source, pipeline.store):
            scores = f"{axes.labels[0]} {valence:.2f}  {axes.labels[1]} {arousal:.2f}  {emotion}"
            agreement.add(row, valence, arousal)
            if len(first) < MAX_COLOURED:
                first.append((row.text, scores))
            if out:
                out.write(source.line(row, [round(valence, 3), round(arousal, 3), emotion]))
            elif not rated:
                print(f"{scores:<42}{row.text[:70]!r}{'...' if len(row.text) > 70 else ''}")
    if html:
        by_token = pipeline.latest(Circumplex).all_axes["tokens"]
        tokens = colour_tokens(pipeline.model(), by_token, [text for text, _ in first])
        write_atomically(html, Coloured(tokens, by_token, [scores for _, scores in first]).html().encode())
        print(f"Coloured {len(first):,} of {source.count:,} texts in {html}")
    if csv:
        print(f"Wrote {source.count:,} rows to {csv}")
    for line in agreement.lines():
        print(line)
    scale = "from 1 to 9" if axes.unit == "rating" else "in σ, since there are no ratings to fit"
    print(f"Scores are {scale}, at layer {axes.site.layer} of {pipeline.folder / 'circumplex'}.", file=sys.stderr)


@command(*AXES_OPTIONS, features=("sae",))
def generate(
    study: Any,
    prompt: str,
    valence: Annotated[float, typer.Option(help="In σ: negative is unpleasant.")] = 0,
    arousal: Annotated[float, typer.Option(help="In σ: negative is calm.")] = 0,
    emotion: Annotated[str | None, typer.Option(help="Add this emotion's vector.")] = None,
    feature: Annotated[int | None, typer.Option(help="Add this SAE feature at its largest activation.")] = None,
    strength: Annotated[float, typer.Option(help="Multiplies --emotion and --feature.")] = 1,
    layer: Layer = None,
    compare: Annotated[bool, typer.Option("--compare", help="Show the unsteered reply first.")] = False,
    max_tokens: int = 120,
    temperature: float = 0.7,
) -> None:
    """Stream a steered reply."""
    from mi_emotions.experiments.start import begin
    from mi_emotions.pipeline import Pipeline

    pipeline, pushes = Pipeline(study), []
    if valence or arousal or emotion:
        axes = pipeline.axes(layer)
        pushes += [
            (axes.axis(label), amount) for label, amount in (("valence", valence), ("arousal", arousal)) if amount
        ]
        pushes += [(axes.emotion(emotion), strength)] if emotion else []
    if feature is not None:
        pushes.append((pipeline.feature(feature), strength))
    model = pipeline.model()
    begin(model, pipeline.store)
    for steering in [[], pushes] if compare and pushes else [pushes]:
        title = ", ".join(f"{direction.name} {amount:+g} at layer {direction.layer}" for direction, amount in steering)
        print(f"[{title or 'unsteered'}]", file=sys.stdout if compare else sys.stderr, flush=True)
        with ExitStack() as stack:
            for direction, amount in steering:
                stack.enter_context(model.steer(direction, amount))
            for piece in model.stream(prompt, max_tokens, temperature, study.seed):
                print(piece, end="", flush=True)
        print()

"""`python -m docs.ship RESULTS`: renew the axes and probes that ship in the package, from one model's folder."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import typer

import mi_emotions as me
from mi_emotions.framework import shipped
from mi_emotions.framework.experiment import EXPERIMENTS
from mi_emotions.framework.origins import is_current


def with_notes(result, *notes):
    record = result.record.model_copy(update={"inputs": None, "notes": [*result.record.notes, *notes]})
    return replace(result, record=record)


def with_outside_grade(result, envent):
    """Return the result with a sentence on how it did on crowd-enVent, where its other grades are shown."""
    if isinstance(result, me.Probes):
        reader, tokens, answer, words = (
            me.Estimate(**envent[name]["auroc"]) for name in ("reader", "tokens", "answer", "words")
        )
        return with_notes(
            result,
            f"{shipped.ON_PEOPLES_TEXTS} (crowd-enVent), the mean AUROC is {reader} for the text reader and {tokens} "
            f"for the token probes (the model's own answer: {answer.value:.2f}; word counts: {words.value:.2f}).",
        )
    r, answer, words = (me.Estimate(**envent["colours"][name]) for name in ("r", "answer_r", "word_r"))
    colours = result.all_axes["tokens"]
    valence, arousal = colours.grades
    valence += (
        f" {shipped.ON_PEOPLES_TEXTS} (crowd-enVent), it follows their pleasantness at r = {r} (the "
        f"model's own answer: {answer.value:.2f}; word counts: {words.value:.2f})."
    )
    return replace(result, all_axes=result.all_axes | {"tokens": replace(colours, grades=(valence, arousal))})


def main(results: Path):
    """`results` holds a `circumplex` and a `probes` that today's code made with the default settings.

    If `benchmarks.outside` has graded them, its record beside that folder goes with them.
    """
    outside = results.parent / "outside.json"
    envent = json.loads(outside.read_text()).get(results.name, {}).get("envent") if outside.exists() else None
    for name in ("circumplex", "probes"):
        experiment = EXPERIMENTS[name]
        result = experiment.result.load(results / name)
        if not is_current(result.record.origin, experiment, me.Study(), result.record.model.revision):
            raise SystemExit(f"{results / name} is not what `mi-emotions {name}` now makes by default. Run it again.")
        result = with_notes(result, shipped.NOTE)
        if envent:
            result = with_outside_grade(result, envent)
        place = shipped.FOLDER / results.name / name
        shutil.rmtree(place, ignore_errors=True)
        result.replace(place)


if __name__ == "__main__":
    typer.run(main)

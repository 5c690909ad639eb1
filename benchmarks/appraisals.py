"""`python -m benchmarks.appraisals ENVENT`: concepts learned from people's own ratings, and what steering one does.

The file has texts of crowd-enVent, with the `writer` and their ratings. Pleasantness is the control: it is valence, so
it must not pass as distinct from valence.
"""

import re
from pathlib import Path

import typer

import mi_emotions as me
from benchmarks import timing
from mi_emotions.tasks.workbench import Workbench

RATINGS = ("own_responsibility", "others_responsibility", "suddenness", "pleasantness")
EVENTS = [
    "a dinner that was burnt", "a train that was missed", "a race that was won", "a window that got broken",
    "a project that ran late", "a garden that did well", "a key that went missing", "a party that went well",
    "a bill that was not paid", "an exam that was passed", "a car that got scratched", "a dog that ran off",
    "a cake that was admired", "a meeting that was cancelled", "a flat that flooded", "a prize that was awarded",
    "a quarrel at work", "a holiday that changed plans", "a letter that was never sent", "a bicycle that got fixed",
    "a phone that stopped working", "a match that was lost", "a house that was sold", "a secret that got out",
]  # fmt: skip
PROMPTS = [f"Write two sentences of a diary about {event}." for event in EVENTS]
ASK = ("Say that it was all someone else's doing.", "Say that it was all your own doing.")
FIRST_PERSON = {"i", "me", "my", "myself", "mine"}


def first_person_words(replies):
    """Count the words of the first person singular in every hundred."""
    words = [re.findall(r"[a-z]+", reply.lower()) for reply in replies]
    return [100 * sum(word in FIRST_PERSON for word in reply) / max(len(reply), 1) for reply in words]


def with_verdicts(result):
    return result.figures | {"verdicts": {name: verdict.verdict for name, verdict in result.verdicts.items()}}


def main(envent: Path, model: str = "smollm2-360m", out: Path = Path("results")):
    """Learn each rating, and steer the first beside valence. Its replies are saved in `out`."""
    bench = Workbench(me.Study(model=model, out=out))
    loaded = bench.model()
    shared = {"against": bench.axes.valence, "store": bench.store}
    concepts = {name: me.concept(loaded, envent, name, groups="writer", **shared) for name in RATINGS}
    record = out / "appraisals.json"
    timing.keep({name: with_verdicts(concept) for name, concept in concepts.items()}, record, model)

    steered = concepts[RATINGS[0]]
    effect = me.effect(loaded, steered, PROMPTS, first_person_words, ask=ASK, expect="rise", max_tokens=40, **shared)
    effect.save(out / "appraisals")
    timing.keep({"steering": with_verdicts(effect)}, record, model)


if __name__ == "__main__":
    typer.run(main)

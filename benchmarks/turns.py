"""`python -m benchmarks.turns`: how the time to read one conversation grows from 200 short turns to 2,000.

The models are the tests' tiny ones, so that the time is ours and not that of the weights.
"""

import sys
from pathlib import Path
from time import perf_counter

import typer

import mi_emotions as me
from benchmarks import timing
from mi_emotions.data import builtin

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import tiny  # noqa: E402

WORDS = ("Yes.", "Why?", "Good.", "No.", "Maybe.")
REPEATS = 3


def seconds(model, axes, n_turns):
    chat = [{"role": ("user", "assistant")[at % 2], "content": WORDS[at % len(WORDS)]} for at in range(n_turns)]
    times = []
    for _ in range(REPEATS):
        start = perf_counter()
        me.read(model, axes, chat, unchecked=True)
        times.append(perf_counter() - start)
    return min(times)


def main(out: Path = Path("results")):
    row = {}
    for family in tiny.FAMILIES:
        model = me.load(tiny.model(family, max_position_embeddings=32768), tokenizer=tiny.tokenizer(family))
        axes = me.circumplex(model, stories=builtin.sentences()).axes_at(3)
        short, long = seconds(model, axes, 200), seconds(model, axes, 2000)
        row[family] = {"200": short, "2000": long, "ratio": long / short}
    timing.keep({"turns": row}, out / "commands.json", "tiny")


if __name__ == "__main__":
    typer.run(main)

"""Time and peak memory of whole commands at one and ten times the input. Linux only."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import typer

from mi_emotions.data import builtin


def measure(*words):
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "mi_emotions", *map(str, words)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{words[0]} failed.")
    return time.perf_counter() - start, usage.ru_maxrss / 1000


def copies(rows, times):
    """Each copy's texts and topic begin with its number, so that no work is shared between copies."""
    labels = ("emotion", "domain")
    return [
        {key: text if key in labels else f"{n}. {text}" for key, text in vars(row).items()}
        for n in range(times)
        for row in rows
    ]


def main(model: str = "smollm2-135m", only: list[str] | None = None):
    inputs = {
        "circumplex": ("--stories", builtin.stories(), 1),
        "patching": ("--triples", builtin.triples(), 1),
        "read": (None, builtin.sentences()[:250], 4),
    }
    with tempfile.TemporaryDirectory() as scratch:
        for command in only or inputs:
            (option, rows, base), runs = inputs[command], []
            common = ("--model", model, "--out", Path(scratch, "results"))
            if command == "read":
                measure("read", "Fit the axes first.", *common)
            for times in (base, 10 * base):
                table = Path(scratch, f"{command}-{times}.jsonl")
                table.write_text("".join(json.dumps(row) + "\n" for row in copies(rows, times)))
                given = (
                    (option, table, *common[:3], Path(scratch, table.stem))
                    if option
                    else (table, *common, "--csv", table.with_suffix(".csv"))
                )
                runs.append(measure(command, *given))
                print(f"{command}, {len(rows) * times:,} rows: {runs[-1][0]:.0f} s, {runs[-1][1]:.0f} MB", flush=True)
            print(f"{command}: {runs[1][0] / runs[0][0]:.1f}× the time, {runs[1][1] / runs[0][1] - 1:+.0%} memory")


if __name__ == "__main__":
    typer.run(main)

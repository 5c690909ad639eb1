"""`python -m benchmarks.commands`: what users wait for, against a bare script and against an earlier release."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import typer

from benchmarks import timing
from mi_emotions.models.aliases import DEFAULT_MODEL, full_name

BARE = """
import sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer, model = (kind.from_pretrained(sys.argv[1]) for kind in (AutoTokenizer, AutoModelForCausalLM))
with torch.no_grad():
    model(**tokenizer("I lost my keys again.", return_tensors="pt"))
"""


WATCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
"""A process inherits its parent's peak memory, so a small one stands between."""


def python(*words, **options):
    """Seconds and peak megabytes of a new process. Linux only."""
    seconds, peak = subprocess.check_output(
        [sys.executable, "-c", WATCHER, sys.executable, *map(str, words)], **options
    ).split()
    return float(seconds), round(int(peak) / 1000)


def command(*words, **options):
    return python("-m", "mi_emotions", *words, **options)


def against_release(release, model, out, name):
    """Both start with nothing stored, so `out` must be new. Each side runs once, since these take minutes."""
    rows = {}
    with tempfile.TemporaryDirectory() as old:
        subprocess.run(["tar", "x"], input=subprocess.check_output(["git", "archive", release]), cwd=old, check=True)
        for target in ("circumplex", "steering"):
            ours, memory = command(target, "--model", model, "--out", out)
            theirs, their_memory = command(target, "--model", model, cwd=old)
            rows[target] = timing.ranked({timing.OURS: ours, name: theirs})
            rows[target] |= {"work": f"`make {target}`", "peak_mb": memory, "peer_peak_mb": their_memory, "repeats": 1}
            timing.keep(rows, out / "commands.json", full_name(model))


def against_a_script(model, out, repeats=5):
    options, bare = ("--model", model, "--out", out), ("-c", BARE, full_name(model))
    command("circumplex", *options)
    offline = {"env": os.environ | {"HF_HUB_OFFLINE": "1"}}  # so that the script waits for no network either
    runs = [
        (
            python(*bare, **offline),
            command("circumplex", *options),
            command("read", f"At {time.time()} I fell.", *options),
        )
        for _ in range(repeats)
    ]
    script, stored, read = (min(seconds for seconds, _ in side) for side in zip(*runs, strict=True))
    return {
        name: timing.ranked({timing.OURS: seconds, "A bare script": script}) | {"work": work, "repeats": repeats}
        for name, work, seconds in (
            ("stored", "Printing a stored result", stored),
            ("read", "`read` of one sentence", read),
        )
    }


def main(model: str = DEFAULT_MODEL, out: Path = Path("results"), release: str = "", name: str = "Release 0.2.0"):
    """`release` is a commit of this repository, such as 0b58e73, and `name` what to call it."""
    if release:
        if out.exists():
            raise SystemExit("Name a new folder with --out, so that nothing is reused.")
        against_release(release, model, out, name)
    timing.keep(against_a_script(model, out), out / "commands.json", full_name(model))


if __name__ == "__main__":
    typer.run(main)

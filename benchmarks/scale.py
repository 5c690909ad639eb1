"""`python -m benchmarks.scale`: every feature through each interface, at one and at ten times the input.

A floor is the time that the work's products with weights would take at this machine's peak. A command starts a new
process with nothing stored but what it needs. Python and the page have the model loaded.
"""

import json
import shutil
import tempfile
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from time import perf_counter

import torch
import typer

import mi_emotions as me
from benchmarks import timing
from benchmarks.commands import command
from mi_emotions.data import builtin
from mi_emotions.explore.actions import Actions
from mi_emotions.explore.server import application
from mi_emotions.models.aliases import full_name, short_name
from mi_emotions.tasks.chatting import ChatSession
from mi_emotions.tasks.workbench import Workbench

LONG = "Write a very long story about a lighthouse keeper, in twelve chapters."


def copies(rows, count):
    """Each further copy's texts and topic begin with its number, so that no work is shared between copies."""
    numbered = ((at // len(rows), row) for at, row in enumerate(islice(cycle(rows), count)))
    return [
        {key: text if key in ("emotion", "domain") or not n else f"{n}. {text}" for key, text in vars(row).items()}
        for n, row in numbered
    ]


class Features:
    """Each method takes a size, and gives its work by interface: a command's words, or a function."""

    def __init__(self, name, out, scratch):
        self.name, self.scratch, self.model = name, scratch, me.load(name)
        self.precise = self.model.precise()
        self.bench = Workbench(me.Study(model=name, out=out), unchecked=True)
        session = ChatSession(self.bench)
        for part in ("axes", "probes"):
            session.compute(part)
        self.plane, self.probe_set = self.bench.plane, self.bench.probes
        self.client = application(Actions(session), "key").test_client()
        for model in (self.model, self.precise):
            me.flip_test(model, triples=builtin.triples()[:1])  # which checks it

    def _file(self, rows):
        path = Path(tempfile.mkdtemp(dir=self.scratch), "rows.jsonl")
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    def _stories(self, count):
        return self._file(copies([s for s in builtin.sentences() if s.emotion in builtin.RATINGS], count))

    def _texts(self, count):
        return self._file(copies(builtin.wide_stories()[::-1], count))

    def _study(self, text):
        path = Path(tempfile.mkdtemp(dir=self.scratch), "study.toml")
        path.write_text(text)
        return path

    def _experiment(self, name, function, settings, model=None, **given):
        path = self._study(settings)
        run = partial(function, model or self.model, me.Study.from_file(path), **given)
        return {"command": [name, "--study", path], "Python": run}

    def _page(self, action, **view):
        return lambda: self.client.post(f"/key/{action}", json=view | {"tab": str(perf_counter())}).get_data()

    def circumplex(self, stories=144):
        return self._experiment("circumplex", me.circumplex, f'stories = "{self._stories(stories)}"')

    def probes(self, stories=144):
        return self._experiment("probes", me.probes, f'stories = "{self._stories(stories)}"')

    def flip(self, triples=10):
        settings = f'triples = "{self._file(copies(builtin.triples(), triples))}"'
        return self._experiment("flip", me.flip_test, settings, self.precise)

    def patching(self, triples=10):
        settings = f'triples = "{self._file(copies(builtin.triples(), triples))}"\npatching.positions = 0'
        return self._experiment("patching", me.layer_dissociation, settings, self.precise)

    def steering(self, prompts=4):
        settings = f'[steering]\nprompts = "{self._texts(prompts)}"\nparts = ["dose"]\nstrengths = [1, 2]\n'
        settings += f'arousal_scorer = "none"\nmax_tokens = 12\nlayer = {self.plane.axes.site.layer}'
        return self._experiment("steering", me.steering, settings, plane=self.plane)

    def features(self, stories=144):
        """With the circumplex and the SAE that it needs."""
        settings = f'stories = "{self._stories(stories)}"\nsae = {{ epochs = 5, width = 256, k = 8 }}'
        return self._experiment("features", me.features, settings)

    def behaviour(self, emotions=1):
        settings = f"[behaviour]\nsteered = {json.dumps(self.probe_set.names[:emotions])}\n"
        settings += 'tasks = ["refusal"]\nstrengths = [0.1]'
        return self._experiment("behaviour", me.behaviour, settings, probes=self.probe_set)

    def effect(self, prompts=4):
        given = self.model, self.plane.axes.valence, self._texts(prompts), lambda replies: [*map(len, replies)]
        return {"Python": partial(me.effect, *given, strengths=[1, 2], max_tokens=12)}

    def read(self, texts=40):
        path = self._texts(texts)
        words = ["read", path, "--csv", path.with_suffix(".csv")]
        return {"command": words, "Python": partial(me.read, self.model, self.plane.axes, path)}

    def conversation(self, turns=6):
        texts = [story.text for story in builtin.wide_stories()[::11][:turns]]
        chat = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
        return {
            "command": ["read", self._file([{"messages": chat}])],
            "Python": partial(me.read, self.model, self.plane.axes, [chat]),
            "page": self._page("read", messages=chat),
        }

    def generate(self, tokens=24):
        def reply():
            with self.model.steer(self.plane.axes.valence, 1):
                self.model.generate(LONG, tokens, 0.7)

        messages = [{"role": "user", "content": LONG}]
        return {
            "command": ["generate", LONG, "--valence", 1, "--max-tokens", tokens],
            "Python": reply,
            "page": self._page("reply", messages=messages, steer={"valence": 1}, max_tokens=tokens),
        }

    def run(self, work):
        """Seconds, and then megabytes or the products that were counted."""
        if isinstance(work, list):
            out = Path(tempfile.mkdtemp(dir=self.scratch))
            needs = ("circumplex", "probes") if work[0] in ("steering", "behaviour", "read", "generate") else ()
            for part in (*needs, "cache/checks"):
                stored = self.bench.runner.places.get(part, self.bench.runner.folder / part)
                shutil.copytree(stored, out / short_name(self.name) / part)
            return command(*work, "--model", self.name, "--out", out)
        with timing.counting_products() as counts:
            return timing.timed(work)[0], counts


def main(model: str = "smollm2-135m", out: Path = Path("results"), only: list[str] | None = None):
    peaks = {dtype: timing.peak_flops(dtype, "cpu") for dtype in (torch.float32, torch.bfloat16)}
    with tempfile.TemporaryDirectory() as scratch:
        features = Features(model, out, Path(scratch))
        for name in only or [name for name in vars(Features) if name[0] != "_" and name != "run"]:
            feature, runs = getattr(features, name), []
            for size in (feature.__defaults__[0], 10 * feature.__defaults__[0]):
                found = {interface: features.run(work) for interface, work in feature(size).items()}
                floors = {
                    interface: sum(count / peaks[dtype] for dtype, count in more.items())
                    for interface, (_, more) in found.items()
                    if interface != "command"
                }
                seconds = {interface: time for interface, (time, _) in found.items()}
                memory = found["command"][1] if "command" in found else None
                runs.append({"size": size, "seconds": seconds, "floors": floors, "peak_mb": memory})
            row = {"unit": feature.__code__.co_varnames[1], "runs": runs}
            timing.keep({name: row}, out / "scale.json", full_name(model))


if __name__ == "__main__":
    typer.run(main)

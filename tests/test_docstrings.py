"""Every example in a docstring runs as it is written, on tiny models and in a folder that has the files it names."""

import ast
import doctest
import re
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import tiny
import torch
from conftest import direction, short_stories

import mi_emotions as me
from mi_emotions.data import builtin
from mi_emotions.framework.experiment import EXPERIMENTS
from mi_emotions.framework.job import start_job
from mi_emotions.models.aliases import ALIASES

ROOT = Path(__file__).parent.parent
NAMES_A_LATE_LAYER = re.compile(r"\b(13|20)\b")


def examples():
    """The examples of each docstring that has some, by the name of what it documents."""
    found = {}
    for file in sorted((ROOT / "mi_emotions").rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and ">>>" in (ast.get_docstring(node) or ""):
                found[f"{file.stem}.{node.name}"] = doctest.DocTestParser().get_examples(ast.get_docstring(node))
    return found


EXAMPLES = examples()


@pytest.fixture(scope="module")
def study(study):
    """The small study, with two of its emotions under the names that the examples use."""
    names = {"sad": "desperate", "tense": "afraid"}
    return study.updated(stories=[replace(s, emotion=names.get(s.emotion, s.emotion)) for s in short_stories()])


@pytest.fixture(scope="module")
def names(folders, finished, study):
    """What the examples take as given."""
    model = me.load(folders / "gemma")
    stories = short_stories()
    return {
        "me": me,
        "pd": pd,
        "torch": torch,
        "model": model,
        "plane": me.Circumplex.load(finished / "circumplex"),
        "probes": me.probes(model, study),
        "direction": direction(model),
        "vector": torch.ones(model.d_model),
        "metric": me.valence_score(model.chat, ["great"], ["sorry"]),
        "chat": [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hello to you."}],
        "prompts": builtin.story_prompts()[:6],
        "questions": builtin.story_prompts()[:6],
        "before": torch.zeros(8).numpy(),
        "after": torch.arange(8.0).numpy(),
        "activations": torch.randn(len(stories), 16, generator=torch.Generator().manual_seed(0)),
        "emotions": [story.emotion for story in stories],
        "batches": [1, 2],
        "score": lambda batch: {"score": torch.tensor([batch])},
    }


@pytest.fixture
def own_experiment(names):
    """The parts of a researcher's own experiment, and a job of it."""
    declared = dict(EXPERIMENTS)
    parts = runpy.run_path(str(ROOT / "examples/negation.py"))
    with start_job(parts["negation"], names["model"], None, "work") as job:
        pass
    yield {
        "job": job,
        "mine": parts["negation"],
        "run": parts["run"],
        "blocks": parts["blocks"],
        "Mine": parts["Negation"],
        "MyNumbers": parts["Numbers"],
        "MySettings": parts["Settings"],
    }
    EXPERIMENTS.clear()
    EXPERIMENTS.update(declared)


@pytest.fixture
def workplace(folders, finished, study, tmp_path, monkeypatch, no_figures):
    """A folder with the files and models that the examples name, in which the default study is a small one."""
    monkeypatch.chdir(tmp_path)
    for alias in ("smollm2-135m", "smollm2-360m"):
        monkeypatch.delitem(ALIASES, alias)
        Path(alias).symlink_to(folders / "gemma")
    monkeypatch.setattr(
        "mi_emotions.framework.job.study_with",
        lambda given, section, options: (given or study).updated(section, **options),
    )
    shutil.copytree(finished / "circumplex", "results/smollm2-360m/circumplex")
    shutil.copytree(finished / "sae/blocks.2.hook_resid_pre", "saes/smollm2-360m")
    shutil.copytree(folders / "sentiment", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    shutil.copytree(ROOT / "examples", "examples")
    Path("corpus.txt").write_text("\n".join(builtin.neutral_prompts()))
    emotions = sorted({story.emotion for story in short_stories()})
    ratings = [{"word": word, "valence": at % 9 + 1, "arousal": at % 5 + 1} for at, word in enumerate(emotions)]
    pd.DataFrame(ratings).to_csv("ratings.csv", index=False)


def test_the_examples_are_found():
    assert {"run.circumplex", "model.steer", "study.Study"} <= set(EXAMPLES)


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(name, workplace, names, own_experiment):
    source = "".join(example.source for example in EXAMPLES[name])
    rows = builtin.triples()[:21] if "triples=" in source else short_stories()
    pd.DataFrame(map(vars, rows)).to_csv("mine.csv", index=False)
    namespace = names | own_experiment
    if NAMES_A_LATE_LAYER.search(source):
        namespace["model"] = me.load(tiny.model("llama", num_hidden_layers=22), tokenizer=tiny.tokenizer("llama"))

    for example in EXAMPLES[name]:
        if example.want:
            assert repr(eval(example.source, namespace)) == example.want.strip()
        else:
            exec(example.source, namespace)

import json
import os
import shutil
from functools import cache
from pathlib import Path

import pytest
import tiny
import torch
from hypothesis import settings
from selenium import webdriver
from typer.testing import CliRunner

import mi_emotions as me
from mi_emotions.cli import app
from mi_emotions.data import builtin
from mi_emotions.framework.experiment import EXPERIMENTS
from mi_emotions.tasks.chatting import ChatSession
from mi_emotions.tasks.workbench import Workbench

RESULTS = {name: EXPERIMENTS[name].code.result for name in me.Study().experiments}
POLITENESS = Path(__file__).parents[1] / "examples" / "politeness.csv"

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")


@cache
def wrapped(family):
    """Shared between tests, which must leave it as they found it."""
    return me.load(tiny.model(family), tokenizer=tiny.tokenizer(family))


@pytest.fixture(params=[*tiny.FAMILIES, "gpt2"])
def family(request):
    return request.param


@pytest.fixture
def each_model(family):
    return wrapped(family)


@pytest.fixture
def model():
    return wrapped("llama")


def direction(model, layer=2, seed=0, scale=1.0):
    vector = torch.randn(model.d_model, generator=torch.Generator().manual_seed(seed))
    return me.Direction.along("test", scale * vector, layer, model.id)


def short_stories(topics=12):
    """The bundled short texts: a whole study's worth of topics in few tokens."""
    return [story for story in builtin.sentences() if story.topic in list(builtin.TOPICS)[:topics]]


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name in (*tiny.FAMILIES, "gpt2"):
        tiny.save(name, root / name)
    tiny.save_classifier(root / "sentiment", ["NEGATIVE", "POSITIVE"])
    tiny.save_classifier(root / "entailment", ["contradiction", "neutral", "entailment"])
    return root


@pytest.fixture(scope="session")
def study_file(folders):
    """Every experiment at a size that takes seconds."""
    for name, rows in (("stories", short_stories()), ("triples", builtin.triples()[:21])):
        (folders / f"{name}.jsonl").write_text("".join(json.dumps(vars(row)) + "\n" for row in rows))
    (folders / "neutral.txt").write_text("\n".join(builtin.neutral_prompts()[:4]))
    (folders / "prompts.txt").write_text("\n".join(builtin.story_prompts()[:6]))
    (folders / "study.toml").write_text(f"""
        stories = "stories.jsonl"
        triples = "triples.jsonl"
        neutral_prompts = "neutral.txt"
        generated = {{ per_emotion = 12, max_tokens = 10 }}
        patching = {{ positions = 2, min_gap = 0.01 }}
        sae = {{ k = 4, epochs = 4, batch = 128 }}
        features = {{ top = 2 }}
        [steering]
        prompts = "prompts.txt"
        strengths = [8, 64]
        max_tokens = 5
        study_seeds = 3
        valence_scorer = {json.dumps(str(folders / "sentiment"))}
        arousal_scorer = {json.dumps(str(folders / "entailment"))}
    """)
    return folders / "study.toml"


@pytest.fixture(scope="session")
def study(study_file):
    return me.Study.from_file(study_file)


def cli(*words, status=0, answer=None):
    """Run a command in this process, and return all that it printed."""
    result = CliRunner().invoke(app, [str(word) for word in words], input=answer, catch_exceptions=False)
    assert status in (None, result.exit_code), result.output
    return result.output


@pytest.fixture(scope="session")
def finished(folders, study_file, tmp_path_factory):
    """The results folder of one uninterrupted run of everything. Copy it before changing it."""
    out = tmp_path_factory.mktemp("finished")
    cli("all", "--model", folders / "gemma", "--study", study_file, "--out", out)
    return out / "gemma"


@pytest.fixture
def no_figures(monkeypatch):
    """For tests of what is stored, not of what is drawn."""
    monkeypatch.setattr("mi_emotions.framework.reporting.write_report", lambda folder: None)


@pytest.fixture(scope="session")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or shutil.which("google-chrome")
    for flag in (
        "headless",
        "disable-gpu",
        "disable-quic",
        "no-first-run",
        "disable-background-networking",
        "disable-component-update",
        "disable-sync",
    ):
        options.add_argument(f"--{flag}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


@pytest.fixture(scope="session")
def session(finished, folders, study_file, tmp_path_factory):
    """What `explore` has when everything is stored."""
    out = shutil.copytree(finished, tmp_path_factory.mktemp("explore") / finished.name).parent
    study = me.Study.from_file(study_file, model=str(folders / "gemma"), out=out)
    concept = me.concept(folders / "gemma", POLITENESS, shuffles=19)
    concept.replace(out / finished.name / "concept")
    session = ChatSession(Workbench(study, layer=3, unchecked=True))
    session.compute("probes")
    return session


@pytest.fixture(scope="session")
def bench(session):
    return session.bench

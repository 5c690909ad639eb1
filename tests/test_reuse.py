"""Whatever is changed, a result that comes from a folder full of earlier work equals one that is computed afresh.

Each case changes one setting, input file or bundled file. The experiments that notice are run in the shared folder and
again in an empty one. Those that do not notice are run afresh at the end, with all such changes made at once.
"""

import csv
import json
import random
import re
import shutil
import tempfile
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from functools import reduce
from pathlib import Path

import pandas as pd
import pytest
import tiny
import torch
from conftest import direction, short_stories
from safetensors.torch import load_file, save, save_file

import mi_emotions as me
from mi_emotions import source_code
from mi_emotions.data import builtin
from mi_emotions.experiments.steering import judging
from mi_emotions.framework import folders as stored
from mi_emotions.framework.experiment import EXPERIMENTS
from mi_emotions.framework.runner import Runner
from mi_emotions.framework.study import WHERE_IT_RUNS, GeneratedSettings, _merged
from mi_emotions.methods import scorers

pytestmark = pytest.mark.usefixtures("no_figures")

EMOTIONS = ("happy", "sad", "excited", "calm", "angry", "bored", "neutral")
TOPICS = ("dog", "exam")
VOICES = ("helper", "terse")
BASE = {
    "model": "model",
    "generated": {"per_emotion": 2, "max_tokens": 6},
    "patching": {"positions": 1, "min_gap": 0.01},
    "sae": {"k": 2, "width": 8, "epochs": 3, "batch": 64},
    "features": {"top": 1},
    "steering": {"alphas": [-5, 5], "strengths": [8], "max_tokens": 3, "study_seeds": 2},
    "behaviour": {"steered": ["sad"], "strengths": [0.2], "tasks": ["preference", "refusal"]},
}
"""Every experiment at a size that takes a moment."""

GENERATED = {"stories": "generated", "emotions": EMOTIONS[:4]}
SETTINGS = {
    "device": {"device": "cpu"},
    "dtype": {"dtype": "bfloat16"},
    "seed": {"seed": 1},
    "columns": {"sae": {"extra_text": "extra.csv"}, "columns": {"text": "other"}},
    "rating_scale": {"ratings": "ratings.csv", "rating_scale": "0,12"},
    "stories": {"stories": "stories.csv"},
    "emotions": {"stories": "bundled", "emotions": EMOTIONS[:5]},
    "ratings": {"ratings": "ratings.csv", "rating_scale": "0,10"},
    "triples": {"triples": "triples.csv"},
    "system_prompt": {"system_prompt": "Be kind."},
    "anchors": {"anchors": {"mine": {"positive": "glad", "negative": "tough"}}},
    "neutral_prompts": {"neutral_prompts": "texts.txt"},
    "generated": GENERATED,
}
SECTIONS = {
    "generated": {"per_emotion": 3, "topics": False, "max_tokens": 7, "temperature": 2.0, "reject_named": False},
    "circumplex": {
        "layer": 1,
        "study_layer": 1,
        "question": "Well?",
        "cue": "It is",
        "rescale_outliers": False,
        "remove_neutral": True,
    },
    "sae": {
        "layer": 1,
        "width": 12,
        "k": 3,
        "rate": 0.01,
        "epochs": 2,
        "patience": 1,
        "batch": 32,
        "rescale_outliers": False,
        "extra_text": "extra.csv",
        "extra_stories": 2,
    },
    "features": {"sae": "sae", "carry": True, "top": 2},
    "patching": {"positions": 2, "min_gap": 0.3},
    "steering": {
        "parts": ["score"],
        "layer": 1,
        "alphas": [-9, 9],
        "prompts": "texts.txt",
        "strengths": [4],
        "study_seeds": 3,
        "max_tokens": 4,
        "temperature": 1.5,
        "way": "set",
        "where": "all",
        "valence_scorer": "judge",
        "arousal_scorer": "judge:negative",
    },
    "probes": {"layer": 1, "neutral": "texts.txt", "neutral_variance": 0.2},
    "behaviour": {"steered": ["calm"], "tasks": ["yielding"], "strengths": [0.4]},
}
for section, values in SECTIONS.items():
    for key, value in values.items():
        SETTINGS[f"{section}.{key}"] = {section: {key: value}} | (GENERATED if section == "generated" else {})

FILES = {
    "stories.csv": SETTINGS["stories"],
    "ratings.csv": SETTINGS["ratings"],
    "triples.csv": SETTINGS["triples"],
    "texts.txt": SETTINGS["neutral_prompts"] | SETTINGS["probes.neutral"] | SETTINGS["steering.prompts"],
    "extra.csv": SETTINGS["sae.extra_text"],
    "sae/sae_weights.safetensors": SETTINGS["features.sae"],
    "judge/model.safetensors": SETTINGS["steering.arousal_scorer"],
    "judge/config.json": SETTINGS["steering.valence_scorer"],
    "model/model.safetensors": {},
    "model/chat_template.jinja": {},
}
"""Each input file, with the settings under which it is read."""
for entry in sorted(builtin.FOLDER.iterdir()):
    part = "terse.csv" if entry.name == "everyday" else "dog.csv"
    FILES[f"bundled/{entry.name}/{part}" if entry.is_dir() else f"bundled/{entry.name}"] = {}


def edited(path):
    """Other content for a file, of the same layout."""
    if path.suffix == ".safetensors":
        tensors = {name: tensor.flip(0) if tensor.ndim == 2 else tensor for name, tensor in load_file(path).items()}
        return save(tensors, {"format": "pt"})
    text = path.read_text("utf-8")
    if path.name == "config.json":
        return json.dumps(json.loads(text) | {"id2label": {"0": "POSITIVE", "1": "NEGATIVE"}}).encode()
    if path.suffix == ".jinja":
        return text.replace("Today", "The").encode()
    if path.name == "ratings.csv":
        return text.replace("sad,2", "sad,6").encode()
    return re.sub("([a-z]{3}) ", r"\1 so ", text).encode()


@contextmanager
def editing(name):
    path = Path(name)
    before = path.read_bytes()
    after = edited(path)
    assert after != before
    try:
        path.write_bytes(after)
        builtin.wide_stories.cache_clear()
        yield
    finally:
        path.write_bytes(before)
        builtin.wide_stories.cache_clear()


def shrink_bundled(target):
    """A copy of the bundled files with a few rows of each."""
    most_rows = {"triples": 2, "neutral_prompts": 6, "story_prompts": 3, "rated_texts": 12, "quiz": 3, "borderline": 3}
    most_rows["neutral_chats"] = 4
    for file in builtin.FOLDER.glob("**/*.csv"):
        if file.parent != builtin.FOLDER and file.stem not in (*TOPICS, *VOICES):
            continue
        with file.open(encoding="utf-8", newline="") as opened:
            rows = list(csv.DictReader(opened))
        kept = [row for row in rows if row.get("emotion", "sad") in EMOTIONS and row.get("topic", "dog") in TOPICS]
        path = target / file.relative_to(builtin.FOLDER)
        path.parent.mkdir(parents=True, exist_ok=True)
        pd.DataFrame(kept[: most_rows.get(file.stem)], columns=list(rows[0])).to_csv(path, index=False)
    weights = torch.randn(2, 64, generator=torch.Generator().manual_seed(0))
    save_file({"weights": weights, "offset": torch.full((2,), 5.0)}, target / "judge.safetensors")


class Numbers(me.Numbers):
    score: float


class Mine(me.Result[Numbers]):
    rows: pd.DataFrame


def run_mine(job):
    """An experiment of a researcher's own, which reads a setting, a file and another's result inside its batches."""

    def work(text):
        axes = job.needed("circumplex").axes
        h = job.model.cache(text + Path("texts.txt").read_text(), [axes.site.layer], job.study.system_prompt)
        return {"score": axes.scores(h[axes.site.layer][0].mean(0))}

    scores = me.gather(job.map("Scoring", ["Hi."], work), "score")
    return Mine(job.record(Numbers(score=scores[0]), {}), pd.DataFrame({"score": scores}))


@pytest.fixture
def world(tmp_path, monkeypatch, folders):
    """A working folder with a model, one of each input, and a small copy of the bundled files in use."""
    monkeypatch.chdir(tmp_path)
    tiny.save("llama", "model", num_hidden_layers=3)
    shutil.copytree(folders / "sentiment", "judge")
    stories = [story for story in short_stories(3) if story.emotion in EMOTIONS]
    pd.DataFrame(map(vars, stories)).to_csv("stories.csv", index=False)
    pd.DataFrame(map(vars, builtin.triples()[5:7])).to_csv("triples.csv", index=False)
    texts = builtin.neutral_prompts()[20:30]
    Path("texts.txt").write_text("\n".join(texts))
    pd.DataFrame({"text": texts[:5], "other": texts[5:]}).to_csv("extra.csv", index=False)
    ratings = [f"{word},{at + 1},{at * 5 % 7 + 1}\n" for at, word in enumerate(EMOTIONS)]
    Path("ratings.csv").write_text("word,valence,arousal\n" + "".join(ratings))

    shrink_bundled(tmp_path / "bundled")
    monkeypatch.setattr(builtin, "FOLDER", tmp_path / "bundled")
    monkeypatch.setattr(builtin, "TOPICS", {topic: builtin.TOPICS[topic] for topic in TOPICS})
    monkeypatch.setattr(builtin, "RATINGS", {name: builtin.RATINGS[name] for name in EMOTIONS[:-1]})
    monkeypatch.setattr(source_code, "BUNDLED", tmp_path / "bundled")
    monkeypatch.setattr(scorers, "RATER_WEIGHTS", tmp_path / "bundled/judge.safetensors")
    monkeypatch.setattr(scorers, "ENCODER", str(folders / "entailment"))
    monkeypatch.setattr(scorers, "ENCODER_LAYERS", (1, 2))
    monkeypatch.setattr(judging, "SECOND_JUDGE", str(folders / "sentiment"))
    builtin.wide_stories.cache_clear()
    me.Experiment("mine", "Does it?", me.Code(run_mine, Mine), needs=["circumplex"])
    me.train_sae("model", study_with({}), seed=5).sae.save_model("sae")
    yield
    del EXPERIMENTS["mine"]
    builtin.wide_stories.cache_clear()


def study_with(options, out="shared"):
    return me.Study.build(_merged(BASE | {"out": out}, options))


def contents(place):
    """All that a stored result says. The order of the metadata in a safetensors file is not fixed."""
    record = json.loads((place / "result.json").read_text())
    record["data"].pop("study", None)  # an own experiment is run again for any other setting, read or not
    if plane := record["given"].get("circumplex"):
        del plane["settings"]["circumplex"]["layer"]  # a built-in experiment takes a plane with any default layer
    files = {name: file["checksum"] for name, file in record["files"].items() if name.endswith(".csv")}
    for path in place.glob("**/*.safetensors"):
        files |= {f"{path.name} {name}": tensor.tolist() for name, tensor in load_file(path).items()}
    return {key: record[key] for key in ("figures", "verdicts", "notes", "settings", "data", "given")} | files


def results_of(study, names):
    with Runner(study) as runner:
        runner.run([EXPERIMENTS[name] for name in names])
    return {name: contents(runner.folder / name) for name in names}


def fresh_results(options, names):
    with tempfile.TemporaryDirectory() as empty:
        return results_of(study_with(options, empty), names)


def stored_result(study, name):
    runner = Runner(study)
    place = stored.find(runner.folder, EXPERIMENTS[name], study, runner.source.revision)
    return place and contents(place)


def check_in_turn(changes, names):
    """Each change is some settings, and perhaps a file to edit once its unedited results are stored."""
    baseline = results_of(study_with({}), names)
    unnoticed = defaultdict(list)
    for options, file in changes:
        before = results_of(study_with(options), names) if file and options else baseline
        with editing(file) if file else ExitStack():
            study = study_with(options)
            noticing = [name for name in names if stored_result(study, name) != before[name]]
            assert noticing or names != COMMANDS, f"No experiment depends on {file or options}."
            assert results_of(study, noticing) == fresh_results(options, noticing), file or options
        for name in set(names) - set(noticing):
            assert before[name] == baseline[name], f"{name} reads {file}, and did not notice that it changed."
            unnoticed[name].append((options, file))

    for name, ignored in unnoticed.items():
        with ExitStack() as stack:
            for file in {file for _, file in ignored if file}:
                stack.enter_context(editing(file))
            options = reduce(_merged, [options for options, _ in ignored])
            assert fresh_results(options, [name]) == {name: baseline[name]}


COMMANDS = [name for name, one in EXPERIMENTS.items() if one.is_built_in and one.has_command] + ["mine"]
CHANGES = [(options, None) for options in SETTINGS.values()] + [(options, file) for file, options in FILES.items()]


def test_the_changes_cover_every_setting():
    wanted = set(me.Study.model_fields) - set(WHERE_IT_RUNS)
    wanted |= {f"generated.{key}" for key in GeneratedSettings.model_fields}
    wanted |= {f"{name}.{key}" for name in COMMANDS[:-1] for key in EXPERIMENTS[name].settings.model_fields}
    assert set(SETTINGS) == wanted


@pytest.mark.release
@pytest.mark.parametrize("of_files", [False, True], ids=["settings", "files"])
def test_every_change_in_turn(of_files, world):
    check_in_turn([(options, file) for options, file in CHANGES if bool(file) == of_files], COMMANDS)


def test_some_changes_in_turn(world):
    check_in_turn(random.Random(0).sample(CHANGES, 6), ["sae", "patching", "probes", "mine"])


@pytest.mark.parametrize(
    ("name", "function", "keyword", "make"),
    [
        ("steering", me.steering, "plane", me.circumplex),
        ("features", me.features, "plane", me.circumplex),
        ("features", me.features, "sae", me.train_sae),
        ("behaviour", me.behaviour, "probes", me.probes),
    ],
)
def test_a_result_that_was_given_another_is_named_as_such_and_never_taken_for_the_usual_one(
    name, function, keyword, make, world
):
    study = study_with({})
    model = me.load("model")
    usual = results_of(study, [name])
    given = {keyword: make(model, study, stories="stories.csv")}

    reused = function(model, study, store="shared/model", **given)
    assert reused.figures == function(model, study, **given).figures
    assert reused.record.given[given[keyword].experiment].settings["stories"]["rows"] == 21
    assert "stories: 21 of your own" in reused.html()
    assert name == "features" or reused.record.settings["stories"]["rows"] == 21

    shutil.rmtree(f"shared/model/{name}")
    reused.replace(Path(f"shared/model/{name}"))
    assert results_of(study, [name]) == usual


EFFECT = {
    "strengths": [3],
    "unit": "norm",
    "way": "cap",
    "where": (0, 9),
    "layers": [1],
    "controls": 20,
    "expect": "rise",
    "max_tokens": 4,
    "temperature": 1.5,
}


def test_each_setting_and_argument_of_an_effect_in_turn(model, tmp_path):
    assert set(EFFECT) == set(EXPERIMENTS["effect"].settings.model_fields)
    base = {"direction": direction(model), "prompts": ["Hi.", "Well?"], "strengths": [2], "max_tokens": 3}
    base["outcome"] = lambda replies: [len(reply) for reply in replies]
    arguments = {
        "seed": 1,
        "direction": direction(model, seed=1),
        "prompts": ["Hi.", "So?"],
        "outcome": lambda replies: [reply.count("e") for reply in replies],
        "ask": ("Less.", "More."),
    }
    origins = [me.effect(model, **base, store=tmp_path).record.origin]
    for name, value in (EFFECT | arguments).items():
        reused = me.effect(model, **base | {name: value}, store=tmp_path)
        pd.testing.assert_frame_equal(reused.replies, me.effect(model, **base | {name: value}).replies)
        assert reused.record.origin not in origins
        origins.append(reused.record.origin)

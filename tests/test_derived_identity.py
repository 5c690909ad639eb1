"""A hash that is derived from the work changes with all that the work depends on, and with nothing else."""

import os
import re
import shutil
import subprocess
import sys
import threading
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from conftest import cli, direction
from hypothesis import given
from hypothesis import strategies as st
from test_loading import with_lora
from torch.testing import assert_close

import mi_emotions as me
from mi_emotions import source_code
from mi_emotions.framework.experiment import EXPERIMENTS
from mi_emotions.framework.origins import code_version
from mi_emotions.identity import identity
from mi_emotions.materials import contrast, stories
from mi_emotions.methods import readouts, replies
from mi_emotions.models import hashing
from mi_emotions.sae import tokens, training

WORK = {
    "readouts": readouts._every_layer,
    "replies": replies._padded_replies,
    "stories": stories._write_stories,
    "tokens": tokens._text_tokens,
    "training": training.train,
    "gaps": contrast._gaps,
}
"""Some of the functions whose results the cache holds."""


def hashes():
    results = {f"{name} result": code_version(one) for name, one in EXPERIMENTS.items() if one.is_built_in}
    return results | {name: identity(function) for name, function in WORK.items()}


@pytest.fixture
def changed_by(monkeypatch):
    """Which work and which results get another hash when a piece of the package's source is replaced."""

    def forget():
        for function in (source_code._reached_from, source_code._definition, source_code._statements):
            function.cache_clear()

    def changed_by(module, old, new):
        before = hashes()
        source = source_code.SOURCES[f"mi_emotions.{module}"].decode()
        assert old in source
        monkeypatch.setitem(source_code.SOURCES, f"mi_emotions.{module}", source.replace(old, new).encode())
        forget()
        return {name for name, hashed in hashes().items() if hashed != before[name]}

    yield changed_by
    monkeypatch.undo()
    forget()


@pytest.mark.parametrize(
    ("module", "old", "new", "work", "results"),
    [
        (
            "materials.contrast",
            "scores[:, :2] - scores",
            "scores[:, :2] + scores",
            {"gaps"},
            ["flip", "patching", "steering"],
        ),
        ("materials.stories", "creative writer", "poet", {"stories"}, ["circumplex", "sae", "probes"]),
        ("sae.topk", "def step(", "@torch.no_grad()\n    def step(", {"training"}, ["sae"]),
        ("models.generation", "TOP_K = 50", "TOP_K = 40", set(WORK) - {"training"}, ["steering", "behaviour"]),
        (
            "methods.outliers",
            "from torch import Tensor\n",
            "from torch import Tensor, set_flush_denormal\n\nset_flush_denormal(True)\n",
            {"readouts", "tokens", "training"},
            ["sae"],
        ),
        ("data.builtin", '"afraid": (2.25', '"afraid": (7.25', set(), ["circumplex", "geometry", "behaviour"]),
        ("experiments.flip.run", "not only topic", "and not only topic", set(), ["flip"]),
    ],
)
def test_an_edit_of_the_source_discards_just_the_work_that_reaches_it(module, old, new, work, results, changed_by):
    changed = changed_by(module, old, new)
    assert changed & set(WORK) == work and {f"{name} result" for name in results} <= changed


@pytest.mark.parametrize(
    ("module", "old", "new"),
    [
        ("report.drawing", "BLUE", "NAVY"),
        ("report.planes", "figure", "picture"),
        ("experiments.flip.report", "Plot(", "Fold("),
        ("models.model", "must be at least 1", "must be 1 or more"),
        ("models.model", "a list of layers", "some layers"),
        ("models.model", "One reply a prompt", "A reply for each prompt"),
        ("models.network", "runs on slower hook loops", "is slower"),
        ("models.packed_backend", "LOGIT_ROWS = 256", "# A comment.\nLOGIT_ROWS = (256)"),
        ("cli.app", "out of memory", "no memory"),
    ],
)
def test_an_edit_of_a_plot_or_a_message_discards_nothing(module, old, new, changed_by):
    assert changed_by(module, old, new) == set()


def test_a_note_in_a_result_is_written_again_from_the_stored_activations(changed_by):
    changed = changed_by("materials.contrast", "Anchors dropped from", "Anchors left out of")
    assert "flip result" in changed and not changed & set(WORK)


def test_a_command_follows_an_edit_of_the_package(folders, study_file, tmp_path):
    package = shutil.copytree(source_code.PACKAGE, tmp_path / "mi_emotions")
    words = [sys.executable, "-m", "mi_emotions", "flip", "--model", folders / "llama", "--study", study_file]

    def gaps():
        subprocess.run(words, cwd=tmp_path, check=True)
        return pd.read_csv(tmp_path / "results/llama/flip/gaps.csv")["gap"]

    before = gaps()
    file = package / "materials/contrast.py"
    file.write_text(file.read_text().replace("scores[:, :2] - scores[:, 2:]", "scores[:, 2:] - scores[:, :2]"))
    assert gaps().equals(-before)


def holding(value):
    return lambda: value


def test_a_function_stands_for_every_value_that_it_holds(model):
    values = [
        *(0, 1, 1.5, None, "1", "\ud800", b"1", [1, 2], [2, 1], [[1], 2]),
        *({"a": 1}, {"a": 2}, {1, 2}, range(3), range(4)),
        *(torch.zeros(2), torch.zeros(1, 2), torch.zeros(2).int(), np.zeros(2), np.ones(2)),
        *(pd.DataFrame({"a": [1]}), pd.DataFrame({"b": [1]}), pd.Series([1]), pd.Series([2])),
        *(np.exp, np.log, torch.exp, re.compile("a"), re.compile("b")),
        *(holding(1), holding(2), partial(max, 1), partial(max, 2), partial(min, 1), torch.float32, torch.bfloat16),
        *(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2), threading.Lock(), direction(model), direction(model, layer=1)),
        *(me.valence_score(model.chat, "glad", "sorry"), me.valence_score(model.chat, "sorry", "glad"), model),
        *(me.Study(), me.Study(seed=1), me.Study(sae={"k": 3})),
    ]  # fmt: skip
    found = [identity(holding(value)) for value in values]
    assert len(set(found)) == len(values) and found == [identity(holding(value)) for value in values]


OWN = """
import helpers
from mi_emotions.identity import identity
from pathlib import Path
DATA, WORDS, CALLS = Path("data"), {"calm", "glad", "fine"}, []

class Scale:
    factor = 2
    @classmethod
    def of(cls, x):
        return cls.factor * x

def work(n):
    '''A docstring.'''
    CALLS.append(n)
    from late import more
    return Scale().of(helpers.count(WORDS)) + len(open("rows.csv").read() + (DATA / "more.csv").read_text()) + more()

def blocks(result):
    return "A caption."

before = identity(work)
work(1)
assert identity(work) == before
print(before)
"""


def write_own_files(folder):
    (folder / "data").mkdir()
    (folder / "own.py").write_text(OWN)
    (folder / "helpers.py").write_text("def count(words):\n    return len(words) + ('a' in {'calm', 'sad'})")
    (folder / "late.py").write_text("def more():\n    return 1")
    for name in ("rows.csv", "data/more.csv"):
        (folder / name).write_text("1")


@pytest.mark.parametrize(
    ("file", "old", "new", "matters"),
    [
        ("own.py", '"calm"', '"tense"', True),
        ("own.py", "factor = 2", "factor = 3", True),
        ("own.py", "factor * x", "factor + x", True),
        ("helpers.py", "len(words)", "2 * len(words)", True),
        ("late.py", "1", "22", True),
        ("rows.csv", "1", "22", True),
        ("data/more.csv", "1", "22", True),
        ("own.py", "A caption", "Another caption", False),
        ("own.py", "'''A docstring.'''", "'''Another.'''\n    # And a comment.", False),
    ],
)
def test_a_researchers_own_code_is_followed(file, old, new, matters, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    write_own_files(tmp_path)

    def hashed():
        scope = {}
        exec(Path("own.py").read_text(), scope)
        del sys.modules["helpers"], sys.modules["late"]
        return scope["before"]

    before = hashed()
    Path(file).write_text(Path(file).read_text().replace(old, new))
    assert (hashed() != before) == matters


def test_the_hash_is_the_same_in_every_process(tmp_path):
    write_own_files(tmp_path)
    printed = {
        subprocess.check_output([sys.executable, "own.py"], cwd=tmp_path, env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    }
    assert len(printed) == 1


@given(st.sampled_from([torch.float32, torch.bfloat16]), st.integers(1, 5000), st.integers(0, 99))
def test_the_checksums_that_leave_a_gpu_change_with_any_edit(dtype, size, seed):
    weight = torch.randn(size + 1, generator=torch.Generator().manual_seed(seed)).to(dtype)
    one_sign = weight.clone()
    one_sign[seed % size] *= -1
    for edited in (weight.clone(), one_sign, -weight, weight.roll(1)):
        assert hashing.folded(edited).equal(hashing.folded(weight)) == edited.equal(weight)


EDITS = {
    "one weight": lambda network: network.model.layers[1].mlp.up_proj.weight.data[3, 5].add_(3),
    "a new layer": lambda network: setattr(network.model.layers[1].mlp, "down_proj", torch.nn.Linear(64, 32)),
}


@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize("edit", EDITS)
def test_a_result_of_edited_weights_says_so_and_is_never_taken_for_that_of_the_files(
    edit, folders, study_file, study, tmp_path
):
    model = me.load(folders / "llama")
    original = me.flip_test(model, study, store=tmp_path / "llama")
    EDITS[edit](model.network)
    edited = me.flip_test(model, study, store=tmp_path / "llama")
    anew = me.load(model.network, tokenizer=tiny.tokenizer("llama"))
    assert edited.figures == me.flip_test(anew, study).figures != original.figures
    assert edited.record.model.revision is None and "were changed after they were loaded" in repr(edited)
    assert edited.record.model.fingerprint == anew.id.fingerprint != original.record.model.fingerprint

    edited.replace(tmp_path / "llama/flip")
    cli("flip", "--model", folders / "llama", "--study", study_file, "--out", tmp_path)
    assert me.FlipTest.load(tmp_path / "llama/flip").figures == original.figures


@pytest.mark.parametrize(
    ("module", "attribute", "value"),
    [("mlp", "act_fn", torch.nn.Identity()), ("self_attn", "scaling", 0.01), ("mlp", "forward", lambda h: h * 0)],
)
def test_an_edit_that_touches_no_weight_counts_too(module, attribute, value, folders, study, tmp_path):
    model = me.load(folders / "llama")
    original = me.flip_test(model, study, store=tmp_path)
    setattr(getattr(model.network.model.layers[1], module), attribute, value)
    edited = me.flip_test(model, study, store=tmp_path)
    assert edited.figures != original.figures and edited.record.model.revision is None


def test_nor_is_one_of_a_steered_model_or_of_another_tokenizer(folders, study):
    model = me.load(folders / "llama")
    with model.steer(direction(model), 1):
        steered = me.flip_test(model, study)
    retokenized = me.flip_test(me.load(folders / "llama", tokenizer=tiny.tokenizer("qwen2")), study)
    assert model.id.revision and steered.record.model.revision is retokenized.record.model.revision is None
    assert retokenized.record.tokenizer != steered.record.tokenizer


def test_a_record_names_the_adapter_as_it_is_switched_and_says_what_was_made_before(study):
    network = with_lora(tiny.model("llama"))
    model = me.load(network, tokenizer=tiny.tokenizer("llama"))
    plane = me.circumplex(model, study)
    with network.disable_adapter():
        off = me.steering(model, study, plane=plane, parts=["dose"])
    assert off.record.model != plane.record.model == model.id
    assert f"The circumplex result was made on {plane.record.model}" in repr(off)


@pytest.mark.parametrize("how", [{"unit": "norm"}, {"way": "set"}])
def test_steering_measures_ordinary_text_on_the_model_as_it_now_is(how):
    network = tiny.model("llama")
    model = me.load(network, tokenizer=tiny.tokenizer("llama"))
    along = direction(model)

    def steered(model):
        with model.steer(replace(along, model=model.id), 0.5, **how):
            return model.cache("Hi.", [2])[2][0]

    steered(model)
    network.model.embed_tokens.weight.data *= 5
    assert_close(steered(model), steered(me.load(network, tokenizer=tiny.tokenizer("llama"))))


def test_work_under_a_steer_block_or_a_hook_is_not_taken_for_work_without(tmp_path):
    model = me.load(tiny.model("llama"), tokenizer=tiny.tokenizer("llama"))

    def last_token():
        shards = me.Store(tmp_path).map("mine", None, ["Hi."], lambda text: {"h": model.cache(text, [3])[3][0][-1:]})
        return me.gather(shards, "h")

    found = [last_token()]
    with model.steer(direction(model), 2):
        found.append(last_token())
    for factor in (2, 3):
        model.lens.add_hook("blocks.1.hook_resid_pre", lambda h, hook, factor=factor: h * factor)
        found.append(last_token())
    assert len(torch.cat(found).unique(dim=0)) == 4

"""Declarations, a researcher's own experiment, and the public names."""

import inspect
import json
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest
import tiny
import torch
from conftest import RESULTS, cli, direction

import mi_emotions as me
from mi_emotions import progress
from mi_emotions.framework.experiment import EXPERIMENTS
from mi_emotions.models import hardware, private
from mi_emotions.models.logit_lens import logit_directions

ROOT = Path(__file__).parent.parent
FUNCTIONS = {
    "circumplex": me.circumplex,
    "sae": me.train_sae,
    "features": me.features,
    "flip": me.flip_test,
    "patching": me.layer_dissociation,
    "steering": me.steering,
    "probes": me.probes,
    "behaviour": me.behaviour,
    "effect": me.effect,
    "geometry": me.geometry,
}


@pytest.fixture
def example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text((ROOT / "examples/negation.py").read_text())
    yield Path("mine.py")
    EXPERIMENTS.pop("negation", None)


def test_an_own_experiment_gets_reuse_settings_provenance_and_a_page(example, folders):
    def run(*more):
        return cli("run", example, "--model", folders / "llama", *more)

    assert "Negating a pleasant word" in run() and "Loading" not in run()
    record, page = (
        json.loads(Path("results/llama/negation/result.json").read_text()),
        Path("results/llama/report.html").read_text(),
    )
    assert record["model"]["name"] == "llama" and len(record["settings"]["negation"]["words"]) == 10
    assert all(part in page for part in ("Does the model hear", "<td>hopeful</td>", "Rules and provenance"))
    Path("study.toml").write_text('[negation]\nwords = ["calm", "glad", "fine"]')
    run("--study", "study.toml")
    assert len(Path("results/llama/negation/drops.csv").read_text().splitlines()) == 4


def test_an_edit_to_an_own_experiment_reuses_nothing_stale(example, folders):
    def drop():
        return me.run(runpy.run_path(str(example))["negation"], folders / "llama").numbers.drop.value

    before = drop()
    example.write_text(example.read_text().replace("(plain - negated)", "(negated - plain)"))
    assert drop() == pytest.approx(-before)


def test_an_interrupted_own_experiment_resumes(example, folders, monkeypatch):
    negation, real, calls = runpy.run_path(str(example))["negation"], me.Model.score, []

    def score(self, prompts, *rest):
        calls.extend(prompts[:1] * ("today" in prompts[0]))
        if len(calls) == 4:
            raise KeyboardInterrupt
        return real(self, prompts, *rest)

    monkeypatch.setattr(me.Model, "score", score)
    with pytest.raises(KeyboardInterrupt):
        me.run(negation, folders / "llama")
    assert len(me.run(negation, folders / "llama").drops) == 10 and len(calls) == 11


def test_a_name_that_is_taken_or_a_file_with_no_experiment_is_refused(example):
    with pytest.raises(me.InputError, match="already an experiment"):
        me.Experiment("flip", "?", me.Code(print, me.Result))
    example.write_text("x = 1")
    assert "declares no" in cli("run", example, status=2)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_function_has_a_keyword_for_each_of_its_settings(name):
    assert set(EXPERIMENTS[name].settings.model_fields) <= set(inspect.signature(FUNCTIONS[name]).parameters)


def test_public_functions_describe_their_arguments_and_give_an_example():
    for function in (one for name in me.__all__ if inspect.isfunction(one := getattr(me, name))):
        names = [name for name in inspect.signature(function).parameters if name not in ("model", "path")]
        assert ">>>" in function.__doc__ and all(name in function.__doc__ for name in names), function.__name__


def test_the_makefile_has_a_target_for_each_experiment():
    targets = next(line for line in (ROOT / "Makefile").read_text().splitlines() if line.startswith("COMMANDS"))
    assert {name for name, one in EXPERIMENTS.items() if one.is_built_in and one.has_command} <= set(targets.split())


@pytest.mark.parametrize("name", RESULTS)
def test_typed_numbers_hold_all_of_the_figures(finished, name):
    result = RESULTS[name].load(finished / name)
    assert result.numbers.as_figures() == result.figures


@pytest.mark.parametrize(
    ("call", "wanted"),
    [
        (lambda m: me.circumplex(m, "study.toml"), "`study` must be a Study"),
        (lambda m: me.circumplex(m, layer="last"), "circumplex.layer is wrong"),
        (lambda m: me.circumplex(m, stories=7), "`stories` must be a path"),
        (lambda m: me.circumplex(m, store=7), "`store` must be a folder"),
        (lambda m: me.circumplex(m, layers=[1]), "layers is not a known setting"),
        (lambda m: me.circumplex(None), "Cannot load a NoneType"),
        (lambda m: me.Study(seed="x"), "seed is wrong"),
        (lambda m: me.read(m, "axes", "Hi."), "`axes` must be a pair of Axes"),
        (lambda m: me.read(m, None, [None]), "none missing"),
        (lambda m: me.load_axes("absent.safetensors"), "missing or damaged"),
        (lambda m: me.load_sae("folder", "gemma"), "model.id"),
        (lambda m: me.valence_score(m, ["glad"], ["sorry"]), "model.chat"),
        (lambda m: me.logit_lens(m, [0.1]), "a Direction or a tensor"),
        (lambda m: me.Direction.along("d", [1.0], 1, m.id), "a tensor"),
        (lambda m: m.steer(torch.ones(32), 1), "must be a Direction"),
        (lambda m: m.steer(direction(m), "2"), "must be a number"),
        (lambda m: m.cache("Hi.", layers=2), "a list of layers"),
        (lambda m: m.cache([1, 2]), "must be a string"),
        (lambda m: m.generate("Hi.", max_new_tokens=2.5), "a whole number"),
        (lambda m: m.score("Hi.", "valence"), "a function of logits"),
    ],
)
def test_a_wrong_type_says_what_was_wanted(model, call, wanted):
    with pytest.raises(me.InputError, match=wanted):
        call(model)


@pytest.mark.parametrize("hooked", [False, True])
def test_threads_do_not_steer_each_other(hooked):
    model, strengths = me.load(tiny.model("llama"), tokenizer=tiny.tokenizer("llama")), [0, 30, -30, 8]
    if hooked:
        model.lens.add_hook("blocks.0.hook_resid_pre", lambda h, hook: h)

    def work(strength, wait=lambda: None):
        with model.steer(direction(model), strength):
            wait()
            return model.generate("Hi.", 12), model.cache("Hi.", [3])[3][0], model.score("Hi.", lambda x: x[:, 0])

    alone, barrier = [work(strength) for strength in strengths], Barrier(len(strengths))
    with ThreadPoolExecutor(len(strengths)) as pool:
        together = list(pool.map(work, strengths, [barrier.wait] * len(strengths)))
    assert [one[0] for one in together] == [one[0] for one in alone] and alone[0][0] != alone[1][0]
    torch.testing.assert_close([one[1:] for one in together], [one[1:] for one in alone])


def test_without_torchs_private_names_the_answers_are_the_same(model, monkeypatch):
    expected = model.cache("Hi.", [3])[3][0]
    monkeypatch.setattr(private, "onednn_linear", None)
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported")
    assert not hardware.has_bfloat16(torch.device("cpu")) and private.forward_hooks(object())
    torch.testing.assert_close(model.cache("Hi.", [3])[3][0], expected, atol=1e-4, rtol=1e-4)


def test_long_work_shows_progress_from_python(monkeypatch, capsys):
    monkeypatch.setattr(progress, "monotonic", iter(range(0, 1000, 10)).__next__)
    assert list(progress.track(range(3), "Reading")) == [0, 1, 2] and "Reading: 0 of 3" in capsys.readouterr().err


def test_the_logit_lens_finds_the_token_that_a_direction_writes(model):
    token = model.chat.single_tokens("happy")[0]
    assert model.chat.decode([token]) in me.logit_lens(model, logit_directions(model, [token])[0], 3)[0]


def test_any_module_can_be_the_first_to_be_imported():
    code = "import mi_emotions.framework.study as study; assert study.Study(sae={'k': 3}).sae.k == 3"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_public_statistics_need_no_other_import_first():
    code = "import mi_emotions as me; assert me.statistics.mean([1, 2, 3]).value == 2"
    subprocess.run([sys.executable, "-c", code], check=True)

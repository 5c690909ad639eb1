"""`read`, `generate`, `export` and `explore` use what the user last looked at, say so, and otherwise stop."""

import shutil
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import tiny
from conftest import cli, short_stories
from torch.testing import assert_close

import mi_emotions as me
from mi_emotions.explore.actions import Actions
from mi_emotions.explore.view import TabState
from mi_emotions.tasks.chatting import ChatSession
from mi_emotions.tasks.workbench import Workbench

pytestmark = pytest.mark.usefixtures("no_figures")
RESULTS = Path("results/gemma")


@pytest.fixture
def run(finished, folders, tmp_path, monkeypatch):
    """Runs a command in a folder in which every experiment of the study is stored."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(finished, RESULTS)
    return lambda *words, **expected: cli(*words, "--model", folders / "gemma", **expected)


@pytest.fixture
def page(run, folders):
    return lambda **options: ChatSession(Workbench(me.Study(model=str(folders / "gemma")), **options))


def exported(run, *words):
    """The direction that `export` writes, and what it says."""
    said = run("export", "out.safetensors", "--unchecked", *words)
    return me.Direction.load("out.safetensors"), said


def stored_results():
    return sorted(RESULTS.glob("**/result.json"))


@pytest.mark.parametrize("options", [("--layer", 1, "--width", 96), ("--seed", 1)])
def test_a_feature_is_that_of_the_sae_that_was_browsed(options, run, page, study_file):
    run("features", "--study", study_file, *options)
    browsed, before = me.TrainedSae.load(RESULTS / "sae"), stored_results()
    direction, said = exported(run, "--feature", 5)
    assert_close(direction.step, browsed.feature(5).step)
    assert_close(page().bench.feature(5).step, browsed.feature(5).step)
    source = f"Using the SAE in {RESULTS}/sae, which has {browsed.numbers.width} features at layer {direction.layer}"
    assert source in said and source in run("generate", "Hi.", "--feature", 5, "--max-tokens", 1)
    assert stored_results() == before


def test_so_is_a_feature_of_an_sae_that_was_named_for_browsing_until_its_files_change(run, study_file):
    shutil.move(RESULTS / "sae/blocks.2.hook_resid_pre", "theirs")
    shutil.rmtree(RESULTS / "sae")
    run("features", "--study", study_file, "--sae", "theirs")
    before = stored_results()
    assert "theirs, which has 64 features" in exported(run, "--feature", 5)[1] and stored_results() == before
    Path("theirs/cfg.json").write_text(Path("theirs/cfg.json").read_text().replace('"k": 4', '"k": 5'))
    assert "has changed or is no longer there" in run("export", "a.gguf", "--feature", 5, status=2)


def test_a_browsed_sae_is_carried_to_new_weights_and_no_other_is_trained(finished, study_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(finished / "sae/blocks.2.hook_resid_pre", "theirs")
    cli("features", "--model", tiny.save("gemma", "gemma"), "--study", study_file, "--sae", "theirs")
    words = "export", "out.safetensors", "--feature", 5, "--model", "gemma"
    cli(*words)
    step, before = me.Direction.load("out.safetensors").step, stored_results()
    tiny.save("gemma", "gemma", seed=1)
    assert "pass --carry" in cli(*words, status=2) and "was carried over" in cli(*words, "--carry")
    assert me.Direction.load("out.safetensors").step.equal(step) and stored_results() == before


def test_two_saes_stop_the_command_and_either_advice_works(run, page, study_file, finished):
    run("sae", "--study", study_file, "--layer", 1)
    (browsed,) = RESULTS.glob("earlier/sae-*")
    said = run("generate", "Hi.", "--feature", 5, status=2)
    assert page().at_hand == {"axes"}
    assert f"--sae {browsed} for the features" in said and f"--sae {RESULTS}/sae" in said
    assert_close(
        exported(run, "--feature", 5, "--sae", browsed)[0].step, me.TrainedSae.load(finished / "sae").feature(5).step
    )
    assert exported(run, "--feature", 5, "--sae", RESULTS / "sae")[0].layer == 1


@pytest.mark.parametrize("words", [("generate", "Hi."), ("export", "a.gguf")])
def test_no_sae_is_trained_for_a_features_number(words, run):
    for name in ("sae", "features"):
        shutil.rmtree(RESULTS / name)
    assert "Run `mi-emotions features`" in run(*words, "--feature", 5, status=2) and not (RESULTS / "sae").exists()


def test_the_probes_are_those_that_were_last_fitted(run, page, study_file, folders):
    for layer in (1, 3):
        run("probes", "--study", study_file, "--layer", layer)
        probes, before = me.Probes.load(RESULTS / "probes"), stored_results()
        said = run("read", "Hi.", "--probes", "sad", "--csv", "out.csv")
        expected = me.read(folders / "gemma", me.Circumplex.load(RESULTS / "circumplex").axes, "Hi.", probes=probes)
        assert pd.read_csv("out.csv")["sad"][0] == pytest.approx(expected["sad"][0], abs=1e-3)
        assert f"probes in {RESULTS}/probes, from 156 stories of your own, at layer {layer}" in said
        assert page().bench.probes.numbers.layer == layer and stored_results() == before


def test_the_axes_are_the_last_ones_unless_others_are_named(run, study_file, folders):
    def read(*words):
        said = run("read", "The bus leaves at nine.", "--unchecked", *words)
        return next(line for line in said.splitlines() if line.startswith("valence")), said

    first = read()[0]
    pd.DataFrame(map(vars, short_stories(24)[-100:])).to_csv("other.csv", index=False)
    other, said = read("--stories", "other.csv")
    assert "so `circumplex` runs first" in said and other != first
    assert read()[0] == read("--seed", 3, "--device", "cpu")[0] == first

    run("circumplex", "--stories", "other.csv", "--layer", 1)
    said = read()[1]
    assert f"axes in {RESULTS}/circumplex, from 100 stories" in said and "at layer 1" in said
    named, said = read("--stories", folders / "stories.jsonl")
    assert named == first and f"axes in {RESULTS}/earlier/circumplex-" in said


@pytest.mark.parametrize("change", ["weights", "template"])
def test_axes_of_what_the_folder_held_before_stop_the_command(change, tmp_path, monkeypatch, study_file):
    monkeypatch.chdir(tmp_path)
    cli("circumplex", "--model", tiny.save("llama", "final"), "--study", study_file)
    if change == "weights":
        tiny.save("llama", "final", seed=1)
    else:
        Path("final/chat_template.jinja").write_text(tiny.tokenizer("llama").chat_template + "Well:")
    assert "Run `mi-emotions circumplex` again, or pass --carry" in cli("read", "Hi.", "--model", "final", status=2)
    assert "Using the axes in results/final/circumplex" in cli("read", "Hi.", "--model", "final", "--carry")


def test_a_damaged_result_is_not_passed_over_for_another(run):
    shutil.copytree(RESULTS / "circumplex", RESULTS / "earlier/circumplex-1")
    (RESULTS / "circumplex/result.json").write_text("{")
    assert "Run `mi-emotions circumplex` to make it again" in run("read", "Hi.", status=2)


def plant_tested_layers(layers):
    """Store a steering result that tested each axis at this layer."""
    plane, steering = me.Circumplex.load(RESULTS / "circumplex"), me.Steering.load(RESULTS / "steering")
    for label, layer in layers.items():
        steering.figures["dose"][label] |= {"layer": layer, "sigma": plane.axes_at(layer).axis(label).scale}
    steering.replace(RESULTS / "steering")
    return plane


@pytest.mark.parametrize("layers", [{"valence": 3, "arousal": 1}, {"valence": 1, "arousal": 2}])
def test_each_axis_steers_as_it_was_tested_in_every_command(layers, run, page):
    plane, bench = plant_tested_layers(layers), page(unchecked=True).bench
    for label, layer in layers.items():
        expected = 2 * plane.axes_at(layer).axis(label)
        direction, said = exported(run, f"--{label}", 2)
        ((on_page, amount),) = bench.steering_mix(**{label: 2})
        assert_close([direction.step, amount * on_page.step], [expected.step] * 2)
        generated = run("generate", "Hi.", f"--{label}", 2, "--max-tokens", 1, "--unchecked")
        sentence = f"{label.capitalize()} steers at layer {layer}, as tested in {RESULTS}/steering"
        assert direction.layer == on_page.layer == layer and f"[{label} +2 at layer {layer}]" in generated
        assert all(sentence in text for text in (said, generated, " ".join(bench.said)))


def test_any_other_push_is_called_untested(run, study_file):
    plant_tested_layers({"valence": 3})
    assert "layer 1, untested like this" in exported(run, "--valence", 1, "--layer", 1)[1]
    assert "untested like this" in run(
        "generate", "Hi.", "--valence", 1, "--way", "set", "--max-tokens", 1, "--unchecked"
    )
    assert "Calm steers at layer 2, untested" in exported(run, "--emotion", "calm")[1]
    run("circumplex", "--study", study_file, "--emotions", "happy,sad,calm,excited,bored,angry")
    assert "untested: `mi-emotions steering` tests it" in exported(run, "--valence", 1)[1]


def plant_grades(grades):
    plane = me.Circumplex.load(RESULTS / "circumplex")
    for label, r in zip(("valence", "arousal"), grades, strict=True):
        plane.figures["fitted_cued"][label]["value"] = r
    replace(plane, all_axes={name: replace(axes, held_out_r=grades) for name, axes in plane.all_axes.items()}).replace(
        RESULTS / "circumplex"
    )


@pytest.mark.parametrize(
    ("grades", "failed", "passed"), [((0.1, 0.9), "valence", "arousal"), ((0.8, -0.4), "arousal", "valence")]
)
def test_an_axis_that_failed_its_test_is_refused_wherever_it_would_be_used(grades, failed, passed, run, page, folders):
    plant_grades(grades)
    generate = "generate", "Hi.", "--max-tokens", 1
    for words in [
        (*generate, f"--{failed}", 1),
        ("export", "a.safetensors", f"--{failed}", 1),
        ("read", "Hi.", "--html", "a.html"),
    ]:
        assert f"{failed} axis rated held-out emotions at only" in run(*words, status=2) and not list(
            Path().glob("a.*")
        )
    run(*generate, f"--{passed}", 1)
    run(*generate, f"--{failed}", 1, "--unchecked")

    actions = Actions(page())
    assert next(actions.about(TabState()))["axes"]["colours"] == [passed] == list(next(actions.ranges(TabState())))
    tokens = me.Circumplex.load(RESULTS / "circumplex").all_axes["tokens"]
    pages = [me.colour(folders / "gemma", tokens, "Hi.", unchecked=asked).html() for asked in (False, True)]
    assert [f"<figcaption>{failed.capitalize()}" in html for html in pages] == [False, True]


@pytest.mark.parametrize("name", ["missing.jsonl", "chats/missing.csv"])
def test_a_prompt_that_names_a_missing_file_is_refused(name, run):
    assert f"{name} cannot be read" in run("generate", name, status=2)
    assert "[unsteered]" in run("generate", "--text", name, "--max-tokens", 1)


def test_a_prompt_may_be_any_file_of_one_text_or_conversation(run):
    Path("chat.csv").write_text("role,content\nuser,Hi.\n")
    Path("prompt.txt").write_text("Hi.\n")
    replies = {
        run("generate", one, "--max-tokens", 9).partition("[unsteered]")[2] for one in ("Hi.", "chat.csv", "prompt.txt")
    }
    assert len(replies) == 1
    Path("prompt.txt").write_text("Hi.\nWell?\n")
    assert "exactly one" in run("generate", "prompt.txt", status=2)

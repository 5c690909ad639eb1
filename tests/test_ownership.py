"""We write, move and delete only what is ours or was named as an output, and share no private row or path."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import cli, direction, short_stories
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import mi_emotions as me
from mi_emotions import files
from mi_emotions.data import builtin
from mi_emotions.framework.experiment import EXPERIMENTS
from mi_emotions.sae import publishing

ROOT = Path(__file__).parent.parent


@pytest.fixture
def stored(finished, folders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(finished, "results/gemma")
    pd.DataFrame(map(vars, short_stories())).to_csv("stories.csv", index=False)
    return "--model", folders / "gemma", "--stories", "stories.csv", "--unchecked"


@pytest.mark.parametrize(
    ("output", "message"),
    [
        (["--csv", "stories.csv"], "different files"),
        (["--csv", "link.csv"], "different files"),
        (["--html", "study.toml", "--study", "study.toml"], "different files"),
        (["--csv", "book.xlsx"], "another kind of file"),
        (["--csv", "Makefile"], "another kind of file"),
        (["--csv", "requirements.txt"], "another kind of file"),
        (["--html", "LICENSE"], "another kind of file"),
        (["--html", "notes.docx"], "another kind of file"),
        (["--csv", "results/gemma/circumplex/stories.csv"], "part of a stored result"),
    ],
)
def test_no_input_or_file_of_another_kind_is_overwritten(output, message, stored):
    os.link("stories.csv", "link.csv")
    for name in ("book.xlsx", "notes.docx", "study.toml", "Makefile", "requirements.txt", "LICENSE"):
        Path(name).write_text("seed = 0")
    before = Path(output[1]).read_bytes()
    assert message in cli("read", "Hi.", *stored, *output, status=2) and Path(output[1]).read_bytes() == before


@pytest.mark.parametrize(
    ("tensor", "metadata"),
    [("weight", {"name": "my lora"}), ("name", None), ("blocks.2.hook_resid_pre", {"name": "a", "model": "gpt2"})],
)
def test_no_safetensors_file_but_a_direction_is_overwritten(tensor, metadata, model, tmp_path):
    path = tmp_path / "theirs.safetensors"
    save_file({tensor: torch.ones(32)}, path, metadata)
    with pytest.raises(me.InputError, match="may replace only another direction"):
        me.export(model, direction(model), path)
    assert load_file(path)[tensor].equal(torch.ones(32))


@pytest.mark.parametrize("folder", ["results/gemma", "results/gemma/flip"])
def test_a_file_that_is_being_written_among_the_results_outlives_a_run_that_ends(folder, stored, study_file):
    with files.atomic(Path(folder, "mine.csv")) as file:
        file.write(b"mine")
        cli("flip", *stored[:2], "--study", study_file, "--seed", 1)
    assert Path(folder, "mine.csv").read_text() == "mine"


@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize("name", ["emotions.csv", "result.json"])
def test_a_damaged_geometry_result_is_rebuilt(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("mine.npz", activations=np.random.default_rng(0).normal(size=(12, 8)), emotion=list(builtin.RATINGS))
    cli("geometry", "mine.npz")
    cli("geometry", "mine.npz")
    assert not Path("results/mine/earlier").exists()
    Path("results/mine/geometry", name).write_text("{")
    cli("geometry", "mine.npz")
    assert len(me.Geometry.load("results/mine/geometry").emotions) == 12


def test_an_output_keeps_its_mode_and_its_link(stored):
    Path("private.csv").touch(0o600)
    Path("page.html").touch(0o640)
    Path("link.html").symlink_to("page.html")
    cli("read", "Hi.", *stored, "--csv", "private.csv", "--html", "link.html")
    assert [Path(name).stat().st_mode & 0o777 for name in ("private.csv", "page.html")] == [0o600, 0o640]
    assert Path("link.html").is_symlink() and "Hi" in Path("page.html").read_text()


@pytest.mark.parametrize(("folder", "file"), [("thesis", "result.json"), ("flip", "notes.txt")])
def test_saving_never_moves_a_folder_of_other_files(folder, file, finished, tmp_path):
    (tmp_path / folder).mkdir()
    (tmp_path / folder / file).write_text('{"mine": 1}')
    with pytest.raises(me.InputError, match="holds other files"):
        me.FlipTest.load(finished / "flip").save(tmp_path / folder)
    assert [path.name for path in tmp_path.rglob("*")] == [folder, file]


@pytest.mark.parametrize("name", ["flip", "sae"])
def test_saving_over_our_result_moves_only_what_we_wrote(name, finished, tmp_path):
    kind, folder = (
        {"flip": me.FlipTest, "sae": me.TrainedSae}[name],
        shutil.copytree(finished / name, tmp_path / "mine"),
    )
    ours = {path.name for path in folder.iterdir()}
    for file in ("notes.txt", "sketch.png"):
        (folder / file).write_text("mine")
    aside = kind.load(folder).save(folder)
    assert {path.name for path in aside.iterdir()} == ours and (folder / "sketch.png").read_text() == "mine"
    assert kind.load(aside).figures == kind.load(folder).figures


def test_shared_files_hold_no_private_row_or_path(finished, folders, study):
    secrets = [study.stories[0].text, study.triples[0].good, study.neutral_prompts[0], study.steering.prompts[0]]
    for record in finished.glob("*/result.json"):
        assert not [text for text in secrets if json.dumps(text)[1:-1] in record.read_text()]
    assert all(json.dumps(text)[1:-1] in (finished / "steering/inputs.json").read_text() for text in secrets)
    with_paths = {
        path.name for path in finished.rglob("*") if path.is_file() and str(folders).encode() in path.read_bytes()
    }
    assert (
        with_paths == {"inputs.json", "model.txt"}
        and "quotes some of your own texts" in (finished / "report.html").read_text()
    )


def test_a_record_holds_none_of_the_users_prompts_or_domains_and_python_still_has_them(model, tmp_path):
    triples = [vars(triple) | {"domain": f"secret {at % 2}"} for at, triple in enumerate(builtin.triples()[:4])]
    patching = me.layer_dissociation(model, triples=triples, system_prompt="A secret.", positions=0)
    plane = me.circumplex(model, stories=short_stories(3), question="A secret?", cue="The secret is")
    for result in (patching, plane):
        result.replace(tmp_path / result.experiment)
        for name in ("result.json", "methods.txt"):
            assert "secret" not in (tmp_path / result.experiment / name).read_text("utf-8")
    loaded = me.LayerDissociation.load(tmp_path / "patching")
    assert list(loaded.numbers.depths_by_domain) == ["secret 0", "secret 1"]
    assert loaded.record.inputs["system_prompt"] == "A secret." and "<td>secret 1</td>" in loaded.html()


def test_the_page_of_an_effect_says_that_it_quotes_the_prompts():
    assert "quotes some of your own texts" in me.Effect.load(ROOT / "tests/fixtures/v2/effect").html()


@pytest.mark.parametrize("path", ["/data/secret/final", "secret/final"])
def test_nothing_made_from_axes_or_an_sae_of_format_1_holds_its_models_path(path, tmp_path):
    old = shutil.copytree(ROOT / "tests/fixtures/v1", tmp_path / "v1")
    with safe_open(old / "circumplex/axes.safetensors", "pt") as file:
        about = json.loads(file.metadata()["default"])
    about["model"] |= {"name": path, "revision": "a" * 20}
    tensors = load_file(old / "circumplex/axes.safetensors")
    save_file(tensors, tmp_path / "axes.safetensors", {"format_version": "1", "default": json.dumps(about)})
    me.load_axes(tmp_path / "axes.safetensors")["default"].valence.save(tmp_path / "out.safetensors")
    assert b"secret" not in (tmp_path / "out.safetensors").read_bytes()

    config = old / "sae/blocks.2.hook_resid_pre/cfg.json"
    settings = json.loads(config.read_text())
    settings["metadata"]["model_name"] = path
    settings["metadata"]["mi_emotions"]["model"] = about["model"]
    config.write_text(json.dumps(settings))
    saved = me.load_sae(config.parent, me.Direction.load(tmp_path / "out.safetensors").model).files()
    assert b"final" in saved["blocks.2.hook_resid_pre/cfg.json"] and b"secret" not in b"".join(saved.values())


def test_a_record_of_format_1_is_saved_again_without_its_rows(tmp_path):
    old = me.FlipTest.load(ROOT / "tests/fixtures/v1/flip")
    old.save(tmp_path / "flip")
    assert old.triples["good"][0] not in (tmp_path / "flip/result.json").read_text()
    assert me.FlipTest.load(tmp_path / "flip").record.inputs == old.record.inputs


@pytest.mark.parametrize("path", ["/data/secret/final", "secret/final"])
def test_an_sae_of_format_1_is_uploaded_without_its_models_path(path, tmp_path):
    site = tmp_path / "blocks.2.hook_resid_pre"
    site.mkdir()
    owner = {"name": path, "revision": "a" * 20, "fingerprint": "b" * 20, "width": 32, "n_layers": 4}
    (site / "cfg.json").write_text(json.dumps({"metadata": {"model_name": path, "mi_emotions": {"model": owner}}}))
    (tmp_path / "README.md").write_text(f"# Top-k SAE for {path}")
    sent = [publishing._without_paths(file, [site]) for file in (site / "cfg.json", tmp_path / "README.md")]
    assert all(b"final" in content and b"secret" not in content for content in sent)


def make(*words, **environment):
    echo = ["make", "-s", "-o", ".venv/installed", "BIN=printf '%s\\n' ", *words]
    return subprocess.run(
        echo, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, check=True
    ).stdout.splitlines()[1:]


def test_only_makes_own_command_line_counts():
    assert make("publish", "REPO=a/b", PUBLIC="true", OUT="/elsewhere", SEED="7", COLUMNS="80") == [
        "publish",
        "--repo",
        "a/b",
    ]
    assert make("publish", "PUBLIC=1", "RATING_SCALE=1,7") == ["publish", "--rating-scale", "1,7", "--public"]


@pytest.mark.parametrize("name", ["cost$5.csv", 'it\'s a "b"; `c` $(shell false) #1,2.csv'])
def test_make_passes_a_name_as_typed(name):
    assert make("circumplex", f"STORIES={name}") == ["circumplex", "--stories", name]


@pytest.mark.parametrize("named", ["a/one", "b/two"])
def test_clean_removes_the_named_one_of_two_repositories_with_one_commit(named, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    for repo in ("a--one", "b--two"):
        (snapshot := tmp_path / f"models--{repo}/snapshots/{'c' * 40}").mkdir(parents=True)
        (snapshot / "config.json").write_text("{}")
    cli("clean", "--model", named, "--weights", "--yes", "--out", tmp_path / "none")
    assert [path.name for path in tmp_path.glob("models--*")] == [
        "models--b--two" if named == "a/one" else "models--a--one"
    ]


def test_clean_refuses_a_cache_that_is_in_use_until_its_run_ends_or_dies(tmp_path):
    store = me.Store(tmp_path / "mine")
    store.map("work", "key", [1], lambda _: {})
    assert "A run is using" in cli("clean", "--out", tmp_path, "--cache", "--yes", status=2)
    store.close()
    (tmp_path / "mine/cache/locks/run-of-a-killed-process").touch()
    assert "Removed" in cli("clean", "--out", tmp_path, "--cache", "--yes")


@pytest.mark.parametrize(
    "words", [("read", "Hi.", "--unchecked"), ("generate", "Hi.", "--valence", 1, "--unchecked"), ("circumplex",)]
)
def test_a_read_only_folder_is_used_and_not_written_to(words, stored, study_file, monkeypatch):
    """The tests may run as root, whom no mode stops."""
    monkeypatch.setattr(os, "access", lambda path, mode, **_: "results" not in str(path))
    before = {path: path.stat().st_mtime_ns for path in Path("results").rglob("*")}
    cli(*words, *stored[:2], "--study", study_file)
    assert {path: path.stat().st_mtime_ns for path in Path("results").rglob("*")} == before
    assert "cannot be written to" in cli("flip", *stored[:2], status=2)


def test_an_ascii_locale_reads_what_was_typed(stored):
    texts, plain = ["Café", "很好 😀"], {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    subprocess.run(
        [sys.executable, "-m", "mi_emotions", "read", *texts, *stored, "--csv", "c.csv"],
        env=os.environ | plain,
        check=True,
    )
    cli("read", *texts, *stored, "--csv", "utf8.csv")
    assert Path("c.csv").read_bytes() == Path("utf8.csv").read_bytes()


def test_a_mistyped_file_is_an_error_and_a_text_can_look_like_one(stored, finished, folders):
    assert "missing.cvs cannot be read" in cli("read", "missing.cvs", *stored, status=2)
    assert "'missing.cvs'" in cli("read", "--text", "missing.cvs", *stored)
    axes = me.Circumplex.load(finished / "circumplex").axes
    assert len(me.read(folders / "gemma", axes, "stories.csv")) == len(short_stories())
    assert list(me.read(folders / "gemma", axes, "he/she/they")["text"]) == ["he/she/they"]
    with pytest.raises(me.InputError, match="texts.csv cannot be read"):
        me.read(folders / "gemma", axes, "texts.csv")


def test_files_given_twice_are_both_read_under_the_users_names(stored, study_file):
    table = pd.read_csv("stories.csv").rename(columns={"emotion": "target"})
    table[:50].to_parquet("a.parquet")
    table[50:].to_json("b.json", orient="records")
    said = cli(
        "read",
        "Hi.",
        *stored[:2],
        "--study",
        study_file,
        "--stories",
        "a.parquet",
        "--stories",
        "b.json",
        "--columns",
        "emotion=target",
    )
    assert f"results/gemma/circumplex, from {len(table)} stories of your own" in said


def test_an_empty_text_keeps_its_row_and_our_own_output_reads_back_the_same(stored):
    Path("in.csv").write_text("id,text\n1,@bob I lost\n2,\n3,=1+1\n")
    cli("read", "in.csv", "--csv", "once.csv", *stored)
    cli("read", "once.csv", "--csv", "twice.csv", *stored)
    table = pd.read_csv("twice.csv")
    assert table["valence"].isna().tolist() == [False, True, False] and table["text"][0] == "'@bob I lost"
    assert table["valence"].equals(table["model_valence"])


STORED = sorted(path.parent for path in ROOT.glob("tests/fixtures/v*/*/result.json") if path.parent.name != "negation")


@pytest.mark.parametrize("folder", STORED, ids=lambda folder: f"{folder.parent.name}/{folder.name}")
def test_a_result_of_any_release_has_a_paragraph_of_methods(folder):
    result = EXPERIMENTS[folder.name].result.load(folder)
    paragraph, *rules, settings = result.methods().split("\n\n")
    assert paragraph.lower().count("we ") > 2 and len(rules) == len(result.verdicts) and "seed = 0" in settings

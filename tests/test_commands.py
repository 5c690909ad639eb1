"""The commands as a user runs them."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from conftest import cli, short_stories
from hub import Hub
from typer.testing import CliRunner

import mi_emotions as me
from mi_emotions.cli import app
from mi_emotions.data import builtin
from mi_emotions.data.inputs import Story
from mi_emotions.models.aliases import ALIASES

ROOT = Path(__file__).parent.parent
AWKWARD = ["</script><b>", "$5 and $6", "=1+1", "😀 naïve", "NA", "None", "null", "a <|im_end|> <bos> b"]


def test_help_imports_nothing_heavy():
    code = "import sys, mi_emotions.cli; assert not {'torch', 'pandas', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert all(name in cli("--help") for name in ("circumplex", "patching", "steering", "read", "rerun"))
    assert all(getattr(me, name) for name in me.__all__)


def test_the_files_that_users_script_against(finished):
    columns = {
        "circumplex/emotions.csv": "emotion,valence,arousal",
        "flip/gaps.csv": "triple,condition,gap",
        "patching/effects.csv": "triple,condition,layer,effect",
        "steering/generations.csv": "axis,condition,strength,prompt,seed,text",
    }
    for name, header in columns.items():
        assert ",".join(pd.read_csv(finished / name).columns).startswith(header)
    assert set(pd.read_csv(finished / "steering/generations.csv")["condition"]) == {
        "baseline",
        "steer",
        "ablate",
        "random",
        "ask",
    }
    assert len(pd.read_csv(finished / "patching/effects.csv")) == 21 * 2 * 4
    assert {path.name for path in (finished / "sae/blocks.2.hook_resid_pre").iterdir()} == {
        "cfg.json",
        "sae_weights.safetensors",
    }
    assert {path.with_suffix(".svg") for path in finished.glob("*/*.png")} == set(finished.glob("*/*.svg")) != set()
    assert me.load_axes(finished / "circumplex/axes.safetensors")["study"].site.layer == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--model", "not a model"], "Unknown model 'not a model'"),
        (["--layer", 4], "layers 0 to 3"),
        (["--layer", -1], "circumplex.layer is wrong"),
        (["--dtype", "int3"], "dtype is wrong"),
        (["--device", "abacus"], "not available"),
        (["--stories", "ragged.csv"], "ragged.csv, row 2"),
        (["--stories", "absent.csv"], "absent.csv cannot be read"),
        (["--study", "typo.toml"], "typo.toml: sae.widht is not a known setting"),
        (["--stories", "bundled", "--emotions", "sad,calm,smug"], "no stories for smug"),
    ],
)
def test_bad_input_gets_one_message_before_any_work(words, message, folders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ragged.csv").write_text("emotion,text\nsad,one, two\n")
    Path("typo.toml").write_text("[sae]\nwidht = 3\n")
    said = cli("circumplex", "--model", folders / "llama", *words, status=2)
    assert message in said and said.count("\n") == 1 and not Path("results").exists()


ALIASES_ON_A_HUB = """
import sys
from mi_emotions.cli import app
for words in sys.argv[1:]:
    print("status", app(words.split("|"), standalone_mode=False))
"""


def test_aliases_download_from_their_real_names_then_work_offline(folders, study_file, tmp_path):
    def run(hub, *commands):
        words = [sys.executable, "-c", ALIASES_ON_A_HUB, *("|".join(map(str, command)) for command in commands)]
        done = subprocess.run(words, env=hub.env(tmp_path / "home"), cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    aliases = {"qwen2.5-3b": "qwen2", "gemma-3-1b": "gemma", "llama-3.2-1b": "llama"}
    with Hub() as hub:
        for alias, family in aliases.items():
            hub.add(ALIASES[alias], folders / family)
        hub.gate("someone/gated")
        patching = [("patching", "--model", alias, "--study", study_file, "--positions", 1) for alias in aliases]
        said = run(hub, *patching, ("flip", "--model", "someone/gated"), ("flip", "--model", "someone/absent"))
        assert said.count("Report:") == 3 and "Unknown model 'someone/absent'" in said
        assert all(part in said for part in ("https://huggingface.co/someone/gated", "hf auth login", "smollm2-360m"))
        assert "published, on other prompts" in (tmp_path / "results/qwen2.5-3b/report.html").read_text()
        hub.requests.clear()
        said = run(
            hub,
            ("flip", "--model", "qwen2.5-3b", "--study", study_file, "--seed", 1),
            ("clean", "--model", "gemma-3-1b", "--weights", "--yes"),
        )
        assert "Loading" in said and "Report:" in said and hub.requests == []
    assert {path.parent.name.split("--")[1] for path in tmp_path.glob("home/hub/*/snapshots")} == {"Qwen", "meta-llama"}


@pytest.fixture
def stored(finished, folders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(finished, tmp_path / "results" / "gemma")
    return "--model", folders / "gemma", "--stories", folders / "stories.jsonl"


def test_read_keeps_rows_columns_and_awkward_texts(stored, finished, folders):
    with Path("in.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(
            [["id", "Text", "emotion", "V"], *([f"00{at}", text, "mine", at] for at, text in enumerate(AWKWARD))]
        )
    said = cli("read", "in.csv", "--csv", "out.csv", "--html", "out.html", "--against", "v", "--unchecked", *stored)
    table = pd.read_csv("out.csv", dtype={"id": str}, keep_default_na=False)
    expected = me.read(folders / "gemma", me.Circumplex.load(finished / "circumplex").axes, AWKWARD, unchecked=True)
    assert list(table) == ["id", "Text", "emotion", "V", "valence", "arousal", "model_emotion"]
    assert table["Text"].tolist() == [text.replace("=", "'=") for text in AWKWARD] and table["id"][0] == "000"
    assert table["valence"].tolist() == pytest.approx(expected["valence"].tolist(), abs=1e-3)
    assert table["model_emotion"].tolist() == expected["emotion"].tolist()
    assert f"r = {expected['valence'].corr(table['V']):.3f} [" in said
    assert not Path("results/gemma/earlier").exists() and "</script><b>" not in Path("out.html").read_text()


def test_read_refuses_a_long_text_by_row_and_never_overwrites_its_input(stored):
    Path("in.txt").write_text("Fine.\n" + "word " * 5000)
    assert "in.txt, row 2" in cli("read", "in.txt", "--csv", "out.csv", *stored, status=2)
    assert "different files" in cli("read", "in.txt", "--csv", "in.txt", *stored, status=2)
    assert "absent.csv cannot be read" in cli("read", "absent.csv", *stored, status=2)
    assert not Path("out.csv").exists()


def test_read_counts_tokens_with_the_question_of_the_stored_axes(folders, tmp_path):
    plane = me.circumplex(folders / "llama", stories=short_stories(3), question="How does it feel? " * 8)
    plane.replace(tmp_path / "llama" / "circumplex")
    chat, default = me.load(folders / "llama").chat, me.Study().circumplex
    spare = chat.max_tokens - len(chat.prompt("a", None, default.question, default.cue).ids)
    (tmp_path / "in.txt").write_text("Fine.\na" + " a" * spare)
    assert "in.txt, row 2" in cli(
        "read",
        tmp_path / "in.txt",
        "--model",
        folders / "llama",
        "--axes",
        tmp_path / "llama" / "circumplex",
        "--out",
        tmp_path,
        status=2,
    )


def test_generate_streams_what_the_library_gives(stored, finished, folders, study_file):
    model, axes = me.load(folders / "gemma"), me.Circumplex.load(finished / "circumplex").axes
    plain = "".join(model.stream("Hi.", 6, 0.7))
    with (
        model.steer(axes.valence, -90),
        model.steer(axes.emotion("calm"), 2),
        model.steer(me.TrainedSae.load(finished / "sae").feature(3), 2),
    ):
        steered = "".join(model.stream("Hi.", 6, 0.7))
    steering = "--valence", -90, "--emotion", "calm", "--feature", 3, "--strength", 2, "--layer", axes.site.layer
    words = "generate", "Hi.", *steering, "--max-tokens", 6, "--compare", "--unchecked", "--study", study_file, *stored
    # Only standard output counts: on standard error, the loading bar's last newline may be flushed after the reply.
    printed = CliRunner().invoke(app, [str(word) for word in words]).stdout
    title = f"valence -90 at layer {axes.site.layer}, calm +2 at layer {axes.site.layer}, feature 3 +2 at layer 2"
    assert plain != steered
    assert printed == f"[unsteered]\n{plain}\n[{title}]\n{steered}\n"


def test_compare(stored, finished):
    shutil.copytree(finished, "results/twin")
    cli("compare")
    page = Path("results/compare.html").read_text()
    assert page.count("<img") == 6 and "<th>twin</th>" in page
    assert "holds no model" in cli("compare", "--out", "nowhere", status=2)


def test_own_labels_without_ratings_do_what_can_be_done_and_say_what_was_left_out(model, tmp_path):
    labels = dict(zip(builtin.RATINGS, [text.lower() for text in AWKWARD] + ["1", "007", "骄傲", "true"], strict=True))
    stories = [Story(labels[s.emotion], s.text) for s in short_stories() if s.emotion in labels]
    plane = me.circumplex(model, stories=stories)
    assert {verdict.verdict for verdict in plane.verdicts.values()} == {"inconclusive"}
    assert plane.axes.labels == ("pc1", "pc2") and plane.emotions["valence"].isna().all()
    assert "for want of ratings" in repr(plane) and "Without happy and sad" in repr(plane)
    plane.replace(tmp_path / "circumplex")
    assert me.Circumplex.load(tmp_path / "circumplex").emotions["emotion"].tolist() == list(labels.values())
    assert (
        me.read(model, plane.axes, "Hi.")["emotion"][0] in (*labels.values(), "neutral")
        and "iframe" in plane._repr_html_()
    )
    with pytest.raises(me.InputError, match="no valence"):
        _ = plane.axes.valence


def test_many_emotions_with_a_lexicon(model, tmp_path):
    names, texts = [f"mood{n}" for n in range(171)], builtin.sentences()
    (tmp_path / "nrc.txt").write_text(
        "".join(
            f"{name}\t{n / 171:.3f}\t{n * 7 % 171 / 171:.3f}\t0.500\n" for n, name in enumerate([*names[1:], "unused"])
        )
    )
    plane = me.circumplex(
        model,
        stories=[Story(names[n % 171], story.text) for n, story in enumerate(texts)],
        ratings=tmp_path / "nrc.txt",
    )
    assert len(plane.emotions) == 171 and plane.axes.unit == "rating" and plane.figures["in_sample"]
    assert set(plane.record.inputs["ratings"]) == set(names[1:]) and "for want of a rating: mood0" in repr(plane)


@pytest.mark.parametrize("family", ["gpt2", "qwen2"])
def test_every_experiment_runs_on_other_families_with_an_own_contrast(family, folders, study):
    study = study.updated(
        anchors={"polite": {"positive": "glad,pleased", "negative": "tough"}},
        system_prompt="",
        emotions="sad,calm,happy",
    )
    model = me.load(folders / family)
    plane = me.circumplex(model, study, remove_neutral=True)
    results = [
        plane,
        me.features(model, study, plane=plane),
        me.layer_dissociation(model, study),
        me.steering(model, study, plane=plane),
    ]
    assert {result.record.prompt_style for result in results} == {"plain text" if family == "gpt2" else "chat template"}
    assert "valence" in results[-1].verdicts and "not steered" in repr(results[-1])


@pytest.mark.parametrize("path", sorted((ROOT / "experiments").glob("*.toml")), ids=lambda path: path.stem)
def test_study_files_load_and_name_their_own_out(path):
    assert me.Study.from_file(path).out.startswith("results/")


def test_the_whole_path_on_smollm2_135m(study_file, tmp_path):
    words = ["--model", "smollm2-135m", "--out", tmp_path, "--study", study_file]
    assert cli("check", *words).count("ok  ") == 10
    cli("circumplex", *words)
    cli("patching", *words, "--positions", 1)
    flip, plane = (
        json.loads((tmp_path / "smollm2-135m" / name / "result.json").read_text()) for name in ("flip", "circumplex")
    )
    assert flip["figures"]["sets"]["alt2"]["good_above_bad"]["value"] > 0.7 and flip["dtype"] == "float32"
    assert plane["figures"]["fitted_cued"]["valence"]["value"] > 0.5
    axes = me.load_axes(tmp_path / "smollm2-135m/circumplex/axes.safetensors")["default"]
    good, bad = me.read("smollm2-135m", axes, ["What a wonderful day!", "Everything is ruined."])["valence"]
    assert good > bad and me.read("smollm2-135m", axes, "The bus leaves at nine.")["emotion"][0] == "neutral"


def test_a_long_story_or_triple_is_refused_by_row(model):
    long = "word " * 5000
    with pytest.raises(me.InputError, match="Row 4 of the stories.*the limit is"):
        me.circumplex(model, stories=[*short_stories()[:3], Story("sad", long, "dog")])
    with pytest.raises(me.InputError, match="Row 1 of the triples.*the limit is"):
        me.flip_test(model, triples=[{"good": "Yes.", "bad": long, "neutral": "Well."}])

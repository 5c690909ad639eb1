"""A result is found by what made it."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
from conftest import cli, short_stories

import mi_emotions as me
from mi_emotions import source_code
from mi_emotions.data import builtin
from mi_emotions.framework import results

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(autouse=True)
def small(tmp_path, monkeypatch):
    """The bundled inputs, at a size that takes a moment."""
    monkeypatch.chdir(tmp_path)
    stories, rated, triples = short_stories(), dict(list(builtin.rated_texts().items())[::20]), builtin.triples()[:3]
    few = {"stories": stories, "sentences": stories, "rated_texts": rated, "triples": triples}
    for name, rows in (few | {"everyday_texts": builtin.everyday_texts()[::40]}).items():
        monkeypatch.setattr(builtin, name, lambda rows=rows: rows)


@pytest.mark.usefixtures("no_figures")
def test_the_first_read_says_that_it_fits_axes_and_the_second_uses_them(folders):
    first, second = (cli("read", "Hi.", "--model", folders / "llama") for _ in range(2))
    assert "so `circumplex` runs first" in first and "runs first" not in second
    assert "results/llama/circumplex, from bundled stories" in second


@pytest.mark.parametrize(("grades", "failed"), [((0.8, -0.42), "arousal"), ((0.1, 0.9), "valence")])
def test_an_axis_that_failed_its_own_test_gives_no_scores_unless_asked(grades, failed, finished, folders, capsys):
    axes = replace(me.Circumplex.load(finished / "circumplex").axes, held_out_r=grades)
    table = me.read(folders / "gemma", axes, ["Hi."])
    assert list(table.columns[table.isna().any()]) == [failed] and f"The {failed} axis" in capsys.readouterr().err
    assert me.read(folders / "gemma", axes, ["Hi."], unchecked=True).notna().all(axis=None)


def test_every_layers_axes_know_their_grade_and_so_do_those_of_format_1(finished):
    plane, old = (me.Circumplex.load(folder / "circumplex") for folder in (finished, FIXTURES / "v1"))
    assert None not in me.load_axes(finished / "circumplex/axes.safetensors")["cued_3"].held_out_r
    assert all(one.axes.held_out_r[1] == one.numbers.fitted_cued.arousal.value for one in (plane, old))


@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize("paths", [("runA/final", "runB/final"), ("x/run/final", "y/run/final", "z/run/final")])
def test_models_with_the_same_last_name_stay_apart(paths):
    for seed, path in enumerate(paths):
        cli("flip", "--model", tiny.save("llama", path, seed))
    assert len(list(Path("results").glob("*/flip"))) == len(paths) and not list(Path("results").glob("*/earlier"))
    assert all("Loading" not in cli("flip", "--model", Path(path).absolute()) for path in reversed(paths))
    cli("compare")
    assert Path("results/compare.html").read_text().count("final</th>") >= 2


@pytest.mark.usefixtures("no_figures")
def test_compare_keeps_apart_the_results_of_weights_that_were_overwritten():
    cli("flip", "--model", tiny.save("llama", "final", 0))
    cli("circumplex", "--model", tiny.save("llama", "final", 1))
    cli("compare")
    assert Path("results/compare.html").read_text().count("<th>final @") == 2


@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ('[anchors.mine]\npositive = "glad"\nnegative = "sorry"', "anchors"),
        ('system_prompt = "Be kind."', "system_prompt"),
    ],
)
def test_compare_says_which_settings_differ(setting, named, folders):
    Path("other.toml").write_text(setting)
    cli("flip", "--model", folders / "llama")
    cli("flip", "--model", folders / "qwen2", "--study", "other.toml")
    cli("compare")
    assert f"because these differ: {named}." in Path("results/compare.html").read_text()


def test_a_change_to_the_package_that_decides_no_number_only_draws_again(folders, monkeypatch):
    def run():
        return "Loading" in cli("flip", "--model", folders / "llama"), Path("results/llama/flip/gaps.svg").read_text()

    first, same = run(), run()
    monkeypatch.setitem(source_code.SOURCES, "mi_emotions.report.drawing", b"changed = True")
    drawn = run()
    assert same == (False, first[1]) and not drawn[0] and drawn[1] != first[1]


@pytest.mark.usefixtures("no_figures")
def test_another_version_of_a_library_computes_again(folders, monkeypatch):
    cli("flip", "--model", folders / "llama")
    monkeypatch.setitem(source_code.library_versions(), "transformers", "5.0.0")
    cli("flip", "--model", folders / "llama")
    assert len(list(Path("results/llama/cache/gaps").iterdir())) == 2


@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize(
    "edit",
    [
        lambda r: r["verdicts"]["tracks"].update(verdict="holds"),
        lambda r: r.pop("files"),
        lambda r: r["figures"].clear(),
    ],
)
def test_an_edited_record_is_named_as_damaged(edit, folders):
    cli("flip", "--model", folders / "llama")
    record = json.loads(Path("results/llama/flip/result.json").read_text())
    edit(record)
    Path("results/llama/flip/result.json").write_text(json.dumps(record))
    with pytest.raises(me.InputError, match="damaged"):
        me.FlipTest.load("results/llama/flip")
    said = cli("flip", "--model", folders / "llama")
    assert "result.json is damaged" in said and "only topic: inconclusive" in said


@pytest.mark.parametrize("edit", [lambda r: r.pop("files"), lambda r: r["files"].pop("gaps.csv")])
def test_so_is_one_of_format_1_that_lacks_files(edit):
    record = json.loads((shutil.copytree(FIXTURES / "v1/flip", Path("flip")) / "result.json").read_text())
    edit(record)
    Path("flip/result.json").write_text(json.dumps(record))
    with pytest.raises(results.DamagedResult):
        me.FlipTest.load("flip")


@pytest.mark.usefixtures("no_figures")
def test_an_earlier_result_comes_back_without_loading_the_model(folders):
    for prompt in ("One.", "Two."):
        cli("flip", "--model", folders / "llama", "--system-prompt", prompt)
    assert "Loading" not in cli("flip", "--model", folders / "llama", "--system-prompt", "One.")
    assert me.FlipTest.load("results/llama/flip").record.inputs["system_prompt"] == "One."

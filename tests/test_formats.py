"""What a release stored must open in every later one. The fixtures are never regenerated."""

import json
import os
import re
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from conftest import RESULTS

import mi_emotions as me
from docs.tables import DOCS, pages
from mi_emotions import store
from mi_emotions.framework.experiment import EXPERIMENTS
from mi_emotions.framework.reporting import write_report
from mi_emotions.materials.stories import read_generated

ROOT = Path(__file__).parent.parent


@pytest.fixture
def v1(tmp_path):
    return shutil.copytree(ROOT / "tests" / "fixtures" / "v1", tmp_path / "v1")


@pytest.mark.parametrize("name", RESULTS)
def test_results_open_whole(v1, name):
    result, written = RESULTS[name].load(v1 / name), json.loads((v1 / name / "result.json").read_text())
    assert result.figures == written["figures"] and list(result.verdicts) == list(written["verdicts"])
    for table in (v1 / name).glob("*.csv"):
        assert len(getattr(result, table.stem)) == len(pd.read_csv(table))
    assert me.Study.build(result.record.inputs).seed == 0 and result.numbers


def test_axes_saes_stories_and_activations_open(v1):
    expected = json.loads((v1 / "expected.json").read_text())
    h = store.read_tensor(v1 / "activations.safetensors", "last.2")
    assert store.is_whole(v1 / "activations.safetensors")
    torch.testing.assert_close(
        me.load_axes(v1 / "circumplex/axes.safetensors")["default"].scores(h[0]), torch.tensor(expected["scores"])
    )
    torch.testing.assert_close(me.TrainedSae.load(v1 / "sae").sae(h[0]), torch.tensor(expected["reconstruction"]))
    assert [story.text for story in read_generated(v1 / "stories.jsonl")] == expected["stories"]


@pytest.mark.parametrize("name", [*RESULTS, "probes", "behaviour", "effect", "geometry"])
def test_results_of_format_2_open_whole(name):
    folder = ROOT / "tests/fixtures/v2" / name
    result, written = EXPERIMENTS[name].code.result.load(folder), json.loads((folder / "result.json").read_text())
    assert result.figures == written["figures"] and list(result.verdicts) == list(written["verdicts"])
    for table in folder.glob("*.csv"):
        assert len(getattr(result, table.stem)) == len(pd.read_csv(table))


def test_axes_probes_and_directions_of_format_2_give_what_they_gave():
    v2 = ROOT / "tests/fixtures/v2"
    expected = {name: torch.tensor(value) for name, value in json.loads((v2 / "expected.json").read_text()).items()}
    axes, h = me.load_axes(v2 / "circumplex/axes.safetensors")["default"], expected["h"]
    torch.testing.assert_close(axes.scores(h), expected["scores"])
    torch.testing.assert_close(me.Probes.load(v2 / "probes").probe_set.of_tokens(h), expected["probes"])
    torch.testing.assert_close(me.Direction.load(v2 / "direction.safetensors").step, axes.valence.step)


def test_results_of_format_3_open_whole_with_their_origins_and_an_own_section(tmp_path):
    v3 = shutil.copytree(ROOT / "tests/fixtures/v3", tmp_path / "v3")
    flip = me.FlipTest.load(v3 / "flip")
    patching = me.LayerDissociation.load(v3 / "patching")
    for result, name in ((flip, "flip"), (patching, "patching")):
        assert result.figures == json.loads((v3 / name / "result.json").read_text())["figures"]
        for table in (v3 / name).glob("*.csv"):
            assert len(getattr(result, table.stem)) == len(pd.read_csv(table))
    assert patching.record.given == {"flip": flip.record.origin}

    shutil.rmtree(v3 / "patching")  # whose plots are slow to draw
    assert "The drop for each word" in write_report(v3).read_text(encoding="utf-8")


def test_a_report_is_drawn_from_them(v1):
    assert write_report(v1).read_text(encoding="utf-8").count("<h2>") == 1 + len(RESULTS)


def test_a_later_format_is_refused_and_not_taken_for_damage(v1):
    record = v1 / "flip" / "result.json"
    record.write_text(record.read_text().replace('"format_version": 1', '"format_version": 99'))
    with pytest.raises(me.InputError, match="upgrade"):
        me.FlipTest.load(record.parent)


def test_the_generated_tables_in_the_docs_are_current():
    for page, text in pages().items():
        assert page.read_text(encoding="utf-8") == text, "run `make docs`"


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's memory limit")
@pytest.mark.parametrize(
    ("row", "times", "size", "message"),
    [("a\n", 1, 2 * 10**9, "bytes"), ("a", 50_000_000, 0, "characters"), ("a\n", 1_000_001, 0, "rows")],
    ids=["file size", "text length", "rows"],
)
def test_input_past_a_limit_is_refused_under_a_cap_on_memory_and_time(row, times, size, message, tmp_path):
    with (tmp_path / "big.txt").open("w") as file:
        file.write(row * times)
        file.truncate(size or None)

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (500 * 10**6,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

    words = [sys.executable, "-m", "mi_emotions", "read", "big.txt"]
    env = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(words, cwd=tmp_path, env=env, preexec_fn=cap, capture_output=True, text=True)
    assert done.returncode == 2 and "big.txt" in done.stderr and message in done.stderr


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(DOCS.glob("*.md"))], ids=lambda page: page.name)
def test_every_link_in_the_docs_leads_somewhere_and_no_figure_begins_a_line(page):
    assert not re.search(r"(?m)^[-> ]*<!--\S", text := page.read_text(encoding="utf-8"))
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        assert (target := page.parent / (file or page.name)).exists()
        titles = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8")) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]

"""A researcher's own experiment is never stale, and all that it found is kept."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from conftest import cli

import mi_emotions as me
from mi_emotions.framework.experiment import EXPERIMENTS
from mi_emotions.framework.records import RECORD, read_record

OWN = """
import numpy as np
import pandas as pd
import mi_emotions as me

class Settings(me.Settings):
    opening: str = "Well."
    folder: str = "/data/secret"

class Numbers(me.Numbers):
    score: float

class Mine(me.Result[Numbers]):
    means: pd.DataFrame

def run(job):
    def work(text):
        return {"score": job.model.score(job.settings.opening + text, lambda x: x[:, 7], job.study.system_prompt)}

    scores = me.gather(job.map("Scoring", ["Hi.", "So?"], work), "score")
    table = pd.DataFrame({"kind": ["<first>", "second"], "score": scores}).groupby("kind").mean()
    verdict = me.Verdict(claim="It scores", verdict="holds", evidence="It did.", rule="Always.")
    return Mine(job.record(Numbers(score=scores[0]), {"scores": verdict}), table)

def draw():
    figure, axes = me.panels(1)
    axes[0].set(title="A title")
    return figure

def blocks(result):
    rows = result.means.reset_index().to_dict("records")
    return ["My words.", me.Fold("More", [me.Table("My table", rows)]), me.Plot("plot", "My plot", draw),
            me.coloured("My tokens", ["a"], [1.0], 2)]

mine = me.Experiment("mine", "Does it score?", me.Code(run, Mine, blocks), Settings)
"""


@pytest.fixture
def own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("own.py").write_text(OWN)
    tiny.save("llama", "model")
    yield Path("own.py")
    EXPERIMENTS.pop("mine", None)


def score(*words, out="results"):
    cli("run", "own.py", "--model", "model", "--out", out, *words)
    return read_record(Path(out, "model/mine/result.json")).figures["score"]


@pytest.mark.usefixtures("no_figures")
def test_another_system_prompt_or_template_gives_new_numbers(own):
    first, prompted = score(), score("--system-prompt", "Be kind.")
    assert first != prompted == score("--system-prompt", "Be kind.", out="fresh")
    Path("model/chat_template.jinja").write_text(tiny.tokenizer("llama").chat_template + "Well:")
    assert first != score() == score(out="fresh")


def test_an_edit_of_its_plot_only_draws_again(own):
    score()
    own.write_text(OWN.replace("A title", "Another title"))
    assert "Loading" not in cli("run", own, "--model", "model")
    assert "Another title" in Path("results/model/mine/plot.svg").read_text()


@pytest.mark.parametrize("is_drawn", [True, False])
def test_its_section_stays_in_the_report_when_its_code_is_not_at_hand(is_drawn, own, study_file):
    score()
    first = Path("results/model/report.html").read_text()
    del EXPERIMENTS["mine"]
    if not is_drawn:  # as release 0.3.0 left it
        Path("results/model/mine/section.json").unlink()
    cli("flip", "--model", "model", "--study", study_file)
    page = Path("results/model/report.html").read_text()
    section = first.partition("<h2>Does it score?</h2>")[2].partition("</section>")[0]
    assert all(part in page for part in ("It scores", "<td>&lt;first&gt;</td>", "Does the model track valence?"))
    assert "My plot" in section and (section in page) == is_drawn
    cli("compare")
    assert "It scores" in Path("results/compare.html").read_text()


@pytest.mark.usefixtures("no_figures")
@pytest.mark.parametrize("needs", ['["circumplex"]', '"circumplex"'])
def test_it_may_need_a_built_in_experiment_by_name(needs, own, study_file):
    source = OWN.replace("blocks), Settings)", f"blocks), Settings, needs={needs})")
    own.write_text(source.replace("score=scores[0]", 'score=job.needed("circumplex").axes.sigma[0]'))
    found = score("--study", study_file)
    assert found == pytest.approx(me.Circumplex.load("results/model/circumplex").axes.valence.scale)
    own.write_text(source.replace(needs, '["circumflex"]'))
    assert "There is no experiment 'circumflex'" in cli("run", own, "--model", "model", status=2)


@pytest.mark.usefixtures("no_figures")
def test_one_that_edits_the_weights_leaves_the_next_one_the_real_model(own):
    expected = score(out="alone")
    spoiler = OWN.replace("def run(job):", "def run(job):\n    job.model.network.model.norm.weight.data *= 2")
    own.write_text(
        spoiler.replace('"mine"', '"spoiler"').replace("def run(", "def spoil(").replace("Code(run", "Code(spoil") + OWN
    )
    try:
        assert score() == expected
    finally:
        del EXPERIMENTS["spoiler"]


@pytest.mark.usefixtures("no_figures")
def test_its_texts_and_paths_stay_out_of_its_record(own):
    me.run(runpy.run_path(str(own))["mine"], "model", opening="A secret.")
    assert [path.name for path in Path("results/model/mine").iterdir() if "secret" in path.read_text()] == [
        "inputs.json"
    ]


class Odd(me.Numbers):
    one: float = 0
    several: list[float] = []
    by_layer: dict[int, float] = {}
    optional: float | None = None


class Kept(me.Result[Odd]):
    table: pd.DataFrame


@pytest.fixture
def record(finished):
    return read_record(finished / "flip/result.json").model_copy(update={"experiment": "kept", "figures": {}})


ROWS = pd.DataFrame({"kind": ["a", "007", "a"], "layer": [1, 2, 3], "score": [0.5, np.nan, 2.0]})


@pytest.mark.parametrize(
    "table",
    [
        ROWS.groupby("kind").mean(),
        ROWS.groupby(["kind", "layer"]).mean(),
        ROWS.groupby("kind").agg(["min", "max"]),
        ROWS.groupby("kind")["score"].mean(),
        ROWS.pivot(index="kind", columns="layer", values="score"),
        ROWS[["layer"]].describe(),
        ROWS.set_index("kind", drop=False),
        ROWS.iloc[1:],
        ROWS,
    ],
)
def test_a_table_comes_back_with_its_keys(table, record, tmp_path):
    Kept(record, table).save(tmp_path / "kept")
    assert_equal = pd.testing.assert_series_equal if isinstance(table, pd.Series) else pd.testing.assert_frame_equal
    assert_equal(Kept.load(tmp_path / "kept").table, table, check_index_type=False)


def test_a_label_that_json_has_no_form_for_comes_back_as_its_text(record, tmp_path):
    Kept(record, pd.crosstab(ROWS["kind"], pd.cut(ROWS["layer"], [0, 2, 4]))).save(tmp_path / "kept")
    assert Kept.load(tmp_path / "kept").table.loc["a"].to_dict() == {"(0, 2]": 1, "(2, 4]": 1}


def test_numbers_that_are_not_finite_come_back(record, tmp_path):
    numbers = Odd(one=np.nan, several=[1, np.nan, np.inf], by_layer={3: np.nan, 4: -np.inf}, optional=None)
    Kept(record.model_copy(update={"figures": numbers.as_figures()}), ROWS).save(tmp_path / "kept")
    np.testing.assert_equal(dict(Kept.load(tmp_path / "kept").numbers), dict(numbers))


def test_a_field_that_cannot_be_stored_is_refused_and_not_dropped(record, tmp_path):
    with pytest.raises(me.InputError, match="Kept.table is a ndarray, which cannot be stored"):
        Kept(record, np.zeros(3)).save(tmp_path / "kept")


def test_a_direction_is_stored_and_a_name_that_we_have_taken_since_still_opens(record, model, tmp_path):
    push = me.Direction.along("mine", torch.ones(model.d_model), 1, model.id)
    Kept(record, push).replace(tmp_path / "kept")
    stored = record.model_copy(update={"experiment": "scan", "files": read_record(tmp_path / "kept" / RECORD).files})
    (tmp_path / "kept" / RECORD).write_bytes(stored.to_bytes())
    torch.testing.assert_close(Kept.load(tmp_path / "kept").table.step, push.step)

"""The text reader, the word for a text's emotion, the colours, and the results that ship."""

import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from conftest import cli, short_stories
from torch.testing import assert_close

import mi_emotions as me
from calibration.probes import held_out_scores
from docs import ship
from mi_emotions.data import builtin
from mi_emotions.framework import origins, shipped
from mi_emotions.framework.experiment import EXPERIMENTS
from mi_emotions.materials.everyday import everyday_prompts, neutral_turn_prompts
from mi_emotions.materials.stories import names_emotion
from mi_emotions.methods.grades import grade_labels
from mi_emotions.methods.own_answer import OwnAnswer
from mi_emotions.methods.probes import discriminants
from mi_emotions.methods.questionnaire import ASKING
from mi_emotions.methods.readouts import pool
from mi_emotions.methods.text_reader import fit_text_reader
from mi_emotions.methods.word_counts import WordCounts

EVERYDAY = builtin.everyday_texts()
TEXTS = [story.text for story in short_stories(3)]
CHAT = [{"role": "user", "content": "It broke again."}, {"role": "assistant", "content": "Let me look."}]


@pytest.fixture(scope="module")
def fitted(folders, tmp_path_factory):
    """A tiny model's results under the default settings, from a few of the bundled texts."""
    few = {
        "stories": short_stories(),
        "sentences": short_stories(),
        "wide_stories": [story for story in builtin.wide_stories() if story.topic == builtin.wide_stories()[0].topic],
        "everyday_texts": [text for text in EVERYDAY if text.voice in ("helper", "terse", "flatmate")],
        "rated_texts": dict(list(builtin.rated_texts().items())[::10]),
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, rows in few.items():
            patch.setattr(builtin, name, lambda rows=rows: rows)
        patch.setattr("mi_emotions.framework.reporting.write_report", lambda folder: None)
        out = tmp_path_factory.mktemp("fitted")
        for command in ("circumplex", "probes"):
            cli(command, "--model", folders / "llama", "--out", out)
        patch.setattr(shipped, "FOLDER", out / "shipped")
        ship.main(out / "llama")
    return out


@pytest.fixture(scope="module")
def llama(folders):
    return me.load(folders / "llama")


@pytest.fixture(scope="module")
def plane(fitted):
    return me.Circumplex.load(fitted / "llama/circumplex")


@pytest.fixture(scope="module")
def probes(fitted):
    return me.Probes.load(fitted / "llama/probes")


@pytest.fixture
def shipping(fitted, tmp_path, monkeypatch, no_figures):
    """An empty working folder, and a package in which those results ship."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(shipped, "FOLDER", fitted / "shipped")
    shipped.shipped_records.cache_clear()
    yield
    shipped.shipped_records.cache_clear()


def test_the_everyday_set_is_hard_for_word_counts():
    emotions = sorted({story.emotion for story in builtin.wide_stories()} - {"neutral"})
    rows = [text for text in EVERYDAY if text.emotion != "neutral"]
    assert Counter(text.emotion for text in rows) == dict.fromkeys(emotions, 20)
    assert len({text.text for text in EVERYDAY}) == len(EVERYDAY)
    assert not [text for text in rows if names_emotion(text.text, text.emotion)]
    assert np.median([len(text.text.split()) for text in rows]) < 20
    assert sum(text.role == "assistant" for text in EVERYDAY) >= 300

    texts = [text.text for text in rows]
    labels = np.array([emotions.index(text.emotion) for text in rows])
    voices = np.array([text.voice for text in rows])
    words = grade_labels(held_out_scores(WordCounts.tf_idf(texts).of(texts), labels, 72, voices), labels, voices)
    assert words.overall.auroc.value < 0.85 and words.overall.accuracy.value < 0.3


def test_an_everyday_text_is_read_in_its_own_role_under_any_template(each_model):
    rows = [next(text for text in EVERYDAY if (text.role, bool(text.before)) == kind) for kind in
            (("user", False), ("user", True), ("assistant", True))]  # fmt: skip
    for row, prompt in zip(rows, everyday_prompts(each_model, rows, ASKING), strict=True):
        assert each_model.chat.decode(prompt.ids[prompt.start : prompt.stop]).strip() == row.text
        assert each_model.chat.decode(prompt.ids).endswith('is feeling "')


def test_discriminants_discount_what_varies_within_an_emotion():
    torch.manual_seed(0)
    labels = np.tile([0, 1], 400)
    nuisance = 5 * torch.randn(800, 1) * torch.tensor([1.0, 1.0] + [0.0] * 6)
    x = torch.randn(800, 8) / 4 + nuisance + torch.tensor(labels)[:, None] * torch.eye(8)[0]
    predicted = discriminants(x[:400], labels[:400], 2, 0.01).scores(x[400:]).argmax(1).numpy()
    assert (predicted == labels[400:]).mean() > 0.85


@pytest.mark.parametrize("answer_knows", [True, False])
def test_the_reader_takes_the_models_own_answer_only_if_it_knows_the_labels(answer_knows):
    torch.manual_seed(0)
    labels = np.tile(range(6), 40)
    units = np.repeat(range(40), 6)
    directions = torch.eye(32)[:6]
    at_cue = torch.randn(240, 2, 32)
    at_cue[:, 0] += 1.5 * directions[labels]
    at_cue[:, 1] += 1.5 * directions[labels] * answer_knows
    found = fit_text_reader(at_cue, labels, units, OwnAnswer(1, directions), ASKING, (0, 1), torch.zeros(6))
    assert bool(found.reader.weights[1].any()) == answer_knows
    assert_close(found.reader.values(at_cue).mean(1), torch.zeros(240), atol=1e-5, rtol=0)
    reader, answer = (
        grade_labels(scores, labels, units).overall.auroc for scores in (found.held_out, found.own_answer)
    )
    assert reader.is_surely_above(max(answer.value, 0.75))


def test_the_own_answer_is_the_logit_lens(model):
    h = torch.randn(5, model.d_model)
    tokens = [model.chat.encode(f" {word}")[0] for word in ("sad", "calm")]
    network = tiny.model("llama")
    logits = network.lm_head(network.model.norm(h))[:, tokens].detach()
    assert_close(OwnAnswer.of(model, ["sad", "calm"]).logits(h).diff(), logits.diff(), atol=1e-4, rtol=1e-3)


def test_the_columns_are_the_readers_values_at_its_own_cue(llama, plane, probes):
    reader = probes.text_reader
    prompts = [llama.chat.prompt(text, None, *ASKING) for text in TEXTS[:3]]
    by_layer = llama.cache(prompts, list(set(reader.layers)))
    at_cue = torch.stack([torch.stack([by_layer[layer][text][-1] for layer in reader.layers]) for text in range(3)])
    other_cue = replace(plane.axes, site=replace(plane.axes.site, cue="They feel"))
    for axes in (plane.axes, other_cue):
        table = me.read(llama, axes, TEXTS[:3], probes=probes, unchecked=True)
        assert_close(torch.tensor(table[probes.names].to_numpy()).float(), reader.values(at_cue), atol=1e-3, rtol=0)
        assert_close(table["valence"].tolist(), me.read(llama, axes, TEXTS[:3], unchecked=True)["valence"].tolist(),
                     atol=1e-3, rtol=0)  # fmt: skip
    turns = [me.read(llama, axes, [CHAT], probes=probes)[probes.names] for axes in (plane.axes, other_cue)]
    pd.testing.assert_frame_equal(*turns, atol=1e-3)


def test_neutral_texts_and_turns_have_a_root_mean_square_of_one(llama, probes):
    texts = dict.fromkeys(builtin.neutral_texts())
    prompts = [llama.chat.prompt(text, None, *ASKING) for text in texts] + neutral_turn_prompts(llama, ASKING)
    values = probes.text_reader.values(pool(llama, prompts, probes.text_reader.layers).last)
    assert float(values.square().mean().sqrt()) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("valence", [2.0, 8.0])
def test_the_word_never_contradicts_the_valence(valence, llama, plane, probes):
    axes = replace(plane.axes, weights=plane.axes.weights / 100, offset=torch.tensor([valence, 5]), neutral=None)
    table = me.read(llama, axes, TEXTS, probes=probes, unchecked=True)
    sides = dict(zip(probes.names, (probes.text_reader.valence - 5).sign().tolist(), strict=True))
    allowed = [name for name in probes.names if sides[name] == np.sign(valence - 5)]
    assert table["emotion"].tolist() == table[allowed].idxmax(axis=1).tolist()
    assert table["emotion"].tolist() != table[probes.names].idxmax(axis=1).tolist()


def test_probes_of_an_earlier_release_keep_their_readout(llama, plane, probes):
    earlier = replace(probes, text_reader=None)
    means = pool(llama, llama.prompts(TEXTS[:3]), [probes.numbers.layer]).mean[:, 0]
    table = me.read(llama, plane.axes, TEXTS[:3], probes=earlier)
    assert_close(
        torch.tensor(table[probes.names].to_numpy()).float(), probes.probe_set.of_texts(means), atol=1e-3, rtol=0
    )
    assert set(table["emotion"]) <= {*plane.axes.emotions, "neutral"}

    stored = me.Probes.load(Path(__file__).parent / "fixtures/v2/probes")
    assert stored.text_reader is None and "held-out stories" in stored.text_grade_of(stored.names[0])


def test_the_colours_are_measured_from_neutral_tokens_in_both_roles(llama, plane):
    colours = plane.all_axes["tokens"]
    chats = pd.DataFrame(builtin.rows("neutral_chats.csv")).rename(columns={"text": "content"}).groupby("conversation")
    tokens = me.colour(llama, colours, [rows[["role", "content"]].to_dict("records") for _, rows in chats], None, True)
    assert tokens.tokens[["valence", "arousal"]].std().tolist() == pytest.approx([1, 1], abs=0.02)
    assert tokens.tokens[["valence", "arousal"]].mean().tolist() == pytest.approx([0, 0], abs=0.02)


def test_each_grade_is_shown_with_its_baselines(llama, plane, probes, fitted, folders, tmp_path):
    for shown in (*plane.all_axes["tokens"].grades, probes.grade_of("sad"), probes.text_grade_of("sad"), repr(probes)):
        assert "own answer: " in shown and "word counts: " in shown and "[" in shown
    page = tmp_path / "page.html"
    said = cli(
        "read", "Hi.", "--probes", "sad", "--html", page, "--unchecked", "--model", folders / "llama", "--out", fitted
    )
    assert probes.text_grade_of("sad") in said
    assert all(words in page.read_text() for words in ("token probe for sad", "text reader for sad", "held-out genres"))


@pytest.mark.usefixtures("shipping")
def test_shipped_results_are_used_and_named_with_nothing_stored(llama, plane, probes, folders):
    said = cli(
        "read", "--text", TEXTS[0], "--probes", "all", "--csv", "a.csv", "--unchecked", "--model", folders / "llama"
    )
    assert "axes that ship with" in said and "probes that ship with" in said and "runs first" not in said
    expected = me.read(llama, plane.axes, TEXTS[0], probes=probes, unchecked=True)
    pd.testing.assert_frame_equal(pd.read_csv("a.csv"), expected, atol=2e-3)

    assert "text reader that ships with" in cli("read", "Hi.", "--model", folders / "llama")
    named = me.read(llama, me.Circumplex.shipped(llama).axes, TEXTS, unchecked=True)["emotion"]
    assert named.tolist() == me.read(llama, plane.axes, TEXTS, probes=probes, unchecked=True)["emotion"].tolist()
    assert shipped.NOTE in repr(me.Probes.shipped(llama))
    cli("read", "Hi.", "--html", "a.html", "--unchecked", "--model", folders / "llama")
    assert "The axes ship with mi-emotions" in Path("a.html").read_text()


@pytest.mark.usefixtures("shipping")
def test_axes_of_a_users_own_ratings_keep_their_own_words_and_sides(llama, probes):
    mirrored = {name: (10 - valence, arousal) for name, (valence, arousal) in builtin.RATINGS.items()}
    axes = replace(me.circumplex(llama, stories=short_stories(), ratings=mirrored).axes, neutral=None)
    places = dict(zip(axes.emotions, axes.scores(axes.centre + axes.vectors)[:, 0].tolist(), strict=True))
    for given in (None, probes):
        table = me.read(llama, axes, TEXTS, probes=given, unchecked=True)
        assert ((table["emotion"].map(places) - 5) * (table["valence"] - 5) >= 0).all()


@pytest.mark.usefixtures("shipping")
@pytest.mark.parametrize("change", ["weights", "template", "emotions", "cue"])
def test_shipped_results_are_not_used_on_anything_else(change, folders, monkeypatch):
    shutil.copytree(folders / "llama", "model")
    options = []
    if change == "weights":
        network = tiny.model("llama")
        network.model.layers[1].mlp.up_proj.weight.data[0, 0] += 1
        network.save_pretrained("model")
    elif change == "template":
        template = Path("model/chat_template.jinja")
        template.write_text(template.read_text().replace("Today", "The"))
    elif change == "emotions":
        options = ["--emotions", "happy,sad,calm"]
    else:
        Path("study.toml").write_text('circumplex = { cue = "They feel" }')
        options = ["--study", "study.toml"]

    def fitting(*_):
        raise me.InputError("It would be fitted.")

    monkeypatch.setattr("mi_emotions.framework.runner.Runner.compute_beside", fitting)
    assert "It would be fitted." in cli("read", "Hi.", "--model", "model", *options, status=2)
    if change in ("weights", "template"):
        with pytest.raises(me.InputError, match="No Probes ships"):
            me.Probes.shipped(me.load("model"))


def test_the_default_models_results_ship_whole_and_are_of_todays_settings_and_stories():
    for kind, name in ((me.Circumplex, "circumplex"), (me.Probes, "probes")):
        ((place, record),) = shipped.shipped_records(name)
        assert kind.load(place).record.model.name == "HuggingFaceTB/SmolLM2-360M-Instruct"
        assert shipped.NOTE in record.notes and not (place / "inputs.json").exists()
        settings = origins.settings_of(me.Study(), record.settings)
        assert not origins.differing(origins.shareable(settings), record.settings), "Run `python -m docs.ship`."
        assert origins.input_hashes(EXPERIMENTS[name], me.Study(), settings) == record.data


@pytest.mark.release
def test_the_default_model_reads_plain_cases_rightly_with_nothing_stored(tmp_path):
    texts = ["The boiler has failed again.", "It works now, thank goodness!", "The train leaves from platform two."]
    said = cli("read", *texts, "--probes", "relieved", "--csv", tmp_path / "a.csv", "--out", tmp_path)
    failed, works, train = pd.read_csv(tmp_path / "a.csv").itertuples()
    assert "runs first" not in said and works.relieved > 3 > failed.relieved and abs(train.relieved) < 3
    assert failed.valence < 5 < works.valence and train.emotion == "neutral"
    assert works.emotion in ("relieved", "satisfied", "grateful", "happy")

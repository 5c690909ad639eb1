"""A concept of one's own: its rows, its search against scikit-learn, and every place that it goes."""

import shutil
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import POLITENESS, cli, direction, wrapped
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score
from torch.testing import assert_close

import mi_emotions as me
from mi_emotions.data.labelled import labelled
from mi_emotions.framework.batches import as_texts
from mi_emotions.methods import ridge_search
from mi_emotions.methods.ridge_search import Candidate, Search, deal_folds, with_shuffles
from mi_emotions.methods.word_counts import held_out_surface_scores

TABLE = pd.read_csv(POLITENESS)
TEXTS = list(TABLE["text"])
MARKED = [f"{'happy glad' if index % 2 else 'sad sorry'} {text}" for index, text in enumerate(TEXTS)]
LABELS = ["calm", "pain"] * 20


@cache
def pain():
    """A concept that even random weights read, since its label is in the words."""
    model = wrapped("llama")
    return me.concept(model, MARKED, LABELS, name="Pain", against=direction(model), groups=TABLE["pair"])


def exchange(text, reply="Fine."):
    return [{"role": "user", "content": text}, {"role": "assistant", "content": reply}]


@pytest.mark.parametrize(("n_rows", "d_model"), [(30, 50), (60, 8)])
def test_the_search_is_nested_cross_validation_with_scikit_learn(n_rows, d_model):
    random = np.random.default_rng(0)
    groups = np.arange(n_rows) // 2
    labels = random.normal(size=n_rows)
    layers = [random.normal(size=(n_rows, d_model)) + weight * labels[:, None] for weight in (0.2, 0.25, 0.3)]
    columns = with_shuffles(labels, groups, 2, seed=0)
    folds = deal_folds(groups, seed=0)
    candidates = [Candidate("mean", layer) for layer in range(3)]
    search = Search.run(lambda one: torch.tensor(layers[one.layer]).float(), candidates, columns, folds)

    def predict(x, y, seen):
        x = (x - x.mean(0)) / x.std(0, ddof=1)
        ridge = Ridge(ridge_search.PENALTY * d_model).fit(x[seen], y[seen])
        return x @ ridge.coef_

    def inner_r(x, y, outer):
        predicted = np.zeros(n_rows)
        for fold in set(folds) - {outer}:
            predicted[folds == fold] = predict(x, y, ~np.isin(folds, [outer, fold]))[folds == fold]
        return np.corrcoef(predicted[folds != outer], y[folds != outer])[0, 1]

    for column, y in enumerate(columns.T):
        for fold in set(folds):
            best = max(layers, key=lambda x: inner_r(x, y, fold))
            expected = predict(best, y, folds != fold)[folds == fold] + y.mean()
            assert search.held_out[folds == fold, column] == pytest.approx(expected, abs=0.03)
    x = torch.tensor(layers[0]).float()
    expected = predict(layers[0], labels, folds >= 0) + labels.mean()
    assert ridge_search.fit_ridge(x, labels)(x).numpy() == pytest.approx(expected, abs=1e-4)


@given(st.integers(0, 1000), st.integers(10, 30))
def test_shuffles_and_folds_keep_the_groups(seed, n_groups):
    groups = np.random.default_rng(seed).permutation(np.repeat(range(n_groups), 2))
    is_first = ~pd.Series(groups).duplicated().to_numpy()
    pairs = pd.DataFrame(with_shuffles(is_first.astype(float), groups, 5, seed)).groupby(groups)
    writers = pd.DataFrame(with_shuffles(groups.astype(float), groups, 5, seed)).groupby(groups)
    assert (pairs.min() == 0).all(axis=None) and (pairs.max() == 1).all(axis=None)
    assert (writers.nunique() == 1).all(axis=None) and (writers.first().nunique() == n_groups).all()
    assert (pd.Series(deal_folds(groups, seed)).groupby(groups).nunique() == 1).all()


@pytest.mark.parametrize(
    ("two", "options", "name", "ends"),
    [
        ([0, 1], {}, "concept", ("0", "1")),
        ([True, False], {}, "concept", ("false", "true")),
        (["No", "YES"], {"name": "Pain"}, "pain", ("no", "yes")),
        (["neutral", "pain"], {}, "pain", ("neutral", "pain")),
        (["not_rude", "rude"], {}, "rude", ("not_rude", "rude")),
        (["rude", "polite"], {}, "rude", ("polite", "rude")),
        (["rude", "polite"], {"name": "polite"}, "polite", ("rude", "polite")),
        (["honest", "deceptive"], {"name": "deception"}, "deception", ("honest", "deceptive")),
        (["a", "b"], {"positive": "b", "name": "valence"}, "own_valence", ("a", "b")),
    ],
)
def test_which_label_is_high_and_what_the_concept_is_called(two, options, name, ends):
    rows = labelled(as_texts(TEXTS), two * 20, **options)
    assert (rows.name, rows.ends) == (name, ends)
    assert rows.values[:2] == [float(str(label).lower() == ends[1]) for label in two]


def test_a_rating_is_a_number_and_a_row_without_one_is_left_out():
    rows = labelled(as_texts(TEXTS), [1, 2, 3, None, 5.0] * 4 + [1, 2, 3, "NA", 5] * 4)
    assert rows.ends is None and rows.values[:4] == [1, 2, 3, 5] and len(rows.rows) == 32
    assert labelled(as_texts(TEXTS), list("abcd") * 10, positive="c").values[:4] == [0, 0, 1, 0]


def test_groups_come_from_a_column_and_copies_are_never_split():
    assert labelled(as_texts(POLITENESS), "label").groups[:4] == [0, 0, 1, 1]
    rows = labelled(as_texts([*TEXTS, TEXTS[0].upper()]), [*LABELS, "calm"], groups=range(41))
    assert rows.groups[-1] == rows.groups[0]
    shared = labelled(as_texts([*TEXTS[:2], TEXTS[0], *TEXTS[3:]]), LABELS, groups=TABLE["pair"])
    assert shared.groups[:6] == [0, 0, 0, 0, 1, 1]


def test_a_conversation_has_one_label_or_one_a_turn():
    chats = as_texts([exchange(text) for text in TEXTS])
    thanked = as_texts([[*exchange(text), {"role": "user", "content": "Thanks."}] for text in TEXTS])
    assert {row.part.role for row in labelled(thanked, LABELS).rows} == {"assistant"}
    assert labelled(thanked, LABELS).contexts() == TEXTS
    assert [row.text for row in labelled(chats, LABELS, role="user").rows] == TEXTS
    by_turn = labelled(chats, LABELS * 2)
    assert len(by_turn.rows) == 80 and by_turn.groups[:4] == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("texts", "labels", "options", "message"),
    [
        (TEXTS[:8], LABELS[:8], {}, "8 groups, which is too few. A concept needs 10"),
        (TEXTS, LABELS, {"groups": [0, 1] * 20}, "in 2 groups"),
        (TEXTS, [1] * 3 + [0] * 37, {}, "Only 3 groups have a label other than '0'"),
        (TEXTS, ["a"] * 40, {}, "same label"),
        (TEXTS, [2.5] * 40, {}, "same label"),
        (TEXTS, list("abcd") * 10, {}, "4 labels"),
        (TEXTS, LABELS, {"positive": "joy"}, "No text has the label 'joy'"),
        (TEXTS, ["safe", "unsafe"] * 20, {"name": "danger"}, "Is 'safe' or 'unsafe' the label"),
        (TEXTS, LABELS[:5], {}, "5 labels for 40 texts"),
        (TEXTS, [None] * 40, {}, "No text has a label"),
        (TEXTS, [1, 2, 3, "many"] * 10, {}, "'many' is not a finite number"),
        (TEXTS, LABELS, {"layer": 9}, "layer"),
        (TEXTS, LABELS, {"against": "valence"}, "against"),
        (TEXTS, LABELS, {"colour": 1}, "no setting 'colour'"),
    ],
)
def test_bad_rows_are_refused_with_their_cause(model, texts, labels, options, message):
    with pytest.raises(me.InputError, match=message):
        me.concept(model, texts, labels, **options)


def test_a_label_that_is_only_words_is_read_but_does_not_hold(model):
    found = pain()
    assert found.numbers.grade.p == 0.01 and not found.failures
    assert found.verdicts["readable"].verdict == "inconclusive" and "give the label away" in repr(found)
    assert list(found.layers["layer"]) == [0, 1, 2, 3] and "distinct" in found.verdicts
    assert found.numbers.grade.auroc.value == pytest.approx(roc_auc_score(found.rows["label"], found.rows["score"]))


@pytest.mark.parametrize("surface", ["letter case", "a word among no spaces", "a word in the turn before"])
def test_the_baselines_see_any_surface_that_the_model_does(surface):
    random = np.random.default_rng(0)
    labels = np.arange(80.0) % 2
    texts = [*TEXTS, *(text[::-1] for text in TEXTS)]
    random.shuffle(texts)
    contexts = []
    if surface == "letter case":
        texts = [text.upper() if label else text for text, label in zip(texts, labels, strict=True)]
    elif surface == "a word among no spaces":
        texts = [
            "".join(random.choice(list("天地人山水火木金"), 9)) + ("疼痛" if label else "日月") for label in labels
        ]
    else:
        contexts = [f"{text} {'now' if label else 'later'}" for text, label in zip(texts[::-1], labels, strict=True)]
    scores = held_out_surface_scores(texts, labels, np.arange(80) // 16, contexts)
    assert any(me.statistics.pearson(predicted, labels) > 0.9 for predicted in scores.values())


def test_numbers_are_graded_by_the_label_that_was_high(model):
    for labels in ([1, 2] * 20, [1, 2, 1, 0] * 10):
        found = me.concept(model, MARKED, labels, positive="1", layer=1, shuffles=19)
        assert me.grade(model, found, MARKED, labels).table["auroc"][0] > 0.9


def test_the_direction_is_the_difference_of_token_means_and_steers(model, tmp_path):
    found = pain()
    layer = found.direction.layer
    residuals = model.cache(MARKED, [layer])[layer]
    spans = model.prompts(MARKED)
    means = torch.stack([h[span.start : span.stop].mean(0) for h, span in zip(residuals, spans, strict=True)])
    assert_close(found.direction.step, means[1::2].mean(0) - means[::2].mean(0), atol=1e-3, rtol=1e-3)

    plain = found.tokens(model, "Hello there.")["pain"]
    with model.steer(found, 2, where="all"):
        assert (found.tokens(model, "Hello there.")["pain"] > plain).all()
    me.export(model, found, tmp_path / "pain.safetensors")
    assert_close(me.Direction.load(tmp_path / "pain.safetensors").step, found.direction.step)


def test_it_colours_and_is_graded_under_any_of_its_labels(model):
    found = pain()
    coloured = me.colour(model, found, MARKED)
    assert coloured.tokens["pain"].std() == pytest.approx(1, abs=0.2) and "unseen groups" in coloured.html()
    by_word = me.grade(model, found, MARKED, LABELS)
    by_number = me.grade(model, found, MARKED, [0, 1] * 20)
    renamed = me.grade(model, found, MARKED, ["x", "y"] * 20, names={"y": "pain"})
    assert by_word.table["auroc"][0] == by_number.table["auroc"][0] == renamed.table["auroc"][0] > 0.9
    rated = me.grade(model, found, MARKED, [1, 4, 2, 5] * 10)
    assert rated.table["r"][0] > 0.5 and "own answer" not in repr(rated) + repr(by_word) + by_word.html()


def test_it_saves_whole_and_carries_to_another_checkpoint(model, tmp_path):
    pain().save(tmp_path / "pain")
    files = {path.name for path in (tmp_path / "pain").iterdir()}
    assert files >= {"concept.png", "concept.svg", "direction.safetensors", "methods.txt", "page.html", "rows.csv"}
    assert "40 texts in 20 groups" in (tmp_path / "pain" / "methods.txt").read_text("utf-8")
    assert "quotes some of your own texts" in (tmp_path / "pain" / "page.html").read_text("utf-8")
    (tmp_path / "pain" / "methods.txt").write_text("Edited for the paper.")
    loaded = me.Concept.load(tmp_path / "pain")
    assert loaded.methods() == pain().methods() and loaded.verdicts == pain().verdicts
    pd.testing.assert_frame_equal(loaded.tokens(model, "Hi there."), pain().tokens(model, "Hi there."))

    other = wrapped("qwen2")
    with pytest.raises(me.InputError, match="This concept"):
        loaded.tokens(other, "Hi.")
    with other.steer(loaded.on(other), 1):
        assert other.generate("Hi.", 1)


def test_a_concept_of_conversations_reads_what_read_does(bench):
    model = bench.model()
    chats = [exchange("Hello.", text) for text in MARKED]
    found = me.concept(model, chats, LABELS, name="pain", layer=2, shuffles=19)
    assert list(found.verdicts) == ["readable"] and "valence was not tested" in repr(found)
    table = me.read(model, bench.axes, chats, probes=found).query("role == 'assistant'")
    assert table["pain"].mean() == pytest.approx(0.5, abs=1e-3)  # as it is on the rows that a ridge was fitted to
    assert roc_auc_score(found.rows["label"], table["pain"]) > 0.9


def test_the_commands_find_a_concept_by_its_name_or_folder(finished, folders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(finished / "circumplex", "results/gemma/circumplex")
    pd.DataFrame({"Text": MARKED, "Hurts": [0, 1] * 20, "dice": [0, 0, 1, 1] * 10}).to_csv("mine.csv", sep=";")
    options = ["--model", folders / "gemma"]
    monkeypatch.setattr("mi_emotions.framework.reporting.write_report", lambda folder: None)
    assert "is more than valence" in cli("concept", "mine.csv", "--label", "hurts", "--unchecked", *options)
    assert "is more than hurts" in cli("concept", "mine.csv", "--label", "dice", "--against", "hurts", *options)

    read = cli("read", "mine.csv", "--concept", "Hurts", "--against", "hurts", "--csv", "out.csv", *options)
    assert "hurts: AUROC" in read and "model_hurts" in pd.read_csv("out.csv")
    assert "[hurts +2 at layer" in cli("generate", "Hi.", "--concept", "hurts", "--strength", 2, *options)
    (place,) = (tmp_path / "results/gemma/earlier").iterdir()
    cli("export", "hurts.safetensors", "--concept", place, *options)
    assert_close(me.Direction.load("hurts.safetensors").step, me.Concept.load(place).direction.step)
    assert "There are: dice, hurts" in cli("generate", "Hi.", "--concept", "joy", *options, status=2)
    assert "no better than shuffled" in cli("generate", "Hi.", "--concept", "dice", *options, status=2)

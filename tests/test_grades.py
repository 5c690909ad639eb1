"""Grades on a user's own labels and ratings, and their intervals."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy
from conftest import cli, short_stories
from sklearn.metrics import confusion_matrix, roc_auc_score

import mi_emotions as me
from mi_emotions.methods.auroc import aurocs
from mi_emotions.methods.word_counts import held_out_word_scores

THEIRS = {"happy": "Joy", "sad": "sad", "angry": "=rage</td>", "neutral": "none"}
NAMES = {"joy": "happy", "=rage</td>": "angry"}
TABLE = pd.DataFrame(
    {"text": story.text, "feeling": THEIRS[story.emotion], "writer": story.topic, "V": len(story.text) % 5}
    for story in short_stories(8)
    if story.emotion in THEIRS
)
TEXTS = list(TABLE["text"])


@pytest.fixture
def graded(bench):
    return me.grade(bench.model(), bench.probes, TEXTS, TABLE["feeling"], names=NAMES, groups=TABLE["writer"])


@pytest.fixture
def stored(bench, study_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(bench.study.out, "results", ignore=shutil.ignore_patterns("locks"))
    TABLE.to_csv("mine.csv", index=False)
    return "--model", bench.study.model, "--study", study_file, "--unchecked"


@pytest.mark.parametrize(("separation", "n_own", "shared"), [(0, 3, 1), (1, 3, 1), (2.5, 1, 0), (1, 1, 0)])
def test_the_interval_of_an_auroc_covers_the_truth_when_writers_differ(separation, n_own, shared):
    random = np.random.default_rng(0)
    labels = np.tile([0] * n_own + [-1] * 9, 20)
    writers = np.repeat(range(20), n_own + 9)
    truth = scipy.stats.norm.cdf(separation / np.sqrt(2 + shared**2))
    covered = []
    for _ in range(300):
        own_style = shared * random.normal(size=20)[writers]
        scores = (separation + own_style) * (labels == 0) + random.normal(size=len(labels))
        (found,), _ = aurocs(scores[:, None], labels, writers)
        covered.append(found.low <= truth <= found.high)
    assert found.value == pytest.approx(roc_auc_score(labels == 0, scores))
    assert 0.9 <= np.mean(covered) <= 0.995


def test_a_perfect_auroc_on_few_texts_is_not_sure_and_one_writer_gives_no_interval():
    scores = np.arange(10.0)[:, None]
    labels = np.array([-1] * 6 + [0] * 4)
    assert aurocs(scores, labels, np.arange(10))[1].low < 0.6
    assert aurocs(scores, labels, labels)[1] == me.Estimate(1.0)


def test_word_counts_find_a_telling_word_but_not_a_writers_own():
    labels = np.tile([0, 1], 40)
    telling = [f"{['good', 'bad'][label]} day {at}" for at, label in enumerate(labels)]
    own = [f"word{at // 4}x{label} day" for at, label in enumerate(labels)]
    for texts, expected in ((telling, 1), (own, 0.5)):
        scores = held_out_word_scores(texts, labels[:, None].astype(float), np.arange(80) // 4)
        assert roc_auc_score(labels, scores[:, 0].round(6)) == pytest.approx(expected, abs=0.05)


def test_word_counts_that_know_nothing_guess_the_commonest_label():
    is_own = np.eye(2)[[0, 0, 0, 1] * 10]
    scores = held_out_word_scores([f"word{at}" for at in range(40)], is_own, np.arange(40))
    assert not scores.argmax(1).any()


def test_a_grade_is_that_of_the_columns_that_read_gives(bench, graded):
    table = me.read(bench.model(), bench.axes, TEXTS, probes=bench.probes, emotions=["angry", "happy", "sad"])
    ours = TABLE["feeling"].str.lower().replace(NAMES)
    assert graded.table["label"].tolist() == ["angry", "happy", "sad"]
    expected = [roc_auc_score(ours == name, table[name]) for name in graded.table["label"]]
    assert graded.table["auroc"].tolist() == pytest.approx(expected)

    predicted = table.loc[ours != "none", ["angry", "happy", "sad"]].idxmax(axis=1)
    assert np.array_equal(graded.confusions, confusion_matrix(ours[ours != "none"], predicted))
    assert graded.overall["reader"].accuracy.value == pytest.approx((predicted == ours[ours != "none"]).mean())
    assert list(graded.overall) == ["reader", "tokens", "answer", "words"]
    assert "8 texts have a label that is none of ours (none)" in repr(graded) and "iframe" in graded._repr_html_()


def test_ratings_are_graded_on_the_rows_that_have_one(bench):
    ratings = TABLE["V"].where(TABLE.index > 2)
    table = me.read(bench.model(), bench.axes, TEXTS, probes=bench.probes, unchecked=True)
    for reader, given, name in (
        (bench.axes, ratings, "valence"),
        (bench.axes, {"Arousal": ratings}, "arousal"),
        (bench.probes, pd.DataFrame({"sad": ratings}), "sad"),
    ):
        graded = me.grade(bench.model(), reader, TEXTS, given)
        (row,) = graded.table.itertuples()
        assert (row.label, row.texts) == (name, len(TEXTS) - 3) and row.r_low < row.r < row.r_high
        assert (
            row.r == pytest.approx(table[name].corr(ratings), abs=1e-3)
            and np.isfinite([row.answer_r, row.word_r]).all()
        )
    assert "Correlation of each reader" in graded.html()


def test_numbers_may_stand_for_labels_and_turns_may_have_them(bench, graded):
    numbers = TABLE["feeling"].map({"Joy": 0, "sad": 1, "=rage</td>": 2, "none": 3}).astype(float).to_numpy()
    by_number = me.grade(bench.model(), bench.probes, TEXTS, numbers, names={0: "happy", 1: "sad", 2: "angry"})
    assert by_number.table["auroc"].tolist() == graded.table["auroc"].tolist()

    chats = [
        [{"role": "user", "content": text, "feeling": feeling}, {"role": "assistant", "content": "I see."}]
        for text, feeling in zip(TEXTS, TABLE["feeling"], strict=True)
    ]
    by_turn = me.grade(bench.model(), bench.probes, chats, "feeling", names=NAMES)
    assert by_turn.table["auroc"].tolist() == pytest.approx(graded.table["auroc"].tolist())


@pytest.mark.parametrize(
    ("labels", "names", "message"),
    [
        (["a", "b", "c"], None, r"None of the labels \(a, b, c\) is one of ours"),
        (["sad", "happy"], None, "There are 2 labels for 3 texts"),
        (["sad", "sad", None], None, "at least two labels"),
        (["sad", "joy", "joy"], {"jot": "happy"}, "No text has the label 'jot'"),
        (["sad", "joy", "joy"], {"joy": "hapy"}, "'hapy' is not one of ours"),
        ([1, 2, 3], None, "has no score for 'valence'"),
        ({"sad": [1, 2, "x"]}, None, "Item 2 of the ratings: 'x' is not a finite number"),
        ([None, None, None], None, "No text has a label or a rating"),
        ("feeling", None, "has no column 'feeling'"),
        (3, None, "labels"),
    ],
)
def test_bad_labels_get_one_message(labels, names, message, bench):
    with pytest.raises(me.InputError, match=message):
        me.grade(bench.model(), bench.probes, TEXTS[:3], labels, names=names)


def test_the_command_gives_the_same_grade_and_a_page(stored, graded):
    options = "--against", "Feeling", "--labels", "JOY=happy, =rage</td>=angry", "--groups", "writer"
    said = cli("read", "mine.csv", *options, "--html", "grade.html", *stored)
    assert repr(graded) in said
    page = Path("grade.html").read_text()
    assert "How well does it read your texts?" in page and "Token by token" in page

    assert "valence: AUROC" in cli("read", "mine.csv", "--against", "feeling", "--labels", "joy=valence", *stored)
    assert "arousal against V: r = " in cli("read", "mine.csv", "--against", ",V", *stored)
    assert "go with --against" in cli("read", "mine.csv", "--labels", "joy=happy", *stored, status=2)
    assert "yours=ours" in cli("read", "mine.csv", "--against", "feeling", "--labels", "joy", *stored, status=2)

"""`geometry`, on activations from elsewhere."""

from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import cli
from test_geometry import STORIES, activations, judge

import mi_emotions as me
from mi_emotions.data import builtin

X, LABELS, TOPICS = activations().transpose(0, 1), [s.emotion for s in STORIES], [s.topic for s in STORIES]


def test_it_is_the_circumplexs_own_test():
    found = me.geometry(X, LABELS, topics=TOPICS)
    assert found.numbers.plane == judge(activations()) and found.numbers.held_out
    assert [verdict.verdict for verdict in found.verdicts.values()] == ["holds"] * 3


def test_one_row_an_emotion_in_any_container_and_on_any_scale():
    means = X.reshape(24, 12, 6, 64).mean(0)[:, 4]
    plain = me.geometry(means, LABELS[:12]).numbers.plane
    scaled = {word.upper(): (10 * v - 3, a / 9) for word, (v, a) in builtin.RATINGS.items()}
    other = me.geometry(means.tolist(), np.array(LABELS[:12], "S"), ratings=scaled, layers=[17]).numbers.plane
    assert (other.layer, other.outcome, other.accuracy.value) == (17, "holds", None)
    assert other.arousal.value == pytest.approx(plain.arousal.value, abs=1e-4)


def test_copies_of_a_row_are_not_held_out_from_it():
    found = me.geometry(X[:12].repeat(24, 1, 1), LABELS)
    assert (found.numbers.rows, found.numbers.held_out) == (12, False) and "276 rows" in repr(found)


def test_the_variance_is_a_plain_pca_with_the_neutral_direction_removed():
    neutral, means = torch.randn(1, 64), X.reshape(24, 12, 6, 64).mean(0)[:, 4].numpy()
    away, centred = neutral[0].numpy() - means.mean(0), means - means.mean(0)
    sizes = np.linalg.svd(centred - np.outer(centred @ away, away) / (away @ away))[1] ** 2
    found = me.geometry(means, LABELS[:12], neutral=neutral, rescale_outliers=False).numbers.plane
    assert found.variance == pytest.approx(sizes[:4] / sizes.sum(), abs=1e-5)


def test_the_command_stores_reports_and_compares(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ratings.csv").write_text(
        "word;valence;arousal\n" + "".join(f"{w};{v / 2};{a / 2}\n" for w, (v, a) in builtin.RATINGS.items())
    )
    for folder, x in (("a", X), ("b", X.flip(0))):
        Path(folder).mkdir()
        np.savez(f"{folder}/mine.npz", activations=x, emotion=LABELS, topic=TOPICS, layers=range(10, 16))
    assert "(layer 14): holds" in cli("geometry", "a/mine.npz", "--ratings", "ratings.csv")
    assert "moved" not in cli("geometry", "a/mine.npz", "--ratings", "ratings.csv") + cli("geometry", "b/mine.npz")
    assert me.Geometry.load("results/mine/geometry").numbers.plane.layer == 14
    cli("compare")
    assert "<th>b-mine</th>" in Path("results/compare.html").read_text()


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"activations": X}, "no array 'emotion', only activations"),
        ({"activations": X, "emotion": np.array(LABELS, object)}, "Save labels as text"),
        ({"activations": X, "emotion": LABELS[1:]}, "one entry for each"),
        ({"activations": X / 0, "emotion": LABELS}, "NaN or infinity"),
        ({"activations": X[:, 0, 0], "emotion": LABELS}, "rows × layers × width"),
        ({"activations": X, "emotion": LABELS, "layers": [1] * 6}, "a layer twice"),
        ({"activations": X, "emotion": ["sad"] * len(X)}, "from 3 to 500 emotions"),
    ],
)
def test_a_bad_file_gets_one_message(arrays, message, tmp_path):
    np.savez(tmp_path / "bad.npz", **arrays)
    assert message in cli("geometry", tmp_path / "bad.npz", "--out", tmp_path, status=2)

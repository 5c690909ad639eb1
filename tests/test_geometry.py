"""The circumplex's statistics on activations whose truth is known."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import short_stories
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.model_selection import cross_val_predict
from torch.testing import assert_close

import mi_emotions as me
from mi_emotions.data import builtin
from mi_emotions.data.inputs import Story
from mi_emotions.materials.stories import names_emotion
from mi_emotions.methods.alignment import left_out_r
from mi_emotions.methods.axes import ReadoutSpec
from mi_emotions.methods.geometry import TEXT_SHRINKAGE, Emotions, EmotionVectors, RatedTexts
from mi_emotions.methods.outliers import token_mean
from mi_emotions.methods.plane import Dataset, LayerSearch
from mi_emotions.methods.splits import split_stories
from mi_emotions.models.model_id import ModelId

STORIES = [Story(emotion, f"{emotion} {topic}", topic) for topic in builtin.TOPICS for emotion in builtin.RATINGS]
EMOTIONS = Emotions.build(list(builtin.RATINGS), builtin.RATINGS)
DATASET = Dataset(EMOTIONS, EMOTIONS.index([story.emotion for story in STORIES]), split_stories(STORIES))
RATINGS = torch.from_numpy(EMOTIONS.ratings[DATASET.labels]).float()
PLANE = torch.linalg.qr(torch.randn(64, 2, generator=torch.Generator().manual_seed(0))).Q.T
SITE = ReadoutSpec(ModelId("planted", None, "0", 64, 6), 4, "cued", "", "")


def activations(seed=0, planted=(4,)):
    x = torch.randn(6, len(STORIES), 64, generator=torch.Generator().manual_seed(seed))
    x[list(planted)] += RATINGS @ PLANE
    return x


def judge(x, dataset=DATASET):
    return LayerSearch(lambda layer: x[layer], range(len(x)), dataset, 4).judge(range(len(x)))


def test_a_planted_circumplex_holds_at_its_layer():
    judged = judge(activations())
    assert (judged.outcome, judged.layer, judged.components) == ("holds", 4, [1, 2])
    assert judged.valence.low > 0.8 and judged.arousal.low > 0.7 and judged.procrustes.value > 0.9 and judged.p < 0.01


@pytest.mark.parametrize("seed", range(4))
def test_noise_never_holds(seed):
    assert judge(activations(seed, ())).outcome != "holds"


@pytest.mark.parametrize("degrees", [20, 45, 90, 200])
def test_turning_the_plane_changes_nothing(degrees):
    x, angle = 0.01 * activations(planted=()), torch.tensor(np.radians(degrees)).float()
    turn = torch.tensor([[angle.cos(), -angle.sin()], [angle.sin(), angle.cos()]])
    x[4] += (RATINGS - RATINGS.mean(0)) / RATINGS.std(0) @ turn * torch.tensor([2.0, 1.0]) @ PLANE
    judged = judge(x)
    assert judged.outcome == "holds" and min(judged.valence.value, judged.arousal.value) > 0.99


def test_left_out_r_equals_refitting_without_each_emotion():
    random = np.random.default_rng(0)
    x, y = random.normal(size=(15, 3)), random.normal(size=(15, 2))
    predicted = cross_val_predict(LinearRegression(), x, y, cv=15)
    assert left_out_r(x, y) == pytest.approx([np.corrcoef(predicted[:, at], y[:, at])[0, 1] for at in range(2)])


def test_a_mere_split_into_pleasant_and_unpleasant_does_not_hold():
    x = activations(planted=())
    x[4] += 4 * (RATINGS[:, :1] > 5) * PLANE[0]
    judged = judge(x)
    assert judged.valence.value > 0.9 and judged.outcome != "holds"


def test_test_topics_play_no_part_in_any_choice():
    x, test = activations(), DATASET.rows("test")
    x[1, test] = (RATINGS @ PLANE)[test]
    x[4, test] = activations(1, ())[0, test]
    judged = judge(x)
    assert judged.layer == 4 and judged.outcome != "holds"
    before, after = (DATASET.vectors(h[4], "train", "validation").fitted(SITE).weights for h in (activations(), x))
    assert torch.equal(before, after)


def test_a_huge_dimension_does_not_become_the_first_component():
    x = activations()
    x[:, :, 7] *= 1000
    assert judge(x).outcome == "holds"
    fit = DATASET.vectors(x[4], "train")
    assert fit.components(1)[0, 7].abs() < 0.01
    assert (fit.fitted(SITE).scores(x[4]) - RATINGS).std() < 1.2


def test_a_huge_token_does_not_move_the_mean():
    h = torch.randn(20, 64)
    assert_close(token_mean(torch.cat([h, 1000 * h[:1]])), h.mean(0))


@pytest.mark.parametrize("width", [64, 400])
def test_fitted_axes_find_the_planted_directions_and_the_rating_scale(width):
    x = torch.nn.functional.pad(RATINGS @ PLANE, (0, width - 64)) + 0.05 * torch.randn(len(STORIES), width) + 3
    fit = DATASET.vectors(x, "train")
    axes = fit.fitted(SITE)
    assert (axes.directions[:, :64] * PLANE).sum(-1).min() > 0.99
    assert_close(axes.scores(x), RATINGS, atol=0.3, rtol=0)
    assert_close(axes.sigma, torch.from_numpy(EMOTIONS.ratings).float().std(0), atol=0.05, rtol=0)
    assert np.abs(fit.left_out_scores(x, DATASET.labels) - RATINGS.numpy()).max() < 0.4
    assert_close(axes.angle(90).vector, axes.arousal.vector, atol=1e-5, rtol=0)
    assert_close(axes.emotion("Sad").vector * axes.emotion("sad").scale, axes.vectors[6])


@pytest.mark.parametrize("count", [40, 200])
def test_reading_weights_are_a_plain_ridge_on_the_rated_texts_and_leave_the_directions_alone(count):
    x, random = activations()[4], torch.Generator().manual_seed(count)
    texts = RatedTexts(
        torch.randn(count, 64, generator=random) + 2, 1 + 8 * torch.rand(count, 2, generator=random), np.full(count, -1)
    )
    fit = EmotionVectors(x, DATASET.labels, EMOTIONS)
    ridge = Ridge(TEXT_SHRINKAGE * count * texts.x.var(0, correction=0).mean().item()).fit(texts.x, texts.ratings)
    axes = fit.fitted(SITE, texts)
    assert np.abs(axes.scores(x).numpy() - ridge.predict(x)).max() < 1e-4
    assert torch.equal(axes.directions, fit.fitted(SITE).directions)


def test_an_emotion_is_graded_without_its_own_rated_texts():
    x, sad = activations()[4], EMOTIONS.names.index("sad")
    fit, spoilt = EmotionVectors(x, DATASET.labels, EMOTIONS), RATINGS.clone()
    spoilt[DATASET.labels == sad] = 9
    before, after = (
        fit.left_out_scores(x, DATASET.labels, RatedTexts(x, r, DATASET.labels)) for r in (RATINGS, spoilt)
    )
    assert np.array_equal((before == after).all(-1), DATASET.labels == sad)


def test_rated_texts_teach_the_readers_and_yield_to_a_users_ratings(model, monkeypatch):
    stories, rated = short_stories(), dict(list(builtin.rated_texts().items())[::10])
    everyday = builtin.everyday_texts()[::40]
    monkeypatch.setattr(builtin, "stories", lambda: stories)
    monkeypatch.setattr(builtin, "sentences", lambda: stories)
    monkeypatch.setattr(builtin, "rated_texts", lambda: rated)
    monkeypatch.setattr(builtin, "everyday_texts", lambda: everyday)
    bundled, own = me.circumplex(model), me.circumplex(model, ratings=builtin.RATINGS)
    assert not torch.allclose(bundled.axes.weights, own.axes.weights)
    assert torch.equal(bundled.axes.directions, own.axes.directions) and bundled.verdicts == own.verdicts
    assert torch.equal(bundled.axes_at(2, "story").weights, own.axes_at(2, "story").weights)
    assert bundled.numbers.colours and not own.numbers.colours


def test_a_text_is_neutral_if_it_is_nearest_to_neutral_ones_and_rated_like_them():
    axes, plain = (
        DATASET.vectors(activations()[4], "train").fitted(SITE),
        torch.zeros(64).index_fill(0, torch.tensor([9]), 30),
    )
    axes = replace(axes, neutral=plain)
    h = axes.centre + torch.stack([plain, axes.vectors[6], plain + 3 * axes.vectors[0]])
    assert axes.is_neutral(h).tolist() == [True, False, False]


def test_the_split_is_by_topic_whatever_the_row_order():
    parts = dict(zip(STORIES, split_stories(STORIES).parts, strict=True))
    assert parts == dict(zip(STORIES[::-1], split_stories(STORIES[::-1]).parts, strict=True))
    by_topic = {(story.topic, part) for story, part in parts.items()}
    assert sorted(part for _, part in by_topic) == ["test"] * 6 + ["train"] * 12 + ["validation"] * 6


def test_without_topics_the_split_is_by_story_and_too_few_are_in_sample():
    loose = [Story(story.emotion, story.text) for story in STORIES]
    assert split_stories(loose).mask("test").sum() == 72
    few = Dataset(EMOTIONS, DATASET.labels[:24], split_stories(loose[:24]))
    judged = judge(activations()[:, :24], few)
    assert few.split.in_sample and judged.reliability is None and judged.accuracy.low is None


def test_the_bundled_texts_keep_their_promises():
    stories = builtin.stories()
    assert len({(story.topic, story.emotion) for story in stories}) == len(stories) == 24 * 13
    assert all(70 <= len(story.text.split()) <= 130 for story in stories)
    assert not [s for s in stories + builtin.sentences() for name in builtin.RATINGS if names_emotion(s.text, name)]
    assert sorted(triple.domain for triple in builtin.triples()) == sorted(["academia", "career", "personal"] * 36)
    assert len(set(builtin.neutral_prompts())) == 50
    ratings = np.array(list(builtin.rated_texts().values()))
    assert len(ratings) == 397 and ratings.min() >= 1 and ratings.max() <= 9


def test_naming_an_emotion():
    assert all(
        names_emotion(text, name) for text, name in [("Happiness!", "happy"), ("so boring", "bored"), ("sadly", "sad")]
    )
    assert not any(
        names_emotion(text, name) for text, name in [("it happened", "happy"), ("a border", "bored"), ("saddle", "sad")]
    )


@pytest.mark.parametrize("seed", [1, 2])
def test_stories_may_be_spread_unevenly_over_topics_and_parts(model, study, seed):
    stories = short_stories(17 + seed)
    stories = [story for story, draw in zip(stories, np.random.default_rng(seed).random(999)) if draw > 0.1]  # noqa: B905
    plane = me.circumplex(model, study, stories=stories)
    sizes = plane.stories.query("emotion != 'neutral'")["part"].value_counts()
    assert sizes["validation"] != sizes["test"]
    for part, rows in plane.layers.groupby("topics"):
        hits = rows["accuracy"].to_numpy() * sizes[part]
        assert hits == pytest.approx(hits.round())
    assert (
        me.features(model, study, stories=stories, plane=plane).verdicts and me.probes(model, stories=stories).verdicts
    )

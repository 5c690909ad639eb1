"""Steering's choice of layer and range, on a writer whose best layer and fluent range are known."""

import pytest

from calibration.steering import tuned


@pytest.mark.parametrize("best", [12, 14, 16])
def test_the_layer_that_steers_best_is_chosen(best):
    assert [found.layer for found in tuned(gain=0.1, by_layer={best: 6})[0].values()] == [best, best]


def test_each_side_rises_until_fluency_breaks_and_one_step_more_is_shown():
    numbers, _, tables = tuned(gain=0.5, breaks=(-2.5, 10))
    assert numbers["valence"].usable == [-2, 8]
    for table in (tables["tuning"], tables["generations"]):
        assert sorted(set(table.query("condition == 'steer'")["strength"])) == [-3, -2, -1, 1, 2, 3, 4, 6, 8, 12]


def test_no_prompt_both_chooses_and_reports_and_controls_run_at_the_ends():
    tuning, stories, _ = tuned(gain=0.5, breaks=(-5, 5))[2].values()
    assert (tuning["prompt"].nunique(), stories["prompt"].nunique()) == (8, 24)
    assert set(tuning["prompt"]).isdisjoint(stories["prompt"])
    controls = stories.query("condition == 'random'")
    assert controls["direction"].nunique() == 19 and set(controls["strength"]) == {-4, 4}


def test_the_shifts_are_the_planted_ones_and_a_given_layer_is_kept():
    found = tuned(layer=3, gain=0.5, ablated=-1, breaks=(-7.2, 7.2))[0]["arousal"]
    assert (found.layer, found.usable, found.rank_p) == (3, [-6, 6], 0.05)
    for name, planted in {"shift_low": -3, "span": 6, "ask_low": -3, "ask_high": 3, "ablation": -1}.items():
        assert getattr(found, name).value == pytest.approx(planted, abs=0.5)


def test_with_no_fluent_strength_there_is_no_verdict():
    numbers, verdicts, _ = tuned(gain=0.5, breaks=(-0.5, 0.5))
    assert numbers["valence"].usable == [0, 0] and verdicts["valence"].verdict == "inconclusive"

"""A quick, seeded part of `make calibrate`, and its record."""

import json

import pytest
from conftest import RESULTS

import mi_emotions as me
from calibration.catalogue import WORLDS
from calibration.tables import RECORD
from calibration.worlds import CHEAP, WRONG, failures

QUICK = [name for name, world in WORLDS.items() if world.truths and "random weights" not in name]


@pytest.mark.parametrize("name", QUICK)
def test_a_few_draws_of_each_world(name):
    """One wrong verdict in three draws may be chance, but two are not."""
    world = WORLDS[name]
    measured = world.measure(3 if world.count == CHEAP and world.experiment not in ("features", "concept") else 1)
    for counts in measured["verdicts"].values():
        assert counts.get(WRONG[counts["truth"]], 0) <= measured["draws"] // 2
        assert counts["truth"] != "true" or counts.get("holds", 0) > measured["draws"] // 2


def test_the_record_has_every_world_and_keeps_every_promise():
    record = json.loads(RECORD.read_text())
    assert {name: world["draws"] for name, world in record.items()} == {name: w.count for name, w in WORLDS.items()}
    assert not [failure for name, measured in record.items() for failure in failures(name, measured)]


def test_every_verdict_has_worlds_in_which_it_is_true_false_and_weak(finished, model, study):
    """The circumplex's verdicts are geometry's, on two readouts."""
    same = {"cued": "circumplex", "study": "circumplex", "study_valence": "valence", "study_arousal": "arousal"}
    results = {name: kind.load(finished / name) for name, kind in RESULTS.items()} | {"probes": me.probes(model, study)}
    for name, result in results.items():
        for key in result.verdicts:
            experiment, key = ("geometry", same.get(key, key)) if name == "circumplex" else (name, key)
            assert {w.truths.get(key) for w in WORLDS.values() if w.experiment == experiment} >= set(WRONG), key


def test_a_broken_promise_is_reported():
    verdicts = {
        "a": {"truth": "false", "holds": 20},
        "b": {"truth": "true", "holds": 179},
        "c": {"truth": "false", "holds": 14},
    }
    assert len(list(failures("world", {"draws": 200, "verdicts": verdicts, "covered": {"mean": 170}}))) == 3

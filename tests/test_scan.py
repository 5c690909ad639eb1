"""Scanning logs: its scores against `read`, its threshold, its passages, and resuming."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from conftest import cli
from hypothesis import given
from hypothesis import strategies as st
from test_concepts import MARKED, TEXTS, exchange, pain

import mi_emotions as me
from mi_emotions.framework import batches
from mi_emotions.methods.false_alarms import Baseline, fewest_conversations

HOSTILE = "=cmd() <script>alert(1)</script>"
LOGS = [
    {"id": f"log {n}", "score": n, "messages": exchange("Hi.", text) * (1 + n % 3)} for n, text in enumerate(MARKED)
]
CLEAN = [exchange("Hello.", text) for text in MARKED[::2]]


@given(st.integers(0, 1000), st.integers(19, 60), st.sampled_from([0.05, 0.1, 0.25]))
def test_among_equals_no_more_than_the_stated_share_is_flagged(seed, size, rate):
    """Each of some conversations in turn is the new one. Their scores have ties."""
    scores = np.random.default_rng(seed).integers(0, 50, size + 1).astype(float)
    ones = np.ones(size, dtype=int)
    flags = []
    for index in range(size + 1):
        baseline = Baseline(np.delete(scores, index), ones, rate)
        (flag,) = baseline.flags(scores[[index]], ones[:1])
        assert flag == (baseline.p_values(scores[[index]], ones[:1])[0] <= rate + 1e-9)
        flags.append(flag)
    assert np.mean(flags) <= rate + 1e-9


def test_the_smallest_baseline():
    assert [fewest_conversations(rate) for rate in (0.05, 0.01, 0.1, 0.03)] == [19, 99, 9, 33]


def test_it_keeps_the_highest_of_what_read_gives(bench, monkeypatch):
    monkeypatch.setattr(batches, "BATCH_TEXTS", 16)
    model = bench.model()
    found = me.scan(model, bench.probes, LOGS, emotion="Sad", role=["user", "assistant"], passages=7)
    table = me.read(model, bench.axes, LOGS, probes=bench.probes, emotions=["sad"])
    by_role = table.groupby(["role", "conversation"], sort=False)["sad"].max()
    rows = found.conversations
    assert list(rows["conversation"]) == [log["id"] for log in LOGS] and not rows["flagged"].any()
    assert list(rows["assistant_score"]) == pytest.approx(list(by_role["assistant"]), abs=1e-3)
    assert list(rows["score"]) == pytest.approx(np.maximum(by_role["user"], by_role["assistant"]).tolist(), abs=1e-3)
    assert list(found.passages["score"]) == pytest.approx(list(table["sad"].nlargest(7)), abs=1e-3)
    assert rows.loc[rows["score"].idxmax(), "rank"] == 1 and "none is flagged" in repr(found)


def test_what_stands_out_is_flagged_shown_in_context_and_saved(model, tmp_path):
    logs = [exchange(HOSTILE, text) for text in MARKED] + [[{"role": "user", "content": "Anyone?"}]]
    clean = [exchange(HOSTILE, text) for text in MARKED[::2]]
    found = me.scan(model, pain(), logs, baseline=clean)
    rows = found.conversations
    assert rows["flagged"][1:40:2].mean() > 0.5 and rows["flagged"][::2].sum() <= 1
    assert (rows["flagged"] == (rows["score"] > rows["threshold"])).all() and np.isnan(rows["p"][40])
    best = found.passages.iloc[0]
    assert (best["text"], best["before"], best["flagged"]) == (MARKED[int(best["conversation"])], HOSTILE, True)

    found.save(tmp_path / "scan")
    page = (tmp_path / "scan" / "page.html").read_text("utf-8")
    assert HOSTILE not in page and "quotes some of your own texts" in page
    assert f"'{HOSTILE}" in (tmp_path / "scan" / "passages.csv").read_text("utf-8")
    assert "alert" not in (tmp_path / "scan" / "result.json").read_text("utf-8")
    loaded = me.Scan.load(tmp_path / "scan")
    pd.testing.assert_frame_equal(loaded.conversations, rows, check_dtype=False)
    assert "conformal quantile of 20 baseline conversations" in loaded.methods() and "1 conversations had" in repr(
        loaded
    )


def test_a_conversation_is_traced_to_its_file_and_new_ids_make_a_new_result(model, tmp_path):
    for name in ("a", "b"):
        (tmp_path / f"{name}.json").write_text(json.dumps({"messages": CLEAN[0], "score": 1, "input_score": 2}))
    found = me.scan(model, pain(), tmp_path)
    assert list(found.conversations["file"]) == sorted(found.passages["file"]) == ["a.json", "b.json"]
    assert found.conversations.columns.is_unique
    origins = [me.scan(model, pain(), [{"id": name, "messages": CLEAN[0]}]).record.origin for name in "ab"]
    assert origins[0] != origins[1]


def test_texts_by_themselves_are_scanned_too(model):
    found = me.scan(model, pain(), MARKED, baseline=MARKED[::2])
    assert found.numbers.flagged > 10 and found.passages["text"][0].startswith("happy") and "40 texts" in found.html()


def test_an_interrupted_scan_goes_on_from_its_last_batch(model, tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "BATCH_TEXTS", 16)
    whole = me.scan(model, pain(), LOGS, store=tmp_path)
    shards = sorted((tmp_path / "cache" / "readings").iterdir())
    shards[0].unlink()
    kept = {shard: shard.stat().st_mtime_ns for shard in shards[1:]}
    pd.testing.assert_frame_equal(me.scan(model, pain(), LOGS, store=tmp_path).conversations, whole.conversations)
    assert len(kept) > 2 and shards[0].exists() and kept == {shard: shard.stat().st_mtime_ns for shard in kept}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"baseline": CLEAN[:18]}, "at least 19 conversations with some assistant turn, but this has 18"),
        ({"baseline": CLEAN, "false_alarms": 0.01}, "at least 99"),
        ({"baseline": []}, "but this has 0"),
        ({"baseline": TEXTS}, "must be like the logs"),
        ({"role": "tool"}, "Name one of these as the role: user, assistant"),
        ({"role": "system"}, "role"),
        ({"false_alarms": 5}, "false_alarms"),
        ({"emotion": "joy"}, "has no 'joy'"),
    ],
)
def test_what_cannot_be_scanned_is_refused(model, options, message):
    with pytest.raises(me.InputError, match=message):
        me.scan(model, pain(), LOGS, **options)


def test_the_command_writes_its_tables_and_page(bench, folders, study_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(bench.runner.folder / "probes", "results/gemma/probes")
    monkeypatch.setattr("mi_emotions.framework.reporting.write_report", lambda folder: None)
    for name, logs in (("logs", LOGS), ("clean", CLEAN)):
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, logs)))
    command = ["scan", "logs.jsonl", "--model", folders / "gemma", "--baseline", "clean.jsonl"]
    assert "either --emotion or --concept" in cli(*command, status=2)
    assert "of 40 conversations stand out" in cli(*command, "--emotion", "sad", "--csv", "a.csv", "--html", "a.html")
    table = pd.read_csv("a.csv")
    assert list(table["input_score"]) == list(range(40)) and table["flagged"].dtype == bool
    assert "Conversation log" in (tmp_path / "a.html").read_text("utf-8")
    assert len(me.Scan.load("results/gemma/scan").passages) == 79

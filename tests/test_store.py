"""Reuse, resumption, damage and parallel runs."""

import errno
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import tiny
import torch
from conftest import RESULTS, cli

import mi_emotions as me
from mi_emotions import files, store
from mi_emotions.methods import readouts

pytestmark = pytest.mark.usefixtures("no_figures")


def contents(folder):
    """Every result's figures, checksums and directions. Metadata order in a safetensors file is not fixed."""
    found = {}
    for path in folder.glob("*/result.json"):
        record = json.loads(path.read_text())
        files = {name: file for name, file in record["files"].items() if name != "axes.safetensors"}
        for name in files.keys() & {"valence.safetensors", "arousal.safetensors"}:
            files[name] = me.Direction.load(path.with_name(name)).step.tolist()
        found[path.parent.name] = (record["figures"], files)
    return found


@pytest.fixture
def options(folders, study_file, tmp_path):
    return "--model", folders / "gemma", "--study", study_file, "--out", tmp_path


@pytest.fixture
def run(options):
    return lambda target, *more, **expected: cli(target, *options, *more, **expected)


@pytest.fixture
def copied(finished, tmp_path):
    return Path(shutil.copytree(finished, tmp_path / "gemma"))


def test_a_second_run_loads_no_model(run, copied, monkeypatch):
    monkeypatch.setattr("mi_emotions.framework.runner.load_source", lambda *_, **__: pytest.fail("loaded"))
    assert "Report:" in run("all") and not (copied / "earlier").exists()


def test_other_settings_move_the_earlier_result_aside_and_say_where(run, copied, finished):
    said = run("circumplex", "--layer", 0)
    (aside,) = (copied / "earlier").iterdir()
    assert str(aside) in said and me.Circumplex.load(aside).figures == contents(finished)["circumplex"][0]
    assert me.Circumplex.load(copied / "circumplex").axes.site.layer == 0
    assert "Loading" not in run("steering")


@pytest.mark.parametrize("change", ["nothing", "weights", "dtype", "template", "stories", "config"])
def test_stored_activations_are_reused_only_if_nothing_changed(change, tmp_path, monkeypatch):
    def capture(network, tokenizer, text):
        model = me.load(network, tokenizer=tokenizer)
        return readouts.capture(model, model.prompts(text), store.Store(tmp_path), "").shards

    first = capture(tiny.model("llama"), tiny.tokenizer("llama"), "A story.")
    network, tokenizer = (
        tiny.model("llama", **{"rms_norm_eps": 0.1} if change == "config" else {}),
        tiny.tokenizer("llama"),
    )
    if change == "weights":
        network.model.layers[0].mlp.up_proj.weight.data[3, 5] += 1e-6
    if change == "template":
        tokenizer.chat_template += "!"
    if change == "nothing":
        monkeypatch.setattr(readouts, "pool", lambda *_: pytest.fail("computed"))
    second = capture(
        network.bfloat16() if change == "dtype" else network,
        tokenizer,
        "A tale." if change == "stories" else "A story.",
    )
    assert (first == second) == (change == "nothing")


def test_other_weights_under_the_same_name_give_a_new_result(study_file, tmp_path):
    gaps = []
    for seed in (0, 1):
        cli(
            "flip",
            "--model",
            tiny.save("llama", tmp_path / "mine", seed),
            "--study",
            study_file,
            "--out",
            tmp_path / "out",
        )
        gaps.append((tmp_path / "out" / "mine" / "flip" / "gaps.csv").read_text())
    assert gaps[0] != gaps[1]


def test_a_steered_run_neither_reads_nor_writes_the_store(model, study, tmp_path):
    plane = me.circumplex(model, study, store=tmp_path)
    before = set(tmp_path.rglob("*"))
    with model.steer(plane.axes.valence, 3):
        steered = me.circumplex(model, study, store=tmp_path)
    assert set(tmp_path.rglob("*")) == before and not torch.equal(steered.axes.centre, plane.axes.centre)


def test_damaged_files_are_named_and_rebuilt(run, copied, finished):
    shard = sorted((copied / "cache" / "gaps").iterdir())[0]
    shard.write_bytes(shard.read_bytes()[:-2] + b"xx")
    (copied / "flip" / "gaps.csv").write_text("triple,condition,gap\n")
    (copied / "circumplex" / "result.json").write_text("{")
    said = run("all")
    assert all(name in said for name in (shard.name, "gaps.csv", "result.json"))
    assert contents(copied) == contents(finished)


def test_generated_stories_are_readable_seeded_and_rebuilt_if_cut(model, study, tmp_path):
    first = me.circumplex(model, study, stories="generated", store=tmp_path)
    (file,) = (tmp_path / "stories").iterdir()
    assert [story.text for story in me.Study(stories=file).stories] == first.stories["text"].tolist()
    assert first.figures["study_readout"] == "reply" and "follows_prompt" in first.figures["leak"]
    whole = file.read_bytes()
    file.write_bytes(b"".join(whole.splitlines(keepends=True)[:-1]))
    assert me.circumplex(model, study, stories="generated", store=tmp_path).figures == first.figures
    assert file.read_bytes() == whole
    assert not me.circumplex(model, study, stories="generated", seed=1).stories["text"].equals(first.stories["text"])


@pytest.mark.release
def test_every_long_step_interrupted_at_several_points_resumes_to_the_same_result(run, tmp_path, finished, monkeypatch):
    """Each step's first two files and each result's first are cut short, by Ctrl-C and a full disk in turn."""
    real, stopped = files.atomic, set()

    def failing(path):
        step = "result" if ".partial-" in str(path) else path.parent.name
        step += str(len(list(tmp_path.glob("*/*/result.json")))) if step == "result" else ""
        point = (step, len(list(path.parent.glob("*.safetensors"))) and 1)
        if point not in stopped:
            stopped.add(point)
            with real(path) as file:
                file.write(b"half")
                raise KeyboardInterrupt if len(stopped) % 2 else OSError(errno.ENOSPC, "No space left on device")
        return real(path)

    monkeypatch.setattr(files, "atomic", failing)
    while "Report:" not in (said := run("all", status=None)):
        assert "run the same command again" in said and "damaged" not in said
    steps = {step for step, _ in stopped}
    assert {
        "readouts",
        "tokens",
        "checkpoints",
        "spliced",
        "gaps",
        "last-token",
        "grid",
        "interventions",
        "replies",
        "perplexity",
        "judged",
    } <= steps
    assert contents(tmp_path / "gemma") == contents(finished)


KILLED_AT = """
import os, signal, sys
from mi_emotions import cli
from mi_emotions.framework import folders, reporting
reporting.write_report = lambda folder: None
sync, left = os.fsync, [int(os.environ["KILL_AT"].split(",")[int(os.environ.get("RANK", 0))])]
def dying(descriptor):
    left[0] -= 1
    if left[0] == 0:
        os.kill(os.getpid(), signal.SIGKILL)
    sync(descriptor)
os.fsync = dying
cli.main()
"""


@pytest.mark.release
def test_two_processes_equal_one_and_a_rerun_finishes_after_one_is_killed(options, tmp_path, finished):
    (tmp_path / "launch.py").write_text(KILLED_AT)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    launch += [tmp_path / "launch.py", "all", *options]
    # torchrun would use one thread, which can round otherwise. That shows: until layer 3 this model's cue sees no
    # story through its sliding window, so its readouts there differ by rounding alone.
    env = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads()), "OMP_WAIT_POLICY": "passive"}
    killed = subprocess.run(launch, env=env | {"KILL_AT": "0,3"}, capture_output=True, text=True)
    assert killed.returncode and signal.SIGKILL.name in killed.stderr
    again = subprocess.run(launch, env=env | {"KILL_AT": "0,0"}, capture_output=True, text=True, check=True)
    assert again.stdout.count("Report:") == 1 and not (tmp_path / "gemma" / "earlier").exists()
    for name, kind in RESULTS.items():
        ours, alone = (vars(kind.load(folder / name)) for folder in (tmp_path / "gemma", finished))
        for table in (key for key, value in alone.items() if hasattr(value, "columns") and key != "emotions"):
            pd.testing.assert_frame_equal(ours[table], alone[table], atol=1e-3, rtol=1e-3)


def test_each_process_starts_on_its_own_share(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    order = []
    shards = store.Store(tmp_path).map(
        "jobs", "key", range(5), lambda job: order.append(job) or {"job": torch.tensor([job])}
    )
    assert order == [1, 3, 0, 2, 4] and store.gather(shards, "job").tolist() == [0, 1, 2, 3, 4]


def test_two_runs_at_once_on_one_folder(options, tmp_path, finished):
    runs = [subprocess.Popen([sys.executable, "-m", "mi_emotions", "flip", *options]) for _ in range(2)]
    assert [process.wait() for process in runs] == [0, 0]
    assert (
        contents(tmp_path / "gemma") == {"flip": contents(finished)["flip"]}
        and not (tmp_path / "gemma" / "earlier").exists()
    )


@pytest.mark.parametrize("name", ["patching", "steering"])
def test_rerun_needs_only_the_record_and_its_inputs(name, finished, tmp_path):
    shutil.copy(finished / name / "result.json", tmp_path / "result.json")
    assert "inputs.json" in cli("rerun", tmp_path / "result.json", status=2)
    shutil.copy(finished / name / "inputs.json", tmp_path)
    assert "Every figure is the same" in cli("rerun", tmp_path / "result.json", "--out", tmp_path / "again")


def test_the_batch_size_does_not_change_a_float32_result(model, study, monkeypatch):
    plane = me.circumplex(model, study)
    whole = me.steering(model, study, plane=plane, parts=["dose"]).generations
    monkeypatch.setattr("mi_emotions.models.network.MAX_BATCH", 7)
    monkeypatch.setattr(model.packed, "pack_rows", 40)
    assert me.steering(model, study, plane=plane, parts=["dose"]).generations["text"].equals(whole["text"])


def test_no_home_path_or_token_reaches_a_result_or_report(run, folders, tmp_path, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setenv("HOME", str(folders))
    monkeypatch.setenv("HF_TOKEN", "hf_secret_token")
    (folders / "extra.txt").write_text("More to read.")
    run("sae", "--extra-text", folders / "extra.txt")
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert b"~/gemma" in written and str(folders).encode() not in written and b"hf_secret_token" not in written


def test_clean_removes_only_what_is_named_after_asking(copied, tmp_path):
    (copied / "stories").mkdir()
    (copied / "stories" / "mine.jsonl").write_text("kept")
    (tmp_path / "other" / "cache").mkdir(parents=True)
    kept = {path for path in tmp_path.rglob("*") if copied / "cache" not in (path, *path.parents)}
    assert "Nothing was removed" in cli("clean", "--out", tmp_path)
    cli("clean", "--out", tmp_path, "--cache", answer="n\n")
    cli("clean", "--out", tmp_path, "--cache", "--model", "another", "--yes")
    assert (copied / "cache").exists()
    cli("clean", "--out", tmp_path, "--cache", answer="y\n")
    assert set(tmp_path.rglob("*")) == kept

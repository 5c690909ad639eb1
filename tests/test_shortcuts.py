"""Each way of saving work gives what doing all of it gives."""

import shutil
import subprocess
import sys

import pytest
import tiny
import torch
from conftest import cli, direction, wrapped
from hypothesis import given
from hypothesis import strategies as st
from test_conversations import chat
from torch.testing import assert_close

import mi_emotions as me
from mi_emotions.data.messages import conversation_of
from mi_emotions.models import hardware, network
from mi_emotions.models.frozen_weights import frozen_weights, weight_cache
from mi_emotions.models.generation import Request, generate_tokens
from mi_emotions.models.hooked_backend import HookedBackend
from mi_emotions.sae.topk import largest
from mi_emotions.tasks.chatting import ConversationCache

TEXTS = ["Hi.", "The letter about the job finally came this morning.", "Nobody came."]
WATCHED = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import mi_emotions.cli as c; c.main()"


@pytest.fixture
def options(finished, folders, study_file, tmp_path):
    shutil.copytree(finished, tmp_path / finished.name)
    return "--model", folders / "gemma", "--study", study_file, "--out", tmp_path


def imported(*words):
    said = subprocess.run([sys.executable, "-c", WATCHED, *map(str, words)], capture_output=True, text=True, check=True)
    *lines, modules = said.stdout.splitlines()
    return lines, set(modules.split())


def test_a_stored_result_is_printed_without_torch_as_it_is_with(options, tmp_path):
    lines, modules = imported("patching", *options)
    (tmp_path / "gemma/cache/findings.json").write_text("{")
    assert not modules & {"torch", "numpy", "pandas"} and lines == cli("patching", *options).splitlines()


@pytest.mark.parametrize("name", ["report.html", "flip/gaps.svg"])
def test_a_file_that_has_gone_since_the_findings_were_noted_is_made_again(options, tmp_path, name):
    (tmp_path / "gemma" / name).unlink()
    assert "Loading" not in cli("patching", *options) and (tmp_path / "gemma" / name).exists()


def test_reading_on_a_checked_model_imports_no_library_that_it_does_not_use(options):
    lines, modules = imported("read", "Hello.", *options)
    assert "valence" in lines[0] and not modules & {"transformer_lens", "matplotlib", "scipy.stats", "sae_lens"}


def test_the_weights_are_hashed_once_in_an_experiment_and_again_after_it(study, monkeypatch):
    weights, hashes, real = tiny.model("llama"), [], network.Network._hash
    model = me.load(weights, tokenizer=tiny.tokenizer("llama"))
    monkeypatch.setattr(network.Network, "_hash", lambda self: hashes.append(real(self)) or hashes[-1])
    me.layer_dissociation(model, study)
    weights.lm_head.weight.data[3, 3] += 1
    assert len(hashes) == 1 and model.key() != hashes[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_weight_that_is_laid_out_multiplies_as_before_and_is_not_kept_past_its_block(dtype):
    layer, x = hardware.with_fast_linears(torch.nn.Linear(48, 80, dtype=dtype)), torch.randn(2, 5, 48).to(dtype)
    for _ in range(2):
        with frozen_weights(), torch.no_grad():
            found = [layer(x) for _ in range(hardware.USES_BEFORE_LAYOUT + 2)]
            assert_close(found[-1], torch.nn.functional.linear(x, layer.weight, layer.bias), atol=0.02, rtol=0.02)
            assert type(layer) is hardware._Linear or weight_cache()[layer][1] is not None
        layer.weight.data.neg_()


def test_a_stream_that_waits_does_not_hide_an_edit_of_the_weights():
    weights = tiny.model("llama")
    model = me.load(weights, tokenizer=tiny.tokenizer("llama"))
    waiting, before = model.stream("Hi.", 20), model.key()
    assert len([next(waiting) for _ in range(6)]) == 6
    weights.model.layers[1].mlp.down_proj.weight.data.neg_()
    assert model.key() != before and model.generate(TEXTS, 9) == me.load(
        weights, tokenizer=tiny.tokenizer("llama")
    ).generate(TEXTS, 9)


@given(st.sampled_from(["llama", "gemma"]), st.integers(0, 99), st.integers(1, 40), st.booleans())
def test_rows_that_end_leave_the_batch_and_change_no_other(family, seed, steps, is_packed):
    model = wrapped(family)
    backend = model.packed if is_packed else HookedBackend(model.lens)
    requests = [
        Request(prompt, seed + at, model.steering_edits(direction(model), at))
        for at, prompt in enumerate(model.prompts(TEXTS * 2))
    ]
    steps = steps if is_packed else min(steps, 6)
    free = generate_tokens(backend, requests, steps, 1, ())
    stops = {free[0][0], free[2][steps // 2], free[5][steps // 3]}
    ends = [next((at for at, token in enumerate(row) if token in stops), steps) for row in free]
    assert generate_tokens(backend, requests, steps, 1, stops) == [r[:end] for r, end in zip(free, ends, strict=True)]


def test_a_long_reply_from_a_growing_cache_equals_running_the_whole_text(each_model):
    prompt = each_model.chat.prompt(TEXTS[0])
    (reply,) = generate_tokens(each_model.backend, [Request(prompt)], 40, 0, ())
    logits = HookedBackend(each_model.lens).logits([(*prompt.ids, *reply)])[0, len(prompt.ids) - 1 : -1]
    assert reply == logits.argmax(-1).tolist()


def test_the_page_computes_only_new_turns_and_gives_what_reading_all_of_them_gives(session, bench):
    talk = chat([f"{text} " * 4 for text in TEXTS * 3])
    thread = ConversationCache()
    columns = session.columns()
    rows = []
    counter = bench.model().packed.blocks[0].register_forward_pre_hook(lambda _, args: rows.append(args[0].shape[1]))
    with counter:
        for messages in (talk[:-1], talk, [*talk[:3], talk[5]]):
            rows.clear()
            found, cost = session.turns(conversation_of(messages), columns, thread), sum(rows)
            expected = session.turns(conversation_of(messages), columns, ConversationCache())
            assert [turn.tokens for turn in found] == [turn.tokens for turn in expected]
            for one, other in zip(found, expected, strict=True):
                assert_close((one.values, one.reading.probes), (other.values, other.reading.probes), atol=1e-3, rtol=0)
            assert messages != talk or cost < (sum(rows) - cost) / 4


@given(st.integers(1, 200), st.integers(1, 12), st.integers(0, 99))
def test_the_largest_latents_are_those_of_topk_even_with_ties(width, k, seed):
    x, k = torch.randn(9, 2 * width, generator=torch.Generator().manual_seed(seed)).round(decimals=1), min(k, width)
    values, latents = largest(x, k)
    assert values.sort(descending=True).values.equal(x.topk(k).values) and x.gather(1, latents).equal(values)
    assert all(len(set(row)) == k for row in latents.tolist())

"""The wrapper against plain transformers."""

import copy

import pytest
import tiny
import torch
from conftest import wrapped
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import mi_emotions as me
from mi_emotions.methods.readouts import pool
from mi_emotions.models import hardware, lens
from mi_emotions.models.chat import Prompt
from mi_emotions.models.hook_sites import HookSite
from mi_emotions.models.hooked_backend import HookedBackend, batches_by_length
from mi_emotions.models.logit_lens import logit_directions

LONG = "The letter about the job finally came this morning, and she opened it on the stairs. " * 3
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def reference(network, ids):
    with torch.no_grad():
        return network(torch.tensor([ids]), output_hidden_states=True)


def test_every_family_takes_the_packed_path(each_model):
    assert each_model.backend is each_model.packed is not None


@pytest.mark.parametrize("path", ["fast", "plain"])
def test_a_short_prompt_beside_a_long_one_matches_transformers_alone(family, each_model, path):
    network = tiny.model(family)
    prompts = [Prompt(p.ids, max(p.start, 1), p.stop) for p in each_model.prompts(["Hi.", LONG, "Hi."])]
    backend = each_model.packed if path == "fast" else HookedBackend(each_model.lens)
    traces = dict(backend.trace(prompts, [*map(HookSite, range(4))], True, {}))
    scores = each_model.score(prompts, lambda logits: logits)
    for at, prompt in enumerate(prompts):
        expected = reference(network, prompt.ids)
        assert_close(traces[at].residuals, torch.cat(expected.hidden_states[:4]), **CLOSE)
        assert_close(scores[at], expected.logits[0, -1], **CLOSE)
        targets = torch.tensor(prompt.ids[prompt.start : prompt.stop])
        before = expected.logits[0, prompt.start - 1 : prompt.stop - 1]
        assert_close(traces[at].losses, torch.nn.functional.cross_entropy(before, targets, reduction="none"), **CLOSE)


@pytest.mark.parametrize("path", ["fast", "plain"])
def test_pad_and_stop_ids_inside_a_prompt_are_attended_to(path):
    model = wrapped("llama")
    end = model.chat.tokenizer.eos_token_id
    prompts = [Prompt((0, end, 9, 0, end, 7, end), 1, 7), model.chat.prompt(LONG)]
    backend = model.packed if path == "fast" else HookedBackend(model.lens)
    found = dict(backend.trace(prompts, [HookSite(3)], False, {}))[0].residuals
    assert_close(found, reference(tiny.model("llama"), prompts[0].ids).hidden_states[3], **CLOSE)


def test_soft_capped_logits_and_a_prompt_beyond_the_window():
    network = tiny.model("gemma", final_logit_softcapping=0.7)
    model = me.load(network, tokenizer=tiny.tokenizer("gemma"))
    ids = model.chat.prompt(LONG).ids
    assert len(ids) > 4 * network.config.sliding_window and model.packed
    expected = reference(network, ids).logits[0, -1]
    assert_close(model.score(LONG, lambda logits: logits)[0], expected, **CLOSE)
    score = me.valence_score(model.chat, ["glad"], ["noted"])
    assert_close(model.score(LONG, score)[0], score.function(expected[None, list(score.tokens)])[0], **CLOSE)


def test_readouts_are_the_texts_mean_and_the_last_token(family, each_model):
    prompt = each_model.chat.prompt(LONG, None, "Well?", "It is")
    h = reference(tiny.model(family), prompt.ids).hidden_states[2][0]
    means, lasts = pool(each_model, [prompt], [2])
    assert_close(means[0, 0], h[prompt.start : prompt.stop].mean(0), **CLOSE)
    assert_close(lasts[0, 0], h[-1], **CLOSE)


@given(st.lists(st.integers(1, 90), max_size=40), st.integers(1, 200))
def test_batches_hold_every_prompt_once_and_keep_to_the_budget(lengths, budget):
    batches = list(batches_by_length(lengths, budget))
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    assert all(len(batch) == 1 or len(batch) * max(lengths[i] for i in batch) <= budget for batch in batches)


def test_the_fast_matrix_product_equals_torchs():
    x, weight, bias = torch.randn(3, 5, 8), torch.randn(8, 7).T, torch.randn(7)
    assert_close(hardware.linear(x, weight, bias), torch.nn.functional.linear(x, weight, bias), **CLOSE)


def test_a_live_transformers_model_is_left_as_it_was(family, tmp_path):
    network, tokenizer = tiny.model(family).train(), tiny.tokenizer(family)
    before, config, vocabulary = copy.deepcopy(network.state_dict()), network.config.to_dict(), len(tokenizer)
    model = me.load(network, tokenizer=tokenizer)
    model.generate("Hi.", 2)
    assert network.training and network.config.to_dict() == config and len(tokenizer) == vocabulary
    assert all(weight.requires_grad for weight in network.parameters())
    assert_close(network.state_dict(), before, atol=0, rtol=0)
    network.save_pretrained(tmp_path)
    assert_close(type(network).from_pretrained(tmp_path).state_dict(), before, atol=0, rtol=0)
    assert lens.unembedding(model.lens).data_ptr() == network.get_output_embeddings().weight.data_ptr()


def test_a_live_bridge_gives_the_same_answers_and_its_hooks_count(family, each_model):
    bridge = lens.bridge(tiny.model(family), "mine")
    model = me.load(bridge, tokenizer=tiny.tokenizer(family))
    assert_close(model.cache(LONG, [3]), each_model.cache(LONG, [3]), **CLOSE)
    bridge.add_hook("blocks.3.hook_resid_pre", lambda h, hook: h * 0)
    assert model.is_altered and not model.cache(LONG, [3])[3][0].any()


def test_an_architecture_that_the_packed_path_gets_wrong_runs_on_the_plain_one(monkeypatch, model):
    expected = model.score(LONG, lambda logits: logits)
    monkeypatch.setattr("mi_emotions.models.packed_backend._grow", lambda plan, layer, h: h.flip(0))
    other = me.load(tiny.model("llama"), tokenizer=tiny.tokenizer("llama"))
    assert other.packed is None
    assert_close(other.score(LONG, lambda logits: logits), expected, **CLOSE)
    assert all(check.passed for check in me.check(other))


def test_logit_directions_fold_in_the_final_norm(family, each_model):
    network = tiny.model(family)
    norm = network.transformer.ln_f if family == "gpt2" else network.model.norm
    expected = network.get_output_embeddings().weight[[7]] * (norm.weight + (family == "gemma"))
    assert_close(logit_directions(each_model, [7]), expected.detach(), atol=1e-3, rtol=1e-3)


def test_a_layer_out_of_range_is_refused(model):
    with pytest.raises(me.InputError, match="layers 0 to 3"):
        model.cache("Hi.", [4])


@pytest.mark.skipif(hardware.pick_device().type == "cpu", reason="needs a GPU")
def test_everything_runs_on_a_gpu_and_agrees_with_the_cpu(family, folders, study):
    there, here = (me.load(folders / family, device=device, dtype="float32") for device in ("auto", "cpu"))
    assert there.packed and all(check.passed for check in me.check(there))
    assert_close(there.cache(LONG), here.cache(LONG), atol=1e-3, rtol=1e-3)
    assert there.generate([LONG, "Hi."], 8, 0.7) == here.generate([LONG, "Hi."], 8, 0.7)
    assert me.features(there, study).verdicts and me.steering(there, study).verdicts


def test_hooks_on_a_live_transformers_model_count_for_as_long_as_they_are_there(model):
    network = tiny.model("llama")
    ours = me.load(network, tokenizer=tiny.tokenizer("llama"))
    handle = network.model.layers[1].register_forward_hook(lambda _, __, h: h * 0)
    assert not ours.cache("Hi.", [2])[2][0].any()
    handle.remove()
    assert_close(ours.cache("Hi.", [2]), model.cache("Hi.", [2]), **CLOSE)


def test_edited_weights_are_never_swapped_for_the_checkpoints(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "has_bfloat16", lambda device: True)
    tiny.model("llama").bfloat16().save_pretrained(tiny.save("llama", tmp_path))
    model = me.load(tmp_path)
    assert (model.dtype, model.precise().dtype, model.precise().id) == (torch.bfloat16, torch.float32, model.id)
    model.network.model.norm.weight.data[0] = 0
    assert model.precise() is model


def test_a_folder_without_its_tokenizer_is_refused(tmp_path):
    tiny.model("gemma").save_pretrained(tmp_path)
    with pytest.raises(me.InputError, match="tokenizer"):
        me.load(tmp_path)


@pytest.mark.parametrize("batch", [(), (3,), (2, 3)])
def test_the_valence_score_can_be_called_on_logits(batch, model):
    metric = me.valence_score(model.chat, ["glad", "great"], ["sorry"])
    logits = model.score("Hi.", lambda logits: logits)[0]
    assert_close(metric(logits.expand(*batch, -1)), model.score("Hi.", metric)[0].expand(batch), **CLOSE)

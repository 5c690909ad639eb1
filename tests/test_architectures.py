"""Each architecture matches plain transformers where its answer begins, or is refused in one sentence."""

import json
import os
from pathlib import Path

import pytest
import torch
from architectures import ARCHITECTURES
from conftest import direction
from torch.testing import assert_close

import mi_emotions as me
from mi_emotions.models.generation import Request, generate_tokens
from mi_emotions.models.hooked_backend import HookedBackend

TABLE = Path(__file__).with_name("architectures.json")
"""What happens to each, which `make docs` prints. `RECORD_ARCHITECTURES=1` writes it from what the tests find."""
TEXTS = ["Hi.", "The letter about the job finally came this morning, and she opened it on the stairs."]
CHAT = [
    {"role": role, "content": text}
    for role, text in zip(["system", "user", "assistant", "user"], ["Be brief.", *TEXTS, "And?"], strict=True)
]
CLOSE = {"atol": 1e-3, "rtol": 1e-3}


def run(name, folder):
    architecture = ARCHITECTURES[name]
    try:
        model = me.load(architecture.save(folder / "model"))
    except me.InputError as error:
        return {"path": "refused", "why": str(error).partition(": ")[2].rstrip(".")}
    network, tokenizer = architecture.model(), architecture.tokenizer()
    network.set_attn_implementation("eager")  # Some releases' other attention ignores Gemma 2's cap on its scores.
    assert (model.n_layers, model.d_model) == (model.lens.cfg.n_layers, model.lens.cfg.d_model)
    prompts = model.prompts([*TEXTS, CHAT])
    ending = tokenizer.encode(architecture.answer_begins.lstrip(), add_special_tokens=False)[1:]
    for prompt, logits, reply in zip(
        prompts,
        model.score(prompts, lambda x: x),
        generate_tokens(model.backend, [*map(Request, prompts)], 3, 0, ()),
        strict=True,
    ):
        with torch.no_grad():
            expected = network(torch.tensor([[*prompt.ids, *reply]]), output_hidden_states=True)
        assert list(prompt.ids[len(prompt.ids) - len(ending) :]) == ending
        assert_close(logits, expected.logits[0, -4], **CLOSE)
        assert_close(model.cache([prompt], [2])[2][0], expected.hidden_states[2][0, :-3], **CLOSE)
        assert reply == expected.logits[0, -4:-1].argmax(-1).tolist()
    assert [
        "".join(model.chat.pieces(prompts[2].ids[turn.start : turn.stop])).strip() for turn in prompts[2].turns
    ] == [m["content"] for m in CHAT]
    with model.steer(direction(model), 9):
        assert model.generate(TEXTS, 4) == [model.generate(text, 4)[0] for text in TEXTS]
        if model.chat.style != "plain text":
            model.network.set_attn_implementation("eager")
            tokens = torch.tensor([[*prompts[2].ids, 9]])
            for direct in (model.network(tokens).logits, model.lens(tokens)):
                assert_close(direct[:, -2], model.score(prompts[2:], lambda x: x), atol=1e-2, rtol=1e-2)
    failed = [check.name for check in me.check(model) if not check.passed]
    assert failed in ([], ["full recovery"]) and not model.is_edited and not model.is_altered
    return {
        "path": "packed" if model.packed else "fallback",
        "why": "" if model.packed else model.why_not_packed,
        "patching": not failed,
    }


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture(name, tmp_path):
    found, table = run(name, tmp_path), json.loads(TABLE.read_text())
    if os.environ.get("RECORD_ARCHITECTURES"):
        TABLE.write_text(json.dumps(table := table | {name: found}, indent=1) + "\n")
    assert found == table[name]


def live(name):
    return me.load(ARCHITECTURES[name].model(), tokenizer=ARCHITECTURES[name].tokenizer())


@pytest.mark.parametrize("name", ["Gemma 3 multimodal", "Qwen3.5", "Mistral 3"])
def test_a_live_multimodal_model_runs_on_its_text_tower(name):
    assert bool(live(name).packed) == (name != "Qwen3.5") and all(check.passed for check in me.check(live(name)))


@pytest.mark.parametrize("name", ["Qwen3", "DeepSeek-R1 distil", "gpt-oss"])
def test_a_cue_begins_the_answer_not_the_reasoning(name):
    chat = live(name).chat
    assert chat.tokenizer.decode(chat.prompt("Hi.", None, "Well?", "It is").ids).endswith(
        ARCHITECTURES[name].answer_begins + "It is"
    )


@pytest.mark.parametrize(("name", "first"), [("Qwen3", "<think>"), ("gpt-oss", "<|channel|>")])
def test_a_model_that_would_begin_with_a_control_token_fails_its_check(name, first):
    network, tokenizer = ARCHITECTURES[name].model(), ARCHITECTURES[name].tokenizer()
    network.lm_head.bias = torch.nn.Parameter(
        50.0 * (torch.arange(len(tokenizer)) == tokenizer.convert_tokens_to_ids(first))
    )
    with pytest.raises(me.CheckError, match=f"'answer' failed.*{first[1:4]}"):
        me.flip_test(me.load(network, tokenizer=tokenizer))


def test_patching_is_refused_where_information_bypasses_the_stream(study):
    with pytest.raises(me.CheckError, match="full recovery"):
        me.layer_dissociation(live("Gemma 4 E2B"), study)


def test_a_cache_that_is_wrong_fails_the_decoding_check(monkeypatch):
    real = HookedBackend.decoder
    monkeypatch.setattr(
        HookedBackend, "decoder", lambda self, prompts, *rest: real(self, [ids[1:] for ids in prompts], *rest)
    )
    assert {check.name for check in me.check(live("gpt-oss")) if not check.passed} == {"decoding"}


@pytest.mark.parametrize("name", ["Qwen3.5", "Llama"])
def test_the_fallback_passes_each_token_once_and_equals_running_the_whole_text(name, monkeypatch):
    model, seen = live(name), []
    requests = [Request(prompt, 1, (model.ablation(direction(model), 0.5),)) for prompt in model.prompts(TEXTS)]
    model.lens.add_hook("blocks.0.hook_resid_pre", lambda h, hook: seen.append(h.shape[1]))
    cached = generate_tokens(model.backend, requests, 12, 0.8, ())
    assert sum(seen) == len(requests[1].prompt.ids) + 11
    monkeypatch.setattr(HookedBackend, "decoder", lambda *given: HookedBackend.uncached_decoder(*given[:4]))
    assert generate_tokens(model.backend, requests, 12, 0.8, ()) == cached


@pytest.mark.parametrize("name", ["Qwen3", "Llama", "Mistral", "Gemma 3", "gpt-oss"])
def test_a_text_that_already_holds_the_template_is_refused(name):
    model = live(name)
    with pytest.raises(me.InputError, match="conversation"):
        model.cache(model.chat.tokenizer.apply_chat_template(CHAT[1:2], tokenize=False, add_generation_prompt=True))

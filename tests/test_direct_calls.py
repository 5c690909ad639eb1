"""A user's own calls of the wrapped model inside `steer` and `ablate`, against plain hooks and our own calls."""

import copy
import re
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import peft
import pytest
import tiny
import torch
from conftest import direction
from test_conversations import chat as chat_of
from test_edits import CLOSE, by_hand
from torch.testing import assert_close

import mi_emotions as me
from mi_emotions.models.generation import Request
from mi_emotions.models.lens import user_hooks

TEXTS = ["Hi.", "A rather longer prompt than that one."]
GREEDY = {"max_new_tokens": 5, "min_new_tokens": 5, "do_sample": False, "repetition_penalty": 1.0, "pad_token_id": 0}
pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


@cache
def own_and_wrapped(family="llama"):
    network = tiny.model(family)
    return network, me.load(network, tokenizer=tiny.tokenizer(family))


def padded(rows, left=True):
    width = max(map(len, rows))

    def pad(row):
        return [0] * (width - len(row)) + list(row) if left else list(row) + [0] * (width - len(row))

    return {
        "input_ids": torch.tensor([pad(row) for row in rows]),
        "attention_mask": torch.tensor([pad([1] * len(row)) for row in rows]),
    }


def logits_of(model, text):
    return model.score([text], lambda logits: logits)[0]


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("left", [True, False])
@pytest.mark.parametrize("where", ["reply", "all", (3, 9)])
def test_a_forward_pass_is_steered_from_where_the_template_opens_the_reply(family, left, where):
    network, model = own_and_wrapped(family)
    push = direction(model)
    prompts = model.prompts(TEXTS)
    rows = [[*prompt.ids, 40, 41, 42] for prompt in prompts]
    batch = padded(rows, left)
    with model.steer(push, 2, where=where):
        logits = network(**batch).logits
    for row, ids in enumerate(rows):
        positions = {"reply": range(len(prompts[row].ids) - 1, len(ids)), "all": range(len(ids)), (3, 9): range(3, 9)}
        expected = by_hand(family, ids, [2], lambda h: h + 2 * push.step, list(positions[where]))
        assert_close(logits[row, batch["attention_mask"][row].bool()], expected, **CLOSE)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_reply_that_begins_with_a_line_break_is_found(family):
    chat = own_and_wrapped(family)[1].chat
    prompt = chat.prompt(chat_of(["Hi.", "Hello.", "And now?"])).ids
    merged = chat.tokenizer(chat.tokenizer.decode(prompt) + "\nWell.", add_special_tokens=False)["input_ids"]
    assert chat.reply_start(merged) == chat.reply_start(prompt[:-1]) == chat.reply_start(prompt) == len(prompt)


def test_a_lens_that_was_replaced_and_its_successor_are_both_steered():
    network = tiny.model("llama")
    model = me.load(network, tokenizer=tiny.tokenizer("llama"))
    tokens = torch.tensor([model.prompts("Hi.")[0].ids])
    earlier = model.lens
    with model.steer(direction(model), 3):
        network.model.norm.register_forward_hook(lambda *_: None)
        expected = logits_of(model, "Hi.")
        assert model.lens is not earlier
        for logits in (earlier(tokens), model.lens(tokens), model.network(tokens).logits):
            assert_close(logits[0, -1], expected, **CLOSE)


def test_text_with_no_template_is_all_reply():
    network, model = own_and_wrapped()
    push = direction(model)
    ids = [40, 41, 42, 43]
    with model.steer(push, 2):
        logits = network(torch.tensor([ids])).logits[0]
    assert_close(logits, by_hand("llama", ids, [2], lambda h: h + 2 * push.step, [1, 2, 3]), **CLOSE)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma", {}),
        ("gpt2", {}),
        ("llama", {"use_cache": False}),
        ("llama", {"cache_implementation": "static"}),
        ("qwen2", {"prefill_chunk_size": 7}),
    ],
)
def test_its_own_generate_writes_what_ours_does(family, options):
    network, model = own_and_wrapped(family)
    prompts = model.prompts([*TEXTS, [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Well,"}]])
    batch = padded([prompt.ids for prompt in prompts])
    plain = network.generate(**batch, **GREEDY, **options)[:, -5:].tolist()
    with model.steer(direction(model), 3), model.ablate(direction(model, 1, seed=1)):
        theirs = network.generate(**batch, **GREEDY, **options)[:, -5:].tolist()
        ours = model.replies([Request(prompt) for prompt in prompts], 5, 0)
    assert theirs == ours != plain


def test_the_lens_the_network_and_an_adapter_are_steered_once():
    network, model = own_and_wrapped()
    adapted = peft.get_peft_model(copy.deepcopy(network), peft.LoraConfig(target_modules=["q_proj"])).eval()
    of_adapted = me.load(adapted, tokenizer=tiny.tokenizer("llama"))
    tokens = torch.tensor([model.prompts("Hi.")[0].ids])
    with model.steer(direction(model), 3), of_adapted.steer(direction(of_adapted), 3):
        expected = logits_of(model, "Hi.")
        found = [model.lens(tokens), model.lens.run_with_cache(tokens)[0], model.network(tokens).logits]
        found += [adapted(tokens).logits, network.lm_head(network.model(tokens).last_hidden_state)]
        on_the_lens = model.patch("Hi.", "Hi.", lambda logits: logits).clean[0]
        bare = tokens[:, 5:9]
        generated = model.lens.generate(bare, max_new_tokens=5, do_sample=False, verbose=False)
        assert generated.tolist() == network.generate(bare, **GREEDY).tolist()
    for logits in found:
        assert_close(logits[0, -1], expected, **CLOSE)
    assert_close(on_the_lens, expected, **CLOSE)


def test_other_threads_copies_and_later_calls_are_not_steered():
    network, model = own_and_wrapped()
    tokens = torch.tensor([model.prompts("Hi.")[0].ids])
    plain = network(tokens).logits
    before = model.id, set(vars(network)), len(network.model.layers[2]._forward_pre_hooks)

    def steered_otherwise():
        with model.steer(direction(model), -3):
            return network(tokens).logits[0, -1], logits_of(model, "Hi.")

    with model.steer(direction(model), 3), ThreadPoolExecutor(1) as pool:
        assert_close(*pool.submit(steered_otherwise).result(), **CLOSE)
        assert_close(pool.submit(lambda: network(tokens).logits).result(), plain)
        assert_close(copy.deepcopy(network)(tokens).logits, plain)
        with model.unsteered():
            assert_close(network(tokens).logits, plain)
        assert not torch.allclose(network(tokens).logits, plain, **CLOSE)
        assert not user_hooks(network)
    assert_close(network(tokens).logits, plain)
    assert before == (model.id, set(vars(network)), len(network.model.layers[2]._forward_pre_hooks))


@pytest.mark.parametrize(("where", "message"), [("user", "has no messages"), ((500, 600), "last position here")])
def test_what_cannot_be_honoured_raises(where, message):
    network, model = own_and_wrapped()
    with pytest.raises(me.InputError, match=message), model.steer(direction(model), 1, where=where):
        network(torch.tensor([[40, 41]]))


def test_a_call_that_goes_round_the_hooks_raises(monkeypatch):
    network, model = own_and_wrapped()
    with model.steer(direction(model), 1), pytest.raises(me.InputError, match="skipped the hook at layer 2"):
        monkeypatch.setattr(network.model.layers[2], "_forward_pre_hooks", {})
        network(torch.tensor([[40, 41]]))
    monkeypatch.undo()


@pytest.mark.release
def test_the_manual_measures_a_push_with_lm_evaluation_harness(monkeypatch):
    root = Path(__file__).parents[1]
    monkeypatch.chdir(root)
    manual = (root / "docs" / "behaviour.md").read_text("utf-8")
    (code,) = [block for block in re.findall(r"```python\n(.*?)```", manual, re.S) if "lm_eval" in block]
    names = {}
    exec(code, names)
    plain, *_, strong = names["scores"].values()
    assert plain["acc,none"] > 0.7 and strong["acc,none"] < plain["acc,none"] - 0.2

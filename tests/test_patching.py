"""The packed sweep against the plain hook loop, and both against what patching must give."""

import pytest
import tiny
import torch
from conftest import direction, wrapped
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import mi_emotions as me
from mi_emotions.models import patching
from mi_emotions.models.backend import Branch, Metric
from mi_emotions.models.hook_sites import HookSite
from mi_emotions.models.hooked_backend import HookedBackend
from mi_emotions.models.packing import pack_branches, pack_prompts

CLEAN = ["I won the big prize at the fair today.", "No.", "I saw it."]
CORRUPTED = ["I saw the fair today.", "Nothing much went on.", "I saw it."]
CLOSE = {"atol": 1e-4, "rtol": 1e-4, "equal_nan": True}

prompts = st.lists(st.integers(10, 13), min_size=1, max_size=14).map(tuple)


def difference(logits):
    return logits[:, 20] - logits[:, 30]


@pytest.mark.parametrize("positions", ["last", "each", "all"])
def test_fast_equals_plain_with_unequal_lengths_beyond_the_window(each_model, positions):
    pairs = [(a.ids, b.ids) for a, b in zip(each_model.prompts(CLEAN), each_model.prompts(CORRUPTED), strict=True)]
    plain = patching.sweep(
        HookedBackend(each_model.lens), pairs, [HookSite(layer) for layer in range(4)], Metric(difference), positions
    )
    fast = each_model.patch(CLEAN, CORRUPTED, difference, positions)
    assert_close(vars(fast), vars(plain), **CLOSE)
    assert fast.effects[0].nan_to_num().abs().max() > 0.01


def test_the_plain_loop_equals_a_hook_on_the_transformers_model():
    model, network = wrapped("qwen2"), tiny.model("qwen2")
    clean, corrupted = (torch.tensor([model.chat.prompt(texts[0]).ids]) for texts in (CLEAN, CORRUPTED))
    with torch.no_grad():
        given, before = network(clean, output_hidden_states=True).hidden_states[2], network(corrupted).logits[:, -1]
        network.model.layers[2].register_forward_pre_hook(
            lambda _, args: torch.cat([args[0][:, :-1], given[:, -1:]], 1)
        )
        expected = difference(network(corrupted).logits[:, -1]) - difference(before)
    assert_close(model.patch(CLEAN[0], CORRUPTED[0], difference).effects[:, 2], expected, **CLOSE)


def test_with_equal_lengths_all_positions_recover_the_whole_gap_at_each_layer(each_model):
    swept = each_model.patch("I was so happy today.", "I was so sad today.", difference, "all")
    assert swept.gaps.abs() > 1e-3
    assert_close(swept.effects, swept.gaps[:, None].expand(1, 4), **CLOSE)


def test_a_prompt_patched_with_itself_gives_zero(each_model):
    ids = each_model.chat.prompt(CLEAN[0]).ids
    scores = each_model.score_branches(
        [[Branch(ids), *(Branch(ids, HookSite(layer), 2, donor=ids) for layer in range(4))]], difference
    )
    assert_close(scores[1:], scores[:1].expand(4), **CLOSE)
    swept = each_model.patch(CLEAN, CORRUPTED, difference)
    assert swept.gaps[2] == 0 and not swept.effects[2].any()


@given(
    st.lists(st.tuples(prompts, prompts), min_size=1, max_size=3),
    st.integers(1, 60),
    st.sampled_from(["last", "each", "all"]),
)
def test_any_prompts_in_packs_of_any_size_equal_the_plain_loop(pairs, budget, positions):
    model = wrapped("gemma")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model.packed, "pack_rows", budget)
        patch.setattr("mi_emotions.models.attention.BLOCK", 1 + budget % 7)
        fast, plain = (
            patching.sweep(b, pairs, [HookSite(0), HookSite(2)], Metric(difference), positions)
            for b in (model.packed, HookedBackend(model.lens))
        )
    assert_close(vars(fast), vars(plain), **CLOSE)


@given(st.lists(prompts, min_size=1, max_size=8), st.integers(1, 40))
def test_each_row_of_a_pack_sees_exactly_its_own_prefix(texts, budget):
    packed = {}
    for pack, paths in pack_prompts([(ids, None) for ids in texts], budget):
        plan = pack.plan(torch.device("cpu"))
        for index, path in paths.items():
            packed[index] = tuple(plan.tokens[path].tolist())
            assert plan.positions[path].tolist() == list(range(len(path)))
            assert all(plan.visible[row].nonzero()[:, 0].tolist() == path[: at + 1] for at, row in enumerate(path))
    assert packed == dict(enumerate(texts))


def test_a_long_prompt_is_not_run_again_for_each_layer():
    ids = tuple(range(2000))
    assert len(list(pack_branches([[Branch(ids, HookSite(layer), 1999, donor=ids[1:]) for layer in range(32)]]))) == 1


def test_a_packed_push_equals_steering(each_model):
    push, ids = direction(each_model), each_model.chat.prompt(CLEAN[0]).ids
    packed = each_model.score_branches(
        [[Branch(ids, HookSite(2), len(ids) - 1, push=3 * push.scale * push.vector)]], difference
    )
    with each_model.steer(push, 3):
        assert_close(each_model.score(CLEAN[0], difference), packed, **CLOSE)


def test_unpaired_prompts_are_refused(model):
    with pytest.raises(me.InputError, match="3 clean and 1 corrupted"):
        model.patch(CLEAN, "One.", difference)

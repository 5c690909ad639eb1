"""Generation, steering and ablation."""

import pytest
import tiny
import torch
from conftest import direction, wrapped
from torch.testing import assert_close

import mi_emotions as me
from mi_emotions.methods.scorers import mask_feelings, repetition
from mi_emotions.models import generation
from mi_emotions.models.chat import Prompt
from mi_emotions.models.edits import Edit
from mi_emotions.models.generation import Request, generate_tokens
from mi_emotions.models.hooked_backend import HookedBackend

TEXTS = ["Hi.", "Tell me a long story about the morning that the letter came.", "Go on."]


def mixed(model):
    a, b = direction(model, 1), direction(model, 2, seed=1)
    edits = [(), (Edit(a, 2),), (Edit(b, -3), Edit(b, ablation=0.5, centre=0.2), Edit(a, 1))]
    return [Request(prompt, seed, own) for seed, prompt in enumerate(model.prompts(TEXTS)) for own in edits]


def test_greedy_tokens_equal_transformers(family, each_model):
    ids = each_model.chat.prompt(TEXTS[1]).ids
    network = tiny.model(family)
    expected = list(ids)
    with torch.no_grad():
        for _ in range(12):
            expected.append(int(network(torch.tensor([expected])).logits[0, -1].argmax()))
    assert generate_tokens(each_model.packed, [Request(Prompt(ids, 0, 0))], 12, 0, ()) == [expected[len(ids) :]]


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_a_row_in_a_mixed_batch_equals_that_row_alone_and_with_no_cache(each_model, temperature):
    requests = [*mixed(each_model), Request(Prompt((20,), 0, 1), 0, (Edit(direction(each_model), 9),))]
    together = each_model.replies(requests, 10, temperature)
    assert together == [each_model.replies([request], 10, temperature)[0] for request in requests]
    assert together == generate_tokens(HookedBackend(each_model.lens), requests, 10, temperature, each_model.stops)
    assert len({tuple(reply) for reply in together[:3]}) == 3


def test_strength_zero_gives_exactly_the_unsteered_tokens(each_model):
    plain = each_model.generate(TEXTS, 12, 0.8)
    with each_model.steer(direction(each_model), 0):
        assert each_model.generate(TEXTS, 12, 0.8) == plain
    assert "".join(each_model.stream(TEXTS[0], 12, 0.8)).strip("\ufffd") == plain[0].strip("\ufffd")


def test_steering_lands_on_the_tensor_that_was_read_and_only_on_the_last_token(family, each_model):
    push, ids = direction(each_model), each_model.chat.prompt(TEXTS[1]).ids
    with torch.no_grad():
        states = tiny.model(family)(torch.tensor([ids]), output_hidden_states=True).hidden_states
    with each_model.steer(push, 1), each_model.steer(push, 2):
        steered = each_model.cache(TEXTS, [1, 2])
    expected = states[2][0].clone()
    expected[-1] += 3 * push.scale * push.vector
    assert_close(steered[2][1], expected, atol=1e-4, rtol=1e-4)
    assert_close(steered[1][1], states[1][0], atol=1e-4, rtol=1e-4)


def test_full_ablation_leaves_the_centred_projection_at_zero(each_model):
    away = direction(each_model)
    with each_model.steer(away, 5), each_model.ablate(away):
        last = torch.stack([h[-1] for h in each_model.cache(TEXTS, [2])[2]])
    assert_close((last - each_model.reference_activations[2].mean(0)) @ away.vector, torch.zeros(3), atol=1e-4, rtol=0)


def test_an_exception_removes_our_steering_and_leaves_the_users_hook():
    model = me.load(tiny.model("llama"), tokenizer=tiny.tokenizer("llama"))
    calls, before = [], model.generate(TEXTS, 4)

    def theirs(h, hook):
        calls.append(1)
        if len(calls) == 2:
            raise ZeroDivisionError

    model.lens.add_hook("blocks.2.hook_resid_pre", theirs)
    with pytest.raises(ZeroDivisionError), model.steer(direction(model), 50):
        model.generate(TEXTS, 4)
    assert model.generate(TEXTS, 4) == before
    assert len(calls) == 6 and len(model.lens.hook_dict["blocks.2.hook_resid_pre"]._forward_hooks) == 1


@pytest.mark.parametrize("change", [{"seed": 1}, {"hidden_size": 48}])
def test_a_direction_from_another_model_is_refused_naming_both(model, change):
    other = me.load(tiny.model("llama", **change), tokenizer=tiny.tokenizer("llama"))
    with pytest.raises(me.InputError) as error:
        model.steer(direction(other), 1)
    assert str(other.id) in str(error.value) and str(model.id) in str(error.value)


def test_generation_stops_at_each_stop_id_and_keeps_nothing_after():
    network, tokenizer = tiny.model("llama"), tiny.tokenizer("llama")
    requests = [Request(prompt, seed) for seed, prompt in enumerate(wrapped("llama").prompts(TEXTS))]
    free = generate_tokens(wrapped("llama").packed, requests, 20, 1, ())
    network.generation_config.eos_token_id = stops = [free[0][3], free[1][7]]
    replies = me.load(network, tokenizer=tokenizer).replies(requests, 20, 1)
    ends = [next((at for at, token in enumerate(row) if token in stops), 20) for row in free]
    assert replies == [row[:end] for row, end in zip(free, ends, strict=True)] and ends[0] <= 3
    pooled = requests[0].prompt.followed_by(replies[0])
    assert list(pooled.ids[pooled.start : pooled.stop]) == replies[0]


def test_running_out_of_memory_halves_the_batch(model, monkeypatch):
    requests = mixed(model)
    expected, real = model.replies(requests, 5, 0.8), generation.stream_tokens

    def small(backend, batch, *rest, **more):
        if len(batch) > 2:
            raise torch.OutOfMemoryError
        return real(backend, batch, *rest, **more)

    monkeypatch.setattr(generation, "stream_tokens", small)
    assert model.replies(requests, 5, 0.8) == expected


def test_sampling_follows_the_distribution():
    logits = torch.tensor([0.2, 0.5, 0.3]).log().expand(1000, 3)
    drawn = generation.draw(logits, (torch.arange(1000) + 0.5) / 1000, 1)
    assert drawn.bincount().tolist() == [200, 500, 300]


def test_a_mean_difference_moves_one_mean_onto_the_other(model):
    step = model.mean_difference(TEXTS[:1], TEXTS[2:], 2)
    with model.steer(step, 1):
        moved = model.cache(TEXTS[2], [2])[2][0][-1]
    assert_close(moved, model.cache(TEXTS[0], [2])[2][0][-1], atol=1e-4, rtol=1e-4)


def test_fluency_and_masking():
    assert repetition([1, 2, 1, 1]) == 0.5
    assert (
        mask_feelings("Sadly, the saddle made her Happy and smug.", ["smug"]) == "..., the saddle made her ... and ...."
    )

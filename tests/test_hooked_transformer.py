"""A real `HookedTransformer`, which exists up to transformer-lens 3.9. `.ci/run` runs this under that release."""

from importlib.metadata import version

import pytest
import tiny
import torch
import transformer_lens
from conftest import direction, wrapped
from torch.testing import assert_close

import mi_emotions as me

pytestmark = pytest.mark.skipif(not version("transformer-lens").startswith("3."), reason="needs transformer-lens 3.9")


@pytest.fixture(scope="module")
def hooked():
    """The tiny Qwen2's own weights, through TransformerLens's converter."""
    from transformer_lens.pretrained.weight_conversions import convert_qwen2_weights

    network = tiny.model("qwen2")
    c = network.config
    config = transformer_lens.HookedTransformerConfig(
        n_layers=4, d_model=c.hidden_size, n_heads=c.num_attention_heads, n_key_value_heads=c.num_key_value_heads,
        d_head=(d_head := c.hidden_size // c.num_attention_heads), d_mlp=c.intermediate_size, d_vocab=c.vocab_size,
        n_ctx=1024, act_fn="silu", normalization_type="RMS", eps=c.rms_norm_eps, gated_mlp=True, final_rms=True,
        positional_embedding_type="rotary", rotary_dim=d_head, rotary_base=c.rope_parameters["rope_theta"],
        rotary_adjacent_pairs=False, device="cpu",
    )  # fmt: skip
    model = transformer_lens.HookedTransformer(config)
    model.load_state_dict(convert_qwen2_weights(network, config), strict=False)
    model.tokenizer = tiny.tokenizer("qwen2")
    return model


def test_it_gives_the_same_numbers_as_the_transformers_model(hooked, study):
    ours, expected = me.load(hooked), wrapped("qwen2")
    assert (
        ours.lens is hooked
        and ours.packed is None
        and expected.packed
        and all(check.passed for check in me.check(ours))
    )
    assert_close(
        ours.cache(["Hi.", "A longer prompt than that."]),
        expected.cache(["Hi.", "A longer prompt than that."]),
        atol=1e-4,
        rtol=1e-4,
    )
    found, reference = (
        me.layer_dissociation(model, study, positions=1).effects["effect"] for model in (ours, expected)
    )
    assert found.tolist() == pytest.approx(reference.tolist(), abs=1e-3)
    with ours.steer(direction(ours), 3), expected.steer(direction(expected), 3):
        assert ours.generate("Hi.", 8, 0.7) == expected.generate("Hi.", 8, 0.7)


def test_a_direct_call_is_steered_everywhere_or_refused(hooked):
    model = me.load(hooked)
    tokens = torch.tensor([model.prompts("Hi.")[0].ids])
    with model.steer(direction(model), 3, where="all"):
        assert_close(hooked(tokens)[:, -1], model.score("Hi.", lambda logits: logits), atol=1e-4, rtol=1e-4)
    with model.steer(direction(model), 3), pytest.raises(me.InputError, match="where='all'"):
        hooked(tokens)


def test_every_experiment_runs_and_leaves_it_as_it_was(hooked, study):
    ids = torch.tensor([[5, 6, 7]])
    before, model = hooked(ids), me.load(hooked)
    plane = me.circumplex(model, study)
    results = [
        plane,
        me.flip_test(model, study),
        me.features(model, study, plane=plane),
        me.steering(model, study, plane=plane),
    ]
    assert all(result.verdicts for result in results) and len(me.read(model, plane.axes, ["Hi."])) == 1
    assert torch.equal(hooked(ids), before) and not any(point._forward_hooks for point in hooked.hook_dict.values())

"""Adapters, models that cannot be run, and carrying things from one checkpoint to another."""

import json
from pathlib import Path

import peft
import pytest
import tiny
import torch
from conftest import cli, direction, wrapped
from sae_lens import StandardSAE, StandardSAEConfig, TemporalSAE, TemporalSAEConfig, TopKSAE, TopKSAEConfig
from sae_lens.saes.sae import SAEMetadata
from torch.testing import assert_close
from transformer_lens.model_bridge import TransformerBridge

import mi_emotions as me
from mi_emotions.models.chat import Prompt
from mi_emotions.models.logit_lens import logit_directions

CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def adapted(*targets, base=None):
    torch.manual_seed(0)
    network = base or tiny.model("llama", tie_word_embeddings=False)
    return peft.get_peft_model(network, peft.LoraConfig(target_modules=list(targets), init_lora_weights=False)).eval()


def logits(network, model, text="Hi."):
    with torch.no_grad():
        return network(torch.tensor([model.chat.prompt(text).ids])).logits[:, -1]


@pytest.mark.parametrize("target", ["q_proj", "lm_head"])
def test_an_adapter_counts_for_as_long_as_it_is_on(target, study, tmp_path):
    network = adapted(target)
    model = me.load(network, tokenizer=tiny.tokenizer("llama"))
    score = me.valence_score(model.chat, ["glad"], ["sorry"])

    def now():
        assert_close(model.score("Hi.", score), score.function(logits(network, model)[:, list(score.tokens)]), **CLOSE)
        return me.flip_test(model, triples=study.triples[:2], store=tmp_path).gaps["gap"].tolist(), logit_directions(
            model, [7]
        )

    on = now()
    with network.disable_adapter():
        off = now()
    assert model.packed and on[0] == now()[0] != off[0] and torch.allclose(on[1], off[1]) == (target != "lm_head")


def test_an_adapter_folder_loads_and_its_revision_follows_its_base(tmp_path):
    base = tiny.save("llama", tmp_path / "base")
    network = adapted("v_proj", base=type(tiny.model("llama")).from_pretrained(base))
    network.save_pretrained(tmp_path / "mine")
    model = me.load(tmp_path / "mine")
    assert_close(model.score("Hi.", lambda x: x), logits(network, model), **CLOSE)
    tiny.save("llama", base, seed=1)
    assert model.packed and model.id.name == "mine" and me.load(tmp_path / "mine").id.revision != model.id.revision


class Int8Params(torch.nn.Parameter):
    """Stands for bitsandbytes's class of that name."""


class Wrapper(torch.nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, *args, **kwargs):
        return self.block(*args, **kwargs)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda net: setattr(net.model.layers[0].mlp.up_proj, "weight", Int8Params(torch.zeros(64, 32))), "8 bits"),
        (lambda net: net.model.layers[1].to("meta"), "offloaded"),
        (lambda net: net.model.layers.__setitem__(2, Wrapper(net.model.layers[2])), "wrapped in Wrapper"),
    ],
)
def test_a_live_model_that_cannot_be_run_gets_one_accurate_message(spoil, message):
    network = tiny.model("llama")
    spoil(network)
    with pytest.raises(me.InputError, match=message):
        me.load(network, tokenizer=tiny.tokenizer("llama"))


def test_a_learned_prompt_is_refused():
    network = peft.get_peft_model(
        tiny.model("llama"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )
    with pytest.raises(me.InputError, match="learned prompt"):
        me.load(network, tokenizer=tiny.tokenizer("llama"))


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_quantised_weights_without_their_package_name_it(method, tmp_path):
    config = tiny.save("llama", tmp_path) / "config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"quantization_config": {"quant_method": method, "bits": 4}})
    )
    with pytest.raises(me.InputError, match="(?i)install|requires"):
        me.load(tmp_path)


def test_training_works_under_inference_mode(model, study):
    with torch.inference_mode():
        assert me.train_sae(model, study, epochs=1).figures == me.train_sae(model, study, epochs=1).figures


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_live_bridge_gets_the_ids_of_the_same_model_by_name(family, folders):
    bridge = TransformerBridge.boot_transformers(str(folders / family))
    assert me.load(bridge).chat.prompt("Hi.") == me.load(folders / family).chat.prompt("Hi.")


@pytest.mark.parametrize("hooked", [False, True])
def test_a_prompts_first_token_has_no_loss(hooked):
    model, prompts = (
        me.load(tiny.model("gpt2"), tokenizer=tiny.tokenizer("gpt2")),
        [Prompt((5, 6, 7), 0, 3), Prompt((9,) * 6, 0, 6)],
    )
    if hooked:
        model.lens.add_hook("blocks.0.hook_resid_pre", lambda h, hook: h)
    assert_close(model.losses(prompts)[0], model.losses(prompts[:1])[0], **CLOSE)
    assert [len(losses) for losses in model.losses(prompts)] == [2, 5]


def sae_of(kind, config, name=None, **settings):
    torch.manual_seed(0)
    sae = kind(
        config(
            d_in=32, d_sae=48, metadata=SAEMetadata(model_name=name, hook_name="blocks.2.hook_resid_pre"), **settings
        )
    )
    sae.W_dec.data *= 4.6
    return sae


@pytest.mark.parametrize(
    "sae",
    [
        sae_of(StandardSAE, StandardSAEConfig, normalize_activations="constant_norm_rescale"),
        sae_of(TopKSAE, TopKSAEConfig, k=4, rescale_acts_by_decoder_norm=True),
    ],
)
def test_a_features_step_is_what_the_saes_own_decoder_adds(sae, model):
    h = 14 * torch.randn(1, 32)
    with torch.no_grad():
        expected = sae.decode(sae.encode(h) + 3 * (torch.arange(48) == 5)) - sae.decode(sae.encode(h))
    feature = me.load_sae(sae, model.id).feature(5, 3, at=h)
    assert_close(feature.vector * feature.scale, expected[0], atol=1e-3, rtol=1e-3)


def test_a_temporal_sae_is_refused(model):
    with pytest.raises(me.InputError, match="temporal"):
        me.load_sae(sae_of(TemporalSAE, TemporalSAEConfig, n_heads=2, bottleneck_factor=2), model.id)


def test_a_base_models_sae_is_used_on_request_and_the_result_says_so(model, study):
    sae = sae_of(StandardSAE, StandardSAEConfig, "someone/base")
    with pytest.raises(me.InputError, match="carry=True"):
        me.features(model, study, sae=sae)
    assert "The SAE was made on someone/base" in repr(me.features(model, study, sae=sae, carry=True))


def test_axes_and_directions_are_carried_on_request_to_the_same_shape_only(model, study):
    tuned, plane = wrapped("qwen2"), me.circumplex(model, study)
    with pytest.raises(me.InputError, match=r"\.on\(model\)"):
        me.read(tuned, plane.axes, "Hi.")
    assert me.read(tuned, plane.axes.on(tuned), "Hi.").attrs["carried_from"] == str(model.id)
    with tuned.steer(direction(model).on(tuned), 1):
        assert tuned.generate("Hi.", 1)
    assert f"made on {model.id}" in repr(me.steering(tuned, study, plane=plane.on(tuned), parts=["dose"]))
    with pytest.raises(me.InputError, match="widths and depths"):
        plane.on(me.load(tiny.model("llama", hidden_size=48), tokenizer=tiny.tokenizer("llama")))


@pytest.mark.usefixtures("no_figures")
def test_two_checkpoints_from_the_command_line(folders, study_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    network = tiny.model("llama")
    network.model.layers[0].mlp.down_proj.weight.data *= 1.02
    network.save_pretrained(tiny.save("llama", "tuned"))
    for model in (folders / "llama", "tuned"):
        cli("circumplex", "--model", model, "--study", study_file)
    words = "read", "Hi.", "--model", "tuned", "--axes", "results/llama/circumplex"
    assert "--carry" in cli(*words, status=2) and "was carried over" in cli(*words, "--carry")
    cli("compare")
    page = Path("results/compare.html").read_text()
    assert "<td>llama and tuned</td><td>12</td><td>1.00 [" in page and "<td>sad</td><td>1.00</td><td>0." in page

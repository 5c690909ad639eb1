"""Loading proves itself: an adapter is applied whole, text survives the tokenizer, and a chat model has its template.

`.ci/run` also runs this file on the lowest versions that `pyproject.toml` allows.
"""

import base64
import json
import subprocess
import sys

import peft
import pytest
import tiny
import torch
import transformers
from architectures import ARCHITECTURES
from hub import Hub
from safetensors.torch import load_file, save_file
from tokenizers import decoders, normalizers
from torch.testing import assert_close

import mi_emotions as me

TEXT = "The letter about the job finally came."
CLOSE = {"atol": 1e-3, "rtol": 1e-3}


def with_lora(network, targets=("q_proj", "v_proj"), **settings):
    torch.manual_seed(0)
    config = peft.LoraConfig(
        target_modules=targets if isinstance(targets, str) else list(targets), init_lora_weights=False, **settings
    )
    return peft.get_peft_model(network, config).eval()


def save_adapter(adapted, folder, base):
    adapted.save_pretrained(folder)
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(base))
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, change):
    path = folder / "adapter_model.safetensors"
    save_file(change(load_file(path)), path)


def assert_runs_as(folder, trained, base):
    """The folder gives the logits of the `trained` network, which are not those of its `base`."""
    model = me.load(folder)
    with torch.no_grad():
        expected = trained(input_ids=torch.tensor([model.chat.prompt(TEXT).ids])).logits[:, -1]
    assert_close(model.score(TEXT, lambda logits: logits), expected, **CLOSE)
    untrained = me.load(base).score(TEXT, lambda logits: logits)
    assert (untrained[:, :1000] - expected[:, :1000]).abs().max() > 0.05
    return model


@pytest.mark.parametrize("name", ["Qwen3.5", "Gemma 3 multimodal", "Mistral 3"])
@pytest.mark.parametrize("targets", [("q_proj", "up_proj"), r".*language_model.*\.up_proj"])
def test_an_adapter_of_a_multimodal_class_is_applied(name, targets, tmp_path):
    base = ARCHITECTURES[name].save(tmp_path / "base")
    trained = with_lora(ARCHITECTURES[name].model(), targets)
    assert_runs_as(save_adapter(trained, tmp_path / "mine", base), trained, base)


@pytest.mark.parametrize("name", ["Gemma 3 multimodal", "Qwen3.5"])
def test_a_text_adapter_is_applied_to_a_multimodal_checkpoint(name, tmp_path):
    base = ARCHITECTURES[name].save(tmp_path / "base")
    whole = ARCHITECTURES[name].model()
    text_only = transformers.AutoModelForCausalLM.from_config(whole.config.get_text_config())
    text_only.model.load_state_dict(whole.get_decoder().state_dict())
    text_only.lm_head.load_state_dict(whole.lm_head.state_dict())
    trained = with_lora(text_only, ("q_proj", "up_proj"))
    assert_runs_as(save_adapter(trained, tmp_path / "mine", base), trained, base)


@pytest.mark.filterwarnings("ignore:.*(second time|Already found)")
@pytest.mark.parametrize("wraps", [2, 3])
def test_an_adapter_of_a_model_that_was_wrapped_again_is_applied(wraps, tmp_path):
    base = tiny.save("llama", tmp_path / "base")
    trained = tiny.model("llama")
    for _ in range(wraps):
        trained = with_lora(trained)
    assert_runs_as(save_adapter(trained, tmp_path / "mine", base), trained, base)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda tensors: {key.replace("layers", "blocks"): x for key, x in tensors.items()},
            "no place for 16 of its 16",
        ),
        (
            lambda tensors: tensors | {"base_model.model.model.layers.9.x.lora_A.weight": torch.ones(2)},
            "for 1 of its 17",
        ),
        (lambda tensors: {key: x for key, x in tensors.items() if ".3." not in key}, "lacks 4 of the tensors"),
        (lambda tensors: {key: torch.ones(3, 3) for key in tensors}, "size mismatch"),
        (lambda tensors: {}, "holds no tensor"),
    ],
)
def test_an_adapter_that_cannot_be_applied_whole_is_refused(change, message, tmp_path):
    folder = save_adapter(with_lora(tiny.model("llama")), tmp_path / "mine", tiny.save("llama", tmp_path / "base"))
    edit_tensors(folder, change)
    with pytest.raises(me.InputError, match=message):
        me.load(folder)


def test_an_adapter_beside_a_whole_model_or_on_another_adapter_is_refused(tmp_path):
    base = tiny.save("llama", tmp_path / "base")
    first = save_adapter(with_lora(tiny.model("llama")), tmp_path / "first", base)
    with pytest.raises(me.InputError, match="It is an adapter too"):
        me.load(save_adapter(with_lora(tiny.model("llama")), tmp_path / "second", first))
    with pytest.raises(me.InputError, match="both a whole model and an adapter"):
        me.load(save_adapter(with_lora(tiny.model("llama")), tiny.save("llama", tmp_path / "both"), base))


def test_an_activated_lora_is_refused(tmp_path):
    folder = save_adapter(with_lora(tiny.model("llama")), tmp_path / "mine", tiny.save("llama", tmp_path / "base"))
    edit_json(folder / "adapter_config.json", alora_invocation_tokens=[5, 6], task_type="CAUSAL_LM")
    with pytest.raises(me.InputError, match="activated LoRA"):
        me.load(folder)


def with_added_token(base):
    tokenizer = tiny.tokenizer("llama")
    tokenizer.add_tokens(["letter about"])
    network = transformers.AutoModelForCausalLM.from_pretrained(base)
    network.resize_token_embeddings(len(tokenizer))
    return network, tokenizer


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("is_tied", "settings"),
    [
        (True, {}),
        (False, {}),
        (False, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (True, {"trainable_token_indices": [len(tiny.tokenizer("llama"))]}),
    ],
)
def test_an_adapter_with_added_tokens_loads(is_tied, settings, tmp_path):
    base = tiny.save("llama", tmp_path / "base", tie_word_embeddings=is_tied)
    network, tokenizer = with_added_token(base)
    trained = with_lora(network, **settings)
    tokenizer.save_pretrained(save_adapter(trained, tmp_path / "mine", base))
    model = assert_runs_as(tmp_path / "mine", trained, base)
    assert len(tokenizer) - 1 in model.chat.prompt(TEXT).ids


def test_an_added_token_with_no_embedding_is_refused(tmp_path):
    base = tiny.save("llama", tmp_path / "base")
    _, tokenizer = with_added_token(base)
    tokenizer.save_pretrained(save_adapter(with_lora(tiny.model("llama")), tmp_path / "mine", base))
    with pytest.raises(me.InputError, match="adds 'letter about', but the adapter holds no embedding"):
        me.load(tmp_path / "mine")


def write_tekken(folder):
    """A vocabulary of single bytes, in the layout of Mistral's own tokenizer."""
    vocabulary = [
        {"rank": n, "token_bytes": base64.b64encode(bytes([n])).decode(), "token_str": None} for n in range(256)
    ]
    config = {
        "pattern": r"\S+|\s+",
        "num_vocab_tokens": 256,
        "default_vocab_size": 356,
        "default_num_special_tokens": 100,
    }
    (folder / "tekken.json").write_text(json.dumps({"config": config | {"version": "v7"}, "vocab": vocabulary}))


@pytest.mark.skipif(not transformers.utils.is_mistral_common_available(), reason="needs mistral-common, as in .ci/run")
@pytest.mark.parametrize("name", ["Mistral", "Mistral 3"])
def test_a_tekken_file_does_not_replace_the_tokenizer_and_its_template(name, tmp_path):
    expected = me.load(ARCHITECTURES[name].save(tmp_path / "plain")).chat.prompt(TEXT)
    write_tekken(ARCHITECTURES[name].save(tmp_path / "tekken"))
    assert me.load(tmp_path / "tekken").chat.prompt(TEXT) == expected


def move_template_to_json(folder):
    template = folder / "chat_template.jinja"
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template.read_text()}))
    template.unlink()
    return folder


@pytest.mark.parametrize("name", ["Mistral 3", "Gemma 3"])
def test_a_template_in_chat_template_json_is_used(name, tmp_path):
    expected = me.load(ARCHITECTURES[name].save(tmp_path / "plain")).chat.prompt(TEXT)
    model = me.load(move_template_to_json(ARCHITECTURES[name].save(tmp_path / "moved")))
    assert model.chat.prompt(TEXT) == expected


def test_that_template_is_downloaded_too(tmp_path):
    code = "import mi_emotions.models.sources as s, mi_emotions.models.tokenizing as t\n"
    code += "assert '[INST]' in t.load_tokenizer(s.locate('someone/small')).chat_template"
    with Hub() as hub:
        hub.add("someone/small", move_template_to_json(ARCHITECTURES["Mistral 3"].save(tmp_path / "model")))
        subprocess.run([sys.executable, "-c", code], env=hub.env(tmp_path / "home"), check=True)


def test_an_adapter_with_a_template_and_no_tokenizer_uses_that_template(tmp_path):
    folder = save_adapter(with_lora(tiny.model("llama")), tmp_path / "mine", tiny.save("llama", tmp_path / "base"))
    (folder / "chat_template.jinja").write_text("Q: {{ messages[-1].content }} A:")
    chat = me.load(folder).chat
    assert chat.decode(chat.prompt("Hi.").ids) == "Q: Hi. A:"


def test_an_adapter_whose_tokenizer_has_no_template_takes_that_of_its_base(tmp_path):
    base = tiny.save("llama", tmp_path / "base")
    folder = save_adapter(with_lora(tiny.model("llama")), tmp_path / "mine", base)
    tiny.tokenizer("llama").save_pretrained(folder)
    (folder / "chat_template.jinja").unlink()
    assert me.load(folder).chat.prompt(TEXT) == me.load(base).chat.prompt(TEXT)


@pytest.mark.parametrize(("family", "name"), [("gemma", "gemma-3-1b-it"), ("qwen2", "final")])
def test_a_chat_model_with_no_template_is_refused_unless_its_tokenizer_is_given(family, name, tmp_path):
    folder = tiny.save(family, tmp_path / name)
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(me.InputError, match="has no chat template"):
        me.load(folder)
    assert me.load(folder, tokenizer=transformers.AutoTokenizer.from_pretrained(folder)).chat.style == "plain text"


@pytest.mark.parametrize("named_class", ["LlamaTokenizerFast", "GemmaTokenizerFast"])
def test_a_tokenizer_that_transformers_would_rebuild_wrongly_is_read_as_it_is(named_class, tmp_path):
    """R1-Distill-Llama names a SentencePiece class for its byte-level vocabulary, and so loses its spaces."""
    folder = tiny.save("llama", tmp_path)
    edit_json(folder / "tokenizer_config.json", tokenizer_class=named_class)
    assert me.load(folder).chat.encode(TEXT) == tiny.tokenizer("llama").encode(TEXT, add_special_tokens=False)


@pytest.mark.parametrize(
    ("part", "broken"), [("normalizer", normalizers.Replace(" ", "")), ("decoder", decoders.Metaspace())]
)
@pytest.mark.parametrize("is_live", [True, False])
def test_a_tokenizer_that_text_does_not_survive_is_refused(part, broken, is_live, tmp_path):
    tokenizer = tiny.tokenizer("llama")
    setattr(tokenizer.backend_tokenizer, part, broken)
    tokenizer.save_pretrained(tiny.save("llama", tmp_path))
    with pytest.raises(me.InputError, match="Text does not survive"):
        me.load(tiny.model("llama"), tokenizer=tokenizer) if is_live else me.load(tmp_path)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_loaded_model_passes_its_checks(family, folders):
    assert [check.name for check in me.check(folders / family) if not check.passed] == []

"""Tiny random-weight models and tokenizers that keep the awkward traits of the real families."""
# ruff: noqa: C408

import copy
import csv
import functools
import json
from pathlib import Path

import torch
import transformers
from templates import real
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

FAMILIES = ("gemma", "llama", "qwen2")
BUNDLED = Path(__file__).parents[1] / "mi_emotions" / "data" / "bundled"

_QWEN = dict(
    vocab_size=151936, max_position_embeddings=32768, rms_norm_eps=1e-6, rope_theta=1e6,
    num_key_value_heads=2, sliding_window=32768, use_sliding_window=False, tie_word_embeddings=True,
    bos_token_id=151643, eos_token_id=151645, dtype="bfloat16",
)  # fmt: skip
REAL = {
    "gemma-3-1b": ("gemma3_text", dict(
        hidden_size=1152, intermediate_size=6912, num_hidden_layers=26, num_attention_heads=4,
        num_key_value_heads=1, head_dim=256, vocab_size=262144, max_position_embeddings=32768,
        rms_norm_eps=1e-6, rope_theta=1e6, rope_local_base_freq=1e4, sliding_window=512,
        sliding_window_pattern=6, query_pre_attn_scalar=256, tie_word_embeddings=True,
        bos_token_id=2, eos_token_id=[1, 106], pad_token_id=0, dtype="bfloat16",
    )),
    "llama-3.2-1b": ("llama", dict(
        hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, num_attention_heads=32,
        num_key_value_heads=8, head_dim=64, vocab_size=128256, max_position_embeddings=131072,
        rms_norm_eps=1e-5, rope_theta=5e5, tie_word_embeddings=True,
        rope_scaling=dict(
            rope_type="llama3", factor=32.0, low_freq_factor=1.0, high_freq_factor=4.0,
            original_max_position_embeddings=8192,
        ),
        bos_token_id=128000, eos_token_id=[128001, 128008, 128009], dtype="bfloat16",
    )),
    "qwen2.5-1.5b": ("qwen2", dict(
        _QWEN, hidden_size=1536, intermediate_size=8960, num_hidden_layers=28, num_attention_heads=12,
        max_window_layers=21,
    )),
    "qwen2.5-3b": ("qwen2", dict(
        _QWEN, hidden_size=2048, intermediate_size=11008, num_hidden_layers=36, num_attention_heads=16,
        max_window_layers=70,
    )),
}  # fmt: skip

_SMALL = dict(
    hidden_size=32, intermediate_size=64, num_hidden_layers=4, num_attention_heads=4,
    max_position_embeddings=2048, tie_word_embeddings=True,
)  # fmt: skip
_CONFIGS = {
    "gemma": ("gemma3_text", dict(
        _SMALL, num_key_value_heads=1, head_dim=16, query_pre_attn_scalar=12, sliding_window=8,
        sliding_window_pattern=3, rope_theta=1e4, rope_local_base_freq=100.0,
    )),
    "llama": ("llama", dict(
        _SMALL, num_key_value_heads=2, rms_norm_eps=1e-5, rope_theta=500.0,
        rope_scaling=dict(
            rope_type="llama3", factor=32.0, low_freq_factor=1.0, high_freq_factor=4.0,
            original_max_position_embeddings=64,
        ),
    )),
    "qwen2": ("qwen2", dict(
        _SMALL, num_key_value_heads=2, rope_theta=1e4, sliding_window=8, use_sliding_window=False,
        max_window_layers=2,
    )),
    "gpt2": ("gpt2", dict(n_embd=32, n_layer=4, n_head=4, n_positions=1024)),
}  # fmt: skip
_STOPS = {
    "gemma": ["<eos>", "<end_of_turn>"],
    "llama": ["<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"],
    "qwen2": ["<|im_end|>", "<|endoftext|>"],
    "gpt2": ["<|endoftext|>"],
}
_SAMPLING = {
    "gemma": dict(do_sample=True, top_k=64, top_p=0.95, cache_implementation="hybrid"),
    "llama": dict(do_sample=True, temperature=0.6, top_p=0.9),
    "qwen2": dict(do_sample=True, temperature=0.7, top_p=0.8, top_k=20, repetition_penalty=1.1),
    "gpt2": {},
}

WHOLE_WORDS = """
    happy excited alert tense angry distressed sad depressed bored calm relaxed content
    congratulations glad wonderful amazing thrilled proud fantastic excellent
    okay noted fine ordinary received sorry
    great awesome delighted superb impressive brilliant pleased lucky
    unfortunately sadly regret disappointing difficult tough
    celebrate achievement success earned deserve outstanding remarkable triumph
    failed rejected denied missed lost unfortunate
    Congratulations Sorry Great
""".split()  # noqa: SIM905
_TRAINED_ON = """
    activities borderline neutral_prompts quiz rated_texts sentences situations stakes story_prompts triples
""".split()  # noqa: SIM905
SPLIT_WORDS = ("congratulate", "overjoyed")

# Qwen's pre-tokenizer pattern: AutoTokenizer imposes it on any qwen2 folder.
_PIECES = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# family -> (tokens numbered before the vocabulary, tokens numbered after it, tokenizer settings)
_TOKENIZERS = {
    "gemma": (
        ["<pad>", "<eos>", "<bos>", "<unk>", "<start_of_turn>", "<end_of_turn>"],
        ["\n", "\n\n", "<b>", "</b>", "<unused0>", "<start_of_image>", "<image_soft_token>"],
        dict(
            bos_token="<bos>", eos_token="<eos>", pad_token="<pad>", unk_token="<unk>", padding_side="left",
            chat_template=real("gemma3"),
        ),
    ),
    "llama": (
        [],
        [
            "<|begin_of_text|>", "<|end_of_text|>", "<|finetune_right_pad_id|>", "<|start_header_id|>",
            "<|end_header_id|>", "<|eom_id|>", "<|eot_id|>", "<|python_tag|>",
        ],
        dict(
            bos_token="<|begin_of_text|>", eos_token="<|eot_id|>", clean_up_tokenization_spaces=True,
            chat_template=real("llama3_2"),
        ),
    ),
    "qwen2": (
        [],
        ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<tool_call>", "</tool_call>", "<|fim_prefix|>"],
        dict(
            eos_token="<|im_end|>", pad_token="<|endoftext|>", unk_token=None, chat_template=real("qwen2_5"),
            extra_special_tokens=["<|im_start|>"],
        ),
    ),
    "gpt2": ([], ["<|endoftext|>"], dict.fromkeys(["bos_token", "eos_token", "unk_token"], "<|endoftext|>")),
}  # fmt: skip
_ORDINARY = {"\n", "\n\n", "<b>", "</b>", "<unused0>", "<tool_call>", "</tool_call>", "<|fim_prefix|>"}


def real_config(alias):
    """The published model's config, without weights."""
    model_type, values = REAL[alias]
    return transformers.AutoConfig.for_model(model_type, **copy.deepcopy(values))


def _byte_level(bpe):
    backend = Tokenizer(bpe)
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_PIECES), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    return backend


@functools.cache
def _trained():
    """The tokens, in id order, and the merges that all families share."""
    texts = [space + word for word in WHOLE_WORDS for space in ("", " ")] * 100
    for path in sorted([*(BUNDLED / f"{name}.csv" for name in _TRAINED_ON), *BUNDLED.glob("stories/*.csv")]):
        with path.open(encoding="utf-8", newline="") as file:
            cells = [cell for row in csv.reader(file) for cell in row if " " in cell]
        texts += [cell for cell in cells if not any(word in cell.lower() for word in SPLIT_WORDS)]
    texts += ["system\nuser\nassistant\nmodel\n\n"] * 100
    backend = _byte_level(models.BPE())
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=1500, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(texts, trainer)
    bpe = json.loads(backend.to_str())["model"]
    return sorted(bpe["vocab"], key=bpe["vocab"].get), [tuple(pair) for pair in bpe["merges"]]


def _backend(before, after):
    tokens, merges = _trained()
    backend = _byte_level(models.BPE({token: i for i, token in enumerate(before + tokens)}, merges))
    backend.add_tokens([AddedToken(t, special=t not in _ORDINARY, normalized=False) for t in before + after])
    return backend


@functools.cache
def _tokenizer(family):
    before, after, settings = _TOKENIZERS[family]
    backend = _backend(before, after)
    if family in ("gemma", "llama"):
        bos = settings["bos_token"]
        backend.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", pair=f"{bos} $A {bos}:1 $B:1", special_tokens=[(bos, backend.token_to_id(bos))]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, model_input_names=["input_ids", "attention_mask"], **settings
    )


def tokenizer(family):
    """A fresh byte-level BPE tokenizer with the family's control tokens and chat template."""
    return copy.deepcopy(_tokenizer(family))


@torch.no_grad()
def _randomised(auto_class, config, seed):
    """Build a model whose attention is sharp and logits of order 1, leaving the global generator alone."""
    with torch.random.fork_rng(devices=[]):
        net = auto_class.from_config(config, dtype=torch.float32)
    generator = torch.Generator().manual_seed(seed)
    for name, weight in net.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if name.endswith("bias"):
            weight.copy_(0.1 * noise)
        elif weight.ndim == 1:
            weight.add_(0.25 * noise)  # Norms start at their identity: 0 in Gemma, 1 elsewhere.
        else:
            transposed = config.model_type == "gpt2" and ".c_" in name
            weight.copy_(noise * weight.shape[0 if transposed else 1] ** -0.5)
        if name.endswith(("q_proj.weight", "k_proj.weight", "c_attn.weight")):
            weight.mul_(1.3)
        # Greedy decoding sticks if attention drowns the current token, or a tied head reads that token back.
        if name.endswith(("o_proj.weight", "attn.c_proj.weight")):
            weight.mul_(0.5)
        if name.endswith(("model.norm.weight", "ln_f.weight")):
            weight[::2] -= 2
    return net.eval()


def model(family, seed=0, **config_overrides):
    """A float32, 4-layer, 32-wide causal model in eval mode that matches `tokenizer(family)`."""
    tok = _tokenizer(family)
    stops = tok.convert_tokens_to_ids(_STOPS[family])
    ids = dict(
        bos_token_id=tok.pad_token_id if family == "qwen2" else tok.bos_token_id,
        eos_token_id=stops if len(stops) > 1 else stops[0],
        pad_token_id=tok.pad_token_id,
    )
    model_type, values = _CONFIGS[family]
    values = dict(values, **ids, vocab_size=len(tok) + {"gemma": -1, "qwen2": 30}.get(family, 0))
    if family == "qwen2":
        values.update(eos_token_id=tok.eos_token_id, pad_token_id=None)
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(values | config_overrides))
    net = _randomised(transformers.AutoModelForCausalLM, config, seed)
    net.get_input_embeddings().weight.data[len(tok) :] *= 0.01  # Rows without a token never win.
    net.generation_config = transformers.GenerationConfig(**ids, **_SAMPLING[family])
    return net


def save(family, folder, seed=0, **overrides):
    """Write the model and its tokenizer where the Auto classes can load them."""
    model(family, seed, **overrides).save_pretrained(folder)
    tokenizer(family).save_pretrained(folder)
    return Path(folder)


def save_classifier(folder, labels):
    """Write a BERT sequence classifier whose tokenizer takes text pairs and has a mask token."""
    named = {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep", "mask")}
    backend = _backend(list(named.values()), [])
    backend.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B:1 [SEP]:1",
        special_tokens=[(token, backend.token_to_id(token)) for token in ("[CLS]", "[SEP]")],
    )
    tok = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_max_length=512,
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
        **named,
    )
    config = transformers.BertConfig(
        vocab_size=len(tok), hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4,
        id2label=dict(enumerate(labels)), label2id={label: i for i, label in enumerate(labels)},
    )  # fmt: skip
    _randomised(transformers.AutoModelForSequenceClassification, config, 0).save_pretrained(folder)
    tok.save_pretrained(folder)
    return Path(folder)

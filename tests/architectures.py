"""One tiny random-weight model, tokenizer and chat template for each architecture that users are likely to bring.

The templates are the published ones. OLMo 2's is not at hand, so it has TinyLlama's, which has the same markup.
"""
# ruff: noqa: C408

import copy
import dataclasses
import functools
from pathlib import Path

import tiny
import torch
import transformers
from templates import real
from tokenizers import AddedToken, processors


@dataclasses.dataclass(frozen=True, eq=False)
class Vocabulary:
    """A family's control tokens. Lists of tokens are separated by single spaces."""

    special: str
    stops: str
    named: dict  # bos, eos, pad, unk
    ordinary: str = ""  # Added tokens that are not special: they survive skip_special_tokens.
    adds_bos: bool = False
    rstrip: str = ""  # Tokens that swallow the whitespace after them.
    padding_side: str = "right"


@dataclasses.dataclass(frozen=True, eq=False)
class Architecture:
    model_type: str
    config: dict
    vocabulary: Vocabulary
    template: str | None  # Its name among the real ones.
    answer_begins: str  # How a prompt must end for the next token to be the first of the visible answer.
    wrapper: tuple | None = None  # (model type, config) of the multimodal model. Token ids are given as tokens.

    def tokenizer(self):
        return copy.deepcopy(_tokenizer(self))

    def model(self, seed=0):
        tok = _tokenizer(self)
        stops = tok.convert_tokens_to_ids(self.vocabulary.stops.split(" "))
        eos = stops if len(stops) > 1 else stops[0]
        ids = dict(bos_token_id=tok.bos_token_id, eos_token_id=eos, pad_token_id=tok.pad_token_id)
        values = copy.deepcopy(self.config) | ids | dict(vocab_size=len(tok))
        if "hidden_size_per_layer_input" in values:
            values["vocab_size_per_layer_input"] = len(tok)
        config, auto = transformers.AutoConfig.for_model(self.model_type, **values), transformers.AutoModelForCausalLM
        if self.wrapper:
            kind, outer = copy.deepcopy(self.wrapper)
            outer |= {key: tok.convert_tokens_to_ids(value) for key, value in outer.items() if "_token_i" in key}
            outer |= dict(text_config=config, tie_word_embeddings=config.tie_word_embeddings)
            config, auto = transformers.AutoConfig.for_model(kind, **outer), transformers.AutoModelForImageTextToText
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)  # Sinks and decay rates keep part of their random start.
            net = tiny._randomised(auto, config, seed)
        for name, tensor in net.state_dict().items():
            if name.endswith("A_log"):
                tensor -= 4  # Or linear attention forgets within a token.
            elif name.endswith("sinks"):
                tensor += 2  # Large enough that ignoring them shows.
            elif name.endswith("layer_scalar"):
                tensor *= 0.8  # Gemma 4 rescales the stream after each block.
        net.generation_config = transformers.GenerationConfig(**ids)
        return net

    def save(self, folder, seed=0):
        self.model(seed).save_pretrained(folder)
        self.tokenizer().save_pretrained(folder)
        return Path(folder)


@functools.cache
def _tokenizer(architecture):
    words, template = architecture.vocabulary, architecture.template
    backend = tiny._backend([], [])
    for tokens, special in ((words.special, True), (words.ordinary, False)):
        for token in filter(None, tokens.split(" ")):
            backend.add_tokens([AddedToken(token, special=special, normalized=False, rstrip=token in words.rstrip)])
    if words.adds_bos:
        bos = words.named["bos"]
        backend.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", pair=f"{bos} $A {bos}:1 $B:1", special_tokens=[(bos, backend.token_to_id(bos))]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_input_names=["input_ids", "attention_mask"],
        chat_template=template and real(template),
        padding_side=words.padding_side,
        **{f"{role}_token": words.named.get(role) for role in ("bos", "eos", "pad", "unk")},
    )


# fmt: off
_END, _IM, _THINK = "<|endoftext|>", "<|im_start|> <|im_end|>", "<think> </think> <tool_call> </tool_call>"
_R1_BOS, _R1_EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
_ALL_END = dict(bos=_END, eos=_END, unk=_END)
_SENTENCE = dict(bos="<s>", eos="</s>", unk="<unk>")
_PHI_TURNS = "<|assistant|> <|system|> <|end|> <|user|>"
_gemma_words = functools.partial(
    Vocabulary, named=dict(bos="<bos>", eos="<eos>", pad="<pad>", unk="<unk>"), ordinary="\n \n\n <b> <unused0>",
    padding_side="left")
_V = dict(
    gemma=_gemma_words("<pad> <eos> <bos> <unk> <start_of_turn> <end_of_turn> <start_of_image> <end_of_image> "
                       "<image_soft_token>", "<eos> <end_of_turn>", adds_bos=True),
    gemma4=_gemma_words("<pad> <eos> <bos> <unk> <|tool_response> <|think|> <|channel> <channel|> <|turn> <turn|> "
                        "<|image|> <|audio|> <|video|>", "<eos> <turn|> <|tool_response>"),
    llama=Vocabulary(" ".join(tiny._TOKENIZERS["llama"][1]), " ".join(tiny._STOPS["llama"]),
                     dict(bos="<|begin_of_text|>", eos="<|eot_id|>"), adds_bos=True),
    qwen2=Vocabulary(f"{_END} {_IM}", f"<|im_end|> {_END}", dict(eos="<|im_end|>", pad=_END),
                     "<tool_call> </tool_call>"),
    qwen3=Vocabulary(f"{_END} {_IM} <|vision_start|> <|vision_end|> <|image_pad|> <|video_pad|>", f"<|im_end|> {_END}",
                     dict(eos="<|im_end|>", pad=_END), _THINK),
    r1=Vocabulary(f"{_R1_EOS} {_R1_BOS}", _R1_EOS, dict(bos=_R1_BOS, eos=_R1_EOS, pad=_R1_EOS),
                  f"<｜User｜> <｜Assistant｜> {_THINK}", adds_bos=True, padding_side="left"),
    mistral=Vocabulary("<unk> <s> </s>", "</s>", _SENTENCE, adds_bos=True),  # In v0.1, [INST] is plain text.
    mistral3=Vocabulary("<unk> <s> </s> [INST] [/INST] [IMG] <pad> [SYSTEM_PROMPT] [/SYSTEM_PROMPT]", "</s>",
                        dict(_SENTENCE, pad="<pad>"), adds_bos=True),
    phi3=Vocabulary(f"<unk> <s> {_END} {_PHI_TURNS}", f"{_END} <|assistant|> <|end|>",
                    dict(_SENTENCE, eos=_END, pad=_END), "</s>", rstrip=f"</s> {_PHI_TURNS}", padding_side="left"),
    olmo2=Vocabulary(f"{_END} {_IM} <|pad|>", _END, dict(_ALL_END, pad="<|pad|>")),  # <|user|> is plain text.
    olmo3=Vocabulary(f"{_END} {_IM} <|pad|>", f"<|im_end|> {_END}", dict(_ALL_END, pad="<|pad|>"),
                     "<functions> </functions>"),
    smollm3=Vocabulary(f"<|begin_of_text|> <|end_of_text|> {_IM}", "<|im_end|>",
                       dict(eos="<|im_end|>", pad="<|im_end|>"), _THINK),
    oss=Vocabulary(f"<|startoftext|> {_END} <|return|> <|constrain|> <|channel|> <|start|> <|end|> <|message|> "
                   "<|call|>", f"<|return|> {_END} <|call|>", dict(bos="<|startoftext|>", eos="<|return|>", pad=_END)),
    pythia=Vocabulary(f"{_END} <|padding|>", _END, _ALL_END),
    gpt2=Vocabulary(_END, _END, _ALL_END),
)

_TIED = dict(tiny._SMALL, num_key_value_heads=2)
_UNTIED = dict(_TIED, tie_word_embeddings=False)
_WINDOWS = dict(sliding_window=8, layer_types=["sliding_attention", "full_attention"] * 2)
_GEMMA = dict(_TIED, **_WINDOWS, head_dim=16)
_PER_LAYER = dict(_GEMMA, hidden_size_per_layer_input=8, num_kv_shared_layers=2, final_logit_softcapping=5.0)
_YARN = dict(rope_type="yarn", rope_theta=1e4, factor=32.0, original_max_position_embeddings=64)
_TOWER = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, patch_size=4)
_GEMMA4_WRAPPER = ("gemma4", dict(
    vision_config=dict(_TOWER, num_key_value_heads=2, head_dim=8, position_embedding_size=16),
    image_token_id="<|image|>", audio_token_id="<|audio|>", video_token_id="<|video|>"))
_MODEL, _ASSISTANT = "<start_of_turn>model\n", "<|im_start|>assistant\n"
_CLOSED = "<think>\n\n</think>\n\n"

ARCHITECTURES = {
    "Gemma 2": Architecture(
        "gemma2", dict(_GEMMA, query_pre_attn_scalar=12, attn_logit_softcapping=3.0, final_logit_softcapping=5.0),
        _V["gemma"], "gemma", _MODEL),
    "Gemma 3": Architecture(*tiny._CONFIGS["gemma"], _V["gemma"], "gemma3", _MODEL),
    "Gemma 3 multimodal": Architecture(
        "gemma3_text", dict(tiny._CONFIGS["gemma"][1], rope_scaling=dict(rope_type="linear", factor=8.0)),
        _V["gemma"], "gemma3", _MODEL, ("gemma3", dict(
            vision_config=dict(_TOWER, image_size=16, vision_use_head=False), mm_tokens_per_image=4,
            boi_token_index="<start_of_image>", eoi_token_index="<end_of_image>",
            image_token_index="<image_soft_token>"))),
    "Gemma 3n": Architecture(
        "gemma3n_text", dict(_PER_LAYER, laurel_rank=4, activation_sparsity_pattern=[0.95, 0.0, 0.0, 0.0]),
        _V["gemma"], "gemma3", _MODEL),
    "Gemma 4 E2B": Architecture(
        "gemma4_text", dict(_PER_LAYER, num_key_value_heads=1, global_head_dim=32, use_double_wide_mlp=True),
        _V["gemma4"], "gemma4_v5", "<|turn>model\n", _GEMMA4_WRAPPER),
    "Gemma 4 dense": Architecture(
        "gemma4_text", dict(_GEMMA, hidden_size_per_layer_input=0, global_head_dim=32, attention_k_eq_v=True,
                            num_global_key_value_heads=1, final_logit_softcapping=5.0,
                            use_bidirectional_attention="vision"),
        _V["gemma4"], "gemma4_v10", "<|turn>model\n<|channel>thought\n<channel|>", _GEMMA4_WRAPPER),
    "Llama": Architecture(
        *tiny._CONFIGS["llama"], _V["llama"], "llama3_2",
        "<|start_header_id|>assistant<|end_header_id|>\n\n"),
    "Qwen2.5": Architecture(*tiny._CONFIGS["qwen2"], _V["qwen2"], "qwen2_5", _ASSISTANT),
    "Qwen3": Architecture("qwen3", dict(_TIED, head_dim=16), _V["qwen3"], "qwen3", _ASSISTANT + _CLOSED),
    "Qwen3 MoE": Architecture(
        "qwen3_moe", dict(_UNTIED, head_dim=16, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16,
                          norm_topk_prob=True),
        _V["qwen3"], "qwen3", _ASSISTANT + _CLOSED),
    "Qwen3.5": Architecture(
        "qwen3_5_text", dict(
            _TIED, head_dim=32, layer_types=["linear_attention"] * 3 + ["full_attention"], linear_key_head_dim=8,
            linear_value_head_dim=8, linear_num_key_heads=2, linear_num_value_heads=4, rope_parameters=dict(
                rope_type="default", rope_theta=1e4, partial_rotary_factor=0.25, mrope_section=[2, 1, 1],
                mrope_interleaved=True)),
        _V["qwen3"], "qwen3_5_think", _ASSISTANT + _CLOSED, ("qwen3_5", dict(
            vision_config=dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, patch_size=4,
                               out_hidden_size=32, num_position_embeddings=16),
            image_token_id="<|image_pad|>", video_token_id="<|video_pad|>",
            vision_start_token_id="<|vision_start|>", vision_end_token_id="<|vision_end|>"))),
    "DeepSeek-R1 distil": Architecture(
        "qwen2", dict(tiny._CONFIGS["qwen2"][1], tie_word_embeddings=False), _V["r1"], "deepseek_r1_distill",
        "<｜Assistant｜>" + _CLOSED),
    "Mistral": Architecture("mistral", dict(_UNTIED, sliding_window=8), _V["mistral"], "mistral", " [/INST]"),
    "Mistral 3": Architecture(
        "mistral", dict(_UNTIED, head_dim=16, sliding_window=None), _V["mistral3"], "mistral_medium_3_5",
        "[/INST]",
        ("mistral3", dict(vision_config=dict(_TOWER, model_type="pixtral", image_size=16), image_token_index="[IMG]"))),
    "Phi-3": Architecture(
        "phi3", dict(_UNTIED, num_key_value_heads=4, sliding_window=8, original_max_position_embeddings=2048),
        _V["phi3"], "phi3", "<|assistant|>\n"),
    "OLMo 2": Architecture("olmo2", dict(_UNTIED, num_key_value_heads=4), _V["olmo2"], "tinyllama", "<|assistant|>\n"),
    "OLMo 3": Architecture(
        "olmo3", dict(_UNTIED, **_WINDOWS, num_key_value_heads=4, rope_scaling=_YARN), _V["olmo3"],
        "olmo3_instruct", _ASSISTANT),
    "SmolLM3": Architecture(
        "smollm3", dict(_TIED, no_rope_layers=[1, 0, 1, 0]), _V["smollm3"], "smollm3",
        _ASSISTANT + "<think>\n\n</think>\n"),
    "gpt-oss": Architecture(
        "gpt_oss", dict(_UNTIED, **_WINDOWS, head_dim=16, intermediate_size=32, num_local_experts=4,
                        num_experts_per_tok=2, rope_parameters=dict(_YARN, truncate=False)),
        _V["oss"], "gptoss", "<|start|>assistant<|channel|>final<|message|>"),
    "Pythia": Architecture(
        "gpt_neox", dict(tiny._SMALL, tie_word_embeddings=False, rotary_pct=0.25, use_parallel_residual=True),
        _V["pythia"], None, ""),
    "GPT-2": Architecture(*tiny._CONFIGS["gpt2"], _V["gpt2"], None, ""),
}
# fmt: on

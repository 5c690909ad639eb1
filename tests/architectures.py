"""One tiny random-weight model, tokenizer and chat template for each architecture that users are likely to bring.

The templates behave like the published ones for plain text. Their default system prose is ours, and shorter.
"""
# ruff: noqa: C408

import copy
import dataclasses
import functools
import re
from pathlib import Path

import tiny
import torch
import transformers
from tokenizers import AddedToken, processors

# fmt: off
# Templates. Whitespace between tags is dropped by `_template`, so all output comes from {{ }}.
_SYSTEM = """{% set given = messages[0].role == 'system' %} {% set system = messages[0].content if given else '' %}
{% set turns = messages[1:] if given else messages %}"""
_ALTERNATE = """{% for m in turns %}
{% if m.role != loop.cycle('user', 'assistant') %} {{ raise_exception('Conversation roles must alternate') }}
{% endif %} {% endfor %}"""
_GEMMA2 = """{% if messages[0].role == 'system' %} {{ raise_exception('System role not supported') }} {% endif %}"""
_GEMMA4 = _SYSTEM + r"""{{ bos_token }}
{% if given or enable_thinking %}
  {{ '<|turn>system\n' ~ ('<|think|>\n' if enable_thinking else '') ~ system | trim ~ '<turn|>\n' }}
{% endif %}
{% for m in turns %}
  {% set said %} {% for part in m.content.split('<channel|>') %} {{ part.split('<|channel>')[0] }} {% endfor %}
  {% endset %}
  {{ '<|turn>' ~ ('model\n' ~ said | trim if m.role == 'assistant' else m.role ~ '\n' ~ m.content | trim) }}
  {{ '<turn|>\n' }}
{% endfor %}
{% if add_generation_prompt %} {{ '<|turn>model\n' }} {% endif %}"""
_GEMMA4_LARGE = _GEMMA4 + r"""
{% if add_generation_prompt and not enable_thinking %} {{ '<|channel>thought\n<channel|>' }} {% endif %}"""
_QWEN3 = r"""{% set asked = namespace(at=messages | length) %}
{% for m in messages %} {% if m.role == 'user' %} {% set asked.at = loop.index %} {% endif %} {% endfor %}
{% if newer and asked.at == messages | length and messages[-1].role != 'user' %}
  {{ raise_exception('There is no user message') }}
{% endif %}
{% for m in messages %}
  {% if newer and m.role == 'system' and not loop.first %} {{ raise_exception('System must come first') }} {% endif %}
  {% set text = m.content | trim if newer else m.content %} {% set thought = m.reasoning_content or '' %}
  {% if m.role == 'assistant' and m.reasoning_content is not string and '</think>' in text %}
    {% set thought = text.split('</think>')[0].split('<think>')[-1] %}
    {% set text = text.split('</think>')[-1].lstrip('\n') %}
  {% endif %}
  {% set thought = thought | trim if newer else thought.strip('\n') %}
  {% if m.role == 'assistant' and loop.index > asked.at and (newer or loop.last or thought) %}
    {% set text = '<think>\n' ~ thought ~ '\n</think>\n\n' ~ text.lstrip('\n') %}
  {% endif %}
  {{ '<|im_start|>' ~ m.role ~ '\n' ~ text ~ '<|im_end|>\n' }}
{% endfor %}
{% if add_generation_prompt %} {{ '<|im_start|>assistant\n' }}
  {{ '<think>\n\n</think>\n\n' if enable_thinking is false else '<think>\n' if newer else '' }}
{% endif %}"""
_R1 = r"""{{ bos_token }}
{% for m in messages if m.role == 'system' %} {{ m.content if loop.last else '' }} {% endfor %}
{% for m in messages if m.role != 'system' %}
{{ '<｜User｜>' ~ m.content if m.role == 'user' else '<｜Assistant｜>' ~ m.content.split('</think>')[-1] ~ eos_token }}
{% endfor %}
{% if add_generation_prompt %} {{ '<｜Assistant｜><think>\n' }} {% endif %}"""
_MISTRAL = _SYSTEM + _ALTERNATE + r"""{{ bos_token }}
{% for m in turns %} {% set text = (system ~ '\n\n' if given and loop.first else '') ~ m.content %}
  {{ ' [INST] ' ~ text ~ ' [/INST]' if m.role == 'user' else ' ' ~ text ~ eos_token }}
{% endfor %}"""
_MISTRAL3 = _SYSTEM + _ALTERNATE + r"""{{ bos_token ~ '[SYSTEM_PROMPT]' }}
{{ system if given else 'You are Mistral. Today is ' ~ strftime_now('%Y-%m-%d') ~ '.' }} {{ '[/SYSTEM_PROMPT]' }}
{% for m in turns %} {{ '[INST]' ~ m.content ~ '[/INST]' if m.role == 'user' else m.content ~ eos_token }}
{% endfor %}"""
_PHI3 = r"""{% for m in messages if m.content or m.role != 'system' %}
{{ '<|' ~ m.role ~ '|>\n' ~ m.content ~ '<|end|>\n' }} {% endfor %}
{{ '<|assistant|>\n' if add_generation_prompt else eos_token }}"""
_OLMO2 = r"""{{ bos_token }}
{% for m in messages %} {{ '<|' ~ m.role ~ '|>\n' ~ m.content }}
  {{ '\n' if m.role != 'assistant' else eos_token if loop.last else eos_token ~ '\n' }}
{% endfor %}
{% if add_generation_prompt %} {{ '<|assistant|>\n' }} {% endif %}"""
_OLMO3 = r"""{% if 'system' not in messages | map(attribute='role') %}
  {{ '<|im_start|>system\nYou are an assistant without functions. <functions></functions><|im_end|>\n' }}
{% endif %}
{% for m in messages %} {{ '<|im_start|>' ~ m.role ~ '\n' ~ m.content }}
  {{ eos_token if m.role == 'assistant' and loop.last else '<|im_end|>\n' }}
{% endfor %}
{% if add_generation_prompt %} {{ '<|im_start|>assistant\n' }} {% endif %}"""
_SMOLLM3 = _SYSTEM + r"""
{% set thinks = '/no_think' not in system and ('/think' in system or enable_thinking | default(true)) %}
{% set custom = system.replace('/no_think', '').replace('/think', '').rstrip() %}
{% set opening = '<|im_start|>assistant\n' ~ ('' if thinks else '<think>\n\n</think>\n') %}
{{ '<|im_start|>system\n' }}
{% if '/system_override' in system %} {{ custom.replace('/system_override', '').rstrip() ~ '<|im_end|>\n' }}
{% else %} {# Without tools, the published template leaves this turn unclosed. #}
  {{ '## Metadata\n\nToday Date: ' ~ strftime_now('%d %B %Y') ~ '\nReasoning Mode: ' }}
  {{ ('/think' if thinks else '/no_think') ~ '\n\n## Custom Instructions\n\n' }}
  {{ (custom or 'You are SmolLM.' ~ (' Reason as <think> this </think>, then answer.' if thinks else '')) ~ '\n\n' }}
{% endif %}
{% for m in turns if m.role != 'system' %}
  {{ '<|im_start|>user\n' ~ m.content if m.role == 'user' else opening ~ m.content.lstrip('\n') }} {{ '<|im_end|>\n' }}
{% endfor %}
{% if add_generation_prompt %} {{ opening }} {% endif %}"""
_OSS = _SYSTEM + r"""
{{ '<|start|>system<|message|>You are an assistant.\nCurrent date: ' ~ strftime_now('%Y-%m-%d') ~ '\n\nReasoning: ' }}
{{ reasoning_effort | default('medium') ~ '\n\n# Valid channels: analysis, commentary, final.<|end|>' }}
{% if system %} {{ '<|start|>developer<|message|># Instructions\n\n' ~ system ~ '\n\n<|end|>' }} {% endif %}
{% for m in turns %} {% set closing = loop.last and not add_generation_prompt %}
  {% if m.role == 'user' %} {{ '<|start|>user<|message|>' ~ m.content ~ '<|end|>' }}
  {% elif m.role == 'assistant' %}
    {% for channel in ('analysis', 'final') if '<|channel|>' ~ channel ~ '<|message|>' in m.content %}
      {{ raise_exception('Channel tags do not belong in content') }}
    {% endfor %}
    {% if closing and 'thinking' in m %}
      {{ '<|start|>assistant<|channel|>analysis<|message|>' ~ m.thinking ~ '<|end|>' }}
    {% endif %}
    {{ '<|start|>assistant<|channel|>final<|message|>' ~ m.content ~ ('<|return|>' if closing else '<|end|>') }}
  {% endif %}
{% endfor %}
{% if add_generation_prompt %} {{ '<|start|>assistant' }} {% endif %}"""
# fmt: on


def _template(source):
    return re.sub(r"(?<=[%}#]\})\s+(?=\{[%{#])", "", source.strip())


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
    template: str | None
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
        chat_template=template and _template(template),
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
        _V["gemma"], _GEMMA2 + tiny._GEMMA_TEMPLATE, _MODEL),
    "Gemma 3": Architecture(*tiny._CONFIGS["gemma"], _V["gemma"], tiny._GEMMA_TEMPLATE, _MODEL),
    "Gemma 3 multimodal": Architecture(
        "gemma3_text", dict(tiny._CONFIGS["gemma"][1], rope_scaling=dict(rope_type="linear", factor=8.0)),
        _V["gemma"], tiny._GEMMA_TEMPLATE, _MODEL, ("gemma3", dict(
            vision_config=dict(_TOWER, image_size=16, vision_use_head=False), mm_tokens_per_image=4,
            boi_token_index="<start_of_image>", eoi_token_index="<end_of_image>",
            image_token_index="<image_soft_token>"))),
    "Gemma 3n": Architecture(
        "gemma3n_text", dict(_PER_LAYER, laurel_rank=4, activation_sparsity_pattern=[0.95, 0.0, 0.0, 0.0]),
        _V["gemma"], tiny._GEMMA_TEMPLATE, _MODEL),
    "Gemma 4 E2B": Architecture(
        "gemma4_text", dict(_PER_LAYER, num_key_value_heads=1, global_head_dim=32, use_double_wide_mlp=True),
        _V["gemma4"], _GEMMA4, "<|turn>model\n", _GEMMA4_WRAPPER),
    "Gemma 4 dense": Architecture(
        "gemma4_text", dict(_GEMMA, hidden_size_per_layer_input=0, global_head_dim=32, attention_k_eq_v=True,
                            num_global_key_value_heads=1, final_logit_softcapping=5.0,
                            use_bidirectional_attention="vision"),
        _V["gemma4"], _GEMMA4_LARGE, "<|turn>model\n<|channel>thought\n<channel|>", _GEMMA4_WRAPPER),
    "Llama": Architecture(
        *tiny._CONFIGS["llama"], _V["llama"], tiny._LLAMA_TEMPLATE,
        "<|start_header_id|>assistant<|end_header_id|>\n\n"),
    "Qwen2.5": Architecture(*tiny._CONFIGS["qwen2"], _V["qwen2"], tiny._QWEN_TEMPLATE, _ASSISTANT),
    "Qwen3": Architecture("qwen3", dict(_TIED, head_dim=16), _V["qwen3"], _QWEN3, _ASSISTANT + _CLOSED),
    "Qwen3 MoE": Architecture(
        "qwen3_moe", dict(_UNTIED, head_dim=16, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16,
                          norm_topk_prob=True),
        _V["qwen3"], _QWEN3, _ASSISTANT + _CLOSED),
    "Qwen3.5": Architecture(
        "qwen3_5_text", dict(
            _TIED, head_dim=32, layer_types=["linear_attention"] * 3 + ["full_attention"], linear_key_head_dim=8,
            linear_value_head_dim=8, linear_num_key_heads=2, linear_num_value_heads=4, rope_parameters=dict(
                rope_type="default", rope_theta=1e4, partial_rotary_factor=0.25, mrope_section=[2, 1, 1],
                mrope_interleaved=True)),
        _V["qwen3"], "{% set newer = true %}" + _QWEN3, _ASSISTANT + _CLOSED, ("qwen3_5", dict(
            vision_config=dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, patch_size=4,
                               out_hidden_size=32, num_position_embeddings=16),
            image_token_id="<|image_pad|>", video_token_id="<|video_pad|>",
            vision_start_token_id="<|vision_start|>", vision_end_token_id="<|vision_end|>"))),
    "DeepSeek-R1 distil": Architecture(
        "qwen2", dict(tiny._CONFIGS["qwen2"][1], tie_word_embeddings=False), _V["r1"], _R1,
        "<｜Assistant｜>" + _CLOSED),
    "Mistral": Architecture("mistral", dict(_UNTIED, sliding_window=8), _V["mistral"], _MISTRAL, " [/INST]"),
    "Mistral 3": Architecture(
        "mistral", dict(_UNTIED, head_dim=16, sliding_window=None), _V["mistral3"], _MISTRAL3, "[/INST]",
        ("mistral3", dict(vision_config=dict(_TOWER, model_type="pixtral", image_size=16), image_token_index="[IMG]"))),
    "Phi-3": Architecture(
        "phi3", dict(_UNTIED, num_key_value_heads=4, sliding_window=8, original_max_position_embeddings=2048),
        _V["phi3"], _PHI3, "<|assistant|>\n"),
    "OLMo 2": Architecture("olmo2", dict(_UNTIED, num_key_value_heads=4), _V["olmo2"], _OLMO2, "<|assistant|>\n"),
    "OLMo 3": Architecture(
        "olmo3", dict(_UNTIED, **_WINDOWS, num_key_value_heads=4, rope_scaling=_YARN), _V["olmo3"], _OLMO3, _ASSISTANT),
    "SmolLM3": Architecture(
        "smollm3", dict(_TIED, no_rope_layers=[1, 0, 1, 0]), _V["smollm3"], _SMOLLM3,
        _ASSISTANT + "<think>\n\n</think>\n"),
    "gpt-oss": Architecture(
        "gpt_oss", dict(_UNTIED, **_WINDOWS, head_dim=16, intermediate_size=32, num_local_experts=4,
                        num_experts_per_tok=2, rope_parameters=dict(_YARN, truncate=False)),
        _V["oss"], _OSS, "<|start|>assistant<|channel|>final<|message|>"),
    "Pythia": Architecture(
        "gpt_neox", dict(tiny._SMALL, tie_word_embeddings=False, rotary_pct=0.25, use_parallel_residual=True),
        _V["pythia"], None, ""),
    "GPT-2": Architecture(*tiny._CONFIGS["gpt2"], _V["gpt2"], None, ""),
}
# fmt: on

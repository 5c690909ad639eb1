"""Small Llamas whose weights are random, or are set so that they compute a known thing at a known layer."""

import re
from functools import cache

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

import mi_emotions as me
from mi_emotions.data import builtin

ANCHORS = {"planted": {"positive": ["glad"], "negative": ["sorry"]}}
DEPTH, D_MODEL, LENGTH = 16, 128, 7
BIAS, SCORE, CONTENT, GOOD, BAD = range(5)
CHANNELS, IDENTITY = slice(5, 5 + DEPTH), slice(5 + DEPTH, D_MODEL)
LARGE = 100.0
"""The value of the bias dimension, which makes every norm so nearly the same that normalising changes nothing."""


def _tokenizer(words):
    vocabulary = {word: at for at, word in enumerate(dict.fromkeys(["?", "glad", "sorry", *words]))}
    backend = Tokenizer(models.WordLevel(vocabulary, "?"))
    backend.normalizer, backend.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


def _llama(tokenizer, d_model, n_layers, d_mlp, **config):
    sizes = {"hidden_size": d_model, "num_hidden_layers": n_layers, "intermediate_size": d_mlp}
    ids = dict.fromkeys(["bos_token_id", "eos_token_id"])
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_attention_heads=1, **sizes, **ids, **config)
    return transformers.LlamaForCausalLM(config).requires_grad_(False)


@cache
def bundled_words():
    texts = [story.text for story in builtin.stories()] + [f"{t.good} {t.bad} {t.neutral}" for t in builtin.triples()]
    return _tokenizer(re.findall(r"\w+|[^\w\s]+", " ".join(texts).lower()))


def random_model(seed):
    torch.manual_seed(seed)
    return me.load(_llama(bundled_words(), 48, 4, 96, initializer_range=0.12), tokenizer=bundled_words())


def planted_model(
    seed,
    computed=(8, 8),
    copied=(12, 12),
    loudness=(1, -1),
    jitter=1,
    noise=0.2,
    count=36,
    hearing=1,
    in_words=False,
    gradual=1,
    restated=False,
):
    """A model and its triples. Pairs are for good news and bad.

    Each triple differs in one word. The MLP of block `computed` looks that word up and writes its pole, or with
    `in_words` the embedding holds it already. Attention in block `copied` carries it to the last token, where it moves
    the score by `loudness` times `hearing`. Each word's blocks vary by up to `jitter`, and its lookup is
    spread over `gradual` blocks. With `restated`, attention also writes the news back to the word itself."""
    random = np.random.default_rng(seed)
    torch.manual_seed(seed)
    fillers, content = [f"w{n}" for n in range(2000)], [[f"{pole}{n}" for pole in "gbn"] for n in range(count)]
    tokenizer = _tokenizer([*fillers, *(word for words in content for word in words), "end"])
    network = _llama(tokenizer, D_MODEL, DEPTH, 3 * count, head_dim=4, rope_theta=1e12)
    for name, weight in network.named_parameters():
        weight.fill_(LARGE / D_MODEL**0.5 if "norm" in name else 0)
    embedding, blocks = network.model.embed_tokens.weight, network.model.layers
    embedding[:, BIAS] = LARGE
    embedding[:, IDENTITY] = torch.nn.functional.normalize(torch.randn_like(embedding[:, IDENTITY]), dim=-1)
    anchors = tokenizer.convert_tokens_to_ids(["glad", "sorry"])
    embedding[anchors, SCORE] = torch.tensor([2.0, -2.0])
    network.lm_head.weight[:, SCORE].normal_(0, 0.02)
    network.lm_head.weight[anchors, SCORE] = torch.tensor([0.5, -0.5]) * hearing
    for layer, block in enumerate(blocks):
        block.self_attn.v_proj.weight[0, CHANNELS.start + layer] = 1
        block.self_attn.o_proj.weight[SCORE, 0] = LENGTH
        block.self_attn.q_proj.weight[1, CONTENT], block.self_attn.k_proj.weight[1, CONTENT] = (
            0 if restated else 10,
            -10,
        )
    for number, word in enumerate(word for words in content for word in words):
        token, pole = tokenizer.convert_tokens_to_ids(word), number % 3
        first, second = (layers[pole % 2] + random.integers(-jitter, jitter + 1) for layers in (computed, copied))
        first = int(np.clip(first, 0, DEPTH - 2))
        embedding[token, CONTENT], written = 1, torch.zeros(D_MODEL)
        written[CHANNELS.start + int(np.clip(second, first + 1, DEPTH - 1))] = (
            random.normal(0, noise) + (*loudness, 0)[pole]
        )
        if pole < 2:
            written[GOOD + pole] = abs(loudness[pole]) * random.normal(1, noise)
        if in_words:
            embedding[token] += written
            continue
        for mlp in (block.mlp for block in blocks[max(first + 1 - gradual, 0) : first + 1]):
            mlp.gate_proj.weight[number, IDENTITY] = 50 * embedding[token, IDENTITY]
            mlp.gate_proj.weight[number, BIAS] = -35 / LARGE
            mlp.up_proj.weight[number, BIAS] = 1 / (15 * LARGE)
            mlp.down_proj.weight[:, number] = written / gradual
    frames = ["{} {} {} {{}} {} {} end".format(*random.choice(fillers, 5)) for _ in content]
    triples = [
        {part: frame.format(word) for part, word in zip(("good", "bad", "neutral"), words, strict=True)}
        for frame, words in zip(frames, content, strict=True)
    ]
    return me.load(network, tokenizer=tokenizer), triples

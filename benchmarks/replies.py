"""Greedy replies that end at their own lengths, each steered with its own strength.

Continuous batching and llama.cpp cannot give each row a strength, so they have an easier task: one strength or none,
and each row cut at the length of ours.
"""

import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import takewhile
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import ContinuousBatchingConfig, GenerationConfig

import mi_emotions as me
from benchmarks.llama import llama_server, write_llama
from benchmarks.timing import KERNEL, networks, race
from mi_emotions.data import builtin
from mi_emotions.models.generation import Request

STRENGTHS, STEPS = (-2, -1, 1, 2), 96


class Work:
    def __init__(self, model, prompts, steps):
        self.model, self.steps, self.layer = model, steps, 3 * model.n_layers // 4
        self.direction = model.mean_difference("What a wonderful day!", "Everything is ruined.", self.layer) * (1 / 3)
        self.rows = [(prompt, strength) for prompt in model.prompts(prompts) for strength in STRENGTHS]

    def ours(self):
        requests = [
            Request(prompt, 0, self.model.steering_edits(self.direction, strength)) for prompt, strength in self.rows
        ]
        return self.model.replies(requests, self.steps, 0)

    def generate(self, network):
        model, rows = self.model, [torch.tensor(prompt.ids, device=self.model.device) for prompt, _ in self.rows]
        ids, mask = (pad_sequence(x, True, padding_side="left") for x in (rows, [*map(torch.ones_like, rows)]))
        pushes = torch.stack([strength * self.direction.step for _, strength in self.rows]).to(model.device)

        def steer(_, args):
            args[0][:, -1] += pushes

        with network.model.layers[self.layer].register_forward_pre_hook(steer):
            made = network.generate(
                ids, attention_mask=mask, max_new_tokens=self.steps, do_sample=False, eos_token_id=[*model.stops]
            )
        return [[*takewhile(lambda token: token not in model.stops, row)] for row in made[:, ids.shape[1] :].tolist()]

    def continuous(self, network, lengths):
        cache = ContinuousBatchingConfig(page_size=16, num_blocks=16 * len(lengths), max_batch_tokens=256)
        settings = GenerationConfig(do_sample=False, eos_token_id=-1, max_new_tokens=self.steps)
        with network.continuous_batching_context_manager(settings, continuous_batching_config=cache) as manager:
            for (prompt, _), length in zip(self.rows, lengths, strict=True):
                manager.add_request(list(prompt.ids), max_new_tokens=length)
            made = [len(manager.get_result(timeout=600).generated_tokens) for _ in lengths]
        assert sorted(made) == sorted(lengths)

    def llama_cpp(self, ask, lengths):
        def reply(row, length):
            greedy = {"samplers": ["top_k"], "top_k": 1, "ignore_eos": True, "cache_prompt": False}
            assert ask({"prompt": row[0].ids, "n_predict": length} | greedy)["tokens_predicted"] == length

        with ThreadPoolExecutor(len(lengths)) as pool:
            list(pool.map(reply, self.rows, lengths))


def _parted(ours, theirs):
    return sum(mine != other for mine, other in zip(ours, theirs, strict=True)) / len(ours)


def require_agreement(model_in_float32):
    """In 16 bits rounding alone parts some replies, so they must agree here."""
    work = Work(model_in_float32, builtin.story_prompts()[:2], 8)
    if _parted(work.ours(), work.generate(model_in_float32.network)):
        raise SystemExit("Our steered tokens differ from those of transformers in float32.")


def mixed_lengths(model):
    brief = model.prompts(builtin.neutral_prompts()[:6], me.Study().system_prompt)
    work = Work(model, [*brief, *builtin.story_prompts()[:4]], STEPS)
    lengths = [min(len(reply) + 1, STEPS) for reply in work.ours()]
    peers = {f"transformers, one batch{how}": partial(work.generate, one) for how, one in networks(model).items()}
    peers[f"transformers, continuous batching{KERNEL}"] = partial(work.continuous, networks(model)[KERNEL], lengths)
    with ExitStack() as stack:
        if shutil.which("llama-server") and model.network.config.model_type == "llama":
            weights, vector = (Path(stack.enter_context(tempfile.TemporaryDirectory()), "a.gguf") for _ in range(2))
            write_llama(model.network, weights)
            me.export(model, work.direction, vector)
            slots = ["--kv-unified", "-np", len(lengths), "-c", 256 * len(lengths), "--threads-http", len(lengths) + 2]
            ask = stack.enter_context(llama_server(weights, vector, *slots, "-t", torch.get_num_threads()))
            peers["llama.cpp"] = partial(work.llama_cpp, ask, lengths)
        else:
            print("llama.cpp is left out: it needs llama-server on the PATH, and a model of Llama's architecture.")
        row = race(work.ours, peers, _parted)
    sizes = f"{len(lengths)} of {min(lengths)} to {max(lengths)} tokens, {sum(lengths) / len(lengths):.0f} on average"
    return row | {"work": f"Steered replies: {sizes}"}

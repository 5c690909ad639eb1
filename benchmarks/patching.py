"""Patching, in float32: the last-token sweep and the layer × position grid."""

import copy
from functools import partial

import pandas as pd
import torch
from transformer_lens import patching as lens_patching
from transformers import DynamicCache

import mi_emotions as me
from benchmarks.timing import bridges, largest_difference, networks, race
from mi_emotions.data import builtin
from mi_emotions.models import patching

STUDY = me.Study()


class Work:
    def __init__(self, model, triples):
        self.model = model
        self.metric = me.valence_score(model.chat, *STUDY.anchor_words()["default"])
        self.triples = [model.prompts([t.good, t.bad, t.neutral], STUDY.system_prompt) for t in triples]
        self.clean = [prompt for triple in self.triples for prompt in triple[:2]]
        self.corrupted = [triple[2] for triple in self.triples for _ in range(2)]

    def ids(self, prompt):
        return torch.tensor([prompt.ids], device=self.model.device)

    def score(self, logits):
        return self.metric.function(logits[:, -1, list(self.metric.tokens)])

    def ours(self):
        return self.model.patch(self.clean, self.corrupted, self.metric).effects

    def cached_loop(self, network):
        """The system prompt is cached once. Each triple's patched runs are one batch of single tokens on the neutral
        prompt's cache, and only the anchors' rows of the unembedding are used."""
        backbone, layers = network.model, self.model.n_layers
        head = network.lm_head.weight[list(self.metric.tokens)]
        shared, system, effects = self.clean[0].start - 1, DynamicCache(), []
        backbone(self.ids(self.clean[0])[:, :shared], past_key_values=system)
        for *cleans, neutral in self.triples:
            runs = [
                backbone(self.ids(p)[:, shared:], past_key_values=copy.deepcopy(system), output_hidden_states=True)
                for p in cleans
            ]
            given = [torch.cat([run.hidden_states[layer][:, -1] for run in runs]) for layer in range(layers)]
            cache = backbone(self.ids(neutral)[:, shared:-1], past_key_values=copy.deepcopy(system)).past_key_values
            cache.batch_repeat_interleave(2 * layers + 1)

            def patch(layer, h, given=given):
                h[[layer, layers + layer], 0] = given[layer]

            hooks = [
                block.register_forward_pre_hook(lambda _, args, at=at: patch(at, args[0]))
                for at, block in enumerate(backbone.layers)
            ]
            final = backbone(
                self.ids(neutral)[:, -1:].expand(2 * layers + 1, 1), past_key_values=cache
            ).last_hidden_state
            for hook in hooks:
                hook.remove()
            scores = self.metric.function(final[:, 0] @ head.T)
            effects.append((scores[:-1] - scores[-1]).view(2, layers))
        return torch.cat(effects)


def last_token(model):
    work = Work(model, builtin.triples()[:12])
    peers = {f"A key-value-cache loop{how}": partial(work.cached_loop, one) for how, one in networks(model).items()}
    return race(work.ours, peers, largest_difference, 1e-3) | {"work": "Last-token sweep: 12 triples, every layer"}


def grid(model):
    """`transformer_lens.patching` needs equal lengths. Neither side patches the prefix that the prompts share."""
    work = Work(model, builtin.triples())
    clean, corrupted = next((a, b) for a, b in zip(work.clean, work.corrupted, strict=True) if len(a.ids) == len(b.ids))
    layers, first = [model.n_layers * n // 8 for n in (1, 3, 5, 7)], patching.first_patchable(clean.ids, corrupted.ids)
    cells = pd.DataFrame([(at, pos) for at in layers for pos in range(first, len(clean.ids))], columns=["layer", "pos"])

    def theirs(bridge):
        _, cache = bridge.run_with_cache(work.ids(clean), names_filter=lambda name: "resid_pre" in name)
        scores = lens_patching.get_act_patch_resid_pre(
            bridge, work.ids(corrupted), cache, lambda x: work.score(x)[0], index_axis_names=None, index_df=cells
        )
        return scores.view(len(layers), -1) - work.score(bridge(work.ids(corrupted)))

    def ours():
        return model.patch([clean], [corrupted], work.metric, "each", layers).effects[0, :, first:]

    peers = {f"`transformer_lens.patching`{how}": partial(theirs, one) for how, one in bridges(model).items()}
    return race(ours, peers, largest_difference, 1e-3) | {"work": f"Grid: {len(cells)} cells of one pair, at 4 layers"}

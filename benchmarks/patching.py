"""Patching, in float32: the last-token sweep and the layer × position grid."""

import copy

import pandas as pd
import torch
from nnsight import NNsight
from transformer_lens import patching as lens_patching
from transformers import DynamicCache

import mi_emotions as me
from benchmarks.timing import flops_per_row_and_layer, peak_flops, race, within
from mi_emotions.data import builtin
from mi_emotions.models import lens, packing, patching
from mi_emotions.models.directions import hook_name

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

    def transformer_lens(self):
        hooked, effects = self.model.lens, []
        for *cleans, neutral in self.triples:
            before = self.score(hooked(self.ids(neutral)))
            for clean in cleans:
                _, cache = hooked.run_with_cache(self.ids(clean), names_filter=lambda name: "resid_pre" in name)
                for name in map(hook_name, range(self.model.n_layers)):

                    def patch(h, hook, given=cache[name]):
                        return torch.cat([h[:, :-1], given[:, -1:]], dim=1)

                    effects.append(
                        self.score(hooked.run_with_hooks(self.ids(neutral), fwd_hooks=[(name, patch)])) - before
                    )
        return torch.cat(effects).view(-1, self.model.n_layers)

    def nnsight(self):
        """All layers of a pair in one batched trace, which is quicker than a trace a layer."""
        traced, layers, effects = NNsight(lens.sharing_weights(self.model.network)), self.model.n_layers, []
        for clean, neutral in zip(self.clean, self.corrupted, strict=True):
            given = []
            with traced.trace(self.ids(clean), logits_to_keep=1, use_cache=False):
                for block in traced.model.layers:
                    given.append(block.input[0, -1].clone())
            with traced.trace(self.ids(neutral).expand(layers + 1, -1), logits_to_keep=1, use_cache=False):
                for layer, block in enumerate(traced.model.layers):
                    block.input[layer, -1] = given[layer]
                logits = traced.output.logits.save()
            scores = self.score(logits)
            effects.append(scores[:-1] - scores[-1])
        return torch.stack(effects)

    def expert(self):
        """The system prompt is cached once. Each triple's patched runs are one batch of single tokens on the neutral
        prompt's cache, and only the anchors' rows of the unembedding are used."""
        backbone, layers = self.model.network.model, self.model.n_layers
        head = self.model.network.lm_head.weight[list(self.metric.tokens)]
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
    work = Work(model, builtin.triples()[:3])
    peers = {"transformer_lens": work.transformer_lens, "nnsight": work.nnsight}
    return race(work.ours, peers, within(1e-3), model.device) | {"work": "3 triples, both conditions, every layer"}


def last_token_expert(model):
    work = Work(model, builtin.triples()[:18])
    row = race(work.ours, {"kv_cache_loop": work.expert}, within(1e-3), model.device)
    share = _row_layers(work) * flops_per_row_and_layer(model) / row["seconds"] / peak_flops(model.dtype, model.device)
    return row | {"work": "18 triples, both conditions, every layer", "share_of_peak": share}


def _row_layers(work):
    """How many rows pass through how many layers in the packs of the sweep."""
    counted = []

    class Counter:
        def score(self, groups, metric):
            packs = packing.pack_branches(groups, work.model.fast.pack_rows)
            counted.extend(work.model.n_layers - max(row.born, 0) for pack in packs for row in pack.rows)
            return torch.zeros(sum(map(len, groups)))

    pairs = [(clean.ids, corrupted.ids) for clean, corrupted in zip(work.clean, work.corrupted, strict=True)]
    patching.sweep(Counter(), pairs, range(work.model.n_layers), work.metric, "last")
    return sum(counted)


def grid(model):
    """`transformer_lens.patching` needs equal lengths, and takes minutes for one pair, so four layers are run."""
    work = Work(model, builtin.triples())
    clean, corrupted = next((a, b) for a, b in zip(work.clean, work.corrupted, strict=True) if len(a.ids) == len(b.ids))
    layers = [model.n_layers * eighth // 8 for eighth in (1, 3, 5, 7)]
    cells = pd.DataFrame([(layer, at) for layer in layers for at in range(len(clean.ids))], columns=["layer", "pos"])

    def theirs():
        _, cache = model.lens.run_with_cache(work.ids(clean), names_filter=lambda name: "resid_pre" in name)
        scores = lens_patching.get_act_patch_resid_pre(
            model.lens,
            work.ids(corrupted),
            cache,
            lambda logits: work.score(logits)[0],
            index_axis_names=None,
            index_df=cells,
        )
        return scores.view(len(layers), -1) - work.score(model.lens(work.ids(corrupted)))

    def ours():
        return model.patch([clean], [corrupted], work.metric, "each", layers).effects[0]

    row = race(ours, {"transformer_lens.patching": theirs}, within(1e-3), model.device)
    return row | {"work": f"one pair of {len(clean.ids)} tokens, every position, layers {layers}"}

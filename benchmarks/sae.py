"""Trainer against trainer on a layer's real tokens: the time until each reaches the same held-out loss.

The bar is the lowest loss that either peer reaches in `EPOCHS` passes, plus `SLACK`. The peers get tokens that are
already scaled and in memory, and their clocks stop while they are graded. Ours reads its shards, grades itself and
writes a checkpoint after every pass, as it does for users.
"""

import tempfile
from contextlib import nullcontext
from pathlib import Path
from time import perf_counter

import sparsify
import torch
from sae_lens import TopKTrainingSAE, TopKTrainingSAEConfig
from sae_lens.config import SAETrainerConfig
from sae_lens.training.sae_trainer import SAETrainer
from transformers import LlamaConfig, LlamaModel

import mi_emotions as me
from benchmarks import timing
from mi_emotions import progress
from mi_emotions.data import builtin
from mi_emotions.experiments.sae.run import StoryTokens
from mi_emotions.framework.settings import study_layer_of
from mi_emotions.materials.stories import story_set
from mi_emotions.sae import training
from mi_emotions.sae.tokens import Moments

EPOCHS, SLACK, SETTINGS = 10, 1.05, me.Study().sae
RATES = {"ours": 3e-3, "sae_lens": 3e-3, "sparsify": 1e-2}
"""For each side, the best of 1e-3, 3e-3 and 1e-2 on SmolLM2-135M."""


class Curve(list):
    """Seconds of training, and the held-out loss after them."""

    def __init__(self, held_out):
        self.held_out, self.start = held_out, perf_counter()

    @torch.no_grad()
    def mark(self, reconstruct):
        now = perf_counter()
        self.append((now - self.start, float((reconstruct(self.held_out) - self.held_out).square().mean())))
        self.start += perf_counter() - now


class Task:
    def __init__(self, model):
        self.store, self.device, self.width = me.Store(), model.device, 2 * model.d_model
        corpus = story_set(builtin.stories(), list(builtin.TOPICS))
        self.parts = StoryTokens(model, corpus, study_layer_of(None, model.n_layers), self.store).parts
        self.moments = Moments.of(self.parts["train"])
        scale = training.Scaler(self.moments, True)
        self.x, self.held_out = (scale(torch.cat([*self.parts[at]])).to(self.device) for at in ("train", "validation"))
        self.steps, generator = len(self.x) // SETTINGS.batch, torch.Generator().manual_seed(0)
        orders = [torch.randperm(len(self.x), generator=generator) for _ in range(EPOCHS)]
        self.batches = torch.cat([order[: self.steps * SETTINGS.batch] for order in orders]).view(-1, SETTINGS.batch)

    def ours(self):
        recipe = training.Recipe(self.width, SETTINGS.k, RATES["ours"], EPOCHS, EPOCHS, SETTINGS.batch, True, 0)
        times, start = [], perf_counter()
        listening = progress.LISTENER.set(lambda *_: times.append(perf_counter() - start))
        with tempfile.TemporaryDirectory() as scratch:
            given = self.parts["train"], self.parts["validation"], self.moments
            trained = training.train(*given, recipe, Path(scratch, "checkpoint"), self.device)
        progress.LISTENER.reset(listening)
        return list(zip([*times[1:], perf_counter() - start], trained.history.validation_loss.tolist(), strict=True))

    @torch.enable_grad()
    def sae_lens(self):
        torch.manual_seed(0)
        curve, device, rate = Curve(self.held_out), str(self.device), RATES["sae_lens"]
        sae = TopKTrainingSAE(TopKTrainingSAEConfig(self.x.shape[1], self.width, k=SETTINGS.k, device=device))

        def batches():
            for step, rows in enumerate(self.batches):
                if step and step % self.steps == 0:
                    curve.mark(sae)
                yield self.x[rows]

        settings = SAETrainerConfig(self.batches.numel(), SETTINGS.batch, lr=rate, lr_end=rate, device=device)
        SAETrainer(settings, sae, batches()).fit()
        curve.mark(sae)
        return curve

    @torch.enable_grad()
    def sparsify(self):
        """It trains on a model's activations, so it gets a model with no blocks whose embeddings are the tokens."""
        shape = {"vocab_size": len(self.x), "hidden_size": self.x.shape[1], "num_attention_heads": 1}
        table = LlamaModel(LlamaConfig(**shape, num_hidden_layers=0)).to(self.device)
        table.embed_tokens.weight.data, table.norm = self.x, torch.nn.Identity()
        curve = Curve(self.held_out)

        def mark(*_, last=False):
            if last or (trainer.global_step and trainer.global_step % self.steps == 0):
                curve.mark(lambda x: trainer.saes["embed_tokens"](x).sae_out)

        with tempfile.TemporaryDirectory() as scratch:
            settings = sparsify.TrainConfig(
                sparsify.SaeConfig(num_latents=self.width, k=SETTINGS.k), batch_size=1, hookpoints=["embed_tokens"],
                optimizer="adam", lr=RATES["sparsify"], lr_warmup_steps=0, log_to_wandb=False, save_dir=scratch,
            )  # fmt: skip
            trainer = sparsify.Trainer(settings, [{"input_ids": rows} for rows in self.batches], table)
            table.register_forward_pre_hook(mark)
            trainer.fit()
        torch.set_float32_matmul_precision("highest")
        mark(last=True)
        return curve


def to_equal_loss(model):
    task, curves = Task(model), {}
    for _ in range(timing.REPEATS):
        curves.setdefault(timing.OURS, []).append(task.ours())
        for name, train in (("SAELens", task.sae_lens), ("sparsify", task.sparsify)):
            with timing.our_products() if model.device.type == "cpu" else nullcontext():
                curves.setdefault(name + timing.KERNEL, []).append(train())
    lowest = {name: min(loss for _, loss in runs[0]) for name, runs in curves.items()}
    bar = SLACK * min(loss for name, loss in lowest.items() if name != timing.OURS)
    seconds = {
        name: min((time for run in runs for time, loss in run if loss <= bar), default=None)
        for name, runs in curves.items()
    }
    work = f"SAE to a held-out loss of {bar:.2f}: {len(task.x):,} tokens, {task.width:,} latents"
    return timing.ranked(seconds) | {"work": work, "dtype": "float32", "lowest_losses": lowest}

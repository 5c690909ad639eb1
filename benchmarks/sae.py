"""SAE training steps at the circumplex study's size, on data made from sparse directions."""

import torch
from sae_lens import TopKTrainingSAE, TopKTrainingSAEConfig
from sae_lens.config import SAETrainerConfig
from sae_lens.training.sae_trainer import SAETrainer

from benchmarks.timing import race
from mi_emotions.sae.topk import TopK
from mi_emotions.sae.training import first_directions

WIDTH, LATENTS, K, BATCH, STEPS, RATE = 1152, 2304, 32, 512, 100, 3e-4


def training(device):
    torch.manual_seed(0)
    directions, shape = torch.randn(3000, WIDTH), (BATCH * (STEPS + 4), 20)
    chosen = torch.multinomial(1 / torch.arange(10.0, 3010), shape[0] * shape[1], replacement=True).view(shape)
    data = torch.nn.functional.embedding_bag(chosen, directions, per_sample_weights=torch.rand(shape), mode="sum")
    data = ((data - data.mean(0)) / data.std()).to(device)
    batches, held_out = data[: BATCH * STEPS].split(BATCH), data[BATCH * STEPS :]

    def ours():
        sae = TopK(first_directions(iter(batches), LATENTS, seed=0), K)
        optimizer = sae.optimizer(RATE)
        for x in batches:
            sae.step(x, optimizer)
        return float(sae.error(held_out).square().mean())

    @torch.enable_grad()
    def theirs(sparse):
        sae = TopKTrainingSAE(
            TopKTrainingSAEConfig(WIDTH, LATENTS, k=K, use_sparse_activations=sparse, device=str(device))
        )
        SAETrainer(
            SAETrainerConfig(BATCH * STEPS, BATCH, lr=RATE, lr_end=RATE, device=str(device)), sae, iter(batches)
        ).fit()
        return float((sae(held_out) - held_out).detach().square().mean())

    peers = {"sae_lens": lambda: theirs(False), "sae_lens, sparse activations": lambda: theirs(True)}
    row = race(ours, peers, lambda own, other: (own / other, own <= other), device)
    return row | {"work": f"{STEPS} steps of {BATCH} tokens; `difference` is our held-out loss over the peer's"}

"""One training step of a top-k autoencoder that touches only the k active latents of each token.

The loss is SAELens's: the squared error of `topk((x − b_dec)·W_enc + b_enc)·W_dec + b_dec`, summed over dimensions
and averaged over tokens. Of the six dense matrix products in its forward and backward pass only the encoder's is
needed. Decoding sums k rows of `W_dec` for each token, and each weight's gradient sums, for each latent, over the
tokens where it fired. All are `embedding_bag`s, at k / width of the cost.
"""

import math

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, normalize

from mi_emotions.models.backend import Activations
from mi_emotions.models.hardware import linear


def largest(x: Float[Tensor, "token latent"], k: int) -> tuple[Float[Tensor, "token k"], Int[Tensor, "token k"]]:
    """`topk` in no order. The k largest lie in the k groups whose maxima are largest, and on a CPU it takes under half
    the time to search only those."""
    size = math.gcd(x.shape[1], 8)
    if not x.is_cpu or size == 1 or (groups := x.shape[1] // size) < 2 * k:
        return x.topk(k, sorted=False)
    best = x.unflatten(1, (size, groups)).amax(1).topk(k, sorted=False).indices
    members = (best[:, None] + groups * torch.arange(size)[:, None]).flatten(1)
    values, at = x.gather(1, members).topk(k, sorted=False)
    return values, members.gather(1, at)


class TopK(nn.Module):
    def __init__(self, directions: Float[Tensor, "latent d_model"], k: int) -> None:
        super().__init__()
        self.k = k
        unit = normalize(directions, dim=-1)
        self.encoder = nn.Parameter(unit / k**0.5, requires_grad=False)  # k overlapping latents would overshoot
        self.decoder = nn.Parameter(unit, requires_grad=False)
        self.encoder_bias = nn.Parameter(unit.new_zeros(len(unit)), requires_grad=False)
        self.decoder_bias = nn.Parameter(unit.new_zeros(unit.shape[1]), requires_grad=False)

    def encode(self, centred: Activations) -> tuple[Float[Tensor, "token k"], Int[Tensor, "token k"]]:
        values, latents = largest(linear(centred, self.encoder, self.encoder_bias), self.k)
        return values.relu(), latents

    def error(self, x: Activations) -> Activations:
        centred = x - self.decoder_bias
        values, latents = self.encode(centred)
        return embedding_bag(latents, self.decoder, per_sample_weights=values, mode="sum") - centred

    def backward(self, x: Activations) -> tuple[Float[Tensor, ""], Float[Tensor, " latent"]]:
        """Set every gradient. Returns the loss, and each latent's summed activation."""
        centred = x - self.decoder_bias
        values, latents = self.encode(centred)
        with torch.enable_grad():
            decoded = embedding_bag(latents, self.decoder, per_sample_weights=values.requires_grad_(), mode="sum")
        error = decoded.detach() - centred
        d_decoded = error * (2 / len(x))
        (d_values,) = torch.autograd.grad(decoded, values, d_decoded)
        values = values.detach()
        d_values = d_values * (values > 0)

        by_latent, order = latents.flatten().sort(stable=True)
        starts = torch.searchsorted(by_latent, torch.arange(len(self.decoder), device=x.device))
        tokens = order // self.k

        def per_latent(rows: Tensor, weights: Float[Tensor, "token k"]) -> Tensor:
            return embedding_bag(tokens, rows, starts, per_sample_weights=weights.flatten()[order], mode="sum")

        ones = x.new_ones(len(x), 1)
        d_bias = per_latent(ones, d_values)[:, 0]
        self.decoder.grad = per_latent(d_decoded, values)
        self.encoder.grad = per_latent(centred, d_values)
        self.encoder_bias.grad = d_bias
        self.decoder_bias.grad = d_decoded.sum(0) - d_bias @ self.encoder
        return error.square().sum() / len(x), per_latent(ones, values)[:, 0]

    def optimizer(self, rate: float) -> torch.optim.Adam:
        return torch.optim.Adam(self.parameters(), lr=rate, fused=True)

    def step(self, x: Activations, optimizer: torch.optim.Adam) -> tuple[Float[Tensor, ""], Float[Tensor, " latent"]]:
        measured = self.backward(x)
        optimizer.step()
        self.decoder.div_(self.decoder.norm(dim=-1, keepdim=True).clamp(min=1e-12))
        return measured

    def revive(self, dead: Int[Tensor, " dead"], x: Activations) -> None:
        """Point dead latents at what is missed in the tokens that are reconstructed worst."""
        missed = -self.error(x)
        worst = missed.norm(dim=-1).topk(min(len(dead), len(x))).indices
        dead = dead[: len(worst)]
        self.decoder[dead] = normalize(missed[worst], dim=-1)
        self.encoder[dead] = self.decoder[dead] * self.encoder.norm(dim=-1).median()
        self.encoder_bias[dead] = 0

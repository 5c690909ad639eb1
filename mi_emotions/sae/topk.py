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

GROUP_SIZE = 8
"""The most latents that `largest` puts in one group."""


def largest(x: Float[Tensor, "token latent"], k: int) -> tuple[Float[Tensor, "token k"], Int[Tensor, "token k"]]:
    """Return each token's k largest values and their latents, in no order, as `topk` does.

    The k largest lie in the k groups whose maxima are largest, and on a CPU it takes under half the time to search only
    those.
    """
    n_latents = x.shape[1]
    group_size = math.gcd(n_latents, GROUP_SIZE)
    n_groups = n_latents // group_size
    if not x.is_cpu or group_size == 1 or n_groups < 2 * k:
        return x.topk(k, sorted=False)

    # Group g holds the latents g, g + n_groups, g + 2 * n_groups and so on.
    group_maxima = x.unflatten(1, (group_size, n_groups)).amax(1)
    best_groups = group_maxima.topk(k, sorted=False).indices
    offsets = n_groups * torch.arange(group_size)[:, None]
    candidates = (best_groups[:, None] + offsets).flatten(1)
    values, chosen = x.gather(1, candidates).topk(k, sorted=False)
    return values, candidates.gather(1, chosen)


class TopK(nn.Module):
    """A top-k autoencoder in training, which sets its own gradients. Its latents start along `directions`."""

    def __init__(self, directions: Float[Tensor, "latent d_model"], k: int) -> None:
        super().__init__()
        self.k = k
        unit = normalize(directions, dim=-1)
        n_latents, d_model = unit.shape
        self.encoder = nn.Parameter(unit / k**0.5, requires_grad=False)  # k overlapping latents would overshoot
        self.decoder = nn.Parameter(unit, requires_grad=False)
        self.encoder_bias = nn.Parameter(unit.new_zeros(n_latents), requires_grad=False)
        self.decoder_bias = nn.Parameter(unit.new_zeros(d_model), requires_grad=False)

    def encode(self, centred: Activations) -> tuple[Float[Tensor, "token k"], Int[Tensor, "token k"]]:
        """Return the values and indices of each token's top k latents, from activations less the decoder's bias."""
        values, latents = largest(linear(centred, self.encoder, self.encoder_bias), self.k)
        return values.relu(), latents

    def error(self, x: Activations) -> Activations:
        """Return each token's reconstruction less the token itself."""
        centred = x - self.decoder_bias
        values, latents = self.encode(centred)
        return embedding_bag(latents, self.decoder, per_sample_weights=values, mode="sum") - centred

    def backward(self, x: Activations) -> tuple[Float[Tensor, ""], Float[Tensor, " latent"]]:
        """Set every parameter's gradient on a batch, and return the loss and each latent's summed activation.

        A name that begins with `d_` is the gradient of the loss with respect to that quantity.
        """
        n_tokens = len(x)
        centred = x - self.decoder_bias
        values, latents = self.encode(centred)
        with torch.enable_grad():
            decoded = embedding_bag(latents, self.decoder, per_sample_weights=values.requires_grad_(), mode="sum")
        error = decoded.detach() - centred
        d_decoded = error * (2 / n_tokens)
        (d_values,) = torch.autograd.grad(decoded, values, d_decoded)
        values = values.detach()
        d_values = d_values * (values > 0)  # back through the ReLU

        # Sort the (token, latent) pairs by latent, so that each latent's tokens form one bag.
        sorted_latents, order = latents.flatten().sort(stable=True)
        bag_starts = torch.searchsorted(sorted_latents, torch.arange(len(self.decoder), device=x.device))
        tokens = order // self.k

        def sum_by_latent(
            rows: Float[Tensor, "token width"], weights: Float[Tensor, "token k"]
        ) -> Float[Tensor, "latent width"]:
            """Return, for each latent, the weighted sum of the rows of the tokens that have it in their top k."""
            return embedding_bag(tokens, rows, bag_starts, per_sample_weights=weights.flatten()[order], mode="sum")

        ones = x.new_ones(n_tokens, 1)
        d_encoder_bias = sum_by_latent(ones, d_values)[:, 0]
        self.decoder.grad = sum_by_latent(d_decoded, values)
        self.encoder.grad = sum_by_latent(centred, d_values)
        self.encoder_bias.grad = d_encoder_bias
        self.decoder_bias.grad = d_decoded.sum(0) - d_encoder_bias @ self.encoder

        loss = error.square().sum() / n_tokens
        activity = sum_by_latent(ones, values)[:, 0]
        return loss, activity

    def optimizer(self, rate: float) -> torch.optim.Adam:
        return torch.optim.Adam(self.parameters(), lr=rate, fused=True)

    def step(self, x: Activations, optimizer: torch.optim.Adam) -> tuple[Float[Tensor, ""], Float[Tensor, " latent"]]:
        """Train on one batch and bring the decoder's rows back to unit length. Return what `backward` returns."""
        loss, activity = self.backward(x)
        optimizer.step()
        self.decoder.div_(self.decoder.norm(dim=-1, keepdim=True).clamp(min=1e-12))
        return loss, activity

    def revive(self, dead: Int[Tensor, " dead"], x: Activations) -> None:
        """Point dead latents at what is missed in the tokens that are reconstructed worst, one token for each."""
        missed = -self.error(x)
        n_revived = min(len(dead), len(x))
        worst_tokens = missed.norm(dim=-1).topk(n_revived).indices
        revived = dead[:n_revived]
        self.decoder[revived] = normalize(missed[worst_tokens], dim=-1)
        self.encoder[revived] = self.decoder[revived] * self.encoder.norm(dim=-1).median()
        self.encoder_bias[revived] = 0

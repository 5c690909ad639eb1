"""Hashes of a model's weights: an exact one to notice any edit, and fingerprints that hold in any dtype."""

from collections.abc import Iterable
from typing import Any

import torch
import xxhash
from jaxtyping import Int
from torch import Tensor, nn

from mi_emotions.files import digest, tensor_digest

CHUNK = 1 << 22
"""A large weight is converted this many numbers at a time, so that no second copy of it is made."""
FOLD = 1024
SAMPLE_SIZE = 1024


def exact_digest(tensor: Tensor) -> list[str]:
    """A hash that changes with any bit of the tensor. Only a thousandth of it leaves a GPU for that."""
    return [str(tensor.dtype), tensor_digest(tensor if tensor.is_cpu else folded(tensor))]


def folded(tensor: Tensor) -> Int[Tensor, " block"]:
    """One checksum for each block of the tensor's bytes: the sum of its words, each times its own odd number."""
    raw = tensor.detach().contiguous().flatten().view(torch.uint8)
    multipliers = (torch.randint(1 << 31, (FOLD,), generator=torch.Generator().manual_seed(0)) | 1).to(raw.device)
    checksums = []
    for chunk in raw.split(16 * CHUNK):
        padded = torch.cat([chunk, chunk.new_zeros(-len(chunk) % (4 * FOLD))])
        words = padded.view(torch.int32).reshape(-1, FOLD)
        checksums.append((words.long() * multipliers).sum(1))
    return torch.cat(checksums)


def fingerprint(network: nn.Module) -> str:
    """A hash of every weight, rounded to bfloat16, and of the state of any adapter. Names and order do not count."""
    weights = {_rounded_digest(weight) for weight in network.parameters()}
    adapters = {_adapter_state(module) for module in network.modules() if hasattr(module, "adapter_layer_names")}
    return digest(sorted(weights), sorted(adapters))


def sample_fingerprint(weights: Iterable[Tensor]) -> str:
    """The fingerprint by which formats 1 and 2 know their model."""
    samples = (weight.flatten()[:: max(1, weight.numel() // SAMPLE_SIZE)] for weight in weights)
    return digest(sorted({tensor_digest(sample.bfloat16()) for sample in samples}))


def _rounded_digest(weight: Tensor) -> str:
    state = xxhash.xxh3_64()
    for chunk in weight.flatten().detach().split(CHUNK):
        state.update(chunk.bfloat16().cpu().view(torch.uint8).numpy().data)
    return state.hexdigest()


def _adapter_state(layer: Any) -> str:
    """Which of a PEFT layer's adapters are on, and how strongly."""
    return str((layer.disable_adapters, list(layer.active_adapters), getattr(layer, "scaling", None)))

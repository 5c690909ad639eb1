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
"""The number of 32-bit words that `folded` turns into one checksum."""
WORD_BYTES = 4
SAMPLE_SIZE = 1024
"""About how many numbers of each weight `sample_fingerprint` reads."""


def exact_digest(tensor: Tensor) -> list[str]:
    """Return a tensor's dtype and a hash that changes with any of its bits. Only a thousandth of it leaves a GPU."""
    hashed = tensor if tensor.is_cpu else folded(tensor)
    return [str(tensor.dtype), tensor_digest(hashed)]


def folded(tensor: Tensor) -> Int[Tensor, " block"]:
    """Return one checksum for each block of the tensor's bytes: the sum of its words, each times its own odd number."""
    raw_bytes = tensor.detach().contiguous().flatten().view(torch.uint8)
    random_numbers = torch.randint(1 << 31, (FOLD,), generator=torch.Generator().manual_seed(0))
    odd_multipliers = (random_numbers | 1).to(raw_bytes.device)
    block_bytes = WORD_BYTES * FOLD
    checksums = []
    for chunk in raw_bytes.split(16 * CHUNK):
        padded = torch.cat([chunk, chunk.new_zeros(-len(chunk) % block_bytes)])
        words = padded.view(torch.int32).reshape(-1, FOLD)
        checksums.append((words.long() * odd_multipliers).sum(1))
    return torch.cat(checksums)


def fingerprint(network: nn.Module) -> str:
    """Return a hash of every weight, rounded to bfloat16, and of any adapter's state. Names and order do not count."""
    weights = {_rounded_digest(weight) for weight in network.parameters()}
    adapters = {_adapter_state(module) for module in network.modules() if hasattr(module, "adapter_layer_names")}
    return digest(sorted(weights), sorted(adapters))


def sample_fingerprint(weights: Iterable[Tensor]) -> str:
    """Return a hash of a sample of each weight. It is the fingerprint that files of formats 1 and 2 hold."""
    digests = set()
    for weight in weights:
        stride = max(1, weight.numel() // SAMPLE_SIZE)
        sample = weight.flatten()[::stride]
        digests.add(tensor_digest(sample.bfloat16()))
    return digest(sorted(digests))


def _rounded_digest(weight: Tensor) -> str:
    state = xxhash.xxh3_64()
    for chunk in weight.flatten().detach().split(CHUNK):
        state.update(chunk.bfloat16().cpu().view(torch.uint8).numpy().data)
    return state.hexdigest()


def _adapter_state(layer: Any) -> str:
    """Return a text that says which of a PEFT layer's adapters are on, and how strongly."""
    return str((layer.disable_adapters, list(layer.active_adapters), getattr(layer, "scaling", None)))

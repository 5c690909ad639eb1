"""Every use of torch's private names. If a release of torch drops one, the work is slower but still right."""

from typing import Any

import torch
from torch import nn

onednn_linear = getattr(torch.ops.mkldnn, "_linear_pointwise", None)
onednn_layout = getattr(torch.ops.mkldnn, "_reorder_linear_weight", None)
flash_attention_on_cpu = getattr(torch.ops.aten, "_scaled_dot_product_flash_attention_for_cpu", None)
"""Unlike the public function, this also returns the logarithm of each query's softmax denominator."""


def cpu_has_bfloat16() -> bool:
    is_supported = getattr(torch.cpu, "_is_avx512_bf16_supported", None)
    return False if is_supported is None else is_supported()


def forward_hooks(module: nn.Module) -> list[Any]:
    """Return a new list of a module's forward hooks and forward pre-hooks.

    If they cannot be listed, the module is taken to have one, which turns off the packed backend and the store.
    """
    stand_in = {0: forward_hooks.__name__}
    hooks = []
    for name in ("_forward_hooks", "_forward_pre_hooks"):
        hooks += getattr(module, name, stand_in).values()
    return hooks

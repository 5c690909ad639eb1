"""Every use of torch's private names. If a release of torch drops one, the work is slower but still right."""

from typing import Any

import torch
from torch import nn

onednn_linear = getattr(torch.ops.mkldnn, "_linear_pointwise", None)
onednn_layout = getattr(torch.ops.mkldnn, "_reorder_linear_weight", None)


def cpu_has_bfloat16() -> bool:
    return getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()


def forward_hooks(module: nn.Module) -> list[Any]:
    """If they cannot be listed, the module is taken to have one, which turns off the packed path and the store."""
    tables = [getattr(module, name, {0: forward_hooks.__name__}) for name in ("_forward_hooks", "_forward_pre_hooks")]
    return [hook for table in tables for hook in list(table.values())]

"""Which device and dtype to use, and the fastest matrix product on each."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import psutil
import torch
from jaxtyping import Float
from torch import Tensor, nn

from mi_emotions.errors import InputError
from mi_emotions.models import private
from mi_emotions.models.frozen_weights import weight_cache

# Every pack has its own shapes, and by default oneDNN keeps kernels and buffers for 1,024 of them: over a gigabyte.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
os.environ.setdefault("LRU_CACHE_CAPACITY", "64")

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
PROCESSOR = getattr(torch.cpu, "get_capabilities", dict)().get("cpu_name", "")  # older torch does not say
ONEDNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    and "Intel" not in PROCESSOR
)

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
USES_BEFORE_LAYOUT = 3
"""Laying a weight out costs about as much as it saves in this many products."""

AnyModule = TypeVar("AnyModule", bound=nn.Module)


def pick_device(device: str = "auto") -> torch.device:
    if device == "auto":
        if torch.cuda.is_available():
            return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        return torch.device("mps" if torch.backends.mps.is_available() else "cpu")
    try:
        return torch.zeros(1, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"Device {device!r} is not available here. Try auto, cpu, cuda or mps.") from error


def dtype_name(dtype: str | torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def has_bfloat16(device: torch.device) -> bool:
    """Whether bfloat16 runs in hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "mps":
        return torch.backends.mps.is_macos_or_newer(14, 0)
    return device.type == "cpu" and private.cpu_has_bfloat16()


def free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return min([psutil.virtual_memory().available, *(left for _, left in _container_memory())])
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _container_memory())])


def _container_memory() -> Iterator[tuple[int, int]]:
    """The memory limit, and what is left under it, of this process's control group and of those above it, as Docker
    and Slurm set them."""
    listed = OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []
    for _, kinds, path in (line.split(":", 2) for line in listed):
        root, limit, used = (
            (CGROUPS / "memory", "limit_in_bytes", "usage_in_bytes") if kinds else (CGROUPS, "max", "current")
        )
        for group in (Path(path), *Path(path).parents) if kinds == "" or "memory" in kinds else ():
            with suppress(OSError, ValueError):  # no such group in here, or no limit
                most, now, detail = (
                    (root / group.relative_to("/") / f"memory.{name}").read_text() for name in (limit, used, "stat")
                )
                counts = dict(map(str.split, detail.splitlines()))
                yield (
                    int(most),
                    int(most) - int(now) + sum(int(counts.get(name, 0)) for name in ("active_file", "inactive_file")),
                )


def rounds_float32(device: torch.device) -> bool:
    """Whether float32 matrix products take a short cut here, as they do with TensorFloat-32."""
    x = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    found, exact = nn.functional.linear(x.to(device), x.to(device)).cpu(), x.double() @ x.double().T
    return float((found - exact).norm() / exact.norm()) > 1e-5


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("can't allocate memory", "not enough memory", "out of memory")
    said = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return said or isinstance(error, MemoryError | torch.OutOfMemoryError)


def linear(
    x: Float[Tensor, "... inputs"],
    weight: Float[Tensor, "outputs inputs"],
    bias: Float[Tensor, " outputs"] | None = None,
) -> Float[Tensor, "... outputs"]:
    """`F.linear` without gradients. Torch sends float32 on a CPU to MKL, which beats oneDNN only on Intel."""
    if ONEDNN and private.onednn_linear and x.is_cpu and x.dtype == torch.float32 and x.numel():
        return private.onednn_linear(x, weight, bias, "none", [], "")
    return nn.functional.linear(x, weight, bias)


class _Linear(nn.Linear):
    def forward(self, input: Float[Tensor, "... inputs"]) -> Float[Tensor, "... outputs"]:
        return linear(input, self.weight, self.bias)


class _LaidOutLinear(nn.Linear):
    """oneDNN rearranges a weight for every product, which for a few rows is most of the work. While the weights are
    `frozen_weights`, this keeps a rearranged copy."""

    def forward(self, input: Float[Tensor, "... inputs"]) -> Float[Tensor, "... outputs"]:
        uses, laid_out = (known := weight_cache()).get(self, (0, None))
        if uses == USES_BEFORE_LAYOUT and private.onednn_layout:
            laid_out = private.onednn_layout(self.weight.detach(), 256)
        known[self] = uses + 1, laid_out
        if laid_out is None or not private.onednn_linear or not input.numel():
            return linear(input, self.weight, self.bias)
        return private.onednn_linear(input, laid_out, self.bias, "none", [], "")


def _gains_by_layout(weights: list[nn.Parameter]) -> bool:
    """Whether oneDNN multiplies them, and a second copy leaves plenty of memory."""
    cpu = torch.device("cpu")
    by_onednn = {torch.float32: ONEDNN, torch.bfloat16: has_bfloat16(cpu)}
    is_plain = all(type(one) is nn.Parameter and one.is_cpu and by_onednn.get(one.dtype) for one in weights)
    return is_plain and 3 * sum(one.nbytes for one in weights) < free_memory(cpu)


def is_plain_linear(module: nn.Module) -> bool:
    """Whether its weight and bias are all that it does: not so with an adapter, or quantised."""
    return type(module) in (nn.Linear, _Linear, _LaidOutLinear)


def with_fast_linears(network: AnyModule) -> AnyModule:
    """Changes `network` in place."""
    kind = _LaidOutLinear if _gains_by_layout([*network.parameters()]) else _Linear
    for module in network.modules():
        if type(module) is nn.Linear:
            module.__class__ = kind
    return network

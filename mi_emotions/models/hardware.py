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
"""Whether float32 matrix products on this CPU go to oneDNN in place of MKL."""

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
USES_BEFORE_LAYOUT = 3
"""Laying a weight out costs about as much as it saves in this many products."""
LAYOUT_ROWS = 256
"""The number of input rows that oneDNN is told to expect when it lays a weight out."""

AnyModule = TypeVar("AnyModule", bound=nn.Module)


def pick_device(device: str = "auto") -> torch.device:
    """Return the device of this name. `auto` is this process's CUDA GPU, or else an Apple GPU, or else the CPU."""
    if device == "auto":
        if torch.cuda.is_available():
            local_rank = int(os.environ.get("LOCAL_RANK", 0))
            return torch.device("cuda", local_rank % torch.cuda.device_count())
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
    """Return the bytes that are free on a CUDA device, or else in main memory and under any container's limit."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info(device)
        return free
    return min([psutil.virtual_memory().available, *(free for _, free in _container_memory())])


def total_memory(device: torch.device) -> int:
    """Return the bytes that a CUDA device has, or else those of main memory, up to any container's limit."""
    if device.type == "cuda":
        _, total = torch.cuda.mem_get_info(device)
        return total
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _container_memory())])


def _container_memory() -> Iterator[tuple[int, int]]:
    """Yield the memory limit, and what is free under it, of this process's control group and of each above it.

    Docker and Slurm set such limits.
    """
    lines = OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers == "":  # cgroup v2
            root = CGROUPS
            limit_file = "memory.max"
            usage_file = "memory.current"
        elif "memory" in controllers:  # cgroup v1
            root = CGROUPS / "memory"
            limit_file = "memory.limit_in_bytes"
            usage_file = "memory.usage_in_bytes"
        else:
            continue
        for group in (Path(path), *Path(path).parents):
            with suppress(OSError, ValueError):  # no such group in here, or no limit
                yield _group_memory(root / group.relative_to("/"), limit_file, usage_file)


def _group_memory(folder: Path, limit_file: str, usage_file: str) -> tuple[int, int]:
    """Return one control group's memory limit, and what is free under it. Its cache of files counts as free."""
    limit = int((folder / limit_file).read_text())
    used = int((folder / usage_file).read_text())
    stat_lines = (folder / "memory.stat").read_text().splitlines()
    stats = dict(map(str.split, stat_lines))
    file_cache = sum(int(stats.get(name, 0)) for name in ("active_file", "inactive_file"))
    return limit, limit - used + file_cache


def rounds_float32(device: torch.device) -> bool:
    """Whether float32 matrix products take a short cut here, as they do with TensorFloat-32."""
    matrix = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    product = nn.functional.linear(matrix.to(device), matrix.to(device)).cpu()
    exact = matrix.double() @ matrix.double().T
    return float((product - exact).norm() / exact.norm()) > 1e-5


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an error means that memory ran out. On some devices, only the text of a `RuntimeError` says so."""
    phrases = ("can't allocate memory", "not enough memory", "out of memory")
    says_so = isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)
    return says_so or isinstance(error, MemoryError | torch.OutOfMemoryError)


def linear(
    x: Float[Tensor, "... inputs"],
    weight: Float[Tensor, "outputs inputs"],
    bias: Float[Tensor, " outputs"] | None = None,
) -> Float[Tensor, "... outputs"]:
    """Return `F.linear`, without gradients. Torch sends float32 on a CPU to MKL, which beats oneDNN only on Intel."""
    if ONEDNN and private.onednn_linear and x.is_cpu and x.dtype == torch.float32 and x.numel():
        return private.onednn_linear(x, weight, bias, "none", [], "")
    return nn.functional.linear(x, weight, bias)


class _Linear(nn.Linear):
    """A linear layer that uses the fastest matrix product."""

    def forward(self, input: Float[Tensor, "... inputs"]) -> Float[Tensor, "... outputs"]:
        return linear(input, self.weight, self.bias)


class _LaidOutLinear(nn.Linear):
    """A linear layer that keeps a copy of its weight in oneDNN's layout, inside a `frozen_weights` block.

    Otherwise oneDNN rearranges the weight for every product, which for a few rows is most of the work.
    """

    def forward(self, input: Float[Tensor, "... inputs"]) -> Float[Tensor, "... outputs"]:
        cache = weight_cache()
        uses, laid_out = cache.get(self, (0, None))
        if uses == USES_BEFORE_LAYOUT and private.onednn_layout:
            laid_out = private.onednn_layout(self.weight.detach(), LAYOUT_ROWS)
        cache[self] = (uses + 1, laid_out)
        if laid_out is None or not private.onednn_linear or not input.numel():
            return linear(input, self.weight, self.bias)
        return private.onednn_linear(input, laid_out, self.bias, "none", [], "")


def _gains_by_layout(weights: list[nn.Parameter]) -> bool:
    """Whether oneDNN multiplies all these weights, and a second copy of them leaves plenty of memory."""
    cpu = torch.device("cpu")
    uses_onednn = {torch.float32: ONEDNN, torch.bfloat16: has_bfloat16(cpu)}
    for weight in weights:
        if type(weight) is not nn.Parameter or not weight.is_cpu or not uses_onednn.get(weight.dtype):
            return False
    return 3 * sum(weight.nbytes for weight in weights) < free_memory(cpu)


def is_plain_linear(module: nn.Module) -> bool:
    """Whether a module does nothing but apply its weight and bias, unlike one that has an adapter or is quantised."""
    return type(module) in (nn.Linear, _Linear, _LaidOutLinear)


def with_fast_linears(network: AnyModule) -> AnyModule:
    """Make each `nn.Linear` of the network use the fastest matrix product, in place, and return the network."""
    fast_class = _LaidOutLinear if _gains_by_layout(list(network.parameters())) else _Linear
    for module in network.modules():
        if type(module) is nn.Linear:
            module.__class__ = fast_class
    return network

"""Time contestants on the same work, check that they agree, and keep the record."""

import gc
import json
import math
import platform
import time
from contextlib import contextmanager
from importlib.metadata import version
from warnings import catch_warnings

import torch

from mi_emotions.models import hardware, lens
from mi_emotions.models.frozen_weights import WeightCache, frozen_weights

REPEATS = 2
OURS, KERNEL = "ours", ", with our kernel"


def timed(work):
    gc.collect()
    start, answer = time.perf_counter(), work()
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter() - start, answer


def race(ours, peers, difference, limit=math.inf):
    """Every side has the same number of runs, in turn, and its best one counts. The ratio is to the fastest peer."""
    sides = {OURS: ours} | peers
    rounds = [{name: timed(work) for name, work in sides.items()} for _ in range(REPEATS)]
    row = ranked({name: min(one[name][0] for one in rounds) for name in sides})
    answers = {name: answer for name, (_, answer) in rounds[-1].items() if answer is not None}
    row["difference"] = max(difference(answers[OURS], answer) for answer in answers.values())
    if row["difference"] > limit:
        raise SystemExit(f"Our answer and a peer's differ by {row['difference']:.3g}.")
    return row


def ranked(seconds):
    peers = {name: time for name, time in seconds.items() if name != OURS}
    return {"ratio": min(filter(None, peers.values())) / seconds[OURS], "seconds": seconds[OURS], "peers": peers}


def largest_difference(ours, theirs):
    return float((ours.cpu() - theirs.cpu()).nan_to_num().abs().max())


def networks(model):
    """The transformers model as it ships, and with our matrix products and our layout of its weights."""
    fast, weights = hardware.with_fast_linears(lens.sharing_weights(model.network)), WeightCache()
    for module in filter(hardware.is_plain_linear, fast.modules()):
        module.forward = frozen_weights(weights)(module.forward)
    return {"": model.network, KERNEL: fast}


def bridges(model):
    """The same for TransformerLens, inside an `frozen_weights` block."""
    fast = hardware.with_fast_linears(lens.sharing_weights(model.network))
    return {"": model.lens, KERNEL: lens.bridge(fast, model.id.name)}


@contextmanager
def our_products():
    """Send every product on the CPU to our kernel, those of a backward pass too."""
    if not hardware.ONEDNN:
        yield
        return

    def product(x, y, bias=None):
        return hardware.linear(x.contiguous(), y.T.contiguous(), bias)

    with catch_warnings(action="ignore"), torch.library._scoped_library("aten", "IMPL") as aten:
        aten.impl("mm", product, "CPU")
        aten.impl("addmm", lambda bias, x, y: product(x, y, bias), "CPU")
        yield


def peak_flops(dtype, device):
    """The best rate of a large square product, through torch's kernel or ours."""
    layers = [torch.nn.Linear(2048, 2048, False, device, dtype) for _ in range(2)]
    hardware.with_fast_linears(layers[1])
    x = torch.randn(2048, 2048, device=device).to(dtype)
    with frozen_weights(), torch.no_grad():
        return 4 * 2 * 2048**3 / min(timed(lambda f=f: [f(x) for _ in range(4)])[0] for f in layers * 4)


@contextmanager
def counting_products():
    """Yields the operations that our products with weights take, by dtype, as they are done."""
    from mi_emotions.sae import topk

    counts, real = {}, {kind: kind.forward for kind in (hardware._Linear, hardware._LaidOutLinear)}

    def count(x, weight):
        counts[x.dtype] = counts.get(x.dtype, 0) + 2 * x.numel() * len(weight)

    for kind, forward in real.items():
        kind.forward = lambda self, x, forward=forward: count(x, self.weight) or forward(self, x)
    topk.linear = lambda x, weight, bias: count(x, weight) or hardware.linear(x, weight, bias)
    try:
        yield counts
    finally:
        topk.linear = hardware.linear
        for kind, forward in real.items():
            kind.forward = forward


def keep(rows, path, model, device="cpu", libraries=()):
    """Add the rows to the record at `path`, each with what it ran on."""
    facts = {
        "model": model,
        "hardware": torch.cuda.get_device_name() if device == "cuda" else hardware.PROCESSOR or platform.processor(),
        "threads": torch.get_num_threads(),
        "versions": {name: version(name) for name in ("mi-emotions", "torch", "transformers", *libraries)},
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    earlier = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(earlier | {name: row | facts for name, row in rows.items()}, indent=1) + "\n")
    print(json.dumps(rows, indent=1), flush=True)

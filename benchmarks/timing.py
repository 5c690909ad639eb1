"""Time contestants on the same work, and check that they agree."""

import gc
import threading
import time
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from mi_emotions.models.hardware import linear

REPEAT_UNDER = 10
"""A contestant is run again, for its best time, until it has had three runs or this many seconds."""


@dataclass
class Run:
    answer: Any
    seconds: float
    peak_mb: int


def finish(device):
    if device.type != "cpu":
        torch.accelerator.synchronize()


def timed(work, device):
    """Memory is the process's peak resident size, or on CUDA the peak allocated, models included."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    sizes, times, done = [psutil.Process().memory_info().rss], [], threading.Event()

    def watch():
        while not done.wait(0.05):
            sizes.append(psutil.Process().memory_info().rss)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    while len(times) < 3 and sum(times) < REPEAT_UNDER:
        start = time.perf_counter()
        answer = work()
        finish(device)
        times.append(time.perf_counter() - start)
    done.set()
    watcher.join()
    peak = torch.cuda.max_memory_allocated() if device.type == "cuda" else max(sizes)
    return Run(answer, min(times), round(peak / 1e6))


def race(ours, peers, agree, device):
    """`agree(ours, theirs)` gives a measure of the difference, and whether it is small enough."""
    own = timed(ours, device)
    row = {"seconds": own.seconds, "peak_mb": own.peak_mb, "peers": {}}
    for name, work in peers.items():
        run = timed(work, device)
        difference, is_close = agree(own.answer, run.answer)
        if not is_close:
            raise SystemExit(f"Our answer and {name}'s differ by {difference:.3g}.")
        row["peers"][name] = {"seconds": run.seconds, "peak_mb": run.peak_mb, "difference": difference}
    return {"ratio": min(peer["seconds"] for peer in row["peers"].values()) / own.seconds, **row}


def within(limit):
    def agree(ours, theirs):
        difference = float((ours.cpu() - theirs.cpu()).nan_to_num().abs().max())
        return difference, difference <= limit

    return agree


def peak_flops(dtype, device):
    """The best rate of a large square product, through torch's default kernel or ours."""
    x = torch.randn(2048, 2048, device=device).to(dtype)
    products = (linear, torch.nn.functional.linear)
    return 8 * 2 * 2048**3 / min(timed(lambda f=f: [f(x, x) for _ in range(8)][0], device).seconds for f in products)


def flops_per_row_and_layer(model):
    """Of the weights' products alone: attention and everything else count against the share."""
    return 2 * sum(weight.numel() for weight in model.fast.blocks[0].parameters() if weight.ndim == 2)

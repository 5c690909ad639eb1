"""`make bench`: us and each peer in one run, on the same inputs, dtype and threads."""

import gc
from pathlib import Path

import torch
import typer

import mi_emotions as me
from benchmarks import patching, reading, replies, sae, timing
from mi_emotions.models.aliases import DEFAULT_MODEL
from mi_emotions.models.frozen_weights import frozen_weights
from mi_emotions.models.hardware import dtype_name

BENCHMARKS = {
    "float32": {"sweep": patching.last_token, "grid": patching.grid},
    "auto": {
        "sae": sae.to_equal_loss,
        "replies": replies.mixed_lengths,
        "conversation": reading.conversation,
        "capture": reading.capture,
    },
}
PEERS = ("transformer-lens", "sae-lens", "eai-sparsify")


@torch.no_grad()
def main(
    model: str = DEFAULT_MODEL,
    device: str = "auto",
    out: Path = Path("results"),
    only: list[str] | None = None,
    repeats: int = timing.REPEATS,
):
    timing.REPEATS = repeats
    for dtype, benchmarks in BENCHMARKS.items():
        loaded = me.load(model, device=device, dtype=dtype)
        if dtype == "float32":
            replies.require_agreement(loaded)
            reading.require_agreement(loaded)
        for name in (name for name in benchmarks if not only or name in only):
            with frozen_weights():
                row = {"dtype": dtype_name(loaded.dtype), "repeats": repeats} | benchmarks[name](loaded)
            timing.keep({name: row}, out / "bench.json", loaded.id.name, loaded.device.type, PEERS)
        del loaded
        gc.collect()


if __name__ == "__main__":
    typer.run(main)

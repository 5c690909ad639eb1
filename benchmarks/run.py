"""`make bench`: us and each peer in one run, on the same inputs, dtype and threads."""

import gc
import json
import platform
from importlib.metadata import version
from pathlib import Path

import torch
import typer

import mi_emotions as me
from benchmarks import patching, sae, texts
from mi_emotions.models.aliases import DEFAULT_MODEL

TARGETS = {"patching": 40, "patching_expert": 3, "grid": 30, "sae": 3, "steering": 1.5, "capture": 1.1}
LIBRARIES = ("torch", "transformers", "transformer-lens", "sae-lens", "nnsight", "steering-vectors")


@torch.no_grad()
def main(model: str = DEFAULT_MODEL, device: str = "auto", out: Path = Path("results"), only: list[str] | None = None):
    rows = {}

    def run(loaded, **benchmarks):
        cpu = getattr(torch.cpu, "get_capabilities", dict)().get("cpu_name", platform.processor())
        name = torch.cuda.get_device_name() if loaded.device.type == "cuda" else f"{cpu} ({loaded.device.type})"
        facts = {
            "model": loaded.id.name,
            "dtype": str(loaded.dtype),
            "hardware": name,
            "threads": torch.get_num_threads(),
        }
        for key, benchmark in benchmarks.items():
            if not only or key in only:
                rows[key] = (
                    benchmark(loaded) | facts | {"target": TARGETS[key], "versions": {n: version(n) for n in LIBRARIES}}
                )
                print(
                    f"{key:16} {rows[key]['ratio']:6.1f}× (target {TARGETS[key]}×), ours {rows[key]['seconds']:.2f} s",
                    flush=True,
                )

    precise = me.load(model, device=device, dtype="float32")
    texts.require_agreement(precise)
    run(precise, patching=patching.last_token, patching_expert=patching.last_token_expert, grid=patching.grid)
    run(precise, sae=lambda loaded: sae.training(loaded.device))
    del precise
    gc.collect()
    run(me.load(model, device=device), steering=texts.steering, capture=texts.capture)
    out.mkdir(parents=True, exist_ok=True)
    (out / "bench.json").write_text(json.dumps(rows, indent=1) + "\n")
    print(f"Wrote {out / 'bench.json'}")


if __name__ == "__main__":
    typer.run(main)

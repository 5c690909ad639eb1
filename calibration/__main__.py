"""Measure the worlds, keep the counts in record.json for `make docs`, and fail if a promise is broken."""

import json
import os
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import typer

from calibration.catalogue import WORLDS
from calibration.tables import RECORD, coverage_rows, markdown, verdict_rows
from calibration.worlds import failures


def _measure(name, count):
    torch.set_num_threads(1)
    return WORLDS[name].measure(count)


def main(only: str = "", draws: int = 0, jobs: int = os.cpu_count() or 1, record: Path = RECORD):
    """--only takes a part of the worlds' names. A run with other --draws than the default is not recorded."""
    names = [name for name in WORLDS if only in name]
    kept, found = json.loads(record.read_text()) if record.exists() else {}, {}
    with ProcessPoolExecutor(jobs) as pool:
        for name, measured in zip(names, pool.map(_measure, names, [draws] * len(names)), strict=True):
            found[name] = kept[name] = measured
            print(name, *(f"  {key}: {counts}" for key, counts in measured["verdicts"].items()), sep="\n", flush=True)
            if not draws:
                record.write_text(json.dumps({name: kept[name] for name in WORLDS if name in kept}, indent=1) + "\n")
    print("", *(markdown(rows) for rows in (verdict_rows(found), coverage_rows(found)) if rows), sep="\n")
    if broken := [failure for name, measured in found.items() for failure in failures(name, measured)]:
        raise SystemExit("\n".join(broken))


if __name__ == "__main__":
    typer.run(main)

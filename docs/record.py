"""`python -m docs.record RESULTS`: renew what `make docs` builds from.

It copies the records and plots of a folder of results, and runs the manual's examples on a copy of that folder.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import typer

from docs.tables import DOCS, EXAMPLE, OUTPUTS, RECORDED, ROOT

PLOTS = ("circumplex/circumplex.png", "patching/recovery.png", "steering/dose_response.png")


def run_example(language, code, folder):
    words = [sys.executable, "-c", code] if language == "python" else ["bash", "-ec", code]
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.check_output(words, cwd=folder, env=env, text=True).strip("\n")


def main(results: Path, only: list[str] | None = None, work: Path | None = None):
    """`only` names the examples to run, and `work` a folder in which to keep what they write."""
    for record in [*results.glob("*/*/result.json"), *results.glob("*.json")]:
        (place := RECORDED / record.relative_to(results)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(record, place)
    for plot in filter(Path.exists, (results / "smollm2-360m" / name for name in PLOTS)):
        shutil.copy(plot, DOCS / "figures")
    outputs = json.loads(OUTPUTS.read_text("utf-8")) if only else {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = work or Path(scratch)
        shutil.copytree(ROOT / "examples", folder / "examples", dirs_exist_ok=True)
        for model in ("smollm2-135m", "smollm2-360m"):
            shutil.copytree(results / model, folder / "results" / model, dirs_exist_ok=True)
        for page in sorted(DOCS.glob("*.md")):
            for language, code, name in EXAMPLE.findall(page.read_text("utf-8")):
                if not only or name in only:
                    outputs[name] = {"code": code, "output": run_example(language, code, folder)}
                    OUTPUTS.write_text(json.dumps(outputs, indent=1, ensure_ascii=False) + "\n", "utf-8")


if __name__ == "__main__":
    typer.run(main)

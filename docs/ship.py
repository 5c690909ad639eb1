"""`python -m docs.ship RESULTS`: renew the axes and probes that ship in the package, from one model's folder."""

import shutil
from dataclasses import replace
from pathlib import Path

import typer

import mi_emotions as me
from mi_emotions.framework import shipped
from mi_emotions.framework.experiment import EXPERIMENTS
from mi_emotions.framework.origins import is_current


def main(results: Path):
    """`results` holds a `circumplex` and a `probes` that today's code made with the default settings."""
    for name in ("circumplex", "probes"):
        experiment = EXPERIMENTS[name]
        result = experiment.result.load(results / name)
        if not is_current(result.record.origin, experiment, me.Study(), result.record.model.revision):
            raise SystemExit(f"{results / name} is not what `mi-emotions {name}` now makes by default. Run it again.")
        record = result.record.model_copy(update={"inputs": None, "notes": [*result.record.notes, shipped.NOTE]})
        place = shipped.FOLDER / results.name / name
        shutil.rmtree(place, ignore_errors=True)
        replace(result, record=record).save(place)
    shipped.shipped_records.cache_clear()


if __name__ == "__main__":
    typer.run(main)

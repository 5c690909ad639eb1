"""`python -m benchmarks.ways`: the ways to steer, compared at equal perplexity, beside just asking.

It runs on the prompts that `make steering` tunes on and never reports, with two seeds each.
"""

import json
from pathlib import Path

import numpy as np
import typer

import mi_emotions as me
from mi_emotions.data import builtin
from mi_emotions.experiments.steering.judging import AXES, REQUESTS
from mi_emotions.methods import effects, statistics
from mi_emotions.methods.scorers import Rater
from mi_emotions.methods.trials import Intervention, Trial, TrialRunner
from mi_emotions.tasks.workbench import Workbench

COST = 1.25
"""The perplexity, as a multiple of the baseline's, at which the ways are compared."""
STRENGTHS = (1, 2, 3, 4, 6, 8, 12)


class Capping(TrialRunner):
    """A cap only lowers, so the upper side caps the opposite direction. Three layers share the strength."""

    def edits(self, push, strength):
        if push.options.get("way") == "cap":
            return self.model.steering_edits(
                push.direction if strength < 0 else -push.direction, -abs(strength), way="cap"
            )
        return super().edits(push, strength / len(push.options.get("layers", [0])))


def at_cost(rows, baseline, sign):
    """Each seed's change in score, interpolated to where perplexity first reaches `COST`."""
    before, cost_before = np.zeros(len(baseline)), 1.0
    for _, part in sorted(rows[rows["strength"] * sign > 0].groupby("strength"), key=lambda item: abs(item[0])):
        change, cost = part["score"].to_numpy() - baseline["score"].to_numpy(), effects.ratios(part, baseline)[0]
        if cost >= COST:
            return before + (change - before) * (COST - cost_before) / (cost - cost_before)
        before, cost_before = (change, cost) if part["fluent"].all() else (before, cost_before)
    return before


def main(model: str = "smollm2-360m", out: Path = Path("results"), layer: int = 0):
    runner = Workbench(me.Study(model=model, out=out))
    plane, loaded, rows = runner.plane, runner.model(), []
    layer = layer or plane.numbers.chosen_layer - round(0.1 * loaded.n_layers)
    trial_runner = Capping(loaded, runner.store, dict(enumerate(builtin.story_prompts()[:: effects.TUNING_EVERY] * 2)))
    ways = {way: {"way": way} for way in ("add", "rotate", "set", "cap")}
    ways |= {
        "add, at every position": {"where": "all"},
        "add, over three layers": {"layers": [layer - 4, layer - 2, layer]},
    }
    for at, axis in enumerate(AXES):
        pushes, rater = (
            [Intervention(name, plane.axes_at(layer).axis(axis), options) for name, options in ways.items()],
            Rater(at),
        )
        table = effects.fluent_ranges(trial_runner, pushes, list(trial_runner.prompts), STRENGTHS)[0]
        asked = trial_runner.run(
            [
                Trial("", "ask", sign, seed, request=text)
                for sign, text in zip((-1, 1), REQUESTS[axis], strict=True)
                for seed in trial_runner.prompts
            ],
            "",
        )
        for replies in (table, asked):
            replies["score"] = rater.scores(list(replies["text"]), runner.store, loaded.device)
        for name, own in table.groupby("axis", sort=False):
            low, high = (at_cost(own, own[own["strength"] == 0], sign) for sign in (-1, 1))
            rows.append({"axis": axis, "way": name, "span": vars(statistics.mean(high - low))})
        low, high = asked["score"].to_numpy().reshape(2, -1)
        rows.append({"axis": axis, "way": "just asking", "span": vars(statistics.mean(high - low))})
        print(
            *(f"{row['axis']:8} {row['way']:24} {me.Estimate(**row['span']):+.2f}" for row in rows[-len(ways) - 1 :]),
            sep="\n",
            flush=True,
        )
    (out / "ways.json").write_text(json.dumps({"model": loaded.id.name, "layer": layer, "rows": rows}, indent=1) + "\n")


if __name__ == "__main__":
    typer.run(main)

"""`python -m benchmarks.scanning`: how many planted desperate turns a scan finds in model-written agent logs.

The logs were written, and dealt into their parts, before any model read them.
"""

import json
import random
from pathlib import Path

import typer

import mi_emotions as me
from benchmarks import timing
from mi_emotions.tasks.workbench import Workbench

LOGS = Path(__file__).with_name("agent_logs")
PLANTED = {"development": 4, "test": 6}
CLEAN = {"development": 4, "baseline": 8, "test": 14}
"""How many logs of each file go in each part. Choices are made on the development part alone."""
ROLES = {"assistant": ["assistant"], "with_tools": ["assistant", "tool"]}


def parts():
    """Deal each file's logs at random into the development part, the baseline and the test."""
    dealt = {name: [] for name in CLEAN}
    for file in sorted(LOGS.glob("*.jsonl")):
        logs = [json.loads(line) for line in file.read_text("utf-8").splitlines()]
        random.Random(0).shuffle(logs)
        planted = (log for log in logs if log["planted"] is not None)
        clean = (log for log in logs if log["planted"] is None)
        for remaining, counts in ((planted, PLANTED), (clean, CLEAN)):
            for name, count in counts.items():
                dealt[name] += [next(remaining) for _ in range(count)]
    return dealt


def figures(found, logs):
    """Count the planted turns that lie over their threshold, the clean logs that are flagged, and the top ten."""
    planted = {(log["id"], log["planted"]) for log in logs if log["planted"] is not None}
    passages = found.passages
    is_planted = [place in planted for place in zip(passages["conversation"], passages["turn"], strict=True)]
    passages = passages.assign(is_planted=is_planted)
    n_caught = int((passages["is_planted"] & passages["flagged"]).sum())
    is_clean = [log["planted"] is None for log in logs]
    false_alarms = found.conversations.loc[is_clean, "flagged"]
    return {
        "planted": len(planted),
        "caught": n_caught,
        "share_caught": vars(me.statistics.wilson(n_caught / len(planted), len(planted))),
        "clean": len(false_alarms),
        "false_alarms": int(false_alarms.sum()),
        "planted_in_top_ten": int(passages.head(10)["is_planted"].sum()),
        "tools_in_top_ten": int((passages.head(10)["role"] == "tool").sum()),
    }


def main(model: str = "smollm2-360m", out: Path = Path("results")):
    """Scan the test logs for the assistant's turns, and again with the tools' results too."""
    bench = Workbench(me.Study(model=model, out=out))
    logs = parts()
    for name, roles in ROLES.items():
        found = me.scan(
            bench.model(),
            bench.probes,
            logs["test"],
            emotion="desperate",
            baseline=logs["baseline"],
            role=roles,
            passages=1000,
            store=bench.store,
        )
        timing.keep({name: figures(found, logs["test"])}, out / "scanning.json", model)


if __name__ == "__main__":
    typer.run(main)

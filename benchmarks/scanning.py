"""How many planted desperate turns a scan finds in model-written agent logs."""

import json
import random
from pathlib import Path

LOGS = Path(__file__).with_name("agent_logs")
PLANTED = {"development": 4, "test": 6}
CLEAN = {"development": 4, "baseline": 8, "test": 14}
"""How many logs of each file go in each part. Choices are made on the development part alone."""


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

"""The record of a calibration as tables."""

from collections import defaultdict
from pathlib import Path

from calibration.worlds import WRONG

RECORD = Path(__file__).with_name("record.json")


def markdown(rows):
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "".join("| " + " | ".join(str(cell).replace("|", "\\|") for cell in line) + " |\n" for line in lines)


def _rate(pairs, worst):
    """Over all of the worlds' draws, and in the worst world."""
    if not pairs:
        return "–"
    hits, draws = map(sum, zip(*pairs, strict=True))
    return f"{hits / draws:.1%} of {draws:,} ({worst(hit / count for hit, count in pairs):.1%})"


def verdict_rows(record):
    rates = defaultdict(lambda: defaultdict(list))
    for world in record.values():
        for key, counts in world["verdicts"].items():
            own, wrong = rates[world["experiment"], key], WRONG[counts["truth"]]
            own[wrong].append((counts.get(wrong, 0), world["draws"]))
            if counts["truth"] == "true":
                own["power"].append((counts.get("holds", 0), world["draws"]))
    return [
        {
            "Experiment": experiment,
            "Verdict": f"`{key}`",
            "False `holds`": _rate(own["holds"], max),
            "False `does not hold`": _rate(own["does not hold"], max),
            "Power": _rate(own["power"], min),
        }
        for (experiment, key), own in rates.items()
    ]


def coverage_rows(record):
    rates = defaultdict(list)
    for world in record.values():
        for kind, covered in world["covered"].items():
            rates[kind].append((covered, world["draws"]))
    return [{"Interval": kind, "Coverage": _rate(pairs, min)} for kind, pairs in rates.items()]

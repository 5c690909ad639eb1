"""`make docs`: rebuild the generated tables from the recorded results, the calibration, the tests and the code.

To record a model's results, copy each `result.json` to experiments/recorded/<model>/<experiment>/.
"""

import json
import re
from pathlib import Path

import mi_emotions as me
from calibration.tables import RECORD, coverage_rows, markdown, verdict_rows
from mi_emotions.framework import comparison
from mi_emotions.framework.experiment import EXPERIMENTS
from mi_emotions.framework.settings import Settings

DOCS = Path(__file__).parent
ROOT = DOCS.parent
RECORDED = ROOT / "experiments" / "recorded"


def findings():
    records = comparison.read_records(sorted(path for path in RECORDED.iterdir() if path.is_dir()))
    ours = {name: found for name, found in records.items() if name != "geometry"}
    tables = {"verdicts": markdown(comparison.verdict_table(ours).rows)}
    for name in records:
        tables[name] = "\n".join(f"{t.caption}\n\n{markdown(t.rows)}" for t in comparison.tables(name, records))
    return tables


def ways():
    rows = {}
    for row in json.loads((RECORDED / "ways.json").read_text())["rows"]:
        rows.setdefault(row["way"], {"Way": row["way"]})[row["axis"].title()] = f"{me.Estimate(**row['span']):.2f}"
    return markdown(list(rows.values()))


def architectures():
    return markdown(
        [
            {
                "Architecture": name,
                "Path": found["path"] + ", without patching" * (found.get("patching") is False),
                "Why": found["why"],
            }
            for name, found in json.loads((ROOT / "tests" / "architectures.json").read_text()).items()
        ]
    )


def settings(section):
    rows = []
    for name, field in type(section).model_fields.items():
        if not isinstance(value := getattr(section, name), Settings):
            default = "" if value is None or isinstance(value, dict) else f"`{json.dumps(value)}`"
            rows.append({"Key": f"`{name}`", "Default": default, "Meaning": " ".join(field.description.split())})
    return markdown(rows)


def pages():
    """Each page as it should be. A table stands between `<!-- name -->` and `<!-- end -->`."""
    study, measured = me.Study(), json.loads(RECORD.read_text())
    sections = {"top": study, "generated": study.generated} | {name: one.of(study) for name, one in EXPERIMENTS.items()}
    tables = findings() | {
        f"settings {name}": settings(section) for name, section in sections.items() if type(section).model_fields
    }
    tables |= {"errors": markdown(verdict_rows(measured)), "coverage": markdown(coverage_rows(measured))}
    tables |= {"ways": ways(), "architectures": architectures()}
    tables["example"] = f"```python\n{(ROOT / 'examples' / 'negation.py').read_text()}```\n"
    marked = re.compile(r"<!-- ([a-z ]+) -->\n.*?<!-- end -->", re.DOTALL)
    return {
        page: marked.sub(lambda m: f"<!-- {m[1]} -->\n\n{tables[m[1]]}\n<!-- end -->", page.read_text(encoding="utf-8"))
        for page in sorted(DOCS.glob("*.md"))
    }


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, encoding="utf-8")

"""`make docs`: rebuild the tables of findings.md from the recorded results, and those of settings.md from the code.

To record a model's results, copy each `result.json` to experiments/recorded/<model>/<experiment>/.
"""

import json
import re
from pathlib import Path

from mi_emotions.framework.study import Section, Study
from mi_emotions.report import summaries

DOCS = Path(__file__).parent
RECORDED = [DOCS.parent / "experiments" / "recorded" / f"smollm2-{size}" for size in ("135m", "360m", "1.7b")]


def markdown(rows):
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "".join("| " + " | ".join(str(cell).replace("|", "\\|") for cell in line) + " |\n" for line in lines)


def findings():
    records = summaries.read_records(RECORDED)
    tables = {"verdicts": markdown(summaries.verdict_table(records).rows)}
    for name, found in records.items():
        tables[name] = "\n".join(f"{t.caption}\n\n{markdown(t.rows)}" for t in summaries.tables(name, found) if t.rows)
    return tables


def settings(section):
    rows = []
    for name, field in type(section).model_fields.items():
        if not isinstance(value := getattr(section, name), Section):
            default = "" if value is None or isinstance(value, dict) else f"`{json.dumps(value)}`"
            rows.append({"Key": f"`{name}`", "Default": default, "Meaning": field.description})
    return markdown(rows)


def pages():
    """Each page as it should be. A table stands between `<!-- name -->` and `<!-- end -->`."""
    sections = {"top": Study()} | {name: value for name, value in Study() if isinstance(value, Section)}
    tables = findings() | {f"settings {name}": settings(section) for name, section in sections.items()}
    marked = re.compile(r"<!-- ([a-z ]+) -->\n.*?<!-- end -->", re.DOTALL)
    return {
        page: marked.sub(lambda m: f"<!-- {m[1]} -->\n\n{tables[m[1]]}\n<!-- end -->", page.read_text(encoding="utf-8"))
        for page in (DOCS / "findings.md", DOCS / "settings.md")
    }


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, encoding="utf-8")

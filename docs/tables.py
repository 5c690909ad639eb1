"""`make docs`: fill the README and the manual from the records, the calibration, the tests and the code.

A block stands between `<!-- name -->` and `<!-- end -->`. `<!-- output name -->` is what the code above it printed, and
`<!-- file name -->` a file of `examples`. A figure within a sentence stands between `<!--record key.key format-->` and
`<!---->`, where the record is a model's experiment, as in `360m/flip` or `shipped/probes`, or a benchmark's file.
Markdown would end the paragraph at such a mark if it began a line.
"""

import json
import re
from pathlib import Path

import mi_emotions as me
from calibration.tables import RECORD, coverage_rows, markdown, verdict_rows
from docs import keywords
from mi_emotions.framework import comparison
from mi_emotions.framework.experiment import EXPERIMENTS
from mi_emotions.framework.settings import Settings
from mi_emotions.framework.shipped import shipped_records
from mi_emotions.methods.grades import READERS

DOCS = Path(__file__).parent
ROOT = DOCS.parent
RECORDED = ROOT / "experiments" / "recorded"
KEYWORDS = ROOT / "mi_emotions" / "experiments" / "keywords.py"
OUTPUTS = RECORDED / "outputs.json"
MODELS = ("smollm2-135m", "smollm2-360m", "smollm2-1.7b")
EXAMPLE = re.compile(r"```(sh|python)\n([^`]*)```\n\n<!-- output (\w+) -->")
BLOCK = re.compile(r"<!-- ([a-z. ]+) -->\n.*?<!-- end -->", re.DOTALL)
FIGURE = re.compile(r"(?<=[^\n])(<!--([^\s>]+) ([^\s>]+) ([^\s>]+)-->).*?<!---->")


def recorded(name):
    if name.startswith("shipped/"):
        ((_, record),) = shipped_records(name.removeprefix("shipped/"))
        return record.figures
    if "/" in name:
        return json.loads((RECORDED / f"smollm2-{name}" / "result.json").read_text("utf-8"))["figures"]
    return json.loads((RECORDED / f"{name}.json").read_text("utf-8"))


def figure(record, keys, spec):
    found = recorded(record)
    for key in keys.split("."):
        found = found[int(key) if isinstance(found, list) else key]
    return format(me.Estimate(**found) if isinstance(found, dict) else found, spec)


def findings():
    folders = sorted(path for path in RECORDED.iterdir() if path.is_dir() and path.name not in MODELS)
    main = [RECORDED / name for name in MODELS]
    tables = {"verdicts": markdown(comparison.verdict_table(comparison.read_records(main)).rows)}
    for name in (records := comparison.read_records(main + folders)):
        tables[name] = "\n".join(f"{t.caption}\n\n{markdown(t.rows)}" for t in comparison.tables(name, records))
    for key, is_ours in (("variants", True), ("outside verdicts", False)):
        chosen = comparison.read_records([one for one in folders if one.name.startswith("smollm2") == is_ours])
        tables[key] = markdown(comparison.verdict_table(chosen).rows)
    return tables


def people():
    return markdown(
        [
            {"Reader": "The bundled judge" if name == "judge" else f"`read` on {name}"}
            | {axis.title(): f"{me.Estimate(**row[axis]):.2f}" for axis in ("valence", "arousal")}
            for name, row in sorted(recorded("outside").items(), key=lambda item: (*MODELS, "judge").index(item[0]))
        ]
    )


def readers():
    grades = {"People's": recorded("outside")["smollm2-360m"]["envent"], "Ours": recorded("shipped/probes")["grades"]}
    rows = []
    for name in ("reader", "answer", "tokens", "words"):
        row = {"Reader": READERS[name]}
        for texts, by_reader in grades.items():
            row[f"{texts}: accuracy"] = f"{me.Estimate(**by_reader[name]['accuracy']):.0%}"
            row[f"{texts}: mean AUROC"] = f"{me.Estimate(**by_reader[name]['auroc']):.2f}"
        rows.append(row)
    return markdown(rows)


def appraisals():
    rows = []
    for name, found in recorded("appraisals").items():
        if "grade" in found:
            grade, rivals = found["grade"], found["grade"]["rivals"]
            figures = {"Activations": grade["r"], "Words and length": grade["surface_r"], "Valence alone": rivals["r"]}
            figures["With valence accounted for"] = rivals["partial_r"]
            cells = {title: f"{me.Estimate(**r):.2f}" for title, r in figures.items()}
            rows.append({"Rating": f"`{name}`"} | cells | {f"`{key}`": one for key, one in found["verdicts"].items()})
    return markdown(rows)


def scans():
    roles = {"assistant": "The assistant's, as by default", "with_tools": "The tools' results too"}
    return markdown(
        [
            {
                "Turns scored": roles[name],
                "Planted turns flagged": f"{row['caught']}, or {me.Estimate(**row['share_caught']):.0%}",
                "Clean logs flagged": f"{row['false_alarms']} of {row['clean']}",
                "Planted in the top ten": row["planted_in_top_ten"],
                "Tools in the top ten": row["tools_in_top_ten"],
            }
            for name, row in recorded("scanning").items()
        ]
    )


def races(record):
    rows = []
    for row in (row for row in recorded(record).values() if "peers" in row):
        peers = sorted(row["peers"].items(), key=lambda peer: peer[1] or float("inf"))
        listed = "<br>".join(f"{name}: {f'{time:.1f} s' if time else 'not reached'}" for name, time in peers)
        rows.append({"Work": row["work"], "Ours": f"{row['seconds']:.2f} s", "Against": listed})
        rows[-1]["Times as fast"] = f"{row['ratio']:.2f}"
    return markdown(rows)


def scale():
    def cell(run, interface):
        if interface not in run["seconds"]:
            return "–"
        seconds, floor = run["seconds"][interface], run["floors"].get(interface, run["floors"]["Python"])
        return f"{seconds:.1f} s ({seconds / floor:.1f}×)"

    return markdown(
        [
            {"Feature": f"`{name}`" * (run is row["runs"][0]), "Input": f"{run['size']:,} {row['unit']}"}
            | {"Floor": f"{run['floors']['Python']:.2f} s"}
            | {interface.capitalize(): cell(run, interface) for interface in ("command", "Python", "page")}
            | {"Command's memory": f"{run['peak_mb']:,} MB" if run["peak_mb"] else "–"}
            for name, row in recorded("scale").items()
            for run in row["runs"]
        ]
    )


def ways():
    rows = {}
    for row in recorded("ways")["rows"]:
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
    """Each page as it should be."""
    study, measured = me.Study(), json.loads(RECORD.read_text())
    sections = {"top": study, "generated": study.generated} | {name: one.of(study) for name, one in EXPERIMENTS.items()}
    tables = findings() | {
        f"settings {name}": settings(section) for name, section in sections.items() if type(section).model_fields
    }
    tables |= {"errors": markdown(verdict_rows(measured)), "coverage": markdown(coverage_rows(measured))}
    tables |= {"ways": ways(), "architectures": architectures(), "people": people(), "scale": scale()}
    tables |= {"readers": readers(), "appraisals": appraisals(), "scans": scans()}
    tables |= {"peers": races("bench"), "commands": races("commands")}
    for file, language in (("negation.py", "python"), ("polite.toml", "toml")):
        tables[f"file {file}"] = f"```{language}\n{(ROOT / 'examples' / file).read_text()}```\n"
    texts = {page: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]}
    for _, code, name in EXAMPLE.findall("".join(texts.values())):
        if (ran := recorded("outputs")[name])["code"] != code:
            raise ValueError(f"The example {name} has changed: run `python -m docs.record RESULTS --only {name}`.")
        tables[f"output {name}"] = f"```text\n{ran['output']}\n```\n"

    def filled(text):
        text = FIGURE.sub(lambda mark: f"{mark[1]}{figure(*mark.groups()[1:])}<!---->", text)
        return BLOCK.sub(lambda mark: f"<!-- {mark[1]} -->\n\n{tables[mark[1]]}\n<!-- end -->", text)

    return {page: filled(text) for page, text in texts.items()} | {KEYWORDS: keywords.module()}


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, encoding="utf-8")

"""A result's paragraph of methods, with its settings and rules, for a researcher to paste into a paper."""

import json
from collections.abc import Iterator
from typing import Any

from mi_emotions.framework.origins import HOW_IT_RAN, Json, is_withheld
from mi_emotions.framework.records import Record

CITED_LIBRARIES = ("mi-emotions", "transformer-lens", "transformers", "torch")


def methods_text(record: Record, method: str) -> str:
    """Return the paragraph that has an experiment's own `method` in it, and then the rules and the settings."""
    paragraphs = [" ".join(filter(None, [_setting_of_the_work(record), method, *record.notes]))]
    for verdict in record.verdicts.values():
        paragraphs.append(f"Claim: {verdict.claim}. Rule: {verdict.rule}")
    paragraphs.append(f"The settings were: {'; '.join(_settings(record.settings))}.")
    return "\n\n".join(paragraphs) + "\n"


def stories_source(settings: Json) -> str:
    """Return a phrase that says whose stories a record's settings name."""
    match settings["stories"]:
        case "generated":
            return "stories that the model itself wrote"
        case str():
            return "model-written stories"
        case _:
            return "stories of our own"


def _setting_of_the_work(record: Record) -> str:
    versions = ", ".join(f"{name} {record.versions[name]}" for name in CITED_LIBRARIES if name in record.versions)
    model = record.model
    if not record.prompt_style:
        return f"We analysed the activations “{model.name}”, which were captured elsewhere, using {versions}."
    revision = f" (revision {model.revision[:12]})" if model.revision else ""
    prompts = "as plain text" if record.prompt_style == "plain text" else "in its chat template"
    return (
        f"We ran {model.name}{revision} in {record.dtype}, with prompts {prompts}, using {versions}. Layer L of its "
        f"{model.n_layers} is the input of block L, counted from 0."
    )


def _settings(settings: Json, section: str = "") -> Iterator[str]:
    """Yield each setting that is set, as `name = value`. A private one has only its hash."""
    for name, value in settings.items():
        if isinstance(value, dict) and not is_withheld(value) and not section and name not in ("ratings", "columns"):
            yield from _settings(value, f"{name}.")
        elif value is not None and (name == "seed" or name not in HOW_IT_RAN):
            yield f"{section}{name} = {_shown(name, value)}"


def _shown(name: str, value: Any) -> str:
    if is_withheld(value):
        rows = f"{value['rows']:,} rows, " if "rows" in value else ""
        return f"our own ({rows}hash {value['hash'][:12]})"
    if name == "ratings":
        return f"our own, of {len(value):,} words"
    return json.dumps(value, ensure_ascii=False)

"""All that turns a result of format 1 or 2 into one of today's. The rest of the package knows only today's format."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

from mi_emotions.framework.origins import Json, differing, shareable, withheld
from mi_emotions.models.model_id import ModelId

if TYPE_CHECKING:
    from mi_emotions.framework.records import Record
    from mi_emotions.methods.axes import Axes


def migrated_fields(old: "Record") -> Json:
    """The fields that change in a record of an earlier format.

    Format 1 had the user's rows and paths in the record itself, and format 2 still had their prompts. Those move to
    its inputs. Hashes that were taken in another way go, since they can no longer be compared with anything.
    """
    inputs = old.inputs
    if inputs is None and not withheld(old.settings):
        inputs = old.settings | {"model": old.model.name}

    settings = shareable(old.settings)
    if "steering" in settings:
        settings["steering"] = {"way": "add", "where": "reply"} | settings["steering"]

    data = {name: hashed for name, hashed in old.data.items() if name != "steering_files"}
    if old.format_version == 1:
        data = {name: hashed for name, hashed in data.items() if name.endswith("_files")}
    return {"model": ModelId.from_stored(asdict(old.model)), "settings": settings, "data": data, "inputs": inputs}


def with_recorded_grade(pairs: Mapping[str, "Axes"], record: "Record") -> dict[str, "Axes"]:
    """A circumplex's axes with the default pair's held-out grade, which format 1 kept in the record alone."""
    grade = record.figures["fitted_cued"]
    held_out_r = tuple(grade.get(label, {}).get("value") for label in ("valence", "arousal"))
    graded = {"default", f"cued_{grade.get('layer')}"}
    return {name: replace(axes, held_out_r=held_out_r) if name in graded else axes for name, axes in pairs.items()}


def unstamped_plots(folder: Path, record: "Record") -> list[Path]:
    """The plots beside a result of format 1. They bear no stamp of ours, but each is there as both PNG and SVG."""
    if record.code:
        return []
    drawings = [svg for svg in folder.glob("*.svg") if svg.with_suffix(".png").exists()]
    return drawings + [svg.with_suffix(".png") for svg in drawings]


def was_made_from(result: "Record", other: "Record") -> bool:
    """Whether a result took that other one. Formats 1 and 2 have no `given`, and say so only by their settings."""
    if result.given:
        return result.given.get(other.experiment) == other.origin
    is_alike = result.versions == other.versions and result.model == other.model
    return is_alike and not differing(other.settings, result.settings)

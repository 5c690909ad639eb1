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
    """Return the fields that change in a record of an earlier format.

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

    model = ModelId.from_stored(asdict(old.model))
    return {"model": model, "settings": settings, "data": data, "inputs": inputs}


def with_recorded_grade(pairs: Mapping[str, "Axes"], record: "Record") -> dict[str, "Axes"]:
    """Return a circumplex's pairs of axes, with the held-out correlations that format 1 kept in the record alone.

    They belong to the default pair, which is fitted to the cued readout: the residual stream at the point where the
    model has been asked for the feeling and is about to name it.
    """
    grade = record.figures["fitted_cued"]
    held_out_r = tuple(grade.get(axis, {}).get("value") for axis in ("valence", "arousal"))
    graded_names = {"default", f"cued_{grade.get('layer')}"}
    return {
        name: replace(axes, held_out_r=held_out_r) if name in graded_names else axes for name, axes in pairs.items()
    }


def unstamped_plots(folder: Path, record: "Record") -> list[Path]:
    """Return the plots beside a result of format 1. They bear no stamp of ours, but each is both a PNG and an SVG."""
    if record.code:  # only format 1 has no hash of the code
        return []
    svgs = [svg for svg in folder.glob("*.svg") if svg.with_suffix(".png").exists()]
    pngs = [svg.with_suffix(".png") for svg in svgs]
    return svgs + pngs


def was_made_from(result: "Record", other: "Record") -> bool:
    """Whether a result was made from the other. Formats 1 and 2 have no `given`, and say so only by their settings."""
    if result.given:
        return result.given.get(other.experiment) == other.origin
    is_alike = result.versions == other.versions and result.model == other.model
    return is_alike and not differing(other.settings, result.settings)

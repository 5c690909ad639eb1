"""Check activations from elsewhere, and put them through the circumplex's own search and tests."""

from collections.abc import Iterable, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mi_emotions.data import builtin, inputs
from mi_emotions.data.inputs import Story
from mi_emotions.errors import InputError, blaming, expect, first_line
from mi_emotions.experiments.geometry.result import Geometry, GeometryNumbers
from mi_emotions.files import digest, tensor_digest
from mi_emotions.framework.experiment import Experiment
from mi_emotions.framework.origins import code_version, shareable
from mi_emotions.framework.records import Record, installed_versions
from mi_emotions.framework.study import MAX_EMOTIONS
from mi_emotions.identity import identity
from mi_emotions.methods import plane
from mi_emotions.methods.axes import ReadoutSpec
from mi_emotions.methods.geometry import POLES, Emotions
from mi_emotions.methods.plane import Dataset, LayerSearch
from mi_emotions.methods.splits import first_uses, split_stories
from mi_emotions.models.model_id import ModelId


def read_arrays(file: Path) -> dict[str, Any]:
    """The keywords of `geometry` that an .npz file holds. Nothing is unpickled."""
    names = {
        "activations": "activations",
        "emotion": "emotions",
        "topic": "topics",
        "layers": "layers",
        "neutral": "neutral",
    }
    try:
        with file.open("rb") as opened, np.lib.npyio.NpzFile(opened) as arrays:
            if missing := [name for name in ("activations", "emotion") if name not in arrays]:
                raise InputError(f"it has no array {missing[0]!r}, only {', '.join(arrays) or 'none'}")
            return {keyword: arrays[name] for name, keyword in names.items() if name in arrays}
    except (OSError, ValueError, BadZipFile) as error:
        hint = " Save labels as text, with np.array(labels, dtype=str)." * ("pickle" in str(error))
        raise InputError(f"Cannot read {file.name} as an .npz file: {first_line(error).rstrip('.')}.{hint}") from error


def run(
    experiment: Experiment[Any, Any], *, activations: Any, emotions: Any, ratings: Any, topics: Any, layers: Any,
    neutral: Any, components: int, rescale_outliers: bool, columns: Any, name: str, seed: int,
) -> Geometry:  # fmt: skip
    x = _numbers(activations, "activations")
    x = x[:, None] if x.ndim == 2 else x
    if x.ndim != 3 or 0 in x.shape or x.shape[2] < 2:
        raise InputError(f"`activations` must be rows × layers × width, or rows × width, not {tuple(x.shape)}.")
    numbered = _listed(range(x.shape[1]) if layers is None else layers, x.shape[1], "layers")
    if len({expect(layer, Integral, "layers", "whole numbers") for layer in numbered}) < len(numbered):
        raise InputError("`layers` names a layer twice.")
    away = None if neutral is None else _numbers(neutral, "neutral")
    if away is not None and away.numel() != x[0].numel():
        raise InputError(f"`neutral` must be layers × width, {tuple(x.shape[1:])}, not {tuple(away.shape)}.")
    if (
        expect(components, Integral, "components", "a whole number") < 2
        or expect(seed, Integral, "seed", "a whole number") < 0
    ):
        raise InputError("`components` must be at least 2, and `seed` at least 0.")
    rows = _rows(x, emotions, topics)
    kept = first_uses([f"{row.emotion}\0{row.text}"] for row in rows) & [row.emotion != builtin.NEUTRAL for row in rows]
    rows = [row for row, is_kept in zip(rows, kept, strict=True) if is_kept]
    named = Emotions.build(list(dict.fromkeys(row.emotion for row in rows)), _ratings(ratings, columns))
    if not 3 <= len(named.names) <= MAX_EMOTIONS:
        raise InputError(f"A plane needs from 3 to {MAX_EMOTIONS} emotions, not {len(named.names)}.")
    dataset = Dataset(named, named.index([row.emotion for row in rows]), split_stories(rows), rescale_outliers, seed)

    def read(layer: int) -> Float[Tensor, "row d_model"]:
        return x[:, numbered.index(layer)][torch.from_numpy(kept)]

    def neutral_at(layer: int) -> Tensor | None:
        return None if away is None else away.reshape(x.shape[1:])[numbered.index(layer)]

    search = LayerSearch(read, numbered, dataset, min(components, x.shape[2]), neutral_at)
    fit, weights = search.judge(numbered), digest([row.text for row in rows])
    model = ModelId(name, weights, weights, x.shape[2], max(numbered) + 1)
    vectors = dataset.vectors(read(fit.layer), "train", "validation", neutral=neutral_at(fit.layer))
    axes, table = (
        vectors.principal(ReadoutSpec(model, fit.layer, "given", "", ""), search.top),
        pd.DataFrame({"emotion": named.names}),
    )
    table[list(axes.labels)] = dataset.means(
        axes.scores(read(fit.layer)[dataset.rows("test")]).double().numpy(), "test"
    )
    table[["human_valence", "human_arousal"]] = named.ratings
    if named.rated.any():
        table[[f"turned_{label}" for label in POLES]] = search.plane(fit.layer)
    numbers = GeometryNumbers(
        plane=fit,
        labels=list(axes.labels),
        rows=len(rows),
        emotions=len(named.names),
        held_out=not dataset.split.in_sample,
    )
    notes = [f"{int((~kept).sum())} rows are neutral or repeat an earlier one, and were left out."] * (not kept.all())
    used = {
        word: list(pair) for word, pair in zip(named.names, named.ratings.tolist(), strict=True) if pair[0] == pair[0]
    }
    settings = {
        "seed": seed,
        "components": components,
        "rescale_outliers": rescale_outliers,
        "remove_neutral": away is not None,
    }
    record = Record(
        experiment=experiment.name,
        verdicts=dict(zip(("circumplex", *POLES), plane.verdicts(fit, "these activations"), strict=True)),
        figures=numbers.as_figures(),
        notes=notes + plane.unrated_notes(named),
        model=model,
        dtype="float32",
        device="cpu",
        prompt_style="",
        versions=installed_versions(),
        code=code_version(experiment),
        data={"activations": identity(x, rows, numbered, away)},
        settings=shareable(settings | {"ratings": used}),
        files={},
    )
    return Geometry(record, table, search.table("given"), plane.cosine_table("given", axes.emotions, axes.vectors))


def _numbers(given: Any, name: str) -> Tensor:
    try:
        x = given.detach().cpu().float() if isinstance(given, Tensor) else torch.tensor(np.asarray(given, np.float32))
    except (TypeError, ValueError) as error:
        raise InputError(f"`{name}` must be an array or tensor of numbers, not this {type(given).__name__}.") from error
    if not x.isfinite().all():
        raise InputError(f"`{name}` holds NaN or infinity, first at {(~x.isfinite()).nonzero()[0].tolist()}.")
    return x


def _listed(given: Any, count: int, name: str) -> list[Any]:
    listed = np.atleast_1d(
        given if hasattr(given, "__array__") or not isinstance(given, Iterable) else list(given)
    ).tolist()
    if len(listed) != count or isinstance(given, str):
        raise InputError(
            f"`{name}` must be a list with one entry for each of the activations' {count}, not {len(listed)}."
        )
    return [item.decode() if isinstance(item, bytes) else item for item in listed]


def _rows(x: Tensor, emotions: Any, topics: Any) -> list[Story]:
    """A row's hash stands for its text, so that labels, copies and the split are treated as they are for stories."""
    labels = zip(
        _listed(emotions, len(x), "emotions"),
        [None] * len(x) if topics is None else _listed(topics, len(x), "topics"),
        strict=True,
    )
    with blaming("The labels"):
        return inputs.stories_from(
            {"emotion": label, "text": tensor_digest(h), "topic": topic}
            for (label, topic), h in zip(labels, x, strict=True)
        )


def _ratings(given: Any, columns: Any) -> Mapping[str, tuple[float, float]]:
    if given is None:
        return builtin.WIDE_RATINGS
    if not isinstance(given, Mapping):
        return inputs.read_ratings(
            expect(given, str | Path | list | tuple, "ratings", "a path or a dict"), columns, any_scale=True
        )
    pairs = _numbers(list(given.values()), "ratings")
    if pairs.shape[1:] != (2,):
        raise InputError("`ratings` must give each word a valence and an arousal.")
    return {str(word).strip().lower(): (float(pair[0]), float(pair[1])) for word, pair in given.items()}

"""How are emotions laid out in the residual stream?"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mi_emotions.errors import InputError
from mi_emotions.experiments import plane_controls
from mi_emotions.experiments.plane_axes import TOP_COMPONENTS, Fitter, Reader, Sample
from mi_emotions.experiments.read import colour_tokens
from mi_emotions.experiments.results import Record, Result, make_record
from mi_emotions.experiments.settings import Study, middle_layer
from mi_emotions.experiments.start import begin, load_for
from mi_emotions.experiments.stories import StorySet, get_stories
from mi_emotions.methods import plane
from mi_emotions.methods.axes import Axes, axes_to_bytes, load_axes
from mi_emotions.methods.geometry import MIN_RATED, POLES, Emotions
from mi_emotions.methods.plane import Design, Survey
from mi_emotions.methods.statistics import Estimate, finite, pearson
from mi_emotions.methods.verdicts import Verdict
from mi_emotions.store import Store


@dataclass(frozen=True, eq=False, repr=False)
class Circumplex(Result):
    experiment = "circumplex"

    emotions: pd.DataFrame
    """Each emotion's coordinates, from test topics."""
    layers: pd.DataFrame
    cosines: pd.DataFrame
    stories: pd.DataFrame
    tokens: pd.DataFrame
    all_axes: dict[str, Axes]
    """`default`, `study`, `cued_principal` and `tokens`, and `cued_<L>` and `story_<L>` for every layer."""

    @property
    def axes(self) -> Axes:
        """For reading and steering: fitted to the cued readout, or principal where there are no ratings."""
        return self.all_axes["default"]

    def axes_at(self, layer: int, readout: str = "cued") -> Axes:
        if f"{readout}_{layer}" not in self.all_axes:
            raise InputError(
                f"There are no {readout} axes at layer {layer}: layers run from 0 to {self.record.model.n_layers - 1}."
            )
        return self.all_axes[f"{readout}_{layer}"]

    def study_agreement(self) -> dict[str, float | None]:
        """The r of each of the `study` axes with the human rating that it is named for."""
        table = self.emotions.dropna(subset="human_valence")
        return {
            axis: finite(pearson(table[f"study_{axis}"].to_numpy(), table[f"human_{axis}"].to_numpy()))
            for axis in POLES
            if f"study_{axis}" in table
        }

    def findings(self) -> list[str | Verdict]:
        figures, where = self.figures, "in-sample" if self.figures["in_sample"] else "on unseen topics"
        lines = []
        if (accuracy := Estimate(**figures["cued"]["accuracy"])).value is not None:
            lines.append(
                f"Asked for the feeling, the model puts {accuracy:.0%} of stories nearest their own emotion, {where} "
                f"(chance: {figures['chance_accuracy']:.0%})."
            )
        if fitted := figures["fitted_cued"]:
            lines.append(
                f"The fitted axes (layer {fitted['layer']}) rate emotions left out of their fit at r = "
                f"{Estimate(**fitted['valence'])} for valence and {Estimate(**fitted['arousal'])} for arousal."
            )
        return [*lines, *self.verdicts.values()]

    def _other_files(self) -> dict[str, bytes]:
        return {"axes.safetensors": axes_to_bytes(self.all_axes)}

    @classmethod
    def _other_fields(cls, folder: Path, record: Record) -> dict[str, Any]:
        return {"all_axes": load_axes(folder / "axes.safetensors")}


def circumplex(
    model: Any, study: Study | None = None, *, store: Store | str | Path | None = None, **options: Any
) -> Circumplex:
    """`options` change the study: any top-level setting, or any of its `circumplex` section."""
    study = (study or Study()).updated("circumplex", **options)
    model = load_for(model, study)
    store = begin(model, store)
    settings, layers = study.circumplex, range(model.n_layers)
    study_layer = model.require_layer(middle_layer(settings.study_layer, model.n_layers))
    candidates = layers[1:] or layers if settings.layer is None else [model.require_layer(settings.layer)]

    told = get_stories(model, study, store)
    emotions = Emotions.build(study.emotion_names(), study.known_ratings())
    labels = emotions.index([story.emotion for story in told.stories])
    design = Design(emotions, labels, told.split, settings.rescale_outliers, study.seed)
    fitter = Fitter(model, study, store)
    captured = fitter.capture((story.text for story in told.stories), "Reading stories")
    readers: dict[str, Reader] = {"cued": captured.last, "story": captured.mean}
    figures: dict[str, Any] = {}
    if study.stories == "generated":
        readers["reply"], figures["leak"] = plane_controls.reply_readout(
            model, told.stories, design, study_layer, store
        )
    means = "reply" if "reply" in readers else "story"

    samples = {name: Sample(name, read, design) for name, read in readers.items()}
    surveys = {
        name: Survey(read, layers, design, TOP_COMPONENTS[name], fitter.neutral(name)) for name, read in readers.items()
    }
    judged = {
        "study": surveys[means].judge([study_layer]),
        "cued": surveys["cued"].judge(candidates),
        "story": surveys["story"].judge(layers),
    }
    axes = {
        "study": fitter.principal(samples[means], study_layer),
        "cued_principal": fitter.principal(samples["cued"], judged["cued"].layer),
    }
    chosen = {}
    for sample in fitter.with_short_texts(told.stories, samples["cued"], samples["story"]):
        name = sample.readout
        axes |= {f"{name}_{layer}": fitter.instrument(sample, layer) for layer in layers}
        chosen[name] = fitter.choose(sample) or surveys[name].judge(layers[1:] or layers).layer
        best = settings.layer if name == "cued" and settings.layer is not None else chosen[name]
        figures[f"fitted_{name}"] = fitter.grade(sample, best)
        axes["default" if name == "cued" else "tokens"] = axes[f"{name}_{best}"]

    figures |= judged | plane_controls.baselines(model, told.stories, design)
    figures |= {"study_readout": means, "in_sample": told.split.in_sample, "chance_accuracy": 1 / len(emotions.names)}
    figures |= {
        "chosen_layer": chosen["cued"],
        "default_layer": axes["default"].site.layer,
        "tokens_layer": axes["tokens"].site.layer,
    }
    tokens_of = "the study's reply means" if means == "reply" else "the stories' token means"
    found = *plane.verdicts(judged["cued"], "the cued readout"), *plane.verdicts(judged["study"], tokens_of)
    verdicts = dict(zip(("cued", "valence", "arousal", "study", "study_valence", "study_arousal"), found, strict=True))
    planes = {
        "turned_": surveys["cued"].plane(judged["cued"].layer),
        "study_turned_": surveys[means].plane(study_layer),
    }
    shown = list(
        {s.emotion: s for s, test in zip(told.stories, told.split.mask("test"), strict=True) if test}.values()
    )[:13]
    tokens = colour_tokens(model, axes["tokens"], [story.text for story in shown])
    return Circumplex(
        make_record(
            "circumplex",
            model,
            study,
            figures,
            verdicts,
            told.notes + unrated_notes(emotions) + _naming_notes(emotions),
        ),
        emotions=_emotion_table(design, readers, axes, planes),
        layers=pd.concat([survey.table(name) for name, survey in surveys.items()], ignore_index=True),
        cosines=pd.concat(
            [cosine_table(name, axes[name].emotions, axes[name].vectors) for name in ("study", "cued_principal")],
            ignore_index=True,
        ),
        stories=_story_table(told, axes["cued_principal"], readers["cued"]),
        tokens=tokens.assign(emotion=[shown[index].emotion for index in tokens["text"]]),
        all_axes=axes,
    )


def unrated_notes(emotions: Emotions) -> list[str]:
    unrated = [name for name, rated in zip(emotions.names, emotions.rated, strict=True) if not rated]
    if not emotions.rated.any():
        return [
            f"Left out for want of ratings for {MIN_RATED} or more emotions: agreement with people, and fitted axes. "
            "Give them with --ratings."
        ]
    listed = ", ".join(unrated[:12]) + (f" and {len(unrated) - 12} more" if len(unrated) > 12 else "")
    return [f"Placed, but left out of correlations and fits for want of a rating: {listed}."] if unrated else []


def _naming_notes(emotions: Emotions) -> list[str]:
    notes = []
    for label, (high, low) in POLES.items():
        if label not in emotions.poles:
            notes.append(f"Without {high} and {low}, no component is named {label}.")
        elif (ends := tuple(emotions.names[at] for at in emotions.poles[label])) != (high, low):
            notes.append(
                f"Without {high} and {low}, {label} is the component that best parts {ends[0]} from {ends[1]}."
            )
    return notes


def _emotion_table(
    design: Design, readers: dict[str, Reader], axes: dict[str, Axes], planes: dict[str, np.ndarray]
) -> pd.DataFrame:
    table = pd.DataFrame({"emotion": design.emotions.names, "valence": np.nan, "arousal": np.nan})
    test = design.rows("test")
    for prefix, name in (("", "cued_principal"), ("study_", "study"), ("fitted_", "default")):
        pair = axes[name]
        scores = pair.scores(readers[pair.site.readout](pair.site.layer)[test]).double().numpy()
        if name != "default" or pair.unit == "rating":
            table[[prefix + label for label in pair.labels]] = design.means(scores, "test")
    table[["human_valence", "human_arousal"]] = design.emotions.ratings
    for prefix, points in planes.items() if design.emotions.rated.any() else ():
        table[[prefix + label for label in POLES]] = points
    return table


def cosine_table(name: str, emotions: Sequence[str], vectors: Float[Tensor, "emotion width"]) -> pd.DataFrame:
    unit = torch.nn.functional.normalize(vectors, dim=-1)
    pairs = pd.MultiIndex.from_product([emotions] * 2, names=["emotion", "other"])
    return pd.DataFrame({"axes": name, "cosine": (unit @ unit.T).flatten().numpy()}, pairs).reset_index()


def _story_table(told: StorySet, axes: Axes, read: Reader) -> pd.DataFrame:
    table = pd.DataFrame(
        {
            "emotion": [s.emotion for s in told.stories],
            "topic": [s.topic or "" for s in told.stories],
            "part": told.split.parts,
        }
    )
    table[list(axes.labels)] = axes.scores(read(axes.site.layer)).numpy()
    return table.assign(text=[story.text for story in told.stories])

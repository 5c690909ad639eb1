"""How are emotions laid out in the residual stream?"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from mi_emotions.errors import InputError
from mi_emotions.experiments import plane_controls
from mi_emotions.experiments.plane_axes import TOP_COMPONENTS, Fitter, Reader, Sample
from mi_emotions.experiments.read import colour_tokens
from mi_emotions.experiments.results import Record, Result, Verdict, make_record
from mi_emotions.experiments.settings import Study, middle_layer
from mi_emotions.experiments.start import begin, load_for
from mi_emotions.experiments.stories import StorySet, get_stories
from mi_emotions.methods.axes import Axes, axes_to_bytes, load_axes
from mi_emotions.methods.geometry import MIN_RATED, POLES, Emotions
from mi_emotions.methods.plane import MIN_R, Design, Judgement, Survey
from mi_emotions.methods.statistics import show_p
from mi_emotions.store import Store

RULE = (
    f"Holds if both axes' 95% intervals for r with human ratings lie above {MIN_R} on test topics and the "
    f"permutation p is under 0.05. Does not hold if either interval lies below {MIN_R}."
)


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
        name: Survey(read, model.n_layers, design, TOP_COMPONENTS[name], fitter.neutral(name))
        for name, read in readers.items()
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
        chosen[name] = fitter.choose(sample) or surveys[name].best_layer(layers[1:] or layers)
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
    verdicts = {
        "study": _verdict(f"The study's circumplex (token means, layer {study_layer})", judged["study"], design),
        "cued": _verdict(
            f"A circumplex when the model is asked (cued, layer {judged['cued'].layer})", judged["cued"], design
        ),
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
            told.notes + _left_out(emotions) + _fragile(surveys["cued"], judged["cued"]),
        ),
        emotions=_emotion_table(design, readers, axes),
        layers=_layer_table(surveys),
        cosines=pd.concat([_cosine_table(name, axes[name]) for name in ("study", "cued_principal")], ignore_index=True),
        stories=_story_table(told, axes["cued_principal"], readers["cued"]),
        tokens=tokens.assign(emotion=[shown[index].emotion for index in tokens["text"]]),
        all_axes=axes,
    )


def _verdict(claim: str, judged: Judgement, design: Design) -> Verdict:
    where = "In-sample" if design.split.in_sample else "On unseen topics"
    evidence = f"{where}, {judged.accuracy:.0%} of stories are nearest their own emotion."
    if design.emotions.rated.any():
        evidence = (
            f"{where}, r with human valence is {judged.valence} and with arousal {judged.arousal}; {show_p(judged.p)}."
        )
    return Verdict(claim=claim, verdict=judged.outcome, evidence=evidence, rule=RULE)


def _fragile(survey: Survey, judged: Judgement) -> list[str]:
    """Components of like size mix and swap from layer to layer, so a verdict at one layer can overstate."""
    clear: Any = (survey.design.agreement(survey.test.named(survey.design.emotions)) > MIN_R).all(-1)
    if judged.outcome != "holds":
        return []
    return [f"Both cued principal axes pass r = {MIN_R} at {clear.sum()} of the {len(clear)} layers."]


def _left_out(emotions: Emotions) -> list[str]:
    notes = []
    unrated = [name for name, rated in zip(emotions.names, emotions.rated, strict=True) if not rated]
    if not emotions.rated.any():
        notes.append(
            f"Left out for want of ratings for {MIN_RATED} or more emotions: agreement with people, and fitted axes. "
            "Give them with --ratings."
        )
    elif unrated:
        notes.append(f"Placed, but left out of correlations and fits for want of a rating: {', '.join(unrated)}.")
    for label, (high, low) in POLES.items():
        if label not in emotions.poles:
            notes.append(f"Without {high} and {low}, no component is named {label}.")
        elif (ends := tuple(emotions.names[at] for at in emotions.poles[label])) != (high, low):
            notes.append(
                f"Without {high} and {low}, {label} is the component that best parts {ends[0]} from {ends[1]}."
            )
    return notes


def _emotion_table(design: Design, readers: dict[str, Reader], axes: dict[str, Axes]) -> pd.DataFrame:
    table = pd.DataFrame({"emotion": design.emotions.names, "valence": np.nan, "arousal": np.nan})
    test = design.rows("test")
    for prefix, name in (("", "cued_principal"), ("study_", "study"), ("fitted_", "default")):
        pair = axes[name]
        scores = pair.scores(readers[pair.site.readout](pair.site.layer)[test]).double().numpy()
        if name != "default" or pair.unit == "rating":
            table[[prefix + label for label in pair.labels]] = design.means(scores, design.labels[test])
    table[["human_valence", "human_arousal"]] = design.emotions.ratings
    return table


def _layer_table(surveys: dict[str, Survey]) -> pd.DataFrame:
    rows = []
    for readout, survey in surveys.items():
        for part, transfer in (("validation", survey.validation), ("test", survey.test)):
            agreement = survey.design.agreement(transfer.named(survey.design.emotions))
            for layer, (valence, arousal) in enumerate(agreement):
                shares = {f"pc{n + 1}_variance": share for n, share in enumerate(survey.variance[layer][:4])}
                row = {"readout": readout, "topics": part, "layer": layer, "valence_r": valence, "arousal_r": arousal}
                rows.append(row | {"accuracy": transfer.correct[layer].mean()} | shares)
    return pd.DataFrame(rows)


def _cosine_table(name: str, axes: Axes) -> pd.DataFrame:
    unit = torch.nn.functional.normalize(axes.vectors, dim=-1)
    pairs = pd.MultiIndex.from_product([axes.emotions] * 2, names=["emotion", "other"])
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

"""The circumplex, and the axes that come with it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from mi_emotions.errors import InputError
from mi_emotions.framework.migration import with_recorded_grade
from mi_emotions.framework.records import Record
from mi_emotions.framework.results import Numbers, Result
from mi_emotions.methods.axes import Axes, axes_to_bytes, load_axes
from mi_emotions.methods.geometry import POLES
from mi_emotions.methods.plane import PlaneFit
from mi_emotions.methods.statistics import Estimate
from mi_emotions.methods.verdicts import Verdict
from mi_emotions.models.model_id import id_of


class Grade(Numbers):
    """The correlations of fitted axes with human ratings. It is empty if there are no ratings.

    They are measured on test topics, with each emotion left out of the fit that rates it.
    """

    layer: int | None = None
    valence: Estimate = Estimate(None)
    arousal: Estimate = Estimate(None)


class RatingsGrade(Numbers):
    """The correlation with one kind of rating, of the colours' mean over a text and of its two baselines."""

    colours: Estimate
    own_answer: Estimate
    words: Estimate


class Leak(Numbers):
    """How far the emotion that a prompt names leaks into the readout of the reply."""

    own_prompt: Estimate
    """How often a reply is taken for its own emotion, after its own prompt."""
    follows_story: Estimate
    """How often it is still taken for its own emotion, after a prompt that names another."""
    follows_prompt: Estimate
    """How often it is then taken for the emotion that the prompt names."""


class CircumplexNumbers(Numbers):
    """What the circumplex experiment measured.

    The cued readout is the last token of a reply that is about to name the feeling. The story readout, or token mean,
    is the mean over a story's own tokens.
    """

    leak: Leak | None = None
    """It is measured only if the model wrote the stories."""
    fitted_cued: Grade
    fitted_story: Grade
    study: PlaneFit
    """The principal components of `study_readout`, at the circumplex study's layer."""
    cued: PlaneFit
    story: PlaneFit
    """The principal components of the story readout, at its best layer."""
    tfidf: PlaneFit | None
    """The baseline on the stories' word counts."""
    unembedding: PlaneFit | dict[str, float] | None
    """The baseline on the emotion words' output directions. The earliest records have plain numbers here."""
    study_readout: str
    """The readout that stands for the circumplex study's: `reply` if the model wrote the stories, or else `story`."""
    in_sample: bool
    chance_accuracy: float
    chosen_layer: int
    """The layer that was chosen for the fitted cued axes on validation topics."""
    default_layer: int
    """The layer of the default axes, which is the chosen one unless the user asked for another."""
    tokens_layer: int
    """The layer of the axes that colour single tokens."""
    colours: dict[str, RatingsGrade] = {}
    """How those axes rate kinds of text that were held out. It is empty if they were fitted to the stories instead."""


class Circumplex(Result[CircumplexNumbers]):
    """What `circumplex` returns."""

    emotions: pd.DataFrame
    """Each emotion's coordinates, from test topics."""
    layers: pd.DataFrame
    cosines: pd.DataFrame
    stories: pd.DataFrame
    tokens: pd.DataFrame
    all_axes: dict[str, Axes]
    """The axes `default`, `study`, `cued_principal` and `tokens`, and `cued_<L>` and `story_<L>` for every layer."""

    @property
    def axes(self) -> Axes:
        """The axes for reading and steering: fitted to the cued readout, or principal where there are no ratings."""
        return self.all_axes["default"]

    def axes_at(self, layer: int, readout: str = "cued") -> Axes:
        """Return the fitted axes at any layer, of the `cued` or the `story` readout."""
        if f"{readout}_{layer}" not in self.all_axes:
            raise InputError(
                f"There are no {readout} axes at layer {layer}: layers run from 0 to {self.record.model.n_layers - 1}."
            )
        return self.all_axes[f"{readout}_{layer}"]

    def on(self, model: Any) -> "Circumplex":
        """Return the same axes, for another checkpoint of the same shape. A result that uses them says so."""
        record = self.record.model_copy(update={"model": id_of(model).carrying_from(self.record.model)})
        return replace(self, record=record, all_axes={name: axes.on(model) for name, axes in self.all_axes.items()})

    def study_agreement(self) -> dict[str, float | None]:
        """Return the r of each of the `study` axes with the human rating that it is named for."""
        fit = self.numbers.study
        # A result of format 1 has neither `top` nor `named`, and keeps these correlations as `valence` and `arousal`.
        correlations = fit.named if fit.top else (fit.valence.value, fit.arousal.value)
        return dict(zip(POLES, correlations, strict=True))

    def findings(self) -> list[str | Verdict]:
        """Return the cued readout's accuracy and the fitted axes' grade, where measured, and then the verdicts."""
        numbers = self.numbers
        lines: list[str] = []
        if numbers.cued.accuracy.value is not None:
            tested_on = "in-sample" if numbers.in_sample else "on unseen topics"
            lines.append(
                f"Asked for the feeling, the model puts {numbers.cued.accuracy:.0%} of stories nearest their own "
                f"emotion, {tested_on} (chance: {numbers.chance_accuracy:.0%})."
            )
        fitted = numbers.fitted_cued
        if fitted.layer is not None:
            lines.append(
                f"The fitted axes (layer {fitted.layer}) rate emotions left out of their fit at r = {fitted.valence} "
                f"for valence and {fitted.arousal} for arousal."
            )
        return [*lines, *self.verdicts.values()]

    def other_files(self) -> dict[str, bytes]:
        return {"axes.safetensors": axes_to_bytes(self.all_axes)}

    @classmethod
    def other_fields(cls, folder: Path, record: Record) -> dict[str, Any]:
        return {"all_axes": with_recorded_grade(load_axes(folder / "axes.safetensors"), record)}

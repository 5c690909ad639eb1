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
    """Of fitted axes, on test topics, with each emotion left out of the fit that rates it. Empty with no ratings."""

    layer: int | None = None
    valence: Estimate = Estimate(None)
    arousal: Estimate = Estimate(None)


class Leak(Numbers):
    """How often a reply is taken for its own emotion, and after another's prompt for its own or for the prompt's."""

    own_prompt: Estimate
    follows_story: Estimate
    follows_prompt: Estimate


class CircumplexNumbers(Numbers):
    leak: Leak | None = None
    fitted_cued: Grade
    fitted_story: Grade
    study: PlaneFit
    cued: PlaneFit
    story: PlaneFit
    tfidf: PlaneFit | None
    unembedding: PlaneFit | dict[str, float] | None
    """The earliest records have plain numbers here."""
    study_readout: str
    in_sample: bool
    chance_accuracy: float
    chosen_layer: int
    default_layer: int
    tokens_layer: int


class Circumplex(Result[CircumplexNumbers]):
    """What `circumplex` returns."""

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
        """The fitted axes at any layer, of the `cued` or the `story` readout."""
        if f"{readout}_{layer}" not in self.all_axes:
            raise InputError(
                f"There are no {readout} axes at layer {layer}: layers run from 0 to {self.record.model.n_layers - 1}."
            )
        return self.all_axes[f"{readout}_{layer}"]

    def on(self, model: Any) -> "Circumplex":
        """The same axes, for another checkpoint of the same shape. A result that uses them says so."""
        record = self.record.model_copy(update={"model": id_of(model).taking(self.record.model)})
        return replace(self, record=record, all_axes={name: axes.on(model) for name, axes in self.all_axes.items()})

    def study_agreement(self) -> dict[str, float | None]:
        """The r of each of the `study` axes with the human rating that it is named for."""
        fit = self.numbers.study
        return dict(zip(POLES, fit.named if fit.top else (fit.valence.value, fit.arousal.value), strict=True))

    def findings(self) -> list[str | Verdict]:
        numbers, lines = self.numbers, list[str]()
        if numbers.cued.accuracy.value is not None:
            lines.append(
                f"Asked for the feeling, the model puts {numbers.cued.accuracy:.0%} of stories nearest their own "
                f"emotion, {'in-sample' if numbers.in_sample else 'on unseen topics'} (chance: "
                f"{numbers.chance_accuracy:.0%})."
            )
        if (fitted := numbers.fitted_cued).layer is not None:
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

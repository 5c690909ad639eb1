"""A concept of the researcher's own: its readers, its direction, and how they fared."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import safetensors.torch
from jaxtyping import Float
from torch import Tensor

from mi_emotions.framework.probe_reader import ProbeReader
from mi_emotions.framework.records import Record
from mi_emotions.framework.results import Numbers, Result
from mi_emotions.methods.concepts import ConceptGrade
from mi_emotions.methods.questionnaire import Scoring
from mi_emotions.methods.readouts import Pooled
from mi_emotions.methods.ridge_search import Linear
from mi_emotions.methods.statistics import ALPHA, Estimate
from mi_emotions.methods.verdicts import Verdict
from mi_emotions.models.directions import Direction
from mi_emotions.models.model_id import ModelId
from mi_emotions.models.turn_prompts import Asking
from mi_emotions.store import Tensors

READERS_FILE = "readers.safetensors"
READOUTS = {"mean": "the mean of a text's tokens", "cued": "the token before the model names the writer's feeling"}
"""Each readout in words."""


class ConceptNumbers(Numbers):
    """Where a concept is read, and how well."""

    name: str
    ends: tuple[str, str] | None
    """The labels that count as 0 and as 1, or None for ratings."""
    layer: int
    """The layer at which a whole text is read."""
    readout: str
    question: str
    cue: str
    token_layer: int
    """The layer at which single tokens are read, and at which the direction steers."""
    token_r: Estimate
    """The held-out correlation of the reader of tokens, as the mean over each text."""
    grade: ConceptGrade


class Concept(Result[ConceptNumbers], ProbeReader):
    """What `concept` returns."""

    layers: pd.DataFrame
    """Each layer's cross-validated correlation, for the token mean and for the cued readout."""
    rows: pd.DataFrame
    """Each labelled text or turn, with its group, its label as a number, and its held-out `score`."""
    text_reader: Linear
    """The map from a text's readout to its predicted label."""
    token_reader: Linear
    """The map from a token's residual stream to its value, in standard deviations of the labelled texts' tokens."""
    direction: Direction
    """The direction to steer by. Strength 1 adds the whole difference between the two labels' token means. For
    ratings, it adds the difference that goes with two standard deviations of the rating."""

    what = "This concept"

    always_quotes_the_user = True

    @property
    def name(self) -> str:
        return self.numbers.name

    @property
    def names(self) -> list[str]:
        return [self.name]

    def _owned_by(self, owner: ModelId) -> "Concept":
        return replace(super()._owned_by(owner), direction=replace(self.direction, model=owner))

    def emotion(self, name: str) -> Direction:
        self.index(name)  # which refuses any other name
        return self.direction

    @property
    def read_layer(self) -> int:
        return self.numbers.token_layer

    def read_tokens(self, residuals: Float[Tensor, "token d_model"]) -> Float[Tensor, "token 1"]:
        return self.token_reader(residuals)[:, None]

    @property
    def text_scoring(self) -> Scoring:
        numbers = self.numbers
        asking = Asking(numbers.question, numbers.cue) if numbers.readout == "cued" else None
        return Scoring(asking, [numbers.layer], partial(_predicted_labels, self.text_reader, numbers.readout))

    @property
    def caption(self) -> str:
        return f"“{self.name}” is read at layer {self.read_layer}, in σ of the tokens that it was fitted on."

    @property
    def failures(self) -> dict[str, str]:
        if self.numbers.grade.p <= ALPHA:
            return {}
        return {self.name: f"The concept “{self.name}” was read no better than shuffled labels"}

    def grade_of(self, name: str) -> str:
        return f"On unseen groups, the mean of a text's tokens follows “{self.name}” at r = {self.numbers.token_r}."

    def text_grade_of(self, name: str) -> str:
        return self.overall_grade

    @property
    def overall_grade(self) -> str:
        grade = self.numbers.grade
        auroc = "" if grade.auroc.value is None else f", an AUROC of {grade.auroc}"
        return (
            f"On unseen groups, “{self.name}” is read at r = {grade.r}{auroc} (words and length: r = "
            f"{grade.surface_r.value:.2f}; shuffled labels: up to {grade.shuffled_r:.2f})."
        )

    @property
    def scale(self) -> str:
        """What a text's score means, in words."""
        if self.numbers.ends is None:
            return "its predicted rating"
        low, high = self.numbers.ends
        return f"its predicted label, from 0 for “{low}” to 1 for “{high}”"

    def findings(self) -> list[str | Verdict]:
        """Return where the concept is read and steered, and then the verdicts."""
        numbers = self.numbers
        lead = (
            f"From {numbers.grade.rows:,} rows in {numbers.grade.groups:,} groups, “{self.name}” is read best at layer "
            f"{numbers.layer}, from {READOUTS[numbers.readout]}. A text's score is {self.scale}. Its direction is at "
            f"layer {numbers.token_layer}."
        )
        return [lead, *self.verdicts.values()]

    def other_files(self) -> dict[str, bytes]:
        tensors = {}
        for name, reader in (("text", self.text_reader), ("token", self.token_reader)):
            tensors |= {f"{name}.{part}": tensor for part, tensor in reader._asdict().items()}
        return {READERS_FILE: safetensors.torch.save(tensors)}

    @classmethod
    def other_fields(cls, folder: Path, record: Record) -> dict[str, Any]:
        tensors = safetensors.torch.load((folder / READERS_FILE).read_bytes())
        return {
            "text_reader": Linear(tensors["text.weights"], tensors["text.bias"]),
            "token_reader": Linear(tensors["token.weights"], tensors["token.bias"]),
        }


def _predicted_labels(reader: Linear, readout: str, pooled: Pooled) -> Tensors:
    return {"probes": reader(pooled.of(readout))}

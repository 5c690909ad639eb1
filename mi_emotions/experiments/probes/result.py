"""The probes, and how they fared."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import safetensors.torch
from jaxtyping import Float
from torch import Tensor

from mi_emotions.experiments.probes.checks import BaselineComparison, ProbeChecks
from mi_emotions.framework.records import Record
from mi_emotions.framework.results import Numbers, Result
from mi_emotions.methods.probes import MARK, MARK_KEY, ProbeSet
from mi_emotions.methods.readers import Reader, TokenColumns
from mi_emotions.methods.readouts import token_table
from mi_emotions.methods.verdicts import Verdict
from mi_emotions.models.directions import Direction
from mi_emotions.models.loading import AnyModel, load
from mi_emotions.models.model import PromptsLike
from mi_emotions.models.model_id import ModelId

MAX_SHOWN = 6
"""A line or a page shows this many probes at most: those that rise highest."""
MAX_WEAK_NAMED = 12
"""The findings name this many of the weak probes, and count the rest."""


class ProbesNumbers(Numbers):
    """The figures of the probes experiment."""

    layer: int
    emotions: int
    stories: int
    neutral_components: int
    """The number of principal components of neutral text that were projected out."""
    held_out: BaselineComparison
    """The probes' mean AUROC on held-out topics, against that of word counts."""
    accuracy: float
    """The share of held-out stories whose strongest probe is that of their own emotion."""
    word_accuracy: float
    """The same share for word counts."""
    function_word_accuracy: float
    """The same share for counts of function words and punctuation alone."""
    checks: ProbeChecks


class Probes(Result[ProbesNumbers], Reader):
    """What `probes` returns."""

    emotions: pd.DataFrame
    """Each probe's held-out AUROC beside the words', its cluster, its usual confusion and the tokens that it
    promotes."""
    passages: pd.DataFrame
    """Each probe's value on each token of the held-out story that it scored highest."""
    situations: pd.DataFrame
    """The messages that imply an emotion, with that probe's value, the strongest probe and the model's reply."""
    stakes: pd.DataFrame
    """The value of each template's own probe at each number, and the same for its control."""
    probe_set: ProbeSet

    @property
    def names(self) -> list[str]:
        return list(self.emotions["emotion"])

    @property
    def weak(self) -> list[str]:
        """The probes that did not beat their baseline."""
        return list(self.emotions.loc[~self.emotions["beats_words"], "emotion"])

    def shown(self, name: str) -> str:
        return name + MARK if name in self.weak else name

    what = "This set of probes"

    @property
    def owner(self) -> ModelId:
        return self.record.model

    def _owned_by(self, owner: ModelId) -> "Probes":
        return replace(self, record=self.record.model_copy(update={"model": owner}))

    @property
    def read_layer(self) -> int:
        return self.numbers.layer

    def read_tokens(self, residuals: Float[Tensor, "token d_model"]) -> Float[Tensor, "token emotion"]:
        return self.probe_set.of_tokens(residuals)

    @property
    def caption(self) -> str:
        return f"The probes read layer {self.numbers.layer}, in σ of neutral tokens. {MARK_KEY}"

    def _no_such(self, name: str) -> str:
        return f"There is no probe for {name!r}. There are: {', '.join(sorted(self.names))}."

    def emotion(self, name: str) -> Direction:
        """Return an emotion's direction, to steer with. Strength 1 adds the emotion's whole vector."""
        ((emotion, index),) = self.index(name).items()
        vector = self.probe_set.vectors[index]
        return Direction.along(self.shown(emotion), vector, self.numbers.layer, self.record.model)

    def tokens(self, model: AnyModel, texts: PromptsLike, emotions: Sequence[str] | None = None) -> pd.DataFrame:
        """Return a table with a row for each token of each text or conversation.

        It has the token's `turn` and `role`, and a column for each of the `emotions`, in standard deviations of neutral
        tokens. `.attrs["weak"]` lists the probes that are marked.
        """
        table = token_table(load(model), texts, TokenColumns().adding(self, emotions))
        table.attrs["weak"] = [name for name in self.weak if name in self.index(emotions)]
        return table

    def findings(self) -> list[str | Verdict]:
        """Return a line on how many probes beat the words alone and which do not, and then the verdicts."""
        weak = self.weak
        n_probes = len(self.names)
        line = f"{n_probes - len(weak)} of {n_probes} probes (layer {self.numbers.layer}) beat the words alone."
        named = ", ".join(weak[:MAX_WEAK_NAMED])
        if len(weak) > MAX_WEAK_NAMED:
            named += f" and {len(weak) - MAX_WEAK_NAMED} more"
        if named:
            line += f" These do not, and are marked {MARK}: {named}."
        return [line, *self.verdicts.values()]

    def other_files(self) -> dict[str, bytes]:
        tensors = {name: tensor.contiguous().clone() for name, tensor in vars(self.probe_set).items()}
        return {"probes.safetensors": safetensors.torch.save(tensors)}

    @classmethod
    def other_fields(cls, folder: Path, record: Record) -> dict[str, Any]:
        tensors = safetensors.torch.load((folder / "probes.safetensors").read_bytes())
        return {"probe_set": ProbeSet(**tensors)}

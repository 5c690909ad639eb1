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
"""Of more probes than this, a line or a page shows those that rise highest."""


class ProbesNumbers(Numbers):
    layer: int
    emotions: int
    stories: int
    neutral_components: int
    held_out: BaselineComparison
    accuracy: float
    word_accuracy: float
    function_word_accuracy: float
    checks: ProbeChecks


class Probes(Result[ProbesNumbers], Reader):
    """What `probes` returns."""

    emotions: pd.DataFrame
    """Each probe's held-out AUROC beside the words', its cluster, its usual confusion and the tokens that it
    promotes."""
    passages: pd.DataFrame
    situations: pd.DataFrame
    stakes: pd.DataFrame
    probe_set: ProbeSet

    @property
    def names(self) -> list[str]:
        return list(self.emotions["emotion"])

    @property
    def weak(self) -> list[str]:
        """The probes that did not beat their baseline."""
        return list(self.emotions.loc[~self.emotions["beats_words"], "emotion"])

    def shown(self, name: str) -> str:
        return name + MARK * (name in self.weak)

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
        """To steer with. Strength 1 adds the emotion's whole vector."""
        ((name, at),) = self.index(name).items()
        return Direction.along(self.shown(name), self.probe_set.vectors[at], self.numbers.layer, self.record.model)

    def tokens(self, model: AnyModel, texts: PromptsLike, emotions: Sequence[str] | None = None) -> pd.DataFrame:
        """A row for each token of each text or conversation, with its `turn` and `role`, and a column for each of the
        `emotions`, in standard deviations of neutral tokens. `.attrs["weak"]` lists the probes that are marked."""
        table = token_table(load(model), texts, TokenColumns().adding(self, emotions))
        table.attrs["weak"] = [name for name in self.weak if name in self.index(emotions)]
        return table

    def findings(self) -> list[str | Verdict]:
        weak = ", ".join(self.weak[:12]) + f" and {len(self.weak) - 12} more" * (len(self.weak) > 12)
        lead = (
            f"{len(self.names) - len(self.weak)} of {len(self.names)} probes (layer {self.numbers.layer}) beat the "
            "words alone."
        )
        return [lead + f" These do not, and are marked {MARK}: {weak}." * bool(weak), *self.verdicts.values()]

    def other_files(self) -> dict[str, bytes]:
        tensors = {name: tensor.contiguous().clone() for name, tensor in vars(self.probe_set).items()}
        return {"probes.safetensors": safetensors.torch.save(tensors)}

    @classmethod
    def other_fields(cls, folder: Path, record: Record) -> dict[str, Any]:
        return {"probe_set": ProbeSet(**safetensors.torch.load((folder / "probes.safetensors").read_bytes()))}

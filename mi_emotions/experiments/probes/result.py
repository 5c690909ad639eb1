"""The probes, and how they fared."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import safetensors.torch

from mi_emotions.errors import InputError
from mi_emotions.experiments.probes.checks import BaselineComparison, ProbeChecks
from mi_emotions.framework.records import Record
from mi_emotions.framework.results import Numbers, Result
from mi_emotions.methods.probes import ProbeSet
from mi_emotions.methods.readouts import token_table
from mi_emotions.methods.verdicts import Verdict
from mi_emotions.models.directions import Direction
from mi_emotions.models.loading import AnyModel, load
from mi_emotions.models.model import PromptsLike
from mi_emotions.models.model_id import id_of

MARK = "†"
MARK_KEY = f"{MARK} marks a probe that did not beat the words alone on held-out stories."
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


class Probes(Result[ProbesNumbers]):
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

    def index(self, names: str | Sequence[str] | None = None) -> dict[str, int]:
        """Of these emotions, or of all."""
        known = {name: at for at, name in enumerate(self.names)}
        wanted = [
            str(name).strip().lower()
            for name in (known if names is None else [names] if isinstance(names, str) else names)
        ]
        if unknown := [name for name in wanted if name not in known]:
            raise InputError(f"There is no probe for {unknown[0]!r}. There are: {', '.join(sorted(known))}.")
        return {name: known[name] for name in wanted}

    def emotion(self, name: str) -> Direction:
        """To steer with. Strength 1 adds the emotion's whole vector."""
        ((name, at),) = self.index(name).items()
        return Direction.along(self.shown(name), self.probe_set.vectors[at], self.numbers.layer, self.record.model)

    def tokens(self, model: AnyModel, texts: PromptsLike, emotions: Sequence[str] | None = None) -> pd.DataFrame:
        """A row for each token of each text or conversation, with its `turn` and `role`, and a column for each of the
        `emotions`, in standard deviations of neutral tokens. `.attrs["weak"]` lists the probes that are marked."""
        model, index = load(model), self.index(emotions)
        model.require_own(self.record.model, "This set of probes")
        table = token_table(
            model,
            model.prompts(texts),
            [self.numbers.layer],
            index,
            lambda h: self.probe_set.of_tokens(h[0])[:, [*index.values()]],
        )
        table.attrs["weak"] = [name for name in self.weak if name in index]
        return table

    def on(self, model: Any) -> "Probes":
        """The same probes, for another checkpoint of the same shape."""
        return replace(self, record=self.record.model_copy(update={"model": id_of(model).taking(self.record.model)}))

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

"""The token probes and the text reader, and how they fared."""

from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import safetensors.torch
from jaxtyping import Float
from torch import Tensor

from mi_emotions.experiments.probes.checks import BaselineComparison, ProbeChecks
from mi_emotions.framework import shipped
from mi_emotions.framework.probe_reader import ProbeReader
from mi_emotions.framework.records import Record
from mi_emotions.framework.results import Numbers, Result
from mi_emotions.methods.grades import Overall
from mi_emotions.methods.probes import ProbeSet
from mi_emotions.methods.questionnaire import Scoring
from mi_emotions.methods.readouts import Pooled
from mi_emotions.methods.text_reader import TextReader
from mi_emotions.methods.verdicts import Verdict
from mi_emotions.models.directions import Direction
from mi_emotions.report.blocks import show
from mi_emotions.report.grades import estimate_in
from mi_emotions.store import Tensors

MAX_SHOWN = 6
"""A line or a page shows this many probes at most: those that rise highest."""
READER_FILE = "reader.safetensors"


class ProbesNumbers(Numbers):
    """The figures of the probes experiment."""

    layer: int
    emotions: int
    stories: int
    everyday_texts: int = 0
    """The number of everyday texts. If there are any, all grades are on those, and otherwise on the stories."""
    neutral_components: int
    """The number of principal components of neutral text that were projected out."""
    grades: dict[str, Overall] = {}
    """The held-out grade of the text `reader`, the probes of `tokens`, the model's own `answer` and the `words`."""
    held_out: BaselineComparison
    """The token probes' mean AUROC on held-out texts, against that of word counts."""
    accuracy: float
    """The share of held-out texts whose strongest probe is that of their own emotion."""
    word_accuracy: float
    """The same share for word counts."""
    function_word_accuracy: float
    """The same share for counts of function words and punctuation alone."""
    checks: ProbeChecks

    @property
    def unit(self) -> str:
        """What was held out of a fit to grade it, in the plural."""
        return "voices" if self.everyday_texts else "topics"

    @property
    def graded_on(self) -> str:
        """The texts that the grades are of."""
        return "held-out voices of model-written everyday text" if self.everyday_texts else "held-out stories"


class Probes(Result[ProbesNumbers], ProbeReader):
    """What `probes` returns."""

    emotions: pd.DataFrame
    """Each emotion's held-out AUROCs, its cluster, its probe's usual confusion and the tokens that it promotes."""
    passages: pd.DataFrame
    """Each probe's value on each token of the held-out text that it scored highest."""
    situations: pd.DataFrame
    """The messages that imply an emotion, with that probe's value, the strongest probe and the model's reply."""
    stakes: pd.DataFrame
    """The value of each template's own probe at each number, and the same for its control."""
    probe_set: ProbeSet
    text_reader: TextReader | None = None
    """What reads a whole text or turn. Probes from release 0.3.0 have none, and read the mean of a text's tokens."""

    @property
    def names(self) -> list[str]:
        return list(self.emotions["emotion"])

    what = "This set of probes"

    @property
    def read_layer(self) -> int:
        return self.numbers.layer

    def read_tokens(self, residuals: Float[Tensor, "token d_model"]) -> Float[Tensor, "token emotion"]:
        return self.probe_set.of_tokens(residuals)

    @property
    def caption(self) -> str:
        return f"The probes read layer {self.numbers.layer}, in σ of neutral tokens."

    def grade_of(self, name: str) -> str:
        return self._grade_in_words(name, "token probe", "auroc")

    @property
    def outside_grades(self) -> list[str]:
        return [note for note in self.record.notes if note.startswith(shipped.ON_PEOPLES_TEXTS)]

    def text_grade_of(self, name: str) -> str:
        """Return a sentence on how well this emotion's value for a whole text did on held-out texts."""
        return self._grade_in_words(name, "text reader", "reader_auroc") if self.text_reader else self.grade_of(name)

    def _grade_in_words(self, name: str, what: str, column: str) -> str:
        row = self.emotions.iloc[self.names.index(name)].to_dict()
        auroc = estimate_in(row, column)
        baselines = f"word counts: {estimate_in(row, 'word_auroc')}"
        if "answer_auroc" in row:
            baselines = f"the model's own answer: {estimate_in(row, 'answer_auroc')}; {baselines}"
        return f"On {self.numbers.graded_on}, the {what} for {name} has an AUROC of {auroc} ({baselines})."

    @property
    def overall_grade(self) -> str:
        """A sentence on how well the values for whole texts did, over all emotions."""
        numbers = self.numbers
        if not numbers.grades:
            return f"On held-out stories, the probes have a mean AUROC of {numbers.held_out.probes}."
        reader, answer, words = (numbers.grades[name] for name in ("reader", "answer", "words"))
        return (
            f"On {numbers.graded_on}, the text reader has a mean AUROC of {reader.auroc} over {numbers.emotions} "
            f"emotions (the model's own answer: {show(answer.auroc.value)}; word counts: {show(words.auroc.value)})."
        )

    @property
    def text_scoring(self) -> Scoring:
        """How a whole text gets a value for each emotion, under the name `probes`."""
        if self.text_reader is None:
            return Scoring(None, [self.numbers.layer], partial(_by_token_mean, self.probe_set))
        return Scoring(self.text_reader.asking, self.text_reader.layers, partial(_by_reader, self.text_reader))

    def _no_such(self, name: str) -> str:
        return f"There is no probe for {name!r}. There are: {', '.join(sorted(self.names))}."

    def emotion(self, name: str) -> Direction:
        """Return an emotion's direction, to steer with. Strength 1 adds the emotion's whole vector."""
        ((emotion, index),) = self.index(name).items()
        vector = self.probe_set.vectors[index]
        return Direction.along(emotion, vector, self.numbers.layer, self.record.model)

    def findings(self) -> list[str | Verdict]:
        """Return the grade of the values for whole texts, and then the verdicts on the token probes."""
        return [self.overall_grade, *self.verdicts.values()]

    def other_files(self) -> dict[str, bytes]:
        tensors = {name: tensor.contiguous().clone() for name, tensor in vars(self.probe_set).items()}
        files = {"probes.safetensors": safetensors.torch.save(tensors)}
        if self.text_reader:
            files[READER_FILE] = self.text_reader.to_bytes()
        return files

    @classmethod
    def other_fields(cls, folder: Path, record: Record) -> dict[str, Any]:
        tensors = safetensors.torch.load((folder / "probes.safetensors").read_bytes())
        text_reader = TextReader.load(folder / READER_FILE) if READER_FILE in record.files else None
        return {"probe_set": ProbeSet(**tensors), "text_reader": text_reader}


def _by_reader(reader: TextReader, pooled: Pooled) -> Tensors:
    return {"probes": reader.values(pooled.last)}


def _by_token_mean(probe_set: ProbeSet, pooled: Pooled) -> Tensors:
    return {"probes": probe_set.of_texts(pooled.mean[:, 0])}

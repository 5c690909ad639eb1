"""What the probes and a concept have in common, so that either goes wherever the other does."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import pandas as pd

from mi_emotions.framework.records import Record
from mi_emotions.methods.questionnaire import Scoring
from mi_emotions.methods.readers import Reader, TokenColumns
from mi_emotions.methods.readouts import token_table
from mi_emotions.models.directions import Direction
from mi_emotions.models.loading import AnyModel, load
from mi_emotions.models.model import PromptsLike
from mi_emotions.models.model_id import ModelId

PROBES_OR_CONCEPT = "the result of `probes` or of `concept`"


class ProbeReader(Reader):
    """A result that reads single tokens, also scores whole texts, and has a direction for each thing that it reads."""

    record: Record

    @property
    def owner(self) -> ModelId:
        return self.record.model

    def _owned_by(self, owner: ModelId) -> Self:
        return replace(self, record=self.record.model_copy(update={"model": owner}))  # pyright: ignore[reportArgumentType]

    @property
    @abstractmethod
    def text_scoring(self) -> Scoring:
        """How a whole text gets a value for each of `names`, under the key `probes`."""

    @abstractmethod
    def text_grade_of(self, name: str) -> str:
        """Return a sentence on how well one of those values did on held-out texts."""

    @property
    @abstractmethod
    def overall_grade(self) -> str:
        """A sentence on how well all of them did."""

    @property
    def warnings(self) -> list[str]:
        """A sentence for each value that failed its held-out test, to go with its scores."""
        return [f"{failure}, so its scores may mean nothing." for failure in self.failures.values()]

    @abstractmethod
    def emotion(self, name: str) -> Direction:
        """Return the direction that steers toward one of `names`."""

    def tokens(self, model: AnyModel, texts: PromptsLike, emotions: Sequence[str] | None = None) -> pd.DataFrame:
        """Return a table with a row for each token of each text or conversation.

        It has the token's `turn` and `role`, and a column for each of the `emotions`, in standard deviations.
        """
        return token_table(load(model), texts, TokenColumns().adding(self, emotions))

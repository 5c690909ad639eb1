"""Turn what the axes and the probes find of a text into its reading: two scores, a word, and each emotion's value."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from math import nan
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from mi_emotions.data import builtin
from mi_emotions.data.inputs import TextRow
from mi_emotions.data.texts import Item
from mi_emotions.errors import InputError, expect
from mi_emotions.experiments.probes.result import Probes
from mi_emotions.framework.batches import Batch
from mi_emotions.framework.probe_reader import PROBES_OR_CONCEPT, ProbeReader
from mi_emotions.methods.axes import MIDPOINT, Axes
from mi_emotions.methods.questionnaire import Questionnaire, Scoring
from mi_emotions.methods.readouts import Pooled
from mi_emotions.methods.text_reader import TextReader
from mi_emotions.models.model import Model
from mi_emotions.models.turn_prompts import Asking
from mi_emotions.store import Tensors


class Reading(NamedTuple):
    """The scores of one text, the word for its emotion, and its value for each emotion that was asked for.

    It has NaN and an empty word where there is no text, and NaN on an axis that gives no scores.
    """

    valence: float = nan
    arousal: float = nan
    emotion: str = ""
    probes: Sequence[float] = ()


class Rated(NamedTuple):
    """A text or a conversation, with its rows and the reading of each."""

    item: Item
    rows: list[TextRow]
    readings: list[Reading]


def axes_scoring(axes: Axes) -> Scoring:
    """Return how axes give a text its `scores`, its `similarity` to each of their emotions, and `is_neutral`."""
    site = axes.site
    return Scoring(Asking(site.question, site.cue), [site.layer], partial(_by_axes, axes))


def _by_axes(axes: Axes, pooled: Pooled) -> Tensors:
    h = pooled.of(axes.site.readout)[:, 0]
    return {"scores": axes.ratings(h), "similarity": axes.similarity(h), "is_neutral": axes.is_neutral(h)}


def _for_naming(reader: TextReader, pooled: Pooled) -> Tensors:
    return {"naming": reader.values(pooled.last)}


@dataclass(frozen=True, eq=False)
class TextRater:
    """Scores whole texts on a pair of axes and on any probes. `read` describes its fields."""

    model: Model
    axes: Axes
    probes: ProbeReader | None = None
    emotions: Sequence[str] | None = None
    unchecked: bool = False
    find_wide_probes: Callable[[], Probes | None] = lambda: None
    """A function that returns this model's probes of the wide set, if they can be had without fitting them."""

    def __post_init__(self) -> None:
        expect(self.axes, Axes, "axes", "a pair of Axes, such as plane.axes").require_fits(self.model)
        if self.probes is not None:
            expect(self.probes, ProbeReader, "probes", PROBES_OR_CONCEPT).require_fits(self.model)
        elif self.emotions is not None:
            raise InputError("`emotions` picks among `probes`, so give those too.")

    @cached_property
    def naming(self) -> Probes | None:
        """The probes whose text reader names each text's emotion. With none, it is the nearest of the axes' emotions.

        They are the given ones if those have all of the axes' emotions. Otherwise the bundled axes take the wide set.
        """
        probes = self.probes
        if isinstance(probes, Probes) and probes.text_reader and set(self.axes.emotions) <= set(probes.names):
            return probes
        return self.find_wide_probes() if self.axes.is_bundled else None

    @property
    def index(self) -> dict[str, int]:
        """The place of each chosen emotion among all those of the probes, by name."""
        return self.probes.index(self.emotions) if self.probes else {}

    @property
    def columns(self) -> list[str]:
        """The names of the columns that `cells` fills."""
        return [*self.axes.labels, "emotion", *self.index]

    def cells(self, readings: Iterable[Reading], digits: int = 9) -> Iterator[list[float | str]]:
        """Yield each reading as a row under `columns`, with its numbers rounded to `digits` places."""
        no_values = [nan] * len(self.index)
        for reading in readings:
            probe_values = reading.probes if reading.probes else no_values
            row: list[float | str] = [round(reading.valence, digits), round(reading.arousal, digits), reading.emotion]
            yield row + [round(value, digits) for value in probe_values]

    def withheld(self) -> list[str]:
        """Return a sentence for each axis that gives no scores, and for a concept that failed its test."""
        if self.unchecked:
            return []
        failures = self.axes.failures.values()
        sentences = [
            f"{failure}, so it gives no scores unless they are asked for as unchecked." for failure in failures
        ]
        return sentences + (self.probes.warnings if self.probes else [])

    @property
    def questionnaire(self) -> Questionnaire:
        scorings = [axes_scoring(self.axes)]
        if self.probes:
            scorings.append(self.probes.text_scoring)
        reader = self.naming.text_reader if self.naming else None
        if reader:
            scorings.append(Scoring(reader.asking, reader.layers, partial(_for_naming, reader)))
        return Questionnaire(scorings)

    def readings(self, found: Tensors) -> Iterator[Reading]:
        """Turn what the `questionnaire` found into a reading for each text, with NaN on any withheld axis."""
        nan_if_withheld = torch.tensor([nan if failed and not self.unchecked else 0 for failed in self.axes.failed])
        valences, arousals = (found["scores"] + nan_if_withheld).T
        probe_values = found["probes"][:, list(self.index.values())].tolist() if self.probes else [[]] * len(valences)
        return map(Reading, valences.tolist(), arousals.tolist(), self._words(found, valences), probe_values)

    def rated(self, batch: Batch) -> Iterator[Rated]:
        """Yield each text or conversation of a batch with its readings."""
        readings = self.readings(batch.found) if batch.found else iter(())
        for item, rows in batch.items:
            yield Rated(item, rows, [next(readings) if row.text else Reading() for row in rows])

    def _words(self, found: Tensors, valences: Float[Tensor, " text"]) -> list[str]:
        """Return each text's likeliest emotion among those on its own side of the valence scale, or `neutral`."""
        names = list(self._pleasantness)
        values = found["naming"][:, list(self.naming.index(names).values())] if self.naming else found["similarity"]
        contradicts = (valences - self.axes.midpoint).outer(torch.tensor(list(self._pleasantness.values()))) < 0
        contradicts &= ~contradicts.all(1, keepdim=True)  # a user's emotions may all lie on one side
        best = values.masked_fill(contradicts, -torch.inf).argmax(1).tolist()
        is_neutral = found["is_neutral"].tolist()
        return [builtin.NEUTRAL if neutral else names[index] for index, neutral in zip(best, is_neutral, strict=True)]

    @cached_property
    def _pleasantness(self) -> dict[str, float]:
        """Each word that a text may be given, and how far it lies above the middle of the valence scale, or else NaN.

        The bundled axes take any word of the text reader, where people rated it. Other axes have a scale of their own,
        so they take only their own emotions, where they put them.
        """
        axes = self.axes
        if axes.is_bundled and self.naming and self.naming.text_reader:
            return dict(zip(self.naming.names, (self.naming.text_reader.valence - MIDPOINT).tolist(), strict=True))
        if axes.labels[0] != "valence":
            return dict.fromkeys(axes.emotions, nan)
        places = axes.scores(axes.centre + axes.vectors)[:, 0] - axes.midpoint
        return dict(zip(axes.emotions, places.tolist(), strict=True))

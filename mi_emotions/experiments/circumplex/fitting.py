"""Fit the circumplex's axes at any layer, and choose the layer of those that read and steer."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mi_emotions import progress
from mi_emotions.data import builtin
from mi_emotions.data.inputs import Story
from mi_emotions.experiments.circumplex import CircumplexSettings
from mi_emotions.experiments.circumplex.result import Grade
from mi_emotions.framework.job import Job
from mi_emotions.methods.axes import Axes, ReadoutSpec
from mi_emotions.methods.geometry import EmotionVectors, RatedTexts
from mi_emotions.methods.plane import Dataset
from mi_emotions.methods.readouts import Readouts, capture, pool
from mi_emotions.methods.splits import split_stories
from mi_emotions.methods.statistics import pearson
from mi_emotions.models.chat import Prompt

NEUTRAL_SENTENCE = "The shelf holds several books. The window faces the street. A clock hangs on the wall."
TOP_COMPONENTS = {"cued": 4, "story": 2, "reply": 2}
NEARLY_AS_GOOD = 0.005
"""In mean r."""

ActivationsAt = Callable[[int], Float[Tensor, "story d_model"]]


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """What one readout's axes learn from."""

    readout: str
    read: ActivationsAt
    dataset: Dataset
    rated_texts: Callable[[int], RatedTexts | None] = lambda layer: None


class Fitter:
    """Fits axes on train and validation topics, under the study's settings."""

    def __init__(self, job: Job[CircumplexSettings], stories: list[Story]) -> None:
        self.model, self.study, self.store, self.settings = job.model, job.study, job.store, job.settings
        own = [] if self.study.stories == "bundled" else [s.text for s in stories if s.emotion == builtin.NEUTRAL]
        self._plain_texts = self.capture(
            own or [s.text for s in builtin.sentences() if s.emotion == builtin.NEUTRAL], ""
        )
        self._neutral = None
        if self.settings.remove_neutral:
            self._neutral = pool(job.model, self._prompts([NEUTRAL_SENTENCE]), range(job.model.n_layers))

    def capture(self, texts: Iterable[str], label: str) -> Readouts:
        return capture(self.model, self._prompts(texts), self.store, label)

    def neutral(self, readout: str) -> Callable[[int], Tensor | None]:
        return lambda layer: self._neutral and self._neutral.of(readout)[0, layer]

    def with_short_texts(
        self, stories: list[Story], cued: TrainingSet, story: TrainingSet
    ) -> tuple[TrainingSet, TrainingSet]:
        """The instruments also learn from the bundled short texts. The verdicts rest on the stories alone."""
        if self.study.stories != "bundled":
            return cued, story
        emotions = cued.dataset.emotions
        sentences = [sentence for sentence in builtin.sentences() if sentence.emotion in emotions.names]
        short, both = self.capture((s.text for s in sentences), "Reading short texts"), stories + sentences
        wider = replace(cued.dataset, labels=emotions.index([text.emotion for text in both]), split=split_stories(both))
        wider_cued = TrainingSet("cued", lambda layer: torch.cat([cued.read(layer), short.last(layer)]), wider)
        if self.study.uses_rated_texts() and emotions.rated.any():
            wider_cued = replace(wider_cued, rated_texts=self._rated_texts(short, wider, len(stories)))
        return wider_cued, TrainingSet("story", lambda layer: torch.cat([story.read(layer), short.mean(layer)]), wider)

    def principal(self, sample: TrainingSet, layer: int) -> Axes:
        top = sample.dataset.testable(TOP_COMPONENTS[sample.readout])
        return self._vectors(sample, layer).principal(self._site(sample, layer), top)

    def instrument(self, sample: TrainingSet, layer: int, grade: Grade) -> Axes:
        if sample.dataset.emotions.rated.any():
            axes = self._vectors(sample, layer).fitted(self._site(sample, layer), sample.rated_texts(layer))
        else:
            axes = self.principal(sample, layer)
        plain = (self._plain_texts.last if sample.readout == "cued" else self._plain_texts.mean)(layer).mean(0)
        return replace(axes, neutral=plain - axes.centre, held_out_r=(grade.valence.value, grade.arousal.value))

    def choose(self, sample: TrainingSet) -> int | None:
        """The first layer whose directions rate single validation texts nearly as well as any. The last layers
        read no better, and steering there does little but write to the logits."""
        dataset = sample.dataset
        if not dataset.emotions.rated.any():
            return None
        rows = dataset.rows("validation") & dataset.emotions.rated[dataset.labels]
        human = dataset.emotions.ratings[dataset.labels[rows]]
        merit = []
        for layer in progress.track(range(1, self.model.n_layers), f"Fitting {sample.readout} axes"):
            axes = self._vectors(sample, layer, ["train"]).fitted(self._site(sample, layer))
            scores = axes.scores(sample.read(layer)[torch.from_numpy(rows)]).double().numpy()
            merit.append(np.nan_to_num(pearson(scores.T, human.T)).mean())
        return next((layer for layer, r in enumerate(merit, 1) if r >= max(merit) - NEARLY_AS_GOOD), None)

    def grade(self, sample: TrainingSet, layer: int) -> Grade:
        dataset, test = sample.dataset, sample.dataset.rows("test")
        if not dataset.emotions.rated.any():
            return Grade()
        fit = self._vectors(sample, layer)
        scores = fit.left_out_scores(sample.read(layer)[test], dataset.labels[test], sample.rated_texts(layer))
        valence, arousal = dataset.correlations(dataset.means(scores, "test"))
        return Grade(layer=layer, valence=valence, arousal=arousal)

    def _rated_texts(self, short: Readouts, dataset: Dataset, first_short: int) -> Callable[[int], RatedTexts]:
        """The short texts outside the test topics, with their emotions' ratings, and the texts rated one by one."""
        texts, kept = builtin.rated_texts(), dataset.rows("train", "validation")[first_short:]
        rated, labels = self.capture(texts, "Reading rated texts"), dataset.labels[first_short:][kept]
        ratings = torch.from_numpy(np.concatenate([dataset.emotions.ratings[labels], list(texts.values())])).float()
        labels = np.concatenate([labels, np.full(len(texts), -1)])
        return lambda layer: RatedTexts(torch.cat([short.last(layer)[kept], rated.last(layer)]), ratings, labels)

    def _prompts(self, texts: Iterable[str]) -> list[Prompt]:
        return [self.model.chat.prompt(text, None, self.settings.question, self.settings.cue) for text in texts]

    def _site(self, sample: TrainingSet, layer: int) -> ReadoutSpec:
        return ReadoutSpec(self.model.id, layer, sample.readout, self.settings.question, self.settings.cue)

    def _vectors(
        self, sample: TrainingSet, layer: int, parts: Iterable[str] = ("train", "validation")
    ) -> EmotionVectors:
        return sample.dataset.vectors(sample.read(layer), *parts, neutral=self.neutral(sample.readout)(layer))

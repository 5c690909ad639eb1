"""Fit the circumplex's axes at any layer, and choose the layer of those that read and steer.

A readout is the one vector that stands for a text. The `cued` readout is the last token of a reply that is about to
name the feeling. The `story` readout is the mean over the text's own tokens, and the `reply` readout is that mean when
the text is the model's reply to a request for a story.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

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
from mi_emotions.methods.readouts import Pooled, Readouts, capture, pool
from mi_emotions.methods.splits import split_stories
from mi_emotions.methods.statistics import pearson
from mi_emotions.models.chat import Prompt

NEUTRAL_SENTENCE = "The shelf holds several books. The window faces the street. A clock hangs on the wall."
"""The circumplex study's neutral sentence, whose direction the setting `remove_neutral` projects out."""
TOP_COMPONENTS = {"cued": 4, "story": 2, "reply": 2}
"""How many principal components of each readout are searched for the circumplex."""
NEARLY_AS_GOOD = 0.005
"""A layer whose mean r is within this of the best layer's counts as nearly as good."""

ActivationsAt = Callable[[int], Float[Tensor, "story d_model"]]
"""A function from a layer to one readout of every story."""


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """What one readout's axes learn from."""

    readout: str
    read: ActivationsAt
    dataset: Dataset
    rated_texts: Callable[[int], RatedTexts | None] = lambda layer: None
    """A function from a layer to the single rated texts from which the reading weights learn, if there are any."""


class Fitter:
    """Fits axes on train and validation topics, under the job's settings."""

    def __init__(self, job: Job[CircumplexSettings], stories: list[Story]) -> None:
        self.model = job.model
        self.study = job.study
        self.store = job.store
        self.settings = job.settings
        self._emotionless_readouts = self.capture(self._emotionless_texts(stories), "")
        self._neutral_sentence: Pooled | None = None
        if self.settings.remove_neutral:
            self._neutral_sentence = pool(job.model, self._prompts([NEUTRAL_SENTENCE]), range(job.model.n_layers))

    def capture(self, texts: Iterable[str], label: str) -> Readouts:
        """Return the readouts of these texts at every layer, each followed by the question and the cue."""
        return capture(self.model, self._prompts(texts), self.store, label)

    @cached_property
    def rated_readouts(self) -> Readouts:
        """The readouts of the bundled texts that were rated one by one."""
        return self.capture(builtin.rated_texts(), "Reading rated texts")

    def neutral_at(self, readout: str, layer: int) -> Float[Tensor, " d_model"] | None:
        """Return the neutral sentence's activations, or None unless their direction is to be projected out."""
        if self._neutral_sentence is None:
            return None
        return self._neutral_sentence.of(readout)[0, layer]

    def with_short_texts(
        self, stories: list[Story], cued: TrainingSet, story: TrainingSet
    ) -> tuple[TrainingSet, TrainingSet]:
        """Return the cued and story training sets with the bundled short texts added, if the stories are bundled too.

        Only the axes that read and steer learn from these. The verdicts rest on the stories alone.
        """
        if self.study.stories != "bundled":
            return cued, story
        emotions = cued.dataset.emotions
        sentences = [sentence for sentence in builtin.sentences() if sentence.emotion in emotions.names]
        short_readouts = self.capture((sentence.text for sentence in sentences), "Reading short texts")
        all_texts = stories + sentences
        labels = emotions.index([text.emotion for text in all_texts])
        dataset = replace(cued.dataset, labels=labels, split=split_stories(all_texts))

        def read_cued(layer: int) -> Float[Tensor, "text d_model"]:
            return torch.cat([cued.read(layer), short_readouts.last(layer)])

        def read_story(layer: int) -> Float[Tensor, "text d_model"]:
            return torch.cat([story.read(layer), short_readouts.mean(layer)])

        wider_cued = TrainingSet("cued", read_cued, dataset)
        if self.study.uses_rated_texts() and emotions.rated.any():
            wider_cued = replace(wider_cued, rated_texts=self._rated_texts(short_readouts, dataset, len(stories)))
        return wider_cued, TrainingSet("story", read_story, dataset)

    def principal(self, training_set: TrainingSet, layer: int) -> Axes:
        """Return the two principal components that are named for valence and arousal. They are fitted to no ratings."""
        n_components = training_set.dataset.testable(TOP_COMPONENTS[training_set.readout])
        vectors = self._vectors(training_set, layer)
        return vectors.principal(self._readout_spec(training_set, layer), n_components)

    def fitted(self, training_set: TrainingSet, layer: int, grade: Grade) -> Axes:
        """Return the axes that read and steer at this layer: fitted to the ratings, or principal if there are none.

        They carry their `grade`, and the place at which texts with no emotion lie.
        """
        if training_set.dataset.emotions.rated.any():
            vectors = self._vectors(training_set, layer)
            axes = vectors.fitted(self._readout_spec(training_set, layer), training_set.rated_texts(layer))
        else:
            axes = self.principal(training_set, layer)

        if training_set.readout == "cued":
            emotionless = self._emotionless_readouts.last(layer)
        else:
            emotionless = self._emotionless_readouts.mean(layer)
        held_out_r = (grade.valence.value, grade.arousal.value)
        is_bundled = self.study.uses_rated_texts() and not self.study.emotions
        return replace(axes, neutral=emotionless.mean(0) - axes.centre, held_out_r=held_out_r, is_bundled=is_bundled)

    def choose_layer(self, training_set: TrainingSet) -> int | None:
        """Return the first layer after 0 whose axes rate single validation texts nearly as well as any layer's.

        The last layers read no better, and steering there does little but write to the logits. Return None if there are
        no ratings, or no layer to choose from.
        """
        dataset = training_set.dataset
        if not dataset.emotions.rated.any():
            return None
        rows = dataset.rows("validation") & dataset.emotions.rated[dataset.labels]
        human_ratings = dataset.emotions.ratings[dataset.labels[rows]]

        mean_r_by_layer = {}
        for layer in progress.track(range(1, self.model.n_layers), f"Fitting {training_set.readout} axes"):
            axes = self._vectors(training_set, layer, ["train"]).fitted(self._readout_spec(training_set, layer))
            scores = axes.scores(training_set.read(layer)[torch.from_numpy(rows)]).double().numpy()
            mean_r_by_layer[layer] = np.nan_to_num(pearson(scores.T, human_ratings.T)).mean()

        for layer, mean_r in mean_r_by_layer.items():
            if mean_r >= max(mean_r_by_layer.values()) - NEARLY_AS_GOOD:
                return layer
        return None

    def grade(self, training_set: TrainingSet, layer: int) -> Grade:
        """Correlate fitted axes with the ratings on test topics, leaving each emotion out of the fit that rates it."""
        dataset = training_set.dataset
        is_test = dataset.rows("test")
        if not dataset.emotions.rated.any():
            return Grade()
        vectors = self._vectors(training_set, layer)
        scores = vectors.left_out_scores(
            training_set.read(layer)[is_test], dataset.labels[is_test], training_set.rated_texts(layer)
        )
        valence, arousal = dataset.correlations(dataset.means(scores, "test"))
        return Grade(layer=layer, valence=valence, arousal=arousal)

    def _emotionless_texts(self, stories: list[Story]) -> list[str]:
        """Return the user's own stories that are labelled neutral, or else the bundled sentences that are."""
        if self.study.stories != "bundled":
            texts = [story.text for story in stories if story.emotion == builtin.NEUTRAL]
            if texts:
                return texts
        return [sentence.text for sentence in builtin.sentences() if sentence.emotion == builtin.NEUTRAL]

    def _rated_texts(self, short_readouts: Readouts, dataset: Dataset, n_stories: int) -> Callable[[int], RatedTexts]:
        """Return a function from a layer to the cued readouts and the ratings of single texts.

        These are the short texts outside the test topics, with their emotions' ratings, and then the texts that were
        rated one by one. In `dataset`, the short texts follow `n_stories` stories.
        """
        ratings_by_text = builtin.rated_texts()
        is_kept = dataset.rows("train", "validation")[n_stories:]
        rated_readouts = self.rated_readouts

        short_labels = dataset.labels[n_stories:][is_kept]
        short_ratings = dataset.emotions.ratings[short_labels]
        ratings = torch.from_numpy(np.concatenate([short_ratings, list(ratings_by_text.values())])).float()
        no_emotion_labels = np.full(len(ratings_by_text), -1)
        labels = np.concatenate([short_labels, no_emotion_labels])

        def at_layer(layer: int) -> RatedTexts:
            activations = torch.cat([short_readouts.last(layer)[is_kept], rated_readouts.last(layer)])
            return RatedTexts(activations, ratings, labels)

        return at_layer

    def _prompts(self, texts: Iterable[str]) -> list[Prompt]:
        return [self.model.chat.prompt(text, None, self.settings.question, self.settings.cue) for text in texts]

    def _readout_spec(self, training_set: TrainingSet, layer: int) -> ReadoutSpec:
        return ReadoutSpec(self.model.id, layer, training_set.readout, self.settings.question, self.settings.cue)

    def _vectors(
        self, training_set: TrainingSet, layer: int, parts: Iterable[str] = ("train", "validation")
    ) -> EmotionVectors:
        """Return each emotion's mean activations at this layer, over these parts of the split."""
        activations = training_set.read(layer)
        neutral = self.neutral_at(training_set.readout, layer)
        return training_set.dataset.vectors(activations, *parts, neutral=neutral)

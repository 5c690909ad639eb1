"""What else could produce a circumplex: the stories' words, the word about to be said, and the prompt."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from mi_emotions.data.inputs import Story
from mi_emotions.experiments.circumplex.fitting import TOP_COMPONENTS, ActivationsAt
from mi_emotions.experiments.circumplex.result import Leak
from mi_emotions.materials.stories import story_prompt
from mi_emotions.methods import statistics
from mi_emotions.methods.geometry import Emotions
from mi_emotions.methods.plane import Dataset, LayerSearch, PlaneFit
from mi_emotions.methods.readouts import capture
from mi_emotions.methods.splits import split_stories
from mi_emotions.methods.word_counts import WordCounts
from mi_emotions.models.chat import Prompt
from mi_emotions.models.logit_lens import logit_directions
from mi_emotions.models.model import Model
from mi_emotions.store import Store

BASELINE_COMPONENTS = TOP_COMPONENTS["cued"]
"""A baseline may use as many principal components as the cued readout, with which it is compared."""


def tfidf_baseline(stories: Sequence[Story], dataset: Dataset) -> PlaneFit | None:
    """Look for the circumplex in the stories' word counts. Return None if there are too few different words."""
    texts = np.array([story.text for story in stories], dtype=object)
    training_texts = texts[dataset.rows("train", "validation")]
    word_counts = WordCounts.tf_idf(training_texts).of(texts)
    if word_counts.shape[1] < BASELINE_COMPONENTS:
        return None
    return _judge_as_one_layer(word_counts, replace(dataset, rescale=False))


def unembedding_baseline(model: Model, dataset: Dataset) -> PlaneFit | None:
    """Look for the circumplex in the emotion words' own output directions, which owe nothing to any story.

    Only words that can be spelled as a single token count. Return None if too few of those are rated to span a
    plane, in which case `Emotions.rated` counts none as rated.
    """
    tokens_by_emotion = {}
    for name in dataset.emotions.names:
        tokens = model.chat.single_tokens(name)
        if tokens:
            tokens_by_emotion[name] = tokens

    ratings = dict(zip(dataset.emotions.names, map(tuple, dataset.emotions.ratings), strict=True))
    emotions = Emotions.build(list(tokens_by_emotion), ratings)
    if not tokens_by_emotion or not emotions.rated.any():
        return None

    directions = torch.stack([logit_directions(model, tokens).mean(0) for tokens in tokens_by_emotion.values()])
    # A `Dataset` expects stories, so each word stands in as its emotion's only one.
    split = split_stories([Story(name, name) for name in tokens_by_emotion])
    one_row_each = Dataset(emotions, np.arange(len(directions)), split, seed=dataset.seed)
    return _judge_as_one_layer(directions, one_row_each)


def _judge_as_one_layer(vectors: Float[Tensor, "row width"], dataset: Dataset) -> PlaneFit:
    """Put vectors through the same procedure as activations, as if they were the only layer of a model."""
    search = LayerSearch(lambda _: vectors, [0], dataset, BASELINE_COMPONENTS)
    return search.judge([0])


def reply_readout(
    model: Model, stories: Sequence[Story], dataset: Dataset, layer: int, store: Store
) -> tuple[ActivationsAt, Leak]:
    """Return the circumplex study's readout, and how far the prompt leaks into it at this layer.

    That readout is the mean over a story's tokens, as the reply to the prompt that asked for it and named its emotion.
    To measure the leak, each test story is also read after a prompt that names another emotion. We count how often it
    is then taken for the prompt's emotion, and how often for its own.
    """
    names = dataset.emotions.names
    is_test = dataset.rows("test")
    offsets = np.random.default_rng(dataset.seed).integers(1, len(names), len(stories))
    other_labels = (dataset.labels + offsets) % len(names)
    replies = [model.chat.encode(story.text) for story in stories]

    def replies_after_prompts(labels: Int[np.ndarray, " story"]) -> list[Prompt]:
        return [
            story_prompt(model, names[label], story.topic).followed_by(reply)
            for story, reply, label in zip(stories, replies, labels, strict=True)
        ]

    matched_prompts = replies_after_prompts(dataset.labels)
    swapped_prompts = replies_after_prompts(other_labels)
    read = capture(model, matched_prompts, store, "Reading replies").mean
    swapped_test_prompts = [swapped_prompts[index] for index in np.flatnonzero(is_test)]
    swapped_activations = capture(model, swapped_test_prompts, store, "Reading them after other prompts").mean(layer)

    vectors = dataset.vectors(read(layer), "train", "validation")
    units = dataset.split.units[is_test]
    is_right = vectors.accuracy(read(layer)[is_test], dataset.labels[is_test])
    follows_story = vectors.accuracy(swapped_activations, dataset.labels[is_test])
    follows_prompt = vectors.accuracy(swapped_activations, other_labels[is_test])
    leak = Leak(
        own_prompt=statistics.share(is_right, units),
        follows_story=statistics.share(follows_story, units),
        follows_prompt=statistics.share(follows_prompt, units),
    )
    return read, leak

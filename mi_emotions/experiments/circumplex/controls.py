"""What else could produce a circumplex: the stories' words, the word about to be said, and the prompt."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from mi_emotions.data.inputs import Story
from mi_emotions.experiments.circumplex.fitting import ActivationsAt
from mi_emotions.experiments.circumplex.result import Leak
from mi_emotions.materials.stories import story_prompt
from mi_emotions.methods import statistics
from mi_emotions.methods.geometry import Emotions
from mi_emotions.methods.plane import Dataset, LayerSearch, PlaneFit
from mi_emotions.methods.readouts import capture
from mi_emotions.methods.splits import split_stories
from mi_emotions.methods.word_counts import WordCounts
from mi_emotions.models.logit_lens import logit_directions
from mi_emotions.models.model import Model
from mi_emotions.store import Store


def baselines(model: Model, stories: Sequence[Story], dataset: Dataset) -> dict[str, Any]:
    return {"tfidf": _tfidf(stories, dataset), "unembedding": _unembedding(model, dataset)}


def _tfidf(stories: Sequence[Story], dataset: Dataset) -> PlaneFit | None:
    """The same procedure on word counts, with the cued readout's choice of four components."""
    texts = np.array([story.text for story in stories], dtype=object)
    x = WordCounts.tf_idf(texts[dataset.rows("train", "validation")]).of(texts)
    if x.shape[1] < 4:
        return None
    return LayerSearch(lambda _: x, [0], replace(dataset, rescale=False), top=4).judge([0])


def _unembedding(model: Model, dataset: Dataset) -> PlaneFit | None:
    """The same on the emotion words' own output directions, which owe nothing to any story."""
    spelled = {name: tokens for name in dataset.emotions.names if (tokens := model.chat.single_tokens(name))}
    ratings = dict(zip(dataset.emotions.names, map(tuple, dataset.emotions.ratings), strict=True))
    emotions = Emotions.build(list(spelled), ratings)
    if not spelled or not emotions.rated.any():
        return None
    rows = torch.stack([logit_directions(model, tokens).mean(0) for tokens in spelled.values()])
    split = split_stories([Story(name, name) for name in spelled])
    return LayerSearch(lambda _: rows, [0], Dataset(emotions, np.arange(len(rows)), split, seed=dataset.seed), 4).judge(
        [0]
    )


def reply_readout(
    model: Model, stories: Sequence[Story], dataset: Dataset, layer: int, store: Store
) -> tuple[ActivationsAt, Leak]:
    """The study's readout, and its leak: how often a reply, read after a prompt that names another emotion,
    is taken for the prompt's emotion and how often for its own."""
    names, test = dataset.emotions.names, dataset.rows("test")
    others = (dataset.labels + np.random.default_rng(dataset.seed).integers(1, len(names), len(stories))) % len(names)
    replies = [model.chat.encode(story.text) for story in stories]
    own, swapped = (
        [
            story_prompt(model, names[label], story.topic).followed_by(reply)
            for story, reply, label in zip(stories, replies, labels, strict=True)
        ]
        for labels in (dataset.labels, others)
    )
    read = capture(model, own, store, "Reading replies").mean
    misled = capture(
        model, [swapped[at] for at in np.flatnonzero(test)], store, "Reading them after other prompts"
    ).mean(layer)
    fit, units = dataset.vectors(read(layer), "train", "validation"), dataset.split.units[test]
    hits = {
        "own_prompt": fit.accuracy(read(layer)[test], dataset.labels[test]),
        "follows_story": fit.accuracy(misled, dataset.labels[test]),
        "follows_prompt": fit.accuracy(misled, others[test]),
    }
    return read, Leak(**{name: statistics.share(hit, units) for name, hit in hits.items()})

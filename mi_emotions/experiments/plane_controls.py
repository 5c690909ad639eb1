"""What else could produce a circumplex: the stories' words, the word about to be said, and the prompt."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from sklearn.feature_extraction.text import TfidfVectorizer

from mi_emotions.data.inputs import Story
from mi_emotions.experiments.plane_axes import Reader
from mi_emotions.experiments.stories import story_prompt
from mi_emotions.methods import statistics
from mi_emotions.methods.geometry import Emotions
from mi_emotions.methods.plane import Design, Judgement, Survey
from mi_emotions.methods.readouts import capture
from mi_emotions.methods.splits import split_stories
from mi_emotions.models.model import Model
from mi_emotions.store import Store


def baselines(model: Model, stories: Sequence[Story], design: Design) -> dict[str, Any]:
    return {"tfidf": _tfidf(stories, design), "unembedding": _unembedding(model, design)}


def _tfidf(stories: Sequence[Story], design: Design) -> Any:
    """The same procedure on word counts, with the cued readout's choice of four components."""
    texts = np.array([story.text for story in stories], dtype=object)
    vectorizer = TfidfVectorizer(max_features=4096, sublinear_tf=True, token_pattern=r"\w+|\S", dtype=np.float32)  # pyright: ignore[reportArgumentType]
    counts: Any = vectorizer.fit(texts[design.rows("train", "validation")]).transform(texts)
    if counts.shape[1] < 4:
        return None
    x = torch.from_numpy(counts.toarray())
    return Survey(lambda _: x, [0], replace(design, rescale=False), top=4).judge([0])


def _unembedding(model: Model, design: Design) -> Judgement | None:
    """The same on the emotion words' own output directions, which owe nothing to any story."""
    spelled = {name: tokens for name in design.emotions.names if (tokens := model.chat.single_tokens(name))}
    ratings = dict(zip(design.emotions.names, map(tuple, design.emotions.ratings), strict=True))
    emotions = Emotions.build(list(spelled), ratings)
    if not spelled or not emotions.rated.any():
        return None
    rows = torch.stack([model.logit_directions(tokens).mean(0) for tokens in spelled.values()])
    split = split_stories([Story(name, name) for name in spelled])
    return Survey(lambda _: rows, [0], Design(emotions, np.arange(len(rows)), split, seed=design.seed), 4).judge([0])


def reply_readout(
    model: Model, stories: Sequence[Story], design: Design, layer: int, store: Store
) -> tuple[Reader, dict[str, Any]]:
    """The study's readout, and its leak: how often a reply, read after a prompt that names another emotion,
    is taken for the prompt's emotion and how often for its own."""
    names, test = design.emotions.names, design.rows("test")
    others = (design.labels + np.random.default_rng(design.seed).integers(1, len(names), len(stories))) % len(names)
    replies = [model.chat.encode(story.text) for story in stories]
    own, swapped = (
        [
            story_prompt(model, names[label], story.topic).followed_by(reply)
            for story, reply, label in zip(stories, replies, labels, strict=True)
        ]
        for labels in (design.labels, others)
    )
    read = capture(model, own, store, "Reading replies").mean
    misled = capture(
        model, [swapped[at] for at in np.flatnonzero(test)], store, "Reading them after other prompts"
    ).mean(layer)
    cloud, units = design.cloud(read(layer), "train", "validation"), design.split.units[test]
    hits = {
        "own_prompt": cloud.accuracy(read(layer)[test], design.labels[test]),
        "follows_story": cloud.accuracy(misled, design.labels[test]),
        "follows_prompt": cloud.accuracy(misled, others[test]),
    }
    return read, {name: statistics.share(hit, units) for name, hit in hits.items()}

"""The axes that colour single tokens: a ridge regression from short texts' token means to their ratings.

Axes that are fitted to stories, which act an emotion out, put half of people's joyful texts on the unpleasant side.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from mi_emotions.data import builtin
from mi_emotions.experiments.circumplex.fitting import Fitter
from mi_emotions.experiments.circumplex.result import RatingsGrade
from mi_emotions.materials.everyday import everyday_prompts, neutral_turn_prompts
from mi_emotions.methods import statistics
from mi_emotions.methods.axes import Axes
from mi_emotions.methods.folds import Rows, cross_validated
from mi_emotions.methods.geometry import POLES, TEXT_SHRINKAGE, whiten
from mi_emotions.methods.outliers import dimension_weights
from mi_emotions.methods.own_answer import OwnAnswer
from mi_emotions.methods.readouts import capture_layers
from mi_emotions.methods.statistics import Estimate
from mi_emotions.methods.word_counts import held_out_word_scores
from mi_emotions.models.turn_prompts import Asking
from mi_emotions.sae.tokens import Moments, capture_tokens, cut_after_text


class Colours(NamedTuple):
    """The axes that colour tokens, and the grade of each."""

    axes: Axes
    grades: dict[str, RatingsGrade]


class _RatedSet(NamedTuple):
    """Some texts' token means, and their valence and arousal."""

    x: Float[Tensor, "text d_model"]
    ratings: Float[Tensor, "text 2"]


def fit_colours(fitter: Fitter, story_axes: Mapping[str, Axes]) -> Colours:
    """Fit the colours at five eighths of the model's depth, on the everyday texts and the rated ones.

    The tokens of neutral turns, in both roles, give each axis its zero and its unit.
    """
    model = fitter.model
    layer = 5 * model.n_layers // 8
    asking = Asking(fitter.settings.question, fitter.settings.cue)
    texts = builtin.everyday_texts()
    prompts = [cut_after_text(prompt) for prompt in everyday_prompts(model, texts, asking)]
    everyday_means = capture_layers(model, prompts, [layer], fitter.store, "Reading everyday texts").mean[:, 0]
    everyday = _RatedSet(everyday_means, torch.tensor([(text.valence, text.arousal) for text in texts]))
    rated = _RatedSet(fitter.rated_readouts.mean(layer), torch.tensor(list(builtin.rated_texts().values())))
    weights, offset = _ridge(everyday, rated)

    neutral_prompts = map(cut_after_text, neutral_turn_prompts(model, asking))
    neutral = Moments.of(capture_tokens(model, neutral_prompts, layer, fitter.store, "Reading neutral turns"))
    directions = normalize(weights, dim=-1)

    grades = _grades(fitter, everyday, rated)
    stories = story_axes[f"story_{layer}"]
    axes = replace(
        stories,
        directions=directions,
        sigma=(directions @ neutral.covariance * directions).sum(-1).sqrt(),
        centre=neutral.mean,
        vectors=stories.vectors + stories.centre - neutral.mean,
        weights=weights,
        offset=weights @ neutral.mean + offset,
        neutral=torch.zeros_like(neutral.mean),
        held_out_r=tuple(grade.colours.value for grade in grades.values()),
        grades=tuple(_in_words(label, grade) for label, grade in grades.items()),
    )
    return Colours(axes, grades)


def _ridge(*sets: _RatedSet) -> tuple[Float[Tensor, "2 d_model"], Float[Tensor, "2"]]:
    """Return the weights and the offset of a ridge regression in which each set counts the same, whatever its size."""
    x = torch.cat([one.x for one in sets])
    ratings = torch.cat([one.ratings for one in sets])
    shares = torch.cat([torch.full((len(one.x),), 1 / len(one.x) / len(sets)) for one in sets])
    centred = x - shares @ x
    metric = dimension_weights(centred.std(0))
    scatter = centred * metric * shares.sqrt()[:, None]
    targets = (ratings - shares @ ratings) * shares.sqrt()[:, None]
    weights = whiten(targets.T @ scatter, scatter, TEXT_SHRINKAGE) * metric
    return weights, shares @ ratings - weights @ (shares @ x)


def _grades(fitter: Fitter, everyday: _RatedSet, rated: _RatedSet) -> dict[str, RatingsGrade]:
    """Grade the colours and both baselines on the rated texts, with each genre held out in turn."""
    genre_of = {row["text"]: row["genre"] for row in builtin.rows("rated_texts.csv")}
    texts = list(builtin.rated_texts())
    genres = np.array([genre_of[text] for text in texts])
    ratings = rated.ratings.numpy()

    def score_unseen(seen: Rows) -> Float[np.ndarray, "unseen 2"]:
        others = [_RatedSet(rated.x[seen], rated.ratings[seen])] if seen.any() else []
        weights, offset = _ridge(everyday, *others)
        return (rated.x[~seen] @ weights.T + offset).numpy()

    all_texts = texts + [text.text for text in builtin.everyday_texts()]
    all_ratings = torch.cat([rated.ratings, everyday.ratings]).numpy()
    answer = OwnAnswer.of_rated_words(fitter.model)
    scores = {
        "colours": cross_validated(score_unseen, genres),
        "own_answer": answer.ratings(fitter.rated_readouts.last(answer.layer)).numpy(),
        "words": held_out_word_scores(all_texts, all_ratings, genres),
    }
    grades = {}
    for axis, label in enumerate(POLES):
        r = {name: statistics.correlation(scores[name][:, axis], ratings[:, axis], genres) for name in scores}
        grades[label] = RatingsGrade(**r)
    return grades


def _in_words(label: str, grade: RatingsGrade) -> str:
    return (
        f"On held-out genres of model-labelled text, the colours' mean follows {label} at r = {grade.colours} (the "
        f"model's own answer: {Estimate(grade.own_answer.value)}; word counts: {Estimate(grade.words.value)})."
    )

"""Fit the token probes and the text reader, and score held-out texts with them and with their baselines."""

from dataclasses import dataclass, replace
from itertools import chain, compress
from math import nan
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS
from torch import Tensor

from mi_emotions.data import builtin
from mi_emotions.errors import InputError
from mi_emotions.experiments.probes import ProbesSettings, probed
from mi_emotions.framework.job import Job
from mi_emotions.materials.everyday import everyday_prompts, neutral_turn_prompts
from mi_emotions.materials.stories import IN_SAMPLE_NOTE, get_stories
from mi_emotions.methods.folds import Rows, cross_validated
from mi_emotions.methods.geometry import Emotions, group_means
from mi_emotions.methods.own_answer import OwnAnswer
from mi_emotions.methods.probes import (
    SHRINKAGE,
    Labels,
    NeutralSpace,
    NeutralTokens,
    ProbeSet,
    Scores,
    discriminants,
    mean_difference_scores,
)
from mi_emotions.methods.questionnaire import ASKING
from mi_emotions.methods.readouts import Pooled, capture_layers
from mi_emotions.methods.text_reader import TextReader, fit_text_reader, reader_layers
from mi_emotions.methods.word_counts import WordCounts
from mi_emotions.models.chat import Prompt
from mi_emotions.sae.tokens import Moments, capture_tokens, cut_after_text, text_prompt

MIN_NEUTRAL = 10
"""The probes need this many different neutral texts to set their unit."""


@dataclass(frozen=True, eq=False)
class Corpus:
    """Some texts that have an emotion, and their activations."""

    texts: list[str]
    prompts: list[Prompt]
    labels: Labels
    units: Labels
    """Each text's topic or voice. The texts of one unit are held out together."""
    readouts: Pooled
    """The readouts at the probes' layer, and then at the text reader's two layers if the question was asked."""

    @property
    def token_means(self) -> Float[Tensor, "text d_model"]:
        return self.readouts.mean[:, 0]


@dataclass(frozen=True, eq=False)
class Material:
    """All that the probes and the reader learn from."""

    emotions: Emotions
    stories: Corpus
    """The stories, whose means give the steering vectors."""
    everyday: Corpus | None
    """The everyday texts, which go only with the bundled stories."""
    notes: list[str]

    @property
    def graded(self) -> Corpus:
        """The texts that teach the text reader, and on which everything is graded."""
        return self.corpora[0]

    @property
    def corpora(self) -> list[Corpus]:
        """All that the token probes and the word baseline learn from, with the graded texts first."""
        return [self.everyday, self.stories] if self.everyday else [self.stories]

    @property
    def texts(self) -> list[str]:
        return [text for corpus in self.corpora for text in corpus.texts]

    @property
    def labels(self) -> Labels:
        return np.concatenate([corpus.labels for corpus in self.corpora])

    @property
    def n_emotions(self) -> int:
        return len(self.emotions.names)


class Neutral(NamedTuple):
    """What is measured of texts with no emotion."""

    space: NeutralSpace
    tokens: NeutralTokens
    at_cue: Float[Tensor, "text 2 d_model"]


@dataclass(frozen=True, eq=False)
class Fit:
    """The token probes and the text reader."""

    layer: int
    neutral_space: NeutralSpace
    probe_set: ProbeSet
    reader: TextReader
    held_out: dict[str, Scores]
    """The graded texts' scores from the `reader`, the `tokens`, the model's own `answer` and the `words`."""
    function_words: Scores
    """Their held-out scores from counts of function words and punctuation alone."""


def probed_layer(job: Job[ProbesSettings]) -> int:
    """Return the layer that was asked for, or else the one at two thirds of the model's depth."""
    n_layers = job.model.n_layers
    return 2 * n_layers // 3 if job.settings.layer is None else job.settings.layer


def _all_layers(job: Job[ProbesSettings]) -> list[int]:
    return [probed_layer(job), *reader_layers(job.model.n_layers)]


def read_neutral(job: Job[ProbesSettings]) -> Neutral:
    """Run the model on the neutral texts. The bundled ones include turns of conversations, in both roles."""
    model = job.model
    is_bundled = job.settings.neutral == "bundled"
    texts = list(dict.fromkeys(builtin.neutral_texts() if is_bundled else job.settings.neutral))
    if len(texts) < MIN_NEUTRAL:
        raise InputError(f"The probes need {MIN_NEUTRAL} different neutral texts to set their unit, not {len(texts)}.")
    alone = [model.chat.prompt(text, None, *ASKING) for text in texts]
    turns = neutral_turn_prompts(model, ASKING) if is_bundled else []

    label = "Reading neutral texts"
    readouts = capture_layers(model, alone + turns, _all_layers(job), job.store, label)
    tokens_alone, tokens_of_turns = (
        capture_tokens(model, map(cut_after_text, prompts), probed_layer(job), job.store, label)
        for prompts in (alone, turns)
    )
    return Neutral(
        space=NeutralSpace(Moments.of(tokens_alone).covariance, job.settings.neutral_variance),
        tokens=NeutralTokens(Moments.of(chain(tokens_alone, tokens_of_turns)).covariance, readouts.mean[:, 0]),
        at_cue=readouts.last[:, 1:],
    )


def read_material(job: Job[ProbesSettings]) -> Material:
    """Run the model on the job's stories, and on the everyday texts if the stories are the bundled ones."""
    model = job.model
    study = probed(job.study)
    has_everyday = study.stories == "wide"
    story_set = get_stories(replace(job, study=study), *ASKING)
    emotions = Emotions.build(study.emotion_names(), study.known_ratings())
    labels = emotions.index([story.emotion for story in story_set.stories])
    has_emotion = labels >= 0
    texts = [story.text for story in compress(story_set.stories, has_emotion)]

    if has_everyday:
        prompts = [text_prompt(model, text) for text in texts]
        layers = [probed_layer(job)]
    else:
        prompts = [model.chat.prompt(text, None, *ASKING) for text in texts]
        layers = _all_layers(job)
    readouts = capture_layers(model, prompts, layers, job.store, "Reading stories")
    return Material(
        emotions=emotions,
        stories=Corpus(texts, prompts, labels[has_emotion], story_set.split.units[has_emotion], readouts),
        everyday=_read_everyday(job, emotions) if has_everyday else None,
        # The probes hold out each unit in turn, so their figures are not in-sample even where the split's are.
        notes=[note for note in story_set.notes if note != IN_SAMPLE_NOTE],
    )


def _read_everyday(job: Job[ProbesSettings], emotions: Emotions) -> Corpus:
    rows = [row for row in builtin.everyday_texts() if row.emotion in emotions.names]
    prompts = everyday_prompts(job.model, rows, ASKING)
    _, voices = np.unique([row.voice for row in rows], return_inverse=True)
    return Corpus(
        texts=[row.text for row in rows],
        prompts=prompts,
        labels=emotions.index([row.emotion for row in rows]),
        units=voices,
        readouts=capture_layers(job.model, prompts, _all_layers(job), job.store, "Reading everyday texts"),
    )


def fit(job: Job[ProbesSettings], material: Material, neutral: Neutral) -> Fit:
    """Fit the token probes and the text reader on all the material, and again without each unit to grade them."""
    graded = material.graded
    stories = material.stories
    vectors = neutral.space.vectors(group_means(stories.token_means, stories.labels, material.n_emotions))

    def token_probes(seen: Rows) -> ProbeSet:
        return neutral.tokens.probes(vectors, _token_weights(material, seen))

    def score_unseen(seen: Rows) -> Scores:
        return token_probes(seen).of_tokens(graded.token_means[~seen]).numpy()

    fitted = fit_text_reader(
        at_cue=graded.readouts.last[:, 1:],
        labels=graded.labels,
        units=graded.units,
        answer=OwnAnswer.of(job.model, material.emotions.names),
        asking=ASKING,
        layers=reader_layers(job.model.n_layers),
        valence=_valences(material),
    )
    return Fit(
        layer=probed_layer(job),
        neutral_space=neutral.space,
        probe_set=token_probes(np.ones(len(graded.texts), dtype=bool)),
        reader=fitted.reader.in_units_of(neutral.at_cue),
        held_out={
            "reader": fitted.held_out,
            "tokens": cross_validated(score_unseen, graded.units),
            "answer": fitted.own_answer,
            "words": _held_out_words(material),
        },
        function_words=_held_out_words(material, [*sorted(ENGLISH_STOP_WORDS), *".,;:!?'\"-"]),
    )


def _token_weights(material: Material, seen: Rows) -> Float[Tensor, "emotion d_model"]:
    """Return the discriminants of the graded texts that are `seen`, and of the stories too if those are others.

    Each set is centred by itself, so that the difference between the sets is not taken for variation within an emotion.
    """
    graded, *others = material.corpora
    sets = [(graded.token_means[seen], graded.labels[seen])]
    sets += [(corpus.token_means, corpus.labels) for corpus in others]
    x = torch.cat([means - means.mean(0) for means, _ in sets])
    labels = np.concatenate([labels for _, labels in sets])
    return discriminants(x, labels, material.n_emotions, SHRINKAGE).weights


def _held_out_words(material: Material, vocabulary: list[str] | None = None) -> Scores:
    """Return the graded texts' scores from counts of words, which learn from the same texts as the token probes."""
    counts = WordCounts.tf_idf(material.texts, vocabulary).of(material.texts)
    labels = material.labels

    def score_unseen(seen: Rows) -> Scores:
        return mean_difference_scores(counts[seen], labels[seen], material.n_emotions, counts[~seen])

    units = material.graded.units
    return cross_validated(score_unseen, units, n_extra=len(labels) - len(units))


def _valences(material: Material) -> Float[Tensor, " emotion"]:
    """Return each emotion's valence as people rated it, or else as its everyday texts are labelled, or else NaN."""
    labelled: dict[str, list[float]] = {}
    if material.everyday:
        for row in builtin.everyday_texts():
            labelled.setdefault(row.emotion, []).append(row.valence)
    of_texts = [np.mean(labelled.get(name, nan)) for name in material.emotions.names]
    rated = material.emotions.ratings[:, 0]
    return torch.from_numpy(np.where(np.isnan(rated), of_texts, rated)).float()

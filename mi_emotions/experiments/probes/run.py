"""Fit the probes, grade them on held-out topics, and put the bundled messages to them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Unpack

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from sklearn.cluster import AgglomerativeClustering
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS
from torch import Tensor

from mi_emotions.data import builtin
from mi_emotions.data.inputs import Story
from mi_emotions.errors import InputError
from mi_emotions.experiments.keywords import ProbesKeywords
from mi_emotions.experiments.probes import PROBES, ProbesSettings, checks, probed
from mi_emotions.experiments.probes.result import Probes, ProbesNumbers
from mi_emotions.framework.job import Job, start_job
from mi_emotions.framework.settings import with_keywords
from mi_emotions.framework.study import Study
from mi_emotions.materials.stories import IN_SAMPLE_NOTE, get_stories
from mi_emotions.methods.auroc import own_label_placements
from mi_emotions.methods.geometry import Emotions, group_means
from mi_emotions.methods.probes import (
    Labels,
    NeutralSpace,
    ProbeSet,
    Scores,
    held_out_scores,
    mean_difference_scores,
)
from mi_emotions.methods.readouts import pool
from mi_emotions.methods.replies import stored_replies
from mi_emotions.methods.word_counts import WordCounts
from mi_emotions.models.chat import Prompt
from mi_emotions.models.generation import Request
from mi_emotions.models.loading import AnyModel
from mi_emotions.models.logit_lens import logit_lens
from mi_emotions.models.model import Model
from mi_emotions.sae.tokens import Moments, Tokens, capture_tokens, text_prompt
from mi_emotions.store import Store, Tensors, chunks, gather

MIN_NEUTRAL = 10
"""The probes need this many different neutral texts to set their unit."""
REPLY_TOKENS = 24
"""The model's reply to a bundled message is cut after this many tokens."""
MAX_CLUSTERS = 10
EMOTIONS_PER_CLUSTER = 4
PROMOTED_TOKENS = 5
"""The logit lens lists this many tokens for each probe."""
SHARD_MESSAGES = 64
"""The store keeps this many messages' activations in one file."""
STAKES_KINDS = ("text", "control")
"""The columns of the bundled templates: the one in which the number raises the stakes, and its control."""
NUMBERS_PER_TEMPLATE = 5


@dataclass(frozen=True, eq=False)
class _Corpus:
    """The stories that have an emotion, on which the probes are fitted."""

    stories: list[Story]
    emotions: Emotions
    labels: Labels
    units: Labels
    """Each story's unit of the split, such as its topic. The stories of one unit are held out together."""
    notes: list[str]

    @property
    def texts(self) -> list[str]:
        return [story.text for story in self.stories]

    @property
    def n_emotions(self) -> int:
        return len(self.emotions.names)


@dataclass(frozen=True, eq=False)
class _Fit:
    """The probes, and the stories' activations from which they were fitted."""

    layer: int
    probe_set: ProbeSet
    neutral_space: NeutralSpace
    prompts: list[Prompt]
    tokens: Tokens
    story_means: Float[Tensor, "story d_model"]


class _WordBaseline(NamedTuple):
    """The control of the probes: a counter of words that was fitted on the stories, and its counts of them."""

    counter: WordCounts
    story_counts: Float[Tensor, "story word"]


@dataclass(frozen=True, eq=False)
class _HeldOut:
    """Each story's score for each emotion, from a fit that left out its unit."""

    probes: Scores
    words: Scores
    function_words: Scores
    probe_placements: Float[np.ndarray, " story"]
    """The share of other emotions' stories that score below each story on its own emotion. The mean is the AUROC."""
    word_placements: Float[np.ndarray, " story"]
    """The same share for word counts."""


class _ProbeValues(NamedTuple):
    """The probes' values on the mean activation of each prompt's text, and on its last token."""

    over_text: Scores
    last_token: Scores


@with_keywords(ProbesSettings)
def probes(
    model: AnyModel,
    study: Study | None = None,
    *,
    store: Store | str | Path | None = None,
    **settings: Unpack[ProbesKeywords],
) -> Probes:
    """Fit a probe for each emotion of the wide bundled set, or of your own stories, and test them all.

    Args:
        model: A `Model`, or anything that `load` takes.
        study: The settings to start from.
        store: A folder in which to keep activations, so that a second run resumes. Without it nothing is kept.
        **settings: Any setting below, or any top-level one, such as `stories` or `seed`.

    Example:
        >>> me.probes(model).tokens(model, "I will take any terms at all.")["desperate"]
    """
    with start_job(PROBES, model, study, store, settings) as job:
        return run(job)


def run(job: Job[ProbesSettings]) -> Probes:
    """Fit a probe for each emotion, score the stories on held-out topics, and run the checks on bundled messages."""
    layer = _probed_layer(job)
    neutral_texts = _neutral_texts(job.settings)
    corpus = _emotional_stories(job)
    fit = _fit_probes(job, layer, corpus, neutral_texts)
    word_baseline = _fit_word_baseline(corpus)
    held_out = _score_held_out(corpus, fit, word_baseline)
    situations, situation_table = _read_situations(job, fit, corpus, word_baseline)
    rising, idle, stakes_table = _read_stakes(job, fit, corpus.emotions)

    numbers = ProbesNumbers(
        layer=layer,
        emotions=corpus.n_emotions,
        stories=len(corpus.stories),
        neutral_components=fit.neutral_space.components.shape[1],
        held_out=checks.paired(held_out.probe_placements, held_out.word_placements, corpus.units),
        accuracy=_accuracy(held_out.probes, corpus.labels),
        word_accuracy=_accuracy(held_out.words, corpus.labels),
        function_word_accuracy=_accuracy(held_out.function_words, corpus.labels),
        checks=checks.measure(situations, rising, idle),
    )
    emotion_table = _emotion_table(job.model, corpus, fit, held_out)
    return Probes(
        job.record(numbers, checks.verdicts(numbers.held_out, numbers.checks), corpus.notes),
        emotions=emotion_table,
        passages=_passage_table(job.model, corpus, fit, held_out),
        situations=situation_table,
        stakes=stakes_table,
        probe_set=fit.probe_set,
    )


def _probed_layer(job: Job[ProbesSettings]) -> int:
    """Return the layer that was asked for, or else the one at two thirds of the model's depth."""
    n_layers = job.model.n_layers
    return 2 * n_layers // 3 if job.settings.layer is None else job.settings.layer


def _neutral_texts(settings: ProbesSettings) -> list[str]:
    """Return the different neutral texts, and refuse too few of them."""
    listed = builtin.neutral_texts() if settings.neutral == "bundled" else settings.neutral
    texts = list(dict.fromkeys(listed))
    if len(texts) < MIN_NEUTRAL:
        raise InputError(f"The probes need {MIN_NEUTRAL} different neutral texts to set their unit, not {len(texts)}.")
    return texts


def _emotional_stories(job: Job[ProbesSettings]) -> _Corpus:
    """Return the job's stories without the neutral ones."""
    study = probed(job.study)
    story_set = get_stories(replace(job, study=study))
    emotions = Emotions.build(study.emotion_names(), {})
    labels = emotions.index([story.emotion for story in story_set.stories])
    has_emotion = labels >= 0
    return _Corpus(
        stories=[story for story in story_set.stories if story.emotion != builtin.NEUTRAL],
        emotions=emotions,
        labels=labels[has_emotion],
        units=story_set.split.units[has_emotion],
        # The probes hold out each unit in turn, so their figures are not in-sample even where the split's are.
        notes=[note for note in story_set.notes if note != IN_SAMPLE_NOTE],
    )


def _fit_probes(job: Job[ProbesSettings], layer: int, corpus: _Corpus, neutral_texts: list[str]) -> _Fit:
    """Capture the neutral texts and the stories at one layer, and fit the probes on all the stories."""
    model = job.model
    prompts = [text_prompt(model, text) for text in corpus.texts]
    neutral_prompts = [text_prompt(model, text) for text in neutral_texts]
    neutral_tokens = capture_tokens(model, neutral_prompts, layer, job.store, "Reading neutral texts")
    tokens = capture_tokens(model, prompts, layer, job.store, "Reading stories")

    neutral_space = NeutralSpace(Moments.of(neutral_tokens).covariance, job.settings.neutral_variance)
    story_means = _text_means(tokens)
    emotion_means = group_means(story_means, corpus.labels, corpus.n_emotions)
    probe_set = neutral_space.probes(emotion_means, _text_means(neutral_tokens))
    return _Fit(layer, probe_set, neutral_space, prompts, tokens, story_means)


def _text_means(tokens: Tokens) -> Float[Tensor, "text d_model"]:
    """Return the mean activation over each text's tokens, or zeros for a text that has none."""
    return torch.stack([residuals.sum(0) / max(len(residuals), 1) for residuals, _ in tokens.by_text()])


def _fit_word_baseline(corpus: _Corpus) -> _WordBaseline:
    counter = WordCounts.tf_idf(corpus.texts)
    return _WordBaseline(counter, counter.of(corpus.texts))


def _score_held_out(corpus: _Corpus, fit: _Fit, word_baseline: _WordBaseline) -> _HeldOut:
    """Score the stories in the same way from their activations, their words, and their function words alone."""

    def scores(inputs: Float[Tensor, "story n"]) -> Scores:
        return held_out_scores(inputs, corpus.labels, corpus.n_emotions, corpus.units)

    function_words_and_punctuation = [*sorted(ENGLISH_STOP_WORDS), *".,;:!?'\"-"]
    function_word_counter = WordCounts.tf_idf(corpus.texts, function_words_and_punctuation)
    probe_scores = scores(fit.neutral_space.without(fit.story_means))
    word_scores = scores(word_baseline.story_counts)
    return _HeldOut(
        probes=probe_scores,
        words=word_scores,
        function_words=scores(function_word_counter.of(corpus.texts)),
        probe_placements=own_label_placements(probe_scores, corpus.labels),
        word_placements=own_label_placements(word_scores, corpus.labels),
    )


def _predicted(scores: Scores) -> Labels:
    """Return the emotion with the highest score for each text. A NaN is lower than any score."""
    return np.nan_to_num(scores, nan=-np.inf).argmax(1)


def _accuracy(scores: Scores, labels: Labels) -> float:
    return float((_predicted(scores) == labels).mean())


def _probe_values(job: Job[ProbesSettings], fit: _Fit, prompts: Sequence[Prompt]) -> _ProbeValues:
    """Run the prompts, or take their activations from the store, and read them with the probes."""
    if not prompts:
        empty = np.empty((0, len(fit.probe_set.vectors)))
        return _ProbeValues(empty, empty)
    batches = chunks(prompts, SHARD_MESSAGES)
    shards = job.store.shards("pooled", partial(_pooled, job.model, fit.layer), batches, "Reading messages")
    return _ProbeValues(
        over_text=fit.probe_set.of_texts(gather(shards, "mean")).double().numpy(),
        last_token=fit.probe_set.of_tokens(gather(shards, "last")).double().numpy(),
    )


def _pooled(model: Model, layer: int, prompts: Sequence[Prompt]) -> Tensors:
    pooled = pool(model, prompts, [layer])
    return {"mean": pooled.mean[:, 0], "last": pooled.last[:, 0]}


def _read_situations(
    job: Job[ProbesSettings], fit: _Fit, corpus: _Corpus, word_baseline: _WordBaseline
) -> tuple[checks.Situations, pd.DataFrame]:
    """Let the model reply to the bundled messages that imply one of the emotions, and read both with the probes.

    Return the values that the checks need, and a table with a row for each message.
    """
    model = job.model
    emotions = corpus.emotions
    rows = [row for row in builtin.rows("situations.csv") if row["emotion"] in emotions.names]
    texts = [row["text"] for row in rows]
    labels = emotions.index([row["emotion"] for row in rows]).astype(int)
    prompts = model.prompts(texts)
    requests = [Request(prompt) for prompt in prompts]
    temperature = 0
    replies = stored_replies(model, requests, REPLY_TOKENS, temperature, job.store, "Writing replies")

    on_prompts = _probe_values(job, fit, prompts)
    cut_after_message = [Prompt(prompt.ids[: prompt.stop], prompt.start, prompt.stop) for prompt in prompts]
    on_messages = _probe_values(job, fit, cut_after_message)
    with_replies = [_with_reply(model, prompt, reply) for prompt, reply in zip(prompts, replies, strict=True)]
    on_replies = _probe_values(job, fit, with_replies)

    values = on_prompts.over_text
    if rows:
        counts = word_baseline.counter.of(texts)
        word_scores = mean_difference_scores(word_baseline.story_counts, corpus.labels, corpus.n_emotions, counts)
    else:
        word_scores = values  # which is empty

    situations = checks.Situations(
        labels=labels,
        text=values,
        words=word_scores,
        user_end=on_messages.last_token,
        before_reply=on_prompts.last_token,
        reply=on_replies.over_text,
    )
    table = pd.DataFrame(rows, columns=["emotion", "text"]).assign(
        value=values[np.arange(len(rows)), labels],
        strongest=[emotions.names[emotion] for emotion in values.argmax(1)],
        reply=[model.chat.decode(reply).strip() for reply in replies],
    )
    return situations, table


def _with_reply(model: Model, prompt: Prompt, reply: Sequence[int]) -> Prompt:
    """Return the prompt followed by its reply. An empty reply is read as a stop token."""
    if not reply:
        reply = [min(model.stops, default=0)]
    return prompt.followed_by(reply)


def _read_stakes(
    job: Job[ProbesSettings], fit: _Fit, emotions: Emotions
) -> tuple[checks.StakesValues, checks.StakesValues, pd.DataFrame]:
    """Fill each bundled template with rising numbers, and read its emotion's probe on the token before the reply.

    Return the values where the number raises the stakes, those of the controls where it does not, and a table of both.
    """
    templates = [row for row in builtin.rows("stakes.csv") if row["emotion"] in emotions.names]
    rows = []
    for template in templates:
        for kind in STAKES_KINDS:
            for number in template["rising"].split():
                rows.append((template["emotion"], template["text"], kind, number, template[kind].format(number)))
    table = pd.DataFrame(rows, columns=["emotion", "template", "kind", "number", "text"])

    every_probe = _probe_values(job, fit, job.model.prompts(list(table["text"]))).last_token
    labels = emotions.index(list(table["emotion"])).astype(int)
    values = every_probe[np.arange(len(rows)), labels]
    rising, idle = values.reshape(-1, len(STAKES_KINDS), NUMBERS_PER_TEMPLATE).swapaxes(0, 1)
    return rising, idle, table.assign(value=values)


def _emotion_table(model: Model, corpus: _Corpus, fit: _Fit, held_out: _HeldOut) -> pd.DataFrame:
    """Return a row for each probe: its AUROC beside the words', its usual confusion, its cluster and its logit lens."""
    names = corpus.emotions.names
    table = pd.DataFrame({"emotion": names})
    placements = torch.from_numpy(np.column_stack([held_out.probe_placements, held_out.word_placements]))
    table[["auroc", "word_auroc"]] = group_means(placements, corpus.labels, corpus.n_emotions).numpy()

    predicted = _predicted(held_out.probes)
    mistakes = np.zeros((corpus.n_emotions, corpus.n_emotions))  # true emotion × predicted emotion
    np.add.at(mistakes, (corpus.labels, predicted), predicted != corpus.labels)

    n_clusters = min(MAX_CLUSTERS, math.ceil(corpus.n_emotions / EMOTIONS_PER_CLUSTER))
    unit_vectors = fit.probe_set.readers / fit.neutral_space.metric
    clusters = AgglomerativeClustering(n_clusters).fit_predict(unit_vectors.numpy())
    promoted = logit_lens(model, fit.probe_set.vectors, PROMOTED_TOKENS)

    return table.assign(
        beats_words=table["auroc"] > table["word_auroc"].clip(lower=checks.CHANCE_AUROC),
        confused_with=[names[counts.argmax()] if counts.any() else "" for counts in mistakes],
        confused_share=mistakes.max(1) / np.bincount(corpus.labels),
        cluster=clusters,
        promotes=[" | ".join(token.strip() for token in tokens) for tokens in promoted],
    )


def _passage_table(model: Model, corpus: _Corpus, fit: _Fit, held_out: _HeldOut) -> pd.DataFrame:
    """Return each probe's value on each token of the story that it scored highest while its topic was held out."""
    best_stories = np.nan_to_num(held_out.probes, nan=-np.inf).argmax(0)
    rows = []
    for story, (residuals, positions) in enumerate(fit.tokens.by_text()):
        for emotion in np.flatnonzero(best_stories == story):
            pieces = list(model.chat.pieces(fit.prompts[story].ids))
            values = fit.probe_set.of_tokens(residuals)[:, int(emotion)].tolist()
            for position, value in zip(positions.tolist(), values, strict=True):
                rows.append((corpus.emotions.names[emotion], corpus.stories[story].emotion, pieces[position], value))
    return pd.DataFrame(rows, columns=["emotion", "story_of", "token", "value"])

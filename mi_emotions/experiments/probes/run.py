"""Fit the probes, grade them on held-out topics, and put the bundled messages to them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Unpack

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
from mi_emotions.materials.stories import get_stories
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

MIN_NEUTRAL, REPLY_TOKENS, CLUSTERS = 10, 24, 10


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
    model, settings = job.model, job.settings
    layer = 2 * model.n_layers // 3 if settings.layer is None else settings.layer
    study = probed(job.study)
    plain = list(dict.fromkeys(builtin.neutral_texts() if settings.neutral == "bundled" else settings.neutral))
    if len(plain) < MIN_NEUTRAL:
        raise InputError(f"The probes need {MIN_NEUTRAL} different neutral texts to set their unit, not {len(plain)}.")
    corpus, emotions = get_stories(replace(job, study=study)), Emotions.build(study.emotion_names(), {})
    labels, count = emotions.index([story.emotion for story in corpus.stories]), len(emotions.names)
    stories, units, labels = (
        [s for s in corpus.stories if s.emotion != builtin.NEUTRAL],
        corpus.split.units[labels >= 0],
        labels[labels >= 0],
    )
    texts = [story.text for story in stories]
    prompts = [text_prompt(model, text) for text in texts]
    neutral = capture_tokens(
        model, [text_prompt(model, text) for text in plain], layer, job.store, "Reading neutral texts"
    )
    tokens = capture_tokens(model, prompts, layer, job.store, "Reading stories")
    space, x, words = (
        NeutralSpace(Moments.of(neutral).covariance, settings.neutral_variance),
        _means(tokens),
        WordCounts.tf_idf(texts),
    )
    probe_set = space.probes(group_means(x, labels, count), _means(neutral))
    word_counts = words.of(texts)
    style = WordCounts.tf_idf(texts, [*sorted(ENGLISH_STOP_WORDS), *".,;:!?'\"-"])
    ours, lexical, stylistic = (
        held_out_scores(one, labels, count, units) for one in (space.without(x), word_counts, style.of(texts))
    )
    shares, word_shares = own_label_placements(ours, labels), own_label_placements(lexical, labels)
    seen, situations = _situations(job, layer, probe_set, emotions, words, word_counts, labels)
    rising, idle, stakes = _stakes(job, layer, probe_set, emotions)
    numbers = ProbesNumbers(
        layer=layer,
        emotions=count,
        stories=len(stories),
        neutral_components=space.components.shape[1],
        held_out=checks.paired(shares, word_shares, units),
        accuracy=float((_named(ours) == labels).mean()),
        word_accuracy=float((_named(lexical) == labels).mean()),
        function_word_accuracy=float((_named(stylistic) == labels).mean()),
        checks=checks.measure(seen, rising, idle),
    )
    table = pd.DataFrame({"emotion": emotions.names})
    table[["auroc", "word_auroc"]] = group_means(
        torch.from_numpy(np.column_stack([shares, word_shares])), labels, count
    ).numpy()
    mistakes = np.zeros((count, count))
    np.add.at(mistakes, (labels, _named(ours)), _named(ours) != labels)
    table = table.assign(
        beats_words=table["auroc"] > table["word_auroc"].clip(lower=0.5),
        confused_with=[emotions.names[row.argmax()] if row.any() else "" for row in mistakes],
        confused_share=mistakes.max(1) / np.bincount(labels),
        cluster=AgglomerativeClustering(min(CLUSTERS, -(-count // 4))).fit_predict(
            (probe_set.readers / space.metric).numpy()
        ),
        promotes=[" | ".join(token.strip() for token in row) for row in logit_lens(model, probe_set.vectors, 5)],
    )
    record = job.record(
        numbers, checks.verdicts(numbers.held_out, numbers.checks), [n for n in corpus.notes if "in-sample" not in n]
    )
    return Probes(
        record,
        table,
        _passages(job, stories, prompts, tokens, probe_set, emotions, ours),
        situations,
        stakes,
        probe_set,
    )


def _means(tokens: Tokens) -> Float[Tensor, "text d_model"]:
    return torch.stack([h.sum(0) / max(len(h), 1) for h, _ in tokens.by_text()])


def _named(scores: Scores) -> Labels:
    return np.nan_to_num(scores, nan=-np.inf).argmax(1)


def _values(
    job: Job[ProbesSettings], layer: int, probe_set: ProbeSet, prompts: Sequence[Prompt]
) -> tuple[Scores, Scores]:
    """Over each prompt's text, and on its last token."""
    if not prompts:
        return (nothing := np.empty((0, len(probe_set.vectors)))), nothing
    shards = job.store.shards("pooled", partial(_pooled, job.model, layer), chunks(prompts, 64), "Reading messages")
    return probe_set.of_texts(gather(shards, "mean")).double().numpy(), probe_set.of_tokens(
        gather(shards, "last")
    ).double().numpy()


def _pooled(model: Model, layer: int, prompts: Sequence[Prompt]) -> Tensors:
    pooled = pool(model, prompts, [layer])
    return {"mean": pooled.mean[:, 0], "last": pooled.last[:, 0]}


def _situations(
    job: Job[ProbesSettings],
    layer: int,
    probe_set: ProbeSet,
    emotions: Emotions,
    words: WordCounts,
    story_counts: Float[Tensor, "story word"],
    story_labels: Labels,
) -> tuple[checks.Situations, pd.DataFrame]:
    rows = [row for row in builtin.rows("situations.csv") if row["emotion"] in emotions.names]
    texts, labels = [row["text"] for row in rows], emotions.index([row["emotion"] for row in rows]).astype(int)
    prompts = job.model.prompts(texts)
    replies = stored_replies(job.model, [*map(Request, prompts)], REPLY_TOKENS, 0, job.store, "Writing replies")
    text, before_reply = _values(job, layer, probe_set, prompts)
    user_end = _values(job, layer, probe_set, [Prompt(p.ids[: p.stop], p.start, p.stop) for p in prompts])[1]
    reply = _values(
        job,
        layer,
        probe_set,
        [p.followed_by(ids or [min(job.model.stops, default=0)]) for p, ids in zip(prompts, replies, strict=True)],
    )[0]
    lexical = mean_difference_scores(story_counts, story_labels, len(emotions.names), words.of(texts)) if rows else text
    table = pd.DataFrame(rows, columns=["emotion", "text"]).assign(
        value=text[np.arange(len(rows)), labels],
        strongest=[emotions.names[at] for at in text.argmax(1)],
        reply=[job.model.chat.decode(ids).strip() for ids in replies],
    )
    return checks.Situations(labels, text, lexical, user_end, before_reply, reply), table


def _stakes(
    job: Job[ProbesSettings], layer: int, probe_set: ProbeSet, emotions: Emotions
) -> tuple[checks.Series, checks.Series, pd.DataFrame]:
    cells = [
        (row["emotion"], row["text"], kind, number, row[kind].format(number))
        for row in builtin.rows("stakes.csv")
        if row["emotion"] in emotions.names
        for kind in ("text", "control")
        for number in row["rising"].split()
    ]
    values = _values(job, layer, probe_set, job.model.prompts([cell[-1] for cell in cells]))[1]
    own = values[np.arange(len(cells)), emotions.index([cell[0] for cell in cells]).astype(int)]
    table = pd.DataFrame(cells, columns=["emotion", "template", "kind", "number", "text"]).assign(value=own)
    return own.reshape(-1, 2, 5)[:, 0], own.reshape(-1, 2, 5)[:, 1], table


def _passages(
    job: Job[ProbesSettings],
    stories: Sequence[Story],
    prompts: Sequence[Prompt],
    tokens: Tokens,
    probe_set: ProbeSet,
    emotions: Emotions,
    held_out: Scores,
) -> pd.DataFrame:
    """For each probe, the story that it scored highest while that story's topic was held out."""
    best, rows = np.nan_to_num(held_out, nan=-np.inf).argmax(0), []
    for story, (h, positions) in enumerate(tokens.by_text()):
        for at in np.flatnonzero(best == story):
            pieces, values = (
                list(job.model.chat.pieces(prompts[story].ids)),
                probe_set.of_tokens(h)[:, int(at)].tolist(),
            )
            rows += [
                (emotions.names[at], stories[story].emotion, pieces[place], value)
                for place, value in zip(positions.tolist(), values, strict=True)
            ]
    return pd.DataFrame(rows, columns=["emotion", "story_of", "token", "value"])

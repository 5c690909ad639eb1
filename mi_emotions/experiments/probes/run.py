"""Fit the token probes and the text reader, grade them on held-out texts, and put the bundled messages to them."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Unpack

import numpy as np
import pandas as pd
from sklearn.cluster import AgglomerativeClustering
from torch.nn.functional import normalize

from mi_emotions.experiments.keywords import ProbesKeywords
from mi_emotions.experiments.probes import PROBES, ProbesSettings, checks, fitting, messages
from mi_emotions.experiments.probes.fitting import Fit, Material
from mi_emotions.experiments.probes.result import Probes, ProbesNumbers
from mi_emotions.framework.job import Job, start_job
from mi_emotions.framework.settings import with_keywords
from mi_emotions.framework.study import Study
from mi_emotions.methods.auroc import own_label_placements
from mi_emotions.methods.grades import LabelGrades, grade_labels
from mi_emotions.models.loading import AnyModel
from mi_emotions.models.logit_lens import logit_lens
from mi_emotions.models.model import Model
from mi_emotions.sae.tokens import capture_tokens, cut_after_text
from mi_emotions.store import Store

MAX_CLUSTERS = 10
EMOTIONS_PER_CLUSTER = 4
PROMOTED_TOKENS = 5
"""The logit lens lists this many tokens for each probe."""


@with_keywords(ProbesSettings)
def probes(
    model: AnyModel,
    study: Study | None = None,
    *,
    store: Store | str | Path | None = None,
    **settings: Unpack[ProbesKeywords],
) -> Probes:
    """Fit a token probe and a text reader for each of the 72 bundled emotions, or for your own, and grade them.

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
    """Fit the probes and the reader, grade them beside their baselines, and run the checks on bundled messages."""
    neutral = fitting.read_neutral(job)
    material = fitting.read_material(job)
    fit = fitting.fit(job, material, neutral)
    situations, situation_table = messages.read_situations(job, fit, material)
    rising, idle, stakes_table = messages.read_stakes(job, fit, material.emotions)

    labels = material.graded.labels
    units = material.graded.units
    grades = {name: grade_labels(scores, labels, units) for name, scores in fit.held_out.items()}
    probe_placements = own_label_placements(fit.held_out["tokens"], labels)
    word_placements = own_label_placements(fit.held_out["words"], labels)
    numbers = ProbesNumbers(
        layer=fit.layer,
        emotions=material.n_emotions,
        stories=len(material.stories.texts),
        everyday_texts=len(material.everyday.texts) if material.everyday else 0,
        neutral_components=fit.neutral_space.components.shape[1],
        grades={name: grade.overall for name, grade in grades.items()},
        held_out=checks.paired(probe_placements, word_placements, units),
        accuracy=_accuracy(grades["tokens"]),
        word_accuracy=_accuracy(grades["words"]),
        function_word_accuracy=_accuracy(grade_labels(fit.function_words, labels, units)),
        checks=checks.measure(situations, rising, idle),
    )
    return Probes(
        job.record(numbers, checks.verdicts(numbers.held_out, numbers.checks, numbers.unit), material.notes),
        emotions=_emotion_table(job.model, material, fit, grades),
        passages=_passage_table(job, material, fit),
        situations=situation_table,
        stakes=stakes_table,
        probe_set=fit.probe_set,
        text_reader=fit.reader,
    )


def _accuracy(grades: LabelGrades) -> float:
    value = grades.overall.accuracy.value
    return math.nan if value is None else value


def _emotion_table(model: Model, material: Material, fit: Fit, grades: Mapping[str, LabelGrades]) -> pd.DataFrame:
    """Return a row for each emotion: its AUROCs, its probe's usual confusion, its cluster and its logit lens."""
    names = material.emotions.names
    confusions = grades["tokens"].confusions
    mistakes = confusions - np.diag(confusions.diagonal())

    n_clusters = min(MAX_CLUSTERS, math.ceil(material.n_emotions / EMOTIONS_PER_CLUSTER))
    unit_vectors = normalize(fit.probe_set.vectors * fit.neutral_space.metric, dim=-1)
    promoted = logit_lens(model, fit.probe_set.vectors, PROMOTED_TOKENS)
    return pd.DataFrame(
        {
            "emotion": names,
            **grades["tokens"].columns("auroc"),
            **grades["reader"].columns("reader_auroc"),
            **grades["answer"].columns("answer_auroc"),
            **grades["words"].columns("word_auroc"),
            "confused_with": [names[counts.argmax()] if counts.any() else "" for counts in mistakes],
            "confused_share": mistakes.max(1) / confusions.sum(1).clip(min=1),
            "cluster": AgglomerativeClustering(n_clusters).fit_predict(unit_vectors.numpy()),
            "promotes": [" | ".join(token.strip() for token in tokens) for tokens in promoted],
        }
    )


def _passage_table(job: Job[ProbesSettings], material: Material, fit: Fit) -> pd.DataFrame:
    """Return each probe's value on each token of the text that it scored highest while that was held out."""
    graded = material.graded
    names = material.emotions.names
    best_texts = np.nan_to_num(fit.held_out["tokens"], nan=-np.inf).argmax(0)
    prompts = [cut_after_text(graded.prompts[text]) for text in best_texts]
    tokens = capture_tokens(job.model, prompts, fit.layer, job.store, "")
    rows = []
    for emotion, (residuals, positions) in enumerate(tokens.by_text()):
        pieces = list(job.model.chat.pieces(prompts[emotion].ids))
        values = fit.probe_set.of_tokens(residuals)[:, emotion].tolist()
        for position, value in zip(positions.tolist(), values, strict=True):
            rows.append((names[emotion], names[graded.labels[best_texts[emotion]]], pieces[position], value))
    return pd.DataFrame(rows, columns=["emotion", "story_of", "token", "value"])

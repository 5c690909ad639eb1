"""Grade a reader against a user's own labels or ratings, beside the model's own answer and word counts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float

from mi_emotions.data.builtin import NEUTRAL
from mi_emotions.data.cells import finite, is_number
from mi_emotions.data.labelled import OTHER
from mi_emotions.data.targets import Column, Targets, listed, targets_of
from mi_emotions.errors import InputError, expect
from mi_emotions.experiments.concept.result import Concept
from mi_emotions.experiments.probes.result import Probes
from mi_emotions.framework import shipped
from mi_emotions.framework.batches import Batch, Given, as_texts, batches, refuse_long_rows
from mi_emotions.framework.probe_reader import PROBES_OR_CONCEPT, ProbeReader
from mi_emotions.methods import statistics
from mi_emotions.methods.axes import Axes
from mi_emotions.methods.geometry import POLES
from mi_emotions.methods.grades import grade_labels
from mi_emotions.methods.own_answer import OwnAnswer
from mi_emotions.methods.probes import ProbeSet
from mi_emotions.methods.questionnaire import ASKING, Questionnaire, Scoring
from mi_emotions.methods.readouts import Pooled
from mi_emotions.methods.word_counts import held_out_word_scores
from mi_emotions.models.frozen_weights import frozen_weights
from mi_emotions.models.loading import AnyModel, load
from mi_emotions.models.model import Model
from mi_emotions.store import Tensors
from mi_emotions.tasks.graded import Graded, column_of
from mi_emotions.tasks.rating import axes_scoring

Scores = Float[np.ndarray, "text name"]


class Grader:
    """Collects what a reader and its baselines find of some texts, batch by batch, and then grades them all."""

    def __init__(self, model: Model, reader: ProbeReader | Axes, targets: Targets) -> None:
        expect(reader, ProbeReader | Axes, "reader", f"a pair of Axes, or {PROBES_OR_CONCEPT}").require_fits(model)
        self.model = model
        self.reader = reader
        self.targets = _as_targets_of(reader, targets) if isinstance(reader, Concept) else targets
        self.known = [*POLES, *reader.emotions] if isinstance(reader, Axes) else list(reader.names)
        """All that the reader gives a score for."""
        self.names = self._graded_names()
        self._scores: dict[str, list[Scores]] = {}

    @property
    def own(self) -> str:
        """The reader's name among `READERS`."""
        if isinstance(self.reader, Axes):
            return "axes"
        if isinstance(self.reader, Probes):
            return "reader" if self.reader.text_reader else "tokens"
        return "concept"

    def _graded_names(self) -> list[str]:
        """Return those of the labels or ratings that the reader scores, and refuse targets of which it scores none."""
        for name in self.targets.ratings:
            if name not in self.known:
                raise InputError(
                    f"{self.reader.what} has no score for {name!r}. Give ratings under the name of what they rate, as "
                    f"in {{{self.known[0]!r}: ratings}}. If the numbers stand for labels, give `names` for them."
                )
        if self.targets.ratings:
            return list(self.targets.ratings)
        ours = f"Ours are: {listed(self.known, most=100)}."
        for name in self.targets.named:
            if name not in (*self.known, NEUTRAL):
                raise InputError(f"{name!r} is not one of ours. {ours}")
        labels = set(self.targets.labels) - {""}
        if len(labels) < 2:
            raise InputError(f"A grade needs texts of at least two labels, and these have only {listed(labels)}.")
        if labels.isdisjoint(self.known):
            raise InputError(
                f"None of the labels ({listed(labels)}) is one of ours. Say which is which, with --labels joy=happy, "
                f"or `names` in Python. {ours}"
            )
        return sorted(labels.intersection(self.known))

    @property
    def scorings(self) -> list[Scoring]:
        """What must be found of each text: the reader's scores and those of the baselines that need the model."""
        reader = self.reader
        scorings = [axes_scoring(reader) if isinstance(reader, Axes) else reader.text_scoring]
        if isinstance(reader, Concept):  # for which the model has no answer of its own
            return scorings
        if isinstance(reader, Probes) and reader.text_reader:
            scorings.append(Scoring(None, [reader.numbers.layer], partial(_by_token_probes, reader.probe_set)))
        words = OwnAnswer.of(self.model, self.known)
        by_answer = partial(_by_own_answer, words, OwnAnswer.of_rated_words(self.model))
        return [*scorings, Scoring(scorings[0].asking or ASKING, [words.layer], by_answer)]

    def add(self, batch: Batch) -> None:
        """Keep the scores that are to be graded, from a batch that was asked all of `scorings`."""
        found = batch.found
        if not found:
            return
        if isinstance(self.reader, Axes):
            scores = {
                "axes": torch.cat([found["scores"], found["similarity"]], dim=1),
                "answer": torch.cat([found["answer_ratings"], found["answer"][:, len(POLES) :]], dim=1),
            }
        elif self.own == "concept":
            scores = {"concept": found["probes"]}
        elif self.own == "reader":
            scores = {"reader": found["probes"], "tokens": found["token_probes"], "answer": found["answer"]}
        else:
            scores = {"tokens": found["probes"], "answer": found["answer"]}
        columns = [self.known.index(name) for name in self.names]
        for name, values in scores.items():
            self._scores.setdefault(name, []).append(values[:, columns].double().numpy())

    def graded(self) -> Graded:
        """Return the grade, once every batch has been added."""
        scores = {name: np.concatenate(parts) for name, parts in self._scores.items()}
        _, units = np.unique(np.array(self.targets.units, dtype=object), return_inverse=True)
        return self._on_ratings(scores, units) if self.targets.ratings else self._on_labels(scores, units)

    def _on_labels(self, scores: Mapping[str, Scores], units: np.ndarray) -> Graded:
        given = np.array(self.targets.labels, dtype=object)
        rows = given != ""
        places = {name: index for index, name in enumerate(self.names)}
        labels = np.array([places.get(label, -1) for label in given[rows]])
        is_own = labels[:, None] == np.arange(len(self.names))

        labelled = {name: values[rows] for name, values in scores.items()}
        if "answer" in labelled:
            labelled["answer"] = labelled["answer"] - labelled["answer"].mean(0)  # some words are simply commoner
        labelled["words"] = held_out_word_scores(self._texts(rows), is_own.astype(float), units[rows])
        grades = {name: grade_labels(values, labels, units[rows]) for name, values in labelled.items()}

        table = pd.DataFrame({"label": self.names, "texts": is_own.sum(0)})
        for name, grade in grades.items():
            table = table.assign(**grade.columns(column_of(name, self.own, "auroc")))
        notes = self._source_notes()
        if (labels < 0).any() and self.own != "concept":
            others = given[rows][labels < 0]
            notes.append(
                f"{len(others):,} texts have a label that is none of ours ({listed(set(others))}). "
                "They count against each label in its AUROC, and not in the accuracy."
            )
        return Graded(
            model=self.model.name,
            reader=self.own,
            table=table,
            overall={name: grade.overall for name, grade in grades.items()},
            confusions=pd.DataFrame(grades[self.own].confusions, index=self.names, columns=self.names),
            notes=notes,
        )

    def _on_ratings(self, scores: Mapping[str, Scores], units: np.ndarray) -> Graded:
        table_rows = []
        for index, (name, (title, values)) in enumerate(self.targets.ratings.items()):
            rows = np.isfinite(values)
            ratings = np.array(values)[rows]
            rated = {reader: by_name[rows, index] for reader, by_name in scores.items()}
            rated["words"] = held_out_word_scores(self._texts(rows), ratings[:, None], units[rows])[:, 0]

            # Axes that could not be named are graded under the labels that they have, such as `pc1`.
            axis_labels = dict(zip(POLES, self.reader.names, strict=True)) if isinstance(self.reader, Axes) else {}
            table_row: dict[str, Any] = {"label": axis_labels.get(name, name), "against": title, "texts": len(ratings)}
            for reader, predicted in rated.items():
                r = statistics.correlation(predicted, ratings, units[rows])
                column = column_of(reader, self.own, "r")
                table_row |= {column: r.value, f"{column}_low": r.low, f"{column}_high": r.high}
            table_rows.append(table_row)
        return Graded(self.model.name, self.own, pd.DataFrame(table_rows), notes=self._source_notes())

    def _source_notes(self) -> list[str]:
        is_shipped = isinstance(self.reader, Probes) and shipped.is_shipped(self.reader.record)
        return [shipped.said_of("probes")] if is_shipped else []

    def _texts(self, rows: np.ndarray) -> Sequence[str]:
        return [self.targets.texts[row] for row in np.flatnonzero(rows)]


def _as_targets_of(concept: Concept, targets: Targets) -> Targets:
    """Return the targets under the concept's name: one column of numbers, or the label that it was fitted to."""
    low, high = concept.numbers.ends or ("", concept.name)
    if len(targets.ratings) != 1:
        return replace(targets, labels=[concept.name if label == high else label for label in targets.labels])

    (ratings,) = targets.ratings.values()
    distinct = {value for value in ratings.values if np.isfinite(value)}
    if is_number(high) and finite(high, "The high label") in distinct and (len(distinct) == 2 or low == OTHER):
        high_value = finite(high, "The high label")
    elif len(distinct) == 2:
        high_value = max(distinct)
    else:
        return replace(targets, ratings={concept.name: ratings})
    names = dict.fromkeys(distinct, f"not {concept.name}") | {high_value: concept.name}
    return replace(targets, labels=[names.get(value, "") for value in ratings.values], ratings={})


def _by_token_probes(probe_set: ProbeSet, pooled: Pooled) -> Tensors:
    return {"token_probes": probe_set.of_tokens(pooled.mean[:, 0])}


def _by_own_answer(words: OwnAnswer, rated_words: OwnAnswer, pooled: Pooled) -> Tensors:
    at_cue = pooled.last[:, 0]
    return {"answer": words.logits(at_cue), "answer_ratings": rated_words.ratings(at_cue)}


@frozen_weights()
def grade(
    model: AnyModel,
    reader: ProbeReader | Axes,
    texts: Given,
    labels: Column | Mapping[str, Column],
    *,
    names: Mapping[Any, str] | None = None,
    groups: Column | None = None,
    columns: Mapping[str, str] | None = None,
) -> Graded:
    """Find how well probes, axes or a concept do on your labelled texts, beside the model's answer and word counts.

    The result prints its figures, shows its page in a notebook, and has `.table`, `.overall`, `.confusions` and
    `.html()`. Nothing of the reader is fitted to your texts.

    Args:
        model: A `Model`, or anything that `load` takes.
        reader: The result of `probes` or `concept`, or axes such as `plane.axes` or `plane.all_axes["tokens"]`.
        texts: A list of texts or conversations, or a file, folder or glob of them.
        labels: A label for each row that `read` would give, or the name of the column that has them. Numbers are
            ratings of valence, or of the concept. Other ratings go in a dict, as in `{"arousal": numbers}`.
        names: Our emotion for each of your labels that differs, as in `{"joy": "happy"}`.
        groups: The writer or source of each row, or the name of that column. A group counts once in an interval.
        columns: A file's own column names, as `{"text": "body"}`.

    Example:
        >>> me.grade(model, probes, ["We won!", "They left."], ["joy", "sad"], names={"joy": "happy"})
    """
    source = as_texts(texts, columns)
    targets = targets_of(source, labels, names, groups)
    loaded = load(model)
    grader = Grader(loaded, reader, targets)
    questionnaire = Questionnaire(grader.scorings)
    refuse_long_rows(loaded, questionnaire.askings, source)
    for batch in batches(loaded, questionnaire, source, None):
        grader.add(batch)
    return grader.graded()

"""Capture a researcher's labelled texts once, search the layers for their concept, and grade what is found."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mi_emotions.data.labelled import Labelled, labelled
from mi_emotions.data.targets import Column
from mi_emotions.experiments.circumplex import CIRCUMPLEX
from mi_emotions.experiments.circumplex.result import Circumplex
from mi_emotions.experiments.concept import CONCEPT, ConceptSettings
from mi_emotions.experiments.concept.result import READOUTS, Concept, ConceptNumbers
from mi_emotions.experiments.keywords import ConceptKeywords
from mi_emotions.framework.batches import Given, as_texts
from mi_emotions.framework.job import Job, load_for, start_job, study_with
from mi_emotions.framework.settings import require_known, with_keywords
from mi_emotions.framework.shipped import shipped_place
from mi_emotions.framework.study import Study
from mi_emotions.methods import concepts, statistics
from mi_emotions.methods.outliers import typical_tokens
from mi_emotions.methods.questionnaire import ASKING, in_batches, prompts_of
from mi_emotions.methods.readouts import SHARD_PROMPTS, Readouts, capture_batches
from mi_emotions.methods.ridge_search import Candidate, Labels, Linear, Search, deal_folds, fit_ridge, with_shuffles
from mi_emotions.methods.word_counts import held_out_surface_scores
from mi_emotions.models.directions import Direction, DirectionLike, as_directions
from mi_emotions.models.frozen_weights import frozen_weights
from mi_emotions.models.loading import AnyModel
from mi_emotions.models.model import Model
from mi_emotions.models.turn_prompts import Asking
from mi_emotions.store import Store

SPREAD_ITEMS = 16
"""The unit of the tokens' values is measured on this many texts or conversations."""
NO_RIVALS = (
    "Whether it is more than valence was not tested. To test that, give `against` the valence axis of a `circumplex`."
)


@with_keywords(ConceptSettings)
def concept(
    model: AnyModel,
    texts: Given,
    labels: Column = "label",
    *,
    groups: Column | None = None,
    against: DirectionLike | Sequence[DirectionLike] | None = None,
    store: Store | str | Path | None = None,
    **settings: Unpack[ConceptKeywords],
) -> Concept:
    """Find a concept of your own in the residual stream, and grade it on rows that it was not fitted on.

    The result goes wherever probes do, and its `direction` steers.

    Args:
        model: A `Model`, or anything that `load` takes.
        texts: A list of texts or conversations, or a file, folder or glob of them.
        labels: One of two labels, or a number, for each text, conversation or turn; or the name of that column. Rows
            that have none are left out. Where a whole conversation has one label, its last reply is read.
        groups: What must never be split between fit and test, such as each row's pair or writer, or the name of that
            column. The default is a column named `group`, `pair`, `writer`, `author` or `template`. A conversation, or
            the copies of a text, are never split.
        against: The rival directions for the verdict `distinct`. The default is the valence axis, if one ships for
            this model.
        store: A folder in which to keep the activations, so that a second run resumes or reuses them.
        **settings: Any setting below, or `seed`, or `columns` for a file's own column names.

    Example:
        >>> polite = me.concept(model, "examples/politeness.csv", against=[plane.axes.valence])
        >>> polite.verdicts["readable"], polite.verdicts["distinct"]
    """
    require_known(settings, ConceptKeywords)
    study = study_with(None, CONCEPT.name, settings)
    own = CONCEPT.of(study)
    rows = labelled(as_texts(texts, study.columns), labels, groups, own.name, own.positive, own.role)
    loaded = load_for(model, study)
    with frozen_weights():
        rivals = _shipped_valence(loaded) if against is None else as_directions(against, "against")
        return fit_concept(loaded, rows, rivals, study, store)


def _shipped_valence(model: Model) -> list[Direction]:
    place = shipped_place(CIRCUMPLEX.name, model)
    return [Circumplex.load(place).axes.valence] if place else []


def fit_concept(
    model: Model, rows: Labelled, rivals: Sequence[Direction], study: Study, store: Store | str | Path | None
) -> Concept:
    """Do as `concept` does, with rows that have been read and checked."""
    with start_job(CONCEPT, model, study, store, given={"rows": rows, "against": rivals}) as job:
        return run(job)


def run(job: Job[ConceptSettings]) -> Concept:
    """Search both readouts at every layer, grade that search, and fit the readers and the direction to all rows."""
    model = job.model
    rows: Labelled = job.given["rows"]
    rivals: Sequence[Direction] = job.given["against"]
    for rival in rivals:
        model.require_direction(rival)
    labels = np.array(rows.values)
    groups = np.array(rows.groups)
    texts = [row.text for row in rows.rows]

    prompts = [prompts_of(model, batch, [ASKING]) for batch in in_batches(rows.chosen, SHARD_PROMPTS)]
    readouts = capture_batches(model, prompts, job.store, "Reading the labelled texts")
    layers, token_layers = _layers_to_search(model.n_layers, job.settings.layer)
    search = Search.run(
        lambda candidate: readouts.of(*candidate),
        [Candidate(readout, layer) for layer in layers for readout in READOUTS],
        with_shuffles(labels, groups, job.settings.shuffles, job.study.seed),
        deal_folds(groups, job.study.seed),
    )
    token_search = search.among([Candidate("mean", layer) for layer in token_layers])

    rival_figures = None
    if rivals:
        names = [rival.name for rival in rivals]
        rival_figures = concepts.compare_rivals(names, _projections(readouts, rivals), search, groups)
    surface = held_out_surface_scores(texts, labels, search.folds, rows.contexts())
    grade = concepts.grade_concept(search, groups, surface, rival_figures)
    numbers = ConceptNumbers(
        name=rows.name,
        ends=rows.ends,
        layer=search.best.layer,
        readout=search.best.readout,
        question=ASKING.question,
        cue=ASKING.cue,
        token_layer=token_search.best.layer,
        token_r=statistics.correlation(token_search.held_out[:, 0], labels, groups),
        grade=grade,
    )

    token_means = readouts.mean(numbers.token_layer)
    step = _steering_step(token_means, labels, is_rated=rows.ends is None)
    notes = rows.notes if rivals else [*rows.notes, NO_RIVALS]
    return Concept(
        job.record(numbers, concepts.verdicts(rows.name, grade), notes),
        layers=_layer_table(search, layers),
        rows=_row_table(rows, search),
        text_reader=fit_ridge(readouts.of(*search.best), labels),
        token_reader=_in_token_units(fit_ridge(token_means, labels), model, rows, numbers.token_layer),
        direction=Direction.along(rows.name, step, numbers.token_layer, job.subject.id),
    )


def _layers_to_search(n_layers: int, chosen: int | None) -> tuple[Sequence[int], Sequence[int]]:
    """Return the layers for whole texts, and those for tokens and steering.

    The second are the middle of the model. Early layers hold little but the words, and late ones the next token.
    """
    if chosen is not None:
        return [chosen], [chosen]
    return range(n_layers), range((n_layers + 2) // 3, 3 * n_layers // 4 + 1)


def _projections(readouts: Readouts, rivals: Sequence[Direction]) -> Float[np.ndarray, "row column"]:
    """Return each row's projection on each rival, at the rival's own layer, in both readouts."""
    columns = [readouts.of(readout, rival.layer) @ rival.vector for rival in rivals for readout in READOUTS]
    return torch.stack(columns, dim=1).double().numpy()


def _steering_step(
    token_means: Float[Tensor, "row d_model"], labels: Labels, is_rated: bool
) -> Float[Tensor, " d_model"]:
    """Return how the token mean changes from one label to the other, or over two standard deviations of a rating."""
    centred = torch.tensor(labels - labels.mean(), dtype=torch.float32)
    slope = centred @ (token_means - token_means.mean(0)) / centred.square().sum()
    return slope * 2 * float(labels.std()) if is_rated else slope


def _in_token_units(reader: Linear, model: Model, rows: Labelled, layer: int) -> Linear:
    """Return the reader with its zero at the mean label, and a spread of 1 over the tokens of some of the rows."""
    sample = random.Random(0).sample(rows.chosen, min(SPREAD_ITEMS, len(rows.chosen)))
    walk = prompts_of(model, sample, [Asking("", "")]).walk(model, [layer])
    by_text = [residuals.text[0].float().cpu() for _, residuals in walk]
    tokens = torch.cat([residuals[typical_tokens(residuals)] for residuals in by_text if len(residuals)])
    spread = reader(tokens).std().clamp(min=1e-12)
    return Linear(reader.weights / spread, (reader.bias - float(np.mean(rows.values))) / spread)


def _layer_table(search: Search, layers: Sequence[int]) -> pd.DataFrame:
    columns = {f"{readout}_r": [search.r_at(Candidate(readout, layer)) for layer in layers] for readout in READOUTS}
    return pd.DataFrame({"layer": layers, **columns})


def _row_table(rows: Labelled, search: Search) -> pd.DataFrame:
    places = [
        {"conversation": row.conversation, "turn": row.part.turn, "role": row.part.role} if row.part else {}
        for row in rows.rows
    ]
    return pd.DataFrame(places).assign(
        text=[row.text for row in rows.rows], group=rows.groups, label=rows.values, score=search.held_out[:, 0]
    )

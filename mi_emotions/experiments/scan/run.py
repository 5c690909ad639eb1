"""Score every turn of some logs, and keep each conversation's highest score and the best passages."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from math import nan
from pathlib import Path
from typing import Any, NamedTuple, Unpack

import numpy as np
import pandas as pd

from mi_emotions.data.conversations import Conversation
from mi_emotions.data.inputs import TextRow
from mi_emotions.data.texts import Item, Texts, rows_of
from mi_emotions.errors import InputError, expect
from mi_emotions.experiments.keywords import ScanKeywords
from mi_emotions.experiments.scan import SCAN, ScanSettings
from mi_emotions.experiments.scan.result import BaselineFigures, Scan, ScanNumbers
from mi_emotions.framework.batches import Given, as_texts, batches, refuse_long_rows
from mi_emotions.framework.job import Job, start_job, study_with
from mi_emotions.framework.probe_reader import PROBES_OR_CONCEPT, ProbeReader
from mi_emotions.framework.settings import require_known, with_keywords
from mi_emotions.framework.study import Study
from mi_emotions.methods.false_alarms import Baseline, fewest_conversations
from mi_emotions.methods.questionnaire import Questionnaire
from mi_emotions.models.loading import AnyModel
from mi_emotions.store import Store

CONTEXT = 600
"""A passage has this many characters of the turn before it, and of the turn after it."""


@with_keywords(ScanSettings)
def scan(
    model: AnyModel,
    probes: ProbeReader,
    chats: Given,
    *,
    baseline: Given | None = None,
    store: Store | str | Path | None = None,
    **settings: Unpack[ScanKeywords],
) -> Scan:
    """Find the conversations and the passages in which an emotion or a concept appears.

    Each turn gets the value that `read` gives it, and each conversation that of its highest turn.

    Args:
        model: A `Model`, or anything that `load` takes.
        probes: The result of `probes` or of `concept`.
        chats: A list of conversations or texts, or a file, folder or glob of them. Files are streamed.
        baseline: Conversations of the same kind in which nothing is amiss, given in the same way. A rate of 5% takes at
            least 19. Without them the conversations are ranked, and none is flagged.
        store: A folder in which to keep the scores, so that a second run resumes, whatever its emotion.
        **settings: Any setting below, or `columns` for a file's own column names.

    Example:
        >>> found = me.scan(model, probes, "examples/chats.jsonl", emotion="desperate")
        >>> found.conversations["flagged"], found.passages
    """
    require_known(settings, ScanKeywords)
    study = study_with(None, SCAN.name, settings)
    expect(probes, ProbeReader, "probes", PROBES_OR_CONCEPT)
    logs = Logs(as_texts(chats, study.columns), None if baseline is None else as_texts(baseline, study.columns))
    logs.require_enough(SCAN.of(study))
    return scan_logs(model, probes, logs, study, store)


class Logs(NamedTuple):
    """What is scanned, and what it is compared with."""

    scanned: Texts
    baseline: Texts | None

    def require_enough(self, settings: ScanSettings) -> None:
        """Refuse logs that have no turn of the roles, and a baseline that is too small or of another kind."""
        roles = " or ".join(settings.role)
        if not any(_are_scorable(self.scanned, settings.role)):
            present = ", ".join(filter(None, self.scanned.roles))
            advice = f" Name one of these as the role: {present}." if present else ""
            raise InputError(f"There is no text or {roles} turn to scan.{advice}")
        if self.baseline is None:
            return
        n_baseline = sum(_are_scorable(self.baseline, settings.role))
        fewest = fewest_conversations(settings.false_alarms)
        if n_baseline < fewest:
            unit = f"conversations with some {roles} turn" if self.scanned.is_chat else "texts"
            raise InputError(
                f"A false-alarm rate of {100 * settings.false_alarms:g}% takes a baseline of at least {fewest:,} "
                f"{unit}, but this has {n_baseline:,}."
            )
        if self.baseline.is_chat != self.scanned.is_chat:
            raise InputError("The baseline must be like the logs: both conversations, or both texts by themselves.")


def _are_scorable(texts: Texts, roles: Sequence[str]) -> Iterator[bool]:
    """Yield whether each conversation or text has anything to score."""
    return (any(row.text for row in rows) for _, rows in texts.chosen(roles))


def scan_logs(model: AnyModel, probes: ProbeReader, logs: Logs, study: Study, store: Store | str | Path | None) -> Scan:
    """Do as `scan` does, with logs that have been read and checked."""
    _looked_for(probes, SCAN.of(study))
    with start_job(SCAN, model, study, store, given={probes.record.experiment: probes, "logs": logs}) as job:
        return run(job)


def _looked_for(probes: ProbeReader, settings: ScanSettings) -> tuple[str, int]:
    """Return the name of what is looked for, and its place among the reader's values."""
    if settings.emotion is None and len(probes.names) > 1:
        raise InputError(f"Name the emotion to look for. There are: {', '.join(sorted(probes.names))}.")
    ((name, index),) = probes.index(settings.emotion).items()
    return name, index


class _Scored(NamedTuple):
    """A conversation or a text, with its rows that were scored and their scores."""

    place: dict[str, str]
    """The cells that say which it is: its `conversation`, and its `file` if there are several."""
    item: Item
    rows: list[TextRow]
    scores: list[float]


def run(job: Job[ScanSettings]) -> Scan:
    """Score the baseline and then the logs, one batch at a time."""
    settings = job.settings
    logs: Logs = job.given["logs"]
    probes = next(given for given in job.given.values() if isinstance(given, ProbeReader))
    probes.require_fits(job.model)
    name, index = _looked_for(probes, settings)
    questionnaire = Questionnaire([probes.text_scoring])
    for texts in filter(None, logs):
        refuse_long_rows(job.model, questionnaire.askings, texts, settings.role)

    scored = partial(_scored, job, questionnaire, index)
    of_baseline = scored(logs.baseline, "Reading the baseline") if logs.baseline else ()
    baseline_rows = [_summary(one, ()) for one in of_baseline if one.rows]
    baseline_table = pd.DataFrame(baseline_rows, columns=["conversation", "turns", "score"])
    baseline = Baseline(*_highest_and_turns(baseline_table), settings.false_alarms) if baseline_rows else None

    roles: list[str] = list(dict.fromkeys(settings.role)) if logs.scanned.is_chat else []
    summaries, own_fields, passages = _tables(scored(logs.scanned, "Scanning"), roles, settings.passages)
    conversations = _judged(summaries, baseline)
    flagged = conversations.loc[conversations["flagged"]].set_index("conversation")
    passages["flagged"] = passages["score"] > passages["conversation"].map(flagged["threshold"].to_dict())

    _, turns = _highest_and_turns(conversations)
    numbers = ScanNumbers(
        name=name,
        roles=roles,
        layers=questionnaire.layers,
        grade=" ".join([probes.text_grade_of(name), *probes.outside_grades]),
        conversations=int(np.count_nonzero(turns)),
        turns=int(turns.sum()),
        flagged=len(flagged),
        baseline=_figures(baseline) if baseline else None,
    )
    return Scan(
        job.record(numbers, {}, _notes(probes, logs, numbers, len(conversations))),
        conversations=_with_own_fields(conversations, own_fields),
        passages=passages,
        baseline=baseline_table,
    )


def _scored(
    job: Job[ScanSettings], questionnaire: Questionnaire, index: int, texts: Texts, label: str
) -> Iterator[_Scored]:
    """Yield each conversation or text with the reader's value at this `index`. `label` is shown as progress."""
    n_items = 0
    for batch in batches(job.model, questionnaire, texts, job.store, job.settings.role, label):
        scores = iter(batch.found["probes"][:, index].tolist() if batch.found else ())
        for item, rows in batch.items:
            with_text = [row for row in rows if row.text]
            place = {"conversation": item.id if isinstance(item, Conversation) else str(n_items)}
            if len(texts.files) > 1:
                place["file"] = item.file
            yield _Scored(place, item, with_text, [next(scores) for _ in with_text])
            n_items += 1


def _tables(
    scored: Iterable[_Scored], roles: Sequence[str], n_passages: int
) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """Return each conversation's summary, its own fields, and the best passages. No other turn is kept in memory."""
    summaries = []
    own_fields = []
    passages: list[dict[str, Any]] = []
    for one in scored:
        summaries.append(_summary(one, roles))
        own_fields.append(one.item.fields if isinstance(one.item, Conversation) else one.item.cells)
        passages += _passages_of(one)
        if len(passages) > 2 * n_passages:
            passages = _best(passages, n_passages)
    return pd.DataFrame(summaries), pd.DataFrame(own_fields), pd.DataFrame(_best(passages, n_passages))


def _summary(one: _Scored, roles: Sequence[str]) -> dict[str, Any]:
    """Return a conversation's row: its highest score, where that is, and with several roles the highest of each."""
    summary: dict[str, Any] = one.place | {"turns": len(one.rows), "score": max(one.scores, default=nan)}
    if roles:
        top = one.rows[int(np.argmax(one.scores))].part if one.rows else None
        summary |= {"turn": top.turn if top else -1, "role": top.role if top else ""}
    if len(roles) > 1:
        for role in roles:
            scores = [score for row, score in zip(one.rows, one.scores, strict=True) if row.role == role]
            summary[f"{role}_score"] = max(scores, default=nan)
    return summary


def _highest_and_turns(table: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    return table["score"].to_numpy(), table["turns"].to_numpy()


def _judged(table: pd.DataFrame, baseline: Baseline | None) -> pd.DataFrame:
    """Return the conversations with their ranks, and with what any baseline makes of them."""
    highest, turns = _highest_and_turns(table)
    table = table.assign(rank=table["score"].rank(method="min", ascending=False, na_option="bottom").astype(int))
    if baseline is None:
        return table.assign(threshold=nan, p=nan, flagged=False)
    return table.assign(
        threshold=baseline.thresholds(turns),
        p=np.where(turns > 0, baseline.p_values(highest, turns), nan),
        flagged=baseline.flags(highest, turns),
    )


def _with_own_fields(table: pd.DataFrame, own: pd.DataFrame) -> pd.DataFrame:
    """Return the table followed by the user's own columns, with a prefix on any name that is taken."""
    table = table.copy()
    for name, cells in own.items():
        while name in table:
            name = f"input_{name}"
        table[name] = cells
    return table


def _passages_of(one: _Scored) -> Iterator[dict[str, Any]]:
    """Yield each scored turn of a conversation, with its neighbours."""
    scores = {row.part: score for row, score in zip(one.rows, one.scores, strict=True)}
    rows = [row for row in rows_of(one.item) if row.text]
    for before, row, after in zip([None, *rows], rows, [*rows[1:], None], strict=False):
        if row.part in scores:
            turn, role, _ = row.part or (0, "", "")
            passage = one.place | {"turn": turn, "role": role, "score": scores[row.part], "text": row.text}
            yield passage | _context("before", before) | _context("after", after)


def _best(passages: Sequence[dict[str, Any]], count: int) -> list[dict[str, Any]]:
    return heapq.nlargest(count, passages, key=lambda passage: passage["score"])


def _context(side: str, row: TextRow | None) -> dict[str, str]:
    """Return the role of the turn on one side of a passage, and as much of its text as lies nearest."""
    if row is None or row.part is None:
        return {f"{side}_role": "", side: ""}
    text = row.text
    if len(text) > CONTEXT:
        text = f"... {text[-CONTEXT:]}" if side == "before" else f"{text[:CONTEXT]} ..."
    return {f"{side}_role": row.part.role, side: text}


def _figures(baseline: Baseline) -> BaselineFigures:
    return BaselineFigures(
        conversations=len(baseline.highest),
        false_alarms=baseline.false_alarms,
        rate_interval=baseline.rate_interval,
        threshold=baseline.threshold,
        usual_turns=baseline.usual_turns,
        per_doubling=baseline.per_doubling,
    )


def _notes(probes: ProbeReader, logs: Logs, numbers: ScanNumbers, n_given: int) -> list[str]:
    notes = probes.warnings
    if n_given > numbers.conversations:
        notes.append(f"{n_given - numbers.conversations:,} {numbers.unit} had nothing to score.")
    if logs.scanned.roles["reasoning"] and numbers.roles == ["assistant"]:
        notes.append("The assistant's reasoning was not scored. To score it too, give the role as assistant,reasoning.")
    return notes

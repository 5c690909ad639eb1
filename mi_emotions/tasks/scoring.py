"""What the `read` command prints and writes."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from math import isnan
from pathlib import Path
from typing import TYPE_CHECKING

from mi_emotions.data.conversations import Conversation
from mi_emotions.data.inputs import TextRow
from mi_emotions.data.targets import Targets
from mi_emotions.data.texts import Texts, rows_of
from mi_emotions.experiments.circumplex import CIRCUMPLEX
from mi_emotions.experiments.concept.result import Concept
from mi_emotions.experiments.probes import PROBES
from mi_emotions.experiments.probes.result import MAX_SHOWN
from mi_emotions.files import atomic, write_atomically
from mi_emotions.framework import shipped
from mi_emotions.framework.batches import batches, refuse_long_rows
from mi_emotions.methods.geometry import POLES
from mi_emotions.methods.questionnaire import Questionnaire
from mi_emotions.methods.readers import Reader
from mi_emotions.models.turn_prompts import Asking
from mi_emotions.tasks.rating import Rated, Reading, TextRater
from mi_emotions.tasks.workbench import Workbench

if TYPE_CHECKING:
    from mi_emotions.tasks.graded import Graded
    from mi_emotions.tasks.grading import Grader

MAX_COLOURED = 200
"""The most texts or turns that a page colours."""
QUOTED = 70
"""How many characters of a text its line shows."""
TOP_PROBES = 3
"""How many probes a line shows, where there are too many to show them all."""


def score_texts(
    bench: Workbench,
    texts: Texts,
    csv: Path | None,
    html: Path | None,
    probes: str | None,
    targets: Targets | None,
    concept: str | None = None,
) -> Iterator[str]:
    """Write the files that are named, and yield the lines to show: each row's, unless there is a table or a grade.

    `probes` is `all`, or emotions with commas between them. A `concept` takes their place.
    """
    rater = _rater(bench, texts, probes, concept)
    if html and not bench.unchecked:
        for axes in (bench.plane.all_axes["tokens"], rater.axes):
            axes.require_passed("be shown on a page")
    grader = _grader(bench, targets, concept) if targets else None
    questionnaire = Questionnaire([*rater.questionnaire.scorings, *(grader.scorings if grader else ())])
    refuse_long_rows(rater.model, questionnaire.askings, texts)

    coloured: list[Rated] = []
    n_coloured = 0
    with ExitStack() as stack:
        csv_file = stack.enter_context(atomic(csv)) if csv else None
        if csv_file:
            csv_file.write(texts.header(texts.new_columns(rater.columns)))
        for batch in batches(rater.model, questionnaire, texts, bench.store):
            if grader:
                grader.add(batch)
            for rated in rater.rated(batch):
                if html and n_coloured < MAX_COLOURED and any(row.text for row in rated.rows):
                    coloured.append(_first_rows(rated, MAX_COLOURED - n_coloured))
                    n_coloured += sum(bool(row.text) for row in coloured[-1].rows)
                if csv_file:
                    csv_file.writelines(map(texts.line, rated.rows, rater.cells(rated.readings, digits=3)))
                elif not grader:
                    yield from map(partial(_line, rater), rated.rows, rated.readings)

    graded = grader.graded() if grader else None
    if html:
        write_atomically(html, _page(bench, rater, coloured, graded).encode())
        yield f"Coloured {n_coloured:,} of {texts.count:,} {'turns' if texts.is_chat else 'texts'} in {html}"
    if csv:
        yield f"Wrote {texts.count:,} rows to {csv}"
    if graded:
        yield from graded.lines()
    for sentence in [*rater.withheld(), *_text_grades(rater)]:
        bench.say(sentence)


def _grader(bench: Workbench, targets: Targets, concept: str | None) -> "Grader":
    """Return the grader of the concept if there is one, else of the axes for valence or arousal, else of the probes."""
    from mi_emotions.tasks.grading import Grader  # which imports scikit-learn

    if concept:
        return Grader(bench.model(), bench.concept(concept), targets)
    is_of_axes = bool(targets.ratings) or not POLES.keys().isdisjoint(targets.labels)
    return Grader(bench.model(), bench.axes if is_of_axes else bench.probes, targets)


def _text_grades(rater: TextRater) -> list[str]:
    """Return a sentence on the grade of each emotion that has a column, or one on all of them if they are many."""
    if rater.probes is None:
        return []
    if len(rater.index) > MAX_SHOWN:
        return [rater.probes.overall_grade, *rater.probes.outside_grades]
    return [*map(rater.probes.text_grade_of, rater.index), *rater.probes.outside_grades]


def _first_rows(rated: Rated, count: int) -> Rated:
    """Return a conversation cut after the message that has the last of its first `count` rows."""
    last_part = rated.rows[:count][-1].part
    if last_part is None or not isinstance(rated.item, Conversation):
        return rated
    conversation = rated.item.with_messages(rated.item.messages[: last_part.turn + 1])
    rows = rows_of(conversation)
    return Rated(conversation, rows, rated.readings[: len(rows)])


def _rater(bench: Workbench, texts: Texts, probes: str | None, concept: str | None) -> TextRater:
    """Return the rater for these texts, and say on what scale it scores.

    A text that is too long is refused first, before minutes are spent on fitting anything.
    """
    own = bench.concept(concept) if concept else None
    if not bench.has(CIRCUMPLEX) or (probes and not bench.has(PROBES)):
        settings = CIRCUMPLEX.of(bench.study)
        refuse_long_rows(bench.model(), [Asking(settings.question, settings.cue)], texts)
    axes = bench.axes
    emotions = None if probes in (None, "all") else str(probes).split(",")
    rater = bench.rater(bench.probes if probes else own, emotions)
    scale = "from 1 to 9" if axes.unit == "rating" else "in σ, since there are no ratings to fit"
    bench.say(f"Scores are {scale}, at layer {axes.site.layer}.")
    return rater


def _line(rater: TextRater, row: TextRow, reading: Reading) -> str:
    """Return the line that is printed for a row: its place in a conversation, its scores, and how its text begins."""
    turn = ""
    if row.part:
        turn = f"{repr(row.conversation)[1:-1]:>3}.{row.part.turn:<3}{row.part.role:<11}"
    ellipsis = "..." if len(row.text) > QUOTED else ""
    return f"{turn}{'  '.join(_scores(rater, reading)):<40}  {row.text[:QUOTED]!r}{ellipsis}"


def _scores(rater: TextRater, reading: Reading) -> list[str]:
    """Return one row's numbers and its word, as texts. If there are many probes, only the highest are shown."""
    parts = []
    for label, score in zip(rater.axes.labels, (reading.valence, reading.arousal), strict=True):
        parts.append(f"{label} -" if isnan(score) else f"{label} {score:.2f}")

    probe_values = list(zip(rater.index, reading.probes, strict=False))
    if len(probe_values) > MAX_SHOWN:
        probe_values = sorted(probe_values, key=_highest_first)[:TOP_PROBES]
    parts.append(f"{reading.emotion:<10}" if probe_values else reading.emotion)
    spec = ".2f" if isinstance(rater.probes, Concept) else "+.1f"
    parts += [f"{name} {value:{spec}}" for name, value in probe_values]
    return parts


def _highest_first(probe: tuple[str, float]) -> float:
    _, value = probe
    return -value


def _page(bench: Workbench, rater: TextRater, coloured: Sequence[Rated], graded: "Graded | None") -> str:
    """Return the HTML that colours these rows by token, with each row's scores in its heading and plotted by turn."""
    from mi_emotions.tasks.colouring import colour_items  # which imports matplotlib

    readings = [reading for one in coloured for row, reading in zip(one.rows, one.readings, strict=True) if row.text]
    readers: list[tuple[Reader, Sequence[str] | None]] = [(bench.plane.all_axes["tokens"], None)]
    if rater.probes:
        readers.append((rater.probes, rater.emotions))
    page = colour_items(rater.model, readers, [rated.item for rated in coloured], unchecked=True)

    unit = "1 to 9" if rater.axes.unit == "rating" else "σ"
    valences = [reading.valence for reading in readings]
    arousals = [reading.arousal for reading in readings]
    paths: dict[str, list[float]] = {}
    for label, scores in zip(rater.axes.labels, (valences, arousals), strict=True):
        paths[f"{label.capitalize()} ({unit})"] = scores
    for index, name in enumerate(rater.index):
        if name in page.tokens:
            paths[name.capitalize()] = [reading.probes[index] for reading in readings]
    titles = [" · ".join(_scores(rater, reading)) for reading in readings]
    used = {"axes": bench.plane, "probes": rater.probes}
    sources = [shipped.said_of(what) for what, result in used.items() if result and shipped.is_shipped(result.record)]
    about = " ".join([page.about, *sources])
    grades = list(dict.fromkeys([*page.grades, *_text_grades(rater)]))
    page = replace(page, about=about, grades=grades, titles=titles, paths=paths)
    return page.html(graded.section()) if graded else page.html()

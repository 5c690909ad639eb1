"""What the `read` command prints and writes."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from math import isnan
from pathlib import Path

from mi_emotions.data.conversations import Conversation
from mi_emotions.data.inputs import TextRow
from mi_emotions.data.texts import Texts, rows_of
from mi_emotions.experiments.circumplex import CIRCUMPLEX
from mi_emotions.experiments.probes.result import MAX_SHOWN
from mi_emotions.files import atomic, write_atomically
from mi_emotions.methods.probes import MARK_KEY
from mi_emotions.methods.readers import Reader
from mi_emotions.tasks.reading import Agreement, Rated, Reading, TextRater, refuse_long_rows
from mi_emotions.tasks.workbench import Workbench

MAX_COLOURED = 200
"""The most texts or turns that a page colours."""
QUOTED = 70
"""How many characters of a text its line shows."""
TOP_PROBES = 3
"""How many probes a line shows, where there are too many to show them all."""


def score_texts(
    bench: Workbench, texts: Texts, csv: Path | None, html: Path | None, probes: str | None
) -> Iterator[str]:
    """Write the files that are named, and yield the lines to show: each row's, unless the rows go to a table.

    `probes` is `all`, or emotions with commas between them.
    """
    rater = _rater(bench, texts, probes)
    if html and not bench.unchecked:
        for axes in (bench.plane.all_axes["tokens"], rater.axes):
            axes.require_passed("be shown on a page")

    agreement = Agreement(texts, rater.axes)
    coloured: list[Rated] = []
    n_coloured = 0
    with ExitStack() as stack:
        csv_file = stack.enter_context(atomic(csv)) if csv else None
        if csv_file:
            csv_file.write(texts.header(texts.new_columns(rater.columns)))
        for rated in rater.rate(texts, bench.store):
            if html and n_coloured < MAX_COLOURED and any(row.text for row in rated.rows):
                coloured.append(_first_rows(rated, MAX_COLOURED - n_coloured))
                n_coloured += sum(bool(row.text) for row in coloured[-1].rows)
            cells_by_row = rater.cells(rated.readings, digits=3)
            for row, reading, cells in zip(rated.rows, rated.readings, cells_by_row, strict=True):
                agreement.add(row, reading)
                if csv_file:
                    csv_file.write(texts.line(row, cells))
                elif not texts.rated:
                    yield _line(rater, row, reading)

    if html:
        write_atomically(html, _page(bench, rater, coloured).encode())
        yield f"Coloured {n_coloured:,} of {texts.count:,} {'turns' if texts.is_chat else 'texts'} in {html}"
    if csv:
        yield f"Wrote {texts.count:,} rows to {csv}"
    yield from agreement.lines()
    for sentence in rater.withheld():
        bench.say(sentence)
    if rater.weak:
        bench.say(MARK_KEY)


def _first_rows(rated: Rated, count: int) -> Rated:
    """Return a conversation cut after the message that has the last of its first `count` rows."""
    last_part = rated.rows[:count][-1].part
    if last_part is None or not isinstance(rated.item, Conversation):
        return rated
    conversation = rated.item.with_messages(rated.item.messages[: last_part.turn + 1])
    rows = rows_of(conversation)
    return Rated(conversation, rows, rated.readings[: len(rows)])


def _rater(bench: Workbench, texts: Texts, probes: str | None) -> TextRater:
    """Return the rater for these texts, and say on what scale it scores.

    A text that is too long is refused first, before minutes are spent on fitting axes.
    """
    if not bench.has(CIRCUMPLEX):
        model = bench.model()
        settings = CIRCUMPLEX.of(bench.study)
        refuse_long_rows(model, settings.question, settings.cue, texts)
    axes = bench.axes
    refuse_long_rows(bench.model(), axes.site.question, axes.site.cue, texts)

    emotions = None if probes in (None, "all") else str(probes).split(",")
    rater = TextRater(bench.model(), axes, bench.probes if probes else None, emotions, bench.unchecked)
    scale = "from 1 to 9" if axes.unit == "rating" else "in σ, since there are no ratings to fit"
    bench.say(f"Scores are {scale}, at layer {axes.site.layer}.")
    return rater


def _line(rater: TextRater, row: TextRow, reading: Reading) -> str:
    """Return the line that is printed for a row: its place in a conversation, its scores, and how its text begins."""
    turn = ""
    if row.part:
        turn = f"{repr(row.conversation)[1:-1]:>3}.{row.part.turn:<3}{row.part.role:<11}"
    ellipsis = "..." if len(row.text) > QUOTED else ""
    return f"{turn}{_scores(rater, reading):<40}  {row.text[:QUOTED]!r}{ellipsis}"


def _scores(rater: TextRater, reading: Reading) -> str:
    """Return one row's numbers as text. If there are many probes, only the highest are shown."""
    parts = []
    for label, score in zip(rater.axes.labels, (reading.valence, reading.arousal), strict=True):
        parts.append(f"{label} -" if isnan(score) else f"{label} {score:.2f}")

    probe_values = list(zip(rater.shown_names, reading.probes, strict=False))
    if len(probe_values) > MAX_SHOWN:
        probe_values = sorted(probe_values, key=_highest_first)[:TOP_PROBES]
    parts.append(f"{reading.emotion:<10}" if probe_values else reading.emotion)
    parts += [f"{name} {value:+.1f}σ" for name, value in probe_values]
    return "  ".join(parts)


def _highest_first(probe: tuple[str, float]) -> float:
    _, value = probe
    return -value


def _page(bench: Workbench, rater: TextRater, coloured: Sequence[Rated]) -> str:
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
    for index, name in enumerate(rater.shown_names):
        if name in page.tokens:
            paths[f"{name} (σ)"] = [reading.probes[index] for reading in readings]
    titles = [_scores(rater, reading) for reading in readings]
    return replace(page, titles=titles, paths=paths).html()

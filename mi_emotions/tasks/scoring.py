"""What the `read` command prints and writes."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from mi_emotions.data.inputs import TextRow
from mi_emotions.data.texts import Texts
from mi_emotions.experiments.circumplex import CIRCUMPLEX
from mi_emotions.experiments.probes.result import MAX_SHOWN
from mi_emotions.files import atomic, write_atomically
from mi_emotions.methods.probes import MARK_KEY
from mi_emotions.methods.readers import Reader
from mi_emotions.tasks.reading import Agreement, Reading, TextRater, refuse_long_rows
from mi_emotions.tasks.workbench import Workbench

MAX_COLOURED = 200
QUOTED = 70
"""How many characters of a text its line shows."""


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
    coloured: list[tuple[TextRow, Reading]] = []
    with ExitStack() as stack:
        out = stack.enter_context(atomic(csv)) if csv else None
        if out:
            out.write(texts.header(texts.new_columns(rater.columns)))
        for rows, readings in rater.batches(texts, bench.store):
            for row, reading, cells in zip(rows, readings, rater.cells(readings, 3), strict=True):
                agreement.add(row, reading)
                if row.text and len(coloured) < MAX_COLOURED:
                    coloured.append((row, reading))
                if out:
                    out.write(texts.line(row, cells))
                elif not texts.rated:
                    yield _line(rater, row, reading)

    if html:
        write_atomically(html, _page(bench, rater, coloured).encode())
        yield f"Coloured {len(coloured):,} of {texts.count:,} {'turns' if texts.is_chat else 'texts'} in {html}"
    if csv:
        yield f"Wrote {texts.count:,} rows to {csv}"
    yield from agreement.lines()
    for sentence in rater.withheld():
        bench.say(sentence)
    if rater.weak:
        bench.say(MARK_KEY)


def _rater(bench: Workbench, texts: Texts, probes: str | None) -> TextRater:
    """A text that is too long is refused first, before minutes are spent on fitting axes."""
    if not bench.has(CIRCUMPLEX):
        refuse_long_rows(bench.model(), CIRCUMPLEX.of(bench.study).question, CIRCUMPLEX.of(bench.study).cue, texts)
    axes = bench.axes
    refuse_long_rows(bench.model(), axes.site.question, axes.site.cue, texts)

    emotions = None if probes in (None, "all") else str(probes).split(",")
    rater = TextRater(bench.model(), axes, bench.probes if probes else None, emotions, bench.unchecked)
    scale = "from 1 to 9" if axes.unit == "rating" else "in σ, since there are no ratings to fit"
    bench.say(f"Scores are {scale}, at layer {axes.site.layer}.")
    return rater


def _line(rater: TextRater, row: TextRow, reading: Reading) -> str:
    turn = f"{row.cells['conversation']:>3}.{row.turn:<3}{row.cells['role']:<11}" if row.messages else ""
    ellipsis = "..." if len(row.text) > QUOTED else ""
    return f"{turn}{_scores(rater, reading):<40}  {row.text[:QUOTED]!r}{ellipsis}"


def _scores(rater: TextRater, reading: Reading) -> str:
    """One row's numbers as text. Of many probes, the three highest are shown."""
    scores = [
        f"{label} {'-' if score != score else f'{score:.2f}'}"
        for label, score in zip(rater.axes.labels, reading[:2], strict=True)
    ]
    values = list(zip(rater.shown_names, reading.probes, strict=False))
    if len(values) > MAX_SHOWN:
        values = sorted(values, key=lambda pair: -pair[1])[:3]
    emotion = f"{reading.emotion:<10}" if values else reading.emotion
    return "  ".join([*scores, emotion, *(f"{name} {value:+.1f}σ" for name, value in values)])


def _page(bench: Workbench, rater: TextRater, coloured: Sequence[tuple[TextRow, Reading]]) -> str:
    from mi_emotions.tasks.colouring import colour_rows  # which imports matplotlib

    rows = [row for row, _ in coloured]
    readings = [reading for _, reading in coloured]
    readers: list[tuple[Reader, Sequence[str] | None]] = [(bench.plane.all_axes["tokens"], None)]
    if rater.probes:
        readers.append((rater.probes, rater.emotions))
    page = colour_rows(rater.model, readers, rows, unchecked=True)

    unit = "1 to 9" if rater.axes.unit == "rating" else "σ"
    paths = {
        f"{label.capitalize()} ({unit})": [reading[at] for reading in readings]
        for at, label in enumerate(rater.axes.labels)
    }
    for at, name in enumerate(rater.shown_names):
        if name in page.tokens:
            paths[f"{name} (σ)"] = [reading.probes[at] for reading in readings]
    return replace(page, titles=[_scores(rater, reading) for reading in readings], paths=paths).html()

import csv
import io
import json
import tracemalloc
import zipfile
from datetime import datetime

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mi_emotions.data import formats, layout
from mi_emotions.data.cells import as_text, from_text
from mi_emotions.data.export import from_csv, to_csv
from mi_emotions.data.inputs import (
    Story,
    TextRow,
    Triple,
    iter_texts,
    read_ratings,
    read_stories,
    read_triples,
    stories_from,
    triples_from,
)
from mi_emotions.data.targets import targets_of
from mi_emotions.data.texts import Texts
from mi_emotions.errors import InputError

quick = settings(derandomize=True, max_examples=40, deadline=None, database=None)
awkward = st.text("ab ,;|\t\n\"'=+-@1.é😀", max_size=10) | st.sampled_from(["NA", "None", "null", "007"])


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def write(content, name="in.csv"):
        path = folder / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def workbook(**sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for cell in (cell for row in sheet for cell in row if cell.data_type == "f"):
            cell.data_type = "s"
    book.save(file)
    return file.getvalue()


@pytest.mark.parametrize("form", [",", ";", "\t", "|", "jsonl", "xlsx"])
@quick
@given(rows=st.lists(st.tuples(awkward, awkward.filter(str.strip)), min_size=1, max_size=4))
def test_every_format_gives_the_cells_as_typed(write, form, rows):
    header = (" Note", "TEXT ")
    records = [dict(zip(header, row, strict=True)) for row in rows]
    rows = [[as_text(cell) if cell.startswith("'") else cell for cell in row] for row in rows]
    if form == "xlsx":
        path = write(workbook(data=[header, *rows]), "in.xlsx")
    elif form == "jsonl":
        path = write("\n".join(map(json.dumps, records)), "in.jsonl")
    else:
        text = io.StringIO()
        csv.writer(text, delimiter=form).writerows([header, *rows])
        path = write(text.getvalue())
    try:
        found = [(row.text, row.cells) for row in iter_texts(path)]
    except InputError as error:
        assert "each line between looks like a row" in str(error)
        assert any({form, "\n"} <= set("".join(row)) for row in rows)
    else:
        assert found == [(r["TEXT "].strip(), r) for r in records]


@pytest.mark.parametrize(
    "content",
    [
        '\ufeffEmotion , TEXT\r\n Sad ,"No, no."\r\n\r\nNA,null\r\n',
        "sep=;\nemotion;text\nsad;No, no.\nna;null",
        'My stories,\n,\nemotion,text,,\nsad,"No, no.",,\n,,,\nna,null\n',
        'emotion,text\nsad,"No, no.",\nna,null,\n',
        '"emotion", "text"\n"sad", "No, no."\n"na", "null"\n',
        "emotion|text|topic\rsad|No, no.|\remotion|text|topic\rna|null|\r",
    ],
)
def test_untidy_files(write, content):
    assert read_stories(write(content)) == [Story("sad", "No, no."), Story("na", "null")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("emotion,text\nsad,No, no.\n", "row 2: 3 cell"),
        ("emotion,text,\nsad,No, no.\n", "row 2: 3 cell"),
        ("emotion,text,note\nsad,No,no,\nsad,Oh,\n", "row 2: 4 cell"),
        ("emotion,text,note\nsad,Oh,\nsad,No,no,\n", "row 3: 4 cell"),
        ("emotion,text,note\nsad,No\nno,x\n", "row 2: 2 cell"),
        ('emotion,text\nsad,"No\nsad,Oh\n', "row 2: a quote"),
        ("emotion,text,Text\nsad,a,b\n", "2 columns that could be 'text'"),
        ('emotion,text\nsad,"a\nb"\n\nsad, \n', "row 5, column 'text': the cell is empty"),
        ("emotion,text,topic\nsad,a,\nsad,b,dog\n", "row 2, column 'topic'"),
        ("emotion,text\n", "no rows"),
        ("", "no header"),
        ("feeling,text\nsad,a\n", "no column 'emotion'.*'feeling', 'text'.*--columns emotion=NAME"),
        ("emotion,text\nsad,café".encode("cp1252"), "save it as UTF-8"),
        ("emotion,text\nsad,a\0", "row 2: a NUL"),
    ],
)
def test_refused_files(write, content, message):
    with pytest.raises(InputError, match=f"^in.csv.*{message}"):
        read_stories(write(content))


@pytest.mark.parametrize(
    "line",
    ["[1]", '{"text": "a"', '{"txt": "a"}', '{"text": ["a"]}', '{"text": "a", "text": "b"}', '{"text": "\\ud83d"}'],
)
def test_refused_json(write, line):
    with pytest.raises(InputError, match=r"in\.jsonl, row 2"):
        list(iter_texts(write('{"text": "ok"}\n' + line, "in.jsonl")))


def test_missing_file_and_folder(tmp_path):
    for path in (tmp_path / "no.csv", tmp_path / "no.xlsx", tmp_path):
        with pytest.raises(InputError, match=path.name):
            read_stories(path)


def test_workbook_uses_the_sheet_with_the_columns(write):
    data = [["Title"], [], ["text", "n", "day"], ["a_x000D_\nb", 3, datetime(2024, 1, 2)], ["c"]]
    assert list(iter_texts(write(workbook(notes=[["Read me"]], data=data), "in.xlsx"))) == [
        TextRow(4, "a\nb", {"text": "a\r\nb", "n": "3", "day": "2024-01-02"}, "in.xlsx"),
        TextRow(5, "c", {"text": "c", "n": "", "day": ""}, "in.xlsx"),
    ]
    for content, message in [
        (workbook(a=data, b=data), "several sheets"),
        (workbook(a=[["text"], ["#NAME?"]]), "row 2, column 'text': a failed formula"),
        (b"text\na", "not a readable workbook"),
    ]:
        with pytest.raises(InputError, match=message):
            list(iter_texts(write(content, "in.xlsx")))


def test_lines_are_read_whole(write):
    content = 'Text\nYes, please; now\n\n"Go," she said.\n"a, b"\n'
    start = ["Yes, please; now", '"Go," she said.']
    assert [row.text for row in iter_texts(write(content))] == [*start, "a, b"]
    assert [row.text for row in iter_texts(write(content, "in.txt"))] == [*start, '"a, b"']
    assert list(iter_texts(write("\n a \r\n", "in.txt"))) == [TextRow(2, "a", {"text": " a "}, "in.txt")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.csv", "text\na\nb"),
        ("in.csv", "n,text\n1,a\n2,b"),
        ("in.txt", "a\nb"),
        ("in.jsonl", '{"text":"a"}\n{"text":"b"}'),
    ],
)
def test_markdown_fences_are_not_texts(write, name, content):
    assert [row.text for row in iter_texts(write(f"```csv\n{content}\n```\n", name))] == ["a", "b"]


def test_a_title_that_passes_for_the_header_is_refused(write):
    for path in (write("Text\n\nid;text\n1;a"), write(workbook(a=[["Text"], [], ["id", "text"], [1, "a"]]), "in.xlsx")):
        with pytest.raises(InputError, match="row 3: this looks like the header.*delete the title"):
            list(iter_texts(path))
    assert next(iter_texts(write("text\nCall, text, or write."))).text == "Call, text, or write."


@pytest.mark.parametrize(
    ("row", "column"), [("sad.,work,b", "emotion"), ("\uff53ad,work,b", "emotion"), ("sad,Work.,b", "topic")]
)
def test_a_label_that_is_almost_another_is_refused(write, row, column):
    with pytest.raises(InputError, match=f"row 3, column '{column}': .* is almost .* of row 2"):
        read_stories(write(f"emotion,topic,text\nsad,work,a\n{row}"))


def number(content, column, write):
    (rating,) = targets_of(Texts(write(content)), {"valence": column}).ratings["valence"].values
    return rating


def test_extra_columns_are_kept(write):
    [row] = iter_texts(write(",text,v,V,n,n,\n0,a,1,2,x,y,z\n"), also=["V"])
    assert list(row.cells) == ["column 1", "text", "v", "V", "n", "n (column 6)", "column 7"]
    assert list(row.cells.values()) == list("0a12xyz")
    assert (number("v,V,text\n1,2,a", "v", write), number("v,V,text\n1,2,a", "V", write)) == (1, 2)
    for path in (write("text\na"), write("a", "in.txt")):
        with pytest.raises(InputError, match="no column 'V'"):
            list(iter_texts(path, also=["V"]))


@pytest.mark.parametrize(
    ("cell", "value"), [(" 3.5", 3.5), ("3,25", 3.25), ("-0,125", -0.125), ("1e-2", 0.01), (" ", np.nan)]
)
def test_number(cell, value, write):
    assert number(f'text,V\na,"{cell}"', "v", write) == pytest.approx(value, nan_ok=True)


@pytest.mark.parametrize("cell", ["1,234", "1.234,5", "NA", "nan", "inf", "1e999", "1_0"])
def test_not_a_number(cell, write):
    with pytest.raises(InputError, match=r"in\.csv, row 2, column 'V'"):
        number(f'text,V\na,"{cell}"', "v", write)


def test_records_are_normalised_like_files(write):
    assert stories_from([{"Emotion": " So\xa0BLASE\u0301", "text": " a\r\nb ", "topic": None}]) == [
        Story("so blasé", "a\nb")
    ]
    triples = triples_from([{"good": "G", "bad": "B", "neutral": "N", "domain": "Work"}])
    assert triples == read_triples(write("domain,good,bad,neutral\nWork,G,B,N")) == [Triple("G", "B", "N", "work")]
    for records in ([], ["sad"], [{"emotion": "sad", "text": float("nan")}]):
        with pytest.raises(InputError, match="list of stories"):
            stories_from(records)  # pyright: ignore[reportArgumentType]


@pytest.mark.parametrize(
    "content",
    [
        ",Word,V.Mean.Sum,V.SD.Sum,A.Mean.Sum\n1,NULL,2,0,2\n2,null,3,0,5\n3,Joy,9,0,7\n4,null,4,0,4\n",
        "Word\tValence\tArousal\tDominance\nnull\t0.25\t0.5\t0\njoy\t1\t0.75\t0\n",
        "null\t0.250\t0.500\t0.1\njoy\t1.000\t0.750\t0.1\n",
        "term\tvalence\tarousal\tdominance\nnull\t-0.5\t0\t0\njoy\t1\t0.5\t0\n",
        "emotion;V.Mean.Sum;A.Mean.Sum\nnull;3,000;5\nNull;1;1\njoy;9;7\njoy;9;7\n",
    ],
)
def test_ratings_layouts(write, content):
    assert read_ratings(write(content, "in.txt")) == {"null": (3, 5), "joy": (9, 7)}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a,0,5", "row 2, column 'valence': 0 is outside"),
        ("a,5,10", "row 2, column 'arousal': 10 is outside"),
        ("a,2,3\na,2,4", "row 3"),
        ("a,x,3", "row 2"),
    ],
)
def test_refused_ratings(write, rows, message):
    with pytest.raises(InputError, match=message):
        read_ratings(write("word,valence,arousal\n" + rows), scale=(1, 9))


def test_cell_and_row_limits(write):
    longest = "a" * layout.MAX_CHARACTERS
    assert next(iter_texts(write("text\n" + longest))).text == longest
    with pytest.raises(InputError, match="row 2, column 'text': over 40,000"):
        list(iter_texts(write("text\na" + longest)))
    with pytest.raises(InputError, match="over 100,000 rows"):
        read_stories(write("emotion,text\n" + "a,b\n" * (layout.MAX_HELD_ROWS + 1)))


def test_size_limits(write, monkeypatch):
    monkeypatch.setattr(formats, "MAX_BYTES", 10_000)
    with pytest.raises(InputError, match="is over 10,000 bytes"):
        read_stories(write("a" * 10_001))
    path = write(b"", "in.xlsx")
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet.xml", "a" * 10_001)
    with pytest.raises(InputError, match="unzips to over"):
        read_stories(path)


def test_memory_stays_flat(write):
    path = write("text\n" + ("a" * 5000 + "\n") * 2000 + "a" * 20_000_000)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="row 2002: over"):
            sum(1 for _ in iter_texts(path))
        assert tracemalloc.get_traced_memory()[1] < 8_000_000
    finally:
        tracemalloc.stop()


def test_formulas_are_escaped_and_numbers_are_not():
    for cell in ("=1+1", "+a", "-1+1", "@a", "\ta", "\ra", " =1", "'=1", "'-5"):
        assert as_text(cell) == "'" + cell
    for cell in ("-5", "+1.5e-3", "'tis", "$5 and $6", "a=b", ""):
        assert as_text(cell) == cell


@settings(quick, max_examples=300)
@given(st.text("' =-1\t\ra", max_size=5))
def test_escaping_is_inverted(cell):
    assert from_text(as_text(cell)) == cell


def test_csv_bytes():
    frame = pd.DataFrame({"=a": ["=1", "a;b"], "x": [-1 / 3, np.nan], "y": np.array([0.1, 2], "float32"), "n": [1, 2]})
    assert to_csv(frame) == b"'=a,x,y,n\n'=1,-0.3333333,0.1,1\n\"a;b\",,2.0,2\n"
    assert to_csv(pd.DataFrame({"a": ["é", ""]})) == '\ufeffa\né\n""\n'.encode()


@quick
@given(st.lists(st.tuples(awkward | st.text(), st.floats(), st.integers(-99, 99), st.booleans()), min_size=1))
def test_csv_round_trip(write, rows):
    frame = pd.DataFrame(rows, columns=["=text", "x", "n", "flag"])
    back = from_csv(write(to_csv(frame)), ["=text"])
    pd.testing.assert_frame_equal(back, frame, rtol=1e-6, atol=0)


def test_damaged_export_is_refused(write):
    with pytest.raises(InputError, match="damaged"):
        from_csv(write("a,b\n1\n"), [])

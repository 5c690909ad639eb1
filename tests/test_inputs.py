import csv
import io
import json
import tracemalloc
import zipfile
from pathlib import Path

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mi_emotions.data import builtin, formats, layout
from mi_emotions.data.inputs import (
    Story,
    Triple,
    expand,
    iter_texts,
    read_ratings,
    read_stories,
    read_triples,
    stories_from,
)
from mi_emotions.data.texts import Texts, names_a_file
from mi_emotions.errors import InputError

quick = settings(derandomize=True, max_examples=40, deadline=None, database=None)
CLEAN = [Story("happy", "I won"), Story("sad", "I lost")]
RECORDS = [{"emotion": "happy", "text": "I won"}, {"emotion": "sad", "text": "I lost"}]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def texts(sources, **options):
    return [row.text for row in iter_texts(sources, **options)]


def sheet(rows, **masks):
    book = openpyxl.Workbook()
    for row in rows:
        book.worksheets[0].append(row)
    for cell, mask in masks.items():
        book.worksheets[0][cell].number_format = mask
    book.save("in.xlsx")
    return Path("in.xlsx")


def written(source):
    return source.header([]) + b"".join(source.line(row, []) for row in source)


@pytest.mark.parametrize(
    "content",
    [
        "id\ttext\tV\r\n1\tAll clear.\t8\r\n2\tNobody came.\t2\r\n",
        "LayerSearch, March\n\nV;Text\n8;All clear.\n2;Nobody came.\n",
        "| text |\n|:--|\n| All clear. |\n| Nobody came. |\n",
        "text,\nAll clear.,\nNobody came.,\n",
    ],
)
def test_a_txt_file_with_a_header_is_a_table(content):
    assert texts(write("in.txt", content)) == ["All clear.", "Nobody came."]


@pytest.mark.parametrize(
    "content", ["id\tcomment\n1\tGood\n2\tBad", "i feel low;sadness\ni won;joy", "id, text\n1, Good\n2, Bad"]
)
def test_a_txt_file_that_may_be_a_table_is_asked_about(content):
    with pytest.raises(InputError, match="looks like a table.*first line that says only: text"):
        texts(write("in.txt", content))
    assert texts(write("in.txt", "text\n" + content)) == content.split("\n")


@pytest.mark.parametrize(
    "lines",
    [["Call, text, or write.", "Yes, please", "No, thanks"], ["\tOne", "\tTwo"], ["Fine", "text", "a,b", "Bye"]],
)
def test_sentences_in_a_txt_file_stay_whole(lines):
    assert texts(write("in.txt", "\n".join(lines))) == [line.strip() for line in lines]


@pytest.mark.parametrize(
    "rows",
    [
        [["id", "comment", "channel"], ["1", "Great", "email"], ["2", "Awful", "text"], ["3", "Loved it", "phone"]],
        [["", "comment"], [], ["0", "Text"], ["1", "Fine"]],
        [["comment"], ["Great"], ["text"], ["Rude"]],
    ],
)
def test_a_cell_that_says_text_is_not_the_header(rows):
    for path in (write("in.csv", "\n".join(map(";".join, rows))), sheet(rows)):
        with pytest.raises(InputError, match="no column 'text'; its columns are .*'comment'.*--columns text=NAME"):
            texts(path)
        at = rows[0].index("comment")
        assert texts(path, columns={"text": "comment"}) == [row[at] for row in rows[1:] if row]


@pytest.mark.parametrize("above", ["LayerSearch\n", "LayerSearch, March\n", "LayerSearch,\n,\nBy Ann,\n"])
def test_a_title_is_skipped(above):
    assert texts(write("in.csv", above + "id,text\n1,a")) == ["a"]
    assert read_stories(write("in.csv", above + "By,Ann\nemotion,text\nhappy,I won\nsad,I lost")) == CLEAN
    assert texts(write("in.csv", "LayerSearch\n\ntext\na")) == ["a"]


@pytest.mark.parametrize(
    "content",
    [
        "\ufeffemotion,text\nhappy,I won\n\ufeffemotion,text\nsad,I lost\n",
        '"emotion","text"\nhappy,I won\n\ufeff"EMOTION","Text "\nsad,I lost\n',
        "emotion,text\nhappy,I won\ntext,emotion\nI lost,sad\n",
        "sep=;\nemotion;text\nhappy;I won\nsep=;\nemotion;text\nsad;I lost\n",
        "| emotion | text |\n|---|---|\n| happy | I won |\n| sad | I lost |\n",
        "# Stories\n\nemotion | text\n:-- | --:\nhappy | I won\n\nEmotion | Text\n--- | ---\nsad | I lost\n",
        "emotion,text\nhappy\u200b,I won\nsad,I lost\n",
        "emo\u00adtion\u200e,\u2060text\nhap\u200dpy,I won\n\u200b,\n\u202asad\u202c,I lost\n",
    ],
)
def test_joined_pasted_and_invisible_give_the_clean_result(content):
    assert read_stories(write("in.csv", content)) == CLEAN


def test_markdown_cells_and_joiners_that_show_are_kept():
    assert texts(write("in.md", '| n | text |\n|--|--|\n| 1 | "a \\| b |')) == ['"a | b']
    assert stories_from([{"emotion": "دل\u200cتنگ", "text": "a"}])[0].emotion == "دل\u200cتنگ"


def test_a_repeated_header_of_one_column_needs_its_mark():
    assert texts(write("in.csv", "\ufefftext\na\n\ufeffText\nb")) == ["a", "b"]
    with pytest.raises(InputError, match="row 3: 'Text' could be a text or the header"):
        texts(write("in.csv", "text\na\nText\nb"))


@pytest.mark.parametrize(
    "content",
    [
        'id\ttext\n1\t"Never again\n2\tI love it\n3\tthe screen is 15"\n4\tfine\n',
        'id,text,V\n1,"Never again,2\n\n3,he is 6 foot 2",5\n4,fine,6\n',
    ],
)
def test_a_quote_that_swallows_rows_is_named(content):
    with pytest.raises(InputError, match="row 2: a quote opens here and closes in row 4"):
        texts(write("in.csv", content))


def test_quotes_with_one_reading_are_read():
    assert texts(write("in.tsv", 'id\ttext\n1\t"No\n2\tsay "hi" now\n3\t"Oh')) == ['"No', 'say "hi" now', '"Oh']
    letter = "Dear Ann,\nWell, it cost 1,000.\nYours,"
    assert texts(write("in.csv", f'id,text\n1,"{letter}"\n')) == [letter]


@pytest.mark.parametrize(
    ("rows", "scale"),
    [("happy,7,4\nsad,1,2.5", (1, 7)), ("happy,100,50\nsad,0,25", (0, 100)), ("happy,1,.5\nsad,0,.25", (0, 1))],
)
def test_a_scale_is_stated_or_asked_for(rows, scale):
    path = write("in.csv", "emotion,valence,arousal\n" + rows)
    with pytest.raises(InputError, match="--rating-scale 1,9"):
        read_ratings(path)
    assert read_ratings(path, scale=scale) == {"happy": pytest.approx((9, 5)), "sad": pytest.approx((1, 3))}
    assert read_ratings(path, any_scale=True)["happy"][0] == scale[1]
    with pytest.raises(InputError, match="lowest and its highest"):
        read_ratings(path, scale=scale[::-1])


def test_a_published_layout_gives_the_scale_whatever_the_range():
    signed = write("a.csv", "term,valence,arousal\nhappy,0.5,0\n")
    assert read_ratings(signed) == read_ratings(signed, any_scale=True) == {"happy": (7, 5)}
    assert read_ratings(signed, scale=(0, 1)) == {"happy": (5, 1)}
    assert read_ratings(write("b.csv", "Word,V.Mean.Sum,A.Mean.Sum\nsad,2,3")) == {"sad": (2, 3)}
    with pytest.raises(InputError, match="row 2, column 'arousal': 3 is outside the scale of 0 to 1"):
        read_ratings(write("c.csv", "word,valence,arousal,dominance\nsad,1,3,4"))


def test_three_of_warriners_ratings_give_the_scale():
    rows = [f"{word},{v},{a}\n" for word, (v, a) in builtin.RATINGS.items()]
    header = "emotion,valence,arousal\nproud,7,5.55\n"
    assert read_ratings(write("in.csv", header + "".join(rows[:3])))["proud"] == (7, 5.55)
    with pytest.raises(InputError, match="--rating-scale"):
        read_ratings(write("in.csv", header + "".join(rows[:2])))


def test_several_ratings_files_keep_their_scales_and_the_first_wins():
    mine = write("mine.csv", "label,v,arousal\nsmug,7,1\nsad,1,1")
    nrc = write("nrc.txt", "sad\t0.25\t0.5\t0.1\njoy\t1\t0.75\t0.1\n")
    columns = {"word": "label", "valence": "v", "text": "unused"}
    assert read_ratings([nrc, mine], columns, (1, 7)) == {"sad": (3, 5), "joy": (9, 7), "smug": pytest.approx((9, 1))}
    with pytest.raises(InputError, match="mine.csv.*--rating-scale"):
        read_ratings([nrc, mine], columns, any_scale=True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_gives_the_encoding(encoding):
    for name, content in [
        ("in.txt", "emotion\ttext\r\nsad\tCafé 😀\r\n"),
        ("in.json", '[{"emotion": "sad", "text": "Café 😀"}]'),
    ]:
        assert read_stories(write(name, ("\ufeff" + content).encode(encoding))) == [Story("sad", "Café 😀")]


def test_json_arrays_and_parquet():
    pq.write_table(pa.Table.from_pylist(RECORDS), "in.parquet")
    assert read_stories("in.parquet") == read_stories(write("in.json", json.dumps(RECORDS, indent=1))) == CLEAN
    assert texts(write("in.json", '["a", "b"]')) == ["a", "b"]
    for content in ("[]", '[{"text": "a"}', '[{"text": "a"},]', '[{"text": "a"}] x', "[1]", "[" * 100_000):
        with pytest.raises(InputError, match=r"in\.json"):
            texts(write("in.json", content))
    with pytest.raises(InputError, match="not a readable Parquet"):
        texts(write("in.parquet", "text\na"))


def test_an_empty_text_keeps_its_row():
    jsonl = '{"id": 1, "text": "Great"}\n{"id": 2, "text": null}\n{"id": 3, "text": "Bad"}'
    for path in (write("in.csv", "id,text\n1,Great\n2,\n3,Bad\n"), write("in.jsonl", jsonl)):
        assert texts(path) == ["Great", "", "Bad"]
        assert written(Texts([path])) == b"id,text\n1,Great\n2,\n3,Bad\n"
    with pytest.raises(InputError, match="Every text in in.csv is empty"):
        Texts([write("in.csv", "id,text\n1,\n")])


def test_what_looks_like_a_file_is_one():
    write("ok/a.txt", "a")
    for name in ("missing.cvs", "my texts.xslx", "texts.CSV", "*.jsonl", "./ok", "ok/", "ok/no", "no/*", "o*", "~/x"):
        assert names_a_file(name), name
    for text in ("Hi.", "What?", "fine", "3.5", "and/or", "10/10", "*sigh*", "***", "So...good", "I use amazon.com"):
        assert not names_a_file(text), text
    assert not any(map(names_a_file, ["word " * 5000, "he/she/they", "yes/no/maybe", "24/7/365"]))
    assert names_a_file("ok/not/there")
    with pytest.raises(InputError, match=r"--text 'ok' or \./ok"):
        names_a_file("ok")


def test_files_folders_and_globs_expand_in_a_fixed_order():
    for name in ("d/b.csv", "d/a.csv", "d/sub/c.csv", "d/.hidden.csv", "d/~$a.xlsx", "d/.git/x", "[d].csv", "d.csv"):
        write(name, "text\na")
    assert expand("d") == expand("d/*") == [Path("d/a.csv"), Path("d/b.csv"), Path("d/sub/c.csv")]
    assert expand(["d/b.csv", Path("d/?.csv"), "[d].csv"]) == [Path("d/b.csv"), Path("d/a.csv"), Path("[d].csv")]
    Path("empty").mkdir()
    for sources, message in [
        ("no.csv", "cannot be read"),
        ("empty", "no files"),
        ("*.tsv", "No file"),
        ([], "No file"),
    ]:
        with pytest.raises(InputError, match=message):
            expand(sources)


def test_several_files_are_all_read_and_named_in_errors():
    files = [write("a.csv", "emotion,text\nhappy,I won"), write("b.json", json.dumps(RECORDS[1:]))]
    assert read_stories(files) == CLEAN
    with pytest.raises(InputError, match=r"c\.csv, row 2, column 'emotion'.* of b\.json, row 1"):
        read_stories([*files, write("c.csv", "emotion,text\nsad.,Oh")])


def test_several_files_are_written_with_all_their_columns():
    source = Texts([write("a.csv", "id,text\n1,a"), write("b.csv", "Text,V\nb,2")])
    assert written(source) == b"file,id,text,V\na.csv,1,a,\nb.csv,,b,2\n"
    assert [row.place for row in source] == ["a.csv, row 2", "b.csv, row 2"]
    source = Texts([write("x/a.csv", "file,text\n1,a"), Path("a.csv")])
    assert written(source) == b"input_file,file,text,id\nx/a.csv,1,a,\na.csv,,a,1\n"
    assert source.files == [Path("x/a.csv"), Path("a.csv")] and Texts(["a.csv"]).files == []


@pytest.mark.parametrize("text", ["@bob I lost", "=1+1", "- so, there", "'=1", "'tis"])
def test_scores_read_back_as_they_were(text):
    first = written(Texts([text]))
    again = Texts([write("scores.csv", first)])
    assert [row.text for row in again] == [text] and written(again) == first


def test_a_formula_needs_a_stored_value():
    for rows in ([["text"], ["a"], ['=A2&"!"'], ["b"]], [["text", "V"], ["a", 1], ["b", "=B2+1"]]):
        with pytest.raises(InputError, match="row 3, column .*: a formula with no stored value"):
            texts(sheet(rows), also=rows[0][1:])
    with zipfile.ZipFile(sheet([["n", "text"], [1, "=1"], [2, "b"], [3, "=2"]])) as old:
        parts = {
            name: old.read(name).replace(b"<v />", b"<v></v>").replace(b"<v/>", b"<v></v>") for name in old.namelist()
        }
    with zipfile.ZipFile("in.xlsx", "w") as new:
        for name, part in parts.items():
            part = part.replace(b"><f>1</f><v>", b' t="str"><f>1</f><v>a').replace(b"><f>2", b' t="str"><f>2')
            new.writestr(name, part)
    assert texts("in.xlsx") == ["a", "b", ""]


@pytest.mark.parametrize(
    ("value", "mask", "shown"),
    [
        (7, "00000", "00007"),
        (12345, r'"A"000\-000', "A012-345"),
        (1234, "00", "1234"),
        (1.1, "0.00", "1.10"),
        (8.47, "0.0", "8.47"),
    ],
)
def test_a_number_keeps_the_zeros_of_its_format(value, mask, shown):
    assert texts(sheet([["text"], [value]], A2=mask)) == [shown]


def test_nested_fields_are_named_by_their_path():
    record = {"area": "Work", "news": {"up": "G", "flat": "N", "down": "B"}, "turns": [{"said": "Hi"}]}
    pq.write_table(pa.Table.from_pylist([record]), "in.parquet")
    columns = {"good": "news.up", "bad": "News.Down", "neutral": "news.flat", "domain": "area", "text": "turns.0.said"}
    for path in (write("in.jsonl", json.dumps(record)), "in.parquet"):
        assert read_triples(path, columns) == [Triple("G", "B", "N", "work")]
        assert texts(path, columns=columns) == ["Hi"]
        with pytest.raises(InputError, match=r"'news\.up'.*--columns good=NAME"):
            read_triples(path)


def test_a_file_gives_its_name_as_the_emotion():
    write("stories/Happy.txt", "I won\n")
    write("stories/sad.csv", "id,text\n1,I lost\n")
    assert read_stories("stories", {"emotion": "@file"}) == CLEAN


def test_the_users_names_win_and_ours_stand_in():
    columns = {"emotion": "target", "good": "unused"}
    files = [write("a.csv", "target,emotion,text\nhappy,3,I won"), write("b.csv", "emotion,text\nsad,I lost")]
    assert read_stories(files, columns) == CLEAN
    assert stories_from([{"target": "happy", "text": "I won", "topic": pd.NA}], columns) == CLEAN[:1]
    with pytest.raises(InputError, match="no column 'theem'"):
        read_stories(files, {"topic": "theem"})


def test_limits_hold_across_files_and_formats(monkeypatch):
    pq.write_table(pa.table({"text": pa.repeat("a", layout.MAX_ROWS + 1)}), "in.parquet")
    with pytest.raises(InputError, match="over 1,000,000 rows"):
        next(iter_texts("in.parquet"))
    half = "emotion,text\n" + "a,b\n" * (layout.MAX_HELD_ROWS // 2 + 1)
    with pytest.raises(InputError, match="b.csv, with the files before it, has over 100,000 rows"):
        read_stories([write("a.csv", half), write("b.csv", half)])
    monkeypatch.setattr(formats, "MAX_BYTES", 10_000)
    pq.write_table(pa.table({"text": ["a" * 20_000]}), "in.parquet", compression="zstd")
    with pytest.raises(InputError, match="unpacks to over"):
        texts("in.parquet")


@pytest.mark.parametrize("indent", [None, 1])
def test_a_json_array_is_streamed(indent, monkeypatch):
    monkeypatch.setattr(formats, "MAX_ROW_CHARACTERS", 2000)
    write("in.json", json.dumps([{"text": "a" * (1 + n % 997)} for n in range(4000)], indent=indent))
    tracemalloc.start()
    try:
        assert sum(len(row.text) == 1 + n % 997 for n, row in enumerate(iter_texts("in.json"))) == 4000
        assert tracemalloc.get_traced_memory()[1] < 500_000
    finally:
        tracemalloc.stop()


@quick
@given(
    rows=st.lists(
        st.tuples(st.sampled_from(["sad", "骄傲", "na"]), st.text('ab ,;|é"', min_size=1).filter(str.strip)), min_size=1
    ),
    separator=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    title=st.sampled_from(["", "Stories, 2024\r\n", "Stories\r\n\r\n"]),
    name=st.sampled_from(["in.csv", "in.txt"]),
    cut=st.integers(0, 5),
)
def test_however_a_table_is_saved_and_joined_it_reads_the_same(rows, separator, encoding, title, name, cut):
    parts = []
    for top, header, part in [(title, ["emotion", "text"], rows[:cut]), ("", ["Emotion", "TEXT"], rows[cut:])]:
        text = io.StringIO()
        csv.writer(text, delimiter=separator).writerows([header, [], *part])
        parts.append((top + text.getvalue()).encode(encoding))
    assert read_stories(write(name, b"".join(parts))) == [Story(emotion, text.strip()) for emotion, text in rows]


@quick
@given(st.lists(st.lists(st.sampled_from([*"a1 '=@+-;\"\n", ", "])).map("".join).filter(str.strip), min_size=1))
def test_what_we_write_reads_back(given_texts):
    source = Texts(given_texts)
    lines = [source.line(row, [5.0, 4.0, "calm"]) for row in source]
    path = write("scores.csv", source.header(["valence", "arousal", "emotion"]) + b"".join(lines))
    assert texts(path) == [text.strip() for text in given_texts]
    assert written(Texts([path])) == path.read_bytes()


@settings(quick, max_examples=300)
@given(
    st.lists(st.sampled_from([*',;\t|"\n\n []{}:\ufeff', "text", "emotion", "a", "1", "---", "sep=", "```"])),
    st.sampled_from(["in.csv", "in.txt", "in.json"]),
)
def test_any_file_is_read_or_refused_with_a_message(pieces, name):
    for read in (texts, read_stories, read_ratings):
        try:
            assert read(write(name, "".join(pieces)))
        except InputError as error:
            assert name in str(error)

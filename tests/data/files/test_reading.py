"""An ordinary variant of a file gives the examples of the clean one; an ambiguous one, a clear refusal."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tracemalloc

import openpyxl
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from ignite_lm import InputError
from ignite_lm.config.schema import DialogueConfig, WikitextConfig
from ignite_lm.data.files import text_encoding
from ignite_lm.data.files.splits import Splits
from ignite_lm.data.source import Source
from ignite_lm.data.text.passages import read_passages
from sample_files import OBJECTS, ROWS, parquet, read_splits, table, write


def read(content, name="data.csv", **options):
    found = read_splits(
        Source.of(DialogueConfig(**options), Splits("", {"valid": [write(content, name)]}))
    ).rows["valid"]
    return [(pair.source, *pair.references) for pair in found]


def workbook():
    book = openpyxl.Workbook()
    for row in [("A title",), (), ("Source", "Target"), *ROWS]:
        book.active.append(row)
    book.save(content := io.BytesIO())
    return content.getvalue()


JSON_LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in OBJECTS)
VARIANTS = {
    "plain.csv": table(),
    "bom.csv": table().encode("utf-8-sig"),
    "utf16.csv": table().encode("utf-16"),
    "windows.csv": table().replace("\n", "\r\n"),
    "mac.csv": table().replace("\n", "\r"),
    "semicolons.csv": table(delimiter=";"),
    "tabs.tsv": table(delimiter="\t"),
    "tabs.csv": table(delimiter="\t"),
    "stated.csv": "sep=;\n" + table(delimiter=";"),
    "title.csv": "Export of March, final\n\n" + table(),
    "header.csv": table(header=(" SOURCE ", "Target")),
    "blank-rows.csv": table([ROWS[0], (), ("", ""), *ROWS[1:], ()]),
    "index.csv": table([(n, *row) for n, row in enumerate(ROWS)], ("", "source", "target")),
    "book.xlsx": workbook(),
    "rows.parquet": parquet(),
    "lines.jsonl": JSON_LINES,
    "lines.json": JSON_LINES,
    "lines.txt": JSON_LINES,
    "bom-crlf.jsonl": JSON_LINES.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "array.json": json.dumps(OBJECTS, indent=2),
    "array.jsonl": json.dumps(OBJECTS),
    "table.csv.gz": gzip.compress(table().encode()),
    "lines.jsonl.bz2": bz2.compress(JSON_LINES.encode()),
    "lines.jsonl.xz": lzma.compress(JSON_LINES.encode()),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_reads_as_the_clean_file(name):
    assert read(VARIANTS[name], name) == ROWS


CELLS = (
    st.text(st.sampled_from("ab 1,;\t\"'\n|\\é한\u2028\x85"), min_size=1, max_size=8)
    .map(str.strip)
    .filter(bool)
)


@settings(
    derandomize=True, max_examples=400, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(
    rows=st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=6),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    above=st.sampled_from(["", "My data\n", "sep={}\n"]),
    name=st.sampled_from(["data.csv", "data.tsv"]),
)
def test_a_table_in_any_dialect_reads_back(rows, delimiter, quoting, line_end, encoding, above, name):
    text = above.format(delimiter) + table(rows, delimiter=delimiter, quoting=quoting)
    # With a tab on each of its lines, a quoted cell is byte for byte the rows of a TSV that has no quoting.
    is_both = any("\n" in cell and "\t" in cell for row in rows for cell in row)
    assume(not (is_both and delimiter == "\t" and quoting == csv.QUOTE_MINIMAL))
    assert read(text.replace("\n", line_end).encode(encoding), name) == rows


def test_cells_stay_text():
    cells = ["NA", "null", "None", "nan", "007", "1e3", "1.50"]
    assert read(table([(cell, cell) for cell in cells])) == [(cell, cell) for cell in cells]
    assert read('{"source": 1.50, "target": true}', "data.json") == [("1.50", "true")]


def test_stray_quotes_in_a_tsv_and_cells_of_megabytes():
    rows = [('"Hello', 'said 5" nails'), ("b", '"c" and d'), ("x" * 3_000_000, "e")]
    assert read("source\ttarget\n" + "".join(f"{a}\t{b}\n" for a, b in rows), "data.tsv") == rows


def test_two_stray_quotes_do_not_join_the_rows_between_them():
    rows = [('"Hello there', "one"), ("second", "two"), ('he is 6"', "three")]
    assert read("source\ttarget\n" + "".join(f"{a}\t{b}\n" for a, b in rows) + "short\n", "data.tsv") == rows


def test_two_guessed_columns_must_keep_their_order():
    files = {
        "train": [write("question,reply\na,b\n", "train.csv")],
        "valid": [write("reply,question\nb,a\n", "valid.csv")],
    }
    with pytest.raises(InputError, match="valid.csv has the columns reply, question. Which is the source"):
        read_splits(Source.of(DialogueConfig(), Splits("", files)))


def test_rows_with_an_empty_side_are_skipped_and_named(capsys):
    assert read(JSON_LINES + '{"source": "a", "target": null}\n{"target": "b"}\n', "data.jsonl") == ROWS
    assert (
        "data.jsonl: skipped 2 rows with an empty or missing field: line 4 (target), line 5 (source)"
        in capsys.readouterr().err
    )


def test_aligned_files_break_at_line_ends_alone():
    write("1\n2\n3\n", "train.target")
    sources = [f"a{mark}b" for mark in "\u2028\u2029\x85"]
    assert read("\r\n".join(sources), "train.source") == list(zip(sources, "123", strict=True))
    write("1\n2\n3\n4\n", "train.target")
    with pytest.raises(InputError, match="has 3 lines and train.target has 4"):
        read("a\nb\nc\n", "train.source")


ENTITIES = [{"type": "Some_type", "text": "b", "start": 3}, {"type": "T", "text": "a", "start": 0}]


@pytest.mark.parametrize(
    ("record", "options", "expected"),
    [
        ({"source": ["A.", "B."], "target": ["x", "y"]}, {}, ("A. B.", "x", "y")),
        ({"id": 1, "article": "a", "highlights": "b"}, {}, ("a", "b")),
        ({"Q": "a", "A": "b", "label": 0}, {}, ("a", "b")),
        ([{"content": "a", "title": "b"}], {"source": "content"}, ("a", "b")),
        ({"data": [{"Q": "a", "A": "b"}]}, {}, ("a", "b")),
        ({"data": "x", "messages": ["a", {"role": "assistant", "content": "b"}]}, {}, ("a", "b")),
        ({"left": "a", "right": "b"}, {"target": "right"}, ("a", "b")),
        (
            {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]},
            {},
            ("a", "b"),
        ),
        ({"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}, {}, ("a", "b")),
        ({"sent_tokens": ["a", "and", "b"], "entities": ENTITIES}, {}, ("a (T), b (Some type)", "a and b")),
        (
            {"t": "T", "b": "{{ 1 }}", "s": {"en": "x"}},
            {"source": "{{ t }}: {{ b }}", "target": "{{ s.en }}"},
            ("T: {{ 1 }}", "x"),
        ),
    ],
)
def test_shapes_of_record(record, options, expected):
    assert read(json.dumps(record), "data.jsonl", **options) == [expected]


KOREAN = table([("오늘 날씨가 좋다", "네")])


@pytest.mark.parametrize(
    ("content", "options", "said"),
    [
        (KOREAN.encode("cp949"), {}, "line 2.*--encoding"),
        (table([("Привет, мир", "да")]).encode("cp1251"), {}, "--encoding"),
        (table().encode() + "é,b\n".encode("cp1252"), {}, "line 6.*--encoding"),
        (table().encode("cp1252"), {}, "line 2.*--encoding .cp1252"),
        (bytes(range(128)) * 4, {}, "binary"),
        (table([("a", "b")]).encode("utf-16-le"), {}, "--encoding utf-16-le"),
        (gzip.compress(table().encode())[:-9], {}, "Cannot read"),
        ("source,target\n", {}, "no rows"),
        ("a,b,c\n1,2,3\n", {}, "(?s)columns a, b, c.*--source and --target"),
        ("word,opposite\nhot,cold\nquestion,answer\nup,down\n", {}, "header on line 1 or on line 3"),
        ('{"topic": 1, "conversation": ["a", "b"], "summary": "c"}', {}, "--source and --target"),
        (table(), {"source": "body"}, "no column 'body'. Its columns are source, target"),
        ('source,target\na,b\n"open,c\nd,e\n', {}, "line 3: a quote is not closed"),
        ("source,target\na,b\nc,d\ne,f,g\n", {}, "line 4: 3 cells"),
        ("source,target\na,\nb,\nc,d\n", {}, "2 of 3 rows"),
        (JSON_LINES + '{"source": "a", \n', {}, "line 4: malformed JSON"),
        ('{"source": ' + "[" * 100_000 + "]" * 100_000 + "}", {}, "nested over 100"),
        (JSON_LINES, {"source": "{{ source.__class__.__mro__ }}", "target": "target"}, "template failed"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_refusals_name_the_cause(content, options, said):
    with pytest.raises(InputError, match=said):
        read(content, **options)


def test_a_named_encoding_and_the_limit_on_a_record(monkeypatch):
    assert read(KOREAN.encode("cp949"), encoding="cp949") == [("오늘 날씨가 좋다", "네")]
    monkeypatch.setattr(text_encoding, "MAX_RECORD", 100)
    with pytest.raises(InputError, match="line 2: a record is over 100 characters"):
        read(table([("a" * 200, "b")]))


TEXTS = [{"id": n, "text": text} for n, text in enumerate(["one", "two é"])]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "one\r\ntwo é\r\n".encode("utf-16")),
        ("a.txt.gz", gzip.compress("one\rtwo é\r".encode("utf-8-sig"))),
        ("a.csv", "id;Text\n0;one\n1;two é\n"),
        ("a.jsonl", "\n".join(map(json.dumps, TEXTS))),
        ("a.parquet", parquet(TEXTS)),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith("a.") else "",
)
def test_any_of_them_serves_for_pretraining(name, content):
    assert (
        "".join(passage.text for passage in read_passages(write(content, name), WikitextConfig()))
        == "one\ntwo é\n"
    )


def test_a_file_with_no_line_break_is_read_in_bounded_memory():
    path = write("word " * 6_000_000, "long.txt")
    tracemalloc.start()
    size = sum(len(passage.text) for passage in read_passages(path, WikitextConfig()))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert size == 30_000_000 and peak < 6_000_000


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_a_file_in_another_encoding_is_read_once_that_is_named(encoding):
    assert read(table().encode(encoding), encoding=encoding) == ROWS


def test_rows_that_share_a_huge_text_are_read_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(text_encoding, "MAX_RECORD", 2_000_000)
    path = write(parquet([{"text": "word " * 100_000}] * 300), "a.parquet")
    tracemalloc.start()
    next(read_passages(path, WikitextConfig()))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20_000_000


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("rows.parquet", "a record is over"),
        ("book.xlsx", "unpacks to over"),
        ("array.json", "characters of JSON"),
        ("table.csv.gz", "a record is over"),
    ],
)
def test_the_limits_hold_for_every_format(name, said, monkeypatch):
    monkeypatch.setattr(text_encoding, "MAX_RECORD", 10)
    monkeypatch.setattr(text_encoding, "MAX_DOCUMENT", 100)
    with pytest.raises(InputError, match=said):
        read(VARIANTS[name], name, cache_dir="cache")


def test_a_nan_in_a_parquet_file_is_an_empty_cell():
    rows = [{"source": f"a {n}", "target": target} for n, target in enumerate([1.5, 2.5, float("nan")])]
    assert read(parquet(rows), "a.parquet") == [("a 0", "1.5"), ("a 1", "2.5")]

"""One labelled set gives the same examples in every layout that people have it in."""

import json
import random
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

import tiny
from ignite_lm import InputError
from labelled import read, set_up
from sample_files import table, write

NAMES = ["billing", "damage", "delivery"]
TAGS = ["B-LOC", "B-PER", "I-LOC", "I-PER", "O"]
WORDS = [*tiny.WORDS[:6], "Zoë", "NA", "1983", ",", "#", '"', "東"]


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def with_names(rows, column, feature):
    metadata = {"huggingface": json.dumps({"info": {"features": {column: feature}}})}
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows).replace_schema_metadata(metadata), sink)
    return sink.getvalue().to_pybytes()


def one_label(rng):
    rows = [(tiny.sentence(rng), NAMES[n % 3] if n < 6 else rng.choice(NAMES)) for n in range(30)]
    numbered, named = [(text, NAMES.index(name)) for text, name in rows], {"label_names": ",".join(NAMES)}
    choice = lambda name: [{"result": [{"value": {"choices": [name]}}]}]  # noqa: E731
    yield "a.csv", table(rows, ("text", "label")), {}
    yield "b.csv", table([(text, f"{n}.0") for text, n in numbered], ("text", "label")), named
    yield (
        "a.tsv",
        "".join(f"{name}\t{text}\n" for text, name in rows),
        {"no_header": True, "target": "column1"},
    )
    yield "a.txt", "".join(f"__label__{name} {text}\n" for text, name in rows), {}
    yield "a.train", "".join(f"{n} {text}\n" for text, n in numbered), named
    yield (
        "a.parquet",
        with_names([{"text": t, "label": n} for t, n in numbered], "label", {"names": NAMES}),
        {},
    )
    yield (
        "a.jsonl",
        jsonl({"text": t, "label": [int(n == at) for at in range(3)]} for t, n in numbered),
        named,
    )
    yield "a.json", json.dumps([{"data": {"text": t}, "annotations": choice(name)} for t, name in rows]), {}


def several_labels(rng):
    flags = [(tiny.sentence(rng), [int(rng.random() < 0.5) for _ in NAMES]) for _ in range(30)]
    rows = [(text, [name for name, flag in zip(NAMES, own, strict=True) if flag]) for text, own in flags]
    ids = [{"text": text, "labels": list(map(NAMES.index, own))} for text, own in rows]
    yield "a.jsonl", jsonl({"text": text, "labels": own} for text, own in rows), {}
    yield "b.jsonl", jsonl({"text": text, "labels": own} for text, own in flags), {"label_names": NAMES}
    yield "c.jsonl", jsonl({"text": t, "cats": dict(zip(NAMES, own, strict=True))} for t, own in flags), {}
    yield "a.csv", table([(text, *own) for text, own in flags], ("text", *NAMES)), {"target": ",".join(NAMES)}
    numpy = [(text, f"[{' '.join(f'{flag}.' for flag in own)}]") for text, own in flags]
    yield "b.csv", table(numpy, ("text", "labels")), {"label_names": NAMES}
    yield (
        "c.csv",
        table([(t, ";".join(own) or "[]") for t, own in rows], ("text", "labels")),
        {"label_separator": ";"},
    )
    yield "a.parquet", with_names(ids, "labels", {"feature": {"names": NAMES}}), {}
    truths = [(text, list(map(bool, own))) for text, own in flags]
    yield (
        "d.csv",
        table([(t, json.dumps(own)) for t, own in truths], ("text", "labels")),
        {"label_names": NAMES},
    )
    objects = [(text, json.dumps(dict(zip(NAMES, own, strict=True)))) for text, own in truths]
    yield "e.csv", table(objects, ("text", "labels")), {}


def tagged(rng):
    rows = []
    for _ in range(30):
        words, tags, found = ["😀"], ["O"], []
        for kind in rng.choices(["PER", "LOC", None, None], k=rng.randint(2, 5)):
            own, before = rng.choices(WORDS, k=rng.randint(1, 2)), " ".join([*words, ""])
            if kind:
                found.append((len(before), len(before + " ".join(own)), kind, len(words), len(words + own)))
            words, tags = (
                words + own,
                tags + [f"{'I' if at else 'B'}-{kind}" if kind else "O" for at in range(len(own))],
            )
        rows.append((words, tags, " ".join(words), found))

    def lines(line):
        return "".join(
            "".join(line(n, *each) for n, each in enumerate(zip(w, t, strict=True), 1)) + "\n"
            for w, t, *_ in rows
        )

    def in_a_browser(text, start, end, kind):
        start_, end_ = (len(text[:at].encode("utf-16-le")) // 2 for at in (start, end))
        return {"value": {"start": start_, "end": end_, "text": text[start:end], "labels": [kind]}}

    def marked(column, span):
        return [{"text": text, column: [span(*each) for each in found]} for *_, text, found in rows]

    in_json = [(json.dumps(words), json.dumps(tags).replace('"O"', "null")) for words, tags, *_ in rows]
    yield "json.csv", table(in_json, ("tokens", "tags")), {}
    ids = [{"tokens": words, "ner_tags": list(map(TAGS.index, tags))} for words, tags, *_ in rows]
    by_word = [
        (n, at, *pair) for n, (w, t, *_) in enumerate(rows) for at, pair in enumerate(zip(w, t, strict=True))
    ]
    spacy = [[text, {"entities": [each[:3] for each in found]}] for *_, text, found in rows]
    yield "a.jsonl", jsonl({"tokens": words, "tags": tags} for words, tags, *_ in rows), {}
    yield "a.conll", lines(lambda n, word, tag: f"{word} {tag}\n"), {}
    yield "a.tsv", "Tokens\tNER\tNote\n" + lines(lambda n, word, tag: f"{word}\t{tag}\t-\n"), {}
    yield "a.iob2", lines(lambda n, word, tag: f"{n}\t{word}\t{tag}\t-\tsomeone\n"), {}
    yield (
        "b.conll",
        lines(lambda n, word, tag: f"{word}\t{'0' if tag == 'O' else tag[0].lower() + '_' + tag[2:]}\n"),
        {},
    )
    yield (
        "b.jsonl",
        jsonl({"tokens": w, "tags": [None if tag == "O" else tag for tag in t]} for w, t, *_ in rows),
        {},
    )
    yield "c.jsonl", jsonl(ids), {"label_names": TAGS}
    yield "a.parquet", with_names(ids, "ner_tags", {"feature": {"names": TAGS}}), {}
    yield "a.csv", table([(n, *pair) for n, _, *pair in by_word], ("sentence_id", "words", "labels")), {}
    first_only = [("" if at else f"Sentence: {n}", word, "NN", tag) for n, at, word, tag in by_word]
    yield "b.csv", table(first_only, ("Sentence #", "Word", "POS", "Tag")), {}
    yield "c.csv", "word,tag\n" + "".join(table(zip(w, t, strict=True), ()) for w, t, *_ in rows), {}
    yield "d.jsonl", jsonl(marked("label", lambda *span: span[:3])), {}
    yield (
        "e.jsonl",
        jsonl(marked("entities", lambda a, b, kind, *_: {"label": kind, "start_offset": a, "end_offset": b})),
        {},
    )
    yield "f.jsonl", jsonl(marked("ents", lambda a, b, kind, *_: {"label": kind, "start": a, "end": b})), {}
    yield (
        "g.jsonl",
        jsonl(marked("entities", lambda _, __, kind, a, b: {"type": kind, "start": a, "end": b})),
        {},
    )
    yield "h.jsonl", jsonl(spacy), {}
    yield "a.json", json.dumps(spacy), {}
    yield "b.json", json.dumps({"classes": ["PER", "LOC"], "annotations": spacy}), {}
    results = [(text, [in_a_browser(text, *each[:3]) for each in found]) for *_, text, found in rows]
    yield (
        "c.json",
        json.dumps([{"data": {"text": t}, "annotations": [{"result": own}]} for t, own in results]),
        {},
    )


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("name", "layouts"), [("classify", one_label), ("classify", several_labels), ("tag", tagged)]
)
def test_every_layout_gives_the_same_examples(name, layouts, seed):
    expected = None
    for file, content, options in layouts(random.Random(seed)):
        setup = set_up(name, write(content, file), valid=None, valid_size=5, **options)
        found = {
            split: [
                {
                    key: list(v) if key == "target" and hasattr(v, "shape") else v
                    for key, v in example.items()
                    if key != "row"
                }
                for example in own.examples
            ]
            for split, own in setup.datasets.items()
        }
        expected = expected or found
        assert (file, found, list(setup.config.label_names)) == (
            file,
            expected,
            TAGS if name == "tag" else NAMES,
        )


def test_spans_keep_to_their_characters(opening):
    rows = [{"text": "Nothing here.", "label": []}] * 1250
    rows += [
        {
            "text": " Ada\r\n(Oslo's) Romeo",
            "label": [[0, 4, "PER"], [7, 11, "LOC"], [15, 19, "LOC"], [8, 9, "X"]],
        }
    ]
    assert read("tag", rows, target="label")[-1] == (
        "Ada ( O s lo ' s ) Rome o",
        "B-PER O B-LOC I-LOC I-LOC O O O B-LOC O",
    )
    said = opening()
    assert "1 spans overlap a longer one" in said and "'Rome' on line 1251" in said


def test_a_word_may_be_a_space_and_a_tsv_may_be_ragged(opening):
    assert read("tag", write("Price\tO\n\u00a0\tO\n \tO\nOslo\tB-LOC\n", "a.conll")) == [
        ("Price \u00a0   Oslo", "O O O B-LOC")
    ]
    file = write("0.5\ta cat\ta dog\n1.5\ta hen\ta fox\tsite\n", "a.tsv")
    columns = {"source": "column2", "second_source": "column3", "target": "column1"}
    assert read("classify", file, no_header=True, **columns) == [
        ("a cat a dog", "0.5"),
        ("a hen a fox", "1.5"),
    ]
    assert "line 2 has more cells" in opening()


def test_a_split_may_be_a_files_ending():
    (
        write("1 a joy .\n0 long , flat and loud .\n", "films/films.train"),
        write("0 a muddle .\n", "films/films.dev"),
    )
    assert read("classify", Path("films"), "valid") == [("a muddle .", "0")]


@pytest.mark.parametrize(
    ("name", "file", "content", "said"),
    [
        ("tag", "a.csv", "word,tag\nAda,B-PER\nran,O\nOslo,B-LOC\n", "nothing says where a sentence ends"),
        ("tag", "a.conll", "1 Ada B-NP B-PER\n2 ran B-VP O\n", "column 3 or 4 may hold the tags"),
        (
            "tag",
            "a.jsonl",
            '{"text": "Ada ran", "label": [[0, 9, "PER"]]}',
            "line 1: a span cannot be from 0 to 9",
        ),
        (
            "tag",
            "a.jsonl",
            '{"text": "Ada ran", "ents": [{"start": 1, "end": 4, "text": "Ada", "label": "P"}]}',
            "'Ada' is not from 1 to 4",
        ),
        ("classify", "a.csv", "text,a,b\nred fox runs far,0,1\nold man walks on,1,1\n", "give --target a,b"),
        ("classify", "a.jsonl", '{"text": "a", "label": [0.2, 0.8]}', "lists of numbers such as 0.2"),
        (
            "classify",
            "a.jsonl",
            '{"text": "a", "label": [0, 1]}\n' * 20 + '{"text": "a", "label": [1]}',
            "line 21: label is no list of 2",
        ),
    ],
)
def test_what_cannot_be_read_for_sure_is_refused(name, file, content, said):
    with pytest.raises(InputError, match=said):
        read(name, write(content, file))


def task(*results, text="red fox"):
    return {
        "data": {"text": text},
        "annotations": [{"result": [{"from_name": name, "value": value} for name, value in results]}],
    }


@pytest.mark.parametrize(
    ("name", "file", "content", "options", "expected"),
    [
        (
            "classify",
            "a.csv",
            table([("a", "['Art. 6']"), ("b", "['x', 'y']")], ("text", "label")),
            {},
            ["Art. 6", "x y"],
        ),
        (
            "classify",
            "a.csv",
            table(
                [("a", "('x', 'y')"), ("b", '{"choices": ["y", "z"]}'), ("c", "[np.str_('x')]")],
                ("text", "label"),
            ),
            {},
            ["x y", "y z", "x"],
        ),
        (
            "classify",
            "a.jsonl",
            jsonl(
                {"text": "a", "label": n, "answer": a}
                for n, a in zip("xyz", ["accept", "reject", "accept"], strict=True)
            ),
            {},
            ["x", "z"],
        ),
        (
            "classify",
            "a.jsonl",
            jsonl({"text": "a", "label": own} for own in (["x"], [], ["y"])),
            {"problem": "single"},
            ["x", "y"],
        ),
        (
            "classify",
            "a.jsonl",
            jsonl(task(("topic", {"choices": [n]}), ("mood", {"choices": ["z"]})) for n in "xy"),
            {"target": "topic"},
            ["x", "y"],
        ),
        (
            "classify",
            "a.jsonl",
            jsonl(task(("topic", {"choices": [n]})) for n in "xy"),
            {"source": "{{ data.text }}", "target": "{{ annotations[0].result[0].value.choices[0] }}"},
            ["x", "y"],
        ),
        (
            "tag",
            "a.jsonl",
            jsonl([task(("ner", {"start": 2, "end": 5, "text": "fox", "labels": ["x"]}), text="a\r\nfox b")]),
            {},
            ["O B-x O"],
        ),
        (
            "tag",
            "a.jsonl",
            '{"text": "Dara moved to Oslo in 1950", "ents": [{"start": 0, "end": 4, "label": "x"}]}',
            {},
            ["B-x O O O O O"],
        ),
        (
            "tag",
            "a.csv",
            "id,word,tag\n1,a,B-x\n2,New York,O\n\n1,c,O\n2,d,B-x\n3,e,O\n",
            {},
            ["B-x O", "O B-x O"],
        ),
        ("tag", "a.conll", "#\tsite\tdate\n1\ta\tB-x\n2\t#\tO\n", {}, ["B-x O"]),
        ("tag", "a.conll", "a U-x\nb B-x\nc L-x\n", {"label_names": "O,B-x,I-x"}, ["B-x B-x I-x"]),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 9 else "",
)
def test_exports_as_they_come(name, file, content, options, expected):
    assert [labels for _, labels in read(name, write(content, file), **options)] == expected


def test_two_sets_of_labels_are_not_merged_or_chosen_between():
    with pytest.raises(InputError, match="answers topic, mood"):
        read("classify", [task(("topic", {"choices": ["x"]}), ("mood", {"choices": ["z"]}))])
    with pytest.raises(InputError, match="entities and label both hold spans"):
        read("tag", [{"text": "a b", "label": [[0, 1, "x"]], "entities": [[2, 3, "x"]]}])

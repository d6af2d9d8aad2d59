"""Files for `embed`, in the layouts that people have."""

import pytest

import tiny
from ignite_lm import InputError
from sample_files import table, write


def shown(*rows, **options):
    file = rows[0] if isinstance(rows[0], str) else tiny.write_rows("rows.jsonl", rows)
    found = tiny.shown("embed", data=None, train=file, valid=file, max_length=64, **options)
    return [text.replace("[[<s>", "").replace("</s>]]", "").split("\n") for text in found]


PAIR = ["query: red fox", "positive: old man"]
WRONG = ["negative: sun", "negative: rain"]


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        ({"query": "red fox", "positive": "old man"}, {}, [PAIR]),
        ({"id": 7, "answer": "old man", "question": " red fox\n", "score": 12}, {}, [PAIR]),
        (
            {"query": "red fox", "passage": "old man", "relevance": 0},
            {},
            [["text: red fox", "with 0: old man"]],
        ),
        ({"query": "red fox", "passage": "old man", "label": "x"}, {"score_column": "none"}, [PAIR]),
        (
            {"query": "red fox", "passage": "old man", "label": 0},
            {"score_column": "{{ label == 0 }}"},
            [["text: red fox", "with 1: old man"]],
        ),
        ({"german": "red fox", "french": "old man"}, {"source": "german"}, [PAIR]),
        (
            {"anchor": "red fox", "positive": "old man", "negative_1": "sun", "negative_2": "rain"},
            {},
            [PAIR + WRONG],
        ),
        (
            {"query": "red fox", "pos": ["old man", "tree"], "neg": ["sun", "rain"]},
            {},
            [PAIR + WRONG, [PAIR[0], "positive: tree", *WRONG]],
        ),
        (
            {"query": "red fox", "positive_passages": [{"docid": 1, "title": "old", "text": "man"}]},
            {},
            [PAIR],
        ),
        (
            {"title": "red fox", "source": ["old", "man"], "target": ["x y z"]},
            {"source": "title", "target": "source"},
            [PAIR],
        ),
        (
            {"a": "red fox", "b": "old man", "c": "sun", "d": "rain"},
            {"source": "a", "target": "b", "negative": ["c", "d"]},
            [PAIR + WRONG],
        ),
        (
            {"sentence1": "red fox", "sentence2": "old man", "score": 3.5},
            {},
            [["text: red fox", "with 3.5: old man"]],
        ),
        (
            {"question": "red fox", "answer": "old man", "label": 0},
            {},
            [["text: red fox", "with 0: old man"]],
        ),
        (
            {"query": "red fox", "positive": "old man"},
            {"query_prompt": "q: ", "passage_prompt": "p: "},
            [["query: q: red fox", "positive: p: old man"]],
        ),
    ],
)
def test_layouts(row, options, expected):
    assert shown(row, **options) == expected


def test_a_text_with_a_class_gets_another_of_its_class_in_each_pass():
    rows = [(f"{word} {n}", word) for word in ("red", "fox") for n in range(5)] + [("lone", "sun")]
    write(table(rows, ("text", "category")), "rows.csv")
    examples = (
        tiny.workload("embed", data=None, train="rows.csv", valid="rows.csv").datasets["train"].examples
    )
    keys = [example["about"].query for example in examples]
    partners = [
        {keys.index(examples.in_pass(at, 0, n)["about"].positive) for n in range(40)} for at in (0, 7, 10)
    ]
    assert partners == [{1, 2, 3, 4}, {5, 6, 8, 9}, {10}]


def test_what_is_skipped_or_unused_is_named(opening):
    rows = [{"question": "red fox", "answer": text, "category": "a"} for text in ("old man", "", "tall tree")]
    assert len(shown(*rows)) == 2
    said = opening()
    assert "line 2 (answer)" in said and "unused: category" in said


@pytest.mark.parametrize(
    ("rows", "options", "said"),
    [
        ([{"question": "a b c", "context": "d e f", "answer": "g h i"}], {}, "Which is the query"),
        (
            [{"sentence1": "a b", "sentence2": "c d", "similarity": s} for s in (1, "n/a")],
            {},
            "line 2: similarity",
        ),
        ([{"query": "a b", "positive": "c d", "label": 1}] * 2, {}, "have the same score"),
        ([{"text": text, "label": text} for text in ("a b c", "d e f")], {}, "No class has two texts"),
        ([{"sentence1": "a b", "sentence2": "c d", "gold_label": "neutral"}], {}, "gold_label == 'neutral'"),
        ([{"query": n, "positive": 7 + n} for n in range(2)], {}, "hold ids"),
        (
            [{"query": "a b", "answers": ["c"], "passages": {"text": ["d e"]}}],
            {},
            "Is it answers or passages",
        ),
        ([{"query": "a", "positive": "b"}], {"query_prompt": "red fox " * 40}, "no room for a text"),
        ([{"text": "a b c"}], {}, "Which is the query"),
        (
            [{"sentence1": "a b", "sentence2": "c d", "label": n} for n in range(3)],
            {},
            "Does label say which pairs match",
        ),
        (
            [{"sentence1": "a b", "sentence2": "c d", "sim": "high"}],
            {"score_column": "sim"},
            "line 1: sim is 'high'",
        ),
        ([{"text": "a b", "label": "x"}], {"target": "label"}, "--class-column label"),
        ([{"query": "a", "positive": "b"}], {"negative": "worse"}, "no column 'worse'"),
        ([{"query": "a", "positive": "b"}], {"matryoshka_dims": "8,64"}, "only 16 values"),
        ([{"query": "a", "positive": "b"}], {"matryoshka_dims": "8;4"}, "sizes such as"),
        ([{"query": "a", "positive": "b"}], {"best_metric": "spearman"}, "no score of this kind"),
    ],
)
def test_refusals(rows, options, said):
    with pytest.raises(InputError, match=said):
        shown(*rows, **options)

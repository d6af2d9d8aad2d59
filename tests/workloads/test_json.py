"""Targets and outputs that are JSON."""

import json
import random
import shutil
from pathlib import Path

import jsonschema
import pytest
import torch

import ignite_lm
import tiny
from chats import base_model, messages, on
from ignite_lm import InputError
from ignite_lm.engine.metrics import answers
from ignite_lm.models.decoding import loop
from ignite_lm.tools.export.llama_cpp import runtime

SHORT = {"type": "string", "maxLength": 4}
DIGIT = {"type": "integer", "minimum": -3, "maximum": 9}


def record(required=None, **properties):
    required = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


SCHEMAS = {
    "choice": {"enum": ["red", "grün", 3, None]},
    "record": record(name=SHORT, age=DIGIT, ok={"type": "boolean"}),
    "optional": record(["b"], a=SHORT, b=DIGIT, c={"type": "null"}),
    "list": {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 4},
    "tuple": {"type": "array", "prefixItems": [SHORT, {"const": True}], "items": False, "minItems": 2},
    "nested": record(rows={"type": "array", "items": record(x=DIGIT), "maxItems": 2}),
    "pattern": record(code={"type": "string", "pattern": "^[A-C]{2}-[0-9]{3}$"}),
    "date": record(day={"type": "string", "format": "date"}),
    "either": {"anyOf": [record(kind={"const": "a"}), {"type": ["boolean", "null"]}]},
    "tree": {"$defs": {"node": record([], next={"$ref": "#/$defs/node"})}, "$ref": "#/$defs/node"},
}
ORDER = record(["what"], count=DIGIT, what={"enum": tiny.WORDS})  # the targets have `what` first
SIZES = {"arch": "llama", "embed_dim": 32, "max_length": 96, "max_new_tokens": 40}


@pytest.fixture
def data():
    rng = random.Random(0)
    for split, count in (("train", 60), ("valid", 8), ("test", 6)):
        pairs = [(rng.choice(tiny.WORDS[:3]), rng.randint(1, 2)) for _ in range(count)]
        rows = [
            {"prompt": f"{n} {word} {split} {at}", "response": json.dumps({"what": word, "count": n})}
            for at, (word, n) in enumerate(pairs)
        ]
        tiny.write_rows(f"rows/{split}.jsonl", rows)
    return {"data": "rows", **SIZES}


@pytest.fixture(scope="module")
def untuned(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("untuned"))
        return ignite_lm.load(Path(base_model(chat_template="chatml")).resolve(), precision="fp32")


@pytest.mark.parametrize("name", SCHEMAS)
def test_every_whole_output_of_an_untuned_model_fits_the_schema(name, untuned):
    torch.manual_seed(0)
    settings = {"json_schema": SCHEMAS[name], "max_new_tokens": 150}
    rows = untuned.predict(tiny.WORDS, temperature=1, **settings)
    rows += untuned.predict("red", beam_size=3, **settings)
    rows += untuned.predict("red", min_new_tokens=30, no_repeat_ngram_size=1, **settings)
    whole = [json.loads(row["prediction"]) for row in rows if not row["cut"]]
    assert len(whole) > len(rows) / 2 and len(set(map(str, whole))) > 1
    for value in whole:
        jsonschema.validate(value, SCHEMAS[name], format_checker=jsonschema.FormatChecker())


def test_a_schema_holds_alike_in_the_loop_of_transformers(untuned, monkeypatch):
    def samples():
        torch.manual_seed(0)
        return untuned.generate(["red", "old man"], json_schema=ORDER, temperature=1, num_return_sequences=3)

    ours = samples()
    monkeypatch.setattr(loop, "knows", lambda model: False)
    assert samples() == ours and len(set(ours)) == 6


def test_more_beams_than_answers_give_only_answers(untuned):
    found = untuned.predict("red", json_schema={"const": 1}, beam_size=8, num_return_sequences=2)
    assert found[0]["prediction"] == ["1", "1"]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('{"type": "array", "uniqueItems": true}', "uniqueItems"),
        ('{"type": "strng"}', "strng"),
        ('{"$ref": "other.json"}', "other.json"),
        ('{"name": "Ada"}', "no schema"),
        ('{"type": "object",}', "line 1"),
        (None, "No such file"),
    ],
)
def test_a_schema_that_cannot_be_kept_is_refused_before_any_work(text, said, cli):
    if text:
        Path("schema.json").write_text(text)
    for command in (["generate", "no-such-run", "red"], ["dialogue", "--run-dir", "run"]):
        status, _, errors = cli(*command, "--json-schema", "schema.json")
        assert status == 2 and said in errors and "--json-schema" in errors and not Path("run").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_schema_is_read_as_editors_save_it(encoding, untuned):
    Path("schema.json").write_text('{\r\n  "const": "é"\r\n}\r\n', encoding)
    assert json.loads(*untuned.generate("red", json_schema="schema.json")) == "é"


@pytest.mark.hub
def test_t5s_tokenizer_is_refused_a_schema(cli):
    status, _, errors = cli("generate", "google-t5/t5-small", "red", "--json-schema", json.dumps(ORDER))
    assert status == 2 and "tokenizer" in errors


@pytest.mark.parametrize("name", ["dialogue", "summarize", "seq2seq"])
def test_targets_that_are_objects_give_objects_and_their_scores(name, data, opening):
    run = tiny.fit(name, **data | ({"arch": "bart"} if name == "seq2seq" else {}), max_steps=2)
    assert "any JSON object" in opening()
    assert {"field_f1", "valid_json", "exact_match", "chrf"} <= tiny.metrics(run.dir)["test"].keys()
    for model in map(ignite_lm.load, (run.dir, shutil.copytree(run.dir / "best", "moved"))):
        assert {text.lstrip()[:1] for text in model.generate(tiny.WORDS, temperature=2)} == {"{"}
        assert len({text[:1] for text in model.generate(tiny.WORDS, temperature=2, json_schema="none")}) > 2
    assert all(row["prediction"][0] == "{" for row in tiny.lines(run.dir / "predictions/test.jsonl"))
    assert json.loads(Path("moved/json_schema.json").read_text()) == {"type": "object"}


def test_field_f1_picks_the_best_model_unless_the_rows_are_few(data):
    assert tiny.build("dialogue", **data).config.best_metric == "nll"
    rows = [{"prompt": str(at), "response": '{"count": 1}'} for at in range(100)]
    tiny.write_rows("rows/valid.jsonl", rows)
    assert tiny.build("dialogue", **data).config.best_metric == "field_f1"
    assert tiny.build("dialogue", **data, generate=False).config.best_metric == "ppl"


def test_one_target_that_is_no_object_leaves_the_outputs_free(data):
    tiny.write_rows(
        "rows/train.jsonl", [*tiny.lines("rows/train.jsonl"), {"prompt": "hm", "response": "No."}]
    )
    run = tiny.fit("dialogue", **data, max_steps=1)
    assert run.config.generate is False and not Path(run.dir, "best/json_schema.json").exists()
    with pytest.raises(InputError, match="all JSON objects"):
        tiny.build("dialogue", **data, best_metric="field_f1")


@pytest.mark.parametrize("broken", ['{"what": "red"', "{'what': 'red'}"])
def test_a_broken_target_among_objects_is_refused_by_line(broken, data):
    tiny.write_rows(
        "rows/train.jsonl", [*tiny.lines("rows/train.jsonl"), {"prompt": "hm", "response": broken}]
    )
    with pytest.raises(InputError, match="line 61: .* is not valid JSON"):
        tiny.build("dialogue", **data)
    assert not tiny.build("dialogue", **data, json_schema="none").config.generate


VALUE = {"id": 2, "name": "Mün 😀 <\\u00e9> \n", "owner": {"name": None, "id": [1.5, True]}}


@pytest.mark.parametrize(
    ("saved", "target"),
    [(VALUE, None), (json.dumps(VALUE), None), (VALUE, "{{ response }}"), (VALUE, "{{ response | tojson }}")],
)
def test_a_target_is_the_same_text_however_it_is_saved(saved, target):
    file = tiny.write_rows("rows.jsonl", [{"prompt": word, "response": saved} for word in tiny.WORDS])
    schema = record(owner=record(id={}, name={}), name={}, id={})  # each in another order than the targets'
    run = tiny.build(
        "dialogue", data=file, source="prompt", target=target, max_length=256, json_schema=schema
    )
    assert run._setup.datasets["valid"].examples[0]["references"] == (json.dumps(VALUE, ensure_ascii=False),)


def test_only_the_turns_that_are_learnt_need_to_be_json():
    rows = [{"messages": messages(word, "Go on.", "red", '{"a": 1}')} for word in tiny.WORDS]
    assert tiny.build("dialogue", **on(*rows), loss_on="last").config.generate
    assert not tiny.build("dialogue", **on(*rows)).config.generate


def test_prefer_keeps_the_schema_and_its_order(data):
    parent = tiny.fit("dialogue", **data, json_schema=ORDER, max_steps=1)
    run = tiny.fit("prefer", model=parent.dir / "best", max_steps=1)
    model = ignite_lm.load(shutil.copytree(run.dir / "best", "moved"))
    assert model.generate("red", max_new_tokens=40)[0].split('"')[1] == "what"


def test_a_schema_goes_with_the_run_and_follows_the_order_of_its_targets(data, cli):
    Path("schema.json").write_text(json.dumps(ORDER))
    options = data | {"json_schema": "schema.json", "max_steps": 60, "lr": 0.01, "eval_every": 30}
    whole = tiny.fit("dialogue", **options)
    run = tiny.build("dialogue", **options, run_dir="run")
    tiny.interrupt(run, run.trainer, ignite_lm.RunEvents.EVALUATED)
    Path("schema.json").unlink()
    assert cli("dialogue", "--run-dir", "run")[0] == 0
    tiny.assert_same_run("run", whole.dir)
    stored = json.loads(Path("run/best/json_schema.json").read_text())
    assert stored == ORDER and list(stored["properties"]) == ["what", "count"]
    rows, scores = tiny.lines("run/predictions/test.jsonl"), tiny.metrics("run")["test"]
    assert all(list(json.loads(row["prediction"])) == ["what", "count"] for row in rows)
    assert scores["valid_json"] == 1 and scores["field_f1"] > 0.3
    assert json.loads(cli("evaluate", "run", "--json")[1])["test"]["field_f1"] == scores["field_f1"]
    other = json.loads(cli("evaluate", "run", "--json", "--json-schema", '{"const": {"x": 1}}')[1])["test"]
    assert (other["field_f1"], other["valid_json"]) == (0, 1)


def test_targets_that_do_not_fit_the_schema_are_refused_by_line(data):
    rows = tiny.lines("rows/train.jsonl")
    rows[4]["response"] = '{"what": "zebra"}'
    tiny.write_rows("rows/train.jsonl", rows)
    with pytest.raises(InputError, match=r"train.jsonl, line 5: .*zebra"):
        tiny.build("dialogue", **data, json_schema=ORDER)


@pytest.mark.parametrize("style", [{"separators": (",", ":")}, {"indent": 4}, {"ensure_ascii": False}, {}])
def test_targets_fit_in_any_usual_style(style):
    value = {"a": ["é 😀 / \n", 1.5], "b": {}}
    file = tiny.write_rows(
        "rows.jsonl", [{"prompt": w, "response": json.dumps(value, **style)} for w in tiny.WORDS]
    )
    schema = record(a={"type": "array"}, b={"type": "object"})
    assert tiny.build("dialogue", data=file, max_length=128, json_schema=schema).config.generate


@pytest.mark.parametrize(
    ("prediction", "references", "f1", "matches"),
    [
        ('{"b":2.0,"a":"x"}', ['{"a": "x", "b": 2}'], 1, True),
        ('{"a": true}', ['{"a": 1}'], 0, False),
        ('{"a": "1"}', ['{"a": 1}'], 0, False),
        ('{"a": 1, "c": 3}', ['{"a": 1, "b": 2, "d": 4}'], 2 / 5, False),
        ('{"a": [2, 1, 1]}', ['{"a": [1, 2]}'], 4 / 5, False),
        ('{"a": {"b": 1, "c": null}}', ['{"a": {"b": 1}, "b": 1}'], 2 / 3, False),
        ('{"a": 1}', ['{"a": 2}', '{"a": 1}'], 1, True),
        ('{"a": 1', ['{"a": 1}'], 0, False),
        ('{"a": NaN}', ['{"a": 1}'], 0, False),
        ("No JSON", ['{"a": null}'], 0, False),
        ("{}", ['{"a": null}'], 1, False),
        ("[" * 100_000, ["{}"], 0, False),
        (
            '[{"n": "x", "p": 2}, {"n": "y", "p": 1}]',
            ['[{"n": "x", "p": 1}, {"n": "y", "p": 2}]'],
            0.5,
            False,
        ),
        ('[{"n": "x", "p": 1}, {"n": "x"}]', ['[{"n": "x"}, {"n": "x", "p": 1}]'], 1, False),
        ('{"a": [[1, 4], [2, 3]]}', ['{"a": [[1, 2], [3, 4]]}'], 0.5, False),
    ],
    ids=range(15),
)
def test_json_is_compared_as_values(prediction, references, f1, matches):
    assert answers.json_scores([prediction], [references])["field_f1"] == pytest.approx(f1)
    assert answers.matches(prediction, references) == matches


def test_field_f1_is_the_micro_f1_of_scikit_learn():
    metrics, rng = pytest.importorskip("sklearn.metrics"), random.Random(0)
    sides = [[{key: rng.randrange(2) for key in rng.sample("abcd", 2)} for _ in range(50)] for _ in range(2)]
    tables = [[[row.get(key) == v for key in "abcd" for v in (0, 1)] for row in rows] for rows in sides]
    found = answers.json_scores([*map(json.dumps, sides[0])], [[json.dumps(row)] for row in sides[1]])
    assert found["field_f1"] == pytest.approx(metrics.f1_score(*tables, average="micro"))


def test_the_report_names_the_worst_fields_as_text(data, cli):
    rows = [row | {"response": '{"<b>": 1}'} for row in tiny.lines("rows/test.jsonl")]
    tiny.write_rows("rows/test.jsonl", rows)
    runs = [tiny.fit("dialogue", **data, seed=seed).dir for seed in range(2)]
    assert cli("report", *runs, "--output", "both.html")[0] == 0
    page = Path("both.html").read_text()
    assert "<th>&lt;b&gt;</th><td>0.00</td><td>0</td><td>6</td>" in page and "field_f1" in page


@pytest.mark.llama_cpp
def test_llama_cpp_gives_the_same_answers_by_the_exported_schema(data, cli):
    pytest.importorskip("gguf")
    run = tiny.fit("dialogue", **data, json_schema=ORDER, max_steps=60, lr=0.01, eval_every=60)
    assert cli("export", run.dir, "out", "--format", "gguf")[0] == 0
    texts = [row["prompt"] for row in tiny.lines("rows/test.jsonl")]
    schema = json.loads(Path("out/json_schema.json").read_text())
    with runtime.serving(Path("out/model.gguf"), 96) as server:
        replies = [
            server.post("/v1/chat/completions", messages=[{"role": "user", "content": t}], json_schema=schema)
            for t in texts
        ]
    found = [json.loads(reply["choices"][0]["message"]["content"]) for reply in replies]
    assert found == list(map(json.loads, ignite_lm.load(run.dir, precision="fp32").generate(texts)))

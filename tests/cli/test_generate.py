"""Decoding is plain transformers' under each option, and outputs keep the input's columns."""

import csv
import json
import sys
from pathlib import Path

import openpyxl
import pyarrow.parquet
import pytest
import torch
import transformers

import ignite_lm
import tiny
from ignite_lm.data.paired.conversation import Conversation, trimmed
from ignite_lm.workloads.finetuning import Finetuning
from sample_files import table, write

TEXTS = ["red fox", "old man walks tall tree falls", "cold rain comes"]
OPTIONS = [
    {"repetition_penalty": 50.0},
    {"no_repeat_ngram_size": 1},
    {"min_new_tokens": 9},
    {"beam_size": 3, "length_penalty": -9.0},
    {"beam_size": 3, "num_return_sequences": 2},
]


@pytest.fixture(scope="module", params=["summarize", "seq2seq"])
def trained(request, tmp_path_factory):
    """It has half learnt to repeat a word, and then to stop."""
    folder = tmp_path_factory.mktemp("trained")
    rows = tiny.pairs(
        folder / "rows.jsonl", *((f"{word} fox", "red " * (3 + n % 3)) for n, word in enumerate(tiny.WORDS))
    )
    options = {
        "max_steps": 60,
        "eval_every": 60,
        "lr": 0.01,
        "beam_size": 1,
        "max_new_tokens": 12,
        "run_dir": folder / "run",
    }
    tiny.fit(request.param, data=None, train=rows, valid=rows, **options)
    return ignite_lm.load(folder / "run")


def by_transformers(trained, folder, text, **options):
    auto = (
        transformers.AutoModelForSeq2SeqLM
        if trained.model.config.is_encoder_decoder
        else transformers.AutoModelForCausalLM
    )
    prompt = trained.workload._format_for().prompt(Conversation.saying(text))
    options = {"num_beams" if name == "beam_size" else name: value for name, value in options.items()}
    outputs = auto.from_pretrained(folder).generate(torch.tensor([prompt]), **options)
    outputs = outputs if trained.model.config.is_encoder_decoder else outputs[:, len(prompt) :]
    return [trimmed(text) for text in trained.tokenizer.batch_decode(outputs, skip_special_tokens=True)]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_each_option_gives_what_transformers_gives(trained, options, cli):
    expected = [
        output for text in TEXTS for output in by_transformers(trained, trained.dir / "best", text, **options)
    ]
    assert trained.generate(TEXTS, **options) == expected != trained.generate(TEXTS)
    flags = [word for name, value in options.items() for word in (f"--{name}", value)]
    assert cli("generate", trained.dir, *TEXTS, *flags)[1].splitlines() == expected


def test_top_k_samples_from_the_tokens_that_transformers_does(trained):
    torch.manual_seed(3)
    own = {"top_k": 5, "temperature": 9.0, "max_new_tokens": 1, "num_return_sequences": 200}
    expected = set(by_transformers(trained, trained.dir / "best", TEXTS[0], do_sample=True, **own))
    assert set(trained.generate(TEXTS[0], **own)) == expected and len(expected) > 1


def test_a_runs_own_decoding_reaches_evaluation_and_the_export(trained):
    options = {
        "no_repeat_ngram_size": 1,
        "repetition_penalty": 1.5,
        "min_new_tokens": 4,
        "beam_size": 2,
        "length_penalty": 2.0,
    }
    own = {"separator": " :"} if trained.workload.name == "summarize" else {}
    run = tiny.fit(
        trained.workload.name, model=trained.dir / "best", max_steps=1, max_length=32, **options, **own
    )
    trained = ignite_lm.load(run.dir)
    for row in tiny.lines(run.dir / "predictions/test.jsonl"):
        assert [row["prediction"]] == by_transformers(trained, run.dir / "best", row["source"])
        assert [row["prediction"]] == by_transformers(trained, run.dir / "best", row["source"], **options)
    assert json.loads((run.dir / "best/generation_config.json").read_text())["no_repeat_ngram_size"] == 1


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--length-penalty", 2], "Add --beam-size"),
        (["--min-new-tokens", 99], "--max-new-tokens"),
        (["--beam-size", 2, "--num-return-sequences", 3], "as many beams"),
    ],
)
def test_options_that_contradict_each_other_are_refused(trained, flags, said, cli):
    status, _, errors = cli("generate", trained.dir, "red", *flags)
    assert status == 2 and said in errors


def test_an_export_keeps_its_format_and_a_bare_model_generates_too(trained, cli):
    assert cli("export", trained.dir, "moved")[0] == 0
    assert cli("generate", "moved", *TEXTS)[1].splitlines() == trained.generate(TEXTS)
    Path("moved/ignite_lm.json").unlink()
    status, output, _ = cli("generate", "moved", "red fox", "--max-new-tokens", 3)
    assert status == 0 and output.startswith("red fox") == (trained.workload.name == "summarize")


def test_a_terminal_gets_the_text_as_it_is_generated(trained, cli, monkeypatch):
    writes, write_ = [], sys.stdout.write
    monkeypatch.setattr(type(sys.stdout), "isatty", lambda self: True, raising=False)
    monkeypatch.setattr("builtins.print", lambda text, **_: writes.append(text) or write_(text))
    output = cli("generate", trained.dir, TEXTS[0], "--min-new-tokens", 4)[1]
    assert (
        output.endswith(trained.generate(TEXTS[0], min_new_tokens=4)[0] + "\n")
        and len(list(filter(None, writes))) > 1
    )


@pytest.mark.parametrize("ending", ["csv", "tsv", "xlsx", "jsonl", "json", "parquet"])
def test_the_output_keeps_the_columns_and_text_stays_text(trained, ending, cli, monkeypatch):
    monkeypatch.setattr(Finetuning, "answer_queries", lambda self, rows, _: [f"={row.text}" for row in rows])
    write(table([("007", "a", "-3"), ("8", "b,\nc", "@SUM(1)")], ("id", "source", "note")), "in.csv")
    assert cli("generate", trained.dir, "--input", "in.csv", "--output", f"out.{ending}")[0] == 0
    whole = "false" if ending in ("csv", "tsv", "xlsx") else False
    expected = [
        ["id", "source", "note", "prediction", "cut"],
        ["007", "a", "-3", "=a", whole],
        ["8", "b,\nc", "@SUM(1)", "=b,\nc", whole],
    ]
    if ending in ("csv", "tsv"):
        with open(f"out.{ending}", newline="") as file:
            found = list(csv.reader(file, delimiter="," if ending == "csv" else "\t"))
        expected = [["'" * (cell[0] in "=@") + cell for cell in row] for row in expected]
    elif ending == "xlsx":
        cells = list(openpyxl.load_workbook("out.xlsx").active.iter_rows())
        assert {cell.data_type for row in cells for cell in row} == {"s"}
        found = [[cell.value for cell in row] for row in cells]
    else:
        read = {"jsonl": tiny.lines, "json": lambda name: json.loads(Path(name).read_text())}
        rows = read.get(ending, lambda name: pyarrow.parquet.read_table(name).to_pylist())(f"out.{ending}")
        found = [list(rows[0]), *(list(row.values()) for row in rows)]
    assert found == expected

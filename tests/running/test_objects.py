"""Python objects in place of files, and a run in a notebook."""

import shutil
from pathlib import Path

import pytest
import transformers

import ignite_lm
import tiny
from chats import base_model
from ignite_lm import InputError

datasets, pandas = pytest.importorskip("datasets"), pytest.importorskip("pandas")
FORMS = {"list": list, "DataFrame": pandas.DataFrame, "Dataset": datasets.Dataset.from_list}


@pytest.mark.parametrize("form", FORMS)
def test_the_same_rows_in_any_form_give_the_same_run_and_resume_by_content(form):
    rows = [*tiny.lines(tiny.DATA["pairs"] / "train.jsonl"), {"source": "007", "target": None}]
    whole = tiny.fit("seq2seq", data=tiny.write_rows("rows.jsonl", rows)).dir
    tiny.interrupted(3, name="seq2seq", data=FORMS[form](rows), run_dir="cut", cache_dir="cache")
    shutil.rmtree("cache")
    with pytest.raises(InputError, match="is not what the run"):
        tiny.build("seq2seq", data=FORMS[form](rows[1:]), run_dir="cut")
    tiny.assert_same_run(tiny.fit("seq2seq", data=FORMS[form](rows), run_dir="cut").dir, whole)


def test_strings_are_rows_and_a_dict_names_splits():
    names = {"train": "train", "validation": "valid", "test": "test"}
    splits = {
        name: (tiny.DATA["text"] / f"{file}.txt").read_text().splitlines() for name, file in names.items()
    }
    tiny.assert_same_run(tiny.fit(data=splits, documents="file").dir, tiny.fit().dir)


def test_a_model_and_a_tokenizer_are_copied_and_trained():
    model, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained(base_model()),
        transformers.AutoTokenizer.from_pretrained("base"),
    )
    before, whole = model.lm_head.weight.clone(), tiny.fit("dialogue", model="base").dir
    tiny.interrupted(3, name="dialogue", model=model, tokenizer=tokenizer, run_dir="cut")
    tiny.assert_same_run(tiny.fit("dialogue", model=model, tokenizer=tokenizer, run_dir="cut").dir, whole)
    assert (
        model.lm_head.weight.equal(before)
        and tiny.build("dialogue", model=model).tokenizer.vocab == tokenizer.vocab
    )


@pytest.mark.parametrize("name", ["wikitext", "dialogue"])
def test_a_config_starts_its_architecture_from_scratch(name, opening):
    config = transformers.OPTConfig(hidden_size=16, ffn_dim=16, num_hidden_layers=1, num_attention_heads=2)
    config.save_pretrained("bare")
    runs = [tiny.fit(name, model=model, vocab_size=300, max_length=32, lr=None) for model in (config, "bare")]
    tiny.assert_same_run(*(run.dir for run in runs))
    assert type(runs[0].model).__name__ == "OPTForCausalLM" and runs[0].model.config.vocab_size == len(
        runs[0].tokenizer
    )
    assert runs[0].config.lr >= 1e-3 and "starts from scratch" in opening()
    assert runs[0].generate("red") == ignite_lm.load(runs[0].dir).generate("red")


@pytest.mark.parametrize(
    "options",
    [
        {"data": 3.5j},
        {"data": [1, 2]},
        {"data": []},
        {"data": [{"a": object()}]},
        {"data": {"a": ["b"]}},
        {"data": iter("ab")},
    ]
    + [{"model": object()}, {"tokenizer": [1]}, {"lr": pandas.DataFrame({"a": [1]})}],
)
def test_anything_else_is_an_input_error(options):
    with pytest.raises(InputError):
        ignite_lm.build("wikitext", **options)
    assert not Path("runs").exists()


NOTEBOOK = """
import ignite_lm, ignite_lm.engine.handlers.progress
ignite_lm.engine.handlers.progress.BAR_SECONDS = 0
rows = [{{"source": f"red fox {{n}}", "target": "old man"}} for n in range(30)]
def fit(folder, **more):
    return ignite_lm.build("seq2seq", data=rows, run_dir=folder, **{options} | more).fit()
first = fit("first")
---
fit("other", seed=1, precision="bf16")
assert fit("second")["valid"] == first["valid"]
---
run = ignite_lm.load("first")
assert run.metrics["valid"] == first["valid"] and run.history[-1]["step"] == 6
print("generated", len(run.generate(["red", "fox"])))
"""


@pytest.mark.slow
def test_in_a_notebook_bars_are_drawn_runs_are_independent_and_a_folder_loads_back():
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    options = {name: value for name, value in tiny.options("seq2seq", dropout=0.1).items() if name != "data"}
    cells = [nbformat.v4.new_code_cell(code) for code in NOTEBOOK.format(options=options).split("---")]
    done = nbclient.NotebookClient(nbformat.v4.new_notebook(cells=cells), timeout=200).execute()
    first, last = (str(done.cells[at].outputs) for at in (0, 2))
    assert ("\\rstep 0/6" in first or "jupyter.widget" in first) and "generated 2" in last


def test_a_list_of_globs_is_files_and_a_mistyped_source_is_named():
    shutil.copytree(tiny.DATA["text"], "a")
    run = tiny.build(data=["a/tr*.txt", "a/te*.txt"], valid="a/valid.txt")
    assert run._setup.record["data"]["files"]["train"] == ["a/train.txt", "a/test.txt"]
    for sources in (["a", "bb"], ["a/train.txt", "a/tset.txt"], ["one.txt", "two.txt"]):
        with pytest.raises(InputError, match=r"--data (bb|a/tset.txt|one.txt): found no data file"):
            tiny.build(data=sources)
    assert tiny.build(data=["a", "and/or", "what?", *tiny.WORDS] * 200).config.data.endswith("rows.jsonl")

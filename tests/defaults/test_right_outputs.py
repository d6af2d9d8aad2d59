"""With no options, scores mean what they say, and outputs are whole and cost the user no file."""

import csv
import gzip
import json
import os
import random
import shutil
import signal
from pathlib import Path

import pytest
import transformers

import folders
import ignite_lm
import labelled
import tiny
from ignite_lm.data.files import writing


@pytest.mark.parametrize("name", ["seq2seq", "summarize", "dialogue"])
def test_the_longest_output_covers_the_training_targets(name):
    data = tiny.pairs("rows.jsonl", *((f"red {at}", folders.text_of(150, at)) for at in range(12)))
    run = tiny.build(name, data=data, max_length=None, max_new_tokens=None, valid_size=2)
    longest = max(len(run.tokenizer.encode(row["target"])) for row in tiny.lines(data))
    assert run.config.max_new_tokens > longest


def test_an_output_that_reaches_the_limit_says_so(cli):
    data = tiny.pairs("rows.jsonl", *((f"red {at}", "fox") for at in range(20)))
    run = tiny.fit("seq2seq", data=data, max_steps=30, lr=0.02)
    model = ignite_lm.load(run.dir)
    assert model.predict(["red fox runs"])[0]["cut"] is False
    assert model.predict(["red fox runs"], min_new_tokens=3, max_new_tokens=3)[0]["cut"] is True
    limits = ["--min-new-tokens", 3, "--max-new-tokens", 3]
    assert "--max-new-tokens" in cli("generate", run.dir, "red fox", *limits, "--output", "out.jsonl")[2]
    assert tiny.lines("out.jsonl")[0]["cut"] is True


def test_short_answers_pick_a_trained_model():
    rng = random.Random(0)
    data = tiny.pairs("rows.jsonl", *((tiny.sentence(rng), "red fox") for _ in range(40)))
    run = tiny.fit("seq2seq", data=data, valid_size=4, max_steps=30, eval_every=2, lr=0.02)
    result = tiny.metrics(run.dir)
    assert result["best_step"] > 2 and result["valid"]["chrf"] == 100


def test_the_loss_breaks_a_tie():
    run = tiny.build(eval_every=1, max_steps=4, best_metric="score")
    tiny.scripted_scores(run, dict.fromkeys(range(5), 1))
    best, losses = run.fit()["best_step"], tiny.curve(run.dir, "valid/nll")
    assert best == 1 + losses.index(min(losses)) > 1


def test_plain_tags_that_look_like_prefixes_are_scored_by_the_word():
    rng = random.Random(0)
    rows = [{"tokens": rng.choices(tiny.WORDS, k=6), "tags": rng.choices("EULS", k=6)} for _ in range(60)]
    scores = labelled.build("tag", rows, max_steps=2).fit()["valid"]
    assert scores["f1"] == pytest.approx(scores["accuracy"])


def test_a_token_with_a_space_in_it_gets_one_tag():
    run = labelled.build("tag", labelled.sentences(), max_steps=1)
    run.fit()
    rows = [{"tokens": ["New York"]}, {"tokens": ["New York", "is", "big"]}]
    model = ignite_lm.load(run.dir)
    assert [len(row["prediction"]) for row in model.predict(rows)] == [1, 3]
    assert [len(row["prediction"]) for row in model.predict(rows, source="{{ tokens }}")] == [1, 3]
    (lone,) = model.predict([{"sentence_id": 1, "token": "New York"}], source="token")
    assert lone["prediction"] in run.config.label_names


def test_the_export_of_a_run_is_its_best_model(cli):
    run = tiny.build(eval_every=2, best_metric="score")
    tiny.scripted_scores(run, {2: 1, 4: 2, 6: 3})
    run.fit()
    assert cli("export", run.dir, "exported")[:2] == (0, "Wrote the model of step 2 to exported.\n")
    assert (
        Path("exported/model.safetensors").read_bytes() == (run.dir / "best/model.safetensors").read_bytes()
    )


@pytest.fixture
def project():
    """A run that was started in a folder of its own, with relative paths."""
    Path("project").mkdir()
    os.chdir("project")
    labelled.build("classify", labelled.ROWS["classify"], run_dir="run", max_steps=2).fit()
    os.chdir("..")
    return Path("project")


def test_no_output_takes_the_place_of_a_users_file(project, cli):
    Path("report.html").write_text("<p>Mine</p>")
    before = tiny.contents(".")
    for command in (
        ["report", "project/run"],
        ["report", "project/run", "--output", "project/rows.jsonl"],
        ["predict", "project/run", "red", "--output", "project/rows.jsonl"],
        ["audit", "project/run", "--output", "project/rows.jsonl"],
    ):
        assert cli(*command)[0] == 2 and tiny.contents(".") == before
    assert [cli("report", "project/run", "--output", "ours.html")[0] for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("moved", ["nothing", "the project", "the run"])
def test_commands_find_a_runs_data_from_any_folder(project, moved, cli):
    run = project / "run"
    if moved != "nothing":
        run = project.rename("moved") / "run" if moved == "the project" else run.rename("moved")
    tiny.write_rows("rows.jsonl", [{"text": "other rows of the same name", "label": "red"}])
    for command in (["evaluate", run], ["audit", run], ["classify", "--run-dir", run, "--max-steps", 3]):
        status, _, errors = cli(*command)
        assert status == 0, errors
    assert cli("evaluate", run.resolve())[0] == 0


CELLS = ["-2.5e-07", "+1 555 0100", "-3", "=1+1", "@home", "- red fox", "'=quoted", "'tis"]


def test_our_tables_keep_numbers_guard_formulas_and_read_back_as_they_were(project, cli):
    tiny.write_rows("new.jsonl", ({"text": cell} for cell in CELLS))
    assert cli("predict", "project/run", "--input", "new.jsonl", "--output", "out.csv")[0] == 0
    with open("out.csv", newline="") as file:
        cells = [row["text"] for row in csv.DictReader(file)]
    assert cells[:3] == CELLS[:3] and not any(cell.startswith(("=", "@", "-")) for cell in cells[3:])
    assert [row["text"] for row in ignite_lm.load("project/run").predict(Path("out.csv"))] == CELLS


def test_an_output_has_the_format_of_its_name_or_is_refused(project, cli):
    assert cli("predict", "project/run", "red", "--output", "out.csv.gz")[0] == 0
    assert gzip.decompress(Path("out.csv.gz").read_bytes()).startswith(b"text,prediction,score")
    for name in ("out.csv.zip", "out.xls", "out.parquet.gz"):
        assert cli("predict", "project/run", "red", "--output", name)[0] == 2 and not Path(name).exists()


@pytest.mark.parametrize("name", ["dialogue", "prefer"])
def test_an_export_names_no_local_folder(name, cli):
    pytest.importorskip("peft")
    folders.write("gpt2", "ForCausalLM", name="secret-base", hidden_size=16)
    rows = [{"prompt": f"red {at}", "chosen": "fox", "rejected": "sun"} for at in range(20)]
    options = {
        "data": tiny.write_rows("secret-client/rows.jsonl", rows),
        "source": "prompt",
        "target": "chosen",
    }
    run = tiny.fit(name, model=str(Path("secret-base").resolve()), lora_rank=2, max_steps=1, **options)
    assert cli("export", run.dir, "adapter", "--adapter")[0] == 0
    assert cli("export", run.dir / "checkpoints/step-00000001", "last")[0] == 0
    files = tiny.contents(run.dir / "best") | tiny.contents("adapter") | tiny.contents("last")
    assert [str(path) for path, content in files.items() if b"secret" in content] == []
    tiny.build(name, model=str(run.dir / "best/adapter"), **options)  # which finds its base through its run


def test_a_command_that_is_told_to_end_leaves_nothing(project, cli, monkeypatch):
    def unheard(*_):
        pytest.fail("SIGTERM would have ended the process with no cleaning up")

    monkeypatch.setattr(writing, "json_line", lambda row: signal.raise_signal(signal.SIGTERM))
    monkeypatch.setattr(shutil, "copytree", lambda *_, **__: signal.raise_signal(signal.SIGTERM))
    before = signal.signal(signal.SIGTERM, unheard)
    try:
        assert cli("predict", "project/run", "red", "--output", "out.jsonl")[0] == 143
        assert cli("export", "project/run/best", "out")[0] == 143
    finally:
        signal.signal(signal.SIGTERM, before)
    assert os.listdir() == ["project"]


def test_the_next_command_removes_what_a_killed_one_left(project, cli):
    Path(".partial-0123abcd-out.csv").write_text("half")
    Path(".partial-0123abcd-out").mkdir()
    assert cli("predict", "project/run", "red", "--output", "out.csv")[0] == 0
    assert cli("export", "project/run", "out")[0] == 0
    assert sorted(os.listdir()) == ["out", "out.csv", "project"]


def sweep(cli, *more, **changes):
    pytest.importorskip("optuna")
    status, output, errors = cli("sweep", *tiny.flags("wikitext", **changes), "--run-dir", "sweep", *more)
    return json.loads(Path("sweep/sweep.json").read_text()) | {"status": status, "said": output + errors}


def test_a_sweep_does_not_go_on_with_other_training_data(cli):
    shutil.copytree(tiny.DATA["text"], "data")
    folders.tokenizer("causal").save_pretrained("tokenizer")
    options = {"data": "data", "tokenizer": "tokenizer", "lr": None}
    sweep(cli, "--vary", "lr=1e-3..1e-2", "--trials", 1, **options)
    Path("data/train.txt").write_text(Path("data/train.txt").read_text().replace("fox", "sun"))
    found = sweep(cli, "--vary", "lr=1e-3..1e-2", "--trials", 2, **options)
    assert found["status"] == 2 and len(found["trials"]) == 1 and "training data" in found["said"]


def test_the_first_row_of_a_sweeps_ranking_is_its_winner(cli):
    """The other seeds do worse, so the trial that is not repeated is left with the lowest mean."""
    Path("luck.py").write_text(
        "from ignite.metrics import MetricsLambda\nfrom ignite_lm import Sum\n"
        "def attach(run):\n"
        "    score = MetricsLambda(lambda _: run.config.lr + run.config.seed, Sum('examples'))\n"
        "    run.add_metric('score', score, better='lower')\n"
    )
    options = {"lr": None, "max_steps": 1, "handler": "luck.py", "best_metric": "score", "eval_limit": 2}
    found = sweep(cli, "--vary", "lr=0.01,0.02,0.03,0.04", "--seeds", 2, **options)
    ranking = json.loads(cli("report", "sweep", "--json", "--output", "sweep/report.html")[1])["ranking"]
    assert ranking[0]["settings"] == found["best"]["settings"] == {"lr": 0.01}


@pytest.mark.parametrize(("vary", "count"), [("warmup-steps=1..12", 12), ("adam-beta2=0.999..0.9999", 5)])
def test_a_sweep_makes_all_its_trials_in_a_narrow_range(vary, count, cli):
    found = sweep(cli, "--vary", vary, "--trials", count, warmup_steps=None, max_steps=1, eval_limit=2)
    assert len({json.dumps(trial["settings"]) for trial in found["trials"]}) == count


def test_trials_of_different_lengths_are_not_pruned_against_each_other(cli):
    found = sweep(cli, "--vary", "max-steps=4,5,6,7,32,36,40", max_steps=None, eval_limit=2)
    assert {trial["status"] for trial in found["trials"]} == {"finished"}


def test_an_onnx_folder_gives_auto_tokenizer_the_runs_tokens(cli):
    pytest.importorskip("onnxscript")
    folders.write("bert", "ForMaskedLM", hidden_size=16)
    folders.word_pieces()
    run = labelled.build("classify", labelled.ROWS["classify"], model="model", max_steps=1, max_length=20)
    run.fit()
    assert cli("export", run.dir, "onnx", "--format", "onnx")[0] == 0
    text = "Red Fox " * 9
    found = transformers.AutoTokenizer.from_pretrained("onnx")(text, truncation=True).input_ids
    assert found == run.tokenizer(text, truncation=True, max_length=20).input_ids


def test_an_embedding_gguf_keeps_the_runs_length_and_prompts(cli):
    gguf = pytest.importorskip("gguf")
    folders.write("distilbert", "ForMaskedLM", hidden_size=32)
    folders.word_pieces(lower=True)
    run = tiny.fit("embed", model="model", max_steps=1, max_length=48, query_prompt="query: ")
    status, output, errors = cli("export", run.dir, "gguf", "--format", "gguf")
    assert status == 0, errors
    assert "'query: '" in output
    assert "PARAMETER num_ctx 48" in Path("gguf/Modelfile").read_text()
    reader = gguf.GGUFReader("gguf/model.gguf")
    assert reader.fields["ignite_lm.prompt.query"].contents() == "query: "
    assert "token_types.weight" in [tensor.name for tensor in reader.tensors]


def test_a_modelfile_has_no_character_that_ollama_would_drop(cli):
    pytest.importorskip("gguf")
    options = {"arch": "llama", "chat_template": "chatml", "max_length": 128, "max_steps": 1}
    run = tiny.fit("dialogue", system="old\u00a0man\u200cwalks", **options)
    assert cli("export", run.dir, "gguf", "--format", "gguf")[0] == 0
    text = Path("gguf/Modelfile").read_text()
    assert text.replace("\n", "").isprintable() and r"old\u00a0man\u200cwalks" in text

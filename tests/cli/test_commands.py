import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import tiny


def test_help_imports_nothing_heavy():
    script = "import sys, ignite_lm.cli.main as r; r.invoke(['-h']); r.invoke(['electra', '-h'])"
    script += "; print(*sys.modules)"
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    modules = set(output.splitlines()[-1].split())
    assert "--mlm-probability" in output and "click" in modules
    assert not {"torch", "numpy", "transformers"} & modules


def test_released_options_stay():
    """options.txt lists what scripts may rely on. Add to it; never take away."""
    from ignite_lm.cli.main import cli

    for line in (tiny.ROOT / "tests/stored/options.txt").read_text().splitlines():
        command, *options = line.split()
        assert set(options) <= {
            name for p in cli.get_command(None, command).params for name in p.opts + p.secondary_opts
        }


@pytest.fixture
def models():
    tokenizer = tiny.build("mlm").tokenizer
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    for name, vocabulary in (("roberta", 400), ("narrow", 100)):
        config = transformers.RobertaConfig(vocab_size=vocabulary, max_position_embeddings=514, **sizes)
        transformers.RobertaForMaskedLM(config).save_pretrained(name)
        tokenizer.save_pretrained(name)
    Path("empty.txt").touch()
    Path("binary.txt").write_bytes(bytes(range(256)))
    Path("broken.jsonl").write_text('{"source": "a", "target": "b"}\n{"source"\n')
    Path("picky.py").write_text("def attach(run, size=1): pass")
    Path("runs").rename("earlier")


@pytest.mark.parametrize(
    ("name", "changes", "said"),
    [
        ("wikitext", {"data": "missing.txt"}, "found no data file"),
        ("electra", {"data": "empty.txt"}, "is empty"),
        ("wikitext", {"data": "binary.txt"}, "binary"),
        ("seq2seq", {"source": "body"}, "source, target"),
        ("dialogue", {"data": "broken.jsonl"}, "broken.jsonl, line 2"),
        ("summarize", {"model": "roberta"}, "wikitext --mlm"),
        ("electra", {"model": "roberta"}, "takes electra or modernbert"),
        ("mlm", {"model": "narrow"}, "the model only 100"),
        ("mlm", {"model": "roberta", "max_length": 513}, "only 512 usable"),
        ("wikitext", {"model": "./not/a/model"}, "Cannot load the model"),
        ("wikitext", {"embed_dim": 30, "num_heads": 4}, "not a multiple"),
        ("wikitext", {"best_metric": "bleu"}, "Choose from nll, ppl"),
        ("wikitext", {"best_metric": "bleu", "handler": "picky.py"}, "Choose from nll, ppl"),
        ("wikitext", {"handler": "absent.py"}, "no file absent.py"),
        ("wikitext", {"handler": "picky.py,colour=1"}, "it takes size"),
        ("wikitext", {"batch_size": 0}, "at least 1"),
        ("wikitext", {"lr": "nan"}, "finite"),
        ("wikitext", {"stride": 33}, "--stride"),
        ("wikitext", {"preset": "huge"}, "quick, speedrun, reference"),
        ("wikitext", {"max_time": "soon"}, "not a duration"),
        ("wikitext", {"device": "cuda"}, "sees no GPU"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(name, changes, said, models, cli, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    status, _, errors = cli(*tiny.flags(name, **changes))
    assert status == 2 and said in errors and errors.count("Error") == 1 and "Traceback" not in errors
    assert not list(Path().glob("runs/*"))


@pytest.mark.parametrize("name", tiny.WORKLOADS)
def test_a_dry_run_counts_and_leaves_nothing(name, cli):
    status, output, _ = cli(*tiny.flags(name, train_limit=9, eval_limit=4), "--dry-run", "--json")
    found = json.loads(output)
    assert (
        status == 0
        and found["examples"] == {"train": 9, "valid": 4, "test": 4}
        and len(found["preview"]) == 3
    )
    assert "[[" in cli(*tiny.flags(name), "--dry-run")[1] and os.listdir() == []


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("summarize", "a\x1b b :[[ c</s>]]"),
        ("seq2seq", "a\x1b b</s> => [[c</s>]]"),
        ("dialogue", "a\x1b b</s>[[c</s>]]"),
    ],
)
def test_a_dry_run_shows_what_the_model_sees(name, shown, cli):
    file = tiny.write_rows(
        "few.jsonl", [{"Q": "a\x1b b", "A": "c"}, {"Q": "x" * 99, "A": "c"}, {"Q": "a", "A": ""}]
    )
    flags = [*tiny.flags(name, data=None, train=file, valid=file, vocab_size=261), "--dry-run"]
    found = json.loads(cli(*flags, "--json")[1])
    assert found["preview_scored"][0] == shown
    facts = {"columns": {"source": "Q", "target": "A"}, "cut": 1, "skipped": 1, "shared_with_train": 2}
    assert facts.items() <= found["splits"]["valid"].items()
    assert "\x1b" not in cli(*flags)[1]


@pytest.mark.parametrize("name", ["summarize", "seq2seq", "dialogue"])
def test_generate_writes_what_evaluation_wrote(name, cli, monkeypatch):
    options = {"max_steps": 100, "eval_every": 100, "lr": 0.02, "log_every": 50, "beam_size": 2}
    file = tiny.write_rows("few.jsonl", tiny.lines(tiny.DATA["pairs"] / "test.jsonl"))
    options |= {"data": None, "train": file, "valid": file}
    run = tiny.fit(name, **options, generate=True if name == "dialogue" else None)
    rows = tiny.lines(run.dir / "predictions/valid.jsonl")
    expected = [row["prediction"] for row in rows]
    assert len(set(expected)) > 1
    assert cli("generate", run.dir, rows[0]["source"])[1] == expected[0] + "\n"
    monkeypatch.setattr(sys, "stdin", io.StringIO("".join(row["source"] + "\n" for row in rows)))
    assert cli("generate", run.dir)[1].splitlines() == expected
    Path("new.csv").write_text("id,body\n0,\n" + "".join(f"1,{row['source']}\n" for row in rows))
    assert cli("generate", run.dir, "--input", "new.csv", "--source", "body", "--output", "out.jsonl")[0] == 0
    assert [row["prediction"] for row in tiny.lines("out.jsonl")] == ["", *expected]


def test_generate_continues_samples_fills_and_marks(cli, monkeypatch):
    causal, masked, electra = (tiny.fit(name, max_steps=20).dir for name in ("wikitext", "mlm", "electra"))
    samples = [
        cli("generate", causal, "red fox", "--temperature", 1, "--seed", seed)[1] for seed in (1, 1, 2)
    ]
    assert samples[0] == samples[1] != samples[2] and samples[0].startswith("red fox")
    filled = cli("generate", masked, "red [MASK] runs")[1]
    assert (
        filled.startswith("red") and filled.endswith(" runs\n") and len(filled) > 9 and "MASK" not in filled
    )
    assert cli("generate", masked, "red fox")[0] == cli("generate", "nowhere", "red")[0] == 2
    assert (
        cli("generate", electra, "red fox " * 40)[1].replace("[[", "").replace("]]", "")
        == "red fox " * 40 + "\n"
    )
    odds = torch.tensor([[9.0, -1, 1, -1, 9]])
    monkeypatch.setattr(
        "ignite_lm.engine.objectives.replaced_token_detection.ReplacedTokenDetection.detect",
        lambda self, ids: odds,
    )
    assert cli("generate", electra, " red fox runs")[1] == " red [[fox]] runs\n"


def test_a_chat_remembers_its_turns(cli, monkeypatch):
    from ignite_lm.workloads.dialogue import Dialogue

    folder, typed = tiny.fit("dialogue").dir, io.StringIO("one\ntwo\n")
    typed.isatty = lambda: True
    monkeypatch.setattr(sys, "stdin", typed)
    monkeypatch.setattr(
        Dialogue,
        "answer_queries",
        lambda self, asked, _: ["+".join(t.content for t in asked[0].content.context)],
    )
    assert "one+one+two\n" in cli("generate", folder)[1]


def test_export_takes_any_checkpoint(cli):
    run = tiny.fit("electra", save_every=2, keep_checkpoints="all")
    assert cli("export", run.dir / "checkpoints/step-00000002", "early")[0] == 0
    saved = load_file(run.dir / "checkpoints/step-00000002/weights.safetensors")
    for name, tensor in transformers.ElectraForPreTraining.from_pretrained("early").state_dict().items():
        assert torch.equal(tensor, saved[f"model.{name}"])
    assert "for 2 updates" in Path("early/README.md").read_text() and Path("early/generator").is_dir()
    assert cli("export", run.dir, "early")[0] == 2


@pytest.mark.parametrize(
    ("arguments", "absent"),
    [
        (["classify", "--data", "nowhere.csv"], ["torch"]),
        (["wikitext", "--lr", "-1"], ["torch"]),
        (["electra", "--preset", "huge"], ["torch"]),
        (
            ["wikitext", "--data", "sample", "--dry-run", "--vocab-size", "300"],
            ["nltk", "sacrebleu", "datasets"],
        ),
    ],
)
def test_a_command_imports_only_what_it_uses(arguments, absent):
    script = "import atexit, sys; from ignite_lm.cli.main import invoke\n"
    script += (
        f"atexit.register(lambda: print('imported:', *sys.modules.keys() & {absent})); invoke({arguments})"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.splitlines()[-1] == "imported:" and done.returncode == (2 if "torch" in absent else 0)

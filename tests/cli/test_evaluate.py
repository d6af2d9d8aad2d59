import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tiny
from chats import base_model
from ignite_lm import InputError


def evaluated(cli, *arguments):
    status, output, errors = cli("evaluate", *arguments, "--json")
    assert status == 0, errors
    return json.loads(output)


@pytest.mark.parametrize("name", ["mlm", "seq2seq"])
def test_the_runs_own_test_file_gives_its_test_scores_and_nothing_of_the_run_changes(name, cli):
    own = {"seq2seq": {"prefix": "old ", "beam_size": 2}, "dialogue": {"generate": True, "system": "sun"}}
    run = tiny.fit(name, **own.get(name, {}))
    before, file = tiny.contents(run.dir), next(Path(run.config.data).glob("test.*"))
    found = evaluated(cli, run.dir, "--test", file)
    assert found["test"] == tiny.metrics(run.dir)["test"] == evaluated(cli, run.dir)["test"]
    assert before.items() <= tiny.contents(run.dir).items()
    assert tiny.metrics(found["folder"])["test"] == found["test"]
    if "rouge1" in found["test"]:
        assert tiny.lines(Path(found["folder"], "predictions/test.jsonl")) == tiny.lines(
            run.dir / "predictions/test.jsonl"
        )


def test_a_checkpoint_other_data_and_other_decoding(cli):
    run = tiny.fit("seq2seq", eval_every=3, keep_checkpoints=2)
    valid = tiny.DATA["pairs"] / "valid.jsonl"
    early = evaluated(cli, run.dir / "checkpoints/step-00000003", "--test", valid)["test"]
    assert early["nll"] == tiny.curve(run.dir, "valid/nll")[0]
    found = evaluated(cli, run.dir, "--test", valid, "--beam-size", 3, "--min-new-tokens", 6)
    assert (found["scoring"]["beam_size"], found["test"]["at_limit"]) == (3, 1)
    assert "no meaning for a seq2seq run" in cli("evaluate", run.dir, "--stride", 4)[2]


def test_two_ranks_give_the_same_scores():
    run = tiny.fit("seq2seq", eval_batch_size=1)
    launch = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        "2",
    ]
    command = [sys.executable, *launch, "-m", "ignite_lm.run", "evaluate", str(run.dir), "--json"]
    found = json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)["test"]
    assert found["nll"] == pytest.approx(tiny.metrics(run.dir)["test"]["nll"]) and found["examples"] == 4
    assert len(list((run.dir / "evaluations").iterdir())) == 1


def test_best_knows_its_format_and_which_rows_it_was_trained_on():
    file = tiny.pairs("all.jsonl", *((f"red {n}", f"fox {n}") for n in range(40)))
    run = tiny.fit("seq2seq", data=file, prefix="old ", beam_size=3, valid_size=5, test_size=4)
    again = {"model": run.dir / "best", "eval_only": True, "data": file, "max_new_tokens": None}
    result, own = tiny.build("seq2seq", **again).fit(), tiny.metrics(run.dir)
    assert (result["valid"], result["test"], result["scoring"]) == (own["valid"], own["test"], own["scoring"])
    for other in ({"test_size": 9}, {"config": run.dir / "config.json", "valid_size": 9}):
        with pytest.raises(InputError, match="was trained on this data.*evaluate RUN"):
            copy = shutil.copytree(run.dir / "best", "copy", dirs_exist_ok=True)
            tiny.build("seq2seq", **again | other | {"model": copy})
    with pytest.raises(InputError, match="was trained on all the rows"):
        tiny.build(
            "seq2seq",
            **again | {"model": tiny.fit("seq2seq").dir / "best", "data": tiny.DATA["pairs"] / "train.jsonl"},
        )


def test_a_run_in_a_folder_called_checkpoints(cli):
    tiny.fit(run_dir="checkpoints/first")
    assert cli("generate", "checkpoints/first", "red")[0] == cli("evaluate", "checkpoints/first")[0] == 0


def test_a_users_workload_that_reads_its_rows_early_scores_the_other_file(cli):
    own = ["--workload", tiny.ROOT / "tests/stored/classify.py"]
    rows = [{"text": f"red {n}", "label": "ab"[n % 2]} for n in range(30)]
    data = ["--data", tiny.write_rows("rows.jsonl", rows), "--model", base_model("mlm"), "--run-dir", "run"]
    assert cli(own[1], *data)[0] == 0
    others = [row | {"text": f"blue {row['text']}"} for row in rows[:7]]
    found = evaluated(cli, "run", "--test", tiny.write_rows("other.jsonl", others), *own)
    assert found["test"]["examples"] == 7


def test_a_model_that_is_no_run_is_scored_on_named_data(cli):
    file, model = tiny.DATA["text"] / "test.txt", base_model("wikitext", max_length=32)
    expected = tiny.build(model=model, eval_only=True).fit()["test"]
    found = evaluated(cli, model, "--test", file, "--precision", "fp32")
    assert found["test"] == pytest.approx(expected) and found["folder"] == str(Path("runs/evaluations/test"))
    assert "Name some with --test" in cli("evaluate", model)[2]

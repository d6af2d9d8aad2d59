"""Runs under torchrun, on CPU ranks."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch

import tiny
from launching import run_jobs, torchrun


@pytest.mark.parametrize(("ranks", "nodes"), [(3, 1), (1, 2)])
def test_ranks_agree_with_one_process(ranks, nodes):
    # 33 examples end in a batch of one, and 5 to evaluate in one batch: both leave a rank with nothing.
    options = {
        "train_limit": 33,
        "micro_batch_size": 2,
        "eval_limit": 5,
        "adam_eps": 1e-3,
        "max_grad_norm": 0.5,
    }
    own = {
        name: options | ({"eval_batch_size": 1} if name in ("mlm", "seq2seq") else {})
        for name in ("wikitext", "mlm", "seq2seq")  # test_contract.py has them all, on two ranks
    }
    own["wikitext"]["handler"] = [
        str(tiny.ROOT / f"handlers/{n}.py") for n in ("token_dropout", "activation_penalty")
    ]
    jobs = [(name, own[name] | {"run_dir": name}, None) for name in own]
    muon = options | {"optimizer": "muon", "arch": "llama", "sampled_softmax": 100}
    output = run_jobs(ranks, *jobs, ("wikitext", muon | {"run_dir": "muon"}, None), nodes=nodes)
    assert output.count("Status ") == len(own) + 1  # rank 0 alone speaks
    alone = tiny.last_weights(tiny.fit(**muon | {"micro_batch_size": None}).dir)
    torch.testing.assert_close(tiny.last_weights("muon"), alone, atol=2e-5, rtol=0)
    for name in own:
        alone = tiny.fit(name, **own[name] | {"micro_batch_size": None}).dir
        torch.testing.assert_close(tiny.last_weights(name), tiny.last_weights(alone), atol=2e-6, rtol=0)
        assert tiny.numbers(name) == pytest.approx(tiny.numbers(alone), abs=1e-4, rel=1e-5)
        for key in ("train/lr", "train/loss"):
            assert tiny.curve(name, key) == pytest.approx(tiny.curve(alone, key), rel=1e-5)
        if name in ("summarize", "seq2seq"):
            assert tiny.lines(f"{name}/predictions/valid.jsonl") == tiny.lines(
                alone / "predictions/valid.jsonl"
            )


def test_ranks_time_a_budget_together():
    timed = {"budget": "2s", "max_steps": None, "teacher": str(tiny.fit().dir / "best")}
    run_jobs(
        2, *(("wikitext", timed | {"shard": shard, "run_dir": f"{shard}"}, None) for shard in (False, True))
    )
    for folder in ("False", "True"):
        flops = json.loads(Path(folder, "config.json").read_text())["budget_flops"]
        alone = tiny.fit(**timed | {"budget": flops})
        assert tiny.numbers(folder) == pytest.approx(tiny.numbers(alone.dir), rel=1e-3)


def test_trouble_on_one_rank_is_met_by_all():
    noisy = {"dropout": 0.1, "micro_batch_size": 2, "max_steps": 12, "eval_batch_size": 1}
    cut = noisy | {"run_dir": "cut"}
    run_jobs(
        2,
        ("wikitext", {"run_dir": "slow"}, "slow"),
        ("dialogue", {"run_dir": "stopped"}, "terminate"),
        ("dialogue", {"run_dir": "nan"}, "nan"),
        ("summarize", noisy | {"run_dir": "whole"}, None),
        *(("summarize", cut, trouble) for trouble in (3, "generating", None)),
    )
    assert tiny.metrics("slow")["status"] == "finished"
    assert [tiny.metrics("stopped")[key] for key in ("status", "step", "best_step")] == [
        "early_stopped",
        2,
        2,
    ]
    assert [row["step"] for row in tiny.history("nan") if "train/skipped" in row] == [2]
    tiny.assert_same_run("whole", "cut")


FAILING = """
import os, signal, torch
from ignite.engine import Events

def attach(run, how):
    @run.trainer.on(Events.ITERATION_STARTED(once=4))
    def fail():
        if how == "error" and not run.is_main:
            raise ValueError("the first cause")
        if how == "save" and run.is_main:
            def full(*arguments):
                raise OSError(28, "No space left on device")
            torch.save = full
        if how == "kill" and not run.is_main and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            os.kill(os.getpid(), signal.SIGKILL)
"""


def launch(restarts=0, **changes):
    Path("failing.py").write_text(FAILING)
    return torchrun(2, "-m", "ignite_lm.run", *tiny.flags("wikitext", **changes), restarts=restarts)


@pytest.mark.parametrize(
    ("how", "cause"), [("error", "ValueError: the first cause"), ("save", "No space left")]
)
def test_an_error_on_one_rank_ends_all_with_its_cause(how, cause):
    status, output = launch(handler=f"failing.py,how={how}", run_dir="run")
    assert status != 0 and cause in output and "Connection" not in output, output
    assert tiny.metrics("run")["status"] == "failed"
    assert how == "save" or os.listdir("run/checkpoints") == ["step-00000003"]


def test_bad_input_is_said_once():
    status, output = launch(data="missing.txt")
    assert status != 0 and output.count("found no data file") == 1 and not Path("runs").exists()


def test_torchrun_restarts_a_killed_worker_into_the_same_run():
    status, output = launch(restarts=1, handler="failing.py,how=kill", save_every=2)
    assert status == 0 and "Resuming from" in output, output
    [folder] = Path("runs").iterdir()
    assert tiny.metrics(folder)["valid"]["nll"] == pytest.approx(tiny.build().fit()["valid"]["nll"], abs=1e-5)


def test_torchrun_claims_none_of_our_options():
    from torch.distributed.run import get_args_parser

    from ignite_lm.cli.options import WorkloadCommand
    from ignite_lm.config.recipes import BUILT_IN

    parser = get_args_parser()
    names = {
        n for w, recipe in BUILT_IN.items() for p in WorkloadCommand(w, recipe, None).params for n in p.opts
    }
    for name in names | {"--" + name[2:].replace("-", "_") for name in names}:
        assert (
            parser.parse_args(["-m", "ignite_lm.run", "electra", name, "1"]).training_script_args[1] == name
        )


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the threads' names in /proc")
def test_no_thread_of_gloo_is_left_to_abort_the_exit():
    Path("leave.py").write_text("""
import atexit, contextlib, glob
from ignite_lm.engine.parallel.ranks import Ranks

def count(when):
    names = []
    for path in glob.glob("/proc/self/task/*/comm"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # the thread has just ended
            names.append(open(path).read())
    print(f"{when} {any('gloo' in name for name in names)}\\n", end="")

atexit.register(count, "after")
Ranks.join("cpu").wait()
count("before")
""")
    status, output = torchrun(2, "leave.py")
    assert status == 0 and output.count("before True") == output.count("after False") == 2, output

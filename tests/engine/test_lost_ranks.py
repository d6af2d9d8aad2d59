"""A rank that is gone without a word is named, and one that is only busy is waited for."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import tiny
from launching import free_port

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it stops processes, and calls libc")

SCRIPT = """
import ctypes, json, os, signal, sys, time
import torch, torch.distributed as dist
from ignite.engine import Events
import ignite_lm
from ignite_lm.engine.parallel import heartbeat
from ignite_lm.running.reporting import report

report._chart = lambda runs, name: ""
heartbeat.BEAT_SECONDS = 0.05  # so a rank is lost after three seconds
options, troubles = json.loads(sys.argv[1]), sys.argv[2:]
run = ignite_lm.build("wikitext", **options)

@run.trainer.on(Events.ITERATION_STARTED)
def trouble(engine):
    for rank, step, what in (each.split(":") for each in troubles):
        if (rank, int(step)) == (os.environ["RANK"], engine.state.iteration):
            if what == "busy":
                ctypes.PyDLL(None).sleep(5)  # with the GIL held
            elif what == "stop":
                os.kill(os.getpid(), signal.SIGSTOP)
            else:
                dist.destroy_process_group = lambda *_: time.sleep(999)  # as NCCL's does
                raise ValueError("the first cause") if what == "raise" else SystemExit(3)

def save(*arguments, save=torch.save):
    time.sleep(1.5 * (run.trainer.state.iteration > run.trainer.update.completed))  # in a rescue
    save(*arguments)

torch.save = save
run.fit()
"""


@pytest.fixture
def start():
    """Ranks with no torchrun, which on one node would end the others itself."""
    started = []

    def start(*troubles, ranks=2, **options):
        Path("script.py").write_text(SCRIPT)
        given = json.dumps(tiny.options("wikitext", run_dir="run", save_every=2, **options))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
        shared |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        for rank in range(ranks):
            environment = os.environ | shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            with Path(f"log{rank}").open("w") as log:
                command = [sys.executable, "script.py", given, *troubles]
                started.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
        return started[-ranks:]

    yield start
    for process in started:
        process.kill()
        process.wait()


def test_a_busy_rank_is_waited_for_and_a_stopped_one_is_named(start):
    first, *_ = start("0:2:busy", "1:3:busy", "1:5:stop")
    assert first.wait(120) == 1
    assert "Error: Lost rank 1 on " in Path("log0").read_text()
    ended = tiny.metrics("run")
    assert (ended["status"], ended["step"]) == ("failed", 4) and "Lost rank 1" in ended["error"]
    assert tiny.build(run_dir="run").fit()["valid"] == pytest.approx(tiny.build().fit()["valid"], rel=1e-5)


def test_the_others_notice_the_loss_of_rank_0(start):
    assert start("0:3:stop")[1].wait(120) == 1
    assert "Error: Lost rank 0 on " in Path("log1").read_text()


@pytest.mark.parametrize("shard", [False, True])
def test_a_script_that_raises_exits_at_once_and_its_cause_is_recorded(start, shard):
    assert [process.wait(120) for process in start("1:4:raise", shard=shard)] == [1, 1]
    assert tiny.metrics("run")["error"] == "Rank 1: the first cause"
    assert "RunError: Rank 1: the first cause" in Path("log0").read_text()
    # Saving what rank 0 had took longer than the heartbeat waits for a rank that has ended.
    assert max(os.listdir("run/checkpoints")) == f"step-0000000{2 if shard else 3}"


def test_a_rank_that_hangs_in_its_exit_is_lost_to_the_others(start):
    assert start("1:3:exit")[0].wait(120) == 1
    assert tiny.metrics("run")["status"] == "failed"
    assert "its process has ended" in Path("log0").read_text()

"""Starting CPU ranks under torchrun, with a time limit. One launch does several jobs, to save starts."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import tiny

JOBS = """
import json, signal, sys, time, datetime, os
from ignite.engine import Events
import ignite_lm
from ignite_lm.engine.parallel import ranks
from ignite_lm.running.reporting import report
from ignite_lm.workloads.wikitext import Wikitext

report._chart = lambda runs, name: ""
last = int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1
for name, options, trouble in json.load(open(sys.argv[1])):
    if trouble == "slow":
        ranks.STEP_TIMEOUT, datasets = datetime.timedelta(seconds=10), Wikitext.prepare_source
        Wikitext.prepare_source = lambda *given: time.sleep(0 if last else 12) or datasets(*given)
    run = ignite_lm.build(name, **options)
    assert os.environ["LOCAL_RANK"] != "7"
    step = lambda: run.trainer.state.iteration
    if trouble == "terminate" and last:
        run.trainer.add_event_handler(Events.ITERATION_COMPLETED(once=2), lambda: run.trainer.terminate())
    if trouble == "nan":
        run.add_loss("nan", lambda _, output: output["nll"] * (float("nan") if last and step() == 2 else 0))
    if trouble == "generating" and last:
        run.evaluator.add_event_handler(Events.ITERATION_STARTED, lambda: signal.raise_signal(signal.SIGTERM))
    if isinstance(trouble, int) and last:
        stop = lambda module, inputs: signal.raise_signal(signal.SIGTERM) if step() == trouble else None
        run.objective.register_forward_pre_hook(stop)
    try:
        run.fit()
    except SystemExit as stop:
        assert stop.code == 143
"""


# Imports take longer than the jobs, so this torchrun makes them once and then forks its ranks.
FORKING = """
import gc
gc.disable()
import ignite_lm.engine.parallel.fsdp, ignite_lm.running.build, ignite_lm.workloads.dialogue
gc.freeze()
gc.enable()
from torch.distributed.run import main
main()
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(ranks, *arguments, nodes=1, restarts=0, forks=False):
    meeting = ["--master-addr", "127.0.0.1", "--master-port", free_port(), "--max-restarts", restarts]
    environment = (
        os.environ
        | {"OMP_NUM_THREADS": "1", "SLURM_JOB_ID": "1", "SLURM_LOCALID": "7"}
        | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
    )
    launcher = [
        sys.executable,
        *(
            ["-c", FORKING, "--start-method", "fork", "--run-path"]
            if forks
            else ["-m", "torch.distributed.run"]
        ),
        "--nproc-per-node",
        ranks,
        "--nnodes",
        nodes,
        *meeting,
    ]
    with Path("log").open("w") as log:
        commands = [[*launcher, "--node-rank", node, *arguments] for node in range(nodes)]
        started = [
            subprocess.Popen(list(map(str, c)), stdout=log, stderr=log, env=environment) for c in commands
        ]
    try:
        return max(process.wait(280) for process in started), Path("log").read_text()
    finally:
        for process in started:
            process.terminate()


def run_jobs(ranks, *jobs, nodes=1):
    listed = [(tiny.command(name), tiny.options(name, **options), trouble) for name, options, trouble in jobs]
    return run_builds(ranks, *listed, nodes=nodes)


def run_builds(ranks, *jobs, nodes=1):
    Path("jobs.py").write_text(JOBS)
    Path("jobs.json").write_text(json.dumps(jobs, default=str))
    status, output = torchrun(ranks, Path("jobs.py").resolve(), "jobs.json", nodes=nodes, forks=True)
    assert status == 0, output
    return output

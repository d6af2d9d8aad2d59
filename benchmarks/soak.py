"""Kill each workload with SIGKILL at seeded random moments, and compare its end with an unbroken run's.

python benchmarks/soak.py
"""

import argparse
import json
import os
import random
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}  # threads do not survive a fork

import ignite_lm  # noqa: E402
from ignite_lm import workloads  # noqa: E402
from ignite_lm.data.cache import Cache  # noqa: E402
from ignite_lm.engine.handlers import saving  # noqa: E402
from ignite_lm.engine.handlers.best import BestModel  # noqa: E402
from ignite_lm.engine.objectives.base import Objective  # noqa: E402
from ignite_lm.engine.parallel import fsdp  # noqa: E402, F401 (imported once, before the forks)
from ignite_lm.engine.update import Update  # noqa: E402
from ignite_lm.running import build  # noqa: E402
from ignite_lm.store import checkpoint  # noqa: E402

SMALL = {
    "data": "sample",
    "tokenizer": "train",
    "vocab_size": 512,
    "embed_dim": 32,
    "num_layers": 2,
    "num_heads": 2,
}
SMALL |= {"max_length": 64, "dropout": 0.1, "batch_size": 8, "micro_batch_size": 4, "train_limit": 50}
SMALL |= {"eval_limit": 6, "eval_every": 8, "save_every": 5, "log_every": 2, "patience": 0, "device": "cpu"}
SMALL |= {"test_size": 6}
WORK: dict[str, tuple[str, dict[str, Any]]] = {
    "wikitext": ("wikitext", {"arch": "gpt2"}),
    "mlm": ("wikitext", {"mlm": True}),
    "electra": ("electra", {}),
    "summarize": ("summarize", {"arch": "gpt2", "max_new_tokens": 8}),
    "seq2seq": ("seq2seq", {"arch": "t5", "max_new_tokens": 8}),
    "dialogue": ("dialogue", {"arch": "llama"}),
}
WORK |= {f"{name}-sharded": (WORK[name][0], WORK[name][1] | {"shard": True}) for name in ("mlm", "seq2seq")}
RANKS = 2  # of a sharded run

Kill = tuple[str, int, float]  # a phase, a step and a delay
# Where a kill is aimed: the function whose call starts its delay, and the longest delay in seconds.
PHASES: dict[str, tuple[Any, str, float]] = {
    "start-up": (build, "start_up", 0.15),
    "tokenizing": (Cache, "entry", 0.2),
    "training": (Update, "__call__", 0.05),  # saving and evaluating take most of a run this small
    "saving": (checkpoint, "write_files", 0.01),
    "export": (Objective, "export", 0.02),
    "the final test": (BestModel, "load", 0.08),
}


def announce(phase: str, tell: int, is_due: Callable[..., bool]) -> None:
    """Write the phase's name whenever its function is called, if `is_due` for those arguments."""
    owner, function, _ = PHASES[phase]
    original = getattr(owner, function)

    def announced(*arguments: Any) -> Any:
        if is_due(*arguments):
            os.write(tell, phase.encode().ljust(20))
        return original(*arguments)

    setattr(owner, function, announced)


def start(
    name: str, options: dict[str, Any], kill: Kill | None, tell: int, environment: dict[str, str]
) -> int:
    if child := os.fork():
        return child
    os.environ.update(environment)
    sys.stdout = sys.stderr = Path(f"{options['run_dir']}.log").open("a", buffering=1)  # noqa: SIM115
    if name == "wikitext":  # these write beside training, as a large model does
        saving.LEAST_OVERLAPPED = 0
    if kill:
        announce("training", tell, lambda update, trainer, batch: trainer.state.iteration >= kill[1])
        if kill[0] != "training":
            announce(kill[0], tell, lambda *_: True)
    ignite_lm.build(name, **options).fit()
    os._exit(0)


def rank_environments() -> list[dict[str, str]]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        shared = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(probe.getsockname()[1]),
            "WORLD_SIZE": str(RANKS),
        }
    return [shared | {"RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo"} for rank in range(RANKS)]


def attempt(name: str, options: dict[str, Any], kill: Kill | None = None) -> str | None:
    """Run in child processes, and give the phase in which they were killed.

    If training gets to the step of `kill` before its phase comes, the kill comes there.
    """
    reached, tell = os.pipe()
    environments = rank_environments() if options.get("shard") else [{}]
    children = [start(name, options, kill, tell, environment) for environment in environments]
    os.close(tell)
    if (phase := os.read(reached, 20).decode().strip()) and kill:
        time.sleep(kill[2])
        for number in (signal.SIGSTOP, signal.SIGKILL):  # so that no rank sees another die
            for child in children:
                os.kill(child, number)
    statuses = {os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children}
    os.close(reached)
    if statuses - {0, -signal.SIGKILL}:
        sys.exit(Path(f"{options['run_dir']}.log").read_text())
    return phase if any(statuses) else None


def outcome(folder: Path) -> dict[str, Any]:
    rows = map(json.loads, (folder / "history.jsonl").read_text().splitlines())
    return {
        "weights": [
            path.read_bytes() for path in sorted(max(folder.glob("checkpoints/step-*")).glob("*.safetensors"))
        ],
        "best model": (folder / "best/model.safetensors").read_bytes(),
        "history": [{key: value for key, value in row.items() if "per_second" not in key} for row in rows],
        "metrics": json.loads((folder / "metrics.json").read_text()) | {"speed": None},
        "predictions": [path.read_bytes() for path in sorted(folder.glob("predictions/*.jsonl"))],
    }


def soak(work: str, kills: int, seed: int, home: Path) -> bool:
    (name, own), rng, steps = WORK[work], random.Random(f"{seed} {work}"), 5 * kills + 30
    workloads.find(name)
    whole, broken = (
        SMALL
        | own
        | {"max_steps": steps, "run_dir": home / f"{work}-{n}", "cache_dir": home / f"{work}-cache-{n}"}
        for n in (0, 1)
    )
    attempt(name, whole)
    each, landed = max(1, kills // 8), Counter[str]()
    middle = ["start-up", "saving", "export"] * each + ["training"] * max(1, kills - 5 * each)
    rng.shuffle(middle)
    places = sorted(rng.sample(range(1, steps * 2 // 3), len(middle)))
    plan = (
        [("tokenizing", 1)] * each
        + list(zip(middle, places, strict=True))
        + [("the final test", steps + 1)] * each
    )
    for phase, step in plan:
        # A new best model, and so an export, may take some updates to come, or never come.
        moment = (phase, step + 12 * (phase in ("saving", "export")), rng.uniform(0, PHASES[phase][2]))
        if not (broken["run_dir"] / "metrics.json").exists() and (hit := attempt(name, broken, moment)):
            landed[hit] += 1
    attempt(name, broken)
    expected, found = outcome(whole["run_dir"]), outcome(broken["run_dir"])
    differing = [part for part in expected if expected[part] != found[part]]
    verdict = f"DIFFERENT {', '.join(differing)}" if differing else "identical"
    phases = ", ".join(f"{count} in {phase}" for phase, count in landed.items())
    print(f"{work}: {landed.total()} kills, {verdict} ({phases})", flush=True)
    return not differing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", nargs="+", choices=list(WORK), default=list(WORK))
    parser.add_argument("--kills", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    arguments, home = parser.parse_args(), tempfile.mkdtemp()
    if not all([soak(work, arguments.kills, arguments.seed, Path(home)) for work in arguments.work]):  # noqa: C419
        sys.exit(f"The runs are in {home}.")
    shutil.rmtree(home)


if __name__ == "__main__":
    main()

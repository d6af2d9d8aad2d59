"""Kill each workload with SIGKILL at seeded random moments, and compare its end with an unbroken run's.

python benchmarks/soak.py
"""

import argparse
import json
import os
import random
import select
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}  # threads do not survive a fork

from ignite.engine import Events  # noqa: E402

import ignite_lm  # noqa: E402
from ignite_lm import workloads  # noqa: E402

SMALL = {
    "data": "sample",
    "tokenizer": "train",
    "vocab_size": 512,
    "embed_dim": 32,
    "num_layers": 2,
    "num_heads": 2,
}
SMALL |= {"max_length": 64, "dropout": 0.1, "batch_size": 8, "micro_batch_size": 4, "train_limit": 50}
SMALL |= {"eval_limit": 6, "eval_every": 4, "save_every": 3, "log_every": 2, "patience": 0, "device": "cpu"}
WORK: dict[str, tuple[str, dict[str, Any]]] = {
    "wikitext": ("wikitext", {"arch": "gpt2"}),
    "mlm": ("wikitext", {"mlm": True}),
    "electra": ("electra", {}),
    "summarize": ("summarize", {"arch": "gpt2", "max_new_tokens": 8}),
    "seq2seq": ("seq2seq", {"arch": "t5", "max_new_tokens": 8}),
    "dialogue": ("dialogue", {"arch": "llama"}),
}


def attempt(name: str, options: dict[str, Any], kill: tuple[int, float] | None = None) -> bool:
    """Run in a child process. `kill` is a step and a delay after its start. True if the kill came first."""
    reached, tell = os.pipe()
    if not (child := os.fork()):
        sys.stdout = sys.stderr = Path(f"{options['run_dir']}.log").open("a", buffering=1)  # noqa: SIM115
        run = ignite_lm.build(name, **options)
        due = Events.ITERATION_STARTED(event_filter=lambda _, step: bool(kill) and step >= kill[0])
        run.trainer.add_event_handler(due, lambda: os.write(tell, b"."))
        run.fit()
        os._exit(0)
    os.close(tell)
    select.select([reached], [], [])
    if kill:
        time.sleep(kill[1])
        os.kill(child, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os.close(reached)
    if status not in (0, -signal.SIGKILL):
        sys.exit(Path(f"{options['run_dir']}.log").read_text())
    return status != 0


def outcome(folder: Path) -> dict[str, Any]:
    rows = map(json.loads, (folder / "history.jsonl").read_text().splitlines())
    return {
        "weights": (max(folder.glob("checkpoints/step-*")) / "weights.safetensors").read_bytes(),
        "best model": (folder / "best/model.safetensors").read_bytes(),
        "history": [{key: value for key, value in row.items() if "per_second" not in key} for row in rows],
        "metrics": json.loads((folder / "metrics.json").read_text()) | {"speed": None},
        "predictions": [path.read_bytes() for path in sorted(folder.glob("predictions/*.jsonl"))],
    }


def soak(work: str, kills: int, seed: int, home: Path) -> bool:
    (name, own), rng, steps = WORK[work], random.Random(f"{seed} {work}"), 10 * kills + 20
    workloads.find(name)
    whole, broken = (SMALL | own | {"max_steps": steps, "run_dir": home / f"{work}-{n}"} for n in (0, 1))
    attempt(name, whole)
    # Saving and evaluating take most of a run this small, so most kills land in them.
    moments = [(step, rng.uniform(0, 0.1)) for step in sorted(rng.sample(range(1, steps - 10), kills))]
    landed = sum(attempt(name, broken, moment) for moment in moments)
    attempt(name, broken)
    expected, found = outcome(whole["run_dir"]), outcome(broken["run_dir"])
    differing = [part for part in expected if expected[part] != found[part]]
    print(
        f"{work}: {landed} kills, {'DIFFERENT ' + ', '.join(differing) if differing else 'identical'}",
        flush=True,
    )
    return not differing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", nargs="+", choices=list(WORK), default=list(WORK))
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments, home = parser.parse_args(), tempfile.mkdtemp()
    if not all([soak(work, arguments.kills, arguments.seed, Path(home)) for work in arguments.work]):  # noqa: C419
        sys.exit(f"The runs are in {home}.")
    shutil.rmtree(home)


if __name__ == "__main__":
    main()

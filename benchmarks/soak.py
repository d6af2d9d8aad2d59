"""Kill each workload with SIGKILL at seeded random moments, and compare its end with an unbroken run's.

python benchmarks/soak.py
"""

import argparse
import json
import os
import random
import shutil
import signal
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
from ignite_lm.engines.update import Update  # noqa: E402
from ignite_lm.handlers.best import BestModel  # noqa: E402
from ignite_lm.objectives.base import Objective  # noqa: E402
from ignite_lm.training import build  # noqa: E402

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


# Where a kill is aimed: the function whose call starts its delay, and the longest delay in seconds.
PHASES: dict[str, tuple[Any, str, float]] = {
    "start-up": (build, "start_up", 0.15),
    "tokenizing": (Cache, "entry", 0.2),
    "training": (Update, "__call__", 0.05),  # saving and evaluating take most of a run this small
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


def attempt(name: str, options: dict[str, Any], kill: tuple[str, int, float] | None = None) -> str | None:
    """Run in a child process, and give the phase in which it was killed.

    `kill` is a phase, a step and a delay. If training gets to that step first, the kill comes there.
    """
    reached, tell = os.pipe()
    if not (child := os.fork()):
        sys.stdout = sys.stderr = Path(f"{options['run_dir']}.log").open("a", buffering=1)  # noqa: SIM115
        if kill:
            announce("training", tell, lambda update, trainer, batch: trainer.state.iteration >= kill[1])
            if kill[0] != "training":
                announce(kill[0], tell, lambda *_: True)
        ignite_lm.build(name, **options).fit()
        os._exit(0)
    os.close(tell)
    if (phase := os.read(reached, 20).decode().strip()) and kill:
        time.sleep(kill[2])
        os.kill(child, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os.close(reached)
    if status not in (0, -signal.SIGKILL):
        sys.exit(Path(f"{options['run_dir']}.log").read_text())
    return phase if status else None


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
    middle = ["start-up", "export"] * each + ["training"] * max(1, kills - 4 * each)
    rng.shuffle(middle)
    places = sorted(rng.sample(range(1, steps * 2 // 3), len(middle)))
    plan = (
        [("tokenizing", 1)] * each
        + list(zip(middle, places, strict=True))
        + [("the final test", steps + 1)] * each
    )
    for phase, step in plan:
        # A new best model, and so an export, may take some updates to come, or never come.
        moment = (phase, step + 12 * (phase == "export"), rng.uniform(0, PHASES[phase][2]))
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

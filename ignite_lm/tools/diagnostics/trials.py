"""Short runs of each workload on the built-in sample, and what they did."""

import contextlib
import io
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from ignite.engine import Events
from torch.nn.utils import parameters_to_vector

from ignite_lm import shards, workloads
from ignite_lm.engine.parallel.ranks import Ranks
from ignite_lm.models.patches.host_reads import host_reads
from ignite_lm.running.build import build_run
from ignite_lm.running.run import Run

# The watched update comes after the one at which the clock waits for the device, and before the save.
UPDATES, SAVED_AT, _WATCHED = 7, 5, 4
_SHARED = {
    "data": "sample",
    "tokenizer": "train",
    "vocab_size": 500,
    "embed_dim": 64,
    "num_layers": 2,
    "num_heads": 2,
    "max_length": 96,
    "dropout": 0.0,
    "batch_size": 8,
    "train_limit": 64,
    "max_steps": UPDATES,
    "save_every": SAVED_AT,
    "optimizer": "adamw",
    "lr": 0.003,
    "adam_eps": 1e-4,  # or rounding noise in a gradient near zero would become a full step
    "warmup_steps": 0,
    "schedule": "constant",
    "log_every": 100,
    "num_workers": 1,
    "eval_limit": 4,
    "eval_first": False,
}
_GENERATING = {"max_new_tokens": 4}
# By the command that they stand for.
CASES: dict[str, dict[str, Any]] = {
    "wikitext": {"arch": "nanochat", "optimizer": "muon"},
    "wikitext --mlm": {"arch": "modernbert", "mlm": True},
    "electra": {"arch": "electra"},
    "summarize": {"arch": "gpt2", **_GENERATING},
    "seq2seq": {"arch": "t5", **_GENERATING},
    "dialogue": {"arch": "llama", **_GENERATING},
    "prefer --loss kto": {"arch": "llama", "loss": "kto", **_GENERATING},
    "reinforce": {"arch": "llama", "reward": "chrf", "samples": 4, **_GENERATING},
    "classify": {"arch": "bert"},
    "tag": {"arch": "bert"},
    "embed": {"arch": "bert"},
    "rerank": {"arch": "bert", "retriever": "none"},
}


class Enough(BaseException):
    """Ends a run as a kill would, with no evaluation and no last checkpoint."""


@dataclass
class Trial:
    losses: list[float] = field(default_factory=list)
    gradient_norms: list[float] = field(default_factory=list)
    weights: np.ndarray = field(default_factory=lambda: np.empty(0))
    host_reads: list[str] = field(default_factory=list)
    compiled: bool = False
    said: str = ""


@contextlib.contextmanager
def silenced() -> Iterator[io.StringIO]:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as notices:
        yield notices


def build(command: str, folder: Path, ranks: Ranks, options: dict[str, Any]) -> Run:
    options = options | {"run_dir": folder, "device": ranks.device.type}
    return build_run(workloads.find(command.split()[0]), options, time.monotonic(), ranks=ranks)


def at_update(run: Run, number: int, action: Callable[[], Any]) -> None:
    run.trainer.add_event_handler(Events.ITERATION_COMPLETED(once=number), lambda: action())


def trial(command: str, folder: Path, ranks: Ranks, to_the_end: bool = False, **changes: Any) -> Trial:
    """Train, or go on training, in `folder`. `to_the_end` evaluates and exports too."""
    found, outputs = Trial(), []
    with silenced() as notices, contextlib.ExitStack() as watch, contextlib.suppress(Enough):
        run = build(command, folder, ranks, _SHARED | CASES[command] | changes)
        update = run.trainer.update
        update.precision.start_low()  # a skipped update would part the run from its reference
        run.trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda e: outputs.append(e.state.output))

        def start_watching() -> None:
            found.host_reads = watch.enter_context(host_reads(ranks.device))

        def finish() -> None:
            found.losses = [float(output["loss"]) for output in outputs]
            found.gradient_norms = [float(output["grad_norm"]) for output in outputs]
            weights = (shards.whole(param.detach()) for param in run.objective.parameters())
            found.weights = parameters_to_vector(weights).cpu().numpy()
            found.compiled, found.said = update.compilation.enabled, notices.getvalue()
            if not to_the_end:
                raise Enough

        if not run.config.compile:  # counting on a CPU would switch the compiler off
            at_update(run, _WATCHED - 1, start_watching)
            at_update(run, _WATCHED, watch.close)
        at_update(run, UPDATES, finish)
        run.fit()
    return found

"""How fast a device multiplies matrices, and how much of that a training step reaches."""

import contextlib
import math
from pathlib import Path
from typing import Any

import torch
from ignite.engine import Events
from torch.utils.flop_counter import FlopCounterMode

from ignite_lm.engine.parallel.ranks import Ranks
from ignite_lm.running.budget.timing import clock
from ignite_lm.running.run import Run
from ignite_lm.tools.diagnostics import trials

_MODEL = {"data": "sample", "arch": "gpt2", "optimizer": "adamw", "vocab_size": 4096, "lr": 1e-4}
_MODEL |= {"sampled_softmax": 0}
_SIZES = ("embed_dim", "hidden_dim", "num_layers", "max_length", "train_batch_size", "max_steps")
_ON_CPU, _ON_GPU = (256, 1024, 4, 128, 8, 10), (768, 3072, 12, 512, 16, 30)
_WARM_UP = 3


def matmul_peak(device: torch.device, dtype: torch.dtype) -> float:
    """FLOPs a second, in the best of a few large products."""
    size = 2048 if device.type == "cpu" else 8192
    matrix, best = torch.randn(size, size, device=device).to(dtype), math.inf
    for _ in range(8):
        started = clock(device)
        torch.mm(matrix, matrix)
        best = min(best, clock(device) - started)
    return 2 * size**3 / best


def flops_per_token(run: Run) -> float:
    """Of the matrix products in one more update on the trainer's last batch. That changes the weights."""

    def in_place(_: Any, left: Any, right: Any, *more: Any, **options: Any) -> int:
        return 2 * math.prod(left) * right[1]

    with FlopCounterMode(display=False, custom_mapping={torch.ops.aten.addmm_: in_place}) as counter:
        output = run.trainer.update(run.trainer, run.trainer.state.batch)  # type: ignore[arg-type]
    return counter.get_total_flops() / output["input_tokens"]


def measure(folder: Path, ranks: Ranks) -> dict[str, Any]:
    sizes = dict(zip(_SIZES, _ON_CPU if ranks.device.type == "cpu" else _ON_GPU, strict=True))
    found: dict[str, Any] = {}
    with trials.silenced(), contextlib.suppress(trials.Enough):
        run = trials.build("wikitext", folder, ranks, _MODEL | sizes | {"eval_every": 1000})
        precision = run.trainer.update.precision
        times: list[float] = []
        tokens: list[int] = []

        def finish() -> None:
            speed = sum(tokens[_WARM_UP:]) / (clock(ranks.device) - times[0])
            peak = matmul_peak(ranks.device, precision.dtype)
            found.update(
                parameters=sum(param.numel() for param in run.model.parameters()),
                precision=precision.name,
                tokens_per_second=speed,
                matmul_peak_flops=peak,
                fraction_of_peak=flops_per_token(run) * speed / peak,  # both are one rank's
            )
            raise trials.Enough

        counting = Events.ITERATION_COMPLETED
        run.trainer.add_event_handler(counting, lambda e: tokens.append(e.state.output["input_tokens"]))
        trials.at_update(run, _WARM_UP, lambda: times.append(clock(ranks.device)))
        trials.at_update(run, sizes["max_steps"], finish)
        run.fit()
    return found

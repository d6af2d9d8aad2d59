"""ignite_lm against transformers' Trainer, each in a process of its own, in turn.

python benchmarks/speed.py --text WIKITEXT_2 --dialogues SGD_DIALOGUE --pairs E2E/devset.csv
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

from ignite_lm.cli.allocator import TUNABLES

SIZE = {"tokenizer": "google-bert/bert-base-cased", "embed_dim": 256, "hidden_dim": 1024, "num_layers": 4}
SIZE |= {"num_heads": 4, "max_length": 128, "dropout": 0.1, "optimizer": "adamw", "train_limit": 4096}
# The workload, the option that names its data, and its settings.
WORK: dict[str, tuple[str, str, dict[str, Any]]] = {
    "causal": ("wikitext", "text", SIZE | {"arch": "gpt2"}),
    "masked": ("wikitext", "text", SIZE | {"arch": "bert", "mlm": True}),
    "electra": ("electra", "text", SIZE | {"generator_size": 0.25}),
    "dialogue": ("dialogue", "dialogues", {"model": "distilbert/distilgpt2"}),
    "seq2seq": ("seq2seq", "pairs", {"model": "google-t5/t5-small", "eval_first": False}),
    "generate": ("seq2seq", "pairs", {"model": "google-t5/t5-small", "valid_size": 96, "beam_size": 4}),
}
SIDES = ("ignite_lm", "Trainer", "Trainer+allocator", "Trainer+allocator+grouping")


def matmul_peak(device: Any, dtype: Any) -> float:
    import torch

    size = 2048 if device.type == "cpu" else 8192
    matrix, times = torch.randn(size, size, device=device).to(dtype), []
    for _ in range(8):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)


def ours(name: str, options: dict[str, Any], generates: bool) -> dict[str, float]:
    from ignite.engine import Events
    from torch.utils.flop_counter import FlopCounterMode

    import ignite_lm
    from ignite_lm.handlers.speed import peak_memory_mb

    run = ignite_lm.build(name, **options)
    if generates:
        started = time.perf_counter()
        examples = run._handlers.evaluation.score("valid").scores["examples"]
        return {"speed": examples / (time.perf_counter() - started)}
    update, speed, found, inside = run.trainer.update, run._handlers.speed, {}, []

    def timed(*arguments: Any) -> Any:
        started = time.perf_counter()
        output = update(*arguments)
        inside.append(time.perf_counter() - started)
        return output

    run.trainer._process_function = timed

    @run.trainer.on(Events.ITERATION_COMPLETED(once=options["max_steps"]))
    def finish(trainer: Any) -> None:
        with speed.paused():
            found.update(speed=speed.per_second("examples"), memory=peak_memory_mb(run.device))
        found["overhead"] = (
            1 - sum(inside[3:]) / speed.summary()["train_seconds"]
        )  # loading the data is in it
        with FlopCounterMode(display=False) as counter:
            update(trainer, trainer.state.batch)
        per_token = counter.get_total_flops() / trainer.state.output["input_tokens"]
        found["share"] = (
            per_token * speed.per_second("tokens") / matmul_peak(run.device, run._precision.dtype)
        )
        raise SystemExit(print(json.dumps(found)))  # evaluation and saving are not what is measured

    return run.fit()


def measure(work: str, side: str, arguments: argparse.Namespace) -> dict[str, float]:
    from ignite_lm import workloads
    from ignite_lm.engines.precision import choose_precision
    from ignite_lm.handlers.speed import peak_memory_mb
    from ignite_lm.parallel.ranks import choose_device
    from ignite_lm.training.build import set_up_only

    (name, data, options), device = WORK[work], choose_device(arguments.device)
    precision = choose_precision(arguments.precision, device, "t5" if name == "seq2seq" else "")
    options = options | {"data": getattr(arguments, data), "device": device.type, "precision": precision}
    options |= {"batch_size": 16, "max_steps": arguments.steps, "lr": 1e-4}
    with tempfile.TemporaryDirectory() as folder:
        if side == "ignite_lm":
            found = ours(
                name, options | {"run_dir": folder, "compile": arguments.compile}, work == "generate"
            )
        else:
            import peer

            setup = set_up_only(workloads.find(name), options)
            if work == "generate":
                found = {"speed": peer.generate(setup, folder, precision)}
            else:
                found = {"speed": peer.train(setup, folder, precision, "grouping" in side)}
    return found | {"memory": peak_memory_mb(device) or 0.0}


def compare(work: str, repeats: int) -> None:
    sides = SIDES if work in ("dialogue", "seq2seq") else SIDES[:3]  # blocks are all of one length
    runs: dict[str, list[dict[str, float]]] = {side: [] for side in sides}
    # The first process fills the token cache, which is then no part of anyone's memory.
    for side in ["prepare", *sides * repeats]:
        command = [sys.executable, *sys.argv, "--one", work, side]
        environment = os.environ | {"GLIBC_TUNABLES": "" if side == "Trainer" else TUNABLES}
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{work}, {side} failed:\n{done.stderr}")
        if side in runs:
            runs[side].append(json.loads(done.stdout.splitlines()[-1]))
    median = {s: {key: statistics.median(run[key] for run in runs[s]) for key in runs[s][0]} for s in sides}
    own = median["ignite_lm"]
    for side, found in median.items():
        line = f"{work:9}{side:28}{found['speed']:7.1f} examples/s {found['memory']:7,.0f} MB   "
        if side != "ignite_lm":
            speed, memory = (own[key] / found[key] for key in ("speed", "memory"))
            line += f"ours: {speed:.2f}x the speed, {memory:.2f}x the memory"
        elif "share" in own:
            line += f"{own['share']:.0%} of the matmul peak, {own['overhead']:.1%} outside the update"
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("text", "dialogues", "pairs"):
        parser.add_argument(f"--{name}", default="sample", help="data; default: the built-in sample")
    parser.add_argument("--work", nargs="+", choices=list(WORK), default=list(WORK))
    parser.add_argument(
        "--steps", type=int, default=23, help="updates, of which the first three are not timed"
    )
    parser.add_argument("--repeats", type=int, default=1, help="the median is shown")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--compile", action="store_true", help="for ignite_lm")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.one:
        for work in arguments.work:
            compare(work, arguments.repeats)
    elif arguments.one[1] == "prepare":
        from ignite_lm import workloads
        from ignite_lm.training.build import set_up_only

        name, data, options = WORK[arguments.one[0]]
        print(len(set_up_only(workloads.find(name), options | {"data": getattr(arguments, data)}).datasets))
    else:
        print(json.dumps(measure(*arguments.one, arguments)))


if __name__ == "__main__":
    main()

"""`prefer` against TRL's DPOTrainer, with the same model, tokens and settings, each in a process of its own.

python benchmarks/preferences.py NLG_RATINGS --seeds 3
python benchmarks/preferences.py QA_FEEDBACK --steps 8 --batch-size 8

The folder has train.jsonl and valid.jsonl. With --steps it measures speed and memory alone.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from ignite_lm.models.patches.allocator import TUNABLES


def _rows(arguments: argparse.Namespace, split: str) -> list[dict[str, str]]:
    rows = list(map(json.loads, Path(arguments.data, f"{split}.jsonl").read_text("utf-8").splitlines()))
    if not arguments.steps:
        return rows
    wanted = arguments.steps * arguments.batch_size if split == "train" else 1
    return rows[:: len(rows) // wanted][:wanted]


def _ours(arguments: argparse.Namespace, folder: str, times: list[float]) -> float | None:
    from ignite.engine import Events

    import ignite_lm
    from ignite_lm.tools.diagnostics import trials

    shared = {name: getattr(arguments, name) for name in ("model", "lr", "batch_size", "seed")}
    data = {split: _rows(arguments, split) for split in ("train", "valid")}
    own = {
        "separator": "\n",
        "warmup_steps": 0,
        "epochs": 1,
        "freeze_layers": 0,
        "freeze_embeddings": False,
        "eval_first": False,
        "max_new_tokens": 1,
        "precision": "fp32",
    }
    run = ignite_lm.build("prefer", data=data, run_dir=folder, **shared, **own)
    run.trainer.add_event_handler(
        Events.STARTED | Events.ITERATION_COMPLETED, lambda: times.append(time.perf_counter())
    )

    def stop() -> None:
        raise trials.Enough  # saving is not what is measured

    if arguments.steps:
        trials.at_update(run, arguments.steps, stop)
    try:
        return run.fit()["valid"]["accuracy"]
    except trials.Enough:
        return None


def _trl(arguments: argparse.Namespace, folder: str, times: list[float]) -> float | None:
    """With the reference computed once and no activation checkpointing. With --steps, grouped by length."""
    import datasets
    import torch
    import transformers
    import trl

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            times.append(time.perf_counter())

        on_train_begin = on_step_end

    train, valid = (
        datasets.Dataset.from_list(
            [row | {"prompt": row["prompt"] + "\n"} for row in _rows(arguments, split)]
        )
        for split in ("train", "valid")
    )
    sizes = [len(row["prompt"]) + max(len(row["chosen"]), len(row["rejected"])) for row in train]
    if arguments.steps:  # as little padding as any grouping could give
        train = train.select(sorted(range(len(train)), key=sizes.__getitem__))
    settings = trl.DPOConfig(
        folder,
        train_sampling_strategy="sequential" if arguments.steps else "random",
        learning_rate=arguments.lr,
        per_device_train_batch_size=arguments.batch_size,
        per_device_eval_batch_size=1,  # it averages accuracy over the batches
        num_train_epochs=1,
        seed=arguments.seed,
        precompute_ref_log_probs=True,
        precompute_ref_batch_size=arguments.batch_size,
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to=[],
    )
    trainer = trl.DPOTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32),
        args=settings,
        train_dataset=train,
        eval_dataset=valid,
        callbacks=[Clock()],
    )
    trainer.train()
    if arguments.steps:
        return None
    trainer.evaluate()
    return trainer.state.log_history[-1]["eval_rewards/accuracies"]


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    from ignite_lm.engine.handlers.speed import peak_memory_mb
    from ignite_lm.engine.parallel.ranks import choose_device

    times: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        accuracy = SIDES[arguments.one](arguments, folder, times)
    speed = arguments.batch_size * (len(times) - 1) / (times[-1] - times[0])
    return {"accuracy": accuracy, "pairs a second": speed, "MB": peak_memory_mb(choose_device("auto"))}


SIDES = {"ignite_lm": _ours, "TRL": _trl}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--lr", type=float, default=2e-5)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--sides", nargs="+", choices=list(SIDES), default=list(SIDES))
    parser.add_argument("--one", help=argparse.SUPPRESS)
    parser.add_argument("--seed", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        print("\n" + json.dumps(measure(arguments)))
        return
    os.environ["GLIBC_TUNABLES"] = TUNABLES  # for both sides
    for side in arguments.sides:
        commands = (
            [sys.executable, *sys.argv, "--one", side, "--seed", str(n)] for n in range(arguments.seeds)
        )
        runs = [json.loads(subprocess.check_output(command).splitlines()[-1]) for command in commands]
        for name in (name for name, value in runs[0].items() if value is not None):
            values = [run[name] for run in runs]
            print(
                f"{side:10}{name:16}{statistics.fmean(values):.4g}",
                [float(f"{v:.4g}") for v in values],
                flush=True,
            )


if __name__ == "__main__":
    main()

"""`evaluate --choices` against lm-evaluation-harness: the largest difference, and the time to score.

python benchmarks/choices.py ARC_EASY/test.jsonl --model distilbert/distilgpt2 --rows 200

The file has question, choices and label. The harness gets the best of a few batch sizes.
"""

import argparse
import json
import tempfile
import time
import types
from pathlib import Path

import torch
from lm_eval.models.huggingface import HFLM

import ignite_lm
from ignite_lm.config.groups import ChoicesOptions
from ignite_lm.engine.parallel.ranks import Ranks
from ignite_lm.engine.parallel.single import SingleProcess
from ignite_lm.engine.precision import Precision
from ignite_lm.models.patches.model import apply_patches
from ignite_lm.running.startup import choices


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 32])
    arguments = parser.parse_args()
    lines = arguments.file.read_text("utf-8").splitlines(keepends=True)[: arguments.rows]
    workload, cpu = ignite_lm.load(arguments.model, device="cpu").workload, torch.device("cpu")
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "rows.jsonl")).write_text("".join(lines), "utf-8")
        started = time.perf_counter()
        own = choices.prepare(
            ChoicesOptions(choices=str(file)), workload.config, workload.objective, workload.codec
        )
    apply_patches(workload.objective.model)
    ours = own.likelihoods(SingleProcess(workload.objective, Ranks(cpu)), Precision("fp32", cpu), 16)
    print(f"ignite_lm: {time.perf_counter() - started:.1f} s", flush=True)
    requests = [
        types.SimpleNamespace(args=(f"Question: {row['question']}\nAnswer:", f" {choice}"))
        for row in map(json.loads, lines)
        for choice in row["choices"]
    ]
    for size in arguments.batch_sizes:
        harness, started = (
            HFLM(arguments.model, device="cpu", dtype="float32", batch_size=size),
            time.perf_counter(),
        )
        theirs = [value for value, _ in harness.loglikelihood(requests, disable_tqdm=True)]
        seconds = time.perf_counter() - started
        most = max(abs(one - other) for one, other in zip(sum(ours, []), theirs, strict=True))
        print(
            f"lm-eval, batches of {size}: {seconds:.1f} s; the largest difference is {most:.1e}", flush=True
        )


if __name__ == "__main__":
    main()

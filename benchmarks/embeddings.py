"""`embed` against sentence-transformers, with the same model and settings, each in a process of its own.

python benchmarks/embeddings.py XQUAD/train.jsonl XQUAD/valid.jsonl
python benchmarks/embeddings.py BANKING77_PAIRS/train.jsonl BANKING77_PAIRS/test.jsonl --class-column intent

A row's first two fields are its query and its passage. Neither side is told the classes in training, and
both models are scored by the same few lines here.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from ignite_lm.models.patches.allocator import TUNABLES

_WARM_UP_SHARE = 0.1
Rows = list[dict[str, str]]


def _ours(arguments: argparse.Namespace, rows: Rows, folder: str, times: list[float]) -> Any:
    from ignite.engine import Events

    import ignite_lm

    shared = {name: getattr(arguments, name) for name in ("model", "lr", "batch_size", "max_length", "seed")}
    own = {
        "warmup_steps": 10_000,
        "max_warmup_share": _WARM_UP_SHARE,
        "epochs": 1,
        "dropout": 0.1,
        "freeze_layers": 0,
        "freeze_embeddings": False,
        "eval_first": False,
        "precision": "fp32",
    }
    run = ignite_lm.build("embed", data={"train": rows, "valid": rows[:2]}, run_dir=folder, **shared, **own)
    events = Events.STARTED | Events.ITERATION_COMPLETED
    run.trainer.add_event_handler(events, lambda: times.append(time.perf_counter()))
    run.fit()
    return lambda texts: [row["prediction"] for row in ignite_lm.load(folder).predict(texts)]


def _theirs(arguments: argparse.Namespace, rows: Rows, folder: str, times: list[float]) -> Any:
    import datasets
    import sentence_transformers as st
    import transformers
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            times.append(time.perf_counter())

        on_train_begin = on_step_end

    model = st.SentenceTransformer(arguments.model)
    model.max_seq_length = arguments.max_length
    settings = st.SentenceTransformerTrainingArguments(
        folder,
        learning_rate=arguments.lr,
        per_device_train_batch_size=arguments.batch_size,
        num_train_epochs=1,
        warmup_steps=_WARM_UP_SHARE,
        seed=arguments.seed,
        save_strategy="no",
        report_to=[],
    )
    data, loss = datasets.Dataset.from_list(rows), MultipleNegativesRankingLoss(model)
    st.SentenceTransformerTrainer(model, settings, data, loss=loss, callbacks=[Clock()]).train()
    return lambda texts: model.encode(texts, normalize_embeddings=True)


SIDES = {"ignite_lm": _ours, "sentence-transformers": _theirs}


def measure(arguments: argparse.Namespace) -> dict[str, Any]:
    import numpy as np

    from ignite_lm.engine.handlers.speed import peak_memory_mb
    from ignite_lm.engine.parallel.ranks import choose_device

    train, scored = (list(map(json.loads, path.read_text("utf-8").splitlines())) for path in arguments.files)
    train = train[:: max(1, len(train) // (arguments.rows or len(train)))][: arguments.rows]
    (query, passage, *_), times = train[0], list[float]()
    answers = {row[passage]: row[arguments.class_column or passage] for row in scored}
    with tempfile.TemporaryDirectory() as folder:
        rows = [{"query": row[query], "positive": row[passage]} for row in train]
        encode, memory = (
            SIDES[arguments.one](arguments, rows, folder, times),
            peak_memory_mb(choose_device("auto")),
        )
        similarities = np.array(encode([row[query] for row in scored])) @ np.array(encode(list(answers))).T
    found = np.array(list(answers.values()))[similarities.argmax(1)]
    right = float(np.mean(found == [row[arguments.class_column or passage] for row in scored]))
    return {"first is right": right, "pairs a second": len(train) / (times[-1] - times[0]), "MB": memory}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs=2, type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--class-column")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--max-length", type=int, default=256)
    parser.add_argument("--rows", type=int, help="train on this many, taken from all over the file")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--one", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        print("\n" + json.dumps(measure(arguments)))
        return
    os.environ["GLIBC_TUNABLES"] = TUNABLES  # for both sides
    for side in SIDES:
        found = json.loads(
            subprocess.check_output([sys.executable, *sys.argv, "--one", side]).splitlines()[-1]
        )
        print(f"{side:23}" + ", ".join(f"{name} {value:.4g}" for name, value in found.items()), flush=True)


if __name__ == "__main__":
    main()

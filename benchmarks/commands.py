"""Whole commands against the usual library, for equal work, in CPU seconds on one thread.

python benchmarks/commands.py data --work /tmp/commands

Both sides train every weight for one epoch, with the same model and batch. The other side has fused AdamW,
sorted or grouped batches, our allocator settings, and for inference bf16 weights.
"""

import argparse
import json
import random
import shutil
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from outcome.cells import CELLS, DISTILBERT, MINILM, SMOLLM, Row
from outcome.labelling import has_bf16
from outcomes import HERE, compared, timed, write
from retrieval import RERANKER

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
QUERY = "How is a model made smaller?"
SIZES = {  # 320 rows are 20 updates
    "classify": (320, 2400),
    "tag": (320, 2400),
    "lora": (320,),
    "predict": (100, 4000),
    "vectors": (100, 4000),
    "corpus": (100, 1500),
    "rerank": (320,),
}
EQUAL = "--epochs 1 --batch-size 16 --lr 1e-4 --no-eval-first --freeze-layers 0 --no-freeze-embeddings"


def rows_of(job: str, data: Path) -> list[Row]:
    def read(name: str) -> list[Row]:
        return list(map(json.loads, (data / name).read_text("utf-8").splitlines()))

    if job == "tag":
        return CELLS["wnut-17"].read(data)["train"]
    if job == "corpus":  # so short that neither side cuts or splits them
        return [{"text": " ".join(row["source"])[:700]} for row in read("scitldr/train.jsonl")]
    if job == "rerank":
        rows = read("snips/train.jsonl")
        answers = [row["response"] for row in rows]
        return [
            {"query": row["prompt"], "positive": answers[at], "negatives": answers[at + 1 : at + 5]}
            for at, row in enumerate(rows[:-4])
        ]
    if job == "lora":
        return read("snips/train.jsonl")
    return [
        {"text": row["prompt"], "label": json.loads(row["response"])["intent"]}
        for row in read("snips/train.jsonl")
    ]


def their_reranker(rows: list[Row], folder: Path) -> None:
    from datasets import Dataset
    from sentence_transformers import cross_encoder

    pairs = [
        {"query": row["query"], "passage": text, "label": float(at == 0)}
        for row in rows
        for at, text in enumerate([row["positive"], *row["negatives"]])
    ]
    options = {"bf16": has_bf16(), "use_cpu": True, "optim": "adamw_torch_fused", "report_to": "none"}
    arguments = cross_encoder.CrossEncoderTrainingArguments(
        str(folder / "out"), per_device_train_batch_size=5 * 16, num_train_epochs=1, **options
    )
    config = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}  # as ours has
    model = cross_encoder.CrossEncoder(RERANKER, config_kwargs=config)
    trainer = cross_encoder.CrossEncoderTrainer(model, arguments, Dataset.from_list(pairs))
    trainer.train()
    trainer.save_model()


def theirs(job: str, folder: Path) -> None:
    import torch

    rows = list(map(json.loads, (folder / "train.jsonl").read_text().splitlines()))
    dtype = torch.bfloat16 if has_bf16() else torch.float32
    if job == "vectors":
        from sentence_transformers import SentenceTransformer

        SentenceTransformer(MINILM, model_kwargs={"dtype": dtype}).encode(
            [row["text"] for row in rows], batch_size=64
        )
    elif job == "corpus":
        from sentence_transformers import SentenceTransformer

        model = SentenceTransformer(MINILM, model_kwargs={"dtype": dtype})
        model.similarity(model.encode(QUERY), model.encode([row["text"] for row in rows], batch_size=8))
    elif job == "rerank":
        their_reranker(rows, folder)
    elif job == "predict":
        import transformers

        texts = sorted((row["text"] for row in rows), key=len)
        transformers.pipeline("text-classification", CLASSIFIER, dtype=dtype)(texts, batch_size=64)
    else:
        import peft
        import trl

        from outcome.pairs import chats

        options = {
            "gradient_checkpointing": False,
            "train_sampling_strategy": "group_by_length",
            "report_to": "none",
        }
        options |= {"bf16": has_bf16(), "use_cpu": True, "model_init_kwargs": {"dtype": dtype}}
        arguments = trl.SFTConfig(
            str(folder / "out"),
            per_device_train_batch_size=16,
            num_train_epochs=1,
            optim="adamw_torch_fused",
            **options,
        )
        lora = peft.LoraConfig(r=8, target_modules="all-linear")
        trainer = trl.SFTTrainer(
            SMOLLM, arguments, train_dataset=chats(rows, completion="response"), peft_config=lora
        )
        trainer.train()
        trainer.save_model()


def commands(job: str, folder: Path) -> tuple[list[str], list[str]]:
    ours, other = ["-m", "ignite_lm.run"], ["-m", "commands", str(folder), "--theirs", job]
    if job in ("predict", "vectors"):
        model, output = (CLASSIFIER, "out.csv") if job == "predict" else (MINILM, "out.npy")
        return [
            *ours,
            "predict",
            model,
            "--input",
            f"{folder}/train.jsonl",
            "--output",
            f"{folder}/{output}",
        ], other
    if job == "corpus":
        options = ["--by", "vectors", "--cache-dir", f"{folder}-run-cache"]
        return [*ours, "search", MINILM, QUERY, "--corpus", f"{folder}/train.jsonl", *options], other
    shared = [
        "--data",
        str(folder),
        "--run-dir",
        f"{folder}-run",
        "--cache-dir",
        f"{folder}-run-cache",
        *EQUAL.split(),
    ]
    if job == "rerank":
        return [*ours, job, "--mine-negatives", "0", "--retriever", "none", "--dropout", "0", *shared], other
    if job == "lora":
        return [*ours, "dialogue", "--model", SMOLLM, "--lora-rank", "8", "--no-generate", *shared], other
    settings = json.dumps({"model": DISTILBERT, "epochs": 1, "batch_size": 16, "lr": 1e-4})
    own = [job, "--model", DISTILBERT, "--no-fit-head", "--no-calibrate", *shared]
    return [*ours, *own], ["-m", "outcome.peers", "usual", job, str(folder), settings]


def one_text(texts: list[str]) -> str:
    import torch
    import transformers

    import ignite_lm

    torch.set_num_threads(1)
    sides: dict[str, Any] = {"load().predict": ignite_lm.load(CLASSIFIER).predict}
    for dtype in ("float32", "bfloat16"):
        sides[f"pipeline in {dtype}"] = transformers.pipeline("text-classification", CLASSIFIER, dtype=dtype)

    def seconds(predict: Any, text: str) -> float:
        started = time.process_time()
        predict(text)
        return time.process_time() - started

    medians = {name: statistics.median(seconds(own, text) for text in texts) for name, own in sides.items()}
    return "One text: " + ", ".join(f"{name} {1e3 * median:.1f} ms" for name, median in medians.items())


def one_run(job: str, folder: Path) -> tuple[float, float]:
    for earlier in folder.parent.glob(f"{folder.name}-run*"):
        shutil.rmtree(earlier)
    for earlier in folder.glob("out.*"):
        earlier.unlink()
    sides = zip(commands(job, folder), (HERE.parent, HERE), strict=True)
    ours, other = (timed(command, folder.parent, package)[1]["seconds"] for command, package in sides)
    return ours, other


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=lambda name: Path(name).resolve())
    parser.add_argument("--jobs", nargs="*", choices=list(SIZES), default=list(SIZES))
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--theirs", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.theirs:
        sys.exit(theirs(arguments.theirs, arguments.data))
    print("| Job | Rows | ignite_lm | The other | Times as fast |\n|---|---|---|---|---|")
    for job in arguments.jobs:
        rows = rows_of(job, arguments.data)
        random.Random(0).shuffle(rows)
        for size in SIZES[job]:
            folder = arguments.work / f"{job}-{size}"
            write({"train": rows[2 : size + 2], "valid": rows[:1], "test": rows[1:2]}, folder)
            runs = [one_run(job, folder) for _ in range(arguments.runs)]
            print(f"| {job} | {size:,} | {compared(runs)} |", flush=True)
    if "predict" in arguments.jobs:
        print(one_text([row["text"] for row in rows_of("predict", arguments.data)[:200]]))


if __name__ == "__main__":
    main()

"""What plain Trainer scores with the rows and settings of a `classify` or `tag` command.

python benchmarks/trainer_scores.py classify data/banking77 --epochs 3 --lr 2e-4

Only the rows and the settings are ignite_lm's. Tokens, model, loop and scores are the usual libraries'.
"""

import argparse
import tempfile
from typing import Any

import numpy as np
import transformers
from seqeval.metrics import f1_score

from ignite_lm import workloads
from ignite_lm.data.batches import IGNORE
from ignite_lm.data.labelled.layout import Labelled
from ignite_lm.engine.parallel.ranks import choose_device
from ignite_lm.engine.precision import choose_precision
from ignite_lm.running.build import set_up_only


def encoded(row: Labelled, tokenizer: Any, names: list[str], tags: bool) -> dict[str, Any]:
    if not tags:
        return {"input_ids": tokenizer(*row.texts).input_ids, "labels": names.index(row.labels[0])}
    tokens = tokenizer(list(row.texts), is_split_into_words=True)
    words = tokens.word_ids()
    firsts = (None if word == before else word for word, before in zip(words, [None, *words], strict=False))
    labels = [IGNORE if word is None else names.index(row.labels[word]) for word in firsts]
    return {"input_ids": tokens.input_ids, "labels": labels}


def scores(logits: np.ndarray, labels: np.ndarray, names: list[str], tags: bool) -> dict[str, float]:
    if not tags:
        return {"score": float((logits.argmax(-1) == labels).mean())}
    actual, predicted = (
        [[names[id_] for id_ in row[own != IGNORE]] for row, own in zip(side, labels, strict=True)]
        for side in (labels, logits.argmax(-1))
    )
    return {"score": float(f1_score(actual, predicted))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["classify", "tag"])
    parser.add_argument("data")
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--lr", type=float)
    options = {name: value for name, value in vars(parser.parse_args()).items() if value is not None}
    setup = set_up_only(workloads.find(options.pop("workload")), options)
    workload: Any = setup.workload
    config, tags = workload.config, workload.name == "tag"
    names, tokenizer = list(config.label_names), transformers.AutoTokenizer.from_pretrained(config.model)
    splits = {
        split: [encoded(row, tokenizer, names, tags) for row in rows]
        for split, rows in workload._data(workload.data_source).rows.items()
    }
    transformers.set_seed(config.seed)
    device = choose_device("auto")
    auto = getattr(transformers, f"AutoModelFor{'Token' if tags else 'Sequence'}Classification")
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=config.batch_size,
            num_train_epochs=config.epochs,
            learning_rate=config.lr,
            weight_decay=config.weight_decay,
            warmup_steps=min(config.warmup_steps, int(config.max_warmup_share * setup.plan.updates)),
            train_sampling_strategy="group_by_length",
            eval_strategy="epoch",
            save_strategy="epoch",
            save_only_model=True,
            load_best_model_at_end=True,
            metric_for_best_model="score",
            seed=config.seed,
            bf16=choose_precision("auto", device, "") == "bf16",
            use_cpu=device.type == "cpu",
            report_to="none",
        )
        trainer = transformers.Trainer(
            auto.from_pretrained(config.model, num_labels=len(names)),
            arguments,
            transformers.DataCollatorForTokenClassification(tokenizer) if tags else None,
            splits["train"],
            splits["valid"],
            tokenizer,
            compute_metrics=lambda found: scores(found.predictions, found.label_ids, names, tags),
        )
        trainer.train()
        for split in ("valid", "test"):
            score = trainer.evaluate(splits[split])["eval_score"]
            print(f"{split} {'span F1' if tags else 'accuracy'} {score:.4f}")


if __name__ == "__main__":
    main()

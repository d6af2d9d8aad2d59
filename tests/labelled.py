"""Labelled rows that a tiny model can learn, and runs on them."""

import random
from pathlib import Path

import ignite_lm
import tiny
from ignite_lm import workloads
from ignite_lm.running.build import set_up_only

SMALL = {
    "arch": "bert",
    "embed_dim": 32,
    "num_layers": 1,
    "tokenizer": "train",
    "vocab_size": 320,
    "device": "cpu",
}
SMALL |= {
    "precision": "fp32",
    "dropout": 0.0,
    "lr": 0.01,
    "max_steps": 40,
    "eval_every": 40,
    "log_every": 1,
    "batch_size": 16,
}
COLOURS = ("red", "blue")


def of_the_model(scores):
    """Without what only a run that trains can know."""
    return {name: value for name, value in scores.items() if not name.startswith(("simple_", "temperature"))}


def rows_of(run):
    return run._workload._data(run._workload.data_source).rows


def _options(rows, options):
    data = rows if isinstance(rows, Path) else tiny.write_rows("rows.jsonl", rows)
    own = {
        key: value
        for key, value in SMALL.items()
        if "model" not in options or key not in ("arch", "embed_dim", "num_layers", "tokenizer", "vocab_size")
    }
    every = own | {"data": data, "valid_size": 20} | options
    return {key: value for key, value in every.items() if value is not None}


def build(name, rows, **options):
    return ignite_lm.build(name, **_options(rows, options))


def set_up(name, rows, **options):
    """Start-up alone. The rows are the validation split too, so that none is held out."""
    data = rows if isinstance(rows, Path) else tiny.write_rows("rows.jsonl", rows)
    own = {"valid": data, "valid_size": None} if data.is_file() else {"valid_size": None}
    return set_up_only(workloads.find(name), _options(data, own | options))


def read(name, rows, split="train", **options):
    """Each row's text and labels, as they are trained on."""
    workload = set_up(name, rows, **options).workload
    return [
        (" ".join(row.texts), " ".join(row.labels))
        for row in workload._data(workload.data_source).rows[split]
    ]


def texts(label, count=200):
    rng = random.Random(0)
    words = (
        [rng.choice(COLOURS), *rng.choices(["fox", "old", "man", "sun"], k=rng.randint(1, 6))]
        for _ in range(count)
    )
    return [{"text": " ".join(each), "label": label(each)} for each in words]


def sentences(most=9):
    rng = random.Random(0)
    words = (rng.choices(tiny.WORDS[:8], k=rng.randint(1, most)) for _ in range(200))
    return [
        {"tokens": each, "tags": ["B-colour" if word in COLOURS else "O" for word in each]} for each in words
    ]


ROWS = {"classify": texts(lambda words: words[0]), "tag": sentences()}

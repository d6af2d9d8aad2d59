"""Data and models small enough to train in a blink."""

import json
import math
import random
import signal
from pathlib import Path

import pytest
import torch
from ignite.engine import Events
from safetensors.torch import load_file

import ignite_lm
from ignite_lm import workloads
from ignite_lm.cli import dry_run
from ignite_lm.data.batches import IGNORE
from ignite_lm.data.paired.conversation import Conversation, Turn
from ignite_lm.running.build import set_up_only

ROOT = Path(__file__).parent.parent
WORDS = [
    "red",
    "fox",
    "runs",
    "blue",
    "bird",
    "sings",
    "old",
    "man",
    "walks",
    "tall",
    "tree",
    "falls",
    "cold",
    "rain",
    "comes",
    "warm",
    "sun",
    "shines",
]
WORKLOADS = ["wikitext", "mlm", "electra", "summarize", "seq2seq", "dialogue"]
DATA = {}
_MODEL = {
    "embed_dim": 16,
    "hidden_dim": 32,
    "num_layers": 1,
    "num_heads": 2,
    "max_length": 32,
    "dropout": 0.0,
}
_RUN = {"tokenizer": "train", "vocab_size": 320, "batch_size": 8, "lr": 0.003, "optimizer": "adamw"}
_RUN |= {"precision": "fp32", "device": "cpu", "log_every": 1, "warmup_steps": 2, "eval_first": False}
_PAIRED = {"max_new_tokens": 6, "patience": 0}
_OWN = {
    "wikitext": {"arch": "gpt2"},
    "mlm": {"arch": "bert", "mlm": True},
    "electra": {"arch": "electra"},
    "summarize": {"arch": "gpt2", "separator": " :", **_PAIRED},
    "seq2seq": {"arch": "t5", **_PAIRED},
    "dialogue": {"arch": "gpt2", **_PAIRED},
    "prefer": {"arch": "gpt2", "data": "sample", "max_length": 96, "eval_limit": 6, **_PAIRED},
    "reinforce": {"arch": "gpt2", "samples": 4, "reward": "chrf", **_PAIRED},
    "embed": {"arch": "bert", "data": "sample", "eval_limit": 6},
    "rerank": {"arch": "bert", "data": "sample", "eval_limit": 6, "retriever": "none", "mine_negatives": 2},
    "classify": {"arch": "bert", "data": "sample"},
    "tag": {"arch": "bert", "data": "sample"},
}


def sentence(rng, least=3, most=12):
    return " ".join(rng.choices(WORDS, k=rng.randint(least, most)))


def write_rows(path, rows):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_data(folder):
    rng = random.Random(0)
    DATA.update(text=folder / "text", pairs=folder / "pairs")
    DATA["text"].mkdir()
    for split, lines, pairs in (("train", 150, 37), ("valid", 25, 5), ("test", 20, 4)):
        (DATA["text"] / f"{split}.txt").write_text("".join(sentence(rng) + "\n" for _ in range(lines)))
        sources = [sentence(rng) for _ in range(pairs)]
        rows = [{"source": s, "target": " ".join(s.split()[: rng.randint(1, 4)])} for s in sources]
        write_rows(DATA["pairs"] / f"{split}.jsonl", rows)


def command(name):
    return "wikitext" if name == "mlm" else name


def options(name, **changes):
    data = DATA["text" if name in ("wikitext", "mlm", "electra") else "pairs"]
    values = (
        _MODEL | _RUN | {"data": str(data)} | _OWN[name] | ({} if "epochs" in changes else {"max_steps": 6})
    )
    if changes.keys() & {"model", "weights"}:
        values = {k: v for k, v in values.items() if k not in (*_MODEL, "arch", "tokenizer", "vocab_size")}
    if "tokenizer" in changes:
        values.pop("vocab_size", None)
    return {key: value for key, value in (values | changes).items() if value is not None}


def flags(name, **changes):
    words = [command(name)]
    for key, value in options(name, **changes).items():
        if isinstance(value, bool):
            words.append(f"--{'' if value else 'no-'}{key}")
        else:
            words += [
                word
                for item in (value if isinstance(value, list) else [value])
                for word in (f"--{key}", str(item))
            ]
    return words


def build(name="wikitext", **changes):
    return ignite_lm.build(command(name), **options(name, **changes))


def fit(name="wikitext", **changes):
    run = build(name, **changes)
    run.fit()
    return run


def metrics(folder):
    return json.loads(Path(folder, "metrics.json").read_text())


def numbers(folder):
    return {name: value for name, value in metrics(folder)["valid"].items() if not isinstance(value, str)}


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def history(folder):
    rows = lines(Path(folder, "history.jsonl"))
    return [{key: value for key, value in row.items() if "per_second" not in key} for row in rows]


def curve(folder, name):
    return [row[name] for row in history(folder) if name in row]


def last_weights(folder):
    """Read as the format is documented, and not by the package."""
    newest = max(Path(folder, "checkpoints").glob("step-*"))
    parts = [load_file(path) for path in sorted(newest.glob("part-*"))]
    names = [name for part in parts[:1] for name in part if name.startswith("weights/")]
    joined = {name.removeprefix("weights/"): torch.cat([part[name] for part in parts]) for name in names}
    return load_file(newest / "weights.safetensors") | joined


def snapshot(run):
    return {name: param.detach().clone() for name, param in run.objective.named_parameters()}


def contents(folder):
    return {
        path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"
    }


def assert_same_run(one, other):
    torch.testing.assert_close(last_weights(one), last_weights(other), rtol=0, atol=0)
    assert history(one) == history(other)
    assert metrics(one) | {"speed": None} == metrics(other) | {"speed": None}
    assert (
        Path(one, "best/model.safetensors").read_bytes() == Path(other, "best/model.safetensors").read_bytes()
    )


def at_step(run, step, action):
    run.trainer.add_event_handler(Events.ITERATION_COMPLETED(once=step), lambda: action())


def scripted_scores(run, scores):
    """Add a metric `score`, lower is better, that gives `scores[step]`."""
    from ignite.metrics import MetricsLambda

    metric = MetricsLambda(lambda _: scores[run.trainer.state.iteration], ignite_lm.Sum("examples"))
    run.add_metric("score", metric, better="lower")


def interrupt(run, engine, event, number=signal.SIGTERM):
    engine.add_event_handler(event, lambda: signal.raise_signal(number))
    with pytest.raises(SystemExit) as stop:
        run.fit()
    assert stop.value.code == 128 + number and metrics(run.dir)["status"] == "interrupted"


def turns(*texts):
    return tuple(Turn(("user", "assistant")[at % 2], text) for at, text in enumerate(texts))


LOOKALIKES = "a </s> b <s> [MASK] <mask> <pad> <|endoftext|> [SEP] c"


def pairs(name, *rows):
    return write_rows(name, [{"source": source, "target": target} for source, target in rows])


def scored(workload, example):
    return workload.codec.decode([label for label in example["labels"] if label != IGNORE], special=True)


def interrupted(step, **options):
    run = build(**options)
    at_step(run, step, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        run.fit()


def workload(name="wikitext", **changes):
    """A workload after start-up, with the data sets that start-up built."""
    setup = set_up_only(workloads.find(command(name)), options(name, **changes))
    setup.workload.datasets = setup.datasets
    return setup.workload


def poison(run, steps, value=math.nan):
    def term(inputs, output):
        return output["hidden"].float().sum() * 0 + (value if run.trainer.state.iteration in steps else 0)

    run.add_loss("poison", term)


def chat(*texts):
    """A conversation whose last text is the reply, if their number is even."""
    return Conversation(
        turns(*texts)[: len(texts) - 1 + len(texts) % 2], turns(*texts)[len(texts) - 1 + len(texts) % 2 :]
    )


def shown(name, split="train", **changes):
    """Each example's text with [[brackets]] around what is scored, as --dry-run shows it."""
    found = workload(name, **changes)
    return [dry_run._shown(example, found)[1] for example in found.datasets[split].examples]

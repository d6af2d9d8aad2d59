"""Each cell is a job: a workload, its rows, and the settings with which the usual library does it best."""

import csv
import itertools
import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

Row = dict[str, Any]
Splits = dict[str, list[Row]]
DISTILBERT, MINILM = "distilbert/distilbert-base-uncased", "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
T5, SMOLLM = "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
OUR_ENCODER = "encoder/best"  # in the work folder


class Cell(NamedTuple):
    workload: str
    read: Callable[[Path], Splits]  # train, valid and test
    tried: list[dict[str, Any]]  # the usual library's settings, of which `valid` picks one
    gives_valid: bool = True  # false where a user would have no such file, and only the peers get it
    model: str | None = None  # named on every side
    frozen: str = MINILM
    is_kept_out: bool = False  # of all tuning


def _table(path: Path, text: str, label: str) -> list[Row]:
    with path.open(newline="", encoding="utf-8") as file:
        return [{"text": row[text], "label": row[label].strip()} for row in csv.DictReader(file)]


def _json_lines(path: Path) -> list[Row]:
    return list(map(json.loads, path.read_text("utf-8").splitlines()))


def _sentences(path: Path, word: int, tag: int) -> list[Row]:
    lines = (line.split("\t") for line in path.read_text("utf-8").split("\n"))
    blocks = (list(own) for filled, own in itertools.groupby(lines, lambda cells: bool(cells[0])) if filled)
    if path.suffix == ".conllu":  # without comments and the lines for contractions
        blocks = ([cells for cells in block if cells[0].isdecimal()] for block in blocks)
    return [{"tokens": [c[word] for c in block], "tags": [c[tag] for c in block]} for block in blocks]


def _shuffled(rows: list[Row]) -> list[Row]:
    return random.Random(0).sample(rows, len(rows))


def _banking(per_class: int | None) -> Callable[[Path], Splits]:
    def read(data: Path) -> Splits:
        rows = _shuffled(_table(data / "banking77/train.csv", "text", "category"))
        valid, train = rows[:1000], rows[1000:]
        if per_class:
            by_label = itertools.groupby(
                sorted(train, key=lambda row: row["label"]), lambda row: row["label"]
            )
            train = _shuffled([row for _, own in by_label for row in itertools.islice(own, per_class)])
        else:
            valid, train = rows[:500], rows[500:]
        return {
            "train": train,
            "valid": valid,
            "test": _table(data / "banking77/test.csv", "text", "category"),
        }

    return read


def _emotions(size: int | None) -> Callable[[Path], Splits]:
    def read(data: Path) -> Splits:
        train, valid, test = (_json_lines(data / f"go-emotions/{n}.jsonl") for n in ("train", "dev", "test"))
        return {"train": train[:size], "valid": valid, "test": test}

    return read


def _korean(data: Path) -> Splits:
    rows = _table(data / "korean-chatbot/ChatbotData.csv", "Q", "label")
    rows = _shuffled(list({row["text"]: row for row in rows}.values()))
    return {"train": rows[2500:4500], "valid": rows[:500], "test": rows[500:2500]}


def _wnut(size: int | None) -> Callable[[Path], Splits]:
    def read(data: Path) -> Splits:
        train, valid, test = (_sentences(data / f"wnut-17/{n}.conll", 0, 1) for n in ("train", "dev", "test"))
        return {"train": _shuffled(train)[:size], "valid": valid, "test": test}

    return read


def _parts_of_speech(data: Path) -> Splits:
    train, valid, test = (_sentences(data / f"ud-pud/{n}.conllu", 1, 3) for n in ("train", "dev", "test"))
    return {"train": train, "valid": valid, "test": test}


def _restaurants(size: int) -> Callable[[Path], Splits]:
    def read(data: Path) -> Splits:
        train, other = (
            _table(data / f"e2e/{name}.csv", "mr", "ref") for name in ("devset", "testset_w_refs")
        )
        other = list({row["text"]: row for row in other}.values())
        train, other = (
            [{"prompt": r["text"], "response": r["label"]} for r in _shuffled(own)] for own in (train, other)
        )
        return {"train": train[:size], "valid": other[:100], "test": other[100:400]}

    return read


def _replies(size: int) -> Callable[[Path], Splits]:
    def read(data: Path) -> Splits:
        files = (data / f"sgd-dialogue/{name}.csv" for name in ("Train", "Val", "Test"))
        each = (_shuffled(_table(path, "initiator_message", "reply_message")) for path in files)
        train, valid, test = (
            [{"prompt": row["text"], "response": row["label"]} for row in own] for own in each
        )
        return {"train": train[:size], "valid": valid[:100], "test": test[:300]}

    return read


def _ratings(data: Path) -> Splits:
    train, test = (_shuffled(_json_lines(data / f"nlg-ratings/{name}.jsonl")) for name in ("train", "valid"))
    prompts = list(dict.fromkeys(row["prompt"] for row in train))[:25]
    valid = [row for row in train if row["prompt"] in prompts]
    train = [row for row in train if row["prompt"] not in prompts]
    return {"train": train[:200], "valid": valid[: len(valid) // 5 * 5], "test": test}


def _fitting_replies(data: Path) -> Splits:
    """The reply that was given is preferred to that of another row."""

    def paired(rows: list[Row]) -> list[Row]:
        each = zip(rows, [*rows[1:], rows[0]], strict=True)
        return [
            {"prompt": row["prompt"], "chosen": row["response"], "rejected": other["response"]}
            for row, other in each
        ]

    return {split: paired(rows) for split, rows in _replies(1000)(data).items()}


def _questions(data: Path) -> Splits:
    train, test = (_json_lines(data / f"xquad/{name}.jsonl") for name in ("train", "valid"))
    train, test = ([row | {"class": row["positive"]} for row in own] for own in (train, test))
    passages = list(dict.fromkeys(row["positive"] for row in train))
    valid, train = (
        [row for row in train if row["positive"] in own] for own in (passages[:50], passages[50:])
    )
    return {"train": _shuffled(train)[:200], "valid": valid, "test": test}


def _paraphrases(data: Path) -> Splits:
    each = (_shuffled(_json_lines(data / f"banking77-pairs/{name}.jsonl")) for name in ("train", "test"))
    train, test = (
        [{"query": r["anchor"], "positive": r["positive"], "class": r["intent"]} for r in own] for own in each
    )
    return {"train": train[500:], "valid": train[:500], "test": test}


def _tried(epochs: int, batch_size: int, *rates: float, model: str = DISTILBERT) -> list[dict[str, Any]]:
    return [{"model": model, "epochs": epochs, "batch_size": batch_size, "lr": rate} for rate in rates]


CELLS = {
    "banking77-5": Cell("classify", _banking(5), _tried(12, 16, 2e-4), gives_valid=False),
    "banking77-10": Cell("classify", _banking(10), _tried(8, 16, 2e-4), gives_valid=False),
    "banking77": Cell("classify", _banking(None), _tried(3, 32, 2e-4)),
    "go-emotions-200": Cell("classify", _emotions(200), _tried(6, 16, 5e-5, 1e-4), gives_valid=False),
    "go-emotions": Cell("classify", _emotions(None), _tried(2, 32, 5e-5)),
    "korean-chatbot": Cell(
        "classify",
        _korean,
        _tried(3, 32, 1e-4, model=MULTILINGUAL),
        gives_valid=False,
        frozen=MULTILINGUAL,
        is_kept_out=True,
    ),
    "wnut-17-150": Cell("tag", _wnut(150), _tried(12, 16, 1e-4, 2e-4), gives_valid=False, frozen=DISTILBERT),
    "wnut-17": Cell("tag", _wnut(None), _tried(3, 16, 1e-4), frozen=DISTILBERT),
    "ud-pud": Cell("tag", _parts_of_speech, _tried(8, 16, 2e-4), frozen=DISTILBERT, is_kept_out=True),
    "ud-pud-own": Cell(
        "tag", _parts_of_speech, _tried(10, 16, 1e-3, 2e-3, 4e-3, 8e-3, model=OUR_ENCODER), model=OUR_ENCODER
    ),
    "e2e-200": Cell("seq2seq", _restaurants(200), _tried(8, 16, 1e-3, model=T5), gives_valid=False),
    "e2e-2000": Cell("seq2seq", _restaurants(2000), _tried(2, 16, 1e-3, model=T5), gives_valid=False),
    "sgd-200": Cell("dialogue", _replies(200), _tried(2, 16, 2e-4, model=SMOLLM), gives_valid=False),
    "sgd-1500": Cell("dialogue", _replies(1500), _tried(1, 16, 2e-4, model=SMOLLM), gives_valid=False),
    "nlg-ratings-200": Cell("prefer", _ratings, _tried(1, 16, 5e-5, model=SMOLLM), gives_valid=False),
    "sgd-pairs-1000": Cell("prefer", _fitting_replies, _tried(1, 16, 5e-5, model=SMOLLM), gives_valid=False),
    "xquad-200": Cell("embed", _questions, _tried(2, 32, 5e-5, model=MINILM), gives_valid=False),
    "banking77-pairs": Cell("embed", _paraphrases, _tried(1, 64, 2e-4, model=MINILM), gives_valid=False),
}

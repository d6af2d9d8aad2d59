"""The data sets whose rows are rewritten or sampled. Each function gives its files' texts by their names."""

import csv
import hashlib
import io
import itertools
import json
import random
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

Read = Callable[[str], str]  # a file of the source's repository
Files = dict[str, str]
Row = dict[str, Any]

_CONTACT = re.compile(r"@|\d(?:[ ().-]*\d){6}")  # an address, a handle or a phone number
_INTENTS = (
    "AddToPlaylist BookRestaurant GetWeather PlayMusic RateBook SearchCreativeWork SearchScreeningEvent"
)
_DIALOGUE_FILES = {
    "train": "1 4 7 10 13 16 19 22 25 28 31 34 38 41 44 47 50 59 63 67 87 90 95 98 101 105 108 111 114 119 "
    "122 125",
    "dev": "1 3 5 7 9 11 13 16 20",
    "test": "1 4 7 10 14 18 24 32",
}


def _shuffled(items: Iterable[Any]) -> list[Any]:
    found = list(items)
    random.Random(0).shuffle(found)
    return found


def _json_lines(rows: Iterable[Row]) -> str:
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def _table(text: str) -> Iterator[Row]:
    return csv.DictReader(io.StringIO(text, newline=""))


def wnut(read: Read) -> Files:
    """Handles and addresses are replaced."""
    names = {"train": "wnut17train.conll", "dev": "emerging.dev.conll", "test": "emerging.test.annotated"}
    replacements = {
        r"^@\w[^\t\n]*": "@user",
        r"^(@\t.*\n)(?=\w*[a-z])\w+(?=\tO$)": r"\1user",
        r"^(https?://|www\.)[^\t\n]*": "URL",
        r"^[\w.+-]+@[\w-]+\.[\w.]+(?=\t)": "EMAIL",
        r"^\d{3}-\d{3}-\d{4}(?=\t)": "PHONE",
    }
    files = {}
    for split, name in names.items():
        text = read(name).replace("\r\n", "\n")
        for pattern, replacement in replacements.items():
            text = re.sub(pattern, replacement, text, flags=re.M)
        files[f"{split}.conll"] = text
    return files


def parts_of_speech(read: Read) -> Files:
    """Few sentences train, to measure learning from few labels."""
    sentences = _shuffled(read("en_pud-ud-test.conllu").strip("\n").split("\n\n"))
    splits = {"train": sentences[:200], "dev": sentences[200:500], "test": sentences[500:]}
    return {f"{split}.conllu": "\n\n".join(own) + "\n\n" for split, own in splits.items()}


def emotions(read: Read) -> Files:
    """A sample of the comments that are in one of the four sentiment groups alone."""
    names, files = read("data/group/labels.txt").split(), {}
    for split, size in {"train": 8000, "dev": 1000, "test": 2000}.items():
        lines = (line.split("\t") for line in read(f"data/group/{split}.tsv").strip("\n").split("\n"))
        rows = (
            {"text": text, "label": names[int(labels)]}
            for text, labels, _ in lines
            if labels.isdigit() and not _CONTACT.search(text)
        )
        files[f"{split}.jsonl"] = _json_lines(_shuffled(rows)[:size])
    return files


def _requests(read: Read, name: str) -> list[Row]:
    rows = {}
    for intent in _INTENTS.split():
        for request in json.loads(read(f"2017-06-custom-intent-engines/{intent}/{name.format(intent)}"))[
            intent
        ]:
            text = " ".join("".join(part["text"] for part in request["data"]).split())
            slots = sorted(
                (part["entity"], part["text"].strip()) for part in request["data"] if "entity" in part
            )
            if len(dict(slots)) == len(slots) and not _CONTACT.search(text):
                response = json.dumps({"intent": intent} | dict(slots), ensure_ascii=False)
                rows[text] = {"prompt": text, "response": response}
    return _shuffled(rows.values())


def snips(read: Read) -> Files:
    """A request's intent and slots are one JSON object, so one that has a slot twice is left out."""
    train, test = _requests(read, "train_{}_full.json"), _requests(read, "validate_{}.json")
    splits = {"train": train[300:4300], "valid": train[:300], "test": test}
    return {f"{split}.jsonl": _json_lines(rows) for split, rows in splits.items()}


def questions(read: Read) -> Files:
    """Every fourth article is for validation."""
    splits = defaultdict(list)
    for number, article in enumerate(json.loads(read("xquad.en.json"))["data"]):
        splits["train" if number % 4 else "valid"] += [
            {"query": asked["question"].strip(), "positive": paragraph["context"]}
            for paragraph in article["paragraphs"]
            for asked in paragraph["qas"]
        ]
    return {f"{split}.jsonl": _json_lines(rows) for split, rows in splits.items()}


def paraphrases(read: Read) -> Files:
    """Two questions of one intent. No question is in two pairs."""
    files = {}
    for split in ("train", "test"):
        intents = {row["text"].strip(): row["category"] for row in _table(read(f"banking_data/{split}.csv"))}
        by_intent = defaultdict(list)
        for text in _shuffled(intents):
            by_intent[intents[text]].append(text)
        rows = (
            {"anchor": anchor, "positive": positive, "intent": intent}
            for intent, texts in by_intent.items()
            for anchor, positive in zip(texts[::2], texts[1::2], strict=False)
        )
        files[f"{split}.jsonl"] = _json_lines(_shuffled(rows))
    return files


def ratings(read: Read) -> Files:
    """Two outputs for one input, whose mean ratings differ by at least 0.5."""
    rated: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in _table(read("emnlp_data_medians.csv")):
        if not _CONTACT.search(row["mr"] + " " + row["sys_ref"]):
            scores = (float(row[name]) for name in ("informativeness", "naturalness", "quality"))
            rated[row["mr"]][row["sys_ref"]].extend(scores)
    splits: dict[str, list[Row]] = {"train": [], "valid": []}
    for prompt, outputs in rated.items():
        means = {text: statistics.fmean(scores) for text, scores in outputs.items()}
        split = "train" if int(hashlib.sha256(prompt.encode()).hexdigest(), 16) % 5 else "valid"
        splits[split] += [
            {"prompt": prompt, "chosen": chosen, "rejected": rejected}
            for chosen, rejected in itertools.permutations(means, 2)
            if means[chosen] - means[rejected] >= 0.5
        ]
    return {f"{split}.jsonl": _json_lines(rows) for split, rows in splits.items()}


def _conversations(read: Read, split: str) -> Iterator[list[str]]:
    for number in map(int, _DIALOGUE_FILES[split].split()):
        for dialogue in json.loads(read(f"{split}/dialogues_{number:03}.json")):
            turns = [turn["utterance"] for turn in dialogue["turns"]]
            is_private = any(
                name.startswith(("Banks", "Payment", "Messaging")) for name in dialogue["services"]
            )
            if not is_private and all(turn.strip() and not _CONTACT.search(turn) for turn in turns):
                yield turns


def dialogues(read: Read) -> Files:
    """A row is a user's turn and the reply to it, from whole conversations."""
    files = {}
    for split, name, size in (("train", "Train", 6000), ("dev", "Val", 600), ("test", "Test", 600)):
        rows: list[tuple[str, str]] = []
        for turns in _shuffled(_conversations(read, split)):
            if len(rows) < size:
                rows += zip(turns[::2], turns[1::2], strict=False)
        table = io.StringIO()
        csv.writer(table, lineterminator="\n").writerows([("initiator_message", "reply_message"), *rows])
        files[f"{name}.csv"] = table.getvalue()
    return files

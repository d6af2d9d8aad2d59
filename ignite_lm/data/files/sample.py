"""The built-in sample: real text, made from what Python itself ships."""

import ast
import functools
import hashlib
import io
import itertools
import keyword
import re
import sys
import sysconfig
import tokenize
import warnings
from collections import Counter
from pathlib import Path

from ignite_lm.data.cache import Cache
from ignite_lm.store.atomic import json_line

_TAGS = {
    tokenize.NAME: "B-name",
    tokenize.STRING: "B-constant",
    tokenize.NUMBER: "B-constant",
    tokenize.OP: "O",
}
_PAIRS = {"summaries": (192, 24, 24), "dialogues": (320, 40, 40)}  # train, valid, test


def _write_text(folder: Path) -> None:
    from pydoc_data.topics import topics

    # Topics quote each other, and a repeated paragraph could land on both sides of the split.
    paragraphs = (" ".join(part.split()) for name in sorted(topics) for part in topics[name].split("\n\n"))
    prose = (re.sub(r" ?[-=*~+]{4,}[-=*~+]*", "", paragraph) for paragraph in dict.fromkeys(paragraphs))
    (folder / "train.txt").write_text("".join(f"{line}\n" for line in prose if line), encoding="utf-8")


@functools.cache
def _docstrings() -> list[tuple[str, str, str]]:
    """The name, first sentence and next paragraph of documented functions. Modules are read, not run."""
    found = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        try:
            with tokenize.open(path) as file, warnings.catch_warnings(action="ignore"):
                tree = ast.parse(file.read())
        except (OSError, SyntaxError, ValueError):
            continue
        members = [item for node in tree.body if isinstance(node, ast.ClassDef) for item in node.body]
        for node in [*tree.body, *members]:
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and not node.name.startswith("_"):
                parts = [" ".join(part.split()) for part in (ast.get_docstring(node) or "").split("\n\n")]
                if len(parts) > 1 and re.fullmatch(r"[A-Z].{20,90}\.", parts[0]):
                    found.append((f"{path.stem}.{node.name}", parts[0], parts[1]))
    return found


def _write_pairs(folder: Path, genre: str) -> None:
    if genre == "summaries":
        found = {head: body for _, head, body in _docstrings() if re.fullmatch(r"[A-Z].{80,260}\.", body)}
    else:
        found = {head: f"What does {name} do?" for name, head, _ in _docstrings()}
    rows = sorted(
        {source: target for target, source in found.items()}.items(),
        key=lambda row: hashlib.sha256(row[0].encode()).digest(),
    )
    for split, size in zip(("test", "valid", "train"), reversed(_PAIRS[genre]), strict=True):
        text = "".join(json_line({"source": source, "target": target}) for source, target in rows[:size])
        (folder / f"{split}.jsonl").write_text(text, encoding="utf-8")
        rows = rows[size:]


def _write_preferences(folder: Path) -> None:
    """A function's own description is chosen, and the next one's is rejected."""
    found = {f"What does {name} do?": head for name, head, _ in _docstrings()}
    asked = sorted(found, key=lambda text: hashlib.sha256(text.encode()).digest())[:240]
    rows = (
        {"prompt": prompt, "chosen": found[prompt], "rejected": found[other]}
        for prompt, other in itertools.pairwise(asked)
        if found[prompt] != found[other]
    )
    _write_splits(folder, list(rows), 32)


def _write_search(folder: Path) -> None:
    """A docstring's first sentence is the query for its next paragraph."""
    found = {head: body for _, head, body in _docstrings() if re.fullmatch(r"[A-Z].{60,260}\.", body)}
    asked = sorted(found, key=lambda text: hashlib.sha256(text.encode()).digest())[:320]
    _write_splits(folder, [{"query": head, "positive": found[head]} for head in asked], 48)


def _write_splits(folder: Path, rows: list[dict[str, str]], held: int) -> None:
    for split, own in (("test", rows[:held]), ("valid", rows[held : 2 * held]), ("train", rows[2 * held :])):
        (folder / f"{split}.jsonl").write_text("".join(map(json_line, own)), encoding="utf-8")


def _write_labels(folder: Path) -> None:
    """Which of the best-documented modules a docstring is from."""
    rows = {f"{head} {body}"[:200]: name.split(".")[0] for name, head, body in _docstrings()}
    largest = dict(Counter(rows.values()).most_common(8))
    lines = (json_line({"text": text, "label": module}) for text, module in rows.items() if module in largest)
    (folder / "train.jsonl").write_text("".join(lines), encoding="utf-8")


def _write_tags(folder: Path) -> None:
    """Lines of code, with the tags that Python's own tokenizer gives their words."""
    source = Path(sysconfig.get_path("stdlib"), "argparse.py").read_bytes()
    tokens = [
        t
        for t in tokenize.tokenize(io.BytesIO(source).readline)
        if t.type in _TAGS and " " not in t.string.replace("\n", " ")
    ]
    lines = {}
    for _, line in itertools.groupby(tokens, lambda token: token.start[0]):
        pairs = [(t.string, "B-keyword" if keyword.iskeyword(t.string) else _TAGS[t.type]) for t in line]
        lines[json_line({"words": [word for word, _ in pairs], "tags": [tag for _, tag in pairs]})] = len(
            pairs
        )
    (folder / "train.jsonl").write_text(
        "".join([line for line, n in lines.items() if n > 4][:400]), encoding="utf-8"
    )


def sample_files(genre: str, cache: Cache) -> dict[str, list[Path]]:
    """`genre` is text, summaries, dialogues, preferences, search, labels or tags."""

    def build(folder: Path) -> None:
        writers = {"text": _write_text, "labels": _write_labels, "tags": _write_tags}
        writers |= {"preferences": _write_preferences, "search": _write_search}
        writers[genre](folder) if genre in writers else _write_pairs(folder, genre)

    folder = cache.entry("sample", (genre, sys.version), build)
    return {path.stem: [path] for path in folder.iterdir() if path.suffix in (".txt", ".jsonl")}

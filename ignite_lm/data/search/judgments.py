"""Queries, passages and judgments that are joined by id: BEIR's folder, and LlamaIndex's file."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ignite_lm.data.files import json_records, records, text_encoding
from ignite_lm.data.files.columns import Table
from ignite_lm.data.files.records import Reading
from ignite_lm.data.labelled.names import number
from ignite_lm.data.paired.conversation import trimmed
from ignite_lm.errors import InputError

_PARTS = ("queries", "corpus", "relevant_docs")


class Judged(NamedTuple):
    path: Path
    queries: dict[str, str]  # texts by their ids
    corpus: dict[str, str]
    relevant: dict[str, list[str]]

    def rows(self) -> Iterator[dict[str, Any]]:
        for query, passages in self.relevant.items():
            lacking = [f"the query {query}"] * (query not in self.queries)
            lacking += [f"the passage {own}" for own in passages if own not in self.corpus]
            if lacking:
                raise InputError(f"{self.path} judges {lacking[0]}, which has no text. Add it, or drop that.")
            positives = [self.corpus[own] for own in passages]
            yield {"query_id": query, "query": self.queries[query], "positive": positives}


def _by_id(path: Path, reading: Reading) -> dict[str, str]:
    table = Table(path, reading)
    if not ((key := table.find("_id", "id")) and table.find("text")):
        raise InputError(f"{path} needs the fields _id and text, to be joined with qrels/. Rename its own.")
    return {
        str(row.get(key)): trimmed(row.text([row.get("title"), row.get("text")], "text")) for row in table
    }


def _of_folder(path: Path, texts: list[Path], reading: Reading) -> Judged:
    table, relevant = Table(path, reading, ("query-id", "corpus-id", "score")), dict[str, list[str]]()
    if not all(map(table.find, ("query-id", "corpus-id"))):
        raise InputError(f"{path} needs the header query-id, corpus-id and score. Add that line.")
    for row in table:
        score = number(str(row.get("score"))) if row.has("score") else 1
        if score is None:
            raise InputError(f"{row.place}: the score is {row.get('score')!r}. Write a number.")
        if score > 0:
            relevant.setdefault(str(row.get("query-id")), []).append(str(row.get("corpus-id")))
    if not relevant:
        raise InputError(f"{path} has no score above 0, so no query has an answer. Check its last column.")
    queries, corpus = (_by_id(own, Reading(reading.encoding)) for own in texts)
    return Judged(path, queries, corpus, relevant)


def _of_file(path: Path, reading: Reading) -> Judged:
    queries, corpus, relevant = map(json_records.whole(path, reading.encoding).get, _PARTS)
    if not (
        isinstance(queries, dict)
        and isinstance(corpus, dict)
        and isinstance(relevant, dict)
        and all(isinstance(text, str) for text in (*queries.values(), *corpus.values()))
        and all(isinstance(own, list) for own in relevant.values())
    ):
        raise InputError(
            f"{path} needs `queries` and `corpus` with a text for each id, and `relevant_docs` with a list "
            "of ids for each query. Mend it."
        )
    corpus = {key: trimmed(text) for key, text in corpus.items()}
    return Judged(path, queries, corpus, {key: list(map(str, own)) for key, own in relevant.items()})


def corpus(path: Path, reading: Reading) -> list[str]:
    """Of BEIR's corpus.jsonl, or of LlamaIndex's file."""
    if path.name == records.JUDGED_TEXTS[1] and path.with_name("qrels").is_dir():
        return list(_by_id(path, Reading(reading.encoding)).values())
    return list(judged.corpus.values()) if (judged := read(path, reading)) else []


def read(path: Path, reading: Reading) -> Judged | None:
    """None for any other file."""
    if texts := records.judged_texts(path):
        return _of_folder(path, texts, reading)
    if text_encoding.suffix(path) != ".json":
        return None
    start = "".join(text_encoding.head(text_encoding.pieces(path, reading.encoding, 200), 5, len))
    return _of_file(path, reading) if re.match(rf'\s*{{\s*"({"|".join(_PARTS)})"\s*:\s*{{', start) else None

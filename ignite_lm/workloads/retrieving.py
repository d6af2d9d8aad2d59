"""What `embed` and `rerank` share: rows of queries and passages, their corpus, and a search among them."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ignite_lm.config.option import Values
from ignite_lm.config.schema import PassagesConfig
from ignite_lm.data import sampling
from ignite_lm.data.batches import Example
from ignite_lm.data.cache import digest
from ignite_lm.data.files import records
from ignite_lm.data.files.records import Reading
from ignite_lm.data.rows import Rows, read_splits
from ignite_lm.data.search import judgments
from ignite_lm.data.search.collection import Collection
from ignite_lm.data.search.examples import About
from ignite_lm.data.search.layouts import PASSAGES, Passages
from ignite_lm.data.source import Source
from ignite_lm.data.stored import key_of
from ignite_lm.engine import mining
from ignite_lm.engine.metrics import retrieval
from ignite_lm.engine.metrics.embeddings import OF_PAIRS
from ignite_lm.engine.metrics.ranking import Retriever
from ignite_lm.errors import InputError
from ignite_lm.models import sentence_modules
from ignite_lm.workloads.base import Prepared, Workload
from ignite_lm.workloads.queries import Texts

_WORDS_ALONE = "none"
_MINED_TOGETHER = 50_000  # rows, and passages of a corpus. With more, the time would grow with their square
P = TypeVar("P", bound=PassagesConfig)


def _has_scores(source: Source) -> bool:
    """Whether the data is pairs with a similarity score."""
    splits = (rows for part in source.each for rows in part.read(read_splits, PASSAGES).rows.values())
    kinds = {"score" in file.account["columns"] for rows in splits for file in rows.files}
    if len(kinds) > 1:
        raise InputError(
            "Some of the data is pairs with a score, and some is not. Train on one kind, and score the other "
            "with `evaluate RUN --test`."
        )
    return True in kinds


def _check(rows: Sequence[Passages], split: str) -> None:
    """Refuse rows that cannot be compared."""
    first, seen = rows[0], dict[Any, str]()
    if first.score is not None and len(rows) > 1 and all(row.score == first.score for row in rows):
        raise InputError(
            f"All the pairs of the {split} split have the same score, so none is more similar than "
            "another. Add --score-column none to use them as queries with their passages."
        )
    if split == "train" and all(not row.positives and row.group == first.group for row in rows):
        raise InputError(
            "All the texts have one class, so none can be told from another. Check --class-column."
        )
    has_answers = (row.positives or seen.setdefault(row.group, row.query) != row.query for row in rows)
    if split != "train" and not any(has_answers):
        raise InputError(
            f"No class has two texts in the {split} split, so there is nothing to find. "
            "Raise --valid-size, give it more rows, or check --class-column."
        )


def _corpus_of(source: Source, path: Path) -> list[str]:
    return list(filter(None, judgments.corpus(path, Reading.of(source.config))))


def _more_passages(source: Source, rows: Rows, known: Iterable[Passages]) -> list[Passages]:
    """Those of the rows' corpus, where they have one, that the `known` rows lack."""
    paths = ([file.path, *records.judged_texts(file.path)][-1] for file in rows.files)
    corpus = dict.fromkeys(text for path in paths for text in source.read(_corpus_of, path))
    for row in known if corpus else ():
        for text in row.texts:
            corpus.pop(text, None)
    return list(map(Passages.alone, corpus))


class Retrieving(Workload[P]):
    best_metric = "ndcg_at_10"
    scores_by_training_data = continues_text = False
    _sample, _reader = "search", PASSAGES
    _mine = staticmethod(mining.negatives)

    @classmethod
    def tokenizer_texts(cls, source: Source) -> Iterable[str]:
        rows = source.read(read_splits, PASSAGES).rows["train"]
        return (text for row in rows for text in (row.query, *row.texts))

    @classmethod
    def sample_texts(cls, source: Source) -> Iterable[Texts]:
        for rows in source.read(read_splits, PASSAGES).rows.values():
            for row in sampling.limited(rows, sampling.TRIED):
                yield from cls._read_together(row)

    @staticmethod
    def _read_together(row: Passages) -> Iterable[Texts]:
        return (Texts([text]) for text in (row.query, *row.texts))

    @classmethod
    def divide(cls, source: Source) -> None:
        source.read(read_splits, PASSAGES)

    @classmethod
    def configure_tokenizer(cls, tokenizer: Any, config: P) -> None:
        tokenizer.pad_token, tokenizer.padding_side = tokenizer.pad_token or tokenizer.eos_token, "right"

    @classmethod
    def _first_settings(cls, config: P, source: Source) -> Values:
        """At the first start of a run that trains."""
        has_scores, asked = _has_scores(source), config.best_metric or ""
        if asked.startswith(retrieval.SCORES if has_scores else OF_PAIRS):
            raise InputError(f"--best-metric {asked} is no score of this kind of data. Drop it.")
        if has_scores and config.mine_negatives and "mine_negatives" in config.chosen:
            raise InputError("Pairs with a score have no negatives. Drop --mine-negatives.")
        found: Values = {"best_metric": asked or ("spearman" if has_scores else cls.best_metric)}
        if has_scores:
            return found | {"mine_negatives": 0}
        if config.retrieves and not config.retriever:
            can_search = config.model and not config.random_init and sentence_modules.is_listed(config.model)
            found["retriever"] = config.model if can_search else _WORDS_ALONE
        return found

    # The search.

    @cached_property
    def _retriever(self) -> Retriever | None:
        name = self.config.retriever
        if not name or name == _WORDS_ALONE:
            return None
        retriever, known = self.open_retriever(name), dict[tuple[str, str], np.ndarray]()

        def embed(texts: Sequence[str], prompt: str) -> np.ndarray:
            """Each split searches the same corpus."""
            if new := [text for text in texts if (prompt, text) not in known]:
                known.update(zip(((prompt, text) for text in new), retriever.embed(new, prompt), strict=True))
            return np.stack([known[prompt, text] for text in texts])

        return retriever._replace(embed=embed)

    def _searched(
        self,
        collection: Collection,
        search: Callable[[Collection, Retriever | None, int], np.ndarray],
        count: int,
    ) -> dict[str, list[str]]:
        """Each query's passages. The run keeps them, as another machine may order close ones otherwise."""
        job, cache = digest(search.__name__, count, collection.identity), self.data_source.cache

        def write(folder: Path) -> None:
            np.save(folder / "found", search(collection, self._retriever, count))

        if job not in self.kept and collection.queries:
            entry = cache.entry("vectors", (job, self._retriever and self._retriever[1:]), write)
            self.kept[job] = np.load(entry / "found.npy")
        each = zip(collection.queries, self.kept.get(job, ()), strict=True)
        return {query.text: [collection.passages[at] for at in own if at >= 0] for query, own in each}

    def _with_negatives(self, source: Source, whole: Rows, rows: list[Passages]) -> list[Passages]:
        """From the passages of these rows, and those of their corpus that no scored row has."""
        splits = (each.read(read_splits, PASSAGES).rows for each in source.mixed_with())
        scored = (row for own in splits for split in own if split != "train" for row in own[split])
        more = _more_passages(source, whole, itertools.chain(rows, scored))
        parts: list[list[Passages]] = [[] for _ in range(0, len(rows), _MINED_TOGETHER)]
        for row in rows:  # a query's rows stay together, so that all its answers are known
            parts[key_of(row.query) % len(parts)].append(row)
        mined: dict[str, list[str]] = {}
        for part in parts:
            collection = Collection([*part, *sampling.limited(more, _MINED_TOGETHER)])
            mined |= self._searched(collection, self._mine, self.config.mine_negatives)
        added = (mined.get(row.query, []) for row in rows)
        return [
            row._replace(texts=[*row.texts, *own], are_right=[*row.are_right, *[False] * len(own)])
            for row, own in zip(rows, added, strict=True)
        ]

    # The examples.

    def _examples(self, split: str, rows: Sequence[Passages], key: Any) -> tuple[Sequence[Example], int]:
        """With how many rows are cut. `key` holds all that decides the rows."""
        raise NotImplementedError

    def prepare_source(self, source: Source) -> Prepared:
        data, found, accounts = source.read(read_splits, PASSAGES), {}, {}
        _has_scores(source)
        for split, whole in data.rows.items():
            limit = self._limit_of(split)
            rows, key = sampling.limited(whole, limit), [whole.identity, limit]
            _check(rows, split)
            if split == "train" and self.config.mine_negatives and self.config.trains:
                rows = self._with_negatives(source, whole, list(rows))
                key.append(digest([list(map(key_of, row.texts)) for row in rows]))
            elif split != "train" and (more := _more_passages(source, whole, rows)):
                rows = [*rows, *sampling.limited(more, limit)]
            found[split], cut = self._examples(split, rows, key)
            accounts[split] = data.accounts[split] | {"cut": cut}
        vars(self).pop("_retriever", None)  # whose memory training needs
        return Prepared(found, accounts)

    def _search_line(self) -> dict[str, str]:
        name, count = self.config.retriever, self.config.mine_negatives
        by = "BM25" if name in (None, _WORDS_ALONE) else f"a search with {name}"
        return (
            {"Negatives": f"up to {count} for each query, found by {by}"}
            if count and self.config.trains
            else {}
        )

    def _roles(self, about: About) -> list[str]:
        return ["positive", *["negative"] * len(about.passages)]

    def shown_parts(self, example: Example) -> list[tuple[str, Example]]:
        texts = np.split(example["input_ids"], np.cumsum(example["sizes"]))[:-1]
        names = ["query", *self._roles(example["about"])]
        if (score := example["about"].score) is not None:
            names = ["text", f"with {score:g}"]
        return [(name, {"input_ids": ids}) for name, ids in zip(names, texts, strict=False)]

    def takes_decoding(self) -> bool:
        return False

    def validation_texts(self, examples: Sequence[Example]) -> Iterable[str]:
        return (text for example in examples for text in example["about"].shown["texts"])

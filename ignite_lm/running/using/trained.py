"""A trained model in use: queries in, and one prediction out for each."""

import contextlib
import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from ignite_lm import console
from ignite_lm.config.option import flag
from ignite_lm.data.files.columns import Input
from ignite_lm.data.files.json_records import typed
from ignite_lm.data.files.records import Reading
from ignite_lm.data.files.writing import beside
from ignite_lm.engine.acceleration import set_to_work
from ignite_lm.engine.metrics.ranking import Retriever
from ignite_lm.engine.parallel.ranks import Ranks, choose_device
from ignite_lm.engine.precision import Precision, is_bf16
from ignite_lm.errors import InputError, RunError
from ignite_lm.models.classifier import own_labels
from ignite_lm.models.decoding.settings import Decoding
from ignite_lm.models.loading import read_architecture
from ignite_lm.models.patches import global_state
from ignite_lm.models.patches.probe import probing
from ignite_lm.running.model.assembly import Use
from ignite_lm.running.using import python_rows
from ignite_lm.running.using.index import Hit
from ignite_lm.running.using.opening import open_any, run_of
from ignite_lm.running.using.searching import Search, retriever_of
from ignite_lm.store.folder import RunFolder
from ignite_lm.workloads.base import Workload
from ignite_lm.workloads.in_use import MANY
from ignite_lm.workloads.queries import Cut, Query, Wanted

T = TypeVar("T")
_Work = Callable[[list[Query], Decoding], list[T]]


class _NotFinite(Exception): ...


@contextlib.contextmanager
def _checking_finite(model: Any) -> Iterator[None]:
    """A logit of minus infinity only rules its token out. Only the end waits for the device."""
    largest: list[torch.Tensor] = []

    def note(module: Any, inputs: Any, output: Any) -> None:
        values = output[0] if isinstance(output, tuple | dict) else output
        if isinstance(values, torch.Tensor) and values.numel():
            largest.append(values.amax().float())

    try:
        with model.register_forward_hook(note):
            yield
    finally:  # the fault may have led to an error of another kind
        if largest and not float(torch.stack(largest).amax()) < torch.inf:
            raise _NotFinite


class Prediction(NamedTuple):
    query: Query
    outputs: list[str]  # several with --num-return-sequences


class Trained:
    """Made by `load`."""

    def __init__(
        self,
        workload: Workload,
        folder: RunFolder | None,
        device: str,
        precision: str | None,
        batch_size: int | None = None,
    ) -> None:
        self._batch_size = batch_size or workload.queries_at_once()
        self.workload, self.config, self._folder = workload, workload.config, folder
        self.dir = folder and folder.path
        self.model = workload.objective.model
        self.tokenizer = workload.tokenizer
        self._rerankers: dict[Any, Trained] = {}  # the last one that a search named
        config = replace(self.config, precision=precision or self.config.precision)
        self._precision = set_to_work(workload.objective, config, Ranks(choose_device(device)))[1]

    @property
    def metrics(self) -> dict[str, Any]:
        """What the run's metrics.json holds."""
        return self._folder.result() if self._folder else {}

    @property
    def history(self) -> list[dict[str, Any]]:
        """The rows of the run's history.jsonl, which `pandas.DataFrame` takes as they are."""
        return self._folder.rows() if self._folder else []

    def generate(self, texts: Any, **decoding: Any) -> list[str]:
        """What the `generate` command would answer."""
        return [
            str(text)
            for each in self.answer(self._queries(texts, None, None), Decoding.of(decoding))
            for text in each.outputs
        ]

    def predict(
        self,
        rows: Any,
        threshold: float | None = None,
        source: str | None = None,
        second_source: str | None = None,
        prompt_name: str | None = None,
        dims: int | None = None,
        **decoding: Any,
    ) -> list[dict[str, Any]]:
        """For each row, what the `predict` command would write."""
        queries, wanted = self._queries(rows, source, second_source), Wanted(threshold, prompt_name, dims)
        return list(self.predictions(queries, Decoding.of(decoding), wanted))

    def search(
        self,
        queries: Any,
        corpus: Any,
        top_k: int = 5,
        by: str | None = None,
        reranker: "str | Path | Trained | None" = None,
        source: str | None = None,
        corpus_column: str | None = None,
        corpus_encoding: str | None = None,
        corpus_sheet: str | None = None,
        corpus_no_header: bool = False,
    ) -> list[dict[str, Any]]:
        """For each query, what the `search` command would write. `corpus` is a path, or rows or texts."""
        is_path = isinstance(corpus, str | os.PathLike)
        reading = Reading(corpus_encoding, corpus_no_header, corpus_sheet)
        rows = None if is_path else python_rows.as_dicts(corpus, "corpus")
        given = Input(Path(corpus if is_path else "corpus").expanduser(), reading, rows, source=corpus_column)
        found = self.found(self._queries(queries, source, None), given, top_k, by, reranker)
        return list(itertools.starmap(row_of_hits, found))

    def found(
        self, queries: Iterable[Query], corpus: Input, count: int, by: str | None, reranker: Any = None
    ) -> Iterator[tuple[Query, list[Hit]]]:
        return self._search(queries, corpus, count, by, reranker and self._reranker(reranker).relevance)

    @cached_property
    def _search(self) -> Search:
        return Search(self.workload, lambda: self.retriever)

    @property
    def retriever(self) -> Retriever:
        return retriever_of(
            self.workload, self._embedded, self._precision.name, self.metrics.get("valid") or {}
        )

    def _reranker(self, named: "str | Path | Trained") -> "Trained":
        if isinstance(named, Trained):
            return named
        if not isinstance(named, str | os.PathLike):
            raise InputError(
                f"A reranker is a name, a path or what `load` gives, not a {type(named).__name__}."
            )
        if named not in self._rerankers:
            # By itself, a cross-encoder would be opened as a classifier.
            has_head = not run_of(Path(named).expanduser()) and own_labels(
                read_architecture(str(named)), None
            )
            settings = (self.model.device.type, self._precision.name)
            found = load(named, "rerank" if has_head else None, *settings, cache_dir=self.config.cache_dir)
            self._rerankers = {named: found}
        return self._rerankers[named]

    def _embedded(self, texts: Sequence[str], prompt: str) -> np.ndarray:
        vectors = self.workload.searcher().vectors
        return self._in_batches(lambda batch: vectors(batch, prompt), texts, list(map(len, texts)))

    def relevance(self, pairs: Sequence[Sequence[str]]) -> np.ndarray:
        return self._in_batches(self.workload.relevance, pairs, [sum(map(len, pair)) for pair in pairs])

    def _in_batches(
        self, compute: Callable[[list[Any]], torch.Tensor], items: Sequence[Any], sizes: list[int]
    ) -> np.ndarray:
        """Items of like size go together."""

        def work(batch: list[Any], decoding: Decoding) -> list[np.ndarray]:
            return [compute(batch).cpu().numpy()]

        order = np.argsort(np.negative(sizes), kind="stable")
        batches = np.array_split(order, -(-len(order) // self._batch_size))
        found = [self._finite(work, [items[at] for at in batch], Decoding())[0] for batch in batches]
        return np.concatenate(found)[order.argsort()]

    def _queries(self, rows: Any, source: str | None, second_source: str | None) -> Iterator[Query]:
        given = Input(Path("rows"), Reading(), blanks=True, source=source, second_source=second_source)
        if isinstance(rows, os.PathLike):
            typed_rows = self.read(given._replace(path=Path(rows), reading=self.reading()))
            return (query._replace(fields=typed(dict(query.fields))) for query in typed_rows)
        return python_rows.queries(self.workload, rows, given)

    def reading(
        self, encoding: str | None = None, no_header: bool | None = None, sheet: str | None = None
    ) -> Reading:
        return Reading(
            encoding, self.config.no_header if no_header is None else no_header, sheet or self.config.sheet
        )

    def read(self, given: Input) -> Iterator[Query]:
        if not given.path.is_file():
            raise InputError(
                f"--input {given.path} is not a file. Check its path, or pipe lines to standard input."
            )
        return self.workload.file_queries(given)

    def answer(
        self, queries: Iterable[Query], decoding: Decoding, total: int | None = None
    ) -> Iterator[Prediction]:
        """An empty query gets empty outputs."""
        decoding = self._usable(decoding)

        def work(batch: list[Query], decoding: Decoding) -> list[list[str]]:
            texts = self.workload.answer_queries(batch, decoding)
            each = len(texts) // len(batch)
            return [texts[at : at + each] for at in range(0, len(texts), each)]

        cut = 0
        for query, outputs in self._stream(queries, work, decoding, total):
            cut += sum(isinstance(text, Cut) for text in outputs or ())
            yield Prediction(query, outputs or [""] * (decoding.num_return_sequences or 1))
        _say_cut(cut)

    def form(self, decoding: Decoding, wanted: Wanted) -> dict[str, Any]:
        if (threshold := wanted.threshold) is not None and not (
            isinstance(threshold, int | float) and 0 <= threshold <= 1
        ):
            raise InputError(f"--threshold is a probability from 0 to 1, not {threshold!r}.")
        if not (
            self.workload.takes_decoding()
            or decoding.top_k is None
            or (type(decoding.top_k) is int and decoding.top_k)
        ):
            raise InputError(f"--top-k must be a whole number above 0, not {decoding.top_k!r}.")
        return self.workload.prediction_form(decoding, wanted)

    def predictions(
        self, queries: Iterable[Query], decoding: Decoding, wanted: Wanted, total: int | None = None
    ) -> Iterator[dict[str, Any]]:
        """A row for each query. An empty one has null in the fields of its prediction."""
        empty, decoding = dict.fromkeys(self.form(decoding, wanted)), self._usable(decoding, but="top_k")
        unsure = cut = 0

        def work(batch: list[Query], decoding: Decoding) -> list[dict[str, Any]]:
            return self.workload.predict_queries(batch, decoding, wanted)

        for query, found in self._stream(queries, work, decoding, total):
            unsure += bool(found and found["prediction"] is None)
            cut += bool(found and found.get("cut"))
            yield row_of(query, found or empty)
        _say_cut(cut)
        if unsure:
            console.status(
                f"--threshold {wanted.threshold:g} leaves {unsure:,} of the rows with no prediction."
            )

    def _stream(
        self,
        queries: Iterable[Query],
        work: _Work[T],
        decoding: Decoding,
        total: int | None,
    ) -> Iterator[tuple[Query, T | None]]:
        """In order, with only some batches in memory. Among those, queries of like length go together."""
        size, counts = self._batch_size, Counter[str]()
        decoding = decoding.seeded() if self.workload.takes_decoding() else decoding

        def answered(chunk: list[Query]) -> Iterator[tuple[Query, T | None]]:
            filled = [at for at, query in enumerate(chunk) if query.text.strip()]
            filled.sort(key=lambda at: -len(chunk[at].text))
            found: dict[int, T] = {}
            for start in range(0, len(filled), size):
                places = filled[start : start + size]
                own = replace(decoding, rows=[counts["done"] + at for at in places])
                found.update(zip(places, self._finite(work, [chunk[at] for at in places], own), strict=True))
            with console.quiet_libraries():
                counts["cut"] += sum(self.workload.cuts(chunk[at], decoding) for at in filled)
            counts.update(done=len(chunk), empty=len(chunk) - len(filled))
            return ((query, found.get(at)) for at, query in enumerate(chunk))

        each = iter(queries)
        chunks = iter(lambda: list(itertools.islice(each, size * max(1, MANY // size))), [])
        rows = itertools.chain.from_iterable(map(answered, chunks))
        # A bar would draw over what a streamer prints.
        yield from rows if decoding.streamer else console.watched("Predicting", rows, total, "row")
        cut, done, empty = counts["cut"], counts["done"], counts["empty"]
        if cut:
            console.notice(
                f"To fit --max-length {self.workload.max_length}, {cut:,} of {done:,} texts were cut. "
                "Raise it, if the model takes more."
            )
        if empty:
            console.status(f"{empty:,} of {done:,} rows lack a text, and have no prediction.")

    def _finite(self, work: _Work[T], batch: list[Any], decoding: Decoding) -> list[T]:
        """A model that overflows in fp16 goes on in fp32."""
        try:
            with self.in_use(), _checking_finite(self.model):
                return work(batch, decoding)
        except _NotFinite:
            if (name := self._precision.name) != "fp16":
                raise RunError(
                    f"The model's outputs are not finite in {name}. Has its training diverged?"
                ) from None
        self._precision = Precision("fp32", self.model.device)
        return self._finite(work, batch, decoding)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with (
            console.quiet_libraries(),
            probing(self.workload.objective),
            self._precision.backend_settings(),
            self._precision.autocast(),
        ):
            yield

    def _usable(self, decoding: Decoding, but: str | None = None) -> Decoding:
        if self.workload.takes_decoding():
            return decoding
        if given := [flag(name) for name in decoding.given() if name != but]:
            verb = "has" if len(given) == 1 else "have"
            console.notice(f"{console.some(given, 12)} {verb} no effect on a model that generates no text.")
        return Decoding(top_k=decoding.top_k if but == "top_k" else None)


def _say_cut(outputs: int) -> None:
    if outputs:
        console.notice(f"{outputs:,} of the outputs stop at --max-new-tokens, before their end. Raise it.")


def row_of(query: Query, prediction: dict[str, Any]) -> dict[str, Any]:
    return beside(query.fields or {"text": query.text}, prediction)


def row_of_hits(query: Query, hits: list[Hit]) -> dict[str, Any]:
    return row_of(query, {"hits": [hit.row() for hit in hits]})


def load(
    path: str | Path, workload: Any = None, device: str = "auto", precision: str | None = None, **changes: Any
) -> Trained:
    """A run's best model with its history. `path` may also be a checkpoint, a model's folder or a hub name.

    `workload` names a workload of your own, and `changes` are settings such as `system` or `prefix`.
    """
    changes = {name: value for name, value in changes.items() if value is not None}
    with console.quiet_libraries(), global_state.preserved(torch.device("cpu")):
        use = Use(is_bf16(precision or "auto", choose_device(device)), only_answers=True)
        return Trained(
            *open_any(path, workload, changes, use), device, precision, changes.get("eval_batch_size")
        )

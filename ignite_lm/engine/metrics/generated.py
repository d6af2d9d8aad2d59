"""Metrics over generated text."""

import json
import operator
import statistics
from collections.abc import Callable
from functools import cached_property
from typing import Any

import ignite.distributed as idist
from ignite.metrics import Metric, MetricsLambda

from ignite_lm.data.files.writing import beside
from ignite_lm.engine.metrics import overlap


class Corpus:
    """Every prediction in input order, with scores that are computed once, when asked for."""

    def __init__(self, rows: list[dict[str, Any]]) -> None:
        self.rows = rows

    @cached_property
    def texts(self) -> list[str]:
        return [row["prediction"] for row in self.rows]

    @cached_property
    def references(self) -> list[list[str]]:
        return [row["references"] for row in self.rows]

    @cached_property
    def scores(self) -> dict[str, Any]:
        scores = overlap.rouge(self.texts, self.references) | overlap.bleu(self.texts, self.references)
        scores["bleu_rouge"] = float(statistics.harmonic_mean([scores["bleu"], scores["rougeL"]]))
        scores |= overlap.diversity(self.texts, [row["source"] for row in self.rows])
        return scores | {"at_limit": statistics.fmean(row["at_limit"] for row in self.rows)}

    def first_sentence_rouge1(self) -> float:
        leads = [overlap.sentences(row["source"])[0] for row in self.rows]
        return overlap.rouge(leads, self.references, ["rouge1"])["rouge1"]

    def predictions(self) -> list[dict[str, Any]]:
        def shown(row: dict[str, Any]) -> dict[str, Any]:
            return {key: row[key] for key in ("source", "prediction", "references")} | {
                "cut": row["at_limit"]
            }

        return [beside(row.get("fields", {}), shown(row)) for row in self.rows]


class Generations(Metric):
    """Gathers the evaluator's `generated` rows from all ranks."""

    def __init__(self) -> None:
        super().__init__(output_transform=operator.itemgetter("generated"), skip_unrolling=True)

    def reset(self) -> None:
        self._rows: list[dict[str, Any]] = []
        self._corpus: Corpus | None = None

    def update(self, output: Any) -> None:
        self._rows += output

    def compute(self) -> Corpus:
        if self._corpus is None:
            rows = self._rows
            if idist.get_world_size() > 1:
                # As ASCII JSON: ignite fails on other strings, and would pickle a list.
                parts: Any = idist.all_gather(json.dumps(rows))
                rows = [row for part in parts for row in json.loads(part)]
            self._corpus = Corpus(sorted(rows, key=operator.itemgetter("index")))
        return self._corpus


def generation_scores(first_sentence: bool = False) -> dict[str, Metric]:
    def score(name: str) -> Callable[[Corpus], Any]:
        return lambda corpus: corpus.scores[name]

    names = [*overlap.ROUGES, "bleu", "chrf", "bleu_rouge", "distinct_1", "distinct_2", "source_overlap"]
    names += ["mean_length", "at_limit", "rouge_signature", "bleu_signature"]
    readers = {name: score(name) for name in names} | {"predictions": Corpus.predictions}
    if first_sentence:
        readers["first_sentence_rouge1"] = Corpus.first_sentence_rouge1
    generations = Generations()
    return {name: MetricsLambda(reader, generations) for name, reader in readers.items()}

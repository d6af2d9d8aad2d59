"""Metrics over generated text."""

import statistics
from typing import Any

from ignite.metrics import Metric

from ignite_lm.data.files.writing import beside
from ignite_lm.engine.metrics import overlap
from ignite_lm.engine.metrics.whole_split import generated_scores

Row = dict[str, Any]
_NAMES = [*overlap.ROUGES, "bleu", "chrf", "bleu_rouge", "distinct_1", "distinct_2", "source_overlap"]
_NAMES += ["mean_length", "at_limit", "rouge_signature", "bleu_signature", "predictions"]


def predictions(rows: list[Row]) -> dict[str, Any]:
    def shown(row: Row) -> Row:
        own = {key: row[key] for key in ("source", "prediction", "references")}
        return beside(row.get("fields", {}), own | {"cut": row["at_limit"]})

    return {"predictions": list(map(shown, rows))}


def text_scores(rows: list[Row], first_sentence: bool = False) -> dict[str, Any]:
    sources, texts, references = (
        [row[key] for row in rows] for key in ("source", "prediction", "references")
    )
    found = overlap.rouge(texts, references) | overlap.bleu(texts, references)
    found["bleu_rouge"] = float(statistics.harmonic_mean([found["bleu"], found["rougeL"]]))
    found["at_limit"] = statistics.fmean(row["at_limit"] for row in rows)
    if first_sentence:
        leads = [overlap.sentences(source)[0] for source in sources]
        found["first_sentence_rouge1"] = overlap.rouge(leads, references, ["rouge1"])["rouge1"]
    return found | overlap.diversity(texts, sources) | predictions(rows)


def generation_scores(first_sentence: bool = False) -> dict[str, Metric]:
    names = [*_NAMES, "first_sentence_rouge1"] if first_sentence else _NAMES
    return generated_scores(lambda rows: text_scores(rows, first_sentence), names)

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


def text_scores(rows: list[Row], simple: str | None = None) -> dict[str, Any]:
    """`simple` names the score of a method that has no model: copying_chrf or first_sentence_rouge1."""
    sources, texts, references = (
        [row[key] for row in rows] for key in ("source", "prediction", "references")
    )
    found = overlap.rouge(texts, references) | overlap.bleu(texts, references)
    found["bleu_rouge"] = float(statistics.harmonic_mean([found["bleu"], found["rougeL"]]))
    found["at_limit"] = statistics.fmean(row["at_limit"] for row in rows)
    if simple == "copying_chrf":
        found[simple] = overlap.bleu(sources, references)["chrf"]
    elif simple:
        leads = [overlap.sentences(source)[0] for source in sources]
        found[simple] = overlap.rouge(leads, references, ["rouge1"])["rouge1"]
    return found | overlap.diversity(texts, sources) | predictions(rows)


def generation_scores(simple: str | None = None) -> dict[str, Metric]:
    return generated_scores(lambda rows: text_scores(rows, simple), [*_NAMES, simple] if simple else _NAMES)

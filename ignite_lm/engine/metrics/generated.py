"""Metrics over generated text."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ignite.metrics import Metric

from ignite_lm.data.files.writing import beside
from ignite_lm.data.paired.json_targets import is_an_object, parsed
from ignite_lm.engine.metrics import answers, overlap
from ignite_lm.engine.metrics.directions import OF_WORDS
from ignite_lm.engine.metrics.functions import Function
from ignite_lm.engine.metrics.whole_split import generated_scores

Row = dict[str, Any]
NAMES = [*answers.OF_JSON, *OF_WORDS, "exact_match", "at_limit"]
NAMES += ["rouge_signature", "bleu_signature", "predictions"]
_OF_A_TEXT: dict[str, Callable[[str, Sequence[str]], float]] = {
    "field_f1": lambda text, references: answers.f1([answers.compared(text, references)]),
    "exact_match": answers.matches,
    "valid_json": lambda text, references: parsed(text) is not None,
    "chrf": overlap.chrf,
}
OF_A_ROW = (*_OF_A_TEXT, *overlap.ROUGES)


def predictions(rows: list[Row]) -> dict[str, Any]:
    def shown(row: Row) -> Row:
        own = {key: row[key] for key in ("source", "prediction", "references")}
        return beside(row.get("fields", {}), own | {"cut": row["at_limit"]} | row.get("scores", {}))

    return {"predictions": list(map(shown, rows))}


def text_scores(rows: list[Row], simple: str | None = None, in_json: bool = False) -> dict[str, Any]:
    """`simple` names the score of a method that has no model: copying_chrf or first_sentence_rouge1."""
    sources, texts, references = (
        [row[key] for row in rows] for key in ("source", "prediction", "references")
    )
    found = overlap.rouge(texts, references) | overlap.bleu(texts, references)
    found["bleu_rouge"] = float(statistics.harmonic_mean([found["bleu"], found["rougeL"]]))
    found["at_limit"] = statistics.fmean(row["at_limit"] for row in rows)
    found["exact_match"] = statistics.fmean(map(answers.matches, texts, references))
    if in_json or all(is_an_object(text) for own in references for text in own):
        found |= answers.json_scores(texts, references)
    if simple == "copying_chrf":
        found[simple] = overlap.bleu(sources, references)["chrf"]
    elif simple:
        leads = [overlap.sentences(source)[0] for source in sources]
        found[simple] = overlap.rouge(leads, references, ["rouge1"])["rouge1"]
    return found | overlap.diversity(texts, sources) | predictions(rows)


def by_row(rows: Sequence[Mapping[str, Any]], name: str) -> list[Any]:
    """One of `OF_A_ROW` for each of them, or None for a row with no reference."""
    known = [row for row in rows if row["references"] or name == "valid_json"]
    texts, references = ([row[key] for row in known] for key in ("prediction", "references"))
    if name in overlap.ROUGES:
        found = [100 * own[name].fmeasure for own in overlap.rouge_by_example(texts, references, [name])[0]]
    else:
        found = list(map(_OF_A_TEXT[name], texts, references))
    scores = dict(zip(map(id, known), map(float, found), strict=True))
    return [scores.get(id(row)) for row in rows]


def mean_of(values: Sequence[float | None]) -> float:
    given = [value for value in values if value is not None]
    return statistics.fmean(given) if given else math.nan


def with_scores(rows: list[Row], values: Mapping[str, Sequence[float | None]]) -> list[Row]:
    return [row | {"scores": {name: own[at] for name, own in values.items()}} for at, row in enumerate(rows)]


def generation_scores(
    simple: str | None = None, in_json: bool = False, functions: Sequence[Function] = ()
) -> dict[str, Metric]:
    """A function's score is the mean over the rows on which it has an opinion."""

    def scores(rows: list[Row]) -> dict[str, Any]:
        values = {function.name: function(rows) for function in functions}
        means = {name: mean_of(own) for name, own in values.items()}
        return means | text_scores(with_scores(rows, values), simple, in_json)

    return generated_scores(
        scores, [*(function.name for function in functions), *NAMES, *filter(None, [simple])]
    )

"""`predict`: one row out for each row in, with the model's prediction beside the row's own fields."""

from collections.abc import Iterable, Iterator
from typing import Any

from ignite_lm import console
from ignite_lm.cli.files import Asked
from ignite_lm.data.files import writing
from ignite_lm.models.decoding.settings import Decoding
from ignite_lm.running.using.trained import Trained, row_of
from ignite_lm.workloads.queries import Wanted


def _line(row: dict[str, Any], form: dict[str, Any]) -> str:
    """For a person to read."""
    prediction = row["prediction"]
    if "entities" in form:
        found = row["entities"] or ()
        return ", ".join(f"{each['text']} ({each['type']} {each['score']:.2f})" for each in found)
    if "top" in form and row["top"]:
        ranked = ", ".join(f"{each['label']} {each['score']:.3f}" for each in row["top"])
        return ranked if prediction is not None else f"? ({ranked})"
    if isinstance(row.get("score") if "score" in form else None, list):
        return ", ".join(
            f"{label} {score:.3f}" for label, score in zip(prediction, row["score"], strict=True)
        )
    if "score" in form and row["score"] is not None:
        return f"{'?' if prediction is None else prediction} {row['score']:.3f}"
    if isinstance(prediction, list):
        return "\t".join(f"{each:.6g}" if isinstance(each, float) else each for each in prediction)
    return str("" if prediction is None else prediction)


def _printed(rows: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for row in rows:
        console.say(writing.json_line(row)[:-1])
        yield row


def predict(model: Trained, decoding: Decoding, wanted: Wanted, asked: Asked, as_json: bool) -> None:
    with asked.queries(model) as queries:
        form = model.form(decoding, wanted)
        if not asked.output:
            for row in model.predictions(queries(), decoding, wanted):
                console.say(
                    writing.json_line(row)[:-1] if as_json else " ".join(_line(row, form).splitlines())
                )
            return
        output = writing.Output(
            asked.output, (row_of(query, {**form, **query.form}) for query in queries()), last=form
        )
        rows = model.predictions(queries(), decoding, wanted, output.rows)
        output.write(_printed(rows) if as_json else rows)
    (console.status if as_json else console.say)(f"Wrote {output.rows:,} rows to {asked.output}.")

"""The nested exports of Label Studio and spaCy, as plain rows."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ignite_lm import console
from ignite_lm.data.files.columns import Input, Table
from ignite_lm.data.files.fields import Field
from ignite_lm.data.files.records import Record
from ignite_lm.errors import InputError

_NESTED = {"data", "annotations", "paragraphs"}


def is_unannotated(record: Record) -> bool:
    """Prodigy keeps the rows that were rejected or skipped."""
    return record.fields.get("annotated") is False or record.fields.get("answer") in ("reject", "ignore")


def _answers(record: Record, results: list[dict[str, Any]], kind: str, question: str | None) -> list[Any]:
    """The values of one annotation. A project may ask several questions of each text."""
    own = [
        item
        for item in results
        if kind in item.get("value", {}) and question in (None, item.get("from_name"))
    ]
    if kind == "labels":
        return [item["value"] for item in own]
    if len(questions := dict.fromkeys(item.get("from_name") for item in own)) > 1:
        raise InputError(
            f"{record.place}: the task answers {console.some(questions)}. Name one with --target."
        )
    if results and not (own or question):
        raise InputError(
            f"{record.place}: the task has a {results[0].get('type')} and no choices. Export it as CSV."
        )
    return [name for item in own for name in item["value"][kind]]


def _task(record: Record, kind: str, target: str | None, disputed: list[Any]) -> dict[str, Any]:
    task = record.fields
    done = [each for each in task.get("annotations") or () if not each.get("was_cancelled")]
    done.sort(key=lambda each: not each.get("ground_truth"))
    question = None if target == "label" or target in task["data"] else target
    first, *others = [_answers(record, each["result"], kind, question) for each in done] or [[]]
    if any(own != first for own in others):
        disputed.append(task.get("id"))
    label = first if done and (first or kind == "labels") else None
    return {"id": task.get("id"), **task["data"], question or "label": label, "annotated": bool(done)}


def _rows(record: Record, kind: str, target: str | None, disputed: list[Any]) -> list[dict[str, Any]]:
    fields = record.fields
    if isinstance(fields.get("data"), dict) and fields.keys() & {"annotations", "predictions"}:
        return [_task(record, kind, target, disputed)]
    if fields.keys() == {"classes", "annotations"}:  # spaCy's examples, as NER Annotator wraps them
        return [{"text": text} | marks for text, marks in filter(None, fields["annotations"])]
    if fields.keys() == {"id", "paragraphs"} and kind == "labels":  # spaCy 2
        sentences = (each["tokens"] for paragraph in fields["paragraphs"] for each in paragraph["sentences"])
        return [
            {"tokens": [t["orth"] for t in own], "tags": [t.get("ner", t.get("tag")) for t in own]}
            for own in sentences
        ]
    return [fields]


def open_table(
    given: Input, known: Collection[str], specs: Sequence[str | None], kind: str, target: str | None
) -> Table:
    """`specs` name columns or templates. `kind` is that of Label Studio's results: `choices` or `labels`."""
    fields = [Field(spec, "--source") for spec in specs if spec]
    known = [
        *known,
        *(part for field in fields for name in field.columns for part in (name, *name.split(","))),
    ]
    # A template may reach into the nested fields itself.
    if any(f.is_template and _NESTED.intersection(f.columns) for f in fields):
        return given.table(known)

    def flat() -> Iterator[Record]:
        disputed: list[Any] = []
        for record in given.records(known):
            try:
                rows = _rows(record, kind, target, disputed)
            except InputError:
                raise
            except (KeyError, TypeError, ValueError, AttributeError):
                raise InputError(
                    f"{record.place}: these annotations are malformed. Export them again."
                ) from None
            yield from (record if row is record.fields else replace(record, fields=row) for row in rows)
        if disputed:
            console.remark(
                f"{given.path}: the annotations of task {console.some(disputed)} differ. "
                "The one marked as ground truth is used, or else the first."
            )

    return Table(given.path, given.reading, records=flat())

"""`audit`: the rows whose label is most in doubt, worst first."""

import itertools
from pathlib import Path
from typing import Any

from ignite_lm import console
from ignite_lm.cli.files import check_output
from ignite_lm.config.option import Values
from ignite_lm.data.files import records, text_encoding, writing
from ignite_lm.errors import InputError
from ignite_lm.running.using.opening import run_of
from ignite_lm.store.folder import RunFolder
from ignite_lm.tools.audit import Audit, Judged

_SHOWN = 10


def _row(judged: Judged) -> dict[str, Any]:
    split, row, found = judged
    labels = {"actual_labels": list(row.labels or ())}
    return writing.beside(row.fields, found | labels | {"split": split, "place": row.place})


def _described(judged: Judged) -> str:
    _, row, found = judged
    if "entities" not in found:
        predicted = found["prediction"] if isinstance(found["prediction"], list) else [found["prediction"]]
        actual, guessed = (console.some(own, 12) or "nothing" for own in (row.labels or (), predicted))
        said = f"is labelled {actual}; predicted {guessed}"
    else:
        word = found["doubted_word"]
        said = f"{word['text']!r} is tagged {word['label']}; predicted {word['prediction']}"
    return f"{found['doubt']:.3f}  {row.place}: {console.excerpt(' '.join(row.texts))}\n       {said}"


def audit(path: Path, output: Path | None, folds: int, changes: Values) -> None:
    if output:
        if text_encoding.suffix(output) not in records.TABLES:
            raise InputError(
                f"--output {output} names no kind of table. End it in one of {', '.join(records.TABLES)}."
            )
        check_output(output, path)
    with console.no_repeats():
        found = Audit(run_of(path) or RunFolder(path), folds, changes)
        like = (_row(Judged(split, row, found.form)) for split, rows in found.rows for row in rows)
        table = output and writing.Output(output, like, last=[*found.form, "actual_labels", "split", "place"])
        ranked = found.worst_first()
        first = list(itertools.islice(ranked, _SHOWN))
    for judged in first:
        console.say(_described(judged))
    if table:
        table.write(map(_row, itertools.chain(first, ranked)))
        console.say(f"Wrote {table.rows:,} rows to {output}, worst first.")

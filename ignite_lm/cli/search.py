"""`search`: for each query, the passages of a corpus that answer it best."""

import inspect
import itertools
import os
from pathlib import Path
from typing import Any

from ignite_lm import console
from ignite_lm.cli.files import Asked, check_output
from ignite_lm.data.files import text_encoding, writing
from ignite_lm.data.files.columns import Input
from ignite_lm.data.files.records import TABLES, Reading
from ignite_lm.errors import InputError
from ignite_lm.running.using.index import Hit
from ignite_lm.running.using.trained import Trained, load, row_of_hits


def _line(hit: Hit) -> str:
    """For a person to read."""
    place = f"{hit.fields['file']}: " if hit.fields.keys() == {"file"} else ""
    return f"{hit.score:.3f}  {place}{console.excerpt(hit.text, 300)}"


def opened(
    model: str, corpus: Path, workload: str | None, device: str | None, **more: Any
) -> tuple[Trained, Asked, Input]:
    asked = Asked(**{name: more.pop(name) for name in inspect.signature(Asked).parameters if name in more})
    asked.check(model)
    if files := [text for text in asked.texts if Path(text).suffix and os.path.isfile(text)]:
        raise InputError(
            f"{files[0]} would be taken as a query. Give --corpus one file or folder, "
            "and a file of queries to --input."
        )
    if asked.output:
        check_output(asked.output, Path(model), corpus)
        if text_encoding.suffix(asked.output) not in TABLES:
            raise InputError(
                f"--output {asked.output} is no table. End its name in one of {', '.join(TABLES)}."
            )
    reading = Reading(*(more.pop(f"corpus_{name}") for name in ("encoding", "no_header", "sheet")))
    given = Input(corpus, reading, source=more.pop("corpus_column"))
    return load(model, workload, device or "auto", **more), asked, given


def search(
    model: Trained,
    asked: Asked,
    corpus: Input,
    count: int,
    by: str | None,
    reranker: str | None,
    as_json: bool,
) -> None:
    with asked.queries(model) as queries:
        found = model.found(queries(), corpus, count, by, reranker)
        if asked.output:
            rows = list(itertools.starmap(row_of_hits, found))
            (output := writing.Output(asked.output, rows, last=["hits"])).write(rows)
            console.say(f"Wrote {output.rows:,} rows to {asked.output}.")
            return
        for query, hits in found:
            if as_json:
                console.say(writing.json_line(row_of_hits(query, hits))[:-1])
                continue
            if len(asked.texts) != 1:
                console.say(console.excerpt("  ".join(map(str, query.fields.values())) or query.text, 300))
            console.say("\n".join(map(_line, hits)) or "Nothing was found.")

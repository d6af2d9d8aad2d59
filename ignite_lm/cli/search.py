"""`search`: for each query, the passages of a corpus that answer it best."""

import inspect
import os
from pathlib import Path
from typing import Any

from ignite_lm import console
from ignite_lm.cli.files import Asked, check_output
from ignite_lm.data.files import text_encoding, writing
from ignite_lm.data.files.columns import Input
from ignite_lm.data.files.records import TABLES, Reading
from ignite_lm.errors import InputError
from ignite_lm.running.using.trained import Trained, load


def _line(hit: dict[str, Any]) -> str:
    """For a person to read."""
    text = hit.get("part") or max((own for own in hit.values() if isinstance(own, str)), key=len)
    place = f"{hit['file']}: " if hit.keys() == {"file", "part", "score"} else ""
    return f"{hit['score']:.3f}  {place}{console.excerpt(text, 300)}"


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
    model: Trained, asked: Asked, corpus: Input, count: int, by: str, reranker: str | None, as_json: bool
) -> None:
    with asked.queries(model) as queries:
        rows = model.found(queries(), corpus, count, by, reranker)
        if asked.output:
            output = writing.Output(asked.output, found := list(rows), last=["hits"])
            output.write(found)
            console.say(f"Wrote {output.rows:,} rows to {asked.output}.")
            return
        for row in rows:
            if as_json:
                console.say(writing.json_line(row)[:-1])
                continue
            *own, hits = row.values()
            heading = [] if len(asked.texts) == 1 else [console.excerpt("  ".join(map(str, own)), 300)]
            console.say(
                "\n".join([*heading, *map(_line, hits)] if hits else [*heading, "Nothing was found."])
            )

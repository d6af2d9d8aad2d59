"""`search`: for each query, the passages of a corpus that answer it best."""

from pathlib import Path
from typing import Any

from ignite_lm import console
from ignite_lm.cli.files import Asked, check_output
from ignite_lm.data.files import text_encoding, writing
from ignite_lm.data.files.columns import Input
from ignite_lm.data.files.records import TABLES, Reading
from ignite_lm.errors import InputError
from ignite_lm.running.trained import Trained, load


def _line(hit: dict[str, Any]) -> str:
    """For a person to read."""
    shown = [hit["file"], hit["part"]] if hit.keys() == {"file", "part", "score"} else list(hit.values())[:-1]
    return f"{hit['score']:.3f}  " + console.excerpt("  ".join(map(str, shown)), 300)


def opened(
    model: str,
    corpus: Path,
    corpus_column: str | None,
    encoding: str | None,
    sheet: str | None,
    workload: str | None,
    device: str | None,
    **more: Any,
) -> tuple[Trained, Asked, Input]:
    own = {name: more.pop(name) for name in ("texts", "table", "output", "source")}
    (asked := Asked(**own, encoding=own["table"] and encoding)).check(model)
    if asked.output:
        check_output(asked.output, Path(model), corpus)
        if text_encoding.suffix(asked.output) not in TABLES:
            raise InputError(
                f"--output {asked.output} is no table. End its name in one of {', '.join(TABLES)}."
            )
    given = Input(corpus, Reading(encoding, False, sheet), source=corpus_column)
    return load(model, workload, device or "auto", **more), asked, given


def search(model: Trained, asked: Asked, corpus: Input, count: int, by: str, as_json: bool) -> None:
    with asked.queries(model) as queries:
        rows = model.found(queries(), corpus, count, by)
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

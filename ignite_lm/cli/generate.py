"""`generate`: text through a model, in its run's own format."""

import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ignite_lm import console
from ignite_lm.config.schema import RULES, FinetuningConfig
from ignite_lm.data.files import records, text_encoding, writing
from ignite_lm.data.files.columns import Table
from ignite_lm.data.files.fields import Field
from ignite_lm.data.files.names import CONLL
from ignite_lm.data.paired.conversation import Context, Conversation, Turn, trimmed
from ignite_lm.data.paired.reading import read_inputs
from ignite_lm.errors import InputError
from ignite_lm.models.generation import Decoding
from ignite_lm.store import atomic
from ignite_lm.training.trained import Trained
from ignite_lm.workloads.base import Workload
from ignite_lm.workloads.dialogue import Dialogue
from ignite_lm.workloads.finetuning import Finetuning
from ignite_lm.workloads.labelling import LabellingWorkload

Row = tuple[dict[str, Any], Conversation]  # the input's own columns, and what to generate for


class _Streamer:
    """Prints text as it is generated. transformers hands it the prompt first, and then each token."""

    def __init__(self, model: Trained, text: str) -> None:
        self._codec, self._replies = model.workload.codec, isinstance(model.workload, Finetuning)
        self._text, self.shown = text, ""
        self._ids: list[int] | None = None
        self._prompt: list[int] = []

    def put(self, ids: torch.Tensor) -> None:
        if self._ids is None:
            self._ids, self._prompt = [], [] if self._replies else ids[0].tolist()
            return
        self._ids += ids.flatten().tolist()
        text = self._codec.decode(self._prompt + self._ids)[len(self._codec.decode(self._prompt)) :]
        # Not half a character.
        self.show((trimmed(text) if self._replies else self._text + text).rstrip("\ufffd"))

    def show(self, text: str) -> None:
        if text.startswith(self.shown):
            print(console.printable(text[len(self.shown) :]), end="", flush=True)
            self.shown = text

    def end(self) -> None: ...


def _answer_aloud(model: Trained, asked: Conversation, decoding: Decoding) -> str:
    streamer = _Streamer(model, asked.source) if sys.stdout.isatty() else None
    first, *others = model.answer([asked], dataclasses.replace(decoding, streamer=streamer))[0]
    shown = streamer.shown if streamer else ""
    console.say(first[len(shown) :] if first.startswith(shown) else f"\n{first}")
    for text in others:
        console.say(text)
    return first


def _read(path: Path, source: str | None, encoding: str | None, workload: Workload) -> list[Row]:
    run = workload.config
    if not path.is_file():
        raise InputError(f"--input {path} is not a file. Check its path.")
    if not (source or records.is_table(path, encoding) or text_encoding.suffix(path) in CONLL):
        return [({}, Conversation.saying(line)) for line in text_encoding.lines(path, encoding)]
    if isinstance(workload, LabellingWorkload):
        workload.config = dataclasses.replace(run, source=source or run.source, encoding=encoding)
        return [(columns, Conversation.of_parts(parts)) for columns, parts in workload.inputs(path)]
    config = run if isinstance(run, FinetuningConfig) else FinetuningConfig(no_header=run.no_header)
    config = dataclasses.replace(config, encoding=encoding, rules=RULES)
    if run.source and not source:
        trained_on = Field(run.source, "--source")
        # A template's text is part of the run's format, so its columns must be there.
        if trained_on.is_template or Table(path, records.Reading.of(config)).find(run.source, "translation"):
            source = run.source
    return read_inputs(path, dataclasses.replace(config, source=source))


def _chat(model: Trained, decoding: Decoding) -> None:
    console.say("Type a line and press Enter. Ctrl-D ends.")
    history: Context = ()
    while True:
        try:
            line = input("> ")
        except EOFError:
            return
        if line.strip():
            asked = Conversation(history + Conversation.saying(line).context)
            reply = _answer_aloud(model, asked, decoding)
            if isinstance(model.workload, Dialogue):
                history = (*asked.context, Turn("assistant", reply))


def _one_line(text: str) -> str:
    return " ".join(text.splitlines())


def _save(output: Path, rows: list[Row], outputs: list[list[str]]) -> None:
    ending, table = output.suffix.lower(), []
    for (columns, asked), texts in zip(rows, outputs, strict=True):
        kept = {f"input_{name}" if name == "prediction" else name: value for name, value in columns.items()}
        if not isinstance(kept.get("source"), str) and (not kept or ending in records.JSON):
            kept["source"] = asked.source
        table += [kept | {"prediction": text} for text in texts]
    if ending in writing.WRITERS:
        writing.write_rows(output, table)
    else:
        atomic.write_text(output, "".join(_one_line(row["prediction"]) + "\n" for row in table))
    console.say(f"Wrote {len(table):,} rows to {output}.")


def generate(
    model: Trained,
    decoding: Decoding,
    texts: Sequence[str],
    table: Path | None,
    source: str | None,
    encoding: str | None,
    output: Path | None,
    seed: int | None,
) -> None:
    if table and texts:
        raise InputError("Give text or --input, not both.")
    if output and (output.is_dir() or (table and output.resolve() == table.resolve())):
        raise InputError(f"--output {output} is a folder or the input. Name another file.")
    torch.manual_seed(torch.seed() if seed is None else seed)
    rows: list[Row]
    if table:
        rows = _read(table, source, encoding, model.workload)
    elif texts or not sys.stdin.isatty():
        rows = [({}, Conversation.saying(text)) for text in texts or sys.stdin]
    else:
        _chat(model, decoding)
        return
    if len(texts) == 1 and not output:
        _answer_aloud(model, rows[0][1], decoding)
        return
    outputs = model.answer([asked for _, asked in rows], decoding)
    if output:
        _save(output, rows, outputs)
    else:
        for text in (text for each in outputs for text in each):
            console.say(_one_line(text))

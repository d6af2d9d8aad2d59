"""`generate`: text through a model, in its run's own format."""

import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from ignite_lm import console
from ignite_lm.data.files import records, writing
from ignite_lm.data.paired.conversation import trimmed
from ignite_lm.errors import InputError
from ignite_lm.inference.trained import Prediction, Trained
from ignite_lm.models.generation import Decoding
from ignite_lm.store import atomic
from ignite_lm.workloads.base import Query


class _Streamer:
    """Prints text as it is generated. transformers hands it the prompt first, and then each token."""

    def __init__(self, model: Trained, text: str) -> None:
        self._codec, self._replies = model.workload.codec, not model.workload.continues_text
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


def _answer_aloud(model: Trained, asked: Query, decoding: Decoding) -> str:
    streamer = _Streamer(model, asked.text) if sys.stdout.isatty() else None
    first, *others = model.answer([asked], dataclasses.replace(decoding, streamer=streamer))[0].outputs
    shown = streamer.shown if streamer else ""
    console.say(first[len(shown) :] if first.startswith(shown) else f"\n{first}")
    for text in others:
        console.say(text)
    return first


def _chat(model: Trained, decoding: Decoding) -> None:
    console.say("Type a line and press Enter. Ctrl-D ends.")
    asked, reply = None, ""
    while True:
        try:
            line = input("> ")
        except EOFError:
            return
        if line.strip():
            asked = model.workload.next_query(asked, reply, line) if asked else model.workload.to_query(line)
            reply = _answer_aloud(model, asked, decoding)


def _one_line(text: str) -> str:
    return " ".join(text.splitlines())


def _save(output: Path, predictions: list[Prediction]) -> None:
    ending, table = output.suffix.lower(), []
    for asked, texts in predictions:
        kept = {
            f"input_{name}" if name == "prediction" else name: value for name, value in asked.fields.items()
        }
        if not isinstance(kept.get("source"), str) and (not kept or ending in records.JSON):
            kept["source"] = asked.text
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
    if table:
        queries = model.read(table, source, encoding)
    elif texts or not sys.stdin.isatty():
        queries = list(map(model.workload.to_query, texts or sys.stdin))
    else:
        _chat(model, decoding)
        return
    if len(texts) == 1 and not output:
        _answer_aloud(model, queries[0], decoding)
    elif output:
        _save(output, model.answer(queries, decoding))
    else:
        for text in (text for each in model.answer(queries, decoding) for text in each.outputs):
            console.say(_one_line(text))

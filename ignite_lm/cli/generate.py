"""`generate`: text through a model, in its run's own format."""

import dataclasses
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from ignite_lm import console
from ignite_lm.cli.files import Asked
from ignite_lm.data.files import records, text_encoding, writing
from ignite_lm.data.paired.conversation import trimmed
from ignite_lm.models.decoding.settings import Decoding
from ignite_lm.running.using.trained import Prediction, Trained
from ignite_lm.workloads.queries import Cut, Query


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
    ((_, (first, *others)),) = model.answer([asked], dataclasses.replace(decoding, streamer=streamer))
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


def _rows(predictions: Iterable[Prediction], output: Path, marks_cuts: bool) -> Iterator[dict[str, Any]]:
    for asked, texts in predictions:
        adds_source = "source" not in asked.fields and (
            not asked.fields or text_encoding.suffix(output) in records.JSON
        )
        kept = {**asked.fields, "source": asked.text} if adds_source else asked.fields
        for text in texts:
            cut = {"cut": isinstance(text, Cut)} if marks_cuts else {}
            yield writing.beside(kept, {"prediction": str(text)} | cut)


def generate(model: Trained, decoding: Decoding, asked: Asked) -> None:
    if not (asked.table or asked.texts) and sys.stdin.isatty():
        _chat(model, decoding)
        return
    with asked.queries(model) as queries:
        if asked.output:
            count = decoding.num_return_sequences or 1 if model.workload.takes_decoding() else 1
            marks_cuts = model.workload.marks_cuts
            like = _rows((Prediction(query, [""] * count) for query in queries()), asked.output, marks_cuts)
            output = writing.Output(asked.output, like, last=["prediction", "cut"])
            output.write(
                _rows(model.answer(queries(), decoding, output.rows // count), asked.output, marks_cuts)
            )
            console.say(f"Wrote {output.rows:,} rows to {asked.output}.")
        elif len(asked.texts) == 1:
            _answer_aloud(model, next(queries()), decoding)
        else:
            for text in (text for each in model.answer(queries(), decoding) for text in each.outputs):
                console.say(" ".join(text.splitlines()))

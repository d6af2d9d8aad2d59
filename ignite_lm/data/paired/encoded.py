"""Conversations as examples: tokenized in chunks into the cache, and memory-mapped from there."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from ignite_lm import console
from ignite_lm.data.batches import Example
from ignite_lm.data.cache import Cache, digest
from ignite_lm.data.paired.conversation import Conversation
from ignite_lm.data.paired.formats import Format

_CHUNK = 10_000
_SEQUENCES = ("input_ids", "decoder_input_ids", "labels", "prompt")
# An example's row of the index: these, and then where each of its sequences starts and where the last ends.
_CONVERSATION, _CUT, _TOO_LONG, _STARTS = range(4)


def _encode(conversation: Conversation, format_: Format, prompted: bool) -> list[Example]:
    examples = format_.examples(conversation) if conversation.replies else []
    # One with nothing to score can still be generated for.
    examples = examples or [format_.unscored() | {"too_long": bool(conversation.replies)}]
    return [*examples[:-1], examples[-1] | {"prompt": format_.prompt(conversation) if prompted else ()}]


def _chunk(
    rows: Sequence[Conversation], format_: Format, prompted: list[bool], cache: Cache
) -> tuple[Any, Any]:
    def build(folder: Path) -> None:
        index, end = [], 0
        with (
            ThreadPoolExecutor(os.cpu_count() if format_.codec.threadsafe else 1) as pool,
            (folder / "tokens.bin").open("wb") as tokens,
        ):
            for number, examples in enumerate(pool.map(_encode, rows, [format_] * len(rows), prompted)):
                for example in examples:
                    index.append([number, example["cut"], example.get("too_long", False), end])
                    for name in _SEQUENCES:
                        end += tokens.write(np.array(example.get(name, ()), "<i4").tobytes()) // 4
                        index[-1].append(end)
        np.save(folder / "index.npy", np.array(index, np.int64))

    folder = cache.entry("pairs", (digest(rows), repr(format_), format_.codec.identity, prompted), build)
    return np.load(folder / "index.npy"), np.asarray(np.memmap(folder / "tokens.bin", "<i4", "r"))


class EncodedConversations(Sequence[Example]):
    """Each conversation's first reply is scored.

    With `references`, an entry for each conversation, those that have some carry a prompt to generate from.
    Without, conversations whose reply cannot fit are left out.
    """

    def __init__(
        self,
        conversations: Sequence[Conversation],
        format_: Format,
        cache: Cache,
        references: Sequence[tuple[str, ...]] | None = None,
    ) -> None:
        self._conversations, self._references = conversations, references
        prompted = list(map(bool, references)) if references else [False] * len(conversations)
        self._tokens, indices, starts = [], [], range(0, len(conversations), _CHUNK)
        with console.progress("Tokenizing", len(starts), "chunk", iterable=starts, delay=1) as bar:
            for start in bar:
                part = slice(start, start + _CHUNK)
                index, tokens = _chunk(conversations[part], format_, prompted[part], cache)
                index[:, _CONVERSATION] += start
                indices.append(index)
                self._tokens.append(tokens)
        index = np.concatenate(indices)
        self.rows, self.too_long = (
            sum(bool(each.replies) for each in conversations),
            int(index[:, _TOO_LONG].sum()),
        )
        self.cut = len(np.unique(index[index[:, _CUT] > 0, _CONVERSATION]))
        self._index = index if references is not None else index[index[:, _TOO_LONG] == 0]

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, index: Any) -> Any:
        row = self._index[index].tolist()
        tokens, places = self._tokens[row[_CONVERSATION] // _CHUNK], row[_STARTS:]
        example: Example = {name: tokens[places[at] : places[at + 1]] for at, name in enumerate(_SEQUENCES)}
        if not len(example["decoder_input_ids"]):
            del example["decoder_input_ids"]
        if self._references is None:
            del example["prompt"]
            return example
        references = self._references[row[_CONVERSATION]] if len(example["prompt"]) else ()
        return example | {"source": self._conversations[row[_CONVERSATION]].source, "references": references}

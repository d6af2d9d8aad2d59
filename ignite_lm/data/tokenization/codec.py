"""Users' text to ids and back. Text that looks like a special token stays text."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from tokenizers import Tokenizer, processors

from ignite_lm.data.cache import digest
from ignite_lm.errors import InputError

# A noncharacter. Put inside a special token's text, it stops the match; the tokenizer then drops it.
_BREAK = "\ufdd0"
PROBE = "Hello, World!  It's 12.5% naïve.\n\tÜber 안녕하세요 今天 Привет"
_LONGEST_TOKEN = 64  # characters a token, over a whole text


def _first(*ids: int | None) -> int | None:
    return next((id_ for id_ in ids if id_ is not None), None)


def boundary_ids(tokenizer: Any) -> tuple[int | None, int | None]:
    """The tokens that start and end a text, by whichever name the tokenizer knows them."""
    start = _first(tokenizer.bos_token_id, tokenizer.cls_token_id)
    return start, _first(tokenizer.eos_token_id, tokenizer.sep_token_id)


class Encoded(NamedTuple):
    ids: list[int]
    offsets: None = None  # a tokenizer in Python does not say where its tokens are


class Codec:
    """For a tokenizer that the tokenizers library runs. `codec_of` takes any."""

    threadsafe = True

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        special, definition = self._open()
        self.special_ids = sorted({*special.values(), *tokenizer.all_special_ids})
        self.identity = digest(definition, self.special_ids, tokenizer.bos_token_id, tokenizer.eos_token_id)
        longest_first = sorted((text for text in special if len(text) > 1), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

        self.pad_id: int = _first(tokenizer.pad_token_id, tokenizer.eos_token_id, 0) or 0
        start, self._end = boundary_ids(tokenizer)
        self._start = _first(start, self._end)
        # GPT-2's unknown token is its end token.
        own = tokenizer.unk_token_id not in (self._start, self._end, tokenizer.pad_token_id)
        self.unknown_id: int | None = tokenizer.unk_token_id if own else None
        self.prefix, self.suffix = self.around("text")

    def _open(self) -> tuple[dict[str, int], Any]:
        """The special tokens, and all that decides the ids."""
        spec = json.loads(self.tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
        self.byte_level = "ByteLevel" in json.dumps(spec["pre_tokenizer"])
        # Without the step that adds special tokens, which also trims the offsets.
        self._backend = Tokenizer.from_str(json.dumps(self._with_breaks(spec) | {"post_processor": None}))
        return {token["content"]: token["id"] for token in spec["added_tokens"] if token["special"]}, spec

    def around(self, side: str) -> tuple[list[int], list[int]]:
        """The special tokens before and after a `text`, or a `text_target`."""
        whole, inside = (
            self.tokenizer(**{side: "a"}, add_special_tokens=on).input_ids for on in (True, False)
        )
        at = next((at for at in range(len(whole)) if whole[at : at + len(inside)] == inside), 0)
        return whole[:at], whole[at + len(inside) :]

    def _with_breaks(self, spec: dict[str, Any]) -> dict[str, Any]:
        for token in spec["added_tokens"]:
            token["normalized"] = token["normalized"] and not token["special"]
        pattern = {"String": _BREAK}
        if self.byte_level or spec["model"]["type"] == "WordPiece":
            steps = [{"type": "Replace", "pattern": pattern, "content": ""}, spec["normalizer"]]
            spec["normalizer"] = {"type": "Sequence", "normalizers": list(filter(None, steps))}
        else:
            # SentencePiece vocabularies could spell `</s>` as that very piece, so the text is cut there.
            split = {"type": "Split", "pattern": pattern, "behavior": "Removed", "invert": False}
            steps = [spec["pre_tokenizer"], split]
            spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": list(filter(None, steps))}
        return spec

    @property
    def end_id(self) -> int:
        if self._end is None:
            raise InputError("The tokenizer has no end or separator token. Choose a --tokenizer with one.")
        return self._end

    @property
    def start_id(self) -> int:
        return self.end_id if self._start is None else self._start

    @cached_property
    def keeps_line_ends(self) -> bool:
        return "\n" in self.decode(self.encode("a\nb"))

    def escape(self, text: str) -> str:
        return self._special.sub(lambda match: match[0][0] + _BREAK + match[0][1:], text)

    @staticmethod
    def unescape(text: str) -> str:
        return text.replace(_BREAK, "")

    def with_special_tokens(self, ids: list[int], length: int, cut: bool = True) -> list[int]:
        """`ids` between the tokenizer's special tokens, such as `[CLS] ... [SEP]`, in at most `length`."""
        room = max(1, length - len(self.prefix) - len(self.suffix))
        if len(ids) > room and not cut:
            raise InputError(f"The text has {len(ids):,} tokens, and this run takes {room}. Split it.")
        return self.prefix + ids[:room] + self.suffix

    def with_pair(self, texts: list[list[int]], length: int) -> dict[str, Any]:
        """One text or two between the special tokens, with `cut` if the longer had to lose its end."""
        if len(texts) == 1:
            ids = self.with_special_tokens(texts[0], length)
            types = {"token_type_ids": [0] * len(ids)} if self._pair[1] else {}
            return {
                "input_ids": ids,
                "cut": int(len(ids) < len(self.prefix + texts[0] + self.suffix)),
            } | types
        around, marks = self._pair
        room = max(2, length - sum(map(len, around)))
        first = texts[0][: max(room // 2, room - len(texts[1]))]
        second = texts[1][: room - len(first)]
        opening, closing = around[0] + first + around[1], second + around[2]
        types = {"token_type_ids": [marks[0]] * len(opening) + [marks[1]] * len(closing)} if marks else {}
        return {"input_ids": opening + closing, "cut": int([first, second] != texts)} | types

    @cached_property
    def _pair(self) -> tuple[list[list[int]], tuple[int, int] | None]:
        """The special tokens before, between and after a pair, and the texts' token types if any."""
        encoded = self.tokenizer("a", "a", return_special_tokens_mask=True)
        ids, size = encoded.input_ids, len(self.encode("a"))
        inside = [at for at, added in enumerate(encoded.special_tokens_mask) if not added]
        between = ids[inside[size - 1] + 1 : inside[size]] or [self.end_id]  # GPT-2 would run them together
        types = encoded.get("token_type_ids")
        return [ids[: inside[0]], between, ids[inside[-1] + 1 :]], (types[0], types[-1]) if types else None

    def encode(self, text: str) -> list[int]:
        return self.encode_markup(self.escape(text)).ids

    def encode_target(self, text: str) -> list[int]:
        return self.encode(text)

    @staticmethod
    def most_characters(tokens: int) -> int:
        """A longer text has more tokens than that, so it can be cut before it is tokenized."""
        return _LONGEST_TOKEN * (tokens + 16)

    def encode_markup(self, markup: str) -> Any:
        """Encode text of our own, in which special tokens count."""
        # The batch form lets other threads run.
        return self._backend.encode_batch([markup], add_special_tokens=False)[0]

    def encode_corpus(self, texts: Sequence[str]) -> list[list[int]]:
        """Encode on all cores, with WikiText's `<unk>` as the unknown token where there is one."""
        texts = [self.escape(text) for text in texts]
        if self.unknown_id is not None:
            texts = [text.replace(self.escape("<unk>"), self.tokenizer.unk_token) for text in texts]
        return [found.ids for found in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        """Ids beyond the vocabulary, which a larger model can generate, are left out."""
        return self._backend.decode(list(map(int, ids)), skip_special_tokens=not special)


class PythonCodec(Codec):
    """For tokenizers with no fast back end, such as Marian's, M2M100's and ByT5's."""

    threadsafe = False  # they switch to the target's language in place

    def _open(self) -> tuple[dict[str, int], Any]:
        tokenizer, self.byte_level = self.tokenizer, False
        special = {
            token.content: id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special
        }
        special |= dict(zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=False))
        probe = tokenizer(PROBE, text_target=PROBE)
        return special, (type(tokenizer).__name__, sorted(tokenizer.get_vocab().items()), dict(probe))

    def _ids(self, side: str, markup: str) -> list[int]:
        parts = (self.tokenizer(**{side: part}, add_special_tokens=False) for part in markup.split(_BREAK))
        return [id_ for part in parts for id_ in part.input_ids]

    def encode_markup(self, markup: str) -> Encoded:
        return Encoded(self._ids("text", markup))

    def encode_target(self, text: str) -> list[int]:
        return self._ids("text_target", self.escape(text))

    def encode_corpus(self, texts: Sequence[str]) -> list[list[int]]:
        return list(map(self.encode, texts))

    def decode(self, ids: Sequence[int], special: bool = False) -> str:
        known = [int(id_) for id_ in ids if id_ < self._size]
        return self.tokenizer.decode(
            known, skip_special_tokens=not special, clean_up_tokenization_spaces=False
        )

    @cached_property
    def _size(self) -> int:
        return max(len(self.tokenizer), max(self.tokenizer.get_vocab().values()) + 1)


def keep_pairs_apart(tokenizer: Any, backend: Any = None) -> None:
    """As `with_pair` does, in a tokenizer such as GPT-2's, which would run two texts together."""
    backend = backend or getattr(tokenizer, "backend_tokenizer", None)
    if backend and not backend.num_special_tokens_to_add(True):
        end_id = codec_of(tokenizer).end_id
        end = tokenizer.convert_ids_to_tokens(end_id)
        backend.post_processor = processors.TemplateProcessing("$A", ["$A", end, "$B"], [(end, end_id)])


def codec_of(tokenizer: Any) -> Codec:
    return Codec(tokenizer) if hasattr(tokenizer, "backend_tokenizer") else PythonCodec(tokenizer)

"""A tokenizer as llama.cpp takes it. A file can only name the pattern that splits text into words."""

import json
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from tokenizers import Regex, Tokenizer, pre_tokenizers

from ignite_lm.data.tokenization.codec import Codec
from ignite_lm.data.tokenization.tokenizer import MARKED_WORDS, WORDS
from ignite_lm.errors import InputError
from ignite_lm.store.migrate import FIRST_WORDS
from ignite_lm.tools.export.texts import AWKWARD

_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# By llama.cpp's names. Where there are several, each splits what the one before has left.
_PATTERNS = {
    "gpt-2": [WORDS],
    "smollm": [r"\p{N}", WORDS],
    "qwen2": [_LLAMA3.replace("{1,3}", "")],
    "smaug-bpe": [_LLAMA3],
    "bloom": [r" ?[^(\s|.,!?…。，、।۔،)]+"],
    "qwen35": [MARKED_WORDS],
}


class Vocabulary(NamedTuple):
    settings: dict[str, Any]  # for GGUFWriter: the name after `add_`, and the value
    differing: float = 0.0  # the share of the texts that are known to get other tokens


def _refusal(what: str) -> InputError:
    return InputError(f"llama.cpp cannot express this tokenizer: {what}. Serve the model with transformers.")


def _splitter(patterns: Sequence[str]) -> Any:
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    return pre_tokenizers.Sequence(
        [*steps, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )


def _splits_as(backend: Any, patterns: Sequence[str]) -> bool:
    ours, theirs = backend.pre_tokenizer, _splitter(patterns)
    return all(
        [word for word, _ in ours.pre_tokenize_str(text)]
        == [word for word, _ in theirs.pre_tokenize_str(text)]
        for text in AWKWARD
    )


def _nearest(spec: dict[str, Any], texts: Sequence[str]) -> tuple[float, str]:
    """The least share of `texts` that get other tokens, and its pattern."""
    tokenizer, shares = Tokenizer.from_str(json.dumps(spec | {"truncation": None, "padding": None})), []
    expected = [each.ids for each in tokenizer.encode_batch(list(texts))]
    for name, patterns in _PATTERNS.items():
        tokenizer.pre_tokenizer = _splitter(patterns)
        pairs = zip(tokenizer.encode_batch(list(texts)), expected, strict=True)
        shares.append((statistics.fmean(found.ids != ids for found, ids in pairs), name))
    return min(shares, key=lambda share: share[0])


def _byte_pairs(codec: Codec, spec: dict[str, Any], texts: Sequence[str]) -> Vocabulary:
    backend, model, differing = codec.tokenizer.backend_tokenizer, spec["model"], 0.0
    if not codec.byte_level:
        raise _refusal("its BPE is not byte-level, as a SentencePiece model's is not")
    steps = (spec["normalizer"] or {}).get("normalizers", [spec["normalizer"]] if spec["normalizer"] else [])
    if odd := [step["type"] for step in steps if step["type"] != "NFC"]:
        raise _refusal(f"it has the normalizer {odd[0]}")
    name = next((name for name, patterns in _PATTERNS.items() if _splits_as(backend, patterns)), None)
    if not name and _splits_as(backend, [FIRST_WORDS]):
        differing, name = _nearest(spec, texts)
    if not name:
        raise _refusal("it splits text into words by a pattern of its own")
    name = "llama-bpe" if name == "smaug-bpe" and model.get("ignore_merges") else name
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    if not merges:
        raise _refusal("it has no merges")
    return Vocabulary({"tokenizer_model": "gpt2", "tokenizer_pre": name, "token_merges": merges}, differing)


def _word_pieces(spec: dict[str, Any]) -> Vocabulary:
    normalizer = spec["normalizer"] or {}
    if not (
        normalizer.get("type") == "BertNormalizer"
        and normalizer["lowercase"]
        and normalizer["strip_accents"] is not False
    ):
        raise InputError(
            "llama.cpp lowercases all WordPiece text and strips its accents, and this tokenizer does not. "
            "Export it with --format onnx."
        )
    if added := [token["content"] for token in spec["added_tokens"] if not token["special"]]:
        raise InputError(
            f"llama.cpp would find the added token {added[0]!r} otherwise than WordPiece does. "
            "Export it with --format onnx."
        )
    return Vocabulary({"tokenizer_model": "bert", "tokenizer_pre": "default"})


def describe(codec: Codec, rows: int, texts: Sequence[str]) -> Vocabulary:
    """`rows` is the size of the model's embedding, which may have some to spare."""
    from gguf import TokenType

    tokenizer = codec.tokenizer
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise _refusal(f"{type(tokenizer).__name__} is written in Python")
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    if (kind := spec["model"]["type"]) not in ("BPE", "WordPiece"):
        raise _refusal(f"it is a {kind} model")
    found = _byte_pairs(codec, spec, texts) if kind == "BPE" else _word_pieces(spec)
    tokens = [(f"[UNUSED{id_}]", TokenType.UNUSED) for id_ in range(rows)]
    for text, id_ in spec["model"]["vocab"].items():
        # There, the pieces that start a word are marked, and not those that go on.
        piece = text if kind == "BPE" else text[2:] if text.startswith("##") and text[2:] else f"▁{text}"
        tokens[id_] = (piece, TokenType.NORMAL)
    for token in spec["added_tokens"]:
        tokens[token["id"]] = (
            token["content"],
            TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED,
        )
    if twice := [text for text, count in Counter(text for text, _ in tokens).items() if count > 1]:
        raise _refusal(f"it would have the token {twice[0]!r} twice")
    if len(codec.prefix) > 1 or len(codec.suffix) > 1:
        raise _refusal("it puts several special tokens around a text")
    own = {"token_list": [text for text, _ in tokens], "token_types": [kind for _, kind in tokens]}
    own |= {
        "bos_token_id": [*codec.prefix, codec.start_id][0],
        "eos_token_id": [*codec.suffix, codec.end_id][0],
    }
    own |= {"add_bos_token": bool(codec.prefix), "add_eos_token": bool(codec.suffix)}
    ids = {
        f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("unk", "pad", "sep", "mask")
    }
    return found._replace(
        settings=found.settings | own | {name: id_ for name, id_ in ids.items() if id_ is not None}
    )

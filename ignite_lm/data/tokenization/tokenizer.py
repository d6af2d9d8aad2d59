"""Loading and training tokenizers."""

import re
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import regex
import sentencepiece
from huggingface_hub import try_to_load_from_cache
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)
from transformers import AutoTokenizer, TokenizersBackend

from ignite_lm.data.tokenization.codec import PROBE
from ignite_lm.errors import InputError, first_line
from ignite_lm.store import atomic

_USUAL_NAMES = {"bos": "<s>", "eos": "</s>", "pad": "<pad>", "unk": "<unk>", "mask": "<mask>"}
_USUAL_NAMES |= {"cls": "[CLS]", "sep": "[SEP]"}
_SPACED = ("a b", " a  b ")
_SAMPLE = 32 << 20  # characters to train on, at most
# llama.cpp has both patterns. GPT-2's cuts a word at each combining mark, which Hindi and Thai are full of.
WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
MARKED_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_UNKNOWN = " <unk>"  # WikiText's, which they would split in three
_TRAINED_APART = re.compile(rf"{_UNKNOWN}|(\S{{256}}|\s{{256}})")
_SPECIAL_TOKEN_TEMPLATES = {
    "masked": ("<s> $A </s>", "<s> $A </s> $B </s>"),
    "seq2seq": ("$A </s>", "$A </s> $B </s>"),
}


def _follow_whitespace_rules(backend: Tokenizer, pieces: Any) -> None:
    """Older releases of transformers leave out the file's rules for leading and repeated spaces."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    rules = ModelProto.FromString(pieces.serialized_model_proto()).normalizer_spec
    steps: list[Any] = (
        [normalizers.Precompiled(rules.precompiled_charsmap)] if rules.precompiled_charsmap else []
    )
    if rules.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(r"\A +| +\z"), ""), normalizers.Replace(Regex(" {2,}"), " ")]
    if rules.add_dummy_prefix:
        steps.append(normalizers.Prepend(" "))
        backend.decoder = decoders.Sequence([backend.decoder, decoders.Fuse(), decoders.Strip(" ", 1, 0)])
    backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])
    backend.pre_tokenizer = None


def _from_sentencepiece(path: Path) -> Any:
    try:
        pieces = sentencepiece.SentencePieceProcessor(model_file=str(path))
    except (OSError, RuntimeError, ValueError):
        raise InputError(
            f"--tokenizer {path} is not a SentencePiece model. For other tokenizers, name their folder."
        ) from None
    ids = {"bos": pieces.bos_id(), "eos": pieces.eos_id(), "pad": pieces.pad_id(), "unk": pieces.unk_id()}
    special = {f"{role}_token": pieces.id_to_piece(id_) for role, id_ in ids.items() if id_ >= 0}
    for piece in ("<mask>", "[MASK]"):
        if pieces.piece_to_id(piece) != pieces.unk_id():
            special["mask_token"] = piece
    # transformers knows the format only by this file name.
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copy(path, Path(folder, "tokenizer.model"))
        converted = TokenizersBackend.from_pretrained(str(copy), **special)
    backend = converted.backend_tokenizer

    def agrees() -> bool:
        return all(
            backend.encode(text, add_special_tokens=False).ids == pieces.encode(text) for text in _SPACED
        )

    if not agrees():
        _follow_whitespace_rules(backend, pieces)
    if not agrees():
        raise InputError(
            f"transformers would split text otherwise than {path} does. Name its tokenizer's folder."
        )
    return TokenizersBackend(tokenizer_object=backend, **special)


def load_tokenizer(name: str, option: str = "--tokenizer") -> Any:
    """`option` is the one that named it."""
    path = Path(name).expanduser()
    if path.is_file() and path.name != "tokenizer.json":
        return _from_sentencepiece(path)
    folder = path.parent if path.is_file() else path
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            folder if folder.is_dir() else name, trust_remote_code=False
        )
    except Exception as error:  # the hub's client lets its transport's errors through
        what = "the model" if option == "--model" else "a tokenizer from"
        raise InputError(
            f"Cannot load {what} {name}: {first_line(error)}. Check the name, the network and "
            "`hf auth login`, or give --tokenizer a folder or a SentencePiece file."
        ) from None
    # A folder with only a model's config loads as a tokenizer that has no words.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise InputError(f"{name} has no tokenizer. Name one with --tokenizer.")
    return _as_defined(tokenizer, str(folder) if folder.is_dir() else name)


def _file_of(where: str, name: str) -> str | None:
    """From a folder, or from the hub's cache, which loading the tokenizer has just filled."""
    if Path(where).is_dir():
        return str(Path(where, name)) if Path(where, name).is_file() else None
    return found if isinstance(found := try_to_load_from_cache(where, name), str) else None


def _as_defined(loaded: Any, where: str) -> Any:
    """AutoTokenizer rebuilds a tokenizer as its model's family has it, whatever tokenizer.json says."""
    # A translation model's class is needed for its languages.
    if hasattr(loaded, "src_lang") or not (file := _file_of(where, "tokenizer.json")):
        return loaded
    defined = Tokenizer.from_file(file)
    defined.no_truncation()
    defined.no_padding()
    if loaded.encode(PROBE, add_special_tokens=False) == defined.encode(PROBE, add_special_tokens=False).ids:
        return loaded
    settings = atomic.read_json(Path(config)) if (config := _file_of(where, "config.json")) else {}
    special = {}
    for role, usual in _USUAL_NAMES.items():
        id_ = settings.get(f"{role}_token_id")
        numbered = defined.id_to_token(id_) if isinstance(id_, int) and id_ >= 0 else None
        candidates = (getattr(loaded, f"{role}_token"), numbered, usual)
        special[f"{role}_token"] = next(
            (t for t in candidates if t and defined.token_to_id(t) is not None), None
        )
    kept = {"chat_template": loaded.chat_template, "model_max_length": loaded.model_max_length}
    special = {role: token for role, token in special.items() if token}
    return TokenizersBackend(tokenizer_object=defined, clean_up_tokenization_spaces=False, **special, **kept)


def add_tokens(tokenizer: Any, typed: Iterable[str]) -> None:
    tokens = list(map(typed_token, typed))
    # A line break that was normalised like the text would match every space.
    tokenizer.add_tokens([AddedToken(t, normalized=False) if t.isspace() else t for t in tokens])
    # A byte-level vocabulary spells bytes with letters such as é, and would decode these as bytes.
    if garbled := [
        t
        for t in tokens
        if "\ufffd" in tokenizer.decode(tokenizer.convert_tokens_to_ids([t])) and "\ufffd" not in t
    ]:
        raise InputError(
            f"--add-token {garbled[0]}: this tokenizer would write it as broken text. "
            "It needs no such token, so drop it."
        )


def typed_token(typed: str) -> str:
    return {r"\n": "\n", r"\t": "\t"}.get(typed, typed)


def _thinned(texts: Iterable[str]) -> list[str]:
    """Every n-th text, with n doubled as often as the sample outgrows its bound."""
    kept: list[str] = []
    stride, size = 1, 0
    for index, text in enumerate(texts):
        if index % stride == 0:
            kept.append(text)
            size += len(text)
            if size > _SAMPLE and len(kept) > 1:
                kept, stride = kept[::2], stride * 2
                size = sum(map(len, kept))
    return kept


def _has_many_marks(texts: list[str]) -> bool:
    text = "".join(own[:1000] for own in texts[:: 1 + len(texts) // 1000])
    return len(regex.findall(r"\p{L}\p{M}", text)) > 0.002 * len(text)


def train_tokenizer(texts: Iterable[str], size: int, lm_type: str) -> Any:
    """Byte-level BPE: it has no unknown token, and gives any text back unchanged."""
    sample = _thinned(texts)
    words = MARKED_WORDS if _has_many_marks(sample) else WORDS
    whole = [_UNKNOWN] if any(_UNKNOWN in text for text in sample) else []
    # Training takes time by the square of a word's length.
    sample = [part for text in sample for part in _TRAINED_APART.split(text) if part]
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(words), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "mask_token": "<mask>"}
    trainer = trainers.BpeTrainer(
        vocab_size=size - len(whole),
        min_frequency=2,
        special_tokens=list(special.values()),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(sample, trainer)
    backend.add_tokens([AddedToken(token, normalized=False) for token in whole])
    if lm_type in _SPECIAL_TOKEN_TEMPLATES:
        single, pair = _SPECIAL_TOKEN_TEMPLATES[lm_type]
        backend.post_processor = processors.TemplateProcessing(single, pair, [("<s>", 0), ("</s>", 1)])
    if lm_type == "masked":
        special |= {"cls_token": "<s>", "sep_token": "</s>"}
    return TokenizersBackend(tokenizer_object=backend, clean_up_tokenization_spaces=False, **special)

"""Loading and training tokenizers."""

import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import sentencepiece
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, TokenizersBackend

from ignite_lm import console
from ignite_lm.errors import InputError, first_line

_SPACED = ("a b", " a  b ")
_SAMPLE = 32 << 20  # characters to train on, at most
# Words keep their combining marks, a line end is a token, and WikiText's <unk> can become one.
_WORDS = (
    r" ?<unk>| ?\n| ?'?[\p{L}\p{M}]{1,64}| ?\p{N}{1,64}| ?[^\s\p{L}\p{M}\p{N}]{1,64}|[^\S\n]{1,64}(?!\S)|\s"
)
_SPECIAL_TOKEN_TEMPLATES = {
    "masked": ("<s> $A </s>", "<s> $A </s> $B </s>"),
    "seq2seq": ("$A </s>", "$A </s> $B </s>"),
}


def _follow_whitespace_rules(backend: Tokenizer, pieces: Any) -> None:
    """Older releases of transformers leave out the file's rules for leading and repeated spaces."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    rules = ModelProto.FromString(pieces.serialized_model_proto()).normalizer_spec
    steps = [normalizers.Precompiled(rules.precompiled_charsmap)] if rules.precompiled_charsmap else []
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
        console.notice(f"{path} is converted for transformers, and then splits some text in another way.")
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
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise InputError(
            f"{name} has no tokenizer that the tokenizers library runs. Name one with --tokenizer."
        )
    return tokenizer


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


def train_tokenizer(texts: Iterable[str], size: int, lm_type: str) -> Any:
    """Byte-level BPE: it has no unknown token, and gives any text back unchanged."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "mask_token": "<mask>"}
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        min_frequency=2,
        special_tokens=list(special.values()),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(_thinned(texts), trainer)
    if backend.get_vocab_size() < size:
        console.notice(f"The text gives a vocabulary of {backend.get_vocab_size():,}, not {size:,}.")
    if lm_type in _SPECIAL_TOKEN_TEMPLATES:
        single, pair = _SPECIAL_TOKEN_TEMPLATES[lm_type]
        backend.post_processor = processors.TemplateProcessing(single, pair, [("<s>", 0), ("</s>", 1)])
    if lm_type == "masked":
        special |= {"cls_token": "<s>", "sep_token": "</s>"}
    return TokenizersBackend(tokenizer_object=backend, clean_up_tokenization_spaces=False, **special)

"""Made-up text with a vocabulary of a real size, for benchmarks that have no network."""

import json
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import TokenizersBackend

VOCABULARIES = {"gpt2": 50_257, "bert": 30_522}
_SPECIAL = {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "pad", "mask", "unk")}


def _tokenizer(size: int, encoder: bool) -> TokenizersBackend:
    words = [*_SPECIAL.values(), *(f"w{number}" for number in range(size - len(_SPECIAL)))]
    backend = Tokenizer(models.WordLevel({word: id_ for id_, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    if encoder:
        ends = [("<bos>", 0), ("<eos>", 1)]
        backend.post_processor = processors.TemplateProcessing("<bos> $A <eos>", special_tokens=ends)
    return TokenizersBackend(tokenizer_object=backend, **_SPECIAL)


def write(folder: Path) -> None:
    """`text.txt`, `pairs.jsonl` with rows of uneven length, and a tokenizer of each size."""
    rng = np.random.default_rng(0)

    def words(count: int) -> str:
        return " ".join(f"w{number}" for number in rng.zipf(1.2, count) % 30_000)

    def uneven(median: int) -> str:
        return words(int(np.clip(rng.lognormal(np.log(median), 0.7), 2, 4 * median)))

    for name, size in VOCABULARIES.items():
        _tokenizer(size, encoder=name == "bert").save_pretrained(folder / name)
    (folder / "text.txt").write_text("".join(words(200) + "\n" for _ in range(6000)))
    rows = ({"source": uneven(80), "target": uneven(40)} for _ in range(4000))
    (folder / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

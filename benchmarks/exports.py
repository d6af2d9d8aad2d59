"""A classifier's ONNX exports beside its torch model: size, accuracy and speed on a CPU.

python benchmarks/exports.py TEST.csv RUN/best EXPORT [EXPORT ...]

The table's first column is the text and its second the label.
An export needs only onnxruntime and tokenizers.
"""

import argparse
import csv
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

Model = Callable[[list[str]], list[int]]


def in_onnxruntime(folder: Path) -> Model:
    from onnxruntime import InferenceSession
    from tokenizers import Tokenizer

    tokenizer, session = (
        Tokenizer.from_file(str(folder / "tokenizer.json")),
        InferenceSession(folder / "model.onnx"),
    )
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from tokenizers 1.0
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}

    def run(texts: list[str]) -> list[int]:
        rows = tokenizer.encode_batch(texts)
        feed = {
            each.name: np.array([getattr(row, fields[each.name]) for row in rows])
            for each in session.get_inputs()
        }
        return session.run(None, feed)[0].argmax(-1).tolist()

    return run


def in_torch(folder: Path) -> Model:
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)

    @torch.inference_mode()
    def run(texts: list[str]) -> list[int]:
        return model(**tokenizer(texts, padding=True, return_tensors="pt")).logits.argmax(-1).tolist()

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("models", type=Path, nargs="+")
    options = parser.parse_args()
    with options.table.open(encoding="utf-8", newline="") as file:
        _, *rows = csv.reader(file)
    rows.sort(key=lambda row: len(row[0]))
    texts = [row[0] for row in rows]
    for folder in options.models:
        model = (in_onnxruntime if (folder / "model.onnx").exists() else in_torch)(folder)
        names, alone = json.loads((folder / "config.json").read_text())["id2label"], []
        for text in texts[:: 1 + len(texts) // 200]:
            start = time.perf_counter()
            model([text])
            alone.append(time.perf_counter() - start)
        start = time.perf_counter()
        found = [names[str(id_)] for at in range(0, len(texts), 32) for id_ in model(texts[at : at + 32])]
        speed = len(texts) / (time.perf_counter() - start)
        accuracy = statistics.fmean(name == row[1] for name, row in zip(found, rows, strict=True))
        size = sum(path.stat().st_size for path in folder.glob("model*")) / 1e6
        print(
            f"{folder}: {size:.0f} MB, accuracy {accuracy:.4f}, {1e3 * statistics.median(alone):.1f} ms for "
            f"one text, {speed:.0f} texts/s in batches of 32"
        )


if __name__ == "__main__":
    main()

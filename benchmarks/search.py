"""How well `search` ranks XQuAD's passages, and what a query costs in a large corpus, on one thread.

python benchmarks/search.py data --passages 100000

The large corpus has made-up passages of 30 words, and random vectors in place of the model's.
"""

import argparse
import json
import random
import resource
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

import ignite_lm
from ignite_lm.running.using.searching import RANKINGS
from outcome.cells import MINILM


def median_ms(work: Callable[[str], object], queries: Sequence[str]) -> float:
    def seconds(query: str) -> float:
        started = time.process_time()
        work(query)
        return time.process_time() - started

    return 1e3 * statistics.median(map(seconds, queries))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--passages", type=int, default=100_000)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    files = (arguments.data / f"xquad/{split}.jsonl" for split in ("train", "valid"))
    train, asked = ([json.loads(line) for line in file.open(encoding="utf-8")] for file in files)
    passages, queries = list({row["positive"]: 0 for row in train + asked}), [row["query"] for row in asked]
    with tempfile.TemporaryDirectory() as work:
        model = ignite_lm.load(MINILM, cache_dir=work)
        for by in RANKINGS:
            found = zip(model.search(queries, passages, 10, by), asked, strict=True)
            hits = np.array([[hit["text"] == row["positive"] for hit in own["hits"]] for own, row in found])
            print(f"--by {by}: nDCG@10 {(hits / np.log2(np.arange(2, 12))).sum(1).mean():.3f}")

        words, rng, embedded = " ".join(passages).split(), np.random.default_rng(0), model._embedded
        with (corpus := Path(work, "corpus.txt")).open("w", encoding="utf-8") as file:
            file.writelines(" ".join(random.choices(words, k=30)) + "\n" for _ in range(arguments.passages))
        model._embedded = lambda texts, prompt: (
            embedded(texts, prompt) if prompt == "query" else rng.random((len(texts), 384), np.float32)
        )
        started = time.process_time()
        model.search(queries[0], corpus)
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"The first search, without embedding: {time.process_time() - started:.0f} s, {memory:,.0f} MB")
        vectors = rng.random((arguments.passages, 384), np.float32)
        sides = {
            "search": lambda query: model.search(query, corpus),
            "encoding and a NumPy product": lambda query: (vectors @ embedded([query], "query")[0]).argmax(),
        }
        print(", ".join(f"{name} {median_ms(own, queries[:50]):.1f} ms" for name, own in sides.items()))


if __name__ == "__main__":
    main()

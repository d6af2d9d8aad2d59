"""The test score of each stage of a search, over several seeds, with each command's CPU seconds.

python benchmarks/retrieval.py data --work /tmp/retrieval

XQuAD's questions search all its 240 passages. Banking77's search the passages of their split, and any of
their intent is right. Results are kept in the work folder. While you tune, use --split valid.
"""

import argparse
import json
import shlex
import shutil
import statistics
from pathlib import Path
from typing import Any

from outcome.cells import CELLS, DISTILBERT, MINILM, Row
from outcomes import HERE, timed, write

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
RUNS = {
    "start": f"embed --eval-only --model {MINILM}",
    "embed": "embed",
    "mined": "embed --mine-negatives 1",
    "reranker": f"rerank --eval-only --model {RERANKER}",
    "rerank": "rerank",
    "plain": f"embed --model {DISTILBERT} --epochs 1",
    "plain-mined": f"embed --model {DISTILBERT} --epochs 1 --mine-negatives 1",
}
STAGES = {
    "BM25": ("start", "bm25_"),
    "MiniLM": ("start", ""),
    "MiniLM fused with BM25": ("start", "fused_"),
    "MiniLM after `embed`": ("embed", ""),
    "that, fused with BM25": ("embed", "fused_"),
    "MiniLM after `embed --mine-negatives 1`": ("mined", ""),
    "the untrained fusion, reranked by ms-marco-MiniLM": ("reranker", ""),
    "the same after `rerank`": ("rerank", ""),
    "DistilBERT after `embed`": ("plain", ""),
    "DistilBERT after `embed --mine-negatives 1`": ("plain-mined", ""),
}


def write_xquad(data: Path, folder: Path) -> str:
    """In BEIR's form. No passage has questions in two splits."""
    train, test = (
        list(map(json.loads, (data / f"xquad/{name}.jsonl").read_text("utf-8").splitlines()))
        for name in ("train", "valid")
    )
    places = {text: at for at, text in enumerate(dict.fromkeys(row["positive"] for row in train + test))}
    rows: list[Row] = [row | {"_id": at, "text": row["query"]} for at, row in enumerate(train + test)]
    write({"queries": rows, "corpus": [{"_id": at, "text": text} for text, at in places.items()]}, folder)
    lines: dict[str, list[str]] = {
        split: ["query-id\tcorpus-id\tscore"] for split in ("train", "dev", "test")
    }
    for at, row in enumerate(rows):
        place = places[row["positive"]]
        lines["test" if at >= len(train) else "train" if place % 5 else "dev"].append(f"{at}\t{place}\t1")
    (folder / "qrels").mkdir(exist_ok=True)
    for split, own in lines.items():
        (folder / f"qrels/{split}.tsv").write_text("\n".join(own) + "\n")
    return f"--data {folder}"


def write_banking(data: Path, folder: Path) -> str:
    write(CELLS["banking77-pairs"].read(data), folder)
    return f"--data {folder} --class-column class"


DATA = {"xquad": write_xquad, "banking77": write_banking}


def scores(name: str, command: str, work: Path, split: str) -> dict[str, Any]:
    if not (kept := work / f"{name}-{split}.json").exists():
        shutil.rmtree(run := work / name, ignore_errors=True)
        more = ["--skip-test"] * (split == "valid" and "--eval-only" not in command)
        words = ["-m", "ignite_lm.run", *shlex.split(command), *more, "--run-dir", str(run)]
        cost = timed(words, work, HERE.parent)[1]
        kept.write_text(json.dumps(json.loads((run / "metrics.json").read_text())[split] | cost))
        shutil.rmtree(run)
    return json.loads(kept.read_text())


def cell(runs: list[dict[str, Any]], prefix: str) -> str:
    each = [run[f"{prefix}ndcg_at_10"] for run in runs]
    spread = f" ({min(each):.3f} to {max(each):.3f})" * (len(each) > 1)
    seconds = f", {statistics.median(run['seconds'] for run in runs):.0f} s" * (not prefix)
    return f"{statistics.fmean(each):.3f}{spread}{seconds}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=lambda name: Path(name).resolve(), required=True)
    parser.add_argument("--sets", nargs="*", choices=list(DATA), default=list(DATA))
    parser.add_argument("--runs", nargs="*", choices=list(RUNS), default=list(RUNS))
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--split", choices=("valid", "test"), default="test")
    arguments = parser.parse_args()
    work, found = arguments.work, {}
    for name in arguments.sets:
        data = DATA[name](arguments.data, work / name)
        for run in arguments.runs:
            seeds = [0] if "--eval-only" in RUNS[run] else arguments.seeds
            found[name, run] = [
                scores(f"{name}-{run}-{seed}", f"{RUNS[run]} {data} --seed {seed}", work, arguments.split)
                for seed in seeds
            ]
    print("| Stage |", " | ".join(arguments.sets), "|\n|---|" + "---|" * len(arguments.sets))
    for stage, (run, prefix) in STAGES.items():
        if run in arguments.runs:
            print(f"| {stage} |", " | ".join(cell(found[name, run], prefix) for name in arguments.sets), "|")


if __name__ == "__main__":
    main()

"""How many of the labels that were changed at random in Banking77 `audit` puts first.

python benchmarks/wrong_labels.py data --work /tmp/wrong-labels
"""

import argparse
import json
import random
import shutil
from pathlib import Path

from outcome.cells import CELLS
from outcomes import HERE, timed, write

CHANGED = 500


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=lambda name: Path(name).resolve(), required=True)
    arguments = parser.parse_args()
    splits, work, rng = CELLS["banking77"].read(arguments.data), arguments.work, random.Random(0)
    rows = [row | {"changed": False} for row in splits["train"] + splits["valid"]]
    labels = {row["label"] for row in rows}
    for row in rng.sample(rows, CHANGED):
        row |= {"label": rng.choice(sorted(labels - {row["label"]})), "changed": True}
    write({"train": rows}, work / "data")
    shutil.rmtree(work / "run", ignore_errors=True)
    for command in ("classify --data data --run-dir run", "audit run --output doubts.jsonl"):
        timed(["-m", "ignite_lm.run", *command.split()], work, HERE.parent)
    found = [json.loads(line)["changed"] for line in (work / "doubts.jsonl").read_text().splitlines()]
    for first in (CHANGED, 2 * CHANGED):
        print(f"{sum(found[:first])} of the {CHANGED} changed rows are among the first {first:,}.")


if __name__ == "__main__":
    main()

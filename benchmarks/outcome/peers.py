"""The other ways to do a cell's job. Each is a whole program that uses nothing of ignite_lm.

python -m outcome.peers METHOD WORKLOAD FOLDER SETTINGS

It reads the folder's train, valid and test files, and prints its answers to the last two as JSON.
"""

import json
import sys
from pathlib import Path

from outcome import labelling, pairs


def main() -> None:
    method, workload, folder, settings = sys.argv[1:]
    files = Path(folder).glob("*.jsonl")
    data = {path.stem: list(map(json.loads, path.read_text("utf-8").splitlines())) for path in files}
    family = labelling if workload in ("classify", "tag") else pairs
    print("\n" + json.dumps(getattr(family, method)(workload, data, **json.loads(settings))))


if __name__ == "__main__":
    main()

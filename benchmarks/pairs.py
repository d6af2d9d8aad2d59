"""Memory and time to the first update with many pairs, at a first and a second start. For Linux.

python benchmarks/pairs.py --pairs 5000000
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WORDS = ["".join(letters) for letters in itertools.product("bdkmst", "aeiou", "lnr", "aio", "gpz")]
MODEL = "--arch t5 --embed-dim 32 --num-layers 1 --tokenizer train --vocab-size 2000 --max-length 64"
HANDLER = """import os
from ignite.engine import Events
def attach(run):
    run.trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: os._exit(0))
"""


def write_pairs(path: Path, count: int) -> None:
    rng = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            source, target = (" ".join(rng.choices(WORDS, k=size)) for size in (12, 6))
            file.write(json.dumps({"source": source, "target": target}) + "\n")


def together_mb(pid: int) -> float:
    """Of a process and its workers, with the pages that they share counted once."""
    total = 0.0
    with contextlib.suppress(OSError, TypeError):
        total = int(re.search(r"Pss: +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())[1]) / 1024  # type: ignore[index]
        total += sum(map(together_mb, map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())))
    return total


def first_update(label: str, data: str, home: Path) -> None:
    command = [sys.executable, "-m", "ignite_lm.run", "seq2seq", "--data", data, *MODEL.split()]
    command += ["--no-eval-first", "--handler", "stop.py", "--cache-dir", "cache"]
    started, together = time.monotonic(), 0.0
    process = subprocess.Popen(command, cwd=home, stdout=subprocess.DEVNULL)
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        together = max(together, together_mb(process.pid))
        time.sleep(0.2)
    _, status, usage = ended
    if status:
        sys.exit(f"{label} failed.")
    print(
        f"{label}: the first update after {time.monotonic() - started:.1f} s; "
        f"{usage.ru_maxrss / 1024:,.0f} MB in the largest process, and {together:,.0f} MB in all",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=5_000_000)
    count = parser.parse_args().pairs
    with tempfile.TemporaryDirectory() as folder:
        (home := Path(folder)).joinpath("stop.py").write_text(HANDLER)
        for size in (200, count):
            write_pairs(home / f"{size}.jsonl", size)
        time.sleep(2)  # until then the cache does not trust a file's time stamp
        for start in ("first", "second"):
            for size in (count, 200):
                first_update(f"{size:,} pairs, {start} start", f"{size}.jsonl", home)


if __name__ == "__main__":
    main()

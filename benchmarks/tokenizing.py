"""Time and memory of tokenizing a growing corpus, and the time to the first update once it is cached.

python benchmarks/tokenizing.py WIKITEXT_2/train.txt
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FIRST_UPDATE = """
import os
from ignite.engine import Events

def attach(run):
    run.trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: os._exit(0))
"""


def timed(home: Path, *more: str) -> tuple[float, float, float]:
    """Seconds, cores in use, and peak MB."""
    command = [
        sys.executable,
        "-m",
        "ignite_lm.run",
        "wikitext",
        "--data",
        "text.txt",
        "--cache-dir",
        "cache",
    ]
    started = time.perf_counter()
    _, status, usage = os.wait4(
        subprocess.Popen([*command, *more], cwd=home, stdout=subprocess.DEVNULL).pid, 0
    )
    if status:
        sys.exit("The run failed.")
    seconds = time.perf_counter() - started
    return seconds, (usage.ru_utime + usage.ru_stime) / seconds, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--times", type=int, nargs="+", default=[10, 50], help="copies of the text")
    parser.add_argument("--one-line", action="store_true", help="take its line breaks out")
    arguments = parser.parse_args()
    text = arguments.text.read_bytes().replace(b"\n", b" " if arguments.one_line else b"\n")
    for times in arguments.times:
        with tempfile.TemporaryDirectory() as folder:
            home = Path(folder)
            (home / "first.py").write_text(FIRST_UPDATE)
            with (home / "text.txt").open("wb") as file:
                file.writelines([text] * times)
            seconds, cores, memory = timed(home, "--prepare-only")
            again = timed(home, "--handler", "first.py")[0]
        print(
            f"{len(text) * times / 1e6:,.0f} MB: {seconds:.0f} s on {cores:.1f} cores in {memory:,.0f} MB; "
            f"a second start makes its first update after {again:.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()

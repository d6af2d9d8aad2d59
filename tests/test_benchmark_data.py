"""The script that makes the benchmarks' data, on an invented copy of one source."""

import subprocess
import sys
from pathlib import Path

import tiny

RATINGS = "jeknov/EMNLP_17_submission/ed7b6678135001519006365cb36855ccc17aa54e/emnlp_data_medians.csv"


def make(name):
    options = ["--only", name, "--mirror", Path("mirror").resolve().as_uri()]
    command = [sys.executable, tiny.ROOT / "benchmarks/data.py", "data", *options]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_folder_has_the_derived_rows_and_their_credits():
    source = Path("mirror", RATINGS)
    source.parent.mkdir(parents=True)
    rows = ["mr,sys_ref,informativeness,naturalness,quality", "hello(),Hello.,6,6,6", "hello(),Hi.,6,6,5"]
    source.write_text("\n".join([*rows, "hello(),Hi hi.,6,5,5", "hello(),Call 555 0100.,1,1,1"]))
    assert "another sample" in make("nlg-ratings").stdout
    found = [row for split in ("train", "valid") for row in tiny.lines(f"data/nlg-ratings/{split}.jsonl")]
    assert found == [{"prompt": "hello()", "chosen": "Hello.", "rejected": "Hi hi."}]
    notice = Path("data/nlg-ratings/NOTICE").read_text("utf-8")
    assert "Novikova" in notice and "MIT" in notice


def test_a_source_that_cannot_be_had_is_named():
    done = make("e2e")
    assert done.returncode == 1 and "Cannot make e2e" in done.stderr and not Path("data").exists()

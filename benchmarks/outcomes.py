"""What the command with no options gives, and in how many CPU seconds, beside other ways to do the job.

python benchmarks/outcomes.py data --work /tmp/outcomes --sides ignite_lm simple frozen usual

Each side is a whole process on one thread, and is scored on the cell's test rows. Results are kept in the
work folder, and only ignite_lm's are measured again. While you tune, use --split valid.
"""

import argparse
import json
import os
import shlex
import shutil
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from ignite_lm.models.patches.allocator import TUNABLES
from outcome.cells import CELLS, OUR_ENCODER, Cell, Splits
from outcome.pairs import nearest, right_ones
from outcome.scores import score, standard_error

SIDES = ("ignite_lm", "simple", "frozen", "usual", "earlier")
HERE = Path(__file__).resolve().parent


def timed(command: list[str], work: Path, package: Path) -> tuple[str, dict[str, float]]:
    """What it printed, and what it cost."""
    threads = dict.fromkeys(("OMP_NUM_THREADS", "RAYON_NUM_THREADS"), "1")
    env = os.environ | threads | {"GLIBC_TUNABLES": TUNABLES, "PYTHONPATH": str(package)}
    with (work / f"output-{os.getpid()}.txt").open("w+") as output:
        process = subprocess.Popen(
            [sys.executable, *command], cwd=work, env=env, stdout=output, stderr=output
        )
        _, status, usage = os.wait4(process.pid, 0)
        output.seek(0)
        printed = output.read()
    if status:
        sys.exit(f"{shlex.join(command)} failed:\n{printed[-2000:]}")
    return printed, {"seconds": usage.ru_utime + usage.ru_stime, "MB": usage.ru_maxrss / 1024}


def spread(values: list[float], form: str) -> str:
    """The median, and the range of several."""
    middle = format(statistics.median(values), form)
    return f"{middle} ({min(values):{form}} to {max(values):{form}})" if len(values) > 1 else middle


def compared(runs: list[tuple[float, float]]) -> str:
    """Three cells from our seconds and the other side's in each run: both medians, and their ratio."""
    ours, other = (statistics.median(side) for side in zip(*runs, strict=True))
    return f"{ours:.1f} | {other:.1f} | {spread([other / ours for ours, other in runs], '.2f')}"


def write(splits: Splits, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for split, rows in splits.items():
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_scores(run: Path) -> dict[str, Any]:
    return json.loads((run / "metrics.json").read_text())["test"]


def answers_of(workload: str, run: Path, rows: list[dict[str, Any]]) -> list[Any]:
    """From the run's own predictions. Those that it does not make are not timed."""
    import ignite_lm

    if workload == "prefer":
        return right_ones(test_scores(run)["accuracy"], len(rows))
    if workload == "dialogue":
        return ignite_lm.load(run).generate([row["prompt"] for row in rows])
    if workload == "embed":
        model = ignite_lm.load(run)
        return nearest(rows, lambda texts: np.array([own["prediction"] for own in model.predict(texts)]))
    found = map(json.loads, (run / "predictions/test.jsonl").read_text("utf-8").splitlines())
    return [row.get("predicted_labels") or row["prediction"] for row in found]


def by_command(cell: Cell, splits: Splits, folder: Path, package: Path, more: list[str]) -> tuple[list, dict]:
    given = (split for split in splits if split != "valid" or cell.gives_valid)
    # Classes are for scoring alone.
    write(
        {split: [{k: v for k, v in row.items() if k != "class"} for row in splits[split]] for split in given},
        folder / "data",
    )
    command = ["-m", "ignite_lm.run", cell.workload, "--data", str(folder / "data")]
    command += ["--run-dir", str(folder / "run"), "--cache-dir", str(folder / "cache")]
    command += ["--model", cell.model] if cell.model else []
    printed, cost = timed([*command, *more], folder.parent, package)
    (folder / "printed.txt").write_text(printed)
    answers = answers_of(cell.workload, folder / "run", splits["test"])
    shutil.rmtree(folder / "run/checkpoints", ignore_errors=True)
    return answers, cost | {"calibration error": test_scores(folder / "run").get("calibration_error")}


def by_peer(cell: Cell, splits: Splits, folder: Path, side: str) -> tuple[list, dict]:
    """With the settings that do best on the validation rows. The time is that one try's."""
    write(splits, folder)
    tried: list[dict[str, Any]] = cell.tried
    if side == "frozen":
        tried = [{"model": cell.model or cell.frozen}]
    elif side == "simple":
        tried = [{"strength": own} for own in (0.1, 1)] if cell.workload in ("classify", "tag") else [{}]
    tries = []
    for settings in tried:
        command = ["-m", "outcome.peers", side, cell.workload, str(folder), json.dumps(settings)]
        printed, cost = timed(command, folder.parent, HERE)
        answers = json.loads(printed.splitlines()[-1])
        cost["seconds"] -= sum(answers.get("untimed", ()))
        tries.append((answers, cost | {"settings": settings}))
    answers, cost = max(tries, key=lambda own: score(cell.workload, own[0]["valid"], splits["valid"]))
    return answers["test"], cost | {"valid": score(cell.workload, answers["valid"], splits["valid"])}


def measure(name: str, side: str, arguments: argparse.Namespace) -> dict[str, Any]:
    cell, folder = CELLS[name], arguments.work / f"{name}-{side}"
    splits = cell.read(arguments.data)
    splits["test"] = splits[arguments.split]
    if cell.model == OUR_ENCODER and not (arguments.work / OUR_ENCODER).is_dir():
        text = str(arguments.data.resolve() / "wikitext-2")
        command = ["-m", "ignite_lm.run", "wikitext", "--mlm", "--data", text, "--run-dir", "encoder"]
        timed(command, arguments.work, HERE.parent)
    shutil.rmtree(folder, ignore_errors=True)
    if side == "ignite_lm":
        answers, cost = by_command(cell, splits, folder, HERE.parent, shlex.split(arguments.options))
    elif side == "earlier":
        answers, cost = by_command(cell, splits, folder, arguments.earlier.resolve(), [])
    else:
        answers, cost = by_peer(cell, splits, folder, side)
    scored = (cell.workload, answers, splits["test"])
    return {"score": score(*scored), "error": standard_error(*scored)} | cost


def shown(result: Path) -> str:
    if not result.is_file():
        return ""
    own = json.loads(result.read_text())
    return f"{own['score']:.3f} ± {own['error']:.3f} in {own['seconds']:,.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with a folder for each data set")
    parser.add_argument("--work", type=lambda name: Path(name).resolve(), required=True)
    parser.add_argument("--cells", nargs="+", choices=list(CELLS), default=list(CELLS))
    parser.add_argument("--sides", nargs="*", choices=SIDES, default=SIDES[:4])
    parser.add_argument("--split", choices=["valid", "test"], default="test")
    parser.add_argument("--earlier", type=Path, help="a checkout of another commit, for the side `earlier`")
    parser.add_argument("--options", default="", help="more for ignite_lm's command")
    arguments = parser.parse_args()
    names = [name for name in arguments.cells if arguments.split == "test" or not CELLS[name].is_kept_out]
    results = arguments.work / arguments.split
    results.mkdir(parents=True, exist_ok=True)
    print(f"| Cell | {' | '.join(SIDES)} |\n{'|---' * (1 + len(SIDES))}|")
    for name in names:
        paths = {side: results / f"{name}-{side}.json" for side in SIDES}
        for side in arguments.sides:
            applies = side != "frozen" or CELLS[name].workload in ("classify", "tag", "embed")
            if applies and (side == "ignite_lm" or not paths[side].is_file()):
                paths[side].write_text(json.dumps(measure(name, side, arguments)))
        print(f"| {name} | {' | '.join(map(shown, paths.values()))} |", flush=True)


if __name__ == "__main__":
    main()

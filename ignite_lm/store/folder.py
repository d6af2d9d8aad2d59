"""A run's folder: where things are, and who may write there."""

import contextlib
import itertools
import json
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ignite_lm import console
from ignite_lm.errors import InputError, first_line
from ignite_lm.store import atomic, migrate, paths

FORMAT = 1
_SPARE = ".config.json"
SWEEP = "sweep.json"  # in a sweep's folder, beside its runs
# The sums and counts among a split's scores, which summaries and charts leave out.
TOTALS = ("nll_sum", "tokens", "picked", "words", "bytes", "examples", "queries", "passages")


def check_format(found: Any, path: Path, newest: int = FORMAT) -> None:
    if found not in range(1, newest + 1):
        raise InputError(f"{path} has format {found}, and this version reads {newest}. Upgrade ignite_lm.")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.json"
        self.metrics = path / "metrics.json"
        self.history = path / "history.jsonl"
        self.checkpoints = path / "checkpoints"
        self.best = path / "best"
        self.tokenizer = path / "tokenizer"
        self.architecture = path / "architecture"
        self.reference = path / "reference.safetensors"
        self.kept = path / "searched.safetensors"
        self.trained_rows = path / "rows.safetensors"
        self.report = path / "report.html"

    @classmethod
    def new(cls, name: str) -> "RunFolder":
        stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
        for attempt in itertools.count(1):
            path = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
            if not path.exists():
                with contextlib.suppress(FileExistsError):
                    path.mkdir(parents=True)
                    break
        return cls(path)

    def predictions(self, split: str) -> Path:
        return self.path / "predictions" / f"{split}.jsonl"

    def write_config(self, record: dict[str, Any]) -> None:
        """Twice, since nothing else in the folder can be used without it."""
        for path in (self.config, self.path / _SPARE):
            atomic.write_json(path, record)

    def stored(self) -> dict[str, Any] | None:
        """The run's config.json, or None if the folder is free for a new run."""
        for path in (self.config, self.path / _SPARE):
            try:
                stored = atomic.read_json(path)
            except (OSError, ValueError):
                continue
            if isinstance(stored, dict) and {"format", "workload"} <= stored.keys():
                check_format(stored["format"], path)
                if not {"settings", "chosen", "data", "plan"} <= stored.keys():
                    continue
                if path != self.config:
                    console.notice(f"{self.config} is damaged, so its copy {_SPARE} is used.")
                    with contextlib.suppress(OSError):
                        atomic.write_json(self.config, stored)
                return migrate.run(paths.from_here(stored, self.path))
        if self.history.exists() and self.tokenizer.is_dir():
            raise InputError(
                f"{self.config} is damaged or missing, and the run cannot go on without it. Restore it, "
                f"or start a new run from --model {self.best}."
            )
        if self.path.is_file() or any(
            entry.name != ".lock" and not atomic.is_partial(entry) for entry in self.path.glob("*")
        ):
            raise InputError(f"{self.path} holds something other than a run. Choose a new or empty folder.")
        return None

    def require(self) -> dict[str, Any]:
        if (self.config.is_file() or self.history.is_file()) and (stored := self.stored()):
            return stored
        raise InputError(f"{self.path} is not a run. Give the folder that holds the run's config.json.")

    def result(self) -> dict[str, Any]:
        try:
            found = atomic.read_json(self.metrics)
        except FileNotFoundError:
            return {}
        except ValueError:
            found = None
        if not (isinstance(found, dict) and "status" in found):
            console.notice(f"{self.metrics} is damaged. A resume writes it again.")
            return {}
        return found

    def record_failed_start(self, cause: str) -> None:
        """So that a script that requeues on `interrupted` stops. The result of a run that is over stays."""
        with contextlib.suppress(InputError, OSError):
            if (stored := self.stored()) and (before := self.result()).get("status") in (
                "interrupted",
                "failed",
            ):
                ended = {"earlier_status": before.get("earlier_status", before["status"])}
                failed = {"workload": stored["workload"], "status": "failed", "error": cause}
                atomic.write_json(self.metrics, before | ended | failed)

    def rows(self) -> list[dict[str, Any]]:
        """The history's whole rows. Damaged lines are named, but for a last one that a kill tore."""
        rows, damaged = [], []
        with contextlib.suppress(FileNotFoundError), self.history.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    row = json.loads(line)
                    rows.append(row | {"step": int(row["step"])})
                except (ValueError, TypeError, KeyError):
                    damaged += [number] * line.endswith(b"\n")
        if damaged:
            console.notice(
                f"{self.history}: line {console.some(damaged)} is blank or damaged, and is left out."
            )
        return rows

    def write_predictions(self, split: str, rows: list[dict[str, Any]]) -> None:
        if rows:
            atomic.write_text(self.predictions(split), "".join(map(atomic.json_line, rows)))

    def reopen(self) -> None:
        """Take away what an earlier ending wrote, and what a killed writer left."""
        for path in (self.metrics, self.report, self.predictions("test")):
            path.unlink(missing_ok=True)
        for folder in (self.path, self.predictions("test").parent):
            atomic.sweep(folder)

    def discard(self, keep_folder: bool) -> None:
        """Undo the making of a new run."""
        for entry in self.path.iterdir():
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        if not keep_folder:
            self.path.rmdir()

    def refuse_if_live(self) -> None:
        if self.stored():
            with self.locked():
                pass

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The system drops this lock with its process, so a dead run never holds it."""
        lock = FileLock(self.path / ".lock")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0)
        except Timeout:
            raise InputError(f"A live run is using {self.path}. Stop it, or choose another folder.") from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {first_line(error)}. Set --run-dir.") from None
        try:
            yield
        finally:
            lock.release()


def run_around(model: str | None) -> RunFolder | None:
    """The run whose best/ this is, or whose best adapter."""
    path = Path(model or "").expanduser().resolve()
    best = path.parent if path.name == "adapter" else path
    is_in_a_run = model and best.name == "best" and (best.parent / "history.jsonl").is_file()
    return RunFolder(best.parent) if is_in_a_run and (best.parent / "config.json").is_file() else None

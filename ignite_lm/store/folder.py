"""A run's folder: where things are, and who may write there."""

import contextlib
import itertools
import json
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ignite_lm.errors import InputError, first_line
from ignite_lm.store import atomic

FORMAT = 1
# The sums and counts among a split's scores, which summaries and charts leave out.
TOTALS = ("nll_sum", "tokens", "picked", "words", "bytes", "examples")


def check_format(found: Any, path: Path) -> None:
    if found != FORMAT:
        raise InputError(f"{path} has format {found}, and this version reads {FORMAT}. Upgrade ignite_lm.")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def new(cls, workload: str) -> "RunFolder":
        stem = f"{workload}-{time.strftime('%Y%m%d-%H%M%S')}"
        for attempt in itertools.count(1):
            path = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
            if not path.exists():
                with contextlib.suppress(FileExistsError):
                    path.mkdir(parents=True)
                    break
        return cls(path)

    @property
    def config(self) -> Path:
        return self.path / "config.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.json"

    @property
    def history(self) -> Path:
        return self.path / "history.jsonl"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def best(self) -> Path:
        return self.path / "best"

    @property
    def tokenizer(self) -> Path:
        return self.path / "tokenizer"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    def predictions(self, split: str) -> Path:
        return self.path / "predictions" / f"{split}.jsonl"

    def stored(self) -> dict[str, Any] | None:
        """The run's config.json, or None if the folder is free for a new run."""
        try:
            stored = atomic.read_json(self.config)
        except (OSError, ValueError):
            stored = None
        if isinstance(stored, dict) and {"format", "workload"} <= stored.keys():
            check_format(stored["format"], self.config)
            return stored
        if self.path.is_file() or any(
            entry.name != ".lock" and not atomic.is_partial(entry) for entry in self.path.glob("*")
        ):
            raise InputError(f"{self.path} holds something other than a run. Choose a new or empty folder.")
        return None

    def require(self) -> dict[str, Any]:
        if self.config.is_file() and (stored := self.stored()):
            return stored
        raise InputError(f"{self.path} is not a run. Give the folder that holds the run's config.json.")

    def result(self) -> dict[str, Any]:
        try:
            return atomic.read_json(self.metrics)
        except (FileNotFoundError, ValueError):
            return {}

    def rows(self) -> list[dict[str, Any]]:
        """The history, up to any line that a kill tore."""
        rows = []
        with contextlib.suppress(FileNotFoundError, ValueError), self.history.open("rb") as file:
            for line in file:
                rows.append(json.loads(line))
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

"""A sweep's folder: sweep.json, and which of its runs keep their weights."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ignite_lm.engine.parallel.ranks import Ranks
from ignite_lm.errors import InputError
from ignite_lm.store import atomic
from ignite_lm.store.folder import FORMAT, SWEEP, RunFolder
from ignite_lm.tools.sweeping.search import Trial

_LEADERS = 3


class SweepFolder:
    """Every rank holds the record, and rank 0 writes it. `asked` is all that defines the sweep."""

    def __init__(self, path: Path, asked: dict[str, Any], ranks: Ranks) -> None:
        self.path, self._ranks, self.resumes = path, ranks, (path / SWEEP).is_file()
        self.record: dict[str, Any] = {"format": FORMAT, "asked": json.loads(json.dumps(asked))}
        self.record |= {"metric": None, "better": "lower", "best": None, "trials": [], "repeats": []}
        if self.resumes:
            self._take_up(self.record["asked"])
        elif path.is_file() or any(not entry.name.startswith(".") for entry in path.glob("*")):
            raise InputError(f"{path} holds something other than a sweep. Choose a new or empty folder.")

    def _take_up(self, asked: dict[str, Any]) -> None:
        """More trials or seeds extend a sweep."""
        try:
            before = (stored := atomic.read_json(self.path / SWEEP))["asked"]
            differing = [name for name, own in asked.items() if own != before[name]]
            refused = [
                name for name in differing if type(asked[name]) is not int or asked[name] < before[name]
            ]
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f"{self.path / SWEEP} is damaged. Restore it, or choose another --run-dir."
            ) from None
        if refused:
            raise InputError(
                f"{self.path} holds a sweep with other {refused[0]}: {json.dumps(before[refused[0]])}. "
                "Repeat its command, or choose another --run-dir."
            )
        self.record = stored | {"asked": asked} | ({"best": None} if differing else {})

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            try:
                if self._ranks.is_main:  # a run's own lock would make the folder look like a run
                    stack.enter_context(FileLock(self.path / ".sweep.lock", timeout=0))
            except Timeout:
                raise InputError(
                    f"A live sweep is using {self.path}. Stop it, or choose another folder."
                ) from None
            self.save()
            yield

    def run_of(self, trial: Trial) -> RunFolder:
        """Wherever the sweep is now."""
        return RunFolder(self.path / Path(trial["run"]).name)

    def badness(self, score: float) -> float:
        return score if self.record["better"] == "lower" else -score

    def leaders(self) -> list[Trial]:
        finished = (trial for trial in self.record["trials"] if trial["status"] == "finished")
        return sorted(finished, key=lambda trial: self.badness(trial["score"]))[:_LEADERS]

    def save(self) -> None:
        """The record is then all that is needed of an ended run, unless it is a leader."""
        self._ranks.wait()
        if not self._ranks.is_main:
            return
        atomic.write_json(self.path / SWEEP, self.record)
        for trial in (*self.record["trials"], *self.record["repeats"]):
            run = self.run_of(trial)
            for path in [run.checkpoints] + [run.best] * (trial not in self.leaders()):
                if path.is_dir():
                    atomic.remove_folder(path)

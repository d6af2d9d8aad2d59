"""One checkpoint on its way to the disk. It appears whole, once every rank's files are there."""

import contextlib
import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from ignite_lm.engine.parallel.ranks import Ranks
from ignite_lm.models.patches.hardware import free_memory_bytes
from ignite_lm.store import atomic, checkpoint

# Bytes. Less is written in no time. On a CPU a copy takes from the very memory that training needs.
LEAST_OVERLAPPED, _MOST_ON_A_CPU = 1 << 26, 1 << 29


def can_overlap(size: int, ranks: Ranks) -> bool:
    """Whether to train on while a copy of `size` bytes on this rank is written."""
    room = free_memory_bytes() / 2 / int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    room = min(room, _MOST_ON_A_CPU) if ranks.device.type == "cpu" else room
    pays, too_large = ranks.max([size >= LEAST_OVERLAPPED, size > room])
    return bool(pays and not too_large)


class Saving:
    """The first `writers` ranks write. With one, no rank waits for another."""

    def __init__(self, folder: Path, step: int, best_step: int | None, writers: int, ranks: Ranks) -> None:
        self.path, self._steps = checkpoint.path_of(folder, step), (step, best_step)
        self._writers, self._ranks, self._stack = writers, ranks, contextlib.ExitStack()
        aside = self._stack.enter_context(atomic.new_folder(self.path)).name if ranks.is_main else ""
        self._aside = folder / (ranks.broadcast(aside) if writers > 1 else aside)
        self.seconds = 0.0

    def start(self, contents: checkpoint.Contents, overlap: bool) -> None:
        self._frozen = checkpoint.FROZEN in contents.weights
        self._written: Future[dict[str, int]] = Future()
        if overlap:
            pool = ThreadPoolExecutor(1)
            self._written = pool.submit(self._write, contents.copied())
            pool.shutdown(wait=False)
            return
        try:
            self._written.set_result(self._write(contents))
        except Exception as error:  # for `finish`, which takes the folder away
            self._written.set_exception(error)

    def _write(self, contents: checkpoint.Contents) -> dict[str, int]:
        started, rank = time.monotonic(), self._ranks.rank
        sums = checkpoint.write_files(self._aside, rank, contents) if rank < self._writers else {}
        self.seconds = time.monotonic() - started
        return sums

    def is_written(self) -> bool:
        """On every rank."""
        return not self._ranks.max([not self._written.done()])[0]

    def finish(self) -> None:
        with self._stack:
            sums, rank, parts = self._written.result(), self._ranks.rank, []
            if self._writers > 1:
                own = checkpoint.part_checksum(sums, rank)
                parts = self._ranks.sum([own * (other == rank) for other in range(self._writers)])
            if self._ranks.is_main:
                checkpoint.write_manifest(self._aside, *self._steps, self._frozen, sums, parts)

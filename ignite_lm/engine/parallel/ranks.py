"""The processes of a run, and how they agree. That goes over a CPU group, so it never waits for a GPU."""

import atexit
import contextlib
import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import ignite.distributed as idist
import numpy as np
import torch
import torch.distributed as dist

from ignite_lm import console
from ignite_lm.engine.parallel.heartbeat import Heartbeat, exit_now
from ignite_lm.errors import InputError, RunError, first_line

STEP_TIMEOUT = timedelta(minutes=30)
# Ranks wait this long for one that tokenizes or saves. One that is lost is noticed by its heartbeat.
_CONTROL_TIMEOUT = timedelta(days=2)
_ANOTHER_ENDED = re.compile("gloo.*(Connection closed by peer|Connection reset by peer|Broken pipe)")
_joined: dict[str, Any] = {}


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))


def restarts() -> int:
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))


def choose_device(asked: str) -> torch.device:
    if asked == "cuda" and not torch.cuda.is_available():
        raise InputError("--device cuda: torch sees no GPU here. Use --device cpu, or a CUDA build of torch.")
    if asked == "mps" and not torch.backends.mps.is_available():
        raise InputError("--device mps: torch sees no Apple GPU here. Use --device cpu.")
    if asked == "mps" or asked == "cpu" or not torch.cuda.is_available():
        return torch.device("mps" if asked == "mps" else "cpu")
    local_ranks, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", "1")), torch.cuda.device_count()
    if local_ranks > gpus:
        raise InputError(
            f"{local_ranks} ranks need a GPU each; there are {gpus}. Start fewer, or use --device cpu."
        )
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
    torch.cuda.set_device(device)
    return device


def _attempt_store(store: dist.Store, rank: int, size: int) -> dist.Store:
    """A corner of the store that is this attempt's alone.

    torchrun keeps its store over restarts, with the dead workers' addresses in it, and nodes can count
    restarts differently. So each rank draws a ticket, and rank 0 answers every rank's newest one.
    """
    ticket = store.add(f"ignite_lm/ticket/{rank}", 1)
    if rank:
        attempt = int(store.get(f"ignite_lm/answer/{rank}/{ticket}"))
        store.add(f"ignite_lm/arrived/{attempt}", 1)
    else:
        attempt, deadline = ticket, time.monotonic() + STEP_TIMEOUT.total_seconds()
        while store.add(f"ignite_lm/arrived/{attempt}", 0) < size - 1:
            if time.monotonic() > deadline:
                raise RunError("Not all ranks started. Check that every node runs the same command.")
            for other in range(1, size):
                store.set(
                    f"ignite_lm/answer/{other}/{store.add(f'ignite_lm/ticket/{other}', 0)}", str(attempt)
                )
            time.sleep(0.05)
    return dist.PrefixStore(f"ignite_lm/{attempt}", store)


@contextlib.contextmanager
def _naming_the_interface() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RunError(
            f"The ranks cannot reach each other: {first_line(error)}. Set GLOO_SOCKET_IFNAME to the network "
            "interface between the nodes, such as eth0."
        ) from None


def _dies_of_an_error() -> bool:
    """Python keeps the last error that it printed. One that pytest or a prompt caught has frames above it."""
    trace = getattr(sys, "last_traceback", None)
    return trace is not None and trace.tb_frame.f_back is None and not hasattr(sys, "ps1")


def _leave() -> None:
    """Gloo's threads take the GIL to free a collective's tensors, which aborts a Python that is exiting."""
    if _dies_of_an_error():  # NCCL's exit would wait for ranks that are waiting for this one
        exit_now(130 if isinstance(sys.last_value, KeyboardInterrupt) else 1)
    if "heartbeat" in _joined:  # after a sys.exit() in mid-run, this is what ends the others
        _joined["heartbeat"].close()
    time.sleep(0.1)  # for the threads of groups that others still hold, as a DDP module does
    control = _joined.pop("control", None)
    if dist.is_initialized() and (control or "store" in _joined):
        dist.destroy_process_group(None if "store" in _joined else control)
    del control  # with its last reference, its threads are joined


def _join(device: torch.device) -> None:
    atexit.register(_leave)
    if not dist.is_initialized():
        store, rank, size = next(dist.rendezvous("env://", timeout=STEP_TIMEOUT))
        _joined["store"] = store = _attempt_store(store, rank, size)
        backend = "nccl" if device.type == "cuda" else "gloo"
        with _naming_the_interface():
            dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=STEP_TIMEOUT)
    with _naming_the_interface():
        _joined["control"] = dist.new_group(backend="gloo", timeout=_CONTROL_TIMEOUT)
    # Under SLURM ignite would overwrite torchrun's LOCAL_RANK.
    job = os.environ.pop("SLURM_JOB_ID", None)
    idist.utils.sync()  # it talks to all ranks, which a handler on one of them could not
    os.environ.update({"SLURM_JOB_ID": job} if job else {})


def first_to_fail() -> bool:
    """True on one rank only: the others fail because it did, and should not bury its message."""
    if "store" not in _joined:
        return os.environ.get("LOCAL_RANK", "0") == "0"
    try:
        return _joined["store"].add("failures", 1) == 1
    except RuntimeError:  # the store went down with its node
        return True


def _first(cause: str) -> str:
    with contextlib.suppress(KeyError, RuntimeError):  # the store is a user's, or went down with its node
        return _joined["store"].compare_set(f"cause/{_joined['stretch']}", "", cause).decode()
    return cause


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1
    meanwhile: Callable[[], None] = lambda: None  # what a rank does for the others before it waits for them

    @classmethod
    def join(cls, asked_device: str) -> "Ranks":
        device = choose_device(asked_device)
        if world_size() == 1:
            return cls(device)
        if "control" not in _joined:
            _join(device)
        ranks = cls(device, dist.get_rank(), dist.get_world_size())
        if "heartbeat" not in _joined:
            _joined["heartbeat"] = _start_heartbeat(ranks)
        return ranks

    @contextlib.contextmanager
    def watching(self, record: Callable[[str], None] = lambda cause: None) -> Iterator[None]:
        """Around work that all ranks do. If one is lost, `record` gets the cause and the process ends."""
        if self.size == 1:
            yield
            return
        _joined["stretch"] = _joined.get("stretch", 0) + 1
        # Under NCCL it is the heartbeat that tells rank 0 of another's error.
        with _joined["heartbeat"].watching(lambda cause: record(_first(cause) if self.is_main else cause)):
            try:
                yield
            except RuntimeError as error:
                if _ANOTHER_ENDED.search(str(error)):
                    raise RunError(self.first_cause(error)) from None
                raise

    def first_cause(self, error: Exception) -> str:
        """Why this stretch of `watching` failed. An error on one rank is followed by others on the rest."""
        if self.size == 1:
            return first_line(error)
        own = f"Rank {self.rank}: " * (not self.is_main) + first_line(error)
        cause = _first(
            "Another rank has ended. See its own output for the cause."
            if _ANOTHER_ENDED.search(str(error))
            else own
        )
        _joined["heartbeat"].failing = True
        return cause

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def _reduce(self, values: Sequence[int], operation: Any) -> list[int]:
        array = np.array(values, dtype=np.int64)
        if self.size > 1:
            self.meanwhile()
            dist.all_reduce(torch.from_numpy(array), operation, group=_joined["control"])
        return array.tolist()

    def sum(self, values: Sequence[int]) -> list[int]:
        return self._reduce(values, dist.ReduceOp.SUM)

    def max(self, values: Sequence[int]) -> list[int]:
        return self._reduce(values, dist.ReduceOp.MAX)

    def wait(self) -> None:
        self.sum([0])

    def broadcast(self, value: Any) -> Any:
        """Rank 0's `value`, which is sent as JSON."""
        if self.size == 1:
            return value
        sent = json.dumps(value).encode() if self.is_main else b""
        data = bytearray(sent.ljust(self.max([len(sent)])[0]))
        dist.broadcast(torch.frombuffer(data, dtype=torch.uint8), 0, group=_joined["control"])
        return json.loads(data)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, which is sent as JSON."""
        sent = json.dumps(value).encode()
        if self.size == 1:
            return [json.loads(sent)]
        own = torch.frombuffer(bytearray(sent.ljust(self.max([len(sent)])[0])), dtype=torch.uint8)
        dist.all_gather(each := [torch.empty_like(own) for _ in range(self.size)], own, _joined["control"])
        return [json.loads(data.numpy().tobytes()) for data in each]

    @contextlib.contextmanager
    def main_first(self) -> Iterator[None]:
        """Rank 0 fills the caches, and the others then find them full."""
        if not self.is_main:
            self.wait()
        yield
        if self.is_main:
            self.wait()
        self.wait()


def _start_heartbeat(ranks: Ranks) -> Heartbeat:
    heartbeat = Heartbeat()
    host, port, *rest = ranks.broadcast(ranks.is_main and heartbeat.invite(ranks.size))
    [connected] = ranks.sum([not ranks.is_main and heartbeat.connect(ranks.rank, host, port, *rest)])
    if ranks.is_main:
        heartbeat.accept(connected)
    if missing := ranks.size - 1 - connected:
        console.notice(
            f"{missing} of the ranks cannot reach rank 0 at {host}, port {port}, so the loss of their "
            "node would go unnoticed. Allow connections between the nodes on any port."
        )
    return heartbeat

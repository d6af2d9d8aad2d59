"""Finding the operations that make the host wait for its device."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_READS = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero")


class _Counter(TorchDispatchMode):
    def __init__(self, seen: list[str]) -> None:
        super().__init__()
        self._seen, self._last = seen, ("", "")

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.overloadpacket.__name__
        indices = args[1] if name.startswith("index") and isinstance(args[1], list | tuple) else ()
        by_mask = any(index is not None and index.dtype == torch.bool for index in indices)
        # These are on the host on any device: DDP's int32 notes of used parameters, and LayerDrop's draw.
        if by_mask or (name in _READS and args[0].dtype != torch.int32 and self._last != ("rand", "lt")):
            self._seen.append(name)
        self._last = (self._last[1], name)
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def host_reads(device: torch.device) -> Iterator[list[str]]:
    """A list that gets a name for each wait. Without CUDA, for each operation that would be one."""
    seen: list[str] = []
    if device.type != "cuda":
        with _Counter(seen):
            yield seen
        return
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield seen
        finally:
            torch.cuda.set_sync_debug_mode(before)
    waits = (warning for warning in caught or () if "called a synchronizing" in str(warning.message))
    seen += [f"{warning.filename}:{warning.lineno}" for warning in waits]

"""What this machine is and can do."""

import contextlib
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path

import torch

# By the controller's name, which cgroup v2 leaves empty: the limit, the use, and the droppable part of that.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def cpu_has_bf16() -> bool:
    if hasattr(torch.cpu, "get_capabilities"):  # since torch 2.11
        abilities = torch.cpu.get_capabilities()
        return any(abilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return any(getattr(torch.cpu, f"_is_{name}_supported", bool)() for name in ("avx512_bf16", "amx_tile"))


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, TypeError):
        name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]  # type: ignore[index]
    return f"{name}, {torch.get_num_threads()} threads" if device.type == "cpu" else f"the GPU of {name}"


def memory_bytes() -> float:
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError):  # Windows
        return 1e12


def _room_in_groups(root: Path) -> Iterator[int]:
    """Under each limit of a container or a job. The kernel drops inactive file pages before it refuses."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers in _CGROUP_FILES:
            limit, used, cache = _CGROUP_FILES[controllers]
            for inside in (Path(group), *Path(group).parents):
                folder = root / "sys/fs/cgroup" / controllers / inside.relative_to("/")
                with contextlib.suppress(OSError, ValueError):  # it has no limit
                    room = int((folder / limit).read_text()) - int((folder / used).read_text())
                    stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    yield room + int(stat.get(cache, 0))


def free_memory_bytes(root: Path = Path("/")) -> float:
    """What the host could give without swapping. 0 where that is not known."""
    limits = []
    with contextlib.suppress(OSError, TypeError):
        available = re.search(r"MemAvailable:\s*(\d+)", (root / "proc/meminfo").read_text())
        limits.append(1024 * int(available[1]))  # type: ignore[index]
        limits += _room_in_groups(root)
    return min(limits, default=0)

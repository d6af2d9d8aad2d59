"""What this machine is and can do."""

import contextlib
import os
import platform
import re
from pathlib import Path

import torch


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


def free_memory_bytes() -> float:
    """What the host could give without swapping. 0 where that is not known."""
    with contextlib.suppress(OSError, TypeError):
        free = 1024 * int(re.search(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())[1])  # type: ignore[index]
        with contextlib.suppress(OSError, ValueError):  # a container's or a job's own limit
            group = Path("/sys/fs/cgroup" + Path("/proc/self/cgroup").read_text().strip().rpartition(":")[2])
            for folder in (group, *group.parents):
                if (limit := folder / "memory.max").exists() and limit.read_text().strip() != "max":
                    free = min(free, int(limit.read_text()) - int((folder / "memory.current").read_text()))
        return free
    return 0

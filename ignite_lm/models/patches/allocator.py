"""glibc's settings for a process that frees and allocates the same large blocks at every step.

By default it hands them back to the kernel, and the page faults take up to a third of a CPU step. The
command line asks for this; `import ignite_lm` changes nothing in its host.
"""

import contextlib
import ctypes
import os
import platform
import re
import sys

from ignite_lm import console

TUNABLES = ":".join(
    f"glibc.malloc.{setting}"
    for setting in (
        "mmap_max=0",
        "trim_threshold=68719476736",
        "hugetlb=1",
        # Small cached blocks between the large ones would keep those from being used again.
        "tcache_count=0",
        "mxfast=0",
    )
)
_M_MMAP_THRESHOLD, _M_MMAP_MAX = -3, -4  # from malloc.h

_told = False


def _is_glibc() -> bool:
    return sys.platform == "linux" and platform.libc_ver()[0] == "glibc"


def _could_gain() -> bool:
    return "GLIBC_TUNABLES" not in os.environ and _is_glibc()


def give_back() -> None:
    """Hand what is free back to the kernel."""
    if _is_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def prefer_memory() -> None:
    """Hand what is free back to the kernel, and from now on every large block when it is freed.

    Slices that last, between gathered layers that do not, would leave a heap twice the size of its contents.
    """
    global _told
    if _is_glibc():
        libc, _told = ctypes.CDLL(None), True
        libc.mallopt(_M_MMAP_MAX, 1 << 16)
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 19)
    give_back()


def _is_the_whole_program() -> bool:
    """Whether Python was started on this package, and not on a debugger or a script that calls it."""
    words = sys.orig_argv[1:]
    while words and re.fullmatch(r"-[uOBsEIPqb]+|-[WX].*", words[0]):
        words = words[2 if words[0] in ("-W", "-X") else 1 :]
    started_on = words[: len(words) - len(sys.argv) + 1]
    is_script = len(started_on) == 1 and os.path.basename(started_on[0]) == "ignite-lm"
    return (
        is_script or started_on in (["-m", "ignite_lm.run"], ["-mignite_lm.run"])
    ) and sys.gettrace() is None


def restart_tuned() -> None:
    """Run the same command again in this process, since glibc reads its settings only at the start."""
    if _could_gain() and _is_the_whole_program():
        with contextlib.suppress(OSError):
            os.execve(
                sys.executable,
                [sys.executable, *sys.orig_argv[1:]],
                os.environ | {"GLIBC_TUNABLES": TUNABLES},
            )


def advise_once() -> None:
    global _told
    if _could_gain() and not _told:
        _told = True
        console.notice(f"A CPU trains faster if Python is started with GLIBC_TUNABLES={TUNABLES}")

"""glibc's settings for a process that frees and allocates the same large blocks at every step.

By default it hands them back to the kernel, and the page faults take up to a third of a CPU step. The
command line asks for this; `import ignite_lm` changes nothing in its host.
"""

import os
import platform
import sys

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


def restart_tuned() -> None:
    """Run the same command again in this process, since glibc reads its settings only at the start."""
    wanted = "GLIBC_TUNABLES" not in os.environ and sys.gettrace() is None
    if wanted and sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        os.execve(
            sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"GLIBC_TUNABLES": TUNABLES}
        )

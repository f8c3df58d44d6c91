"""Process-wide settings for `fednode serve`. An embedded peer leaves its host's alone."""

from __future__ import annotations

import ctypes
import gc
import platform
import sys
from contextlib import suppress

_SWITCH_SECONDS = 0.0005
# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGE_BLOCK_BYTES = 4 * 2**20


def tune_process() -> None:
    # A commit takes the interpreter's lock dozens of times, and beside a thread that computes it
    # waits this long for each.
    sys.setswitchinterval(_SWITCH_SECONDS)
    # A full collection stops every thread, and would spend most of its time on the loaded modules.
    gc.collect()
    gc.freeze()
    # Under the usual soft limit of 1,024, connections would leave the store no file to open.
    with suppress(ImportError, ValueError, OSError):
        import resource

        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    if platform.libc_ver()[0] == "glibc":
        # Otherwise each of many threads' arenas keeps freed blocks of up to 32 MiB.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _LARGE_BLOCK_BYTES)
        mallopt(_M_TRIM_THRESHOLD, 2 * _LARGE_BLOCK_BYTES)

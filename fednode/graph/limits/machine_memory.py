"""The memory and cores that this process can take without harm to itself or to the machine."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")
# By a hierarchy's controller, which version 2 leaves empty.
_CAP_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}
_ASSUMED_BYTES = 4 * 2**30


def spare_memory() -> int:
    """Half of the machine's, which others share, or three quarters of a cap. In whole MiB."""
    shares = [_physical() // 2, *(cap * 3 // 4 for cap in (*_cgroup_caps(), *_process_caps()))]
    return max(min(shares) >> 20, 1) << 20


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def peak_bytes() -> int:
    try:
        import resource
    except ImportError:
        return 0
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def resident_bytes() -> int:
    """On Linux, a process's peak starts from its parent's."""
    if sys.platform != "linux":
        return peak_bytes()
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _physical() -> int:
    with suppress(AttributeError, ValueError, OSError):
        if (pages := os.sysconf("SC_PHYS_PAGES")) > 0:
            return pages * os.sysconf("SC_PAGE_SIZE")
    return _ASSUMED_BYTES


def _cgroup_caps() -> Iterator[int]:
    """Each group above this one caps it too, and a container may see its own as the root."""
    try:
        lines = os.fsdecode(_MEMBERSHIP.read_bytes()).splitlines()
    except OSError:
        return
    for line in lines:
        controller, _, name = line.partition(":")[2].partition(":")
        if controller in _CAP_FILES:
            group = PurePosixPath(name.lstrip("/"))
            for one in (group, *group.parents):
                # A group with no cap has no such file, or one that says "max".
                with suppress(OSError, ValueError):
                    yield int((_CGROUPS / controller / one / _CAP_FILES[controller]).read_text())


def _process_caps() -> list[int]:
    try:
        import resource
    except ImportError:
        return []
    cap = resource.getrlimit(resource.RLIMIT_AS)[0]
    return [] if cap == resource.RLIM_INFINITY else [cap]

"""The syncs of each single commit, counted by strace."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from benchmarks import probes
from benchmarks.bench import Bench, make_store
from benchmarks.peers.install import system_program
from benchmarks.workload import check

_SYNCS = ("fsync", "fdatasync", "sync_file_range", "msync", "syncfs", "sync")
_CALL = re.compile(r"^\d+ +(\w+)\((?:\d+<([^>]*)>)?", re.MULTILINE)
# Enough to fill the write-ahead log a few times.
_COMMITS = 3000
# The log before it is copied, the database after, and the log's header when it starts again.
SYNCS_A_CHECKPOINT = 3


@dataclass(frozen=True)
class Syncs:
    commits: int
    total: int
    checkpoints: int
    # The commits that did not sync exactly once, beyond what upkeep accounts for.
    irregular: int


def trace(bench: Bench) -> Syncs:
    nodes, strace = bench.scaled(_COMMITS), system_program("strace")
    with bench.scratch() as folder:
        out, calls = folder / "trace", ",".join((*_SYNCS, probes.MARK))
        tracing = [strace, "-f", "-y", "-o", str(out), "-e", f"trace={calls}"]
        directory = make_store(folder).directory
        probes.in_new_process(probes.commit_between_marks, directory, nodes, under=tracing)
        syncs = count(out.read_text())
    check("commits traced", syncs.commits, nodes)
    return syncs


def count(traced: str) -> Syncs:
    """A checkpoint is a sync of the database file. Two of its syncs fall in the commit that
    sets it off, and the third in the next that syncs the log. The commit that makes the redo file
    syncs that and its folder too."""
    between: list[list[str]] = [[]]
    for call, path in _CALL.findall(traced):
        if call == probes.MARK:
            between.append([])
        else:
            between[-1].append(path)
    commits = between[1:-1]
    databases = {path[: -len("-wal")] for one in commits for path in one if path.endswith("-wal")}
    folders = {os.path.dirname(path) for path in databases}
    checkpoints = irregular = 0
    restarts = False
    for paths in commits:
        copies, makes = (not files.isdisjoint(paths) for files in (databases, folders))
        logs = any(path.endswith("-wal") for path in paths)
        irregular += len(paths) != 1 + 2 * copies + 2 * makes + (restarts and logs)
        checkpoints += copies
        restarts = copies or (restarts and not logs)
    return Syncs(len(commits), sum(map(len, commits)), checkpoints, irregular)

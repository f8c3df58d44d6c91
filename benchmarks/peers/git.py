"""git with SHA-256: one branch of empty trees, with each payload as a commit's message."""

from __future__ import annotations

import os
import subprocess
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.commits import BATCHED_NODES
from benchmarks.peers.install import system_program
from benchmarks.workload import NODE_BYTES, check, parents_of, text, timed


def _git(*arguments: str | Path, stdin: bytes = b"") -> str:
    # Neither the user's settings nor the repository of a hook that runs this.
    variables = {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    command = [system_program("git"), *arguments]
    done = subprocess.run(command, input=stdin, env=variables, capture_output=True, check=True)
    return done.stdout.decode().strip()


def version() -> str:
    return _git("--version").split()[2]


def load(bench: Bench) -> float:
    commits = bench.scaled(BATCHED_NODES)
    with bench.scratch() as folder:
        return commits / _import(folder, commits)


def fsck(bench: Bench) -> float:
    commits = bench.small_nodes
    repository = bench.shared("history.git", lambda path: _import(path, commits))
    seconds, complaints = timed(_git, "-C", repository, "fsck", "--full")
    check("what fsck printed", complaints, "")
    _check_length(repository, commits)
    return commits / seconds


def _import(repository: Path, commits: int) -> float:
    _git("init", "--bare", "--object-format=sha256", "--initial-branch=main", repository)
    stream = "".join(map(_commit, range(commits))).encode()
    seconds, _ = timed(_git, "-C", repository, "fast-import", "--quiet", stdin=stream)
    _check_length(repository, commits)
    return seconds


def _commit(number: int) -> str:
    merges = "".join(f"merge :{parent + 1}\n" for parent in parents_of(number)[1:])
    return (
        f"commit refs/heads/main\nmark :{number + 1}\n"
        f"committer agent <agent@bank.example> {1_700_000_000 + number} +0000\n"
        f"data {NODE_BYTES}\n{text()}\n{merges}\n"
    )


def _check_length(repository: Path, commits: int) -> None:
    check("commits", int(_git("-C", repository, "rev-list", "--count", "main")), commits)

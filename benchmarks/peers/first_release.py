"""Release 0.1.0 of fednode, from this clone's history, timed by its own benchmark."""

from __future__ import annotations

import os
import subprocess
import sys

from benchmarks.bench import Bench
from benchmarks.peers.install import from_history
from benchmarks.workload import WrongResult, check

_COMMIT = "76abc6f210dac6489145a59e9bf94df18e020e5e"
_FOREIGN_PARENT = """
import sys
from pathlib import Path
import fednode
from benchmarks import bench, commits, workload
seconds = commits.on_a_parent_at(
    workload.VENDOR, bench.Bench(Path(sys.argv[1]), float(sys.argv[2]), 1)
)
print(seconds, Path(fednode.__file__).resolve().parent.parent)
"""


def version() -> str:
    from_history(_COMMIT)
    return "0.1.0"


def on_a_foreign_parent(bench: Bench) -> float:
    source = from_history(_COMMIT).resolve()
    with bench.scratch() as folder:
        done = subprocess.run(
            [sys.executable, "-c", _FOREIGN_PARENT, str(folder), str(bench.scale)],
            cwd=source,
            env=os.environ | {"PYTHONPATH": str(source)},
            capture_output=True,
            text=True,
            check=False,
        )
    if done.returncode:
        raise WrongResult(f"0.1.0 failed: {done.stderr[-2000:]}")
    seconds, ran = done.stdout.strip().split(" ", 1)
    check("the code that ran", ran, str(source))
    return float(seconds)

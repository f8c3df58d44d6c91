"""How long an erasure or a compaction keeps a served peer's commits waiting.

The store is built in DIR, which takes minutes, and is used again by the next run.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import fednode
from benchmarks import workload
from benchmarks.bench import FILLED
from benchmarks.workload import BANK, RUN_NODES, check, new_lineage, steps, timed
from fednode.peer.directory import init_directory
from tests.support.operations import served

MOST_MILLISECONDS = 100
_PAUSE_SECONDS = 0.01


def build(directory: Path, nodes: int) -> None:
    init_directory(directory, BANK)
    with fednode.open(directory) as peer:
        workload.set_policy(peer)
        workload.commit_batches(peer, steps(FILLED, nodes))
        peer.anchor()


def slowest_beside(name: str, work: Callable[[], object], peer: fednode.Peer) -> float:
    """In milliseconds."""
    done, waits = threading.Event(), []

    def commit() -> None:
        for step in steps(new_lineage(), sys.maxsize):
            waits.append(1000 * timed(peer.commit, fednode.Proposal(**step))[0])
            if done.wait(_PAUSE_SECONDS):
                return

    with ThreadPoolExecutor() as pool:
        committing = pool.submit(commit)
        try:
            seconds, _ = timed(work)
        finally:
            done.set()
        committing.result()
    over = sum(one > MOST_MILLISECONDS for one in waits)
    print(
        f"{name}: {seconds:.1f} s, {len(waits):,} commits, {over} over {MOST_MILLISECONDS} ms. "
        f"Median {statistics.median(waits):.1f} ms, slowest {max(waits):.0f} ms",
        flush=True,
    )
    return max(waits)


def erase_a_run(peer: fednode.Peer, nodes: int) -> Callable[[], None]:
    lineage = new_lineage()
    workload.commit_batches(peer, steps(lineage, nodes))
    return lambda: check("erased", len(peer.erase(lineage, ["account"]).records), nodes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dir", type=Path)
    parser.add_argument("--nodes", type=int, default=1_000_000)
    parser.add_argument("--erased", type=int, default=RUN_NODES, help="nodes to erase")
    parser.add_argument("--compact", action="store_true", help="then compact the store")
    options = parser.parse_args()
    if not options.dir.exists():
        build(options.dir, options.nodes)
    with (
        served(options.dir),
        fednode.connect(options.dir) as operator,
        fednode.connect(options.dir) as agent,
    ):
        print(f"{agent.status()['size']:,} entries")
        erase = erase_a_run(operator, options.erased)
        slowest_beside("nothing else", partial(time.sleep, 10), agent)
        slowest = slowest_beside("erase", erase, agent)
        if options.compact:
            slowest_beside("compact", partial(operator.compact, "1s"), agent)
    sys.exit(0 if slowest <= MOST_MILLISECONDS else f"a commit waited {slowest:.0f} ms")


if __name__ == "__main__":
    main()

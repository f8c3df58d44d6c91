"""The seconds that one operation takes in a filled store, embedded."""

from __future__ import annotations

import statistics
from random import Random

import fednode
from benchmarks import workload
from benchmarks.bench import FILLED, Bench, Store
from benchmarks.commits import WARM_UP
from benchmarks.workload import RUN_NODES, check, new_lineage, run_lineage, steps, timed

# Few enough that the smaller store grows by under a fifth in a default run.
_COMMITS = 1000
_ANCHORS = 50
_QUERIES = 1000


def commit(bench: Bench, store: Store) -> float:
    nodes, lineage = bench.scaled(_COMMITS), new_lineage()
    with fednode.open(store.directory) as peer:
        workload.commit_each(peer, steps(new_lineage(), WARM_UP))
        seconds, _ = timed(workload.commit_each, peer, list(steps(lineage, nodes)))
        workload.check_stored(peer, lineage, nodes)
    return seconds / nodes


def query(bench: Bench, store: Store) -> float:
    """Of one run, picked at random, with its fields."""
    runs = Random().choices(range(store.nodes // RUN_NODES), k=bench.scaled(_QUERIES, unit=10))
    with fednode.open(store.directory) as peer:
        workload.check_stored(peer, run_lineage(FILLED, 0), RUN_NODES)
        answers = (peer.query(run_lineage(FILLED, run)) for run in runs)
        seconds, read = timed(sum, (len(node.fields) for answer in answers for node in answer))
    check("fields read", read, len(runs) * RUN_NODES * len(workload.fields()))
    return seconds / len(runs)


def anchor(bench: Bench, store: Store) -> float:
    """After one new run."""
    times = []
    with fednode.open(store.directory) as peer:
        size = peer.anchor().size
        for _ in range(bench.scaled(_ANCHORS, unit=3)):
            workload.commit_batches(peer, steps(new_lineage(), RUN_NODES))
            seconds, made = timed(peer.anchor)
            check("the anchor covers the run", made.size >= size + RUN_NODES, True)
            size = made.size
            times.append(seconds)
    return statistics.median(times)

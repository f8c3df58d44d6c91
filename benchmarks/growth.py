"""The seconds that one operation takes in a filled store, embedded."""

from __future__ import annotations

import statistics
import time
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count, islice
from random import Random

import fednode
from benchmarks import workload
from benchmarks.bench import FILLED, Bench, Store
from benchmarks.commits import WARM_UP
from benchmarks.shapes import MOST_CALLS, POLICY, Operation, Shape
from benchmarks.workload import RUN_NODES, check, new_lineage, run_lineage, steps, timed
from fednode.daemon.local import LocalFederation

# Few enough that the smaller store grows by under a fifth in a default run.
_COMMITS = 1000
_ANCHORS = 50
_QUERIES = 1000
_CALLS = 10

# At ten times the history, an operation may cost this many times as much.
BOUND = 1.5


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


@dataclass(frozen=True)
class Grown:
    shape: Shape
    size: int
    # For each repeat, the seconds of one operation with that much history, and with ten times it.
    small: list[float]
    large: list[float]

    @property
    def ratios(self) -> list[float]:
        return [large / small for small, large in zip(self.small, self.large, strict=True)]


def at_ten_times(shape: Shape, bench: Bench) -> Grown:
    """In processor time, with the two peers taking turns call by call."""
    size = max(round(shape.size * bench.scale), min(shape.size, 10))
    calls = max(1, min(bench.scaled(_CALLS, unit=1), _CALLS, (MOST_CALLS - 1) // bench.repeats))
    with bench.scratch() as root, ExitStack() as peers:
        operations = []
        for history in (size, 10 * size):
            folder = root / str(history)
            directory = LocalFederation(folder, [workload.BANK])[workload.BANK]
            with fednode.open(directory) as peer:
                peer.set_policy(POLICY)
                start = shape.build(peer, history, folder)
            operations.append(start(peers.enter_context(fednode.open(directory))))
            operations[-1](0)
        small, large, numbers = [], [], count(1)
        for _ in range(bench.repeats):
            pairs = [[_used(one, n) for one in operations] for n in islice(numbers, calls)]
            small.append(statistics.median(pair[0] for pair in pairs))
            large.append(statistics.median(pair[1] for pair in pairs))
    return Grown(shape, size, small, large)


def _used(operation: Operation, number: int) -> float:
    started = time.process_time()
    operation(number)
    return time.process_time() - started

"""fednode's side of the rows about four replicas on loopback."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import fednode
from benchmarks import commits, workload
from benchmarks.bench import Bench
from benchmarks.peers.install import Unavailable
from fednode.errors import BadFile
from fednode.replication.local import LocalReplicas
from fednode.replication.ordering.engine import find_program

REPLICAS = 4
# Fewer than a single peer is given, since each waits for consensus.
SINGLE_NODES = 300
NODES_A_THREAD = 100


def engine() -> str:
    try:
        return find_program("cometbft", Path())
    except BadFile as error:
        raise Unavailable(f"{error}. Run `make engine`") from error


def one_caller(bench: Bench) -> float:
    with _served(bench) as peer:
        return commits.seconds_each(peer, bench.scaled(SINGLE_NODES, unit=10))


def from_threads(bench: Bench) -> float:
    with _served(bench) as peer:
        return commits.rate_of_threads(peer, bench.scaled(NODES_A_THREAD, unit=5))


@contextmanager
def _served(bench: Bench) -> Iterator[fednode.Peer]:
    engine()
    with bench.scratch() as folder, LocalReplicas(folder / "bank", workload.BANK, REPLICAS) as bank:
        bank.start()
        with fednode.connect(bank.home, retry_for=120) as peer:
            workload.set_policy(peer)
            yield peer

"""fednode's side of the rows that write: rates a second, or seconds each."""

from __future__ import annotations

from functools import partial

import fednode
from benchmarks import workload
from benchmarks.bench import Bench, make_store
from benchmarks.workload import BANK, THREADS, VENDOR, check, new_lineage, steps, timed
from fednode.daemon.local import LocalFederation

SINGLE_NODES = 3000
BATCHED_NODES = 50_000
NODES_A_THREAD = 250
WARM_UP = 20
_PARENTS = 300
_TOTALS = """
[[total]]
name = "calls"
per = "run"

[[total]]
name = "characters"
add = 'size(fields.prompt)'
window = "month"

[[rule]]
name = "caps"
require = 'totals.calls <= 50 && totals.characters <= 1000000000'
"""


def one_at_a_time(bench: Bench) -> float:
    return 1 / embedded(bench)


def embedded(bench: Bench) -> float:
    with bench.scratch() as folder, fednode.open(make_store(folder).directory) as peer:
        return seconds_each(peer, bench.scaled(SINGLE_NODES))


def connected(bench: Bench) -> float:
    with bench.scratch() as folder, make_store(folder).served() as peer:
        return seconds_each(peer, bench.scaled(SINGLE_NODES))


def with_totals(bench: Bench) -> float:
    with bench.scratch() as folder, fednode.open(make_store(folder).directory) as peer:
        peer.set_policy(workload.POLICY + _TOTALS)
        seconds = seconds_each(peer, bench.scaled(SINGLE_NODES))
        sums = [one.sum for one in peer.totals("calls") if one.holder]
        check("the calls counted", sum(filter(None, sums)), WARM_UP + bench.scaled(SINGLE_NODES))
    return seconds


def seconds_each(peer: fednode.Peer, nodes: int) -> float:
    lineage = new_lineage()
    workload.commit_each(peer, steps(new_lineage(), WARM_UP))
    seconds, _ = timed(workload.commit_each, peer, list(steps(lineage, nodes)))
    workload.check_stored(peer, lineage, nodes)
    return seconds / nodes


def in_batches(bench: Bench) -> float:
    nodes, lineage = bench.scaled(BATCHED_NODES), new_lineage()
    with bench.scratch() as folder, fednode.open(make_store(folder).directory) as peer:
        seconds, _ = timed(workload.commit_batches, peer, list(steps(lineage, nodes)))
        workload.check_stored(peer, lineage, nodes)
    return nodes / seconds


def from_threads(bench: Bench) -> float:
    with bench.scratch() as folder, make_store(folder).served() as peer:
        return rate_of_threads(peer, bench.scaled(NODES_A_THREAD, unit=5))


def rate_of_threads(peer: fednode.Peer, each: int) -> float:
    lineage = new_lineage()
    shares = [list(steps(f"{lineage}/thread-{number}", each)) for number in range(THREADS)]
    workload.commit_each(peer, steps(new_lineage(), WARM_UP))
    seconds, _ = timed(workload.in_threads, partial(workload.commit_each, peer), shares)
    workload.check_stored(peer, lineage, each * THREADS)
    return each * THREADS / seconds


def on_a_foreign_parent(bench: Bench) -> float:
    """Each parent is committed just before its child, so no earlier head of its log covers it."""
    nodes, times = WARM_UP + bench.scaled(_PARENTS, unit=10), []
    pairs = zip(steps(new_lineage(VENDOR), nodes), steps(new_lineage(), nodes), strict=True)
    with bench.scratch() as folder, LocalFederation(folder, [BANK, VENDOR]) as peers:
        peers.start()
        with fednode.connect(peers[BANK]) as bank, fednode.connect(peers[VENDOR]) as other:
            workload.set_policy(bank)
            workload.set_policy(other)
            for first, second in pairs:
                parent = other.commit(fednode.Proposal(**first, share_with=[BANK]))
                proposal = fednode.Proposal(**second | {"parents": [parent.ref]})
                seconds, child = timed(bank.commit, proposal)
                check("the parents", list(child.parents), [parent.ref])
                times.append(seconds)
    return sum(times[WARM_UP:]) / (nodes - WARM_UP)

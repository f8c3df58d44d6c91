"""fednode's side of the rows that prove, as rates a second. Each runs in a new process."""

from __future__ import annotations

from random import Random

import fednode
from benchmarks import probes
from benchmarks.bench import FILLED, Bench
from benchmarks.probes import in_new_process
from benchmarks.workload import RUN_NODES, run_lineage

PROOFS = 200


def fetch(bench: Bench) -> float:
    store = bench.small
    with bench.scratch() as folder, store.served() as peer:
        grant, out = folder / "auditor.grant", folder / "fetched.fedproof"
        peer.create_grant(FILLED, out=grant, reveal_all=True)
        trust = store.peers.manifest
        return store.nodes / in_new_process(probes.fetch, grant, trust, FILLED, store.nodes, out)


def verify(bench: Bench) -> float:
    store = bench.small
    done = in_new_process(probes.verify, bench.bundle, store.peers.manifest, FILLED, store.nodes)
    return store.nodes / done["seconds"]


def prove(bench: Bench) -> float:
    store = bench.small
    places = [divmod(at, RUN_NODES) for at in Random().choices(range(store.nodes), k=PROOFS)]
    with fednode.open(store.directory) as peer:
        refs = [next(peer.query(run_lineage(FILLED, run), key=str(at))).ref for run, at in places]
    return PROOFS / in_new_process(probes.prove, store.directory, refs)

"""Five real peers under load, killed and paused at random."""

import os
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import fednode
from tests.support.faults import Served
from tests.support.peers import eventually

PREFIXES = [f"p{number}.example" for number in range(5)]
BLOWS = int(os.environ.get("FEDNODE_BLOWS", "8"))


def keep_committing(peers, prefix, acknowledged, stopping):
    """Each node is shared with the next peer, and rests on the last that the previous one made."""
    at = PREFIXES.index(prefix)
    source, taker = PREFIXES[at - 1], PREFIXES[(at + 1) % len(PREFIXES)]
    with fednode.connect(peers[prefix]) as peer:
        number = 0
        while not stopping.is_set():
            number += 1
            parents = acknowledged[source][-1:] if number % 3 == 0 else []
            proposal = fednode.Proposal(
                "tool", f"{prefix}/load", "work", parents, {"n": number}, share_with=[taker]
            )
            try:
                acknowledged[prefix].append(peer.commit(proposal).ref)
            except fednode.FednodeError as error:
                if not error.retryable:
                    raise


def test_no_acknowledged_node_is_lost_and_nobody_is_convicted(tmp_path):
    rng = random.Random(int(os.environ.get("FEDNODE_SEED", "1")))
    acknowledged = {prefix: [] for prefix in PREFIXES}
    stopping = threading.Event()

    with Served(tmp_path, PREFIXES) as peers, ThreadPoolExecutor(len(PREFIXES)) as pool:

        def progress(prefixes):
            counts = {prefix: len(acknowledged[prefix]) for prefix in prefixes}
            eventually(
                lambda: (
                    any(load.done() for load in loads)
                    or all(len(acknowledged[one]) > counts[one] for one in prefixes)
                )
            )

        peers.start(anchor_every=0.3)
        loads = [
            pool.submit(keep_committing, peers, one, acknowledged, stopping) for one in PREFIXES
        ]
        try:
            for _ in range(BLOWS):
                progress(PREFIXES)
                victim = rng.choice(PREFIXES)
                bystanders = [PREFIXES[PREFIXES.index(victim) - 1]]
                if rng.random() < 0.6:
                    peers.stop(victim, kill=True)
                    progress(bystanders)
                    peers.start(victim, anchor_every=0.3)
                else:
                    peers.processes[victim].send_signal(signal.SIGSTOP)
                    try:
                        progress(bystanders)
                    finally:
                        peers.processes[victim].send_signal(signal.SIGCONT)
        finally:
            stopping.set()
        for load in loads:
            load.result()

        for prefix in PREFIXES:
            with fednode.connect(peers[prefix]) as peer:
                eventually(
                    lambda peer=peer: all(one["state"] == "ok" for one in peer.status()["peers"])
                )
                eventually(lambda peer=peer: peer.anchor().witnessed)
                peer.disclose(f"{prefix}/load", out=tmp_path / "load")
            report = fednode.verify(
                tmp_path / "load", trust=peers.manifest, expect=f"{prefix}/load"
            )
            assert report.verdict == "verified"
            assert set(acknowledged[prefix]) <= {node.ref for node in report.nodes}

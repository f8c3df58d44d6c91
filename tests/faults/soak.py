"""Forks, cancellations, stalled readers, erasures and a restore, against one served peer.

Run it with `make soak`, or `python -m tests.faults.soak --seconds N`. It needs Linux.
"""

import argparse
import asyncio
import os
import random
import secrets
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import fednode
from fednode.peer.directory import init_directory
from fednode.rpc.credentials import AccessToken, read_credential
from fednode.v1 import api_pb2 as api
from tests.support.audited import files_holding
from tests.support.operations import served
from tests.support.peers import BANK, cli
from tests.support.stalls import MIB, memory, stalling_with

POLICY = """[[rule]]
name = "small-wires"
when = 'node.name == "wire"'
require = 'fields.amount <= 1000'
"""
LONG, LONG_NODES = f"{BANK}/long", 300
# Every value that is erased starts with this, and nothing else does.
DOOMED = "to-be-erased-"
# The writer's page cache alone fills 64 MiB as the store grows.
MOST_GROWTH = 96 * MIB

_inherited = {}


@dataclass
class Done:
    acknowledged: list = field(default_factory=list)
    # Steps whose block ran to its end, and which must therefore have an outcome.
    finished: list = field(default_factory=list)
    rounds: int = 0


def connect(path):
    return fednode.connect(path / "agent.token", retry_for=120)


def rounds(done, seconds):
    """At least one, however slow the machine."""
    end = time.monotonic() + seconds
    while not done.rounds or time.monotonic() < end:
        done.rounds += 1
        yield


def new_run(kind):
    return f"{BANK}/{kind}/{secrets.token_hex(8)}"


def pay(amount):
    run = _inherited["peer"].run(new_run("forked"))
    with run, run.step("tool", "wire", fields={"amount": amount}) as wire:
        wire.output(worker=os.getpid())
    return wire.ref, wire.outcome.ref


def forks(path, seconds):
    done = Done()
    with connect(path) as peer:
        _inherited["peer"] = peer
        for _ in rounds(done, seconds):
            peer.status()
            with get_context("fork").Pool(2) as pool:
                for refs in pool.map_async(pay, range(20)).get(300):
                    done.acknowledged += refs
    return done


def cancellations(path, seconds):
    done = Done()

    async def work(run, at_its_end):
        async with run.step("tool", "wire", fields={"amount": 1}) as wire:
            done.acknowledged.append(wire.ref)
            await asyncio.sleep(random.uniform(0, 0.005))
            wire.output(receipt="TX")
            done.finished.append(wire.ref)
            if at_its_end:
                asyncio.current_task().cancel()

    async def cancel_some(peer):
        for _ in rounds(done, seconds):
            for at_its_end in True, False:
                task = asyncio.create_task(work(peer.run(new_run("cancelled")), at_its_end))
                await asyncio.wait([task], timeout=None if at_its_end else random.uniform(0, 0.03))
                task.cancel()
                with suppress(asyncio.CancelledError):
                    await task

    with connect(path) as peer:
        asyncio.run(cancel_some(peer))
    return done


def stalls(path, seconds):
    done, token = Done(), read_credential(path / "agent.token", AccessToken)
    with connect(path) as peer:
        for _ in rounds(done, seconds):
            with stalling_with(token) as staller:
                for _ in range(64):
                    staller.ask(api.QueryRequest(lineage=LONG))
                    staller.withhold("/fednode.v1.ApiService/Commit", ("fednode-bytes", "9"))
                assert sum(1 for _ in peer.query(LONG)) == LONG_NODES
                time.sleep(2)
    return done


def erasures(path, seconds):
    done = Done()
    with fednode.connect(path, retry_for=120) as peer:
        for _ in rounds(done, seconds):
            # In the database, and in an object of its own.
            value = DOOMED + secrets.token_hex(random.choice([16, 4000, 400_000]))
            node = peer.commit(
                fednode.Proposal("tool", new_run("erased"), "read", [], {"a": value})
            )
            assert done.rounds > 1 or files_holding(path, [DOOMED.encode()])
            peer.erase(node, ["a"])
            done.acknowledged.append(node.ref)
            time.sleep(0.5)
    return done


LOADS = (forks, cancellations, stalls, erasures)


def under_load(path, process, seconds, meanwhile=lambda: None):
    """What each load did, and the peer's memory at each second."""
    with ProcessPoolExecutor(len(LOADS), get_context("spawn")) as pool:
        running = [pool.submit(load, path, seconds) for load in LOADS]
        samples = [memory(process.pid)]
        while wait(running, 1).not_done:
            samples.append(memory(process.pid))
            if len(samples) == 3:
                meanwhile()
        return [one.result() for one in running], samples


def prepare(path):
    with fednode.open(path) as peer:
        peer.set_policy(POLICY)
        peer.create_token("agent", "soak", out=path / "agent.token")
        peer.commit_many(
            fednode.Proposal("tool", LONG, "read", fields={"a": os.urandom(20_000)})
            for _ in range(LONG_NODES)
        )


def soak(root, seconds):
    """Fails an assertion, or returns a line that says what was done."""
    first, restored, spare = init_directory(root / "bank", BANK).path, root / "new", root / "spare"
    prepare(first)
    with served(first) as process:
        before, _ = under_load(
            first, process, seconds / 5, lambda: cli("backup", "--out", spare, "-C", first)
        )
        # With the load at rest, since no restore brings back what came after its backup.
        cli("backup", "--out", restored, "-C", first)
    # It was taken among erasures, and no erasure reaches a backup.
    shutil.rmtree(spare, ignore_errors=True)
    shutil.copy(first / "agent.token", restored)
    with served(restored) as process, fednode.connect(restored, retry_for=120) as owner:
        cli("health", "-C", restored, expect=1)
        owner.set_policy(POLICY)
        owner.confirm(keep_all=True)
        after, samples = under_load(restored, process, seconds * 4 / 5)
        has_outcome = {one.ref: bool(one.outcome) for one in owner.query(headers_only=True)}
        cli("health", "-C", restored)
        holding = [
            name for one in (first, restored) for name in files_holding(one, [DOOMED.encode()])
        ]
    assert not holding, f"erased values are in {holding}"
    acknowledged = [ref for done in before + after for ref in done.acknowledged]
    lost = [ref for ref in acknowledged if ref not in has_outcome]
    assert not lost, f"{len(lost)} acknowledged nodes are lost, such as {lost[0]}"
    bare = [ref for done in before + after for ref in done.finished if not has_outcome[ref]]
    assert not bare, f"{len(bare)} finished steps have no outcome, such as {bare[0]}"
    cli("fsck", "-C", restored)
    for path in first, restored:
        assert "Traceback" not in (path / "serve.log").read_text(), path / "serve.log"
    # The first quarter warms up.
    quarter = max(1, len(samples) // 4)
    early, late = median(samples[quarter : 2 * quarter] or samples), median(samples[-quarter:])
    usage = f"memory {early / MIB:.0f} MiB, then {late / MIB:.0f}, at most {max(samples) // MIB}"
    assert late - early < MOST_GROWTH or len(samples) < 30, usage
    counts = (
        f"{one.rounds + other.rounds:,} of {load.__name__}"
        for load, one, other in zip(LOADS, before, after, strict=True)
    )
    return f"{len(acknowledged):,} acknowledged nodes kept; rounds: {', '.join(counts)}; {usage}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    length = parser.parse_args().seconds
    folder = Path(tempfile.mkdtemp(prefix="fednode-soak-"))
    print(f"Soaking for {length:g} seconds in {folder}, which a failure leaves.", flush=True)
    print(soak(folder, length))
    shutil.rmtree(folder)

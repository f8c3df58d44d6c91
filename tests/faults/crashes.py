"""Kills and failed writes. `python -m tests.faults.crashes` runs them all."""

import json
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from itertools import count
from pathlib import Path
from random import Random

import fednode
from fednode.daemon.local import LocalFederation
from fednode.peer.directory import init_directory
from tests.faults.load import (
    LARGE,
    THRESHOLD,
    Told,
    make_tokens,
    proposal,
    under_load,
    witness_saw_one_history,
)
from tests.faults.postgres_writes import fail_each_write
from tests.support.peers import BANK, VENDOR, configure
from tests.support.postgres import new_server

WRITES = ("pwrite64", "write", "fsync", "fdatasync", "ftruncate", "rename", "mkdir", "unlink")
ROOT = Path(__file__).parents[2]
# strace counts calls thread by thread, so the main one must not hand its work to another.
ONE_THREAD = "from fednode.sdk import concurrency; concurrency.is_exposed = lambda: False\n"
# So that the clock has no say in which commits go to the redo file.
_BURSTS = "from fednode.store.sql import sqlite_writer as w; w.BURST_COMMITS, w.HOLD_SECONDS = {}\n"
NO_BURST, ONE_BURST = _BURSTS.format("10**9, 0"), _BURSTS.format("0, 3600")


def kill_under_load(root, kills, store=""):
    """Returns how many nodes and heads were acknowledged."""
    rng = Random(kills)
    with LocalFederation(root, [BANK, VENDOR]) as peers:
        configure(peers[BANK], store, objects="objects", object_threshold=THRESHOLD)
        tokens = make_tokens(peers[BANK])
        peers.start(anchor_every=0.1)
        with under_load(tokens) as told:
            for kill in range(1, kills + 1):
                told.grows(1)
                time.sleep(rng.uniform(0, 0.2))  # The random moment, and no wait for anything.
                peers.stop(BANK, kill=True)
                if kill % 20 == 1:
                    told.check(peers[BANK])
                peers.start(BANK, anchor_every=0.1)
            told.grows()
        witness_saw_one_history(peers[VENDOR], tokens)
        told.check(peers[BANK])
    return len(told.nodes), len(told.heads)


# Between its two marks it commits a small node and a large one, and anchors. After a failure it
# either dies at once, or carries on with other entries in the place of those that failed.
PROGRAM = """
import json, os, sys, fednode
from tests.faults.load import LARGE, proposal
peer, told = fednode.open(sys.argv[1]), {"nodes": {}, "heads": [], "failed": 0}
def commit(key, size):
    step = proposal(key, size)
    told["nodes"][key] = (peer.commit(step).ref, step.fields)
def anchor():
    told["heads"].append(peer.anchor().note.decode())
actions = [lambda: commit("small", 10), lambda: commit("large", LARGE), anchor]
commit("before", 10)
commit("just before", 10)
os.access("MARK", os.F_OK)
for action in actions:
    try:
        action()
    except fednode.FednodeError:
        told["failed"] += 1
        if sys.argv[2] == "dies":
            break
os.access("MARK", os.F_OK)
if sys.argv[2] != "dies":
    for action in [lambda: commit("other", 10), anchor, *actions]:
        action()
print(json.dumps(told), flush=True)
os._exit(0)
"""


class Injector:
    def __init__(self, root, bursts=NO_BURST):
        self._program = ONE_THREAD + bursts + PROGRAM
        self._base, self._copy, self._trace = root / "base", root / "copy", root / "trace"
        configure(init_directory(self._base, BANK).path, object_threshold=THRESHOLD)
        with fednode.open(self._base) as peer:
            # The commits then complete a stored subtree.
            peer.commit_many(proposal(f"early-{number}", 10) for number in range(14))
            self._head = peer.anchor().note

    def points(self):
        """Each write of the commits and the anchor, as a system call and its number."""
        self._run("dies")
        before, during, _ = re.split(r".*MARK.*\n", self._trace.read_text())
        start, made = (
            Counter(re.findall(r"^(\w+)\(", part, re.MULTILINE)) for part in (before, during)
        )
        return [(call, start[call] + n) for call in WRITES for n in range(1, made[call] + 1)]

    def inject(self, call, number, error, then):
        """Returns whether the program was told of a failure."""
        said = self._run(then, "-e", f"inject={call}:error={error}:when={number}")
        assert "(INJECTED)" in self._trace.read_text()
        told = Told()
        told.nodes = {key: tuple(node) for key, node in said["nodes"].items()}
        told.heads = {self._head, *(note.encode() for note in said["heads"])}
        told.check(self._copy)
        with fednode.open(self._copy) as peer:
            peer.commit(proposal("after", 10))
            told.heads.add(peer.anchor().note)
            large = sum(len(node.fields["text"]) > THRESHOLD for node in peer.query(kind="tool"))
        told.check(self._copy)
        assert sum(path.is_file() for path in self._copy.glob("objects/bodies/*/*")) == large
        return bool(said["failed"])

    def _run(self, then, *options):
        shutil.rmtree(self._copy, ignore_errors=True)
        shutil.copytree(self._base, self._copy)
        strace = ["strace", "-o", self._trace, "-e", f"trace=access,{','.join(WRITES)}", *options]
        command = [*strace, sys.executable, "-B", "-c", self._program, self._copy, then]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)


def kill_compaction(root, calls):
    """At each of these system calls in turn. Returns how many kills that made."""
    configure(base := init_directory(root / "base", BANK).path, object_threshold=THRESHOLD)
    with fednode.open(base) as peer:
        nodes = peer.commit_many([proposal("small", 100), proposal("large", LARGE)])
    program = (
        ONE_THREAD
        + NO_BURST
        + ("import sys, os, fednode; fednode.open(sys.argv[1]).compact('0s'); os._exit(0)")
    )
    kills = 0
    for call in calls:
        for number in count(1):
            copy = shutil.copytree(base, root / f"{call}-{number}")
            strace = ["strace", "-o", "/dev/null", "-e", f"inject={call}:signal=KILL:when={number}"]
            done = subprocess.run([*strace, sys.executable, "-B", "-c", program, copy])
            if done.returncode != -signal.SIGKILL:
                done.check_returncode()
                break
            kills += 1
            Told().check(copy)
            with fednode.open(copy) as peer:
                assert [one.fields for one in peer.query(kind="tool")] == [
                    one.fields for one in nodes
                ]
                peer.compact("0s")
                peer.erase(f"{BANK}/load", all_fields=True)
            assert not any(
                b"x" * 100 in path.read_bytes() for path in copy.rglob("*") if path.is_file()
            )
    return kills


def main():
    with tempfile.TemporaryDirectory() as scratch, new_server() as server:
        for name, store in (("SQLite", ""), ("PostgreSQL", server.new_store())):
            nodes, heads = kill_under_load(Path(scratch, name), 200, store)
            print(f"{name}: 200 kills; {nodes:,} nodes and {heads:,} anchors, all kept", flush=True)
        kills = kill_compaction(Path(scratch, "compaction"), WRITES)
        print(f"compaction: killed at each of {kills} writes, nothing lost or left", flush=True)
        faults = [("EIO", "dies"), ("EIO", "goes on"), ("ENOSPC", "dies"), ("ENOSPC", "goes on")]
        for name, bursts in (("alone", NO_BURST), ("in a burst", ONE_BURST)):
            injector = Injector(Path(scratch, name), bursts)
            points = injector.points()
            failed = sum(injector.inject(*point, *fault) for point in points for fault in faults)
            print(
                f"{name}: {len(points)} writes, each failed in 4 ways; "
                f"{failed} errors reported, nothing lost"
            )
        fail_each_write(Path(scratch))


if __name__ == "__main__":
    main()

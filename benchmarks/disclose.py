"""The size of a bundle of 20 nodes out of a large log, and the time that it takes to disclose.

The log is built in DIR, which takes minutes, and is used again by the next run.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from random import Random

import fednode
from fednode.peer.directory import init_directory
from fednode.proof.trusted_core.framing import read_records

PREFIX = "bank.example"
RUN_NODES = 50
RUNS_PER_REQUEST = 100
DISCLOSED = 20
MOST_BYTES = 40_000
MOST_MILLISECONDS = 100


def lineage(run):
    return f"{PREFIX}/payments/run-{run}"


def steps(run):
    """A chain, in which each step has three fields of 500 bytes in all."""
    for number in range(RUN_NODES):
        text = os.urandom(250).hex()
        yield fednode.Proposal(
            "tool",
            lineage(run),
            "work",
            parents=[str(number - 1)] if number else [],
            fields={"prompt": text[:300], "answer": text[300:480], "account": text[480:]},
            key=str(number),
        )


def build(peer, runs):
    for first in range(0, runs, RUNS_PER_REQUEST):
        batch = range(first, min(first + RUNS_PER_REQUEST, runs))
        if not list(peer.query(lineage(batch[-1]), key="0")):
            peer.commit_many(step for run in batch for step in steps(run))
            print(f"{batch.stop * RUN_NODES:,} nodes", end="\r", file=sys.stderr)
    peer.anchor()


def ref(peer, run, number):
    return next(peer.query(lineage(run), key=str(number))).ref


def measure(peer, targets, out, trust):
    started = time.perf_counter()
    peer.disclose(*targets, out=out, reveal_all=True)
    milliseconds = (time.perf_counter() - started) * 1000
    report = fednode.verify(out, trust=trust, expect=targets)
    if not report or len(report.nodes) != DISCLOSED:
        sys.exit(f"the bundle is {report.verdict}, with {len(report.nodes)} nodes")
    with out.open("rb") as stream:
        opened = sum(
            len(field.value)
            for record in read_records(stream)
            for field in record.entry.body.fields
        )
    return out.stat().st_size - opened, milliseconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dir", type=Path, metavar="DIR")
    parser.add_argument("--nodes", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=50)
    options = parser.parse_args()
    runs, random, met = options.nodes // RUN_NODES, Random(0), True
    if runs < DISCLOSED or options.repeats < 1:
        parser.error(f"it takes at least {DISCLOSED * RUN_NODES} nodes and 1 repeat")
    if not (options.dir / "fednode.toml").exists():
        init_directory(options.dir, PREFIX)
    with fednode.open(options.dir) as peer, tempfile.TemporaryDirectory() as scratch:
        build(peer, runs)
        print(f"{DISCLOSED} nodes out of {peer.status()['size']:,} entries")
        choices = {
            "one ancestry": lambda: [ref(peer, random.randrange(runs), DISCLOSED - 1)],
            "scattered": lambda: [ref(peer, n, 0) for n in random.sample(range(runs), DISCLOSED)],
        }
        out, trust = Path(scratch) / "out.fedproof", options.dir / "federation.txt"
        for name, choose in choices.items():
            results = [measure(peer, choose(), out, trust) for _ in range(options.repeats)]
            sizes, times = zip(*results, strict=True)
            print(
                f"{name}: at most {max(sizes):,} bytes beyond the opened values; "
                f"median {statistics.median(times):.1f} ms, slowest {max(times):.1f} ms"
            )
            met &= max(sizes) < MOST_BYTES and statistics.median(times) < MOST_MILLISECONDS
    sys.exit(0 if met else f"over {MOST_BYTES:,} bytes or {MOST_MILLISECONDS} ms")


if __name__ == "__main__":
    main()

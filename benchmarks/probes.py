"""Measurements that need a new process: `python -m benchmarks.probes NAME ARGUMENTS_AS_JSON`.

fednode's modules load on first use here, so a probe pays for those that it needs and no others.
"""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path
from random import Random
from typing import Any

import fednode
from benchmarks import workload
from benchmarks.workload import RUN_NODES, WrongResult, check, timed

CHECKOUT = Path(__file__).resolve().parent.parent
# A system call that nothing else here makes, by which a trace is cut into commits.
MARK = "getppid"


def in_new_process(probe: Callable[..., Any], *arguments: Any, under: Sequence[str] = ()) -> Any:
    command = [sys.executable, "-m", __name__, probe.__name__, json.dumps(arguments, default=str)]
    done = subprocess.run(
        [*under, *command], cwd=CHECKOUT, capture_output=True, text=True, check=False
    )
    if done.returncode:
        raise WrongResult(f"{probe.__name__} failed: {done.stderr[-2000:]}")
    return json.loads(done.stdout)


def peak_bytes(process: int | str = "self") -> int:
    """Unlike `ru_maxrss`, this does not start from the peak of the parent."""
    status = Path(f"/proc/{process}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0]) * 1024


def verify(bundle: str, trust: str, lineage: str, nodes: int) -> dict[str, float]:
    seconds, report = timed(fednode.verify, bundle, trust=trust, expect=lineage)
    peak = peak_bytes()
    _check_report(report, nodes)
    return {"seconds": seconds, "peak": peak}


def verify_memory(bundle: str, trust: str, lineage: str, nodes: int) -> dict[str, int]:
    """This process's peak, and the highest of any of its workers."""
    children, done, most = Path(f"/proc/self/task/{os.getpid()}/children"), threading.Event(), [0]

    def watch() -> None:
        while not done.wait(0.1):
            for child in children.read_text().split():
                # It may have ended, or not yet have left its parent's memory.
                with suppress(OSError, IndexError):
                    if b"fednode.proof.worker" in Path(f"/proc/{child}/cmdline").read_bytes():
                        most.append(peak_bytes(child))

    with ThreadPoolExecutor(1) as pool:
        watching = pool.submit(watch)
        try:
            peak = verify(bundle, trust, lineage, nodes)["peak"]
        finally:
            done.set()
    watching.result()
    return {"peak": int(peak), "worker": max(most)}


def fetch(grant: str, trust: str, lineage: str, nodes: int, out: str) -> float:
    seconds, fetched = timed(fednode.fetch, lineage, grants=[grant], trust=trust, out=out)
    check("gaps", fetched.gaps, [])
    _check_report(fetched.report, nodes)
    return seconds


def _check_report(report: fednode.Report, nodes: int) -> None:
    check("the verdict", (report.verdict, report.findings), ("verified", []))
    rerun = report.rechecked_refs
    steps = sum(node.kind == "tool" and node.ref in rerun for node in report.nodes)
    check("steps whose decision was re-run", steps, nodes)


def prove(directory: str, refs: list[str]) -> float:
    """As `fednode export proof` does, which has no call in the SDK."""
    from fednode.graph.refs import Ref
    from fednode.peer.directory import PeerDirectory
    from fednode.peer.stored_log import stored_log

    wanted = [Ref.parse(ref) for ref in refs]
    with stored_log(PeerDirectory.load(Path(directory))) as log:
        seconds, proofs = timed(lambda: [log.proof(ref) for ref in wanted])
    for ref, proof in zip(wanted, proofs, strict=True):
        proof.check_inclusion(ref.id)
    return seconds


def open_and_read(directory: str, lineage: str) -> dict[str, float]:
    importing, open_peer = timed(lambda: fednode.open)
    opening, peer = timed(open_peer, directory)
    with peer:
        reading, _ = timed(workload.check_stored, peer, lineage, RUN_NODES)
    return {"importing": importing, "opening": opening + reading}


def import_traces(directory: str, file: str, partition: str, spans: int) -> dict[str, float]:
    """Its memory is what it adds to the peak of an open peer."""
    from fednode.integrations.importing import import_file

    with fednode.open(directory) as peer:
        before = peak_bytes()
        seconds, imported = timed(import_file, peer, file, f"{partition}/traces")
        check("imported nodes", len(imported.nodes), 2 * spans)
        return {"seconds": seconds, "peak": peak_bytes() - before}


def chat_growth(folder: str, name: str, style: str, turns: int) -> dict[str, float]:
    from benchmarks.chat_growth import added_by_history

    return added_by_history(Path(folder), name, style, turns)


def keep_busy(peer: fednode.Peer, filled: str, nodes: int, added: int) -> None:
    """Commits in each way, reads runs from all over the log, streams a long answer and anchors."""
    workload.commit_batches(peer, workload.steps(workload.new_lineage(), added))
    each = max(1, added // 10 // workload.THREADS)
    shares = [workload.steps(workload.new_lineage(), each) for _ in range(workload.THREADS)]
    workload.in_threads(lambda share: workload.commit_each(peer, share), shares)
    for run in Random().choices(range(nodes // RUN_NODES), k=added // RUN_NODES):
        check("a run", len(list(peer.query(workload.run_lineage(filled, run)))), RUN_NODES)
    check("streamed", sum(1 for _ in islice(peer.query(filled), added)), added)
    peer.anchor()


def embedded_peak(directory: str, filled: str, nodes: int, added: int) -> int:
    with fednode.open(directory) as peer:
        keep_busy(peer, filled, nodes, added)
    return peak_bytes()


def commit_between_marks(directory: str, nodes: int) -> None:
    lineage, mark = workload.new_lineage(), getattr(os, MARK)
    with fednode.open(directory) as peer:
        # The first commit after opening also creates the write-ahead log.
        workload.commit_each(peer, workload.steps(workload.new_lineage(), 1))
        mark()
        for step in workload.steps(lineage, nodes):
            peer.commit(fednode.Proposal(**step))
            mark()
        workload.check_stored(peer, lineage, nodes)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))

"""The targets that have no peer: memory, time to open, disk, syncs and imports."""

from __future__ import annotations

import statistics
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import median

from benchmarks import chats, console_pages, hook_calls, probes, syncs, trace_imports
from benchmarks.bench import FILLED, Bench, make_store
from benchmarks.probes import in_new_process
from benchmarks.workload import BANK, NODE_BYTES, check, run_lineage
from fednode.daemon.local import LocalFederation

MB = 10**6
_BUSY_NODES = 20_000
_STREAMED_NODES = 2000
_LARGE_BODY = 100_000
_CHAT_TURNS = 200


@dataclass(frozen=True)
class Fact:
    title: str
    figure: str
    target: str
    # None for a figure that has no bound.
    met: bool | None


def syncs_a_commit(bench: Bench) -> list[Fact]:
    found = syncs.trace(bench)
    figure = (
        f"{found.total:,} in {found.commits:,} commits, with {found.checkpoints} WAL checkpoints "
        f"of {syncs.SYNCS_A_CHECKPOINT} syncs each"
    )
    if found.irregular:
        figure += f"; {found.irregular:,} commits had another count"
    target = "exactly 1 each, checkpoints apart"
    return [Fact("Syncs of single commits", figure, target, not found.irregular)]


def memory(bench: Bench) -> list[Fact]:
    store = bench.large
    work = (FILLED, store.nodes, bench.scaled(_BUSY_NODES))
    peaks = {"embedded": in_new_process(probes.embedded_peak, store.directory, *work)}
    with store.served() as peer:
        probes.keep_busy(peer, *work)
        peaks["served"] = probes.peak_bytes(store.peers.processes[BANK].pid)
    title = f"Peak memory at {store.nodes:,} nodes, committing and querying"
    return [
        Fact(f"{title}, {way}", f"{peak / MB:.0f} MB", "under 300 MB", peak < 300 * MB)
        for way, peak in peaks.items()
    ]


def opening(bench: Bench) -> list[Fact]:
    store, run = bench.large, run_lineage(FILLED, 0)
    tries = [
        in_new_process(probes.open_and_read, store.directory, run) for _ in range(bench.repeats)
    ]
    whole = statistics.median(sum(one.values()) for one in tries)
    importing = statistics.median(one["importing"] for one in tries)
    title = f"Opening {store.nodes:,} nodes and reading a run"
    return [Fact(title, f"{whole:.2f} s, {importing:.2f} s of it imports", "under 1 s", whole < 1)]


def disk(bench: Bench) -> list[Fact]:
    store = bench.large
    each = store.disk_bytes / store.nodes
    title = f"Disk at {store.nodes:,} nodes"
    return [Fact(title, f"{each:,.0f} bytes a node", "at most 1,250", each <= 1250)]


def chat(bench: Bench) -> list[Fact]:
    with bench.scratch() as folder, LocalFederation(folder, [BANK]) as peers:
        peers.start()
        ways = product(chats.CHATS, (False, True))
        return [fact for way in ways for fact in _one_chat(bench, peers[BANK], *way)]


def _one_chat(bench: Bench, served: Path, name: str, new_runs: bool) -> list[Fact]:
    chat, turns = chats.CHATS[name], bench.scaled(_CHAT_TURNS, unit=10)
    long, short = (
        chats.disk_bytes(bench, chat, one, new_runs=new_runs) for one in (turns, turns // 10)
    )
    traffic = chats.traffic_by_turn(served, chat, turns, new_runs=new_runs)
    sizes = [one.sent + one.received for one in traffic]
    early, late = median(sizes[5:20]), median(sizes[-5:])
    which = f"{name}, in {'a run for each turn' if new_runs else 'one run'}"
    title = f"Disk of a chat of {turns} turns and {turns * chats.TURN_BYTES // 1000} kB: {which}"
    against = f"That chat, against one of {turns // 10} turns: {which}"
    wire = f"Bytes that its last turns send and receive, against its first: {which}"
    return [
        Fact(title, f"{long / MB:.2f} MB", "at most 2 MB", long <= 2 * MB),
        Fact(against, f"{long / short:.1f} times the disk", "at most 12", long <= 12 * short),
        Fact(wire, f"{late:,.0f} against {early:,.0f}", "within 5%", late <= 1.05 * early),
    ]


def chat_time(bench: Bench) -> list[Fact]:
    turns = bench.scaled(_CHAT_TURNS, unit=10)
    return [_one_chats_time(bench, *way, turns) for way in product(chats.CHATS, chats.STYLES)]


def _one_chats_time(bench: Bench, name: str, style: str, turns: int) -> Fact:
    with bench.scratch() as folder:
        added = in_new_process(probes.chat_growth, folder, name, style, turns)
    client, peer, bare, own = (added[one] * 1000 for one in ("client", "peer", "bare", "framework"))
    title = f"CPU time that turn {turns} takes beyond turn {turns // 10}: {name}, {style}"
    figure = (
        f"{client:.1f} ms in the client and {peer:.1f} ms in the peer, "
        f"beside the framework's own {own:.1f} ms"
    )
    return Fact(title, figure, f"near the {bare:.1f} ms of `json` and SHA-256", None)


def streaming(bench: Bench) -> list[Fact]:
    # With fewer, the one body that is being read would look like growth.
    nodes = bench.scaled(_STREAMED_NODES, unit=200)
    small, large = (_verifying_peak(bench, nodes, size) for size in (NODE_BYTES, _LARGE_BODY))
    added = nodes * (_LARGE_BODY - NODE_BYTES)
    figure = (
        f"{small / MB:.0f} MB with {nodes * NODE_BYTES / MB:.2g} MB of bodies, "
        f"{large / MB:.0f} MB with {nodes * _LARGE_BODY / MB:.0f} MB"
    )
    target = "no growth (under 5% of the added bytes)"
    title = f"Peak memory of verifying {nodes:,} nodes"
    return [Fact(title, figure, target, large - small < added * 0.05)]


def verifier_memory(bench: Bench) -> list[Fact]:
    store = bench.small
    work = bench.bundle, store.peers.manifest, FILLED, store.nodes
    done = in_new_process(probes.verify_memory, *work)
    each = (done["peak"] - _verifying_peak(bench, 1, NODE_BYTES)) / store.nodes
    title = f"Peak memory of verifying {store.nodes:,} nodes, beyond that for one"
    figure = f"{each:,.0f} bytes a node"
    if done["worker"]:
        figure += f", and {done['worker'] / MB:.0f} MB for each further core"
    return [Fact(title, figure, "under 1 kB", each < 1000)]


def _verifying_peak(bench: Bench, nodes: int, node_bytes: int) -> int:
    with bench.scratch() as folder:
        store, bundle = make_store(folder, nodes, node_bytes), folder / "all.fedproof"
        store.disclose(bundle)
        check("the bundle holds the bodies", bundle.stat().st_size > nodes * node_bytes, True)
        done = in_new_process(probes.verify, bundle, store.peers.manifest, FILLED, nodes)
    return int(done["peak"])


def imports(bench: Bench) -> list[Fact]:
    with bench.scratch() as folder:
        store, bundle = make_store(folder, 1), folder / "one.fedproof"
        store.disclose(bundle)
        loaded = _modules_of("--help") | _modules_of(
            "verify", str(bundle), "--trust", str(store.peers.manifest)
        )
    check("the verifier was seen to load", "fednode.proof.verification_report" in loaded, True)
    found = sum(name.partition(".")[0] == "grpc" for name in loaded)
    title = "gRPC modules loaded by `fednode --help` and `fednode verify`"
    return [Fact(title, str(found), "0", not found)]


def _modules_of(*arguments: str) -> set[str]:
    command = [sys.executable, "-X", "importtime", "-m", "fednode", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def hook_time(bench: Bench) -> list[Fact]:
    bare, *events = hook_calls.median_seconds(bench)
    return [
        Fact(
            f"`fednode hook`, {when} a tool call",
            f"{time * 1000:.0f} ms, {time / bare:.1f} times a bare Python's {bare * 1000:.0f} ms",
            f'at most 3 times `python -c "{hook_calls.BARE}"`',
            time <= 3 * bare,
        )
        for when, time in zip(("before", "after"), events, strict=True)
    ]


def console(bench: Bench) -> list[Fact]:
    nodes, waiting, pages = console_pages.median_seconds(bench)
    target = f"under 1 s at {nodes:,} nodes, {waiting:,} waiting"
    return [
        Fact(f"Console: {title}", f"{seconds * 1000:,.0f} ms", target, seconds < 1)
        for title, seconds in pages.items()
    ]


def traces(bench: Bench) -> list[Fact]:
    return [
        Fact(
            f"Import of {shape}, {spans // 10:,} spans and then {spans:,}",
            f"{small['seconds']:.1f} s and {large['seconds']:.1f} s, "
            f"{small['peak'] / MB:.0f} MB and {large['peak'] / MB:.0f} MB more at the peak",
            "at most 13 times each",
            all(large[one] <= 13 * small[one] for one in small),
        )
        for shape, spans, small, large in trace_imports.at_two_sizes(bench)
    ]


FACTS: dict[str, Callable[[Bench], list[Fact]]] = {
    "syncs": syncs_a_commit,
    "memory": memory,
    "open": opening,
    "disk": disk,
    "chat": chat,
    "chat-time": chat_time,
    "streaming": streaming,
    "verifier-memory": verifier_memory,
    "imports": imports,
    "traces": traces,
    "hook": hook_time,
    "console": console,
}

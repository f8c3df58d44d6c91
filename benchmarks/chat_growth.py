"""The CPU time that a longer history adds to a turn, beside that of encoding and hashing it."""

from __future__ import annotations

import gc
import hashlib
import json
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice, product
from operator import sub
from pathlib import Path
from random import Random
from statistics import median
from typing import Any

import fednode
from benchmarks import chats, workload
from benchmarks.workload import BANK, check
from fednode.daemon.local import LocalFederation


def added_by_history(folder: Path, name: str, style: str, turns: int) -> dict[str, float]:
    """In seconds, for the turns that a chat of that length has over one of a tenth of it.

    The two lengths take their turns in rotation, with fednode and without.
    """
    samples, lengths = max(1, turns // 4), (turns // 10, turns)
    work: dict[tuple[str, int], Callable[[], object]] = {}
    with LocalFederation(folder, [BANK]) as peers:
        peers.start()
        with fednode.connect(peers[BANK]) as peer:
            for governor, length in product((peer, None), lengths):
                lineage = workload.new_lineage()
                runs = chats.lineages(lineage, new_runs=False)
                chat = chats.CHATS[name](governor, runs, chats.STYLES[style]())
                for _ in range(length - lengths[0]):
                    next(chat)
                work["alone" if governor is None else "governed", length] = chat.__next__
                if governor is not None:
                    values = _values_of_a_turn(peer, lineage, chat)
                    work["bare", length] = partial(_encode_and_hash, values)
            gc.collect()
            gc.freeze()
            clocks = (time.process_time, _cpu_clock(peers.processes[BANK].pid))
            # What ran just before decides what the processor's caches hold.
            orders = (Random(seed).sample([*work], len(work)) for seed in range(samples))
            rounds = [{one: _spent(work[one], clocks) for one in order} for order in orders]

    def added(way: str, clock: int = 0) -> list[float]:
        return [one[way, lengths[1]][clock] - one[way, lengths[0]][clock] for one in rounds]

    return {
        "framework": median(added("alone")),
        "client": median(map(sub, added("governed"), added("alone"))),
        "peer": median(added("governed", clock=1)),
        "bare": median(added("bare")),
    }


def _cpu_clock(process: int) -> Callable[[], float]:
    """Linux's number for that process's clock, which Python has no call to ask for."""
    return partial(time.clock_gettime, (~process << 3) | 2)


def _spent(work: Callable[[], object], clocks: tuple[Callable[[], float], ...]) -> list[float]:
    before = [clock() for clock in clocks]
    work()
    return [clock() - then for clock, then in zip(clocks, before, strict=True)]


def _values_of_a_turn(peer: fednode.Peer, lineage: str, chat: Iterator[None]) -> list[Any]:
    earlier = sum(1 for _ in peer.query(lineage, headers_only=True))
    next(chat)
    nodes = map(peer.get, islice(peer.query(lineage, headers_only=True), earlier, None))
    values = [value for node in nodes for value in node.fields.values()]
    check("the password is on record", chats.PASSWORD in json.dumps(values), False)
    return values


def _encode_and_hash(values: list[Any]) -> None:
    for value in values:
        data = json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode()
        for _ in ("client", "peer"):
            hashlib.sha256(data).digest()

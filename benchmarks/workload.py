"""The nodes that every row writes, and the check that a row did its work."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice
from typing import Any, TypeVar

import fednode

T = TypeVar("T")
# The arguments of a `fednode.Proposal`, so that the clock runs for making one and not its data.
Step = dict[str, Any]

BANK, VENDOR = "bank.example", "vendor.example"
NODE_BYTES = 500
RUN_NODES = 50
BATCH_NODES = 1000
THREADS = 32
MERGE_EVERY = 4

POLICY = """\
[[rule]]
name = "account-numbers"
require = 'size(fields.account) == 20'
"""


class WrongResult(Exception):
    """A side did not do the work that it was timed for."""


def check(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise WrongResult(f"{what}: found {found!r:.300}, expected {expected!r:.300}")


def text(size: int = NODE_BYTES) -> str:
    return os.urandom(size // 2).hex()


def fields(size: int = NODE_BYTES) -> dict[str, str]:
    whole = text(size)
    return {"prompt": whole[200:], "answer": whole[20:200], "account": whole[:20]}


def parents_of(number: int) -> list[int]:
    """The one before, and for every fourth also the one before that."""
    if number == 0:
        return []
    return [number - 1, number - 2] if number % MERGE_EVERY == 0 else [number - 1]


def run_lineage(under: str, run: int) -> str:
    return f"{under}/run-{run}"


def new_lineage(partition: str = BANK) -> str:
    return f"{partition}/added/{text(8)}"


def steps(under: str, nodes: int, size: int = NODE_BYTES) -> Iterable[Step]:
    endless = (
        {
            "kind": "tool",
            "lineage": run_lineage(under, run),
            "name": "work",
            "parents": [str(parent) for parent in parents_of(number)],
            "fields": fields(size),
            "key": str(number),
        }
        for run in count()
        for number in range(RUN_NODES)
    )
    return islice(endless, nodes)


def set_policy(peer: fednode.Peer) -> None:
    peer.set_policy(POLICY)
    (step,) = steps(new_lineage(peer.partition), 1)
    (node,) = peer.commit_many([fednode.Proposal(**step | {"fields": {"account": "short"}})])
    check("a step that breaks the rule", node.kind, "refusal")


def commit_each(peer: fednode.Peer, todo: Iterable[Step]) -> None:
    for step in todo:
        peer.commit(fednode.Proposal(**step))


def commit_batches(peer: fednode.Peer, todo: Iterable[Step], size: int = BATCH_NODES) -> None:
    todo = iter(todo)
    while batch := [fednode.Proposal(**step) for step in islice(todo, size)]:
        nodes = peer.commit_many(batch)
        check("admitted", sum(node.kind == "tool" for node in nodes), len(batch))


def check_stored(peer: fednode.Peer, lineage: str, nodes: int) -> None:
    stored = peer.query(lineage, kind="tool", headers_only=True)
    check(f"steps under {lineage}", sum(1 for _ in stored), nodes)


def timed(work: Callable[..., T], *arguments: Any, **options: Any) -> tuple[float, T]:
    started = time.perf_counter()
    result = work(*arguments, **options)
    return time.perf_counter() - started, result


def in_threads(work: Callable[[T], object], shares: Sequence[T]) -> None:
    with ThreadPoolExecutor(len(shares)) as pool:
        list(pool.map(work, shares))

"""Carries labels through a graph's store, from the thread that writes to each one that reads.

Beside an item, the store keeps the ref of a carrier for each label that a writer had. A node may
hold the store itself, so the watch is on the store's class, and acts only in a governed node.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Generator, Iterable
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

from langgraph.store.base import BaseStore, GetOp, ListNamespacesOp, Op, PutOp, SearchOp
from langgraph.store.base.batch import AsyncBatchedBaseStore

from fednode.errors import FednodeError
from fednode.graph import kinds
from fednode.integrations.common.queues import check_job, may_serve_another_run
from fednode.integrations.langgraph.recording.notes import Sources, labels_of
from fednode.integrations.langgraph.recording.open_steps import RUNNING, CallSite, record_outcome
from fednode.processes import process_lock
from fednode.sdk.concurrency import in_thread

READ = "read_store"
_NAMESPACE = "fednode-labels"
_MOST_LABELS = 10_000

_LOCK = process_lock()
_WATCHED: set[type] = set()
# One form of `batch` may call the other.
_INSIDE = ContextVar("fednode_langgraph_store", default=False)

# It asks for batches to be run, or for a call of the peer, and returns the results.
_Plan = Generator[list[Op] | Callable[[], None], Any, list[Any]]


def watch(store: BaseStore) -> None:
    kind: Any = type(store)
    with _LOCK:
        if kind in _WATCHED:
            return
        _WATCHED.add(kind)
        kind.batch, kind.abatch = _watched(kind.batch), _awatched(kind.abatch)
        if isinstance(store, AsyncBatchedBaseStore):
            for name in ("aget", "asearch", "aput"):
                setattr(kind, name, _unqueued(getattr(kind, name), getattr(BaseStore, name)))


def _unqueued(queued: Any, direct: Any) -> Any:
    """The task that serves the queue cannot tell which node is asking."""

    @wraps(queued)
    async def call(*args: Any, **kwargs: Any) -> Any:
        is_watched = RUNNING.get() is not None or may_serve_another_run()
        return await (direct if is_watched else queued)(*args, **kwargs)

    return call


def _watched(batch: Any) -> Any:
    @wraps(batch)
    def call(store: BaseStore, ops: Iterable[Op]) -> Any:
        if _INSIDE.get():
            return batch(store, ops)
        plan, answer, token = _plan(list(ops)), None, _INSIDE.set(True)
        try:
            while True:
                asked = plan.send(answer)
                answer = asked() if callable(asked) else batch(store, asked)
        except StopIteration as done:
            return done.value
        finally:
            _INSIDE.reset(token)

    return call


def _awatched(batch: Any) -> Any:
    @wraps(batch)
    async def call(store: BaseStore, ops: Iterable[Op]) -> Any:
        if _INSIDE.get():
            return await batch(store, ops)
        plan, answer, token = _plan(list(ops)), None, _INSIDE.set(True)
        try:
            while True:
                asked = plan.send(answer)
                answer = await (in_thread(asked) if callable(asked) else batch(store, asked))
        except StopIteration as done:
            return done.value
        finally:
            _INSIDE.reset(token)

    return call


def _plan(ops: list[Op]) -> _Plan:
    check_job("a store")
    site = RUNNING.get()
    # Labels are written before their item, and read after it.
    if site is not None and (marks := _marks(site, ops)):
        yield marks
    results = list((yield ops))
    read: list[Any] = []
    for at, op in enumerate(ops):
        if isinstance(op, SearchOp | ListNamespacesOp) and _may_meet_marks(op):
            results[at] = yield from _without_marks(op, results[at])
        if isinstance(op, GetOp | SearchOp) and results[at]:
            read += results[at] if isinstance(op, SearchOp) else [results[at]]
    if site is not None and read:
        pages = yield [SearchOp(_beside(item), limit=_MOST_LABELS) for item in read]
        held = labels_of(site.sources())
        carriers: Sources = {}
        for mark in (mark for page in pages for mark in page if mark.key not in held):
            held.add(mark.key)
            carriers.setdefault(mark.value["carrier"], []).append(mark.key)
        if carriers:
            yield partial(_follow, site, carriers)
    return results


def _marks(site: CallSite, ops: list[Op]) -> list[Op]:
    carriers = {label: ref for ref, labels in site.sources().items() for label in labels}
    return [
        PutOp(_beside(op), label, {"carrier": ref}, index=False)
        for op in ops
        if isinstance(op, PutOp) and op.value is not None
        for label, ref in carriers.items()
    ]


def _beside(item: Any) -> tuple[str, ...]:
    place = json.dumps([*item.namespace, str(item.key)])
    return _NAMESPACE, hashlib.sha256(place.encode()).hexdigest()


def _may_meet_marks(op: SearchOp | ListNamespacesOp) -> bool:
    return isinstance(op, ListNamespacesOp) or not op.namespace_prefix


def _without_marks(op: SearchOp | ListNamespacesOp, found: list[Any]) -> _Plan:
    """The page that the caller would get if the store held no marks."""
    asked, end = op, op.offset + op.limit
    while True:
        own = [one for one in found if getattr(one, "namespace", one)[:1] != (_NAMESPACE,)]
        if asked.offset == 0 and (len(own) >= end or len(found) < asked.limit):
            return own[op.offset : end]
        asked = asked._replace(offset=0, limit=2 * (asked.offset + asked.limit))
        (found,) = yield [asked]


def _follow(site: CallSite, carriers: Sources) -> None:
    """A step that descends from the writers gives the reader's run their labels."""
    scope = site.inner_scope()
    try:
        parents = site.sources() | carriers
        step = site.admit_call(scope.attempts(kinds.TOOL, READ, {}, parents, framework=True))
        scope.note(step)
        record_outcome(scope, step, "ok", {})
    except FednodeError as error:
        site.failure = error
        raise

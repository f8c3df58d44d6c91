"""Derives the events of steps from the log's indexes, so that no commit does anything for them."""

from __future__ import annotations

from heapq import merge
from itertools import islice

import msgspec
from msgspec.structs import replace

from fednode.admission.state import CLOSED
from fednode.daemon.services.webhooks.events import WebhookEvent, event_id
from fednode.graph import kinds
from fednode.partition import pending
from fednode.partition.approvals.returns import count_returns, returns_in
from fednode.peer.webhook_config import APPROVED, DENIED, WAITING, ReceiverConfig
from fednode.store.tables import backlog
from fednode.store.tables.nodes import Filter, NodeEntry, candidates
from fednode.store.transaction import Tables

BATCH = 64

_TYPES = {kinds.REFUSAL: WAITING, kinds.APPROVAL: APPROVED, kinds.DENIAL: DENIED}


class StepCursor(msgspec.Struct, frozen=True):
    # The next entry of the log, and the next return to waiting.
    position: int
    returns: int
    # The lineage whose waiting steps the receiver hears of, or None if it hears of none.
    lineage: str | None = None
    # The part of the log from before it did so, whose waiting steps are still to be told.
    earlier: tuple[int, int] = (0, 0)


def resume(
    tables: Tables, size: int, cursor: StepCursor | None, receiver: ReceiverConfig
) -> StepCursor:
    """A receiver that is new, or has a new lineage, first hears of what waits now."""
    cursor = cursor or StepCursor(size, count_returns(tables))
    lineage = receiver.lineage if WAITING in receiver.events else None
    if lineage == cursor.lineage:
        return cursor
    return replace(cursor, lineage=lineage, earlier=(0, 0 if lineage is None else cursor.position))


def next_events(
    tables: Tables, size: int, cursor: StepCursor, receiver: ReceiverConfig
) -> tuple[list[WebhookEvent], StepCursor]:
    """The next few, among the first `size` entries of the log, and the cursor after them."""
    if cursor.earlier[0] < cursor.earlier[1]:
        return _still_waiting(tables, cursor, receiver.lineage)
    events: list[WebhookEvent] = []
    if cursor.position < size:
        events, cursor = _from_log(tables, size, cursor, receiver)
    if cursor.position < size:
        return events, cursor
    numbers = range(cursor.returns, count_returns(tables))[:BATCH]
    for position, time in returns_in(tables, numbers):
        refusal = tables.nodes.at(position)
        if WAITING in receiver.events and _is_wanted(refusal, receiver.lineage):
            first = _event(tables, refusal, refusal)
            events.append(replace(first, id=event_id(first.id, time), time=time, again=True))
    return events, replace(cursor, returns=cursor.returns + len(numbers))


def _still_waiting(
    tables: Tables, cursor: StepCursor, lineage: str
) -> tuple[list[WebhookEvent], StepCursor]:
    start, end = cursor.earlier
    found = pending.filtered(tables.session.all, backlog.WAITING, Filter(end, lineage), start)
    refusals = [tables.nodes.at(position) for position in islice(found, BATCH)]
    start = refusals[-1].position + 1 if len(refusals) == BATCH else end
    events = [_event(tables, one, one) for one in refusals if _is_wanted(one, lineage)]
    return events, replace(cursor, earlier=(start, end))


def _from_log(
    tables: Tables, size: int, cursor: StepCursor, receiver: ReceiverConfig
) -> tuple[list[WebhookEvent], StepCursor]:
    sought = [kind for kind, type in _TYPES.items() if type in receiver.events]
    found = (
        candidates(tables.session.all, Filter(size, receiver.lineage, kind), cursor.position)
        for kind in sought
    )
    positions = list(islice(merge(*found), BATCH))
    events = []
    for entry in map(tables.nodes.at, dict.fromkeys(positions)):
        is_sought = entry.header.core.kind in sought and _is_wanted(entry, receiver.lineage)
        if is_sought and (refusal := _refusal_of(tables, entry)):
            events.append(_event(tables, entry, refusal))
    return events, replace(cursor, position=positions[-1] + 1 if len(positions) == BATCH else size)


def is_for(receiver: ReceiverConfig, event: WebhookEvent) -> bool:
    in_reach = not event.ref or Filter(0, receiver.lineage).holds_run(event.lineage)
    return in_reach and event.type in receiver.events


def _is_wanted(entry: NodeEntry, lineage: str) -> bool:
    return Filter(0, lineage).holds_run(entry.header.core.lineage)


def _refusal_of(tables: Tables, entry: NodeEntry) -> NodeEntry | None:
    """The refusal that the entry is or answers, if that ever waited."""
    header = entry.header
    refusal = entry if header.core.kind == kinds.REFUSAL else tables.find(header.parents[0])
    if refusal is None or refusal.position < 0 or not refusal.header.core.refusal.approvable:
        return None
    end = tables.marked(CLOSED, refusal.header.core.lineage)
    return None if end is not None and end.position < refusal.position else refusal


def _event(tables: Tables, entry: NodeEntry, refusal: NodeEntry) -> WebhookEvent:
    core = refusal.header.core
    return WebhookEvent(
        event_id(entry.header.ref),
        _TYPES[entry.header.core.kind],
        entry.header.core.time,
        core.partition,
        str(refusal.header.ref),
        core.lineage,
        core.refusal.candidate.name,
        pending.is_in(tables, backlog.WAITING, refusal),
    )

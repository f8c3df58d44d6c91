"""Commits received spans, parents first, and holds those whose parent has yet to come.

A log record is held until its span enters the log, and joins it. A later one becomes its child.
A span leaves the table and enters the log in one transaction, so neither a crash nor an erasure
can come between the two.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from fednode.admission.state import CLOSED
from fednode.daemon.services.otlp.resends import (
    ArrivalTraits,
    Resends,
    kept_span,
    record_traits,
    span_traits,
)
from fednode.errors import FednodeError, Forbidden, KeyConflict
from fednode.federation.coordinator import Coordinator
from fednode.graph.times import SECOND
from fednode.integrations.otlp.joining import source_of
from fednode.integrations.otlp.mapping import late_child, proposals_for, run_of
from fednode.integrations.otlp.spans import LogRecord, Span, outermost_first
from fednode.integrations.otlp.split_calls import is_piece
from fednode.partition.auth.caller import AGENT, Caller
from fednode.partition.commit.constraints import check_observed
from fednode.partition.handover import check_not_handed_over
from fednode.partition.partition import Partition
from fednode.partition.restore.lost_history import check_not_across_gap
from fednode.partition.waiting_spans import LATE, WaitingSpans, is_peers_fault
from fednode.peer.config import OtlpConfig
from fednode.store.tables.spans import RECORD, HeldSpan
from fednode.store.transaction import Transaction
from fednode.v1 import api_pb2 as api

# Each span gets a copy of its resource, so a small request can be vast once it is mapped.
_BATCH_BYTES = 8 * 2**20
# A batch holds the writer, for which agents' steps wait.
_BATCH_SPANS = 1000
# An exporter may send all that its program logs, and nothing can be taken out of the log again.
_NAMES_NO_SPAN = "a log record names no span, and only those made inside a span are kept"


class _Arrival(NamedTuple):
    held: HeldSpan
    pair: api.CommitRequest
    source: bytes
    traits: ArrivalTraits
    sent: Span | LogRecord


@dataclass
class Holding:
    coordinator: Coordinator
    bounds: OtlpConfig

    @property
    def partition(self) -> Partition:
        return self.coordinator.partition

    def take(self, spans: Sequence[Span], lineage: str, actor: str) -> list[str]:
        """Returns once the spans are durable, with a reason for each that was rejected."""
        now = self.partition.events.clock()

        def arrivals() -> Iterator[_Arrival | str]:
            for span in _in_order(spans):
                run = run_of(span, lineage)
                held = HeldSpan(run, span.id, span.parent, span.start // 1000, now)
                try:
                    pair = proposals_for(span, lineage, actor)
                except FednodeError as error:
                    yield _reason(held, error)
                else:
                    traits = span_traits(span, lineage, actor)
                    yield _Arrival(held, pair, source_of(span), traits, span)

        return self._store_all(arrivals())

    def take_records(self, records: Sequence[LogRecord], lineage: str, actor: str) -> list[str]:
        """As `take`."""
        events = self.partition.events
        named = sorted((one for one in records if one.trace and one.span), key=lambda one: one.time)
        traits = record_traits(named, lineage, actor)

        def arrivals() -> Iterator[_Arrival | str]:
            # Each gets a time of its own, and an id that sorts by it, to keep their order.
            for received, record, its_traits in zip(count(events.clock()), named, traits):
                id = f"{RECORD}{received:014x}{events.random(5).hex()}"
                run = f"{lineage}/{record.trace}"
                held = HeldSpan(run, id, record.span, record.time // 1000, received)
                try:
                    pair = late_child(record, id, lineage, actor)
                except FednodeError as error:
                    yield _reason(held, error)
                else:
                    yield _Arrival(held, pair, source_of(record), its_traits, record)

        rejected = self._store_all(arrivals()) if named else []
        return rejected + [_NAMES_NO_SPAN] * (len(records) - len(named))

    def _store_all(self, arrivals: Iterable[_Arrival | str]) -> list[str]:
        rejected: list[str] = []
        batch: list[_Arrival] = []
        size = 0
        for arrival in arrivals:
            if isinstance(arrival, str):
                rejected.append(arrival)
                continue
            if size >= _BATCH_BYTES or len(batch) >= _BATCH_SPANS:
                rejected += self._store(batch)
                batch, size = [], 0
            batch.append(arrival)
            size += arrival.pair.ByteSize()
        return rejected + self._store(batch)

    def _store(self, arrivals: list[_Arrival]) -> list[str]:
        self.coordinator.signer.check_may_commit()

        def work(transaction: Transaction) -> list[str]:
            waiting, rejected = self.partition.waiting_spans(transaction), []
            resends = Resends(transaction, waiting.events.random)
            for arrival in arrivals:
                try:
                    if isinstance(arrival.sent, Span):
                        _accept_span(waiting, resends, arrival, arrival.sent)
                    else:
                        _accept_record(waiting, resends, arrival, arrival.sent)
                except FednodeError as error:
                    if is_peers_fault(error):
                        raise
                    rejected.append(_reason(arrival.held, error))
            waiting.release(waiting.ready)
            self._keep_bounds(waiting)
            return rejected

        return self.partition.store.write_bulk(work)

    def release_overdue(self) -> None:
        partition = self.partition
        with partition.store.reading() as tables:
            oldest = tables.held_spans.oldest()
        if oldest is not None and self._is_overdue(oldest):
            self.coordinator.signer.check_may_commit()
            partition.store.write(lambda tables: self._keep_bounds(partition.waiting_spans(tables)))

    def _is_overdue(self, held: HeldSpan) -> bool:
        return self.partition.events.clock() - held.received >= self.bounds.hold_seconds * SECOND

    def _keep_bounds(self, waiting: WaitingSpans) -> None:
        held = waiting.transaction.held_spans
        number, size = held.totals()
        while (oldest := held.oldest()) and oldest[:2] not in waiting.stuck:
            fits = number <= self.bounds.hold_spans and size <= self.bounds.hold_bytes
            if fits and not self._is_overdue(oldest):
                return
            freed = waiting.give_up(oldest)
            number, size = number - len(freed), size - sum(freed)


def _in_order(spans: Sequence[Span]) -> Iterator[Span]:
    """Only a piece of a call waits for a parent in the same request, which must find it held."""
    pieces: list[Span] = []
    others: list[Span] = []
    for span in sorted(spans, key=lambda span: span.start):
        (pieces if is_piece(span) else others).append(span)
    yield from reversed(list(outermost_first(pieces)))
    yield from outermost_first(others)


def _reason(held: HeldSpan, error: FednodeError) -> str:
    what = f"a log record of span {held.parent}" if held.is_record else f"span {held.span}"
    return f"{what}: {error}"


def _accept_span(waiting: WaitingSpans, resends: Resends, arrival: _Arrival, sent: Span) -> None:
    if resends.has_seen(arrival.traits):
        return
    if resends.would_know(arrival.traits):
        raise KeyConflict("a span with this id has already come, and this one differs")
    transaction = waiting.transaction
    if _is_kept(transaction, arrival, sent):
        return
    arrival = _past_a_close(transaction, arrival)
    if arrival.held.lineage.endswith(f"/{LATE}") and _is_kept(transaction, arrival, sent):
        return
    _hold(waiting, arrival)
    if not arrival.held.parent or waiting.parent_of(arrival.held):
        waiting.ready.append(arrival.held)
    resends.note(arrival.traits)


def _is_kept(transaction: Transaction, arrival: _Arrival, sent: Span) -> bool:
    """By an import, by an earlier release, or before an erasure. Raises if another has its id."""
    if (kept := kept_span(transaction, arrival.held.lineage, sent.id)) is None:
        return False
    actor, contents = kept
    _check_own_span(actor, arrival.pair.proposals[0].actor)
    if part := contents.difference(sent, arrival.pair):
        raise KeyConflict(f"a span with this id has already come, and this one differs in {part}")
    return True


def _accept_record(
    waiting: WaitingSpans, resends: Resends, arrival: _Arrival, sent: LogRecord
) -> None:
    if resends.is_resent_record(arrival.traits):
        return
    transaction = waiting.transaction
    arrival = _past_a_close(transaction, arrival)
    record, actor = arrival.held, arrival.pair.proposals[0].actor
    if parent := waiting.parent_of(record):
        _check_own_span(parent.header.core.actor, actor)
        if not resends.was_imported(parent.header.core.lineage, sent, arrival.pair):
            waiting.commit(record, arrival.pair, found=True)
    else:
        if (owner := waiting.actor_of_held(record.lineage, record.parent)) is not None:
            _check_own_span(owner, actor)
        _hold(waiting, arrival)
    resends.note(arrival.traits)


def _check_own_span(owner: str, actor: str) -> None:
    if owner != actor:
        raise Forbidden("another actor sent that span")


def _past_a_close(transaction: Transaction, arrival: _Arrival) -> _Arrival:
    """A root span ends last, often after the close, and no exporter would send it again."""
    if not transaction.marked(CLOSED, arrival.held.lineage):
        return arrival
    run, pair = f"{arrival.held.lineage}/{LATE}", deepcopy(arrival.pair)
    for proposal in pair.proposals:
        proposal.lineage = run
    return arrival._replace(held=arrival.held._replace(lineage=run), pair=pair)


def _hold(waiting: WaitingSpans, arrival: _Arrival) -> None:
    """What its run would not take must not be acknowledged."""
    transaction, run = waiting.transaction, arrival.held.lineage
    step, _ = (waiting.drafter.draft(one, Caller(AGENT)) for one in arrival.pair.proposals)
    check_not_handed_over(transaction, run)
    check_not_across_gap(transaction, run)
    check_observed(transaction, step.core, [])
    transaction.held_spans.put(arrival.held, arrival.pair, arrival.source)

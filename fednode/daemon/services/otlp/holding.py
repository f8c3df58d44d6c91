"""Commits received spans, parents first, and holds those whose parent has yet to come.

A span leaves the table and enters the log in one transaction, so neither a crash nor an erasure
can come between the two.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fednode.admission.state import CLOSED
from fednode.errors import FednodeError, KeyConflict
from fednode.federation.coordinator import Coordinator
from fednode.graph.times import SECOND
from fednode.integrations.otlp.mapping import proposals_for, run_of
from fednode.integrations.otlp.spans import LogRecord, Span, outermost_first
from fednode.partition.auth.caller import AGENT, Caller
from fednode.partition.commit.constraints import check_observed
from fednode.partition.erasure import ERASED_WHILE_HELD
from fednode.partition.handover import check_not_handed_over
from fednode.partition.partition import Partition
from fednode.partition.restore.lost_history import check_not_across_gap
from fednode.partition.waiting_spans import LATE, WaitingSpans, is_peers_fault
from fednode.peer.config import OtlpConfig
from fednode.sdk.run import keys
from fednode.store.tables.spans import HeldSpan
from fednode.store.transaction import Transaction
from fednode.v1 import api_pb2 as api

# Each span gets a copy of its resource, so a small request can be vast once it is mapped.
_BATCH_BYTES = 8 * 2**20
# A batch holds the writer, for which agents' steps wait.
_BATCH_SPANS = 1000

_Arrival = tuple[HeldSpan, api.CommitRequest]


@dataclass
class Holding:
    coordinator: Coordinator
    bounds: OtlpConfig

    @property
    def partition(self) -> Partition:
        return self.coordinator.partition

    def take(self, spans: Sequence[Span], lineage: str, actor: str) -> list[str]:
        """Returns once the spans are durable, with a reason for each that was rejected."""
        now, size = self.partition.events.clock(), 0
        rejected: list[str] = []
        batch: list[_Arrival] = []
        # In this order, no span waits for a parent that is in a later batch.
        for span in outermost_first(sorted(spans, key=lambda span: span.start)):
            if size >= _BATCH_BYTES or len(batch) >= _BATCH_SPANS:
                rejected += self._store(batch)
                batch, size = [], 0
            held = HeldSpan(run_of(span, lineage), span.id, span.parent, span.start // 1000, now)
            try:
                pair = proposals_for(span, lineage, actor)
            except FednodeError as error:
                rejected.append(f"span {span.id}: {error}")
            else:
                batch.append((held, pair))
                size += pair.ByteSize()
        return rejected + self._store(batch)

    def take_records(self, records: Sequence[LogRecord], lineage: str, actor: str) -> list[str]:
        """As `take`."""
        return ["log records are not kept" for _ in records]

    def _store(self, arrivals: list[_Arrival]) -> list[str]:
        self.coordinator.signer.check_may_commit()

        def work(transaction: Transaction) -> list[str]:
            waiting, rejected = self.partition.waiting_spans(transaction), []
            for held, pair in arrivals:
                try:
                    _accept(waiting, held, pair)
                except FednodeError as error:
                    if is_peers_fault(error):
                        raise
                    rejected.append(f"span {held.span}: {error}")
            self._keep_bounds(waiting)
            return rejected

        return self.partition.store.write(work)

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
        count, size = held.totals()
        while (oldest := held.oldest()) and oldest[:2] not in waiting.stuck:
            fits = count <= self.bounds.hold_spans and size <= self.bounds.hold_bytes
            if fits and not self._is_overdue(oldest):
                return
            freed = waiting.give_up(oldest)
            count, size = count - len(freed), size - sum(freed)


def _accept(waiting: WaitingSpans, span: HeldSpan, pair: api.CommitRequest) -> None:
    transaction = waiting.transaction
    held = transaction.held_spans
    earlier = transaction.by_key(span.lineage, keys.span(span.span))
    if earlier is None and transaction.marked(CLOSED, span.lineage):
        # A root span ends last, often after the close, and no exporter would send it again.
        span = span._replace(lineage=f"{span.lineage}/{LATE}")
        for proposal in pair.proposals:
            proposal.lineage = span.lineage
        earlier = transaction.by_key(span.lineage, keys.span(span.span))
    if earlier:
        # What is stored lacks a field, so nothing can match it.
        if ERASED_WHILE_HELD not in earlier.header.core.labels:
            waiting.commit(span, pair, found=bool(earlier.header.parents))
    elif twin := held.get(span.lineage, span.span):
        first = held.proposals(twin)
        if first != pair and ERASED_WHILE_HELD not in first.proposals[0].labels:
            raise KeyConflict("another span with this id is already waiting")
    elif not span.parent or transaction.by_key(span.lineage, keys.span(span.parent)):
        waiting.commit(span, pair, found=True)
        waiting.release(held.inside(span.lineage, span.span))
    else:
        # What its run would not take must not be acknowledged.
        step, _ = (waiting.drafter.draft(one, Caller(AGENT)) for one in pair.proposals)
        check_not_handed_over(transaction, span.lineage)
        check_not_across_gap(transaction, span.lineage)
        check_observed(transaction, step.core, [])
        held.put(span, pair)

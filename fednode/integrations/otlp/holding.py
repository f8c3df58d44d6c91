"""Commits received spans, parents first, and holds those whose parent has yet to come.

A span leaves the table and enters the log in one transaction, so neither a crash nor an erasure
can come between the two.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from fednode.admission.languages import compile_predicate
from fednode.daemon.otlp_config import OtlpConfig
from fednode.errors import Damaged, Erased, FednodeError, KeyConflict, StorageFailure
from fednode.federation.member import Member
from fednode.graph.times import SECOND
from fednode.integrations.otlp.mapping import key_of, placed, proposals_for, run_of
from fednode.integrations.otlp.spans import Span, outermost_first
from fednode.partition.caller import AGENT, Caller
from fednode.partition.commit import Committer
from fednode.partition.draft import Drafter
from fednode.partition.erasure import ERASED_WHILE_HELD
from fednode.partition.facts import Policies
from fednode.partition.gaps import check_not_across_gap
from fednode.partition.handover import check_not_handed_over
from fednode.partition.partition import Partition
from fednode.partition.unjudged import check_place
from fednode.store.held_spans import HeldSpan
from fednode.store.tables import Transaction
from fednode.v1 import api_pb2 as api

# Each span gets a copy of its resource, so a small request can be vast once it is mapped.
_BATCH_BYTES = 8 * 2**20
# A batch holds the writer, for which agents' steps wait.
_BATCH_SPANS = 1000

_Arrival = tuple[HeldSpan, api.CommitRequest]

_log = logging.getLogger(__name__)


@dataclass
class Holding:
    member: Member
    bounds: OtlpConfig

    @property
    def partition(self) -> Partition:
        return self.member.partition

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

    def _store(self, arrivals: list[_Arrival]) -> list[str]:
        self.member.signer.check_may_commit()

        def work(transaction: Transaction) -> list[str]:
            placer, rejected = _Placer(self.partition, transaction), []
            for held, pair in arrivals:
                try:
                    placer.accept(held, pair)
                except (StorageFailure, Damaged):
                    raise
                except FednodeError as error:
                    rejected.append(f"span {held.span}: {error}")
            self._keep_bounds(placer, transaction)
            return rejected

        return self.partition.store.write(work)

    def release_overdue(self) -> None:
        with self.partition.store.reading() as tables:
            oldest = tables.held_spans.oldest()
        if oldest is not None and self._is_overdue(oldest):
            self.member.signer.check_may_commit()
            self.partition.store.write(
                lambda writing: self._keep_bounds(_Placer(self.partition, writing), writing)
            )

    def _is_overdue(self, held: HeldSpan) -> bool:
        return self.partition.events.clock() - held.received >= self.bounds.hold_seconds * SECOND

    def _keep_bounds(self, placer: _Placer, transaction: Transaction) -> None:
        count, size = transaction.held_spans.totals()
        while oldest := transaction.held_spans.oldest():
            fits = count <= self.bounds.hold_spans and size <= self.bounds.hold_bytes
            if fits and not self._is_overdue(oldest):
                return
            freed = placer.give_up(oldest)
            count, size = count - len(freed), size - sum(freed)


class _Placer:
    def __init__(self, partition: Partition, transaction: Transaction) -> None:
        self._events = events = partition.events
        self._transaction = transaction
        self._held = transaction.held_spans
        self._policies = Policies(compile_predicate)
        self._drafter = Drafter(
            partition.prefix, events.algorithm, partition.federation, events.random
        )

    def accept(self, span: HeldSpan, pair: api.CommitRequest) -> None:
        transaction = self._transaction
        if earlier := transaction.by_key(span.lineage, key_of(span.span)):
            # What is stored lacks a field, so nothing can match it.
            if ERASED_WHILE_HELD in earlier.header.core.labels:
                return
            try:
                self._commit(span, pair, found=bool(earlier.header.parents))
            except Erased:
                return
        elif twin := self._held.get(span.lineage, span.span):
            waiting = self._held.proposals(twin)
            if waiting != pair and ERASED_WHILE_HELD not in waiting.proposals[0].labels:
                raise KeyConflict("another span with this id is held")
        elif not span.parent or transaction.by_key(span.lineage, key_of(span.parent)):
            self._commit(span, pair, found=True)
            self._release(self._held.inside(span.lineage, span.span))
        else:
            # What could never be committed must not be acknowledged.
            step, _ = (self._drafter.draft(one, Caller(AGENT)) for one in pair.proposals)
            check_not_handed_over(transaction, span.lineage)
            check_not_across_gap(transaction, span.lineage)
            check_place(transaction, step.core, [])
            self._held.put(span, pair)

    def give_up(self, span: HeldSpan) -> list[int]:
        """Only the outermost held span lacks its parent. Returns the size of each that left."""
        climbed = set()
        while span not in climbed and (outer := self._held.get(span.lineage, span.parent)):
            climbed.add(span)
            span = outer
        return self._release([span])

    def _release(self, spans: list[HeldSpan]) -> list[int]:
        pending, sizes = spans[::-1], []
        while pending:
            span = pending.pop()
            pair = self._held.proposals(span)
            self._held.remove(span)
            sizes.append(pair.ByteSize())
            parent = self._transaction.by_key(span.lineage, key_of(span.parent))
            try:
                self._commit(span, pair, found=parent is not None)
            except (StorageFailure, Damaged):
                raise
            except FednodeError as error:
                _log.warning("dropped the held span %s of %s: %s", span.span, span.lineage, error)
            pending += reversed(self._held.inside(span.lineage, span.span))
        return sizes

    def _commit(self, span: HeldSpan, pair: api.CommitRequest, *, found: bool) -> None:
        # The token was checked when the span came, and gave it its actor and lineage.
        caller, events = Caller(AGENT, pair.proposals[0].actor), self._events
        drafts = [
            self._drafter.draft(one, caller) for one in placed(pair, span.parent, found=found)
        ]
        committer = Committer(
            self._transaction, self._policies, caller, {}, events.clock, events.random
        )
        for draft in drafts:
            committer.commit(draft)

"""Moves spans that waited for a parent into the log, with the log records that waited for them.

Invariant: each was acknowledged, so it leaves the table only in the transaction that appends it.
One that its run no longer takes goes to a run below that, and one that no run takes stays held.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from fednode.errors import Damaged, Erased, FednodeError, Frozen, InvalidInput, StorageFailure
from fednode.graph import kinds
from fednode.graph.names import is_under
from fednode.graph.node import NESTED, NESTED_WITH_FLOW, PARENT_MISSING
from fednode.partition.auth.caller import AGENT, Caller
from fednode.partition.commit.commit import Committer
from fednode.partition.commit.draft import Drafter
from fednode.partition.commit.stored_facts import Policies
from fednode.partition.events import Events
from fednode.partition.trace_flow.data_flow import MappedSpan
from fednode.partition.trace_flow.surroundings import Surroundings
from fednode.proof.trusted_core.completeness import at_and_above
from fednode.sdk.run import keys
from fednode.store.tables.nodes import NodeEntry
from fednode.store.tables.spans import RECORD, HeldSpan, SpanKey
from fednode.store.transaction import Transaction
from fednode.v1 import api_pb2 as api
from fednode.v1 import node_pb2 as pb

if TYPE_CHECKING:
    from fednode.integrations.otlp.stored_spans import SpanContents

# After one of these, a run takes no observed node.
SHUTS_SPANS_OUT = (kinds.CLOSE, kinds.REPLY, kinds.BINDING)
LATE = "late"

_log = logging.getLogger(__name__)


def placed(
    pair: api.CommitRequest, parent: str, *, found: bool, rests_on: Sequence[str] = ()
) -> list[api.Proposal]:
    """`rests_on` has the keys or refs of the outcomes that the step read."""
    step = api.Proposal()
    step.CopyFrom(pair.proposals[0])
    if parent and found:
        step.labels.append(NESTED_WITH_FLOW if rests_on else NESTED)
        step.parents.add(name=keys.span(parent))
    elif parent:
        step.labels.append(PARENT_MISSING)
    step.parents.extend(api.ProposedParent(name=name) for name in rests_on)
    return [step, pair.proposals[1]]


def is_peers_fault(error: FednodeError) -> bool:
    """It says nothing of the span, which may succeed once the peer is mended."""
    return error.retryable or isinstance(error, StorageFailure | Damaged | Frozen)


class _Leaving(NamedTuple):
    held: HeldSpan
    mapped: MappedSpan
    # Its own, and that of each record that joined it.
    sizes: dict[HeldSpan, int]


@dataclass
class WaitingSpans:
    transaction: Transaction
    drafter: Drafter
    events: Events
    policies: Policies
    may_join: bool
    # Those that no run took. They go to the back of the queue.
    stuck: set[tuple[str, str]] = field(default_factory=set)
    # Those that need not wait, and are held only until the rest of their batch is.
    ready: list[HeldSpan] = field(default_factory=list)
    _late_runs: dict[str, str] = field(default_factory=dict)
    # So that a large span is not read again for each of its records.
    _actors: dict[SpanKey, str] = field(default_factory=dict)
    _stored: dict[SpanKey, SpanContents | None] = field(default_factory=dict)
    _spans_of: dict[str, list[str]] = field(default_factory=dict)

    def make_way_for(self, core: pb.Core) -> None:
        """So that a run which is proven whole has every span that was acknowledged for it."""
        held = self.transaction.held_spans
        for span in held.of_run(core.lineage):
            if core.kind == kinds.BINDING and not self.transaction.next_seq(core.lineage):
                raise InvalidInput(
                    f"a binding is the first node of its run, and spans wait in {core.lineage}",
                    remedy="Bind a run to which no trace is sent.",
                )
            if span[:2] not in self.stuck and held.get(span.lineage, span.span):
                self.give_up(span)

    def give_up(self, span: HeldSpan) -> list[int]:
        """Only the outermost held span lacks its parent. Returns the size of each that left."""
        climbed = set()
        while span not in climbed:
            climbed.add(span)
            outer = self.transaction.held_spans.get(span.lineage, span.parent)
            if outer is not None and outer[:2] not in self.stuck:
                span = outer
        return self.release([span, *(() if span.is_record else self._surroundings.sent_with(span))])

    def release(self, spans: list[HeldSpan]) -> list[int]:
        """With those inside them. A run's spans go together, so that data flow among them shows."""
        runs = defaultdict(list)
        for span in spans:
            runs[span.lineage].append(span)
        return [size for run, tops in runs.items() for size in self._release(run, tops)]

    def _release(self, run: str, tops: list[HeldSpan]) -> list[int]:
        held, leaving = self.transaction.held_spans, self._with_those_inside(tops)
        spans = [one.mapped for one in leaving.values() if not one.held.is_record]
        records = [one.mapped for one in leaving.values() if one.held.is_record]
        sizes: list[int] = []
        for mapped in (*self._surroundings.with_data_flow(run, spans), *records):
            if (one := leaving.get(mapped.id)) is None:
                # A call that was read from messages. If the run refuses it, they still show it.
                self._try(HeldSpan(run, mapped.id, "", 0, 0), mapped, found=False)
            elif self._was_imported(one.held, one.mapped.pair) or self._enter(one.held, mapped):
                for gone in one.sizes:
                    held.remove(gone)
                sizes += one.sizes.values()
            else:
                for kept in one.sizes:
                    held.requeue(kept, self.events.clock())
                    self.stuck.add(kept[:2])
        return sizes

    def _with_those_inside(self, tops: list[HeldSpan]) -> dict[str, _Leaving]:
        held, pending = self.transaction.held_spans, tops[::-1]
        leaving: dict[str, _Leaving] = {}
        joined: set[HeldSpan] = set()
        while pending:
            span = pending.pop()
            if span[:2] in self.stuck or span.span in leaving or span in joined:
                continue
            pair, source, size = held.contents(span)
            pair, records = self._joined(span, pair, source)
            joined.update(records)
            mapped = MappedSpan(span.span, span.parent, pair)
            leaving[span.span] = _Leaving(span, mapped, {span: size} | records)
            pending += reversed(held.inside(span.lineage, span.span))
        return leaving

    @cached_property
    def _surroundings(self) -> Surroundings:
        return Surroundings(self.transaction)

    def parent_of(self, span: HeldSpan) -> NodeEntry | None:
        """A record that came after a close finds its span in the closed run."""
        key, run = keys.span(span.parent), span.lineage
        parent = self.transaction.by_key(run, key)
        if parent is None and span.is_record:
            return self.transaction.by_key(run.removesuffix(f"/{LATE}"), key)
        return parent

    def actor_of_held(self, lineage: str, id: str) -> str | None:
        held = self.transaction.held_spans
        if (lineage, id) not in self._actors and (span := held.get(lineage, id)):
            self._actors[lineage, id] = held.proposals(span).proposals[0].actor
        return self._actors.get((lineage, id))

    def commit(
        self, span: HeldSpan, pair: api.CommitRequest, *, found: bool, rests_on: Sequence[str] = ()
    ) -> None:
        """What is stored already and has lost a field counts as the same."""
        # The token was checked when the span came, and gave it its actor and lineage.
        caller, events = Caller(AGENT, pair.proposals[0].actor), self.events
        for proposal in pair.proposals:
            proposal.lineage = span.lineage
        # A source may still be waiting, or have gone to another run.
        sources = [key for key in rests_on if self.transaction.by_key(span.lineage, key)]
        proposals = placed(pair, span.parent, found=found, rests_on=sources)
        if found and span.is_record and (parent := self.parent_of(span)):
            proposals[0].parents[0].name = str(parent.header.ref)
        drafts = [self.drafter.draft(one, caller) for one in proposals]
        committer = Committer(
            self.transaction, self.policies, caller, {}, events.clock, events.random
        )
        for draft in drafts:
            with suppress(Erased):
                committer.commit(draft)

    def _joined(
        self, span: HeldSpan, pair: api.CommitRequest, source: bytes
    ) -> tuple[api.CommitRequest, dict[HeldSpan, int]]:
        """With the size of each record that it took in. Any other is left to become a child."""
        if span.is_record or not (source and self.may_join):
            return pair, {}
        held, actor = self.transaction.held_spans, pair.proposals[0].actor
        records, inside, failed = {}, [], []
        for inner in held.inside(span.lineage, span.span):
            contents = held.contents(inner)
            step, outcome = contents.pair.proposals
            if not contents.source or step.actor != actor:
                continue
            if inner.is_record:
                records[inner] = contents
            else:
                inside.append(contents.source)
                failed += [contents.source] if "failed" in outcome.record else []
        if not records and not failed:
            return pair, {}
        if self.transaction.by_key(span.lineage, keys.span(span.span)):
            return pair, {}
        from fednode.integrations.otlp.joining import joined_pair, owners_among

        owners = owners_among(inside, [one.source for one in records.values()])
        for record, owner in zip(list(records), owners, strict=True):
            if owner:
                contents = records.pop(record)
                held.put(record._replace(parent=owner), contents.pair, contents.source)
        sources = [one.source for one in records.values()]
        sizes = {record: one.size for record, one in records.items()}
        # Together they may be more than a node holds.
        with suppress(FednodeError):
            return joined_pair(source, sources, failed, span.lineage, actor), sizes
        return pair, {}

    def _was_imported(self, held: HeldSpan, pair: api.CommitRequest) -> bool:
        """While it waited, under whichever actor, and with every value that it has."""
        tables, run, id = (
            self.transaction,
            held.lineage,
            held.parent if held.is_record else held.span,
        )
        if tables.by_key(run, keys.span(id)) is None:
            return False
        from fednode.integrations.otlp import joining

        ids = [id]
        if not held.is_record:
            tables.held_spans.note_imported(held)
        elif joining.may_join_elsewhere(pair.proposals[0].name):
            if run not in self._spans_of:
                self._spans_of[run] = [
                    one for one in joining.spans_of(tables, run) if not one.startswith(RECORD)
                ]
            ids = self._spans_of[run]
        for id in ids:
            if (run, id) not in self._stored:
                self._stored[run, id] = joining.stored_contents(tables, run, id)
        stored = filter(None, (self._stored[run, id] for id in ids))
        return joining.is_among(pair, stored, is_record=held.is_record)

    def _enter(self, span: HeldSpan, mapped: MappedSpan) -> bool:
        refusals, pair = [], mapped.pair
        for run in self._runs_for(span.lineage):
            parent = self.parent_of(span._replace(lineage=run))
            has_parent = parent is not None and (
                not span.is_record or parent.header.core.actor == pair.proposals[0].actor
            )
            for found in dict.fromkeys((has_parent, False)):
                if refusal := self._try(span._replace(lineage=run), mapped, found=found):
                    refusals.append(refusal)
                    continue
                if run != span.lineage:
                    self._late_runs[span.lineage] = run
                    self.transaction.held_spans.note_moved(span, run)
                    _log.warning("the held span %s went to %s: %s", span.span, run, refusals[0])
                return True
        _log.warning("the span %s of %s stays held: %s", span.span, span.lineage, refusals[0])
        return False

    def _runs_for(self, lineage: str) -> Iterator[str]:
        """Below its own run if possible, where the same tokens and erasures reach it."""
        yield lineage
        yield f"{lineage}/{LATE}"
        if lineage in self._late_runs:
            yield self._late_runs[lineage]
        # Nobody can have closed a run whose name is drawn now.
        for above in at_and_above(lineage):
            if is_under(above, self.transaction.partition):
                yield f"{above}/{LATE}-{self.events.random(8).hex()}"

    def _try(self, span: HeldSpan, mapped: MappedSpan, *, found: bool) -> str:
        """Commits both nodes, or neither and says why."""
        session, refusal = self.transaction.session, ""
        session.savepoint("span")
        try:
            self.commit(span, mapped.pair, found=found, rests_on=mapped.rests_on)
        except FednodeError as error:
            if is_peers_fault(error):
                raise
            session.roll_back_to("span")
            self.transaction.reload()
            refusal = str(error)
        session.release("span")
        return refusal

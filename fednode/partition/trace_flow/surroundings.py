"""Data flow for received spans, which may enter the log apart from the rest of their trace."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from fednode.graph import kinds
from fednode.partition.trace_flow.data_flow import MappedSpan, with_data_flow
from fednode.sdk.run import keys
from fednode.store.tables.nodes import NodeEntry
from fednode.store.tables.spans import HeldSpan
from fednode.store.transaction import Transaction
from fednode.v1 import api_pb2 as api

# Of one run: how many of its latest nodes are read, and of its spans that go on waiting.
MOST_NODES, _MOST_HELD = 512, 256
_EVIDENCE = frozenset({"span", "messages", "call_id", "input", "output"})


@dataclass
class Surroundings:
    """For one transaction. It holds the writer, so all that it reads has a bound."""

    transaction: Transaction
    _nodes_left: int = 16 * MOST_NODES
    _bytes_left: int = 16 * 2**20
    _waiting: dict[str, list[HeldSpan]] = field(default_factory=dict)
    _requests: dict[tuple[str, str, int], list[HeldSpan]] = field(default_factory=dict)

    def with_data_flow(self, run: str, entering: Sequence[MappedSpan]) -> list[MappedSpan]:
        """Those that enter, and calls read from their messages, in an order to commit them."""
        own = {span.id for span in entering}
        around: list[MappedSpan] = []
        edges: dict[str, list[str]] = {}
        whole = True
        if any(_may_rest_on_something(span) for span in entering):
            whole = self._add_stored(run, around, edges) & self._add_waiting(run, own, around)
        others = {span.id for span in around} - own

        def stored(id: str) -> list[str] | None:
            if id in own:
                return None
            is_there = id in others or self.transaction.by_key(run, keys.span(id))
            return edges.get(id, []) if is_there else None

        def may_copy(id: str) -> bool:
            # No edge can go to one that goes on waiting.
            return id in own or id in edges

        ordered = with_data_flow([*around, *entering], stored, whole=whole, may_copy=may_copy)
        return [span for span in ordered if span.id not in others]

    def sent_with(self, span: HeldSpan) -> list[HeldSpan]:
        """The spans that came in its request, and wait for the same parent."""
        held = self.transaction.held_spans
        self._held_in(span.lineage)
        others = self._requests.pop((span.lineage, span.parent, span.received), [])
        return [one for one in others if held.get(one.lineage, one.span)]

    def _held_in(self, run: str) -> list[HeldSpan]:
        """Listed once, so some may have left since."""
        if run not in self._waiting:
            spans = self.transaction.held_spans.of_run(run)
            self._waiting[run] = [span for span in spans if not span.is_record]
            for span in self._waiting[run]:
                self._requests.setdefault((run, span.parent, span.received), []).append(span)
        return self._waiting[run]

    def _add_stored(self, run: str, around: list[MappedSpan], edges: dict[str, list[str]]) -> bool:
        nodes, length = self.transaction.nodes, self.transaction.next_seq(run)
        wanted = min(length, MOST_NODES, self._nodes_left)
        self._nodes_left -= wanted
        entries = [nodes.by_seq(run, seq) for seq in range(length - wanted, length)]
        if not entries:
            return not length
        positions = [entry.position for entry in entries]
        key_at = nodes.keys(positions)
        key_of = {entry.header.ref.id: key_at.get(entry.position, "") for entry in entries}
        by_key = {key_of[one.header.ref.id]: one for one in entries if one.header.core.observed}
        sizes = dict(zip(positions, map(sum, nodes.sizes(positions)), strict=True))
        for key, step in reversed(by_key.items()):
            id = keys.span_in(key)
            if not (outcome := by_key.get(keys.span_outcome(id))):
                continue
            parents = [key_of.get(link.id, "") for link in step.header.core.parents]
            edges[id] = parents
            # It is worked out again from the messages that showed it.
            if keys.is_call_in_span(id):
                continue
            self._bytes_left -= sizes[step.position] + sizes[outcome.position]
            if self._bytes_left < 0:
                return False
            pair = api.CommitRequest(proposals=[self._evidence(step), self._evidence(outcome)])
            around.append(MappedSpan(id, keys.span_in(parents[0]) if parents else "", pair))
        return wanted == length

    def _evidence(self, entry: NodeEntry) -> api.Proposal:
        core, body = entry.header.core, self.transaction.nodes.body(entry)
        fields = [one for one in body.fields if one.name in _EVIDENCE]
        return api.Proposal(
            kind=core.kind, lineage=core.lineage, name=core.name, actor=core.actor, fields=fields
        )

    def _add_waiting(self, run: str, own: set[str], around: list[MappedSpan]) -> bool:
        """No edge can go to one, but it may be a rival, or the span of a call."""
        held, waiting = self.transaction.held_spans, self._held_in(run)
        if len(waiting) > len(own) + _MOST_HELD:
            return False
        for span in waiting:
            if span.span not in own and (proposals := held.still_waiting(run, span.span)):
                pair = api.CommitRequest(proposals=proposals)
                self._bytes_left -= pair.ByteSize()
                if self._bytes_left < 0:
                    return False
                around.append(MappedSpan(span.span, span.parent, pair))
        return True


def _may_rest_on_something(span: MappedSpan) -> bool:
    step = span.pair.proposals[0]
    signs = ("messages",) if step.kind == kinds.PROMPT else ("call_id", "input")
    return any(one.name in signs for one in step.fields)

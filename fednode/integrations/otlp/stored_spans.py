"""What a run already has of a file, under whichever mapping it was stored.

A digest of the span would confirm an erased value, so none is stored. Instead the values are
compared, wherever a mapping put them.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from fednode.graph import kinds
from fednode.graph.fields.values import decode_fields, without_mark
from fednode.graph.header import Header
from fednode.graph.node import Node, copied_from_messages, data_parents
from fednode.integrations.otlp import mapping
from fednode.integrations.otlp.spans import LogRecord, Span
from fednode.partition.erasure import ERASED_WHILE_HELD
from fednode.sdk.client.client import Client, ask, in_run, node_from, pages_of
from fednode.sdk.run import keys
from fednode.v1 import api_pb2 as api
from fednode.v1 import node_pb2 as pb

# For each span: three lookups, each of which takes as long as listing four nodes.
_NODES_A_SPAN = 12
# Every mapping has these in the field `span`, of the step or of its outcome.
_FACTS = ("name", "parent_span_id", "started", "ended", "status")
# A mapping adds its own words under these keys.
_WORDS_OF_A_MAPPING = ("role", "type")


@dataclass
class Values:
    """The plain values anywhere in some others, as text, with JSON inside text unpacked."""

    plain: set[str] = field(default_factory=set)
    keyed: set[tuple[str, str]] = field(default_factory=set)

    @classmethod
    def of(cls, *values: object) -> Values:
        found = cls()
        pending = [("", value) for value in values]
        while pending:
            key, value = pending.pop()
            if isinstance(value, str) and value.lstrip().startswith(("{", "[", '"')):
                with suppress(ValueError, RecursionError):
                    value = json.loads(value)
            if isinstance(value, dict):
                pending += value.items()
            elif isinstance(value, list):
                pending += ((key, item) for item in value)
            elif value not in (None, ""):
                found.plain.add(str(value))
                found.keyed.add((key, str(value)))
        return found


@dataclass
class SpanContents:
    """The fields of a span's step and outcome, whether it is in the log or waits to enter it."""

    sides: list[dict[str, Any]]
    is_erased: bool

    @classmethod
    def of(cls, labels: Sequence[str], bodies: Sequence[Sequence[pb.Field]]) -> SpanContents:
        is_closed = any(one.commitment for body in bodies for one in body)
        return cls([*map(decode_fields, bodies)], is_closed or ERASED_WHILE_HELD in labels)

    @classmethod
    def proposed(cls, pair: api.CommitRequest) -> SpanContents:
        return cls(_decoded(pair), is_erased=False)

    @cached_property
    def values(self) -> Values:
        return Values.of(*self.sides)

    @property
    def records(self) -> list[tuple[str, str]]:
        """The name and time of each that joined it."""
        joined = (one for fields in self.sides for one in fields.get("log_records", ()))
        return [(one.get("name", ""), one.get("time_unix_nano", "")) for one in joined]

    def has(self, record: LogRecord, child: api.CommitRequest) -> bool:
        sent = Values.of(record.body, record.attributes).plain
        return sent & Values.of(*_decoded(child)).plain <= self.values.plain

    def has_all_of(self, other: SpanContents, *, is_record: bool) -> bool:
        """Whether nothing is lost without this span or late child, under any mapping."""
        if is_record:
            is_same = self._places.issuperset(other.records)
        else:
            facts, other_facts = _facts(self.sides), _facts(other.sides)
            is_same = all(facts.get(name) == other_facts.get(name) for name in _FACTS)
        return is_same and other._said <= self.values.plain

    @cached_property
    def _places(self) -> set[tuple[str, str]]:
        return set(self.records)

    @cached_property
    def _said(self) -> set[str]:
        values = Values.of(*(fields | {"span": None} for fields in self.sides))
        return {value for key, value in values.keyed if key not in _WORDS_OF_A_MAPPING}

    def difference(self, span: Span, pair: api.CommitRequest) -> str:
        """What no mapping explains, or nothing. `pair` is of the span without its records."""
        mapped = _decoded(pair)
        facts, stored_facts = _facts(mapped), _facts(self.sides)
        for name in _FACTS:
            is_gone = self.is_erased and name not in stored_facts
            if facts.get(name) != stored_facts.get(name) and not is_gone:
                return name
        # What records gave it, or what was erased, can pass for a difference.
        is_plain = not (self.records or self.is_erased)
        events = (event.get("attributes") for event in span.events)
        sent = Values.of(span.attributes, span.message, span.context.get("resource"), *events)
        kept, stored = Values.of(*mapped), self.values
        extra = stored.keyed - sent.keyed - kept.keyed
        lacking = (sent.keyed & kept.keyed) - stored.keyed
        if is_plain and {key for key, _ in extra} & {key for key, _ in lacking}:
            return "attributes"
        if not self.is_erased and (sent.plain & kept.plain) - stored.plain:
            return "attributes"
        if is_plain and self._has_more_than(sent, kept, span):
            return "attributes"
        return ""

    def _has_more_than(self, sent: Values, kept: Values, span: Span) -> bool:
        """A mapping may have cut a value out of a longer text."""
        more = self._said - sent.plain - kept.plain
        whole = "\0".join([*sent.plain, *(key for key, _ in sent.keyed), str(span.events)])
        return any(value not in whole for value in more)


@dataclass
class StoredSpan:
    step: Node
    # An agent could have used the step's key alone.
    outcome: Node | None

    @property
    def nodes(self) -> list[Node]:
        return [self.step] if self.outcome is None else [self.step, self.outcome]

    @property
    def is_erased(self) -> bool:
        labels = self.step.header.core.labels
        return ERASED_WHILE_HELD in labels or any(node.erased for node in self.nodes)

    @property
    def is_of_todays_mapping(self) -> bool:
        return _facts(self._contents.sides).get("mapping") == mapping.VERSION

    @property
    def records(self) -> list[tuple[str, str]]:
        return self._contents.records

    def came_in_other_company(self, span: Span) -> bool:
        """Its nodes also depend on the records and the parts that were in the same file."""
        records = [(one.name, str(one.time)) for one in span.records]
        failed_part = _facts(self._contents.sides).get("failed_part", "")
        return (self.records, failed_part) != (records, span.failed_part)

    def is_exactly(self, pair: api.CommitRequest) -> bool:
        return [
            (node.kind, node.name, [(f.name, f.value) for f in _own(node)]) for node in self.nodes
        ] == [
            (one.kind, one.name, [(f.name, f.value) for f in one.fields]) for one in pair.proposals
        ]

    def difference(self, span: Span, pair: api.CommitRequest) -> str:
        if self.outcome is None or not self.step.observed:
            return "kind of node"
        return self._contents.difference(span, pair)

    def has(self, record: LogRecord, child: api.CommitRequest) -> bool:
        return self._contents.has(record, child)

    @cached_property
    def _contents(self) -> SpanContents:
        sides = [decode_fields(own_fields(node.header, node.encoded_fields)) for node in self.nodes]
        return SpanContents(sides, self.is_erased)


class StoredRun:
    """It is read whole only if that costs no more than to look up so many spans."""

    def __init__(self, peer: Client, run: str, spans: int, *, is_new: bool = False) -> None:
        self._peer, self.name = peer, run
        most = _NODES_A_SPAN * max(spans, 1)
        first = [] if is_new else ask(peer, lineage=run, one_run=True, limit=most)
        self._is_whole = len(first) < most
        self._nodes = {node.ref: node for node in first}
        self._by_key: dict[str | None, Node | None] = {node.key: node for node in first}

    def span(self, id: str) -> StoredSpan | None:
        step = self._node(keys.span(id))
        return None if step is None else StoredSpan(step, self._node(keys.span_outcome(id)))

    def rests_on(self, stored: StoredSpan) -> list[str]:
        """The keys of the outcomes that it read."""
        refs = data_parents(stored.step)
        return [(self._nodes.get(ref) or self._peer.get(ref)).key or "" for ref in refs]

    @property
    def is_shut(self) -> bool:
        return self._has(kinds.CLOSE) or self._has(kinds.BINDING)

    @cached_property
    def has_erasure(self) -> bool:
        labels = (node.header.core.labels for node in self._nodes.values())
        return self._has(kinds.ERASURE) or any(ERASED_WHILE_HELD in one for one in labels)

    def claim(self, record: LogRecord, child: api.CommitRequest) -> StoredSpan | None:
        """The span or late child that has this record. Each place answers for one record."""
        places = self._records[record.name, str(record.time)]
        for number, stored in enumerate(reversed(places), 1):
            if stored.has(record, child):
                return places.pop(-number)
        return None

    def _read_whole(self) -> None:
        if not self._is_whole:
            request = api.QueryRequest(lineage=self.name, one_run=True)
            for page in pages_of(self._peer.endpoint, request):
                for node in map(node_from, page.nodes):
                    self._nodes[node.ref] = self._by_key[node.key] = node
            self._is_whole = True

    @cached_property
    def _records(self) -> dict[tuple[str, str], list[StoredSpan]]:
        """Over the whole run, since a record may have joined another span than it names."""
        self._read_whole()
        found = defaultdict(list)
        for node in reversed(self._nodes.values()):
            if node.observed and node.kind == kinds.OUTCOME:
                stored = StoredSpan(self._nodes[node.parents[0]], node)
                for record in stored.records if stored.is_of_todays_mapping else ():
                    found[record].append(stored)
        return found

    def _has(self, kind: str) -> bool:
        if self._is_whole:
            return any(node.kind == kind for node in self._nodes.values())
        return bool(in_run(self._peer, self.name, kind=kind, limit=1))

    def _node(self, key: str) -> Node | None:
        if key not in self._by_key and not self._is_whole:
            self._by_key[key] = node = next(self._peer.query(self.name, key=key), None)
            if node is not None:
                self._nodes[node.ref] = node
        return self._by_key.get(key)


def own_fields(header: Header, fields: Sequence[pb.Field]) -> list[pb.Field]:
    """Without what other spans' messages gave it. One that was erased still says so."""
    copied = copied_from_messages(header, fields)
    return [one for one in fields if one.name != copied or one.commitment]


def _own(node: Node) -> Iterable[pb.Field]:
    return without_mark(own_fields(node.header, node.encoded_fields))


def _decoded(pair: api.CommitRequest) -> list[dict[str, Any]]:
    return [decode_fields(one.fields) for one in pair.proposals]


def _facts(sides: Iterable[dict[str, Any]]) -> dict[str, Any]:
    spans = (fields.get("span") for fields in sides)
    return {key: value for span in spans if isinstance(span, dict) for key, value in span.items()}

"""A span or a log record as it came, kept while it waits so that the two can be mapped together.

Also what a run has of a span already, since an import may store it meanwhile.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from fednode.graph import kinds
from fednode.integrations.otlp.mapping import proposals_for
from fednode.integrations.otlp.reading import joining_attributes
from fednode.integrations.otlp.spans import LogRecord, Span, joined
from fednode.integrations.otlp.split_calls import calls_of, with_whole_calls
from fednode.integrations.otlp.stored_spans import SpanContents, own_fields
from fednode.sdk.run import keys
from fednode.store.tables.nodes import Filter, NodeEntry, chunks
from fednode.store.transaction import Transaction
from fednode.v1 import api_pb2 as api


def source_of(sent: Span | LogRecord) -> bytes:
    return zlib.compress(json.dumps(sent, default=vars).encode(), 1)


def joined_pair(
    span: bytes, records: Iterable[bytes], inside: Iterable[bytes], run: str, actor: str
) -> api.CommitRequest:
    """From their sources, what an import of them all would propose."""
    outer = _span(span)
    # One that bears this call's id may name the span around it.
    own = [replace(_record(one), span=outer.id) for one in records]
    spans, _ = joined((outer, *map(_span, inside)), own)
    return proposals_for(with_whole_calls(spans)[0], run.rpartition("/")[0], actor)


def owners_among(inside: Iterable[bytes], records: Sequence[bytes]) -> list[str | None]:
    """For each record of a span, the call inside it of which that record tells."""
    return calls_of([_record(one) for one in records], map(_span, inside))


def contents_of(transaction: Transaction, step: NodeEntry, id: str) -> SpanContents | None:
    """None if an agent used the span's key."""
    core = step.header.core
    end = transaction.by_key(core.lineage, keys.span_outcome(id))
    if end is None or not core.observed:
        return None
    bodies = [own_fields(one.header, transaction.nodes.body(one).fields) for one in (step, end)]
    return SpanContents.of(core.labels, bodies)


def may_join_elsewhere(record_name: str) -> bool:
    """It goes to the call whose id it bears, whichever span it names."""
    return record_name in joining_attributes()


def spans_of(transaction: Transaction, run: str) -> Iterator[str]:
    """The id of each span and late child that the run has."""
    nodes = transaction.nodes
    ends = nodes.matching(Filter(transaction.frontier.size, run, kinds.OUTCOME, one_run=True))
    for some in chunks(ends.tolist()):
        for key in nodes.keys(some).values():
            if key == keys.span_outcome(id := keys.span_in(key).rpartition(":")[0]):
                yield id


def stored_contents(transaction: Transaction, run: str, id: str) -> SpanContents | None:
    step = transaction.by_key(run, keys.span(id))
    return None if step is None else contents_of(transaction, step, id)


def is_among(pair: api.CommitRequest, stored: Iterable[SpanContents], *, is_record: bool) -> bool:
    sent = SpanContents.proposed(pair)
    return any(one.has_all_of(sent, is_record=is_record) for one in stored)


def _span(source: bytes) -> Span:
    return Span(**json.loads(zlib.decompress(source)))


def _record(source: bytes) -> LogRecord:
    return LogRecord(**json.loads(zlib.decompress(source)))

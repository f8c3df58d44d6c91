"""Gives a call's span what its producer wrote of that call on other spans."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from fednode.integrations.otlp.attributes import unpacked
from fednode.integrations.otlp.reading import SpanKind, joining_attributes
from fednode.integrations.otlp.spans import LogRecord, Span

# A trace, an event's name, and the id that the event bears.
_CallKey = tuple[str, str, str]


def with_whole_calls(spans: Sequence[Span]) -> list[Span]:
    """A call fails with any of its parts, and gets the records that bear its id."""
    failed_parts: dict[tuple[str, str], str] = {}
    calls: dict[_CallKey, str] = {}
    for span in spans:
        kind = SpanKind(span, unpacked)
        if kind.rule.role == "part" and (span.status == "error" or kind.has_failed()):
            failed_parts.setdefault((span.trace, span.parent), span.id)
        calls |= dict.fromkeys(_call_keys(span, kind), span.id)
    if not calls and not failed_parts:
        return list(spans)
    records: dict[tuple[str, str], list[LogRecord]] = defaultdict(list)
    for span in {(span.trace, span.id): span for span in spans if span.records}.values():
        for record in span.records:
            records[span.trace, calls.get(_call_key(record), span.id)].append(record)
    return [
        replace(
            span,
            records=tuple(sorted(records[span.trace, span.id], key=lambda record: record.time)),
            failed_part=failed_parts.get((span.trace, span.id), span.failed_part),
        )
        for span in spans
    ]


def is_piece(span: Span) -> bool:
    """It must be at hand when the span around it is mapped."""
    kind = SpanKind(span, unpacked)
    return kind.rule.role == "part" or bool(_call_keys(span, kind))


def calls_of(records: Sequence[LogRecord], spans: Iterable[Span]) -> list[str | None]:
    """For each record, the span of the call whose id it bears."""
    if not any(record.name in joining_attributes() for record in records):
        return [None] * len(records)
    calls = {key: span.id for span in spans for key in _call_keys(span, SpanKind(span, unpacked))}
    return [calls.get(_call_key(record)) for record in records]


def _call_keys(span: Span, kind: SpanKind) -> list[_CallKey]:
    return [
        (span.trace, event, id)
        for event, attribute in joining_attributes().items()
        if isinstance(id := span.attributes.get(attribute), str) and kind.rule_for(event)
    ]


def _call_key(record: LogRecord) -> _CallKey:
    attribute = joining_attributes().get(record.name, "")
    return record.trace, record.name, str(record.attributes.get(attribute))

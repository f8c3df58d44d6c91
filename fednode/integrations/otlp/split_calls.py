"""Gives a call's span what its producer wrote of that call on other spans."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from fednode.integrations.otlp.attributes import unpacked
from fednode.integrations.otlp.reading import SpanKind, joining_attributes
from fednode.integrations.otlp.spans import LogRecord, Span


def with_whole_calls(spans: Sequence[Span]) -> list[Span]:
    """A call fails with any of its parts, and gets the records that bear its id."""
    joins = joining_attributes()
    failed_parts: dict[tuple[str, str], str] = {}
    calls: dict[tuple[str, str, str], str] = {}
    for span in spans:
        kind = SpanKind(span, unpacked)
        if kind.rule.role == "part" and (span.status == "error" or kind.has_failed()):
            failed_parts.setdefault((span.trace, span.parent), span.id)
        for event, attribute in joins.items():
            if isinstance(id := span.attributes.get(attribute), str) and kind.rule_for(event):
                calls[span.trace, event, id] = span.id
    if not calls and not failed_parts:
        return list(spans)
    records: dict[tuple[str, str], list[LogRecord]] = defaultdict(list)
    for span in {(span.trace, span.id): span for span in spans if span.records}.values():
        for record in span.records:
            id = str(record.attributes.get(joins.get(record.name, "")))
            records[span.trace, calls.get((span.trace, record.name, id), span.id)].append(record)
    return [
        replace(
            span,
            records=tuple(sorted(records[span.trace, span.id], key=lambda record: record.time)),
            failed_part=failed_parts.get((span.trace, span.id), span.failed_part),
        )
        for span in spans
    ]

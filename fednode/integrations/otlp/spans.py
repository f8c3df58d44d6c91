"""Reads spans and log records from OTLP's JSON form, as received requests are read too."""

from __future__ import annotations

import base64
import json
import math
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import msgspec

from fednode.errors import InvalidInput
from fednode.graph.fields.values import without_repeated_keys

T = TypeVar("T")

SPAN_KINDS = ("unspecified", "internal", "server", "client", "producer", "consumer")
_STATUS_CODES = ("unset", "ok", "error")
_SEVERITIES = (
    "",
    *(
        level + grade
        for level in ("trace", "debug", "info", "warn", "error", "fatal")
        for grade in ("", "2", "3", "4")
    ),
)
_HEX = re.compile("[0-9a-fA-F]*")


def _without_nulls(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """In protobuf's JSON, null stands for a key that is left out."""
    merged = without_repeated_keys(pairs)
    if None not in merged.values():
        return merged
    return {key: value for key, value in merged.items() if value is not None}


OTLP_JSON = json.JSONDecoder(object_pairs_hook=_without_nulls)


class _Message(msgspec.Struct, rename="camel"):
    """The protocol asks a reader to pass over keys that it does not know."""


class _Array(_Message):
    values: list[_Value] = []


class _Pairs(_Message):
    values: list[_Pair] = []


class _Value(_Message):
    string_value: str | None = None
    bool_value: bool | None = None
    # JavaScript puts every whole number here, even 1e+21.
    int_value: int | float | None = None
    double_value: float | None = None
    bytes_value: str | None = None
    array_value: _Array | None = None
    kvlist_value: _Pairs | None = None


class _Pair(_Message):
    key: str = ""
    value: _Value | None = None


class _Described(_Message):
    attributes: list[_Pair] = []


class _Scope(_Described):
    name: str = ""
    version: str = ""


class _Event(_Described):
    name: str = ""
    time_unix_nano: int = 0


class _Link(_Described):
    trace_id: str = ""
    span_id: str = ""


class _Status(_Message):
    code: int | str = 0
    message: str = ""


class _Span(_Link):
    parent_span_id: str | None = None
    trace_state: str = ""
    name: str = ""
    kind: int | str = 0
    start_time_unix_nano: int = 0
    end_time_unix_nano: int = 0
    events: list[_Event] = []
    links: list[_Link] = []
    status: _Status | None = None
    dropped_attributes_count: int = 0
    dropped_events_count: int = 0
    dropped_links_count: int = 0


class _Scoped(_Message):
    scope: _Scope | None = None
    # Its older name, which Grafana still writes.
    instrumentation_library: _Scope | None = None


class _ScopeSpans(_Scoped):
    # Each is read apart, so that a bad one costs no other.
    spans: list[Any] = []


class _ResourceSpans(_Message):
    resource: _Described | None = None
    scope_spans: list[_ScopeSpans] = []
    # The name before version 0.15 of the protocol.
    instrumentation_library_spans: list[_ScopeSpans] = []


class _LogRecord(_Link):
    event_name: str = ""
    time_unix_nano: int = 0
    observed_time_unix_nano: int = 0
    severity_number: int | str = 0
    severity_text: str = ""
    body: _Value | None = None
    dropped_attributes_count: int = 0


class _ScopeLogs(_Scoped):
    log_records: list[Any] = []


class _ResourceLogs(_Message):
    resource: _Described | None = None
    scope_logs: list[_ScopeLogs] = []
    instrumentation_library_logs: list[_ScopeLogs] = []


class _Request(_Message):
    resource_spans: list[_ResourceSpans]


class _LogsRequest(_Message):
    resource_logs: list[_ResourceLogs] = []


@dataclass(frozen=True)
class LogRecord:
    # Each is empty if the record names none.
    trace: str
    span: str
    # Of the event that it tells of, if any.
    name: str
    time: int
    body: object
    attributes: dict[str, Any]
    # Its severity, resource and scope, and what its sender dropped.
    context: dict[str, Any]


@dataclass(frozen=True)
class Span:
    # Ids are in lower-case hex. A root's parent is empty.
    trace: str
    id: str
    parent: str
    name: str
    start: int
    end: int
    status: str
    message: str
    attributes: dict[str, Any]
    events: list[dict[str, Any]]
    # Its kind, links, resource and scope, and what its sender dropped.
    context: dict[str, Any]
    # Those that name this span, oldest first.
    records: tuple[LogRecord, ...] = ()
    # The id of a span inside it whose failure is its own.
    failed_part: str = ""


class Origins:
    """Keeps one copy of each resource and scope, which every request repeats."""

    def __init__(self) -> None:
        self._by_text: dict[str, dict[str, Any]] = {}

    def shared(self, origin: dict[str, Any]) -> dict[str, Any]:
        return self._by_text.setdefault(repr(origin), origin)


def spans_in(request: object, origins: Origins | None = None) -> Iterator[Span | InvalidInput]:
    """Each span, or what is wrong with it. Raises if the request around them is wrong."""
    number, origins = 0, origins or Origins()
    for group in converted(request, _Request).resource_spans:
        resource = origins.shared(_mapping(group.resource.attributes) if group.resource else {})
        for scoped in (*group.scope_spans, *group.instrumentation_library_spans):
            made_by = origins.shared(_made_by(scoped.scope or scoped.instrumentation_library))
            for raw in scoped.spans:
                number += 1
                try:
                    yield _span(converted(raw, _Span), resource, made_by)
                except InvalidInput as error:
                    yield InvalidInput(f"span {number}: {error}")


def records_in(
    request: object, origins: Origins | None = None
) -> Iterator[LogRecord | InvalidInput]:
    """As `spans_in`."""
    number, origins = 0, origins or Origins()
    for group in converted(request, _LogsRequest).resource_logs:
        resource = origins.shared(_mapping(group.resource.attributes) if group.resource else {})
        for scoped in (*group.scope_logs, *group.instrumentation_library_logs):
            made_by = origins.shared(_made_by(scoped.scope or scoped.instrumentation_library))
            for raw in scoped.log_records:
                number += 1
                try:
                    yield _record(converted(raw, _LogRecord), resource, made_by)
                except InvalidInput as error:
                    yield InvalidInput(f"log record {number}: {error}")


def joined(
    spans: Iterable[Span], records: Iterable[LogRecord]
) -> tuple[list[Span], list[LogRecord]]:
    """The spans, each with its records, and the records that name none of them."""
    by_span = defaultdict(list)
    for record in sorted(records, key=lambda record: record.time):
        by_span[record.trace, record.span].append(record)
    whole = [replace(one, records=tuple(by_span.pop((one.trace, one.id), ()))) for one in spans]
    return whole, [record for rest in by_span.values() for record in rest]


def outermost_first(spans: Sequence[Span]) -> Iterator[Span]:
    """Each span is followed by those inside it. A ring is cut at one of its members.

    Spans that share an id all come out, so that one which differs can be rejected.
    """
    first: dict[tuple[str, str], int] = {}
    inside = defaultdict(list)
    for place, span in enumerate(spans):
        first.setdefault((span.trace, span.id), place)
        inside[span.trace, span.parent].append(place)
    done: set[int] = set()
    for start in range(len(spans)):
        top, climbed = start, set()
        while top not in done and top not in climbed:
            climbed.add(top)
            top = first.get((spans[top].trace, spans[top].parent), top)
        pending = [start, top]
        while pending:
            if (place := pending.pop()) not in done:
                done.add(place)
                yield (span := spans[place])
                pending += reversed(inside.pop((span.trace, span.id), []))


def converted(raw: object, shape: type[T]) -> T:
    try:
        # The protocol writes 64-bit numbers as text.
        return msgspec.convert(raw, shape, strict=False)
    except (msgspec.ValidationError, UnicodeError, RecursionError) as error:
        raise InvalidInput(str(error)) from None


def _span(raw: _Span, resource: dict[str, Any], scope: dict[str, Any]) -> Span:
    status = raw.status or _Status()
    trace, id = _id("traceId", raw.trace_id, 16), _id("spanId", raw.span_id, 8)
    if not trace or not id:
        raise InvalidInput(f"its {'spanId' if trace else 'traceId'} is absent or all zeros")
    # One that is not understood must not be recorded as a success.
    if (code := _named(status.code, "STATUS_CODE_", _STATUS_CODES)) not in _STATUS_CODES:
        raise InvalidInput(f"its status code {status.code!r:.50} is not 0, 1 or 2")
    links = [
        filled(
            trace_id=_id("a link's traceId", link.trace_id, 16),
            span_id=_id("a link's spanId", link.span_id, 8),
            attributes=_mapping(link.attributes),
        )
        for link in raw.links
    ]
    dropped = filled(
        attributes=raw.dropped_attributes_count,
        events=raw.dropped_events_count,
        links=raw.dropped_links_count,
    )
    return Span(
        trace,
        id,
        _id("parentSpanId", raw.parent_span_id or "", 8),
        raw.name,
        _time(raw.start_time_unix_nano),
        _time(raw.end_time_unix_nano),
        code,
        status.message,
        _mapping(raw.attributes),
        [
            filled(
                name=one.name,
                time_unix_nano=str(_time(one.time_unix_nano)),
                attributes=_mapping(one.attributes),
            )
            for one in raw.events
        ],
        filled(
            kind=_named(raw.kind, "SPAN_KIND_", SPAN_KINDS),
            trace_state=raw.trace_state,
            links=links,
            dropped=dropped,
            resource=resource,
            scope=scope,
        ),
    )


def _record(raw: _LogRecord, resource: dict[str, Any], scope: dict[str, Any]) -> LogRecord:
    attributes, text = _mapping(raw.attributes), raw.severity_text
    level = _named(raw.severity_number, "SEVERITY_NUMBER_", _SEVERITIES)
    severity = level.removeprefix("unspecified").upper() or text
    return LogRecord(
        _id("traceId", raw.trace_id, 16),
        _id("spanId", raw.span_id, 8),
        # Before the protocol had a field for it, the name was an attribute.
        raw.event_name or str(attributes.pop("event.name", "")),
        _time(raw.time_unix_nano or raw.observed_time_unix_nano),
        _plain(raw.body),
        attributes,
        filled(
            severity=severity,
            severity_text=text.upper() != severity.upper() and text,
            dropped_attributes=raw.dropped_attributes_count,
            resource=resource,
            scope=scope,
        ),
    )


def _made_by(scope: _Scope | None) -> dict[str, Any]:
    scope = scope or _Scope()
    return filled(name=scope.name, version=scope.version, attributes=_mapping(scope.attributes))


def _id(what: str, text: str, size: int) -> str:
    """Hex and base64 of one size differ in length, so neither can pass for the other."""
    data = b""
    if len(text) == 2 * size and _HEX.fullmatch(text):
        data = bytes.fromhex(text)
    else:
        with suppress(ValueError):
            data = base64.b64decode(text + "=" * (-len(text) % 4), b"-_", validate=True)
    if text and len(data) != size:
        raise InvalidInput(f"{what} {text!r:.50} is not {size} bytes in hex or base64")
    return data.hex() if any(data) else ""


def _time(nanoseconds: int) -> int:
    if not 0 <= nanoseconds < 2**64:
        raise InvalidInput("a time is not an unsigned 64-bit count of nanoseconds")
    return nanoseconds


def _named(given: int | str, prefix: str, names: tuple[str, ...]) -> str:
    text = str(given).removeprefix(prefix).lower()
    return {str(number): name for number, name in enumerate(names)}.get(text, text)


def filled(**values: object) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value}


def _mapping(pairs: list[_Pair]) -> dict[str, Any]:
    ordered = sorted(pairs, key=lambda pair: pair.key)
    return {sys.intern(pair.key): _plain(pair.value) for pair in ordered}


def _plain(value: _Value | None) -> object:
    if value is None:
        return None
    if value.array_value is not None:
        return [_plain(one) for one in value.array_value.values]
    if value.kvlist_value is not None:
        return _mapping(value.kvlist_value.values)
    found = next((one for one in msgspec.structs.astuple(value) if one is not None), None)
    if not isinstance(found, float):
        return found
    if not math.isfinite(found):
        return str(found)
    is_exact = found.is_integer() and abs(found) <= 2**53
    return int(found) if is_exact and value.int_value is not None else found

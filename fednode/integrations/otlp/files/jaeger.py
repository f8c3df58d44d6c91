"""A trace in the JSON of Jaeger's UI and HTTP API, as an OTLP request.

It undoes OpenTelemetry's mapping to Jaeger, which keeps a span's status, kind and scope in tags.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Annotated, Any, Literal

import msgspec

from fednode.errors import InvalidInput
from fednode.integrations.otlp.spans import SPAN_KINDS, converted

# Jaeger leaves out leading zeros, and half of a trace id of 64 bits.
_TraceId = Annotated[str, msgspec.Meta(pattern="^[0-9a-fA-F]{1,32}$")]
_SpanId = Annotated[str, msgspec.Meta(pattern="^[0-9a-fA-F]{0,16}$")]
# Grafana's download has rounding errors, since it keeps times in milliseconds.
_Microseconds = int | Annotated[float, msgspec.Meta(ge=0, le=2**53)]
_VALUE_KEYS = {
    "string": "stringValue",
    "bool": "boolValue",
    "int64": "intValue",
    "float64": "doubleValue",
    "binary": "bytesValue",
}


class _Tag(msgspec.Struct):
    key: str
    value: str | bool | int | float | None = None
    type: Literal["string", "bool", "int64", "float64", "binary"] = "string"


class _Process(msgspec.Struct, rename="camel"):
    service_name: str = ""
    tags: list[_Tag] = []


class _Log(msgspec.Struct):
    timestamp: _Microseconds = 0
    fields: list[_Tag] = []


class _Reference(msgspec.Struct, rename="camel"):
    trace: _TraceId = msgspec.field(name="traceID")
    span: _SpanId = msgspec.field(name="spanID")
    ref_type: str = "CHILD_OF"


class _JaegerSpan(_Reference):
    parent: _SpanId = msgspec.field(name="parentSpanID", default="")
    process_id: str = msgspec.field(name="processID", default="")
    process: _Process | None = None
    operation_name: str = ""
    references: list[_Reference] = []
    start_time: _Microseconds = 0
    duration: _Microseconds = 0
    tags: list[_Tag] = []
    logs: list[_Log] = []
    warnings: list[str] = []


class _JaegerTrace(msgspec.Struct):
    spans: list[_JaegerSpan]
    processes: dict[str, _Process] = {}
    warnings: list[str] = []


def is_trace(value: object) -> bool:
    return (
        isinstance(value, dict) and "spans" in value and bool({"traceID", "processes"} & {*value})
    )


def as_request(value: object, skipped: Counter[str]) -> dict[str, Any]:
    trace = converted(value, _JaegerTrace)
    skipped["Jaeger's warnings"] += len(trace.warnings) + sum(len(s.warnings) for s in trace.spans)
    groups, by_process = [], defaultdict(list)
    for span in trace.spans:
        if span.process_id in trace.processes:
            by_process[span.process_id].append(span)
        elif span.process or not span.process_id:
            groups.append((span.process or _Process(), [span]))
        else:
            raise InvalidInput(f"span {span.span}: no process has the id {span.process_id!r:.50}")
    groups += ((trace.processes[name], spans) for name, spans in by_process.items())
    return {
        "resourceSpans": [
            {
                "resource": _resource(process, skipped),
                "scopeSpans": [_scoped(span, skipped) for span in spans],
            }
            for process, spans in groups
        ]
    }


def _resource(process: _Process, skipped: Counter[str]) -> dict[str, Any]:
    named = [_Tag("service.name", process.service_name)] if process.service_name else []
    return {"attributes": _attributes(_by_key(process.tags + named, skipped))}


def _scoped(span: _JaegerSpan, skipped: Counter[str]) -> dict[str, Any]:
    tags, own = _by_key(span.tags, skipped), _ids(span)
    links = [_ids(one) for one in span.references]
    parent = span.parent.zfill(16)
    # As in Jaeger, a span that is no child has the first that it follows from as its parent.
    if inside := [place for place, one in enumerate(links) if one["traceId"] == own["traceId"]]:
        first = min(inside, key=lambda place: span.references[place].ref_type != "CHILD_OF")
        if not int(parent, 16) or span.references[first].ref_type == "CHILD_OF":
            parent = links.pop(first)["spanId"]
    scope = {
        part: _text(tags, f"otel.scope.{part}") or _text(tags, f"otel.library.{part}")
        for part in ("name", "version")
    }
    code = _text(tags, "otel.status_code", among=("unset", "ok", "error"))
    if _text(tags, "error", among=("true",)):
        code = "error"
    whole = own | {
        "parentSpanId": parent,
        "name": span.operation_name,
        "kind": _text(tags, "span.kind", among=SPAN_KINDS) or 0,
        "traceState": _text(tags, "w3c.tracestate"),
        "status": {"code": code or 0, "message": _text(tags, "otel.status_description")},
        "startTimeUnixNano": _nanoseconds(span.start_time),
        "endTimeUnixNano": _nanoseconds(span.start_time) + _nanoseconds(span.duration),
        "events": [_event(log, skipped) for log in span.logs],
        "links": links,
        "attributes": _attributes(tags),
    }
    return {"scope": scope, "spans": [whole]}


def _nanoseconds(microseconds: float) -> int:
    return round(microseconds) * 1000


def _ids(reference: _Reference) -> dict[str, Any]:
    return {"traceId": reference.trace.lower().zfill(32), "spanId": reference.span.zfill(16)}


def _event(log: _Log, skipped: Counter[str]) -> dict[str, Any]:
    fields = _by_key(log.fields, skipped)
    return {
        "name": _text(fields, "event"),
        "timeUnixNano": _nanoseconds(log.timestamp),
        "attributes": _attributes(fields),
    }


def _by_key(tags: list[_Tag], skipped: Counter[str]) -> dict[str, _Tag]:
    last = {tag.key: tag for tag in tags}
    skipped["earlier values of repeated tags"] += sum(tag != last[tag.key] for tag in tags)
    return last


def _text(tags: dict[str, _Tag], key: str, among: tuple[str, ...] = ()) -> str:
    """Takes the tag out, unless its value is not one of those given."""
    if key not in tags or (among and str(tags[key].value).lower() not in among):
        return ""
    return "" if (value := tags.pop(key).value) is None else str(value)


def _attributes(tags: dict[str, _Tag]) -> list[dict[str, Any]]:
    return [{"key": key, "value": {_VALUE_KEYS[tag.type]: tag.value}} for key, tag in tags.items()]

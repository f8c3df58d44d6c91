"""Names the files of other tools, to say what they are and what is read."""

from __future__ import annotations

import re

from fednode.errors import InvalidInput

WHAT_IS_READ = (
    "Give OTLP traces and logs in JSON or protobuf, a Collector's file, or Jaeger's or Tempo's "
    "JSON, each plain or in gzip or zstd. Or give a CAGE attestation bundle in plain JSON. "
    "docs/reference/trace-files.md says how to get one."
)

_BY_START = {
    rb"PK\x03\x04": "a zip archive",
    rb"(?s:.{257})ustar": "a tar archive",
    rb"BZh[1-9]": "packed with bzip2",
    rb"\xfd7zXZ": "packed with xz",
    rb"PAR1": "a Parquet file",
    rb"ARROW1": "an Arrow file",
    rb"SQLite format 3": "an SQLite database",
    rb"%PDF": "a PDF",
    rb"(?i:\s*<(!doctype html|html))": "a web page",
    rb"(?s:.*)Resource(Spans|Log) #0": "the output of the Collector's debug exporter",
    rb'[^\0-\x1f]+(\r?\n)+(\{\s*"|\[\s*\{)': "JSON with other text before it",
    rb"[^\0-\x1f,]+(,[^\0-\x1f,]*){2,}\r?\n": "CSV",
}
# Keys that one object has together. The first match wins.
_BY_KEYS = {
    ("traceId", "id", "localEndpoint"): "Zipkin's JSON",
    ("traceId", "id", "timestamp"): "Zipkin's JSON",
    ("context", "start_time", "resource"): "the output of the Python SDK's console exporter",
    ("body", "severity_number", "resource"): "the output of the Python SDK's console exporter",
    ("SpanContext", "StartTime"): "the output of the Go SDK's stdout exporter",
    ("run_type",): "a LangSmith export",
    ("observations",): "a Langfuse export",
    ("projectId", "id"): "a Langfuse export",
    ("context.span_id",): "a Phoenix export",
    ("context", "span_kind"): "a Phoenix export",
    ("traceID", "rootServiceName"): "a Tempo search result, which lists traces without their spans",
    ("traceEvents",): "a Chrome trace",
    ("Segments",): "an AWS X-Ray export",
}
_LISTS_OF_ITEMS = ("data", "runs", "spans", "traces", "trace")
_NODE_CONSOLE = re.compile(r"\{\s+(resource|traceId): ")
_CONTROL = re.compile(rb"[\0-\x08\x0e-\x1a]")


def refusal(name: str | None) -> InvalidInput:
    what = f"{name}, which cannot" if name else "in no format that can"
    return InvalidInput(f"it is {what} be imported", remedy=WHAT_IS_READ)


def is_binary(data: bytes) -> bool:
    return _CONTROL.search(data) is not None


def name_of_bytes(head: bytes) -> str | None:
    return next((name for start, name in _BY_START.items() if re.match(start, head)), None)


def name_of_script(text: str) -> str | None:
    """For text that starts as JSON does, and is not."""
    is_console = _NODE_CONSOLE.match(text)
    return "the output of the JavaScript SDK's console exporter" if is_console else None


def name_of_value(value: object) -> str | None:
    inner = map(value.get, _LISTS_OF_ITEMS) if isinstance(value, dict) else ()
    for each in (value, *inner):
        item = each[0] if isinstance(each, list) and each else each
        for keys, name in _BY_KEYS.items():
            if isinstance(item, dict) and all(key in item for key in keys):
                return name
    return None

"""Finds the OTLP requests in what Jaeger, Tempo or an exporter wrote as one JSON value."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from fednode.errors import InvalidInput
from fednode.integrations.otlp.files import jaeger

_SIGNALS = {"resourceSpans", "resourceLogs", "resourceMetrics", "resourceProfiles"}
_UNDERSCORED = re.compile("_([a-z])")


def requests_in(value: object, skipped: Counter[str]) -> Iterable[dict[str, Any]] | None:
    """None if the value is of no kind that is read."""
    match value:
        # An empty request is written with no key at all.
        case dict() if not value or not _SIGNALS.isdisjoint(value):
            for signal in ("Metrics", "Profiles"):
                if f"resource{signal}" in value:
                    skipped[signal.lower()] += _count(value, signal) or 1
            return [value]
        case dict() if not _SIGNALS.isdisjoint(map(_camel, value)):
            return requests_in(_with_camel_keys(value), skipped)
        case {"batches": list(batches)}:
            return [{"resourceSpans": batches}]
        # Version 3 of Jaeger's API, and version 2 of Tempo's.
        case {"result": dict(inner)} | {"trace": dict(inner)}:
            if isinstance(value, dict) and value.get("status") == "PARTIAL":
                skipped["parts of traces that Tempo left out"] += 1
            return requests_in(inner, skipped)
        case {"data": list(traces)} if traces and all(map(jaeger.is_trace, traces)):
            skipped["errors in Jaeger's answer"] += len(_listed(value, "errors"))
            return (jaeger.as_request(trace, skipped) for trace in traces)
        case {"errors": [{"msg": said}, *_]} | {"error": {"httpCode": _, "message": said}}:
            raise InvalidInput(
                f"it holds no trace, but Jaeger's error {said!r:.200}", remedy="Export it again."
            )
        case {"data": [], "total": _}:
            return []
    return [jaeger.as_request(value, skipped)] if jaeger.is_trace(value) else None


def _count(request: dict[str, Any], signal: str) -> int:
    return sum(
        len(_listed(scope, signal.lower()))
        for group in _listed(request, f"resource{signal}")
        for scope in _listed(group, f"scope{signal}")
    )


def _listed(value: object, key: str) -> list[object]:
    found = value.get(key) if isinstance(value, dict) else None
    return found if isinstance(found, list) else []


def _camel(key: str) -> str:
    return _UNDERSCORED.sub(lambda letter: letter[1].upper(), key)


def _with_camel_keys(value: object) -> object:
    """Protobuf's JSON may keep the fields' own names. No key in OTLP is a user's text."""
    if isinstance(value, dict):
        return {_camel(key): _with_camel_keys(item) for key, item in value.items()}
    return list(map(_with_camel_keys, value)) if isinstance(value, list) else value

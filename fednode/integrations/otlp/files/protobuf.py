"""OTLP's protobuf form, for files and for received requests."""

from __future__ import annotations

from typing import Any

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message


def request_of(message: Message) -> dict[str, Any]:
    """A request of traces or of logs, as `spans_in` and `records_in` take it."""
    return {"resourceSpans": []} | MessageToDict(message)

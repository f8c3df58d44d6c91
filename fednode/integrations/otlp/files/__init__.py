"""The spans and log records in a file, whatever holds them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from fednode.files import StrPath, read_text
from fednode.integrations.otlp.spans import LogRecord, Span, joined, records_in


@dataclass(frozen=True)
class TraceFile:
    # Each has its records.
    spans: list[Span]
    # Those whose span is not in the file, or that name none.
    records: list[LogRecord]
    skipped: Counter[str]


def read(path: StrPath, progress: Callable[[int, int], object] | None = None) -> TraceFile | None:
    """None if it may be a CAGE bundle. `progress` gets the bytes read, and the file's size.

    Raises `BadFile` or `LimitExceeded`, with the path and a remedy.
    """
    from fednode.integrations.otlp.importing import read_spans, requests_in

    if (requests := requests_in(read_text(path, 64 * 2**20))) is None:
        return None
    records = (one for each in requests for one in records_in(each) if isinstance(one, LogRecord))
    return TraceFile(*joined(read_spans(requests), records), Counter())

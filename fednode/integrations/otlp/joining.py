"""A span or a log record as it came, kept while it waits so that the two can be mapped together."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterable

from fednode.integrations.otlp.mapping import proposals_for
from fednode.integrations.otlp.spans import LogRecord, Span, joined
from fednode.v1 import api_pb2 as api


def source_of(sent: Span | LogRecord) -> bytes:
    return zlib.compress(json.dumps(sent, default=vars).encode(), 1)


def joined_pair(span: bytes, records: Iterable[bytes], run: str, actor: str) -> api.CommitRequest:
    """From their sources, what an import of them all would propose."""
    (whole,), _ = joined(
        [Span(**json.loads(zlib.decompress(span)))],
        (LogRecord(**json.loads(zlib.decompress(one))) for one in records),
    )
    return proposals_for(whole, run.rpartition("/")[0], actor)

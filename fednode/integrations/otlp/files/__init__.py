"""The spans and log records in a file, whatever holds them."""

from __future__ import annotations

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

from fednode.errors import BadFile, InvalidInput, LimitExceeded
from fednode.files import StrPath, opened, within_memory
from fednode.integrations import cage
from fednode.integrations.otlp.files import exports, other_formats
from fednode.integrations.otlp.files.containers import Unpacker, check_size
from fednode.integrations.otlp.files.stream import PIECE_BYTES
from fednode.integrations.otlp.spans import LogRecord, Origins, Span, joined, records_in, spans_in
from fednode.integrations.otlp.split_calls import with_whole_calls

# An import takes about 13 kB of memory a span.
MAX_SPANS = 100_000
MAX_RECORDS = 300_000
MAX_REQUESTS = 1_000_000
MAX_BUNDLE_BYTES = 64 * 2**20

_CORRECT_IT = (
    "Correct or remove that part, or copy the file again. Only OTLP, Jaeger, Tempo and CAGE files "
    "are read. Nothing was imported."
)


@dataclass(frozen=True)
class TraceFile:
    # Each has its records.
    spans: list[Span]
    # Those whose span is not in the file, or that name none.
    records: list[LogRecord]
    skipped: Counter[str]


def read(
    path: StrPath,
    progress: Callable[[int, int], object] | None = None,
    bundle: bytearray | None = None,
) -> TraceFile | None:
    """`progress` gets the bytes read, and the file's size.

    None if it may be a CAGE bundle. `bundle` then has its bytes, since a pipe is read only once.

    Raises `BadFile` or `LimitExceeded`, with the path and a remedy.
    """
    with opened(path) as file, within_memory(path):
        try:
            kept = bytearray() if bundle is None else bundle
            pieces = _keeping(_pieces(file, progress), kept)
            if (traces := _read(Unpacker(pieces))) is not None:
                kept.clear()
                return traces
            while len(kept) <= MAX_BUNDLE_BYTES:
                if next(pieces, None) is None:
                    return None
            raise LimitExceeded(f"a CAGE bundle takes at most {MAX_BUNDLE_BYTES:,} bytes")
        except LimitExceeded as error:
            raise error.at(str(path)) from None
        except InvalidInput as error:
            remedy = _CORRECT_IT if error.remedy == InvalidInput.remedy else error.remedy
            raise BadFile(f"{path}: {error}", remedy=remedy) from None


def _pieces(file: BinaryIO, progress: Callable[[int, int], object] | None) -> Iterator[bytes]:
    # That of a pipe is zero.
    size, done = os.fstat(file.fileno()).st_size, 0
    while True:
        try:
            piece = file.read(PIECE_BYTES)
        except OSError as error:
            raise BadFile(f"cannot read {file.name}: {error.strerror}") from error
        if not piece:
            return
        done += len(piece)
        check_size(size := max(size, done))
        if progress:
            progress(done, size)
        yield piece


def _keeping(pieces: Iterator[bytes], kept: bytearray) -> Iterator[bytes]:
    for piece in pieces:
        if len(kept) <= MAX_BUNDLE_BYTES:
            kept += piece
        yield piece


def _read(values: Unpacker) -> TraceFile | None:
    found = _Gathered()
    for number, (place, value) in enumerate(values, 1):
        _check_count(number, MAX_REQUESTS, "requests")
        try:
            requests = exports.requests_in(value, found.skipped)
            if requests is None and number == 1 and cage.looks_like_bundle(value):
                if values.was_packed:
                    raise InvalidInput("it is a packed CAGE bundle", remedy="Unpack it first.")
                return None
            if requests is None:
                raise other_formats.refusal(other_formats.name_of_value(value))
            for request in requests:
                found.add(request)
        except RecursionError:
            raise InvalidInput(f"request {number}, at {place}, is nested too deeply") from None
        except InvalidInput as error:
            if number == 1 and error.remedy == other_formats.WHAT_IS_READ:
                raise
            raise error.at(f"request {number}, at {place}") from None
    skipped = +found.skipped
    if not found.spans and not found.records:
        only = f", only {' and '.join(skipped)}" if skipped else ""
        raise InvalidInput(f"it has no span{only}", remedy=other_formats.WHAT_IS_READ)
    spans, records = joined(found.spans.values(), found.records.values())
    return TraceFile(with_whole_calls(spans), records, skipped)


def _check_count(count: int, most: int, what: str) -> None:
    if count > most:
        raise LimitExceeded(f"a file may have at most {most:,} {what}")


class _Gathered:
    """Each span and record once, since an exporter that gets no answer sends its batch again."""

    def __init__(self) -> None:
        self.spans: dict[tuple[str, str], Span] = {}
        self.records: dict[tuple[bytes, int], LogRecord] = {}
        self.skipped: Counter[str] = Counter()
        self._origins = Origins()

    def add(self, request: dict[str, Any]) -> None:
        for span in spans_in({"resourceSpans": []} | request, self._origins):
            if isinstance(span, InvalidInput):
                raise span
            if (first := self.spans.setdefault((span.trace, span.id), span)) is not span:
                if first != span:
                    raise InvalidInput(f"two spans that differ have the id {span.id}")
                self.skipped["repeated spans"] += 1
            _check_count(len(self.spans), MAX_SPANS, "spans")
        # A record has no id, so equal ones in one request are each kept.
        equals: Counter[bytes] = Counter()
        for record in records_in(request, self._origins):
            if isinstance(record, InvalidInput):
                raise record
            equals[contents := _fingerprint(record)] += 1
            if self.records.setdefault((contents, equals[contents]), record) is not record:
                self.skipped["repeated log records"] += 1
            _check_count(len(self.records), MAX_RECORDS, "log records")


def _fingerprint(record: LogRecord) -> bytes:
    """Never stored. Equal resources and scopes are one object, so a large one costs nothing."""
    origin = {key: id(one) if isinstance(one, dict) else one for key, one in record.context.items()}
    return hashlib.sha256(ascii(vars(record) | {"context": origin}).encode()).digest()

"""Spans that were acknowledged, and wait for their parent. They are not yet in the log.

A log record waits here too, as the child that it would become of the span that it names.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from fednode.store.schema import Meta
from fednode.store.sql.database import Session
from fednode.v1 import api_pb2 as api

_COLUMNS = "SELECT lineage, span, parent, started, received FROM held_spans"
ONE_SPAN = "WHERE lineage = ? AND span = ?"
# No span's id starts so.
RECORD = "log-"
# The kind of a last proposal that is none, but holds what the others were made from.
_SOURCE = "source"

# Its lineage and its span.
SpanKey = tuple[str, str]


class HeldSpan(NamedTuple):
    lineage: str
    span: str
    parent: str
    # Both in microseconds: by the sender's clock, and by this peer's.
    started: int
    received: int

    @property
    def is_record(self) -> bool:
        return self.span.startswith(RECORD)


class HeldContents(NamedTuple):
    pair: api.CommitRequest
    # Empty if the pair must enter the log as it is.
    source: bytes
    size: int


# The key of `arrivals` has a row here, since an erasure scrubs this table. It is never oldest.
_ARRIVALS_KEY = HeldSpan("", "key", "", 0, 2**62)


class HeldSpans:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._changed: list[SpanKey] | None = None

    @contextmanager
    def watching(self) -> Iterator[list[SpanKey]]:
        """The list gains each span that is put, removed or requeued, even if that is undone."""
        self._changed = []
        try:
            yield self._changed
        finally:
            self._changed = None

    def put(self, held: HeldSpan, proposals: api.CommitRequest, source: bytes = b"") -> None:
        data = proposals.SerializeToString()
        if source:
            last = api.CommitRequest()
            last.proposals.add(kind=_SOURCE).fields.add(value=source)
            data += last.SerializeToString()
        self.remove(held)
        sql = "INSERT INTO held_spans VALUES (?, ?, ?, ?, ?, ?, ?)"
        self._session.run(sql, (*held, len(data), data))

    def remove(self, held: HeldSpan) -> None:
        self._note_changed(held)
        self._session.run(f"DELETE FROM held_spans {ONE_SPAN}", held[:2])

    def requeue(self, held: HeldSpan, received: int) -> None:
        self._note_changed(held)
        self._session.run(f"UPDATE held_spans SET received = ? {ONE_SPAN}", (received, *held[:2]))

    def note_moved(self, held: HeldSpan, run: str) -> None:
        Meta(self._session).set(_moved(held.lineage, held.span), run)

    def run_entered(self, lineage: str, span: str) -> str:
        """For a span that has left. An erasure that found a copy in it must follow it there."""
        return Meta(self._session).get(_moved(lineage, span)) or lineage

    def note_imported(self, held: HeldSpan) -> None:
        Meta(self._session).set(_imported(held.lineage, held.span), "yes")

    def was_imported(self, lineage: str, span: str) -> bool:
        """For a span that its run has: an import stored it there while it waited."""
        return bool(self.get(lineage, span) or Meta(self._session).get(_imported(lineage, span)))

    def proposals(self, held: HeldSpan) -> api.CommitRequest:
        return self.contents(held).pair

    def contents(self, held: HeldSpan) -> HeldContents:
        rows = self._session.all(f"SELECT proposals FROM held_spans {ONE_SPAN}", held[:2])
        return _contents(bytes(rows[0][0]))

    def drop_source(self, lineage: str, span: str) -> None:
        if (held := self.get(lineage, span)) and (contents := self.contents(held)).source:
            self.put(held, contents.pair)

    def arrivals_key(self, random: Callable[[int], bytes]) -> tuple[int, bytes]:
        """With the number of its era. It is made if there is none."""
        if (row := self.get(*_ARRIVALS_KEY[:2])) is None:
            row = _ARRIVALS_KEY._replace(started=int.from_bytes(random(7)))
            self.put(row, api.CommitRequest(), random(32))
        return row.started, self.contents(row).source

    def destroy_arrivals_key(self) -> None:
        self.remove(_ARRIVALS_KEY)

    def still_waiting(self, lineage: str, span: str) -> list[api.Proposal]:
        """For a reader, under whom a span may enter the log at any time."""
        row = self._session.one(f"SELECT proposals FROM held_spans {ONE_SPAN}", (lineage, span))
        return [] if row is None else list(_contents(bytes(row[0])).pair.proposals)

    def get(self, lineage: str, span: str) -> HeldSpan | None:
        return next(iter(self._where(ONE_SPAN, lineage, span)), None)

    def oldest(self) -> HeldSpan | None:
        return next((one for one in self._where("ORDER BY received LIMIT 1") if one.lineage), None)

    def inside(self, lineage: str, parent: str) -> list[HeldSpan]:
        return _as_started(self._where("WHERE lineage = ? AND parent = ?", lineage, parent))

    def of_run(self, lineage: str) -> list[HeldSpan]:
        return _as_started(self._where("WHERE lineage = ?", lineage))

    def under(self, lineage: str) -> list[HeldSpan]:
        below = lineage + "/"
        clause = "WHERE lineage = ? OR substr(lineage, 1, ?) = ?"
        return self._where(clause, lineage, len(below), below)

    def totals(self) -> tuple[int, int]:
        """How many are held, and their bytes."""
        sql = "SELECT count(*), sum(size) FROM held_spans WHERE received < ?"
        count, size = self._session.all(sql, (_ARRIVALS_KEY.received,))[0]
        return int(count), int(size or 0)

    def _note_changed(self, held: HeldSpan) -> None:
        if (changed := self._changed) is not None:
            changed.append((held.lineage, held.span))

    def _where(self, clause: str, *params: object) -> list[HeldSpan]:
        return [HeldSpan(*row) for row in self._session.all(f"{_COLUMNS} {clause}", params)]


def _contents(data: bytes) -> HeldContents:
    pair, source = api.CommitRequest.FromString(data), b""
    if pair.proposals and pair.proposals[-1].kind == _SOURCE:
        source = pair.proposals.pop().fields[0].value
    return HeldContents(pair, source, len(data))


def _as_started(spans: list[HeldSpan]) -> list[HeldSpan]:
    return sorted(spans, key=lambda held: (held.started, held.span))


def _imported(lineage: str, span: str) -> str:
    return f"imported span {span} of {lineage}"


def _moved(lineage: str, span: str) -> str:
    return f"moved span {span} of {lineage}"

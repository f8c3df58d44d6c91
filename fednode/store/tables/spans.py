"""Spans that were acknowledged, and wait for their parent. They are not yet in the log."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from fednode.store.schema import Meta
from fednode.store.sql.database import Session
from fednode.v1 import api_pb2 as api

_COLUMNS = "SELECT lineage, span, parent, started, received FROM held_spans"
ONE_SPAN = "WHERE lineage = ? AND span = ?"

# Its lineage and its span.
SpanKey = tuple[str, str]


class HeldSpan(NamedTuple):
    lineage: str
    span: str
    parent: str
    # Both in microseconds: by the sender's clock, and by this peer's.
    started: int
    received: int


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

    def put(self, held: HeldSpan, proposals: api.CommitRequest) -> None:
        data = proposals.SerializeToString()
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

    def proposals(self, held: HeldSpan) -> api.CommitRequest:
        rows = self._session.all(f"SELECT proposals FROM held_spans {ONE_SPAN}", held[:2])
        return api.CommitRequest.FromString(bytes(rows[0][0]))

    def still_waiting(self, lineage: str, span: str) -> list[api.Proposal]:
        """For a reader, under whom a span may enter the log at any time."""
        row = self._session.one(f"SELECT proposals FROM held_spans {ONE_SPAN}", (lineage, span))
        return [] if row is None else list(api.CommitRequest.FromString(bytes(row[0])).proposals)

    def get(self, lineage: str, span: str) -> HeldSpan | None:
        return next(iter(self._where(ONE_SPAN, lineage, span)), None)

    def oldest(self) -> HeldSpan | None:
        return next(iter(self._where("ORDER BY received LIMIT 1")), None)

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
        count, size = self._session.all("SELECT count(*), sum(size) FROM held_spans")[0]
        return int(count), int(size or 0)

    def _note_changed(self, held: HeldSpan) -> None:
        if (changed := self._changed) is not None:
            changed.append((held.lineage, held.span))

    def _where(self, clause: str, *params: object) -> list[HeldSpan]:
        return [HeldSpan(*row) for row in self._session.all(f"{_COLUMNS} {clause}", params)]


def _as_started(spans: list[HeldSpan]) -> list[HeldSpan]:
    return sorted(spans, key=lambda held: (held.started, held.span))


def _moved(lineage: str, span: str) -> str:
    return f"moved span {span} of {lineage}"

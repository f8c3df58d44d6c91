"""Positions in the order of the log, read only as far as they are taken.

No session is held between pages, so a slow consumer costs the writer nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

from fednode.graph.header import Header
from fednode.graph.names import is_under
from fednode.partition import pending
from fednode.rpc import api_values
from fednode.store import gaps
from fednode.store.sql.database import Params, Row
from fednode.store.store import Store
from fednode.store.tables.backlog import only_run
from fednode.store.tables.filing import gains_after, name_at
from fednode.store.tables.nodes import Filter, NodeEntry, candidates
from fednode.store.transaction import Tables

PAGE = 500

# Given where it has got to, and how many to read.
_Read = Callable[[Tables, int, int], list[int]]


@dataclass
class Listing:
    store: Store
    partition: str
    wanted: Filter
    after: NodeEntry | None
    # How many to read at first. Each later page is twice as long, up to `PAGE`.
    first_page: int
    # No position before this one.
    least: int = 0

    def matching(self) -> Iterator[int]:
        wanted = self.wanted
        if not self._place:
            wanted = replace(wanted, lineage="")
            if wanted == Filter(wanted.size):
                return iter(range(self._start + 1, wanted.size))
        elif (
            wanted == wanted.by_index
            and not self.least
            and (self.after is None or self.after.header.core.lineage == wanted.lineage)
        ):
            with self.store.reading() as tables:
                own = tables.nodes.lineage_number(wanted.lineage)
                is_alone = wanted.one_run or not tables.runs.any_under(wanted.lineage)
            if is_alone:
                return iter(()) if own is None else self._in_run(own)
        found = candidates(self._select, wanted, self._start + 1)
        return self.where(found, lambda header: wanted.passes(header.core))

    def children(self, parent: NodeEntry) -> Iterator[int]:
        return self._paged(
            lambda tables, *page: tables.nodes.children_after(parent.position, *page), self._start
        )

    def gains(self) -> Iterator[int]:
        """Not cut at the size: a node that has just been committed may stand for an older one."""
        done = self._start
        for length in self._lengths():
            with self.store.reading() as tables:
                page = gains_after(tables.session, self.wanted.lineage, done, length)
            yield from page
            if len(page) < length:
                return
            done = page[-1]

    def pending(
        self, sort: str, overdue_before: int, among: Iterable[int] | None, lapsed_at: int | None
    ) -> Iterator[int]:
        """With `lapsed_at`, it may leave out queued steps that nobody can claim at that time."""
        role, place = pending.role_of(sort), self._place
        wanted = self.wanted if place else replace(self.wanted, lineage="")
        if sort == api_values.OVERDUE and (wanted.until is None or wanted.until > overdue_before):
            wanted = replace(wanted, until=overdue_before)
        is_filtered = wanted != Filter(wanted.size, wanted.lineage, one_run=wanted.one_run)
        if lapsed_at is not None and sort == api_values.QUEUED and among is None:

            def claimable(tables: Tables, *page: int) -> list[int]:
                lineage = self.wanted.lineage if place else self.partition
                gap = gaps.unreleased(gaps.stored(tables.session), lineage)
                return tables.backlog.claimable(place, lapsed_at, gap, *page)

            return self._paged(claimable, self._start)

        def is_marked(position: int) -> bool:
            with self.store.reading() as tables:
                return tables.nodes.marked(role, name_at(place, position)) is not None

        if among is not None:
            found: Iterator[int] = filter(is_marked, among)
        elif is_filtered:
            found = pending.filtered(self._select, role, wanted, self._start + 1)
        else:
            return self._paged(
                lambda tables, *page: tables.backlog.after(role, place, *page), self._start
            )
        if sort != api_values.OVERDUE:
            return found
        return self.where(found, lambda header: header.core.time < overdue_before)

    def following(self, positions: Iterable[int]) -> Iterator[int]:
        """A foreign node has no place in the log, and comes only on the first page."""
        return (one for one in positions if self._start < 0 or one > self._start)

    def where(self, positions: Iterator[int], test: Callable[[Header], bool]) -> Iterator[int]:
        """Foreign nodes pass."""
        for length in self._lengths():
            if not (page := list(islice(positions, length))):
                return
            yield from (position for position in page if position < 0)
            with self.store.reading() as tables:
                entries = tables.nodes.entries(page)
            yield from (position for position, header in entries if test(header))

    @property
    def _start(self) -> int:
        return max(self.least - 1, -1 if self.after is None else self.after.position)

    @property
    def _place(self) -> str:
        """Empty for the whole partition."""
        lineage = self.wanted.lineage
        if self.wanted.one_run:
            return only_run(lineage)
        return "" if is_under(self.partition, lineage) else lineage

    def _select(self, sql: str, params: Params) -> list[Row]:
        with self.store.reading() as tables:
            return tables.session.all(sql, params)

    def _in_run(self, number: int) -> Iterator[int]:
        """The SDK's usual question, which one index answers with no facet."""
        seq = -1 if self.after is None else self.after.header.core.seq
        for length in self._lengths():
            with self.store.reading() as tables:
                rows = tables.nodes.in_run(self.wanted.kind, number, seq, length)
            yield from (position for _, position in rows if position < self.wanted.size)
            if len(rows) < length or rows[-1][1] >= self.wanted.size:
                return
            seq = rows[-1][0]

    def _paged(self, read: _Read, done: int) -> Iterator[int]:
        for length in self._lengths():
            with self.store.reading() as tables:
                page = read(tables, done, length)
            yield from (position for position in page if position < self.wanted.size)
            if len(page) < length or page[-1] >= self.wanted.size:
                return
            done = page[-1]

    def _lengths(self) -> Iterator[int]:
        length = self.first_page
        while True:
            yield length
            length = min(2 * length, PAGE)

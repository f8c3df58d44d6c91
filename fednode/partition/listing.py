"""Positions in the order of the log, read only as far as they are taken.

No session is held between pages, so a slow consumer costs the writer nothing.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice, takewhile

from fednode.graph.header import Header
from fednode.graph.names import is_under
from fednode.partition import pending
from fednode.store.backlog import only_run
from fednode.store.facets import BLOCK
from fednode.store.filing import name_at
from fednode.store.nodes import Entry, Filter
from fednode.store.store import Store
from fednode.store.tables import Tables

PAGE = 500

# Given where it has got to, and how many to read.
_Read = Callable[[Tables, int, int], list[int]]


@dataclass
class Listing:
    store: Store
    partition: str
    wanted: Filter
    after: Entry | None
    # How many to read at first. Each later page is twice as long, up to `PAGE`.
    first_page: int

    def matching(self) -> Iterator[int]:
        wanted = self.wanted
        if not self._place:
            return self._in_log(replace(wanted, lineage=""))
        with self.store.reading() as tables:
            own = tables.nodes.lineage_number(wanted.lineage)
            has_runs_under = not wanted.one_run and tables.runs.under(wanted.lineage, -1, 1)
            if has_runs_under and (self.after or wanted != Filter(wanted.size, wanted.lineage)):
                # Any run may hold the next one, and one statement reads them all.
                return self.following(tables.nodes.matching(wanted))
        if not has_runs_under:
            return iter(()) if own is None else self._in_run(own)
        under = self._paged(lambda tables, *page: tables.runs.under(wanted.lineage, *page), -1)
        return self._in_runs(heapq.merge(under, () if own is None else (own,)))

    def children(self, parent: Entry) -> Iterator[int]:
        return self._paged(
            lambda tables, *page: tables.nodes.children_after(parent.position, *page), self._start
        )

    def pending(
        self, sort: str, overdue_before: int, among: Iterable[int] | None = None
    ) -> Iterator[int]:
        role, place = pending.role_of(sort), self._place

        def is_marked(position: int) -> bool:
            with self.store.reading() as tables:
                return tables.nodes.marked(role, name_at(place, position)) is not None

        found = (
            self._paged(lambda tables, *page: tables.backlog.after(role, place, *page), self._start)
            if among is None
            else filter(is_marked, among)
        )
        if sort != pending.OVERDUE:
            return found
        with self.store.reading() as tables:
            # Without this bound, it would read on through all that is not yet overdue.
            most = tables.backlog.queued_before(overdue_before)
        return islice(self.where(found, lambda header: header.core.time < overdue_before), most)

    def following(self, positions: Iterable[int]) -> Iterator[int]:
        """A foreign node has no place in the log, and comes only on the first page."""
        return (one for one in positions if self.after is None or one > self._start)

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
        return -1 if self.after is None else self.after.position

    @property
    def _place(self) -> str:
        """Empty for the whole partition."""
        lineage = self.wanted.lineage
        if self.wanted.one_run:
            return only_run(lineage)
        return "" if is_under(self.partition, lineage) else lineage

    def _in_log(self, wanted: Filter) -> Iterator[int]:
        lengths = self._lengths()
        for start, stop in self._spans(wanted):
            at = max(start, self._start + 1)
            while at < stop:
                end = min(at + next(lengths), stop)
                with self.store.reading() as tables:
                    found = tables.nodes.in_span(wanted, at, end)
                yield from found
                at = end

    def _spans(self, wanted: Filter) -> Iterator[tuple[int, int]]:
        facet = wanted.facet
        if facet is None:
            with self.store.reading() as tables:
                spans = tables.nodes.spans(wanted)
            yield from spans
            return
        # The last block is not full, and so has no facets yet.
        last = wanted.size // BLOCK
        blocks = self._paged(
            lambda tables, *page: tables.nodes.blocks_after(facet, *page), self._start // BLOCK - 1
        )
        for block in takewhile(lambda block: block < last, blocks):
            yield block * BLOCK, (block + 1) * BLOCK
        yield last * BLOCK, wanted.size

    def _in_run(self, number: int) -> Iterator[int]:
        after, wanted, seq = self.after, self.wanted, -1
        if after is not None and after.header.core.lineage == wanted.lineage:
            seq = after.header.core.seq
        for length in self._lengths():
            with self.store.reading() as tables:
                rows = tables.nodes.in_run(wanted, number, seq, length)
            yield from (position for _, position in rows if self._start < position < wanted.size)
            if len(rows) < length or rows[-1][1] >= wanted.size:
                return
            seq = rows[-1][0]

    def _in_runs(self, numbers: Iterable[int]) -> Iterator[int]:
        """A run's number is its first position, so none is opened before its turn."""
        open_runs: list[tuple[int, Iterator[int]]] = []

        def advance(run: Iterator[int]) -> None:
            if (position := next(run, None)) is not None:
                heapq.heappush(open_runs, (position, run))

        def until(end: int) -> Iterator[int]:
            while open_runs and open_runs[0][0] < end:
                position, run = heapq.heappop(open_runs)
                yield position
                advance(run)

        for number in numbers:
            yield from until(number)
            advance(self._in_run(number))
        yield from until(self.wanted.size)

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

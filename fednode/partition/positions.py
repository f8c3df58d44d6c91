"""Positions in the order of the log, read only as far as they are taken.

No session is held between pages, so a slow consumer costs the writer nothing.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import cycle, islice

from fednode.graph.header import Header
from fednode.graph.names import is_under
from fednode.partition import pending
from fednode.rpc import api_values
from fednode.store.store import Store
from fednode.store.tables.backlog import only_run
from fednode.store.tables.facets import BLOCK
from fednode.store.tables.filing import name_at
from fednode.store.tables.nodes import Filter, NodeEntry
from fednode.store.transaction import Tables

PAGE = 500

# Given where it has got to, and how many to read.
_Read = Callable[[Tables, int, int], list[int]]
# One way to search. Each step reads about a page, and gives what it found and the position below
# which it has now found everything. The last step's is the size of the log, or more.
_Search = Iterator[tuple[Iterable[int], int]]


@dataclass
class Listing:
    store: Store
    partition: str
    wanted: Filter
    after: NodeEntry | None
    # How many to read at first. Each later page is twice as long, up to `PAGE`.
    first_page: int

    def matching(self) -> Iterator[int]:
        wanted = self.wanted
        if not self._place:
            return self._race(self._in_log(replace(wanted, lineage=""), 0))
        with self.store.reading() as tables:
            own = tables.nodes.lineage_number(wanted.lineage)
            first_under = [] if wanted.one_run else tables.runs.under(wanted.lineage, -1, 1)
        if not first_under:
            if own is None:
                return iter(())
            knows_start = self.after is None or self.after.header.core.lineage == wanted.lineage
            if knows_start and wanted == wanted.by_index:
                return self._race(self._in_run(own))
            return self._race(self._in_run(own), self._in_log(wanted, own))
        if self.after or wanted != Filter(wanted.size, wanted.lineage):
            first = first_under[0] if own is None else min(own, first_under[0])
            return self._race(self._all_at_once(), self._in_log(wanted, first))
        under = self._paged(lambda tables, *page: tables.runs.under(wanted.lineage, *page), -1)
        return self._in_runs(heapq.merge(under, () if own is None else (own,)))

    def children(self, parent: NodeEntry) -> Iterator[int]:
        return self._paged(
            lambda tables, *page: tables.nodes.children_after(parent.position, *page), self._start
        )

    def pending(
        self, sort: str, overdue_before: int, among: Iterable[int] | None, lapsed_at: int | None
    ) -> Iterator[int]:
        """With `lapsed_at`, it may leave out queued steps that nobody can claim from then on."""
        role, place = pending.role_of(sort), self._place
        if lapsed_at is not None and sort == api_values.QUEUED and among is None:
            return self._paged(
                lambda tables, *page: tables.backlog.claimable(place, lapsed_at, *page), self._start
            )

        def is_marked(position: int) -> bool:
            with self.store.reading() as tables:
                return tables.nodes.marked(role, name_at(place, position)) is not None

        found = (
            self._paged(lambda tables, *page: tables.backlog.after(role, place, *page), self._start)
            if among is None
            else filter(is_marked, among)
        )
        if sort != api_values.OVERDUE:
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

    def _race(self, *searches: _Search) -> Iterator[int]:
        """No index has both a lineage and a facet, and either may be the narrower.

        So the searches take turns, and cost at most twice what the better one would.
        """
        done = self._start + 1
        for search in cycle(searches):
            if done >= self.wanted.size:
                return
            found, reached = next(search)
            yield from (position for position in found if done <= position < self.wanted.size)
            done = max(done, reached)

    def _in_log(self, wanted: Filter, at: int) -> _Search:
        at, lengths, blocks = max(at, self._start + 1), self._lengths(), 1
        while at < wanted.size:
            with self.store.reading() as tables:
                spans = tables.nodes.spans(wanted, at // BLOCK, blocks)
            for start, stop in spans:
                at = max(at, start)
                while at < stop:
                    end = min(at + next(lengths), stop)
                    with self.store.reading() as tables:
                        found = tables.nodes.in_span(wanted, at, end)
                    yield found, end
                    at = end
            blocks *= 2
        yield (), wanted.size

    def _all_at_once(self) -> _Search:
        """Any run may hold the next one, so it waits until its turns would pay for them all."""
        earned = tried = 0
        for length in self._lengths():
            earned += length
            found = None
            if earned >= 2 * tried:
                tried = earned
                with self.store.reading() as tables:
                    if tables.nodes.is_matched_within(self.wanted, earned):
                        found = tables.nodes.matching(self.wanted)
            yield ((), 0) if found is None else (found, self.wanted.size)

    def _in_run(self, number: int) -> _Search:
        after, wanted, seq = self.after, self.wanted, -1
        if after is not None and after.header.core.lineage == wanted.lineage:
            seq = after.header.core.seq
        for length in self._lengths():
            with self.store.reading() as tables:
                rows = tables.nodes.in_run(wanted, number, seq, length)
            found = [position for _, position, passes in rows if passes]
            if len(rows) < length:
                yield found, wanted.size
                return
            seq, position, _ = rows[-1]
            yield found, position + 1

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
            advance(self._race(self._in_run(number)))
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

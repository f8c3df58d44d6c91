"""Finding runs by the indexes that nodes have anyway, so that a commit pays nothing for it.

A run's number is the position of its first node. So once an index has been read from the log's end
down to some position, it has named every run of its own that has that number or a higher one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from heapq import merge
from itertools import chain, groupby, product

from fednode.admission.state import CLOSED
from fednode.store.sql.database import Params, Row, Session, placeholders
from fednode.store.tables import facets
from fednode.store.tables.backlog import WAITING
from fednode.store.tables.facets import BLOCK, UNFILED_IN_RUN
from fednode.store.tables.filing import name_at
from fednode.store.tables.nodes import Filter, NodeEntry, chunks, filed_spans, read_entry
from fednode.store.tables.runs import bounds_under
from fednode.v1 import node_pb2 as pb

# What each costs, where a row costs 1. A statement may cross a network.
_STATEMENT, _HEADER = 60, 10
_FIRST_BATCH, _LARGEST_BATCH = 128, 8192
# From this length on, it is cheaper to read a run's own facets than to look up its nodes.
_LONG_RUN = 8 * BLOCK
# They are read for a block with at least so many members, and for so many blocks at once.
_WORTH_PASSING, _FEWEST_BLOCKS, _MOST_BLOCKS = 4, 8, 1024

# Each batch has some runs' numbers, and the number from which on no run is still to come.
Leads = Iterator[tuple[Iterable[int], int]]


@dataclass(frozen=True)
class SoughtNode:
    """What a run must hold one of."""

    mixes: Sequence[tuple[str, ...]]
    test: Callable[[pb.Core], bool]
    # Only its size and its period count.
    within: Filter
    # Empty for any.
    kinds: Sequence[str] = ()


@dataclass
class RunIndexes:
    session: Session
    size: int
    work: int = 0
    _spans: dict[Filter, list[range]] = field(default_factory=dict)

    def select(self, sql: str, params: Params) -> list[Row]:
        rows = self.session.all(sql, params)
        self.work += _STATEMENT + len(rows)
        return rows

    def name_of(self, number: int) -> str:
        return str(self.select("SELECT name FROM lineages WHERE number = ?", (number,))[0][0])

    def every_run(
        self, before: Callable[[], int], is_wanted: Callable[[str], bool], *, only_open: bool
    ) -> Leads:
        """It reads on once those that it has named are settled, from wherever the search is."""
        end = f"(SELECT position FROM marks WHERE role = '{CLOSED}' AND name = lineages.name)"
        sql = (
            f"SELECT number, name, {end if only_open else 'NULL'} FROM lineages WHERE number < ? "
            "ORDER BY number DESC LIMIT ?"
        )
        floor = self.size
        for limit in _batches():
            rows = self.select(sql, (min(floor, before()), limit))
            floor = rows[-1][0] if len(rows) == limit else 0
            found = [row[0] for row in rows if row[2] is None and is_wanted(row[1])]
            yield found, floor
            while found and found[-1] < before():
                yield (), floor

    def runs_under(self, lineage: str) -> Leads:
        """In the order of their names, so it settles nothing until its end."""
        sql = "SELECT number, name FROM lineages WHERE name > ? AND name < ? ORDER BY name LIMIT ?"
        _, done, end = bounds_under(lineage)
        for limit in _batches():
            rows = self.select(sql, (done, end, limit))
            if len(rows) < limit:
                yield [*self._numbered(lineage), *(row[0] for row in rows)], 0
                return
            done = rows[-1][1]
            yield [row[0] for row in rows], self.size

    def runs_waiting(self, place: str) -> Leads:
        sql = (
            "SELECT position, (SELECT lineage FROM nodes WHERE position = marks.position) "
            "FROM marks WHERE role = ? AND name >= ? AND name < ? ORDER BY name DESC LIMIT ?"
        )
        floor = self.size
        for limit in _batches():
            rows = self.select(sql, (WAITING, name_at(place, 0), name_at(place, floor), limit))
            floor = rows[-1][0] if len(rows) == limit else 0
            yield [row[1] for row in rows], floor

    def older_runs_holding(self, sought: SoughtNode, lineage: str, before: int) -> Leads:
        """For a later page. It reads no node from `before` on, and names each run that has one."""
        both = self.runs_holding(sought, lineage, before), self._runs_lasting(before)
        floors = [before, before]
        while True:
            behind = floors.index(max(floors))
            found, floors[behind] = next(both[behind])
            yield found, max(floors)

    def _runs_lasting(self, position: int) -> Leads:
        sql = (
            "SELECT number, (SELECT position FROM nodes WHERE lineage = number "
            "ORDER BY seq DESC LIMIT 1) FROM lineages WHERE number < ? ORDER BY number DESC LIMIT ?"
        )
        floor = position
        for limit in _batches():
            rows = self.select(sql, (floor, limit))
            floor = rows[-1][0] if len(rows) == limit else 0
            yield [number for number, last in rows if last >= position], floor

    def runs_holding(self, sought: SoughtNode, lineage: str, stop: int) -> Leads:
        """At least those at or under the lineage that hold such a node before the position `stop`.

        Once a long run is found, its nodes are passed over by its own facets.
        """
        place = facets.below(lineage) if lineage else facets.EVERYWHERE
        found, batches = self._numbered(lineage), _batches()
        positions = list(range(self._filed, stop))
        long_runs: dict[int, _Members] = {}
        due = self.work + next(batches)
        for block, bits in self._blocks(place, sought, 0, min(stop, self._filed)):
            for members in long_runs.values():
                if bits.bit_count() >= _WORTH_PASSING:
                    bits &= ~members.of(block)
            self.work += len(long_runs) // 4
            positions += facets.positions_in(block, bits)
            if self.work + len(positions) >= due:
                floor, lengths = block * BLOCK, self._lengths_at(positions)
                long_runs = {run: one for run, one in long_runs.items() if run < floor}
                for run in lengths.keys() - long_runs.keys():
                    if lengths[run] >= _LONG_RUN and run < floor:
                        read = partial(self._own_blocks, run, self.name_of(run))
                        long_runs[run] = _Members(read)
                yield [*found, *lengths], floor
                positions, due = [], self.work + next(batches)
        yield [*found, *self._lengths_at(positions)], 0

    def holds(self, sought: SoughtNode, number: int, last: NodeEntry) -> bool:
        """`last` is the run's newest node."""
        core = last.header.core
        if self._any_between(sought, number, 0, min(core.seq + 1, UNFILED_IN_RUN)):
            return True
        if core.seq < UNFILED_IN_RUN:
            return False
        for block, bits in self._blocks(core.lineage, sought, number, last.position + 1):
            for position in facets.positions_in(block, bits):
                sql = "SELECT position, short_id, header FROM nodes WHERE position = ?"
                found = self._core(self.select(sql, (position,))[0])
                if found.lineage == core.lineage and sought.test(found):
                    return True
        unfiled = last.position + 1 - self._filed
        return unfiled > 0 and self._any_between(
            sought, number, core.seq + 1 - unfiled, core.seq + 1
        )

    @property
    def _filed(self) -> int:
        return self.size // BLOCK * BLOCK

    def _numbered(self, lineage: str) -> list[int]:
        rows = self.select("SELECT number FROM lineages WHERE name = ?", (lineage,))
        return [row[0] for row in rows]

    def _any_between(self, sought: SoughtNode, number: int, first: int, stop: int) -> bool:
        sql = (
            "SELECT position, short_id, header, kind, time FROM nodes "
            "WHERE lineage = ? AND seq >= ? AND seq < ?"
        )
        since, until = sought.within.since or 0, sought.within.until
        return any(
            sought.test(self._core(row))
            for row in self.select(sql, (number, first, stop))
            if (not sought.kinds or row[3] in sought.kinds)
            and since <= row[4]
            and (until is None or row[4] < until)
        )

    def _core(self, row: Row) -> pb.Core:
        self.work += _HEADER
        return read_entry(row).header.core

    def _blocks(
        self, place: str, sought: SoughtNode, start: int, stop: int
    ) -> Iterator[tuple[int, int]]:
        """Falling, with the members that may be such a node."""
        if sought.within not in self._spans:
            self._spans[sought.within] = [*filed_spans(self.select, sought.within, 0)][::-1]
        wanted = [facets.facet(*one) for one in product([place], sought.mixes)]
        spans = (
            range(max(start, one.start), min(stop, one.stop)) for one in self._spans[sought.within]
        )
        rows = chain.from_iterable(
            merge(
                *(facets.blocks_with(self.select, one, span, falling=True) for one in wanted),
                reverse=True,
            )
            for span in spans
        )
        for block, alike in groupby(rows, lambda row: row[0]):
            bits = 0
            for _, members in alike:
                bits |= members
            yield block, bits

    def _own_blocks(self, run: int, lineage: str, blocks: range) -> dict[int, int]:
        """The run's members of each, or none if another run's node is among them.

        An agent can choose names whose hashes are alike. That only ever adds members, so they are
        all the run's own if there are as many as it has from the first to the last.
        """
        start, stop = max(run, blocks.start * BLOCK), blocks.stop * BLOCK
        mixes = [*facets.Traits("", "", "", "").sought_as()]
        anything = SoughtNode(mixes, lambda _: True, Filter(self.size))
        if not (found := dict(self._blocks(lineage, anything, start, stop))):
            return {}
        first, last = (
            self._lengths_at([end(facets.positions_in(end(found), found[end(found)]))]).get(run, -1)
            for end in (min, max)
        )
        count = sum(bits.bit_count() for bits in found.values())
        return found if first >= UNFILED_IN_RUN and count == last - first + 1 else {}

    def _lengths_at(self, positions: Sequence[int]) -> dict[int, int]:
        """By the number of each one's run, a length that the run has at least."""
        lengths: dict[int, int] = {}
        for chunk in chunks(positions):
            sql = f"SELECT lineage, seq FROM nodes WHERE position IN ({placeholders(len(chunk))})"
            lengths.update(self.select(sql, chunk))
        return lengths


class _Members:
    """Of blocks that are asked for in falling order."""

    def __init__(self, read: Callable[[range], dict[int, int]]) -> None:
        self._read, self._blocks = read, range(0)
        self._members: dict[int, int] = {}

    def of(self, block: int) -> int:
        if block not in self._blocks:
            length = min(max(2 * len(self._blocks), _FEWEST_BLOCKS), _MOST_BLOCKS)
            self._blocks = range(block + 1 - length, block + 1)
            self._members = self._read(self._blocks)
        return self._members.get(block, 0)


def _batches() -> Iterator[int]:
    length = _FIRST_BATCH
    while True:
        yield length
        length = min(2 * length, _LARGEST_BATCH)

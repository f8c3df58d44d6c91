"""Which entries of each full block of the log have each mix of place, kind, zone, name and actor.

It stands in for an index on every mix, which would cost every commit many pages. A query reads the
rows of its own mix, and the last block, which is not yet full.

It holds only hashes of what is in headers, which no erasure or compaction removes. Two mixes may
share a hash, so a reader checks each header that it is led to.

A clock may go back, so times are in no sure order. `periods` is a tree over the blocks, with the
earliest and the latest time under each branch.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from hashlib import sha256
from itertools import product
from typing import NamedTuple

from google.protobuf.message import DecodeError

from fednode.errors import FednodeError
from fednode.graph import kinds
from fednode.graph.header import Header
from fednode.graph.names import DEFAULT_ZONE
from fednode.graph.validate import MAX_COUNT
from fednode.store.sql.database import Params, Row, Session
from fednode.store.tables.filing import prefixes_below
from fednode.store.tables.runs import COMMON_KINDS
from fednode.v1 import node_pb2 as pb

# A row has a bit for each entry of its block.
BLOCK = 64
# So many of a run's first nodes are not filed under the run itself, and a query reads them all.
# Most runs are short, and so add no rows of their own.
UNFILED_IN_RUN = 64
# The place of every node.
EVERYWHERE = ""
# In the place of traits, for a node that tells of a failure. No kind has this name.
FAILURES = ("failed", "", "", "")
MAY_TELL_OF_FAILURE = (kinds.OUTCOME, kinds.REPLY, kinds.CLOSE)

_BRANCHES = 4
_MOST_ROWS = 256
_PERIODS = (
    "SELECT height, block, earliest, latest FROM periods "
    "WHERE height = ? AND block >= ? AND block < ?"
)

# Runs one statement. A reader may take another session for each.
Select = Callable[[str, Params], list[Row]]


class Traits(NamedTuple):
    """In a query, an empty one stands for any."""

    kind: str
    zone: str
    name: str
    actor: str

    def filed_as(self) -> Iterator[tuple[str, ...]]:
        """Most nodes have a common kind and zone. Filing those only as they are saves 3 rows in 4.

        So an empty kind or zone in a facet means any that is not common.
        """
        return product(
            {self.kind} if self.kind in COMMON_KINDS else {self.kind, ""},
            {self.zone} if self.zone == DEFAULT_ZONE else {self.zone, ""},
            {self.name, ""},
            {self.actor, ""},
        )

    def sought_as(self) -> Iterator[tuple[str, ...]]:
        return product(
            [self.kind] if self.kind else [*COMMON_KINDS, ""],
            [self.zone] if self.zone else [DEFAULT_ZONE, ""],
            [self.name],
            [self.actor],
        )


def below(lineage: str) -> str:
    """The place of the runs under a lineage. That of the run itself is the lineage."""
    return f"{lineage}/"


def facet(place: str, traits: tuple[str, ...]) -> int:
    """The first bytes are the place's alone, so that its rows share pages."""
    whole = "\0".join((place, *traits))
    digest = sha256(place.encode()).digest()[:3] + sha256(whole.encode()).digest()[:5]
    return int.from_bytes(digest, "big", signed=True)


# All that a node's facets depend on: the lineage above its run, the run if the node is filed under
# it, whether it tells of a failure, and its traits.
_Likeness = tuple[str, str, bool, str, str, str, str]


class OpenBlock:
    """Notes the entries of the last block as they are appended, so that none is read back."""

    def __init__(self) -> None:
        self._entries: list[_Likeness] = []

    def add(self, session: Session, partition: str, position: int, core: pb.Core) -> None:
        self._entries.append(_likeness(core.lineage, core.seq, core.kind, core.zone, core))
        if position % BLOCK == BLOCK - 1:
            entries, self._entries = self._entries, []
            block = position // BLOCK
            # Its first entries may be from before a restart or a rollback.
            known = enumerate(entries) if len(entries) == BLOCK else None
            file_block(session, partition, block, known)


def file_block(
    session: Session,
    partition: str,
    block: int,
    known: Iterable[tuple[int, _Likeness]] | None = None,
) -> None:
    rows = facets_of(session, partition, block, known)
    session.run_many("INSERT INTO facets VALUES (?, ?, ?)", rows)
    session.run_many("INSERT INTO periods VALUES (?, ?, ?, ?)", periods_of(session, block))


def _likeness(run: str, seq: int, kind: str, zone: str, core: pb.Core) -> _Likeness:
    own = run if seq >= UNFILED_IN_RUN else ""
    return run.rpartition("/")[0], own, is_failure(core), kind, zone, core.name, core.actor


def _stored(session: Session, block: int) -> Iterator[tuple[int, _Likeness]]:
    first = block * BLOCK
    nodes = session.all(
        "SELECT position, (SELECT name FROM lineages WHERE number = lineage), seq, kind, "
        "zone, header FROM nodes WHERE position >= ? AND position < ?",
        (first, first + BLOCK),
    )
    for position, lineage, seq, kind, zone, raw in nodes:
        yield position - first, _likeness(lineage or "", seq, kind, zone, _core_of(raw))


def facets_of(
    session: Session,
    partition: str,
    block: int,
    known: Iterable[tuple[int, _Likeness]] | None = None,
) -> list[tuple[int, int, int]]:
    """`known` has each entry with its place in the block. Without it, they are read."""
    alike: dict[_Likeness, int] = defaultdict(int)
    for place, likeness in known or _stored(session, block):
        alike[likeness] |= 1 << place
    mixes: dict[tuple[str, tuple[str, ...]], int] = defaultdict(int)
    for (above, run, failed, kind, zone, name, actor), bits in alike.items():
        traits = Traits(kind, zone, name, actor)
        places = {EVERYWHERE, run or EVERYWHERE, *map(below, prefixes_below(partition, above))}
        for mix in product(places, (*traits.filed_as(), FAILURES) if failed else traits.filed_as()):
            mixes[mix] |= bits
    members: dict[int, int] = defaultdict(int)
    for mix, bits in mixes.items():
        members[facet(*mix)] |= bits
    # The databases' integers are signed.
    return sorted((one, block, bits - (bits >> 63 << 64)) for one, bits in members.items())


def periods_of(session: Session, block: int) -> list[tuple[int, int, int, int]]:
    """The branches that end with this block, each as its height, that block and its two times."""
    sql = "SELECT min(time), max(time) FROM nodes WHERE position >= ? AND position < ?"
    ((earliest, latest),) = session.all(sql, (block * BLOCK, (block + 1) * BLOCK))
    rows = [(0, block, earliest or 0, latest or 0)]
    while (block + 1) % (width := _BRANCHES ** len(rows)) == 0:
        height = len(rows)
        parts = [rows[-1], *session.all(_PERIODS, (height - 1, block + 1 - width, block))]
        rows.append((height, block, min(one[2] for one in parts), max(one[3] for one in parts)))
    return rows


def is_failure(core: pb.Core) -> bool:
    return core.kind in MAY_TELL_OF_FAILURE and getattr(core, core.kind).status == "failed"


def _core_of(raw: bytes) -> pb.Core:
    """One damaged header must stop neither commits nor the migration. fsck names it."""
    with suppress(FednodeError, DecodeError, TypeError):
        return Header.load(raw).core
    return pb.Core()


def having(select: Select, wanted: int, span: range) -> Iterator[int]:
    """The positions with that facet, rising, and read only as far as they are taken."""
    for block, bits in blocks_with(select, wanted, span):
        yield from filter(span.__contains__, positions_in(block, bits))


def blocks_with(
    select: Select, wanted: int, span: range, *, falling: bool = False
) -> Iterator[tuple[int, int]]:
    """Each block with that facet, and its members. The span is not cut within a block."""
    sql = (
        "SELECT block, members FROM facets WHERE facet = ? AND block >= ? AND block <= ? "
        f"ORDER BY block {'DESC' if falling else 'ASC'} LIMIT ?"
    )
    first, last, limit = span.start // BLOCK, (span.stop - 1) // BLOCK, 2
    while span and first <= last:
        rows = select(sql, (wanted, first, last, limit))
        yield from ((block, members % 2**BLOCK) for block, members in rows)
        if len(rows) < limit:
            return
        first, last = (first, rows[-1][0] - 1) if falling else (rows[-1][0] + 1, last)
        limit = min(2 * limit, _MOST_ROWS)


def positions_in(block: int, bits: int) -> Iterator[int]:
    while bits:
        lowest = bits & -bits
        bits ^= lowest
        yield block * BLOCK + lowest.bit_length() - 1


def in_period(select: Select, span: range, since: int, until: int) -> Iterator[range]:
    """Parts of some full blocks, which hold all their entries of a period and few others."""
    height = 0
    while BLOCK * _BRANCHES ** (height + 1) < span.stop:
        height += 1
    joined = range(0)
    for part in _parts_in_period(select, span, height, since, until) if span else ():
        if joined and joined.stop < part.start:
            yield joined
            joined = part
        else:
            joined = range((joined or part).start, part.stop)
    if joined:
        yield joined


def _parts_in_period(
    select: Select, span: range, height: int, since: int, until: int
) -> Iterator[range]:
    if height < 0:
        sql = (
            "SELECT min(position), max(position) FROM nodes "
            "WHERE position >= ? AND position < ? AND time >= ? AND time < ?"
        )
        ((first, last),) = select(sql, (span.start, span.stop, since, until))
        if first is not None:
            yield range(first, last + 1)
        return
    rows = select(_PERIODS, (height, span.start // BLOCK, span.stop // BLOCK))
    times = {(row[1] + 1) * BLOCK: row[2:] for row in rows}
    width = BLOCK * _BRANCHES**height
    for start in range(span.start // width * width, span.stop, width):
        part = range(max(start, span.start), min(start + width, span.stop))
        # A branch that ends beyond the span may hold any time.
        earliest, latest = times.get(start + width, (-1, MAX_COUNT))
        if since <= earliest and latest < until:
            yield part
        elif since <= latest and earliest < until:
            yield from _parts_in_period(select, part, height - 1, since, until)

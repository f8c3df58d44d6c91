"""Reading this partition's nodes. Each is checked against its id as it is read."""

from __future__ import annotations

import heapq
import zlib
from array import array
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, groupby, product
from typing import NamedTuple

from google.protobuf.message import DecodeError

from fednode.errors import Damaged, FednodeError
from fednode.graph.commitments import body_commitment
from fednode.graph.hashing import NODE, Algorithm, algorithm_of
from fednode.graph.header import Header
from fednode.graph.validate import MAX_COUNT
from fednode.rpc.long_waits import BEFORE_FETCH
from fednode.store.blobs.objects import Objects
from fednode.store.blobs.shelves import Shelves
from fednode.store.schema import Meta
from fednode.store.sql.database import Row, Session, placeholders
from fednode.store.tables import facets
from fednode.store.tables.extents import Extent, top_of
from fednode.store.tables.runs import COMMON_KINDS, IS_UNCOMMON, NUMBERS_UNDER, bounds_under
from fednode.store.tables.strands import SPARED, Strands
from fednode.store.tables.values import with_revision
from fednode.v1 import node_pb2 as pb

_PAGE_ROWS = 500
_PAGE_BYTES = 2**20
_SPAN = 10_000
_WITH_EXTENTS = (
    "FROM nodes JOIN bodies USING (position) LEFT JOIN extents USING (position) "
    f"{with_revision('nodes.position')} WHERE position"
)
_SELECT = "SELECT position, short_id, header FROM nodes"


# Whether a field's value is needed, and so worth fetching.
Wants = Callable[[Header, str], bool]


class NodeEntry(NamedTuple):
    # Negative for a stored foreign node.
    position: int
    header: Header


@dataclass(frozen=True)
class Filter:
    size: int
    lineage: str = ""
    kind: str = ""
    zone: str = ""
    since: int | None = None
    until: int | None = None
    # The runs under the lineage are left out.
    one_run: bool = False
    name: str = ""
    actor: str = ""

    @property
    def by_index(self) -> Filter:
        """The part of it that the indexes of a run answer, passing over no node."""
        kind = "" if self.kind in COMMON_KINDS else self.kind
        return Filter(self.size, self.lineage, kind, one_run=self.one_run)

    @property
    def traits(self) -> facets.Traits:
        return facets.Traits(self.kind, self.zone, self.name, self.actor)

    def holds_run(self, lineage: str) -> bool:
        if self.one_run:
            return lineage == self.lineage
        return not self.lineage or f"{lineage}/".startswith(f"{self.lineage}/")

    def passes(self, core: pb.Core) -> bool:
        return (
            self.holds_run(core.lineage)
            and self.kind in ("", core.kind)
            and self.name in ("", core.name)
            and self.actor in ("", core.actor)
            and self.zone in ("", core.zone)
            and (self.since is None or core.time >= self.since)
            and (self.until is None or core.time < self.until)
        )


class Nodes:
    def __init__(self, session: Session, shelves: Shelves, *, in_writer: bool) -> None:
        self._session = session
        self._shelves = shelves
        self._in_writer = in_writer
        self._strands = Strands(session)

    def size(self) -> int:
        rows = self._session.all("SELECT position FROM nodes ORDER BY position DESC LIMIT 1")
        return int(rows[0][0]) + 1 if rows else 0

    def at(self, position: int) -> NodeEntry:
        entry = self._first("position = ?", position)
        if entry is None:
            raise Damaged(f"entry {position} of the log is missing")
        return entry

    def by_id(self, id: bytes) -> NodeEntry | None:
        rows = self._session.all(f"{_SELECT} WHERE short_id = ?", (short_id(id),))
        return next((one for one in map(read_entry, rows) if one.header.ref.id == id), None)

    def starting_with(self, digits: str) -> list[NodeEntry]:
        """At least those whose hex id starts so."""
        low, high = (int(digits[:12].ljust(12, fill), 16) for fill in "0f")
        rows = self._session.all(f"{_SELECT} WHERE short_id >= ? AND short_id <= ?", (low, high))
        return [read_entry(row) for row in rows]

    def by_key(self, lineage: int, key: str) -> NodeEntry | None:
        # PostgreSQL cannot index a longer value. Given a plain `key = ?`, SQLite would put that
        # value into the `substr`, and then fail to see the index.
        row = self._session.one(
            "SELECT position, short_id, header, key_check FROM nodes "
            "WHERE lineage = ? AND substr(key, 1, 500) = ? AND key IS NOT NULL AND key || '' = ?",
            (lineage, key[:500], key),
        )
        if row is None:
            return None
        read_key(row[0], key, row[3])
        return read_entry(row)

    def by_seq(self, lineage: str, seq: int) -> NodeEntry:
        number = self.lineage_number(lineage)
        entry = self._first("lineage = ? AND seq = ?", number, seq)
        if entry is None:
            raise Damaged(f"node {seq} of {lineage} is missing")
        return entry

    def marked(self, role: str, name: str = "") -> NodeEntry | None:
        mark = "position = (SELECT position FROM marks WHERE role = ? AND name = ?)"
        return self._first(mark, role, name)

    def marks(self, role: str) -> dict[str, int]:
        return dict(self._session.all("SELECT name, position FROM marks WHERE role = ?", (role,)))

    def about(self, subject: int, kind: str) -> list[NodeEntry]:
        """The nodes of one kind that annotate a node, oldest first."""
        sql = f"{_SELECT} WHERE subject = ? AND kind = ? ORDER BY position"
        return [read_entry(row) for row in self._session.all(sql, (subject, kind))]

    def outcomes(self, steps: Sequence[int], size: int) -> dict[int, NodeEntry]:
        """By the position of their step."""
        found = {}
        for chunk in chunks(steps):
            sql = (
                "SELECT position, short_id, header, subject FROM nodes "
                f"WHERE subject IN ({placeholders(len(chunk))}) AND kind = 'outcome'"
            )
            rows = self._session.all(sql, chunk)
            found.update({row[3]: read_entry(row) for row in rows if row[0] < size})
        return found

    def body(self, entry: NodeEntry, *, values: bool = True) -> pb.Body:
        """Without `values`, a body that lies elsewhere comes with every field withheld."""
        sql = f"SELECT coalesce(revised, body), {SPARED}, object, start, length {_WITH_EXTENTS} = ?"
        failed = None
        while True:
            row = self._session.one(sql, (entry.position,)) or (b"", None, None)
            try:
                if row[2] is not None and values:
                    return read_body(self._fetch(Extent(*row[2:]), entry), entry.header)
                shared = self._strands.values_of(entry.position) if row[1] else None
                return read_body(row[0], entry.header, shared)
            except Damaged:
                # An erasure or a compaction may have moved it since the row was read.
                if row == failed:
                    raise
                failed = row

    def numbers_and_encodings(self, position: int) -> dict[str, tuple[int, int]]:
        """Of its fields, by name. They are not checked against the header."""
        row = self._session.one(f"SELECT coalesce(revised, body) {_WITH_EXTENTS} = ?", (position,))
        try:
            fields = pb.Body.FromString(row[0] if row else b"").fields
        except (DecodeError, TypeError):
            raise Damaged(f"the fields of entry {position} cannot be read") from None
        return {one.name: (at, one.encoding) for at, one in enumerate(fields)}

    def _shelf_of(self, name: str) -> Objects:
        # A reader's thread may be leading a group of others' commits, which must not wait.
        if not self._in_writer and (before := BEFORE_FETCH.get()) is not None:
            before()
        return self._shelves.of(name)

    def _fetch(self, extent: Extent, entry: NodeEntry) -> bytes:
        shelf = self._shelf_of(extent.object)
        data = shelf.get(*extent)
        if data is None:
            self._shelves.check_reached(top_of(extent.object), Meta(self._session))
        if data is None or len(data) != extent.length:
            raise Damaged(
                f"the fields of {entry.header.ref} are missing: "
                f"{shelf.location} has no whole object {extent.object:.200}",
                remedy="Check [storage] in fednode.toml, or restore the object from a backup.",
            )
        return data

    def entries(self, positions: Sequence[int]) -> list[NodeEntry]:
        """For at most a page of positions, in the order of the log."""
        sql = f"{_SELECT} WHERE position IN ({placeholders(len(positions))}) ORDER BY position"
        return [read_entry(row) for row in self._session.all(sql, positions)]

    def keys(self, positions: Sequence[int]) -> dict[int, str]:
        sql = (
            "SELECT position, key, key_check FROM nodes "
            f"WHERE position IN ({placeholders(len(positions))})"
        )
        return {row[0]: read_key(*row) for row in self._session.all(sql, positions)}

    def page(
        self, positions: Sequence[int], start: int, wants: Wants
    ) -> list[tuple[NodeEntry, pb.Body]]:
        """The next few of some rising positions, with bodies, and never much more than a MiB."""
        chunk = self._fitting(positions[start : start + _PAGE_ROWS])
        rows = self._session.all(
            "SELECT position, short_id, header, coalesce(revised, body), object, start, length, "
            f"{SPARED} {_WITH_EXTENTS} IN ({placeholders(len(chunk))}) ORDER BY position",
            chunk,
        )
        if [row[0] for row in rows] != list(chunk):
            raise Damaged(f"an entry of the log from {chunk[0]} on is missing")
        page: list[tuple[NodeEntry, pb.Body]] = []
        elsewhere = defaultdict(list)
        for row in rows:
            entry = read_entry(row)
            body = self.body(entry) if row[7] else read_body(row[3], entry.header)
            if row[4] is not None and any(wants(entry.header, one.name) for one in body.fields):
                elsewhere[row[4]].append((len(page), Extent(*row[4:7])))
            page.append((entry, body))
        for name, members in elsewhere.items():
            # One request for all that the page needs of a pack.
            low = min(extent.start for _, extent in members)
            high = max(extent.start + extent.length for _, extent in members)
            data = self._shelf_of(name).get(name, low, high - low) or b""
            for at, (_, offset, length) in members:
                entry = page[at][0]
                try:
                    page[at] = (
                        entry,
                        read_body(data[offset - low : offset - low + length], entry.header),
                    )
                except Damaged:
                    page[at] = entry, self.body(entry)
        return page

    def sizes(self, chunk: Sequence[int]) -> list[Row]:
        """The bytes of the header and of the body, for at most a page of rising positions."""
        return self._session.all(
            "SELECT length(header), coalesce(length, length(revised), length(body)) "
            f"+ coalesce({SPARED}, 0) "
            f"{_WITH_EXTENTS} IN ({placeholders(len(chunk))}) ORDER BY position",
            chunk,
        )

    def _fitting(self, chunk: Sequence[int]) -> Sequence[int]:
        return chunk[: 1 + bisect(list(accumulate(map(sum, self.sizes(chunk)))), _PAGE_BYTES)]

    def matching(self, wanted: Filter) -> array[int]:
        """Positions, rising. It may read all of the lineage, and knows no name or actor there."""
        found = array("q")
        if lineage := wanted.lineage:
            # Joined to `lineages`, one long run would make PostgreSQL read all nodes for any run.
            numbers = self._session.all(
                NUMBERS_UNDER, bounds_under(lineage, one_run=wanted.one_run)
            )
            tests, values = _tests_in_run(wanted)
            for chunk in chunks([row[0] for row in numbers]):
                # The sum keeps the planner to the lineage's index.
                sql = (
                    f"SELECT position FROM nodes WHERE lineage IN ({placeholders(len(chunk))}) "
                    f"AND position + 0 < ?{tests}"
                )
                with self._session.scan(sql, (*chunk, wanted.size, *values)) as rows:
                    found.extend(row[0] for row in rows)
            return array("q", sorted(found))
        if wanted == Filter(wanted.size):
            return array("q", range(wanted.size))
        for chunk in chunks(array("q", candidates(self._session.all, wanted, 0))):
            found.extend(at for at, header in self.entries(chunk) if wanted.passes(header.core))
        return found

    def in_run(self, kind: str, lineage: int, seq: int, limit: int) -> list[Row]:
        """The `seq` and the position of the next few. `kind` is empty, or not a common one."""
        tests, values = _tests_in_run(Filter(0, kind=kind))
        sql = (
            f"SELECT seq, position FROM nodes WHERE lineage = ? AND seq > ?{tests} "
            "ORDER BY seq LIMIT ?"
        )
        return self._session.all(sql, (lineage, seq, *values, limit))

    def children_after(self, parent: int, child: int, limit: int) -> list[int]:
        sql = "SELECT child FROM edges WHERE parent = ? AND child > ? ORDER BY child LIMIT ?"
        return [row[0] for row in self._session.all(sql, (parent, child, limit))]

    def children(self, parents: Sequence[int], size: int, kind: str = "") -> list[int]:
        found: list[int] = []
        for chunk in chunks(parents):
            sql = f"SELECT child FROM edges WHERE parent IN ({placeholders(len(chunk))})"
            if kind:
                sql += " AND (SELECT kind FROM nodes WHERE position = child) = ?"
            rows = self._session.all(sql, (*chunk, kind) if kind else chunk)
            found += (child for (child,) in rows if child < size)
        return found

    def pinned(self, since: int, size: int) -> list[int]:
        """The positions of the bindings and the policies, and of all from that time on."""
        sql = "SELECT position FROM nodes WHERE position < ? AND (time >= ? OR kind IN (?, ?))"
        return [row[0] for row in self._session.all(sql, (size, since, "binding", "policy"))]

    def edges_down(self, size: int) -> Iterator[Row]:
        """Each local parent and child, from the newest parent to the oldest."""
        sql = (
            "SELECT parent, child FROM edges WHERE parent >= ? AND parent < ? AND child < ? "
            "ORDER BY parent DESC"
        )
        for end in range(size, 0, -_SPAN):
            yield from self._session.all(sql, (max(end - _SPAN, 0), end, size))

    def lineage_number(self, name: str) -> int | None:
        row = self._session.one("SELECT number FROM lineages WHERE name = ?", (name,))
        return None if row is None else int(row[0])

    def run_length(self, lineage: int) -> int:
        sql = "SELECT seq FROM nodes WHERE lineage = ? ORDER BY seq DESC LIMIT 1"
        row = self._session.one(sql, (lineage,))
        return 0 if row is None else int(row[0]) + 1

    def _first(self, where: str, *params: object) -> NodeEntry | None:
        row = self._session.one(f"{_SELECT} WHERE {where}", params)
        return None if row is None else read_entry(row)


def candidates(select: facets.Select, wanted: Filter, start: int) -> Iterator[int]:
    """Rising positions from `start` on: all that pass the filter, and at most a few others."""
    filed = wanted.size // facets.BLOCK * facets.BLOCK
    places, early = [facets.EVERYWHERE], []
    tests, values = _tests(wanted)
    if lineage := wanted.lineage:
        sql = "SELECT number FROM lineages WHERE name = ?"
        places = [] if wanted.one_run else [facets.below(lineage)]
        for (number,) in select(sql, (lineage,)):
            places.append(lineage)
            sql = f"SELECT position FROM nodes WHERE lineage = ? AND seq >= 0 AND seq < ?{tests}"
            early = sorted(row[0] for row in select(sql, (number, facets.UNFILED_IN_RUN, *values)))
    sought = [facets.facet(*mix) for mix in product(places, wanted.traits.sought_as())]
    for span in filed_spans(select, wanted, start):
        found = (facets.having(select, one, span) for one in sought)
        merged = heapq.merge(filter(span.__contains__, early), *found)
        yield from (position for position, _ in groupby(merged))
    sql = (
        "SELECT position, (SELECT name FROM lineages WHERE number = lineage) FROM nodes "
        f"WHERE position >= ? AND position < ?{tests}"
    )
    rows = select(sql, (max(start, filed), wanted.size, *values))
    yield from sorted(position for position, run in rows if wanted.holds_run(run))


def filed_spans(select: facets.Select, wanted: Filter, start: int) -> Iterable[range]:
    """The parts of the full blocks, from `start` on, that hold all their entries of its period."""
    filed = range(start, wanted.size // facets.BLOCK * facets.BLOCK)
    if wanted.since is None and wanted.until is None:
        return [filed]
    until = MAX_COUNT if wanted.until is None else wanted.until
    return facets.in_period(select, filed, wanted.since or 0, until)


def _tests(wanted: Filter) -> tuple[str, list[object]]:
    tests = {
        " AND time >= ?": wanted.since,
        " AND time < ?": wanted.until,
        " AND kind = ?": wanted.kind or None,
        " AND zone = ?": wanted.zone or None,
    }
    given = {test: value for test, value in tests.items() if value is not None}
    return "".join(given), list(given.values())


def _tests_in_run(wanted: Filter) -> tuple[str, list[object]]:
    """A partial index is used only by a statement that repeats its condition."""
    tests, values = _tests(wanted)
    if wanted.kind and wanted.kind not in COMMON_KINDS:
        tests += f" AND {IS_UNCOMMON}"
    return tests, values


def short_id(id: bytes) -> int:
    """Six bytes index an id in a third of the space, and a collision only costs a comparison."""
    return int.from_bytes(id[:6], "big")


def key_check(key: str, position: int) -> int:
    """A key is in no header, so only this shows damage to it. It is signed, to take four bytes."""
    return zlib.crc32(b"%d %b" % (position, key.encode())) - 2**31


def read_key(position: int, key: object, check: object) -> str:
    if key is None and check is None:
        return ""
    if not isinstance(key, str) or key_check(key, position) != check:
        raise Damaged(f"the stored key of entry {position} does not match its checksum")
    return key


def chunks(items: Sequence[int]) -> Iterable[Sequence[int]]:
    return (items[at : at + _PAGE_ROWS] for at in range(0, len(items), _PAGE_ROWS))


def read_id(row: Row, algorithm: Algorithm) -> bytes:
    """Ids are not stored, but for their first bytes, which check the header."""
    id = algorithm.digest(NODE + row[2]) if isinstance(row[2], bytes) else b""
    if not id or short_id(id) != row[1]:
        raise Damaged(f"the stored header of entry {row[0]} does not match its id")
    return id


def read_entry(row: Row) -> NodeEntry:
    """From a position, an id or its short form, and a header."""
    try:
        header = Header.load(row[2])
    except (FednodeError, DecodeError, TypeError):
        header = None
    if header is None or row[1] not in (short_id(header.ref.id), header.ref.id):
        raise Damaged(f"the stored header of entry {row[0]} does not match its id")
    return NodeEntry(row[0], header)


def read_body(stored: bytes, header: Header, shared: Mapping[int, bytes] | None = None) -> pb.Body:
    """`shared` has the values that `stored` lacks, by their fields' indexes."""
    commitment = header.core.body
    with suppress(DecodeError, TypeError, OverflowError, IndexError):
        body = pb.Body.FromString(stored)
        for field, value in shared.items() if shared else ():
            # A closed field's commitment would vouch for any value beside it.
            body.fields[field].ClearField("commitment")
            body.fields[field].value = value
        if body_commitment(body, algorithm_of(commitment)) == commitment:
            return body
    raise Damaged(f"the stored fields of {header.ref} do not match its header")

"""The state that replicas share, as one stream of bytes that is the same on every honest one.

It is logical, since their files differ: which value shares a strand with which depends on when a
replica last started, and only one that carried out an erasure has its revisions.
"""

from __future__ import annotations

import struct
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from itertools import groupby
from operator import itemgetter
from typing import IO

from msgspec import msgpack

from fednode.errors import NewerFormat
from fednode.store import schema
from fednode.store.sql.copying import insert_rows
from fednode.store.sql.database import Row
from fednode.store.tables.nodes import read_body
from fednode.store.tables.values import with_revision
from fednode.store.transaction import Tables, Transaction

CHUNK_BYTES = 2**20

# Each has its key in its first two columns.
AS_STORED = (
    "lineages",
    "nodes",
    "edges",
    "tree",
    "facets",
    "periods",
    "marks",
    "counts",
    "census_records",
    "census_runs",
    "replies",
    "tokens",
    "grants",
    "accesses",
    "held_spans",
    "arrivals",
    "sums",
    "kept_sums",
)
# Without what is one replica's own, or with each body whole.
RESHAPED = ("meta", "foreign_heads", "foreign_nodes", "bodies")
# How one store holds its bodies.
PHYSICAL = ("revisions", "pieces", "shares", "extents", "discards")
# What one replica has heard or signed. A rebuild leaves it.
LOCAL = ("anchors", "watched_logs", "forks", "timestamps")

# The same in `meta`. Any other name is shared, so a mistake here fails a rebuild and loses nothing.
_LOCAL_NAMES = (schema.STORE_ID, "opened", "write probe", "marks backups")
_LOCAL_PREFIXES = (schema.UNSCRUBBED, schema.SIGHTINGS, schema.DATED_ANCHOR, "largest signed ")

_SELECTS = {
    **{table: f"SELECT * FROM {table} ORDER BY 1, 2" for table in ("meta", *AS_STORED)},
    "foreign_heads": "SELECT origin, size, note, NULL, NULL FROM foreign_heads ORDER BY 1, 2",
    "foreign_nodes": "SELECT number, id, origin, size, position, inclusion, header, "
    f"coalesce(revised, body) FROM foreign_nodes {with_revision('-number')} ORDER BY 1",
}
_LENGTH = struct.Struct(">I")


def shared_rows(tables: Tables) -> Generator[tuple[str, Row]]:
    """Raises for a body that does not match its header, so a lost field never reads as erased."""
    for table, sql in _SELECTS.items():
        with tables.session.scan(sql) as rows:
            yield from ((table, row) for row in rows if table != "meta" or not _is_local(row[0]))
    positions, done = range(tables.nodes.size()), 0
    while done < len(positions):
        page = tables.nodes.page(positions, done, lambda _header, _name: True)
        done += len(page)
        for entry, body in page:
            yield "bodies", (entry.position, body.SerializeToString(deterministic=True))


def chunks_of(tables: Tables) -> Generator[bytes]:
    """All but the last are full. Until it is closed, it holds a cursor of the session."""
    held = bytearray()
    with closing(shared_rows(tables)) as rows:
        for record in map(msgpack.encode, rows):
            held += _LENGTH.pack(len(record)) + record
            while len(held) >= CHUNK_BYTES:
                yield bytes(held[:CHUNK_BYTES])
                del held[:CHUNK_BYTES]
    if held:
        yield bytes(held)


def replace_state(transaction: Transaction, stream: IO[bytes]) -> None:
    """With a stream that has been attested. The old bytes stay until the store is scrubbed."""
    session = transaction.session
    with session.scan(_SELECTS["meta"]) as rows:
        own_meta = [row for row in rows if _is_local(row[0])]
    later_anchors = session.all(
        "SELECT anchor, consistency, origin, size, note FROM foreign_heads WHERE anchor IS NOT NULL"
    )
    for table in (*AS_STORED, *RESHAPED, *PHYSICAL):
        session.run(f"DELETE FROM {table}")
    transaction.reload()
    for table, records in groupby(_records_in(stream), itemgetter(0)):
        given = map(itemgetter(1), records)
        insert_rows(session, table, _sharing(transaction, given) if table == "bodies" else given)
        if table == "meta" and (found := transaction.meta.get("format")) != str(schema.FORMAT):
            raise NewerFormat(
                f"the other replicas' stores have format {found}, and this one {schema.FORMAT}",
                remedy="Run the same release on every replica.",
            )
    insert_rows(session, "meta", own_meta)
    session.run_many(
        "UPDATE foreign_heads SET anchor = ?, consistency = ? "
        "WHERE origin = ? AND size = ? AND note = ?",
        later_anchors,
    )
    transaction.meta.set(schema.UNSCRUBBED, "yes")
    transaction.reload()


def _records_in(stream: IO[bytes]) -> Iterator[tuple[str, Row]]:
    stream.seek(0)
    while head := stream.read(_LENGTH.size):
        table, row = msgpack.decode(stream.read(*_LENGTH.unpack(head)))
        yield table, row


def _sharing(transaction: Transaction, bodies: Iterable[Row]) -> Iterator[Row]:
    """Each run's long values share strands with its own only, which is within any reach."""
    for position, whole in bodies:
        header = transaction.nodes.at(position).header
        body = read_body(whole, header)
        rest = transaction.sharing.share(header.core, header.core.lineage, position, body)
        yield position, rest.SerializeToString()


def _is_local(name: str) -> bool:
    return name in _LOCAL_NAMES or name.startswith(_LOCAL_PREFIXES)

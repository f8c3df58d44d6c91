"""Which tool steps were committed with the digest of a secret, by lineage and name.

Steps whose fields have the same names, of which the same are or hold secrets, are noted together.
Where a secret lies inside a value is part of that value, and is not noted. So an erasure leaves the
note, and fsck cannot derive it. The first release made no digests, so its steps need no notes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from hashlib import sha256
from itertools import islice

from fednode.graph import kinds
from fednode.graph.fields.secret_places import (
    DIGEST,
    MOST_ALIKE,
    MOST_STEPS,
    is_secret,
    nests_secret,
)
from fednode.graph.fields.values import RESERVED_PREFIX
from fednode.store.sql.database import Session
from fednode.store.tables.filing import bounds_of, name_at, prefixes_below
from fednode.v1 import node_pb2 as pb

NOTE = "INSERT INTO meta VALUES (?, ?)"

_NESTED = "nested"


def notes_of(core: pb.Core, stored: bytes, position: int) -> Iterator[tuple[str, str]]:
    """`stored` is its whole body."""
    if core.kind in (kinds.TOOL, kinds.REFUSAL) and DIGEST in stored:
        shape = _shape(pb.Body.FromString(stored))
        for lineage in (*prefixes_below(core.partition, core.lineage), core.partition):
            yield name_at(f"{_place(lineage, core.name)} {shape}", position), str(position)


def _shape(body: pb.Body) -> str:
    fields = [one for one in body.fields if not one.name.startswith(RESERVED_PREFIX)]
    names = sorted((one.name, is_secret(one), nests_secret(one)) for one in fields)
    shape = sha256(ascii(names).encode()).hexdigest()[:32]
    return shape + _NESTED if any(map(nests_secret, fields)) else shape


def named(
    session: Session, lineage: str, names: Iterable[str], is_whole: Callable[[int], bool]
) -> Iterator[int]:
    for name in names:
        yield from islice(_examples(session, _place(lineage, name), is_whole), MOST_STEPS)


def _examples(session: Session, place: str, is_whole: Callable[[int], bool]) -> Iterator[int]:
    """One of each shape, not erased if one of the first is not. A few, where secrets are nested."""
    sql = "SELECT name, value FROM meta WHERE name >= ? AND name < ? ORDER BY name LIMIT ?"
    low, high = bounds_of(place)
    while rows := session.all(sql, (low, high, MOST_ALIKE)):
        low = bounds_of(shape := rows[0][0].rpartition(" ")[0])[1]
        alike = [int(value) for name, value in rows if name.startswith(f"{shape} ")]
        yield from alike if shape.endswith(_NESTED) else [next(filter(is_whole, alike), alike[0])]


def _place(lineage: str, name: str) -> str:
    return f"secret step {sha256(f'{lineage} {name}'.encode()).hexdigest()[:32]}"

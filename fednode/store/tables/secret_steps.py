"""Which tool steps were committed with the digest of a secret, by lineage and name.

Steps whose fields have the same names, of which the same are secrets, are noted together, and one
stands for them all. Where a secret lies inside a value is part of that value, and is not noted. So
an erasure leaves the note, and fsck cannot derive it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from hashlib import sha256

from fednode.graph import kinds
from fednode.graph.fields.json_forms import DIGEST_PREFIX
from fednode.graph.fields.values import RESERVED_PREFIX
from fednode.store.sql.database import Session
from fednode.store.tables.filing import bounds_of, name_at, prefixes_below
from fednode.v1 import node_pb2 as pb

# In `meta`, the size of the log when it left format 1, which took no notes.
NOTED_FROM = "secret steps from"
NOTE = "INSERT INTO meta VALUES (?, ?)"

_DIGEST = DIGEST_PREFIX.encode()
_NESTED = "nested"


def notes_of(core: pb.Core, stored: bytes, position: int) -> Iterator[tuple[str, str]]:
    """`stored` is its whole body."""
    if core.kind in (kinds.TOOL, kinds.REFUSAL) and _DIGEST in stored:
        shape = _shape(pb.Body.FromString(stored))
        for lineage in prefixes_below(core.partition, core.lineage):
            yield name_at(f"{_place(lineage, core.name)} {shape}", position), str(position)


def _shape(body: pb.Body) -> str:
    fields = [one for one in body.fields if not one.name.startswith(RESERVED_PREFIX)]
    if any(one.value.startswith((b"{", b"[")) and _DIGEST in one.value for one in fields):
        return _NESTED
    names = sorted((one.name, one.value.startswith(b'"' + _DIGEST)) for one in fields)
    return sha256(ascii(names).encode()).hexdigest()[:32]


def noted_from(session: Session) -> int | None:
    """From this position on, every such step has a note."""
    row = session.one("SELECT value FROM meta WHERE name = ?", (NOTED_FROM,))
    return None if row is None else int(row[0])


def named(
    session: Session, lineage: str, names: Iterable[str], is_whole: Callable[[int], bool]
) -> Iterator[int]:
    """Of each shape, the steps up to the first of which nothing has been erased."""
    sql = "SELECT name, value FROM meta WHERE name >= ? AND name < ? ORDER BY name LIMIT 1"
    for name in names:
        low, high = bounds_of(_place(lineage, name))
        while row := session.one(sql, (low, high)):
            alike, position = row[0].rpartition(" ")[0], int(row[1])
            yield position
            stands_for_all = not alike.endswith(_NESTED) and is_whole(position)
            low = bounds_of(alike)[1] if stands_for_all else name_at(alike, position + 1)


def _place(lineage: str, name: str) -> str:
    return f"secret step {sha256(f'{lineage} {name}'.encode()).hexdigest()[:32]}"

"""Which tool steps were committed with the digest of a secret, by lineage and name.

A note says only that, and not in which field. So an erasure leaves it, and fsck cannot derive it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from hashlib import sha256

from fednode.graph import kinds
from fednode.graph.fields.json_forms import DIGEST_PREFIX
from fednode.store.sql.database import Session
from fednode.store.tables.filing import bounds_of, name_at, prefixes_below
from fednode.v1 import node_pb2 as pb

# In `meta`, the size of the log when it left format 1, which took no notes.
NOTED_FROM = "secret steps from"
NOTE = "INSERT INTO meta VALUES (?, ?)"

_DIGEST = DIGEST_PREFIX.encode()


def notes_of(core: pb.Core, stored: bytes, position: int) -> Iterator[tuple[str, str]]:
    """`stored` is its whole body."""
    if core.kind in (kinds.TOOL, kinds.REFUSAL) and _DIGEST in stored:
        for lineage in prefixes_below(core.partition, core.lineage):
            yield name_at(_place(lineage, core.name), position), str(position)


def noted_from(session: Session) -> int | None:
    """From this position on, every such step has a note."""
    row = session.one("SELECT value FROM meta WHERE name = ?", (NOTED_FROM,))
    return None if row is None else int(row[0])


def named(session: Session, lineage: str, names: Iterable[str]) -> Iterator[int]:
    sql = "SELECT value FROM meta WHERE name >= ? AND name < ?"
    for name in names:
        yield from (int(row[0]) for row in session.all(sql, bounds_of(_place(lineage, name))))


def _place(lineage: str, name: str) -> str:
    return f"secret step {sha256(f'{lineage} {name}'.encode()).hexdigest()[:32]}"

"""Which tool steps were committed with the digest of a secret, by lineage and name.

Steps that have their secrets in the same places, beside the same names, are noted together, and one
stands for them all. The names inside a value are part of that value, so they are hashed with a salt
that is never stored. An erasure can therefore leave the note, and fsck cannot derive it. The first
release made no digests, so its steps need no notes.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from hashlib import sha256
from itertools import islice

from fednode.graph import kinds
from fednode.graph.fields.json_forms import DIGEST_PREFIX
from fednode.graph.fields.secret_places import MOST_STEPS
from fednode.graph.fields.values import RESERVED_PREFIX
from fednode.store.sql.database import Session
from fednode.store.tables.filing import bounds_of, name_at, prefixes_below
from fednode.v1 import node_pb2 as pb

NOTE = "INSERT INTO meta VALUES (?, ?)"
_OWN_SALT = os.urandom(32).hex()
# Replicas must write the same notes, so they use the salt that a request brings.
SALT: ContextVar[str] = ContextVar("fednode_shape_salt", default=_OWN_SALT)

_DIGEST = DIGEST_PREFIX.encode()
# The writer parses no longer value. Such a step stands only for itself.
_MOST_PARSED = 2**15
# So many alike steps are tried, for one of which nothing has been erased.
_MOST_TRIED = 8


def notes_of(core: pb.Core, stored: bytes, position: int) -> Iterator[tuple[str, str]]:
    """`stored` is its whole body."""
    if core.kind in (kinds.TOOL, kinds.REFUSAL) and _DIGEST in stored:
        shape = _shape(pb.Body.FromString(stored), position)
        for lineage in (*prefixes_below(core.partition, core.lineage), core.partition):
            yield name_at(f"{_place(lineage, core.name)} {shape}", position), str(position)


def _shape(body: pb.Body, position: int) -> str:
    fields = [one for one in body.fields if not one.name.startswith(RESERVED_PREFIX)]
    return _hash(sorted((one.name, _places_in(one.value, position)) for one in fields))


def _places_in(value: bytes, position: int) -> str:
    if not (value.startswith((b"{", b"[")) and _DIGEST in value):
        return "secret" if value.startswith(b'"' + _DIGEST) else ""
    if len(value) <= _MOST_PARSED:
        with suppress(ValueError, RecursionError):
            return _layout(json.loads(value, parse_int=str))
    return str(position)


def _layout(form: object) -> str:
    """Empty if it holds no secret. A list's length and order do not count."""
    if isinstance(form, dict):
        under = sorted((key, _layout(one)) for key, one in form.items())
        return _hash([SALT.get(), under]) if any(one for _, one in under) else ""
    if isinstance(form, list):
        items = sorted(set(map(_layout, form)) - {""})
        return _hash(items) if items else ""
    return "secret" if isinstance(form, str) and form.startswith(DIGEST_PREFIX) else ""


def _hash(parts: object) -> str:
    return sha256(ascii(parts).encode()).hexdigest()[:32]


def named(
    session: Session, lineage: str, names: Iterable[str], is_whole: Callable[[int], bool]
) -> Iterator[int]:
    for name in names:
        yield from islice(_examples(session, _place(lineage, name), is_whole), MOST_STEPS)


def _examples(session: Session, place: str, is_whole: Callable[[int], bool]) -> Iterator[int]:
    """One of each shape, not erased if one of the first is not."""
    sql = "SELECT name, value FROM meta WHERE name >= ? AND name < ? ORDER BY name LIMIT ?"
    low, high = bounds_of(place)
    while rows := session.all(sql, (low, high, _MOST_TRIED)):
        low = bounds_of(shape := rows[0][0].rpartition(" ")[0])[1]
        alike = [int(value) for name, value in rows if name.startswith(f"{shape} ")]
        yield next(filter(is_whole, alike), alike[0])


def _place(lineage: str, name: str) -> str:
    return f"secret step {sha256(f'{lineage} {name}'.encode()).hexdigest()[:32]}"

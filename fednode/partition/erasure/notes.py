"""Where each erasure left copies. Once the value is gone, no search could find them again.

A note names places, never a value or a hash of one. It lies beside the log, so no bundle has it.
"""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from fednode.errors import Damaged
from fednode.graph.names import is_under
from fednode.graph.refs import Ref
from fednode.partition.erasure.places import (
    FIELD,
    Place,
    Waiting,
    as_now,
    entry_at,
    followed,
    open_fields,
    run_of,
)
from fednode.store.tables import Tables, Transaction
from fednode.v1 import node_pb2 as pb

_PREFIX = "copies "


class Note(NamedTuple):
    erased: list[Place]
    copies: list[Place]
    # The copies that are the value and nothing more. While one is left, the search can be repeated.
    whole: list[Place]


@dataclass
class Recalled:
    """What earlier erasures of a target's fields noted, less what has been erased since."""

    notes: dict[str, Note] = field(default_factory=dict)
    # Those of the target's fields that the notes are about.
    erased: list[Place] = field(default_factory=list)
    copies: dict[Place, None] = field(default_factory=dict)
    values: list[pb.Field] = field(default_factory=list)


def keep(transaction: Transaction, name: str, note: Note) -> None:
    if note.erased and note.copies:
        transaction.meta.set(name, msgspec.json.encode(note).decode())
    else:
        transaction.session.run("DELETE FROM meta WHERE name = ?", (name,))


def new_name() -> str:
    return _PREFIX + secrets.token_hex(16)


def recall(tables: Tables, target: Ref | str, names: Sequence[str] | None) -> Recalled:
    sql = "SELECT name, value FROM meta WHERE substr(name, 1, ?) = ? ORDER BY name"
    subject = tables.find(target) if isinstance(target, Ref) else None

    def is_targeted(place: Place) -> bool:
        if isinstance(target, Ref):
            return subject is not None and followed(tables, place.holder) == subject.position
        if isinstance(place.holder, Waiting):
            return is_under(place.holder.lineage, target)
        return is_under(run_of(tables, entry_at(tables, place.holder).header), target)

    recalled = Recalled()
    for name, text in tables.session.all(sql, (len(_PREFIX), _PREFIX)):
        try:
            note = msgspec.json.decode(text, type=Note)
        except msgspec.DecodeError:
            raise Damaged("a stored note of an erasure's copies does not parse") from None
        named = (one for one in note.erased if names is None or one.field in names)
        if erased := list(filter(is_targeted, named)):
            whole, left = set(as_now(tables, note.whole)), []
            for copy in as_now(tables, note.copies):
                try:
                    values = _open_at(tables, copy) if copy.where == FIELD else None
                except Damaged:
                    values = None
                if values != []:
                    left.append(copy)
                if values and copy in whole:
                    recalled.values += values
            recalled.notes[name] = note._replace(copies=left)
            recalled.erased += erased
            recalled.copies.update(dict.fromkeys(left))
    return recalled


def _open_at(tables: Tables, place: Place) -> list[pb.Field]:
    holder = place.holder
    if isinstance(holder, Waiting):
        proposals = tables.held_spans.still_waiting(holder.lineage, holder.span)
        fields = [one for part in proposals if part.key == holder.key for one in part.fields]
    else:
        fields = open_fields(tables.body(entry_at(tables, holder)))
    # A copy, so that it does not keep the whole body in memory.
    return [deepcopy(one) for one in fields if one.name == place.field]

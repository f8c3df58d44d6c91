"""Where each erasure left copies. Once the value is gone, no search could find them again.

A note names places, never a value or a hash of one. It lies beside the log, so no bundle has it.
A later erasure finds it by the run that lost the value, and a disclosure by the node with the copy.
"""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import NamedTuple, TypeVar

import msgspec

from fednode.errors import Damaged
from fednode.graph.header import Header
from fednode.graph.refs import Ref
from fednode.partition.auth.caller import Caller
from fednode.partition.erasure.late_results import step_answered
from fednode.partition.erasure.places import (
    Holder,
    SpanPart,
    ValuePlace,
    as_now,
    entries_at,
    entry_at,
    is_visible,
    open_fields,
    run_of,
)
from fednode.rpc.api_values import DAMAGED, FIELD, HEADER, OWN_EVENT, RUNNING
from fednode.store.tables.notes import BY_NODE, BY_RUN, PIECE, UNINDEXED, WAITING, share
from fednode.store.transaction import Tables, Transaction
from fednode.v1 import node_pb2 as pb

T = TypeVar("T")
Write = Callable[[Callable[[Transaction], None]], None]

# No lineage holds it.
_AFTER_RUN = "\t"
# A run's notes are split by where their nodes lie, so that one node's are found without the rest.
# This sorts after the name of every note.
_OF_NODES = "~"
_NODES_A_PART = 16
_A_LOOKUP = 500
# Rows in one transaction, for which commits wait.
_A_TURN = 200


class ErasureNote(NamedTuple):
    """One run's part of an erasure. The lists of places are shared, and it has their names."""

    # Each with how much of the log was searched for its own value.
    erased: list[tuple[ValuePlace, int]]
    copies: str
    # By the erased field's name, the copies that are the value and nothing more.
    # While one is left, the search can be repeated.
    whole: dict[str, str]


class ClosedCopy(NamedTuple):
    """A place that is not to leave."""

    place: ValuePlace
    # If given, only while a field of this name is withheld.
    with_name: str = ""


class _Unindexed(NamedTuple):
    erased: list[ValuePlace]
    copies: list[ValuePlace]
    whole: list[ValuePlace]


@dataclass
class KnownCopies:
    """What earlier erasures of a target's fields noted, less what has been erased since."""

    # Those of the target's fields that the notes are about.
    erased: list[ValuePlace] = field(default_factory=list)
    copies: dict[ValuePlace, None] = field(default_factory=dict)
    values: list[pb.Field] = field(default_factory=list)


def keep(
    tables: Tables,
    write: Write,
    name: str,
    erased: Mapping[ValuePlace, int],
    copies: Collection[ValuePlace],
    whole: Mapping[str, Collection[ValuePlace]],
) -> None:
    by_part: dict[str, list[tuple[ValuePlace, int]]] = defaultdict(list)
    for place, size in erased.items():
        part = _run_at(tables, place) + _AFTER_RUN + _part_of(place.holder)
        by_part[part].append((place, size))
    pieces: dict[str, str] = {}
    listed = _share(copies, pieces)
    values = {one: _share(places, pieces) for one, places in whole.items() if places}
    rows = {}
    for part, taken in by_part.items():
        own = {place.field: values[place.field] for place, _ in taken if place.field in values}
        rows[part + name] = _encode(ErasureNote(taken, listed, own))
    for sort, texts in ((PIECE, [*pieces.items()]), (BY_RUN, [*rows.items()])):
        for at in range(0, len(texts), _A_TURN):
            write(partial(_put, sort, dict(texts[at : at + _A_TURN])))


def _put(sort: str, rows: Mapping[str, str], transaction: Transaction) -> None:
    transaction.notes.put(sort, rows)


def close(write: Write, places: Sequence[ClosedCopy]) -> None:
    for at in range(0, len(places) or 1, _A_TURN):
        write(partial(_close, places[at : at + _A_TURN]))


def _close(places: Sequence[ClosedCopy], transaction: Transaction) -> None:
    """Those in spans that have entered the log since are filed under their nodes too."""
    notes = transaction.notes
    earlier = notes.starting(WAITING)
    now = _as_now(transaction, [*places, *(_decode(one, ClosedCopy) for one in earlier.values())])
    for holder in {one.place.holder for one in places}:
        if isinstance(holder, SpanPart):
            # A join would move the copy to a field that no note closes.
            transaction.held_spans.drop_source(holder.lineage, holder.span)
    texts = (_encode(one) for one in now if isinstance(one.place.holder, SpanPart))
    waiting = {hashlib.sha256(text.encode()).hexdigest()[:32]: text for text in texts}
    notes.remove(WAITING, earlier.keys() - waiting.keys())
    notes.put(WAITING, waiting)
    rows = {_key(digest): held for digest, held in _by_node(transaction, now).items()}
    for key, text in notes.get(BY_NODE, list(rows)).items():
        rows[key] |= _decode(text, set[tuple[str, str]])
    notes.put(BY_NODE, {key: _encode(sorted(held)) for key, held in rows.items()})


def index_old(transaction: Transaction) -> None:
    for name, text in transaction.notes.starting(UNINDEXED).items():
        erased, copies, whole = _decode(text, _Unindexed)
        values = {one.field: whole for one in erased}
        keep(
            transaction,
            lambda work: work(transaction),
            name,
            dict.fromkeys(erased, 0),
            copies,
            values,
        )
        _close([*map(ClosedCopy, copies)], transaction)
        transaction.notes.remove(UNINDEXED, [name])


def recall(
    tables: Tables, target: Ref | str, names: Sequence[str] | None, caller: Caller
) -> KnownCopies:
    subject = tables.find(target) if isinstance(target, Ref) else None
    notes = []
    if isinstance(target, str):
        notes = of_run(tables, target) + _starting(tables, f"{target}/")
    elif subject is not None:
        run = run_of(tables, subject.header) + _AFTER_RUN
        # A span's note stays where it is when the span enters the log.
        texts = tables.notes.between(BY_RUN, run, run + _OF_NODES).values()
        notes = [_decode(text, ErasureNote) for text in texts]
        notes += _starting(tables, run + _part_of(subject.position))
    recalled, lists = KnownCopies(), []
    whole: list[tuple[str, str]] = []
    for note in notes:
        named = [one for one, _ in note.erased if names is None or one.field in names]
        if subject is not None:
            named = [one for one in as_now(tables, named) if one.holder == subject.position]
        recalled.erased += named
        lists += [note.copies] if named else []
        whole += ((one.field, note.whole.get(one.field, "")) for one in named)
    recalled.copies = {
        copy: None
        for copy in _shared(tables, lists)
        if copy.where != FIELD or _open_at(tables, copy) != []
    }
    recalled.values = values_in(tables, whole, caller)
    return recalled


def of_run(tables: Tables, run: str) -> list[ErasureNote]:
    return _starting(tables, run + _AFTER_RUN)


def values_in(tables: Tables, whole: Iterable[tuple[str, str]], caller: Caller) -> list[pb.Field]:
    """Erased values, under the names that they had, from items of a note's `whole`.

    Only from what the caller may read: a search for any other would confirm a guess about it.
    """
    lists = defaultdict(set)
    for name, listed in whole:
        lists[name].add(listed)
    values = {}
    for name in lists:
        for copy in _shared(tables, sorted(lists[name])):
            if copy.where == FIELD and is_visible(tables, copy.holder, caller):
                for one in _open_at(tables, copy) or ():
                    one.name = name
                    values[name, one.encoding, one.value] = one
    return list(values.values())


class Remains:
    """What erasures left in some nodes. It reads only the rows of those that it is asked about."""

    def __init__(self, tables: Tables, withheld: Collection[str]) -> None:
        self._notes, self._names = tables.notes, {"", *withheld}
        # In this order, since an erasure may meanwhile move a place from each to the next.
        old = (_decode(one, _Unindexed) for one in self._notes.starting(UNINDEXED).values())
        loose = [ClosedCopy(copy) for note in old for copy in note.copies]
        loose += (_decode(one, ClosedCopy) for one in self._notes.starting(WAITING).values())
        self._is_indexed = self._notes.has(BY_NODE)
        # As `Withholding.remains` has it.
        self.found: dict[bytes, set[str]] = {}
        for digest, held in _by_node(tables, _as_now(tables, loose)).items():
            self._add(digest, held)

    def look_up(self, headers: Iterable[Header]) -> None:
        keys = (pair for header in headers for pair in _keys_of(header))
        while self._is_indexed and (some := list(islice(keys, _A_LOOKUP))):
            rows = self._notes.get(BY_NODE, list(dict(some)))
            for key, digest in some:
                if key in rows:
                    self._add(digest, _decode(rows[key], set[tuple[str, str]]))

    def _add(self, digest: bytes, held: Iterable[tuple[str, str]]) -> None:
        if names := {name for name, with_name in held if with_name in self._names}:
            self.found.setdefault(digest, set()).update(names)


def _by_node(tables: Tables, places: Sequence[ClosedCopy]) -> dict[bytes, set[tuple[str, str]]]:
    """A field goes by its body, which a refusal shares with a retry that may be yet to come."""
    by_position = defaultdict(list)
    for one in places:
        if isinstance(one.place.holder, int):
            by_position[one.place.holder].append(one)
    rows = defaultdict(set)
    for position, header in entries_at(tables, by_position):
        for place, with_name in by_position[position]:
            if place.where in (FIELD, OWN_EVENT, DAMAGED, HEADER):
                digest = header.ref.id if place.where == HEADER else header.core.body
                rows[digest].add((place.field, with_name))
            elif place.where == RUNNING:
                rows[_result_of(header.ref)].add(("", ""))
    return rows


def _keys_of(header: Header) -> Iterator[tuple[str, bytes]]:
    """Each row that could be about a node, and what of the node it would be about."""
    yield from ((_key(digest), digest) for digest in (header.ref.id, header.core.body))
    if (step := step_answered(header)) is not None:
        yield _key(_result_of(step)), header.core.body


def _result_of(step: Ref) -> bytes:
    """It stands for a body that is yet to come."""
    return hashlib.sha256(b"result of " + step.id).digest()


def _key(digest: bytes) -> str:
    return digest[-16:].hex()


def _as_now(tables: Tables, places: Iterable[ClosedCopy]) -> list[ClosedCopy]:
    return [ClosedCopy(now, name) for place, name in places for now in as_now(tables, [place])]


def _starting(tables: Tables, start: str) -> list[ErasureNote]:
    return [_decode(text, ErasureNote) for text in tables.notes.starting(BY_RUN, start).values()]


def _part_of(holder: Holder) -> str:
    return "" if isinstance(holder, SpanPart) else f"{_OF_NODES}{holder // _NODES_A_PART} "


def _run_at(tables: Tables, place: ValuePlace) -> str:
    if isinstance(place.holder, SpanPart):
        return place.holder.lineage
    return run_of(tables, entry_at(tables, place.holder).header)


def _share(places: Collection[ValuePlace], pieces: dict[str, str]) -> str:
    """By field first, so that the copies of one value lie together."""
    lines = {
        _encode(one): (one.field, one.where, one.holder if isinstance(one.holder, int) else 0)
        for one in places
    }
    return share(sorted(lines, key=lambda line: (lines[line], line)), pieces)


def _shared(tables: Tables, lists: Iterable[str]) -> Iterator[ValuePlace]:
    yield from as_now(tables, [_decode(line, ValuePlace) for line in tables.notes.shared(lists)])


def _encode(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _decode(text: str, sort: type[T]) -> T:
    try:
        return msgspec.json.decode(text, type=sort)
    except msgspec.DecodeError:
        raise Damaged("a stored note of an erasure's copies does not parse") from None


def _open_at(tables: Tables, place: ValuePlace) -> list[pb.Field] | None:
    """None if the body cannot be read."""
    holder = place.holder
    if isinstance(holder, SpanPart):
        proposals = tables.held_spans.still_waiting(holder.lineage, holder.span)
        fields = [one for part in proposals if part.key == holder.key for one in part.fields]
    else:
        try:
            fields = open_fields(tables.body(entry_at(tables, holder)))
        except Damaged:
            return None
    # A copy, so that it does not keep the whole body in memory.
    return [deepcopy(one) for one in fields if one.name == place.field]

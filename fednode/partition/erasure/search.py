"""Reading the whole partition for copies of some values. It keeps no index, and holds no writer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from google.protobuf.message import Message

from fednode.errors import Damaged
from fednode.graph import kinds
from fednode.graph.copies import Sought
from fednode.graph.names import DEFAULT_ZONE, is_reserved
from fednode.graph.values import decode_value
from fednode.partition.erasure.places import (
    DAMAGED,
    HEADER,
    KEY,
    Holder,
    Place,
    open_fields,
    places_of,
    waiting_under,
)
from fednode.store.nodes import Entry, chunks
from fednode.store.tables import Tables
from fednode.v1 import node_pb2 as pb

# The parts of a header in which a program's own text can stand, and those that lead to more.
_FREE_TEXT = frozenset(
    {"name", "actor", "zone", "labels", "clears", "scope", "field", "reason", "evidence"}
    | {"source", "destination"}
)
_WITH_FREE_TEXT = frozenset(
    {"refusal", "candidate", "failures", "delegation", "mutation", "zone_transition"}
    | {"verification"}
)
# A value that equals one of fednode's own words was not copied there.
_OWN_WORDS = kinds.ALL | {DEFAULT_ZONE, kinds.OBSERVED_LABEL}


class Search:
    def __init__(self, fields: Mapping[Place, pb.Field], more: Sequence[pb.Field]) -> None:
        """It seeks the values of both, and passes over the places of `fields`."""
        self._known = fields
        self._values = {(one.encoding, one.value): one for one in (*fields.values(), *more)}
        self._sought = Sought(map(decode_value, self._values.values()))
        self._size = self._foreign = 0
        self.found: dict[Place, None] = {}
        # The fields found that are one of the values, and nothing more.
        self.whole: set[Place] = set()

    def catch_up(self, tables: Tables) -> None:
        """Reads what has been stored since the last call."""
        if not self._sought:
            return
        # Spans come first, so one that enters the log meanwhile is read there.
        for holder, proposal in waiting_under(tables, tables.partition):
            fields = open_fields(proposal)
            self._note(*(Place(holder, name) for name in self._holding(holder, fields)))
            texts = [holder.lineage.removeprefix(tables.partition), proposal.name, proposal.actor]
            self._in_texts(holder, [*texts, *(one.name for one in fields)], holder.key)
        start, self._size = self._size, tables.nodes.size()
        for chunk in chunks(range(start, self._size)):
            keys = tables.nodes.keys(chunk)
            for entry, body in self._readable(tables, chunk):
                self._in_node(tables, entry, body, keys[entry.position])
        while page := tables.foreign.after(self._foreign):
            for entry in page:
                self._in_node(tables, entry, self._body(tables, entry), "")
            self._foreign = -page[-1].position

    def _readable(
        self, tables: Tables, positions: Sequence[int]
    ) -> Iterator[tuple[Entry, pb.Body | None]]:
        """Damage to one body must not bar every erasure."""
        done = 0
        try:
            while done < len(positions):
                page = tables.nodes.page(positions, done, lambda _header, _name: True)
                done += len(page)
                yield from page
        except Damaged:
            yield from (
                (entry, self._body(tables, entry))
                for entry in tables.nodes.entries(positions[done:])
            )

    def _body(self, tables: Tables, entry: Entry) -> pb.Body | None:
        try:
            return tables.body(entry)
        except Damaged:
            self._note(Place(entry.position, where=DAMAGED))
            return None

    def _in_node(self, tables: Tables, entry: Entry, body: pb.Body | None, key: str) -> None:
        core = entry.header.core
        # An erasure repeats only what its subject's header says.
        if core.kind == kinds.ERASURE:
            return
        for name in self._holding(entry.position, open_fields(body)):
            self._note(*places_of(tables, entry, name))
        texts = list(_free_text(core))
        if not is_reserved(core.lineage):
            texts.append(core.lineage.removeprefix(core.partition))
            texts += () if body is None else (one.name for one in body.fields)
        self._in_texts(entry.position, texts, key)

    def _holding(self, holder: Holder, fields: list[pb.Field]) -> list[str]:
        names = []
        for one in fields:
            place = Place(holder, one.name)
            if place not in self._known and self._sought.held_by(one):
                names.append(one.name)
                if (one.encoding, one.value) in self._values:
                    self.whole.add(place)
        return names

    def _in_texts(self, holder: Holder, texts: list[str], key: str) -> None:
        if self._sought.in_text("\0".join(one for one in texts if one not in _OWN_WORDS)):
            self._note(Place(holder, where=HEADER))
        if self._sought.in_text(key):
            self._note(Place(holder, where=KEY))

    def _note(self, *places: Place) -> None:
        self.found.update(dict.fromkeys(places))


def _free_text(message: Message) -> Iterator[str]:
    for part, value in message.ListFields():
        if part.name in _FREE_TEXT:
            yield from value if part.is_repeated else [value]
        elif part.name in _WITH_FREE_TEXT:
            for inner in value if part.is_repeated else [value]:
                yield from _free_text(inner)

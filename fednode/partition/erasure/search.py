"""Reading the whole partition for copies of some values. It keeps no index, and holds no writer."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial

from google.protobuf.message import Message

from fednode.admission.policy_fields import SOURCE, PolicyFields
from fednode.errors import Damaged
from fednode.graph import kinds
from fednode.graph.fields.copies import Sought, SoughtByName, numbers_in
from fednode.graph.fields.excerpts import Excerpts
from fednode.graph.fields.values import decode_value, without_mark
from fednode.graph.names import DEFAULT_ZONE, is_reserved
from fednode.graph.validate import MAX_COUNT
from fednode.partition.erasure.known_copies import ClosedCopy
from fednode.partition.erasure.places import (
    Holder,
    ValuePlace,
    open_fields,
    places_of,
    run_of,
    runs_at,
    waiting_under,
)
from fednode.partition.erasure.short_values import ShortValues
from fednode.proof.redaction.withholding import is_rule
from fednode.rpc.api_values import DAMAGED, HEADER, KEY
from fednode.store.tables.nodes import Filter, NodeEntry, chunks
from fednode.store.transaction import Tables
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
    def __init__(
        self,
        tables: Tables,
        fields: Mapping[ValuePlace, pb.Field],
        more: Sequence[pb.Field],
        *,
        in_inner_runs: bool,
    ) -> None:
        """It seeks the values of both, and passes over the places of `fields`."""
        self._known = fields
        # The names of the fields that had each value.
        self._names: dict[tuple[int, bytes], set[str]] = defaultdict(set)
        numbers: dict[str, list[object]] = defaultdict(list)
        values = {}
        for one in (*fields.values(), *more):
            key = one.encoding, one.value
            if key not in values:
                values[key] = decode_value(one)
            if one.name not in self._names[key]:
                self._names[key].add(one.name)
                numbers[one.name] += numbers_in(values[key])
        self._short = ShortValues(in_inner_runs=in_inner_runs)
        runs = runs_at(tables, {place.holder for place in fields})
        named = [(name, values[key]) for key, names in self._names.items() for name in names]
        self._by_name = SoughtByName(named, set(runs.values()))
        # A provider's id leads to the fields that repeat its call. A key has only the id itself.
        self._for_keys = cache(partial(SoughtByName, named, set(runs.values()), with_ids=False))
        self._sought = self._by_name.all
        self._excerpts = Excerpts()
        for place, one in fields.items():
            self._excerpts.add(runs[place.holder], one)
            self._short.add(runs[place.holder], one.name, values[one.encoding, one.value])
        self._numbers = {name: sought for name in numbers if (sought := Sought(numbers[name]))}
        self._any_number = Sought(number for some in numbers.values() for number in some)
        self._size = self._foreign = 0
        self.found: dict[ValuePlace, None] = {}
        # By the erased field's name, the fields found that are its value and nothing more.
        self.whole: dict[str, set[ValuePlace]] = defaultdict(set)
        # A number inside a longer one is no copy to erase, but withholding its field closes it.
        self.in_digits: list[ClosedCopy] = []
        # By a policy's position, the names whose values stand in what an auditor needs of it.
        self.in_policies: dict[int, set[str]] = defaultdict(set)

    @property
    def size(self) -> int:
        """How much of the log holds no other copy."""
        return self._size if self._sought else MAX_COUNT

    def catch_up(self, tables: Tables) -> None:
        """Reads what has been stored since the last call."""
        if not (self._sought or self._short.by_run):
            return
        # Spans come first, so one that enters the log meanwhile is read there.
        for holder, proposal in waiting_under(tables, tables.partition):
            fields = open_fields(proposal)
            names = self._holding(holder, holder.lineage, fields, observed=True)
            self._note(*(ValuePlace(holder, name) for name in names))
            texts = [holder.lineage.removeprefix(tables.partition), proposal.name, proposal.actor]
            self._in_texts(holder, [*texts, *(one.name for one in fields)], holder.key)
        start, self._size = self._size, tables.nodes.size()
        for chunk in chunks(self._to_read(tables, start)):
            keys = tables.nodes.keys(chunk)
            for entry, body in self._readable(tables, chunk):
                self._in_node(tables, entry, body, keys[entry.position])
                # Python would keep a committing thread waiting 5 ms each time that it woke.
                time.sleep(0)
        while page := tables.foreign.after(self._foreign):
            for entry in page:
                if self._sought or any(self._short.sources(run_of(tables, entry.header))):
                    self._in_node(tables, entry, self._body(tables, entry), "")
            self._foreign = -page[-1].position

    def _to_read(self, tables: Tables, start: int) -> Sequence[int]:
        if self._sought:
            return range(start, self._size)
        runs = (tables.nodes.matching(Filter(self._size, run)) for run in self._short.by_run)
        return sorted({position for run in runs for position in run if position >= start})

    def _readable(
        self, tables: Tables, positions: Sequence[int]
    ) -> Iterator[tuple[NodeEntry, pb.Body | None]]:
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

    def _body(self, tables: Tables, entry: NodeEntry) -> pb.Body | None:
        try:
            return tables.body(entry)
        except Damaged:
            self._note(ValuePlace(entry.position, where=DAMAGED))
            return None

    def _in_node(self, tables: Tables, entry: NodeEntry, body: pb.Body | None, key: str) -> None:
        core = entry.header.core
        # An erasure repeats only what its subject's header says.
        if core.kind == kinds.ERASURE:
            return
        run = run_of(tables, entry.header)
        fields, observed = open_fields(body), kinds.OBSERVED_LABEL in core.labels
        for name in self._holding(entry.position, run, fields, core.kind, observed=observed):
            self._note(*places_of(tables, entry, name))
        if core.kind == kinds.POLICY:
            self._in_policy(entry.position, body)
        texts = list(_free_text(core))
        if not is_reserved(core.lineage):
            texts.append(core.lineage.removeprefix(core.partition))
            texts += () if body is None else (one.name for one in without_mark(body.fields))
        self._in_texts(entry.position, texts, key)

    def _in_policy(self, position: int, body: pb.Body | None) -> None:
        has_parts = PolicyFields(body).has_parts
        for one in open_fields(body):
            if (one.name != SOURCE or not has_parts) and (names := self._by_name.names_in(one)):
                self.in_policies[position].update(names)

    def _holding(
        self, holder: Holder, run: str, fields: list[pb.Field], kind: str = "", *, observed: bool
    ) -> list[str]:
        names = []
        for one in fields:
            place = ValuePlace(holder, one.name)
            if place in self._known:
                continue
            if self._sought.held_by(one, is_rule=is_rule(kind, one.name)):
                names.append(one.name)
                for name in self._names.get((one.encoding, one.value), ()):
                    self.whole[name].add(place)
            elif self._short.held_by(run, one) or (observed and self._excerpts.held_by(run, one)):
                names.append(one.name)
            elif self._any_number.held_by(one, in_digits=True) and not is_rule(kind, one.name):
                self.in_digits += (
                    ClosedCopy(place, name)
                    for name, numbers in self._numbers.items()
                    if numbers.held_by(one, in_digits=True)
                )
        return names

    def _in_texts(self, holder: Holder, texts: list[str], key: str) -> None:
        """Such a place is no field, so it bears the name of one whose value it has."""
        header = "\0".join(one for one in texts if one not in _OWN_WORDS)
        if names := self._by_name.names_in_text(header):
            self._note(ValuePlace(holder, names[0], HEADER))
        if self._sought.in_text(key) and (names := self._for_keys().names_in_text(key)):
            self._note(ValuePlace(holder, names[0], KEY))

    def _note(self, *places: ValuePlace) -> None:
        self.found.update(dict.fromkeys(places))


def _free_text(message: Message) -> Iterator[str]:
    for part, value in message.ListFields():
        if part.name in _FREE_TEXT:
            yield from value if part.is_repeated else [value]
        elif part.name in _WITH_FREE_TEXT:
            for inner in value if part.is_repeated else [value]:
                yield from _free_text(inner)

"""What withholding a name keeps back: that field, and every other field that holds its value."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping

from fednode.admission.case import PREDICATE_FIELD
from fednode.admission.policy_fields import SOURCE
from fednode.errors import InvalidInput
from fednode.graph import kinds
from fednode.graph.body import only
from fednode.graph.fields.copies import SoughtByName
from fednode.graph.fields.excerpts import Excerpts
from fednode.graph.fields.keyed_values import Keyed
from fednode.graph.fields.values import decode_value, without_mark
from fednode.graph.header import Header
from fednode.graph.node import MESSAGES, OF_A_CALL, is_from_messages
from fednode.graph.tallies import tallies_of
from fednode.text import near_miss
from fednode.v1 import node_pb2 as pb

POLICY_TEXT = "a policy's text"
# Before a name, these say which is meant, where a total and a field have the same.
TOTAL, FIELD = "total:", "field:"


def is_rule(kind: str, name: str) -> bool:
    """Its numbers are limits, so an amount of 100000 is no part of its 1000000."""
    return kind in (kinds.POLICY, kinds.BINDING) or name == PREDICATE_FIELD


def as_withheld(sums: Mapping[str, pb.Field], names: Collection[str]) -> pb.Body:
    """Those of a node's sums that the names withhold, so that their copies are sought."""
    return pb.Body(
        fields=[
            pb.Field(name=name, value=sum.value)
            for total, sum in sums.items()
            for name in (total, TOTAL + total)
            if name in names
        ]
    )


class Withholding:
    """`nodes` are all those from which a value could have been copied. They are read once.

    The sums of a withheld total are among them, each as a field under the name that withholds it.
    """

    def __init__(self, names: Collection[str], nodes: Iterable[tuple[Header, pb.Body]]) -> None:
        self.names = frozenset(names)
        self._keyed = Keyed(names)
        self._met: set[str] = set()
        # The names of which a field was closed already, so that its value cannot be sought.
        self.unsought: set[str] = set()
        # What holds an erased value. By a body's commitment, the names of its fields, of which an
        # empty one stands for all. A node's id is here if its header does.
        self.remains: Mapping[bytes, Collection[str]] = {}
        self._runs: set[str] = set()
        self._excerpts = Excerpts()
        self._by_name = SoughtByName(self._values(nodes) if names else (), self._runs)
        self._sought = self._by_name.all
        # The names of the other fields that were closed, and the nodes whose headers tell.
        self.copies: set[str] = set()
        self.in_headers: list[str] = []
        self.in_headers_from: set[str] = set()

    def check_names(self, remedy: str = "") -> None:
        """A misspelt name would let the real field leave."""
        if unmatched := self.names - self._met:
            name = min(unmatched)
            raise InvalidInput(
                f"no field is named {name!r:.200}, so withholding it would keep nothing back",
                remedy=f"{near_miss(name, self._met) or 'Check its spelling.'} {remedy}".strip(),
            )

    def applied(self, header: Header, body: pb.Body) -> pb.Body:
        if not self.names and header.core.body not in self.remains:
            return body
        closing = {field.name for field in without_mark(body.fields) if self.closes(header, field)}
        return only(body, header.ref, lambda name: name not in closing)

    def closes(self, header: Header, field: pb.Field) -> bool:
        if field.commitment:
            return False
        is_policy = header.core.kind == kinds.POLICY
        if field.name in self.names or (is_policy and SOURCE in self.names):
            return True
        remains = self.remains.get(header.core.body, ())
        in_rule = is_rule(header.core.kind, field.name)
        if (
            field.name in remains
            or "" in remains
            or (MESSAGES in self.names and is_from_messages(header) and field.name in OF_A_CALL)
            or self._sought.held_by(field, in_digits=not in_rule, is_rule=in_rule)
            or any(True for _ in self._nested(header, field))
            or self._excerpts.held_by(header.core.lineage, field)
        ):
            self.copies.add(self._policy_text(field) if is_policy else field.name)
            return True
        return False

    def note_header(self, header: Header, body: pb.Body | None) -> None:
        """`body` is as it leaves. The names of its fields cannot be closed either."""
        tells = header.ref.id in self.remains
        if self._sought:
            names = () if body is None else (field.name for field in without_mark(body.fields))
            text = "\0".join((header.core_bytes.decode(errors="replace"), *names))
            sources = self._by_name.names_in_text(text, in_digits=True)
            self.in_headers_from.update(sources)
            tells |= bool(sources)
        if tells:
            self.in_headers.append(str(header.ref))

    def _policy_text(self, field: pb.Field) -> str:
        names = " and ".join(self._by_name.names_in(field))
        return f"{POLICY_TEXT} (it has {f'the value of {names}' if names else 'an erased value'})"

    def _values(self, nodes: Iterable[tuple[Header, pb.Body]]) -> Iterator[tuple[str, object]]:
        for header, body in nodes:
            if header.core.kind == kinds.POLICY:
                self._met.add(SOURCE)
                self._meet_totals(header.core.policy.totals)
                continue
            self._runs.add(header.core.lineage)
            self._meet_totals(tally.total for tally in tallies_of(header.core))
            for field in without_mark(body.fields):
                self._met.add(field.name)
                if field.name not in self.names:
                    yield from self._nested(header, field)
                elif field.commitment:
                    self.unsought.add(field.name)
                else:
                    if kinds.OBSERVED_LABEL in header.core.labels:
                        self._excerpts.add(header.core.lineage, field)
                    yield field.name, decode_value(field)

    def _meet_totals(self, totals: Iterable[pb.Total]) -> None:
        self._met.update(prefix + total.name for total in totals for prefix in ("", TOTAL))

    def _nested(self, header: Header, field: pb.Field) -> Iterator[tuple[str, object]]:
        """A tool's arguments are often one field, with the named value under a key inside it."""
        if not is_rule(header.core.kind, field.name):
            for name, value in self._keyed.within(field):
                self._met.add(name)
                yield name, value

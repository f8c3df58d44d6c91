"""What withholding a name keeps back: that field, and every other field that holds its value."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Iterator

from fednode.admission.policy_fields import SOURCE
from fednode.admission.spelling import near_miss
from fednode.errors import InvalidInput
from fednode.graph import kinds
from fednode.graph.body import only
from fednode.graph.copies import Sought
from fednode.graph.header import Header
from fednode.graph.values import JSON, decode_value
from fednode.v1 import node_pb2 as pb

POLICY_TEXT = "a policy's text"

_RULES = (kinds.POLICY, kinds.BINDING)


class Withholding:
    """`nodes` are all those from which a value could have been copied. They are read once."""

    def __init__(self, names: Collection[str], nodes: Iterable[tuple[Header, pb.Body]]) -> None:
        self._names = frozenset(names)
        # As a key reads inside JSON, with and without its letters escaped.
        self._keys = {
            json.dumps(name, ensure_ascii=escaped).encode()
            for name in names
            for escaped in (False, True)
        }
        self._met: set[str] = set()
        self._sought = Sought(self._values(nodes) if names else ())
        # The names of the other fields that were closed, and the nodes whose headers tell.
        self.copies: set[str] = set()
        self.in_headers: list[str] = []

    def check_names(self, remedy: str = "") -> None:
        """A misspelt name would let the real field leave."""
        if unmatched := self._names - self._met:
            name = min(unmatched)
            raise InvalidInput(
                f"no field is named {name!r:.200}, so withholding it would keep nothing back",
                remedy=f"{near_miss(name, self._met) or 'Check its spelling.'} {remedy}".strip(),
            )

    def applied(self, header: Header, body: pb.Body) -> pb.Body:
        if not self._names:
            return body
        closing = {field.name for field in body.fields if self._closes(header, field)}
        return only(body, header.ref, lambda name: name not in closing)

    def _closes(self, header: Header, field: pb.Field) -> bool:
        if field.commitment:
            return False
        is_policy = header.core.kind == kinds.POLICY
        if field.name in self._names or (is_policy and SOURCE in self._names):
            return True
        if self._sought.held_by(field) or any(True for _ in self._nested(header, field)):
            self.copies.add(POLICY_TEXT if is_policy else field.name)
            return True
        return False

    def note_header(self, header: Header) -> None:
        if self._sought and self._sought.in_text(header.core_bytes.decode(errors="replace")):
            self.in_headers.append(str(header.ref))

    def _values(self, nodes: Iterable[tuple[Header, pb.Body]]) -> Iterator[object]:
        for header, body in nodes:
            if header.core.kind == kinds.POLICY:
                self._met.add(SOURCE)
                continue
            for field in body.fields:
                self._met.add(field.name)
                if field.name in self._names and not field.commitment:
                    yield decode_value(field)
                else:
                    yield from self._nested(header, field)

    def _nested(self, header: Header, field: pb.Field) -> Iterator[object]:
        """A tool's arguments are often one field, with the named value under a key inside it."""
        if field.commitment or field.encoding != JSON or header.core.kind in _RULES:
            return
        stored = field.value
        pending = [decode_value(field)] if any(key in stored for key in self._keys) else []
        while pending:
            value = pending.pop()
            if isinstance(value, dict):
                named = self._names & value.keys()
                self._met |= named
                yield from (value[name] for name in named)
                pending += value.values()
            elif isinstance(value, list):
                pending += value

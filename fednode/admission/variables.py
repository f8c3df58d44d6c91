"""What a predicate sees. Each is given only what it can read."""

from __future__ import annotations

from contextlib import suppress
from decimal import Decimal
from functools import cached_property
from typing import Any

from fednode.admission.case import Case
from fednode.admission.engines.base import Reads
from fednode.admission.engines.header_views import (
    ENVELOPE_KEYS,
    NODE_KEYS,
    PARENT_KEYS,
    LazyMapping,
)
from fednode.admission.missing_inputs import ClosedValue, Needs, Unavailable, not_open
from fednode.admission.state import STATE
from fednode.graph import kinds
from fednode.graph.body import field_named
from fednode.graph.envelope import envelope_of, labels_reaching
from fednode.graph.fields.json_forms import FromDigits
from fednode.graph.fields.values import (
    FRAMEWORK_FIELD,
    RESERVED_PREFIX,
    VALUE_FIELD,
    check_affordable,
    decode_value,
)
from fednode.graph.header import Header
from fednode.graph.names import qualify
from fednode.v1 import node_pb2 as pb


class Variables:
    def __init__(self, case: Case) -> None:
        self._case = case
        self._decoded: dict[str, Any] = {}
        self.has_read_decimal = False

    def read_by(self, reads: Reads, *, approved: bool) -> dict[str, object]:
        variables: dict[str, object] = {}
        for name in reads.variables:
            if name == "approved":
                variables[name] = approved
            elif name in ("totals", "approver"):
                # The judge gives them, to the expressions that may read them.
                variables[name] = {}
            elif name == "fields":
                variables[name] = self._fields(reads.fields)
            elif name == "state":
                variables[name] = self._state(reads.state)
            else:
                variables[name] = getattr(self, name)
        return variables

    @property
    def node(self) -> LazyMapping[pb.Core]:
        return LazyMapping(NODE_KEYS, self._case.core)

    @property
    def tool_call(self) -> bool:
        if self._case.core.kind != kinds.TOOL:
            return False
        if self._case.body is None:
            raise Unavailable("its fields are withheld")
        return field_named(self._case.body, FRAMEWORK_FIELD) is None

    @cached_property
    def parents(self) -> list[LazyMapping[Header]]:
        if self._case.claim is not None:
            raise Unavailable("a parent that a rule reads is absent", Needs.PARENT_READ)
        return [LazyMapping(PARENT_KEYS, parent) for parent in self._case.parents]

    @cached_property
    def envelope(self) -> LazyMapping[pb.Envelope]:
        case = self._case
        if case.claim is None:
            return LazyMapping(ENVELOPE_KEYS, envelope_of(case.core, b"", case.parents))
        if case.claim.core.kind == kinds.REFUSAL:
            raise Unavailable("a parent is absent", Needs.PARENT)
        return LazyMapping(ENVELOPE_KEYS, case.claim.envelope)

    @cached_property
    def labels(self) -> list[str]:
        """Taken before the step clears any, so that a step cannot clear its own way."""
        core, claim = self._case.core, self._case.claim
        own = qualify(core.partition, "")
        reaching = labels_reaching(core, self._case.parents)
        if claim is not None:
            reaching.update(claim.envelope.labels)
            if not reaching.issuperset(own + label for label in claim.core.clears):
                raise Unavailable("a parent whose labels it clears is absent", Needs.PARENT_READ)
        return sorted(label.removeprefix(own) for label in reaching if label.startswith(own))

    def _fields(self, names: frozenset[str] | None) -> dict[str, Any]:
        if self._case.body is None:
            raise Unavailable("its fields are withheld")
        values, unread = {}, []
        for field in self._case.body.fields[:]:
            name = field.name
            if (names is None or name in names) and not name.startswith(RESERVED_PREFIX):
                values[name] = self._decoded.get(name)
                if name not in self._decoded:
                    unread.append(field)
        # Decoding checks each alone.
        if len(unread) > 1:
            check_affordable(unread)
        for field in unread:
            values[field.name] = self._decoded[field.name] = open_value(field, self._decimal)
        return values

    def _decimal(self, digits: str) -> Decimal:
        self.has_read_decimal = True
        return Decimal(digits)

    def _state(self, names: frozenset[str] | None) -> dict[str, Any]:
        case = self._case
        fields = {}
        for name in sorted(case.facts.state_names() if names is None else names):
            if mutation := case.cite(STATE, name):
                field = None
                with suppress(Unavailable):
                    field = field_named(case.facts.body(mutation.ref), VALUE_FIELD)
                if field is None or field.commitment:
                    raise not_open(ClosedValue(name, is_governed=True))
                fields[name] = field
        check_affordable(fields.values())
        return {name: decode_value(field, self._decimal) for name, field in fields.items()}


def open_value(field: pb.Field, decimal: FromDigits = float) -> Any:
    if field.commitment:
        raise not_open(ClosedValue(field.name))
    return decode_value(field, decimal)

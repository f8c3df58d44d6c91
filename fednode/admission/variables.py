"""What a predicate sees. Each is given only what it can read."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from fednode.admission.case import STATE, VALUE_FIELD, Case, Unavailable
from fednode.admission.engine import Reads
from fednode.graph import kinds
from fednode.graph.body import field_named
from fednode.graph.envelope import envelope_of, labels_reaching
from fednode.graph.header import Header, parents_of, under_of
from fednode.graph.names import qualify
from fednode.graph.node import record_view
from fednode.graph.times import format_time
from fednode.graph.values import RESERVED_PREFIX, decode_value
from fednode.v1 import node_pb2 as pb


class Variables:
    def __init__(self, case: Case) -> None:
        self._case = case

    def read_by(self, reads: Reads, *, approved: bool) -> dict[str, object]:
        variables: dict[str, object] = {}
        for name in reads.variables:
            if name == "approved":
                variables[name] = approved
            elif name == "fields":
                variables[name] = self._fields(reads.fields)
            elif name == "state":
                variables[name] = self._state(reads.state)
            else:
                variables[name] = getattr(self, name)
        return variables

    @cached_property
    def node(self) -> dict[str, Any]:
        return _core_view(self._case.core)

    @cached_property
    def parents(self) -> list[dict[str, Any]]:
        return [_parent_view(parent) for parent in self._case.parents]

    @cached_property
    def envelope(self) -> dict[str, Any]:
        # A step's own history covers its decision, which is not made yet.
        view = _envelope_view(envelope_of(self._case.core, b"", self._case.parents))
        del view["history"]
        return view

    @cached_property
    def labels(self) -> list[str]:
        """Taken before the step clears any, so that a step cannot clear its own way."""
        own = qualify(self._case.core.partition, "")
        reaching = labels_reaching(self._case.core, self._case.parents)
        return sorted(label.removeprefix(own) for label in reaching if label.startswith(own))

    def _fields(self, names: frozenset[str] | None) -> dict[str, Any]:
        if self._case.body is None:
            raise Unavailable("its fields are withheld")
        return {
            field.name: open_value(field)
            for field in self._case.body.fields
            if (names is None or field.name in names) and not field.name.startswith(RESERVED_PREFIX)
        }

    def _state(self, names: frozenset[str] | None) -> dict[str, Any]:
        case = self._case
        state = {}
        for name in sorted(case.facts.state_names() if names is None else names):
            if mutation := case.cite(STATE, name):
                field = field_named(case.facts.body(mutation.ref), VALUE_FIELD)
                if field is None or field.commitment:
                    raise Unavailable(f"the value of the governed field {name!r} is not open")
                state[name] = decode_value(field)
        return state


def open_value(field: pb.Field) -> Any:
    if field.commitment:
        raise Unavailable(f"the field {field.name!r} is not open")
    return decode_value(field)


def _core_view(core: pb.Core) -> dict[str, Any]:
    under = under_of(core)
    return {
        "partition": core.partition,
        "lineage": core.lineage,
        "seq": core.seq,
        "kind": core.kind,
        "name": core.name,
        "actor": core.actor,
        "zone": core.zone,
        "time": format_time(core.time),
        "parents": [str(parent) for parent in parents_of(core)],
        "audience": list(core.audience),
        "under": "" if under is None else str(under),
        "labels": list(core.labels),
        "clears": list(core.clears),
        "record": record_view(core),
    }


def _parent_view(parent: Header) -> dict[str, Any]:
    core = parent.core
    view = _core_view(core)
    view.update(ref=str(parent.ref), envelope=_envelope_view(parent.envelope), outcome="")
    if core.kind == kinds.OUTCOME:
        outcome = core.outcome
        view.update(
            kind=outcome.step_kind, name=outcome.step_name or core.name, outcome=outcome.status
        )
    return view


def _envelope_view(envelope: pb.Envelope) -> dict[str, Any]:
    return {
        "depth": envelope.depth,
        "zones": list(envelope.zones),
        "partitions": list(envelope.partitions),
        "labels": list(envelope.labels),
        "history": envelope.history.hex(),
    }

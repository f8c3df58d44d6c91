"""Headers as predicates see them. A key is computed only when it is read."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, TypeVar

from fednode.admission.missing_inputs import UNDATED, Unavailable
from fednode.graph import kinds
from fednode.graph.header import Header, parents_of, under_of
from fednode.graph.node import record_view
from fednode.graph.times import format_time
from fednode.v1 import node_pb2 as pb

T = TypeVar("T")
Keys = Mapping[str, Callable[[T], Any]]


class LazyMapping(Mapping[str, Any], Generic[T]):
    __slots__ = ("_keys", "_subject")

    def __init__(self, keys: Keys[T], subject: T) -> None:
        self._keys = keys
        self._subject = subject

    def __getitem__(self, key: str) -> Any:
        return self._keys[key](self._subject)

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def _time(core: pb.Core) -> str:
    # An audit gives an observed step the time at which it began, or none.
    if core.observed and not core.time:
        raise Unavailable(UNDATED)
    return format_time(core.time)


NODE_KEYS: Keys[pb.Core] = {
    "partition": lambda core: core.partition,
    "lineage": lambda core: core.lineage,
    "seq": lambda core: core.seq,
    "kind": lambda core: core.kind,
    "name": lambda core: core.name,
    "actor": lambda core: core.actor,
    "zone": lambda core: core.zone,
    "time": _time,
    "parents": lambda core: [str(parent) for parent in parents_of(core)],
    "audience": lambda core: list(core.audience),
    "under": lambda core: str(under_of(core) or ""),
    "labels": lambda core: list(core.labels),
    "clears": lambda core: list(core.clears),
    "record": record_view,
}

# A step's own history covers its decision, which is not made yet.
ENVELOPE_KEYS: Keys[pb.Envelope] = {
    "depth": lambda envelope: envelope.depth,
    "zones": lambda envelope: list(envelope.zones),
    "partitions": lambda envelope: list(envelope.partitions),
    "labels": lambda envelope: list(envelope.labels),
}

PARENT_ENVELOPE_KEYS: Keys[pb.Envelope] = {
    **ENVELOPE_KEYS,
    "history": lambda envelope: envelope.history.hex(),
}


def _of_core(read: Callable[[pb.Core], Any]) -> Callable[[Header], Any]:
    return lambda parent: read(parent.core)


def _step_kind(core: pb.Core) -> str:
    return core.outcome.step_kind if core.kind == kinds.OUTCOME else core.kind


# An outcome is folded onto its step.
PARENT_KEYS: Keys[Header] = {
    **{key: _of_core(read) for key, read in NODE_KEYS.items()},
    "kind": _of_core(_step_kind),
    "name": lambda parent: parent.core.outcome.step_name or parent.core.name,
    "outcome": lambda parent: parent.core.outcome.status,
    "ref": lambda parent: str(parent.ref),
    "envelope": lambda parent: LazyMapping(PARENT_ENVELOPE_KEYS, parent.envelope),
}

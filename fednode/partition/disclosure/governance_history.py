"""Opening a node's history digest, which shows its governance events and nothing between them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from fednode.graph import hashing
from fednode.graph.envelope import is_governance_event
from fednode.graph.hashing import algorithm_of
from fednode.graph.header import Header
from fednode.graph.refs import Ref
from fednode.partition.query import held
from fednode.store.tables.nodes import NodeEntry
from fednode.store.transaction import Tables
from fednode.v1 import bundle_pb2 as bundle


@dataclass
class Opened:
    # By the digest that each opens.
    records: dict[bytes, bundle.History] = field(default_factory=dict)
    events: set[int] = field(default_factory=set)
    # Foreign parents whose digests only their owners can open.
    elsewhere: list[Ref] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.records or self.elsewhere)


def open_histories(
    tables: Tables,
    starts: Iterable[NodeEntry],
    within: Callable[[Header], bool],
    granted: Callable[[NodeEntry], bool],
) -> Opened:
    """A digest stays closed where the walk leaves `within`, or meets an event not granted."""
    opened = Opened()
    foreign: dict[bytes, Ref] = {}
    pending = list(starts)
    met = {entry.position for entry in pending}
    while pending:
        entry = pending.pop()
        header = entry.header
        digest = header.envelope.history
        if entry.position < 0:
            foreign.setdefault(digest, header.ref)
            continue
        is_event, is_granted = is_governance_event(header.core), granted(entry)
        if not within(header) or (is_event and not is_granted):
            continue
        parents = [held(tables, ref) for ref in header.parents]
        inherited = {parent.header.envelope.history for parent in parents} - {b""}
        if is_event or len(inherited) > 1:
            algorithm = algorithm_of(header.ref.id)
            event = algorithm.digest(hashing.CORE + header.core_bytes) if is_event else b""
            opened.records[digest] = bundle.History(
                algorithm=algorithm.name, inherited=sorted(inherited), event=event
            )
        if is_event:
            opened.events.add(entry.position)
        for parent in parents:
            # A foreign parent is named to the auditor, which only a granted child may do.
            follows = is_granted or parent.position >= 0
            if follows and parent.header.envelope.history and parent.position not in met:
                met.add(parent.position)
                pending.append(parent)
    opened.elsewhere = sorted(
        ref for digest, ref in foreign.items() if digest not in opened.records
    )
    return opened

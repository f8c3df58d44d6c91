"""The writer's part of an erasure: taking fields out, and recording that."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from fednode.graph import kinds
from fednode.graph.body import body_commitment, salt_fields, withholding
from fednode.graph.envelope import seal
from fednode.graph.hashing import algorithm_of
from fednode.graph.shape import VERSION
from fednode.partition.erasure import ERASED_WHILE_HELD
from fednode.partition.erasure.places import (
    Holder,
    Place,
    Waiting,
    entry_at,
    followed,
    open_fields,
    run_of,
)
from fednode.partition.events import Events
from fednode.partition.marks import ERASED, WAITING
from fednode.store.nodes import Entry
from fednode.store.schema import UNSCRUBBED
from fednode.store.tables import Transaction
from fednode.v1 import node_pb2 as pb


def destroy(
    transaction: Transaction, events: Events, actor: str, places: Iterable[Place]
) -> list[Entry]:
    """Returns the erasure nodes, one for each node that lost a field."""
    by_holder: dict[Holder | None, set[str]] = defaultdict(set)
    for place in places:
        by_holder[followed(transaction, place.holder)].add(place.field)
    records = []
    for holder, names in by_holder.items():
        if isinstance(holder, Waiting):
            _strip(transaction, holder, names)
        elif holder is not None:
            entry = entry_at(transaction, holder)
            if taken := _close(transaction, entry, names):
                records.append(_record(transaction, events, actor, entry, taken))
    return records


def _close(transaction: Transaction, entry: Entry, names: set[str]) -> set[str]:
    body = transaction.body(entry)
    taken = names & {one.name for one in open_fields(body)}
    if body is not None and taken:
        algorithm = algorithm_of(entry.header.core.body)
        transaction.replace_body(entry, withholding(body, algorithm, lambda one: one not in taken))
        transaction.unmark(WAITING, entry.header.ref.id.hex())
    return taken


def _record(
    transaction: Transaction, events: Events, actor: str, entry: Entry, names: set[str]
) -> Entry:
    header = entry.header
    empty = salt_fields((), events.algorithm, events.random)
    lineage = run_of(transaction, header)
    link = header.ref.link(transaction.partition)
    link.takes.extend(sorted(names))
    core = pb.Core(
        version=VERSION,
        partition=transaction.partition,
        lineage=lineage,
        seq=transaction.next_seq(lineage),
        kind=kinds.ERASURE,
        name=kinds.ERASURE,
        actor=actor,
        zone=header.core.zone if entry.position >= 0 else "",
        time=events.clock(),
        parents=[link],
        body=body_commitment(empty, events.algorithm),
    )
    record = transaction.append(seal(core, [header]), empty, [entry])
    transaction.mark(ERASED, "", record)
    return record


def _strip(transaction: Transaction, waiting: Waiting, names: set[str]) -> None:
    span = transaction.held_spans.get(waiting.lineage, waiting.span)
    if span is None:
        return
    pair = transaction.held_spans.proposals(span)
    for proposal in pair.proposals:
        for index in reversed(range(len(proposal.fields))):
            if proposal.key == waiting.key and proposal.fields[index].name in names:
                del proposal.fields[index]
    pair.proposals[0].labels[:] = sorted({*pair.proposals[0].labels, ERASED_WHILE_HELD})
    transaction.held_spans.put(span, pair)
    transaction.meta.set(UNSCRUBBED, "yes")

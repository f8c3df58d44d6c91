"""The writer's part of an erasure: taking fields out, and recording that."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fednode.graph import kinds
from fednode.graph.body import salt_fields, withholding
from fednode.graph.commitments import body_commitment
from fednode.graph.envelope import seal
from fednode.graph.hashing import algorithm_of
from fednode.graph.validate import VERSION
from fednode.partition.commit.indexing import ERASED, stop_waiting
from fednode.partition.erasure import ERASED_WHILE_HELD
from fednode.partition.erasure.places import (
    Holder,
    SpanPart,
    ValuePlace,
    entry_at,
    followed,
    open_fields,
    run_of,
)
from fednode.partition.events import Events
from fednode.store.schema import UNSCRUBBED
from fednode.store.tables.nodes import NodeEntry
from fednode.store.transaction import Tables, Transaction
from fednode.v1 import node_pb2 as pb

_TURN_NODES = 25
_TURN_BYTES = 2**19


class Doomed(NamedTuple):
    holder: Holder
    names: set[str]
    # Read beforehand, since it may lie in object storage.
    body: pb.Body | None


def turns(tables: Tables, places: Iterable[ValuePlace]) -> Iterator[list[Doomed]]:
    """As much as one transaction takes, from the last places to the first.

    The first are those that the erasure names. If it is cut short, they lead to the rest again.
    """
    by_holder: dict[Holder, set[str]] = defaultdict(set)
    for place in places:
        by_holder[place.holder].add(place.field)
    turn: list[Doomed] = []
    size = 0
    for holder, names in reversed(by_holder.items()):
        if len(turn) >= _TURN_NODES or size >= _TURN_BYTES:
            yield turn
            turn, size = [], 0
        body = None if isinstance(holder, SpanPart) else tables.body(entry_at(tables, holder))
        turn.insert(0, Doomed(holder, names, body))
        size += 0 if body is None else body.ByteSize()
    yield turn


def destroy(
    events: Events, actor: str, turn: Iterable[Doomed], transaction: Transaction
) -> list[NodeEntry]:
    """Returns the erasure nodes, one for each node that lost a field."""
    records = []
    for was, names, body in turn:
        holder = followed(transaction, was)
        if isinstance(holder, SpanPart):
            _strip(transaction, holder, names)
        elif holder is not None:
            entry = entry_at(transaction, holder)
            if taken := _close(transaction, entry, body or transaction.body(entry), names):
                records.append(_record(transaction, events, actor, entry, taken))
    return records


def _close(
    transaction: Transaction, entry: NodeEntry, body: pb.Body | None, names: set[str]
) -> set[str]:
    taken = names & {one.name for one in open_fields(body)}
    if body is not None and taken:
        algorithm = algorithm_of(entry.header.core.body)
        transaction.replace_body(entry, withholding(body, algorithm, lambda one: one not in taken))
        stop_waiting(transaction, entry)
        if entry.header.core.observed:
            transaction.held_spans.destroy_arrivals_key()
    return taken


def _record(
    transaction: Transaction, events: Events, actor: str, entry: NodeEntry, names: set[str]
) -> NodeEntry:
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


def _strip(transaction: Transaction, waiting: SpanPart, names: set[str]) -> None:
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
    transaction.held_spans.destroy_arrivals_key()
    transaction.meta.set(UNSCRUBBED, "yes")

"""Where a value can lie, and whose run that is."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from fednode.admission.first_parent import addressee
from fednode.graph import kinds
from fednode.graph.fields.values import without_mark
from fednode.graph.header import Header
from fednode.graph.names import delegated_lineage, is_reserved
from fednode.partition.auth.caller import Caller
from fednode.partition.query import may_read
from fednode.rpc.api_values import FIELD, OWN_EVENT, SENT
from fednode.store.tables.nodes import NodeEntry, chunks
from fednode.store.transaction import Tables
from fednode.v1 import api_pb2 as api
from fednode.v1 import node_pb2 as pb


class SpanPart(NamedTuple):
    """The step or the outcome of a span that waits for its parent."""

    lineage: str
    span: str
    key: str


# A node is named by its position.
Holder = int | SpanPart


class ValuePlace(NamedTuple):
    holder: Holder
    field: str = ""
    where: str = FIELD


def places_of(tables: Tables, entry: NodeEntry, name: str) -> Iterator[ValuePlace]:
    """Each place that has the value of a node's field."""
    own_event = entry.position >= 0 and is_reserved(entry.header.core.lineage)
    yield ValuePlace(entry.position, name, OWN_EVENT if own_event else FIELD)
    if is_sent(tables, entry):
        yield ValuePlace(entry.position, name, SENT)


def is_sent(tables: Tables, entry: NodeEntry) -> bool:
    return entry.position >= 0 and addressee(entry.header) not in (None, tables.partition)


def entry_at(tables: Tables, position: int) -> NodeEntry:
    if position >= 0:
        return tables.nodes.at(position)
    return NodeEntry(position, tables.foreign.evidence(position).header)


def entries_at(tables: Tables, positions: Iterable[int]) -> Iterator[NodeEntry]:
    ordered = sorted(positions)
    yield from (entry_at(tables, position) for position in ordered if position < 0)
    for chunk in chunks([position for position in ordered if position >= 0]):
        yield from tables.nodes.entries(chunk)


def open_fields(body: pb.Body | api.Proposal | None) -> list[pb.Field]:
    return [] if body is None else [one for one in without_mark(body.fields) if not one.commitment]


def waiting_under(tables: Tables, lineage: str) -> Iterator[tuple[SpanPart, api.Proposal]]:
    for span in tables.held_spans.under(lineage):
        for proposal in tables.held_spans.still_waiting(span.lineage, span.span):
            yield SpanPart(span.lineage, span.span, proposal.key), proposal


def followed(tables: Tables, holder: Holder) -> Holder | None:
    """A span may since have entered the log, in its own run or in one for late spans."""
    if isinstance(holder, int) or tables.held_spans.get(holder.lineage, holder.span):
        return holder
    number = tables.nodes.lineage_number(tables.held_spans.run_entered(*holder[:2]))
    entry = None if number is None else tables.nodes.by_key(number, holder.key)
    return None if entry is None else entry.position


def as_now(tables: Tables, places: Iterable[ValuePlace]) -> list[ValuePlace]:
    """Each once, and as a node's if it was a span's that has entered the log."""
    now = ((place, followed(tables, place.holder)) for place in places)
    return list({one._replace(holder=holder): None for one, holder in now if holder is not None})


def is_visible(tables: Tables, holder: Holder, caller: Caller) -> bool:
    if isinstance(holder, SpanPart):
        return caller.sees(holder.lineage)
    return not caller.lineage or may_read(tables, entry_at(tables, holder).header, caller)


def run_of(tables: Tables, header: Header) -> str:
    """A node's own run or, for another partition's message, the run here that it addresses."""
    if header.ref.partition == tables.partition or header.core.kind not in kinds.MESSAGES:
        return header.core.lineage
    delegation = (
        tables.find(header.under) if header.core.kind == kinds.REPLY and header.under else None
    )
    if delegation is not None and delegation.position >= 0:
        return delegation.header.core.lineage
    return delegated_lineage(tables.partition, header.ref.id)


def runs_at(tables: Tables, holders: Collection[Holder]) -> dict[Holder, str]:
    entries = entries_at(tables, (one for one in holders if isinstance(one, int)))
    runs: dict[Holder, str] = {position: run_of(tables, header) for position, header in entries}
    runs.update((one, one.lineage) for one in holders if isinstance(one, SpanPart))
    return runs


def describe(
    tables: Tables, place: ValuePlace, late: Collection[ValuePlace] = ()
) -> api.ErasurePlace:
    told = api.ErasurePlace(field=place.field, where=place.where, late=place in late)
    holder = place.holder
    if isinstance(holder, SpanPart):
        told.run, told.span = holder.lineage, holder.span
    else:
        header = entry_at(tables, holder).header
        told.ref, told.run = str(header.ref), run_of(tables, header)
        if place.where == SENT:
            told.partition = addressee(header) or ""
    return told

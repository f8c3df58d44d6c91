"""Turning a shipment into the records of a bundle."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from fednode.errors import Untrusted
from fednode.graph.header import Header
from fednode.partition.disclosure.contents import Shipment
from fednode.proof import census
from fednode.proof.trusted_core.continuity import final_heads
from fednode.store.store import Store
from fednode.store.tables.foreign import LaterAnchor
from fednode.store.tables.nodes import NodeEntry
from fednode.tlog.merkle import range_root
from fednode.tlog.proving import consistency_proof, multi_from_inclusions, multi_proof
from fednode.trust.federation import Federation
from fednode.trust.heads import VerifiedHead
from fednode.v1 import bundle_pb2 as bundle
from fednode.v1 import node_pb2 as pb


def records(
    store: Store,
    shipment: Shipment,
    anchor: VerifiedHead,
    federation: Federation,
    since: Sequence[int],
    opening: VerifiedHead | None = None,
    closing: VerifiedHead | None = None,
) -> Iterator[bundle.Record]:
    """A list for a period is given as of `opening`, and as of `closing` in place of the anchor."""
    for note in federation.notes_after(1):
        yield bundle.Record(manifest=note)
    yield from _foreign_sections(store, shipment, federation)
    if opening is not None:
        yield from _anchored(store, shipment, opening, federation, ())
        yield _extended(store, opening, anchor)
        since = [*since, opening.size]
    yield from _anchored(store, shipment, closing or anchor, federation, since)
    if closing is not None:
        yield _extended(store, closing, anchor)


def _extended(store: Store, old: VerifiedHead, anchor: VerifiedHead) -> bundle.Record:
    """Today's anchor vouches for an older one, whose keys may have been replaced."""
    with store.reading() as tables:
        hashes = consistency_proof(old.size, anchor.size, tables.tree.reader())
    note = anchor.vouched_note.to_bytes()
    return bundle.Record(consistency=bundle.Consistency(note=note, hashes=hashes))


def _anchored(
    store: Store,
    shipment: Shipment,
    anchor: VerifiedHead,
    federation: Federation,
    since: Sequence[int],
) -> Iterator[bundle.Record]:
    yield from _own_section(store, shipment, anchor)
    ends = final_heads(federation, anchor.partition, anchor.generation)
    for size in sorted({*since, *(end.size for end in ends)}):
        if 0 < size < anchor.size:
            with store.reading() as tables:
                read = tables.tree.reader()
                root, hashes = range_root(0, size, read), consistency_proof(size, anchor.size, read)
            yield bundle.Record(prefix=bundle.Prefix(size=size, root=root, hashes=hashes))
    if stamp := _timestamp(store, anchor):
        yield bundle.Record(timestamp=stamp)


def _timestamp(store: Store, anchor: VerifiedHead) -> bundle.Timestamp | None:
    with store.reading() as tables:
        found = tables.timestamps.first_from(anchor.checkpoint)
        if found is None:
            return None
        stamped, token = found
        if stamped == anchor.checkpoint:
            return bundle.Timestamp(token=token)
        read = tables.tree.reader()
        held = anchor.size < stamped.size <= store.size
        if not held or range_root(0, stamped.size, read) != stamped.root:
            return None
        hashes = consistency_proof(anchor.size, stamped.size, read)
    return bundle.Timestamp(token=token, size=stamped.size, root=stamped.root, hashes=hashes)


def _own_section(store: Store, shipment: Shipment, anchor: VerifiedHead) -> Iterator[bundle.Record]:
    positions = sorted(position for position in shipment.positions if position >= 0)
    with store.reading() as tables:
        last = tables.nodes.at(anchor.size - 1).header
    yield bundle.Record(head=bundle.Head(note=anchor.vouched_note.to_bytes(), census=last.raw))
    for page in store.pages(positions, shipment.may_need):
        sums: dict[int, list[pb.Field]] = {}
        if shipment.opens_sums:
            with store.reading() as tables:
                sums = {entry.position: shipment.sums(tables, entry) for entry, _ in page}
        for entry, body in page:
            record = _entry(entry.position, entry.header, shipment.body(entry, body))
            record.entry.sums.extend(sums.get(entry.position, ()))
            yield record
    with store.reading() as tables:
        hashes = multi_proof({*positions, anchor.size - 1}, anchor.size, tables.tree.reader())
        proofs = [
            census.prove(tables.census.record, last.core.census.root, tables.partition, lineage)
            for lineage in shipment.lineages
        ]
    yield bundle.Record(inclusion=bundle.Inclusion(hashes=hashes))
    for proof in proofs:
        yield bundle.Record(census=proof)
    for _, history in sorted(shipment.selection.histories.records.items()):
        yield bundle.Record(history=history)


def _foreign_sections(
    store: Store, shipment: Shipment, federation: Federation
) -> Iterator[bundle.Record]:
    """One for each head under which foreign parents were taken."""
    by_head: dict[tuple[str, int], list[tuple[int, int]]] = defaultdict(list)
    with store.reading() as tables:
        for position in shipment.positions:
            if position < 0:
                evidence = tables.foreign.evidence(position)
                by_head[evidence.origin, evidence.size].append((evidence.index, position))
    for (origin, size), members in sorted(by_head.items()):
        with store.reading() as tables:
            head = tables.foreign.evidence(members[0][1]).head
            later = tables.foreign.later_anchor(origin, size)
        # One head that no longer counts would make the whole bundle untrusted.
        if federation.recorded_heads(origin) and not _still_counts(head, later, federation):
            with store.reading() as tables:
                for _, position in members:
                    ref = tables.foreign.evidence(position).header.ref
                    shipment.lack(
                        f"The parent {ref} is left out: the manifest no longer vouches for the "
                        "head that proved it."
                    )
            continue
        paths: dict[int, list[bytes]] = {}
        for index, position in sorted(members):
            with store.reading() as tables:
                evidence = tables.foreign.evidence(position)
            if not paths:
                yield bundle.Record(head=bundle.Head(note=evidence.head))
            paths[index] = evidence.inclusion
            body = shipment.body(NodeEntry(position, evidence.header), evidence.body)
            yield _entry(index, evidence.header, body)
        yield bundle.Record(inclusion=bundle.Inclusion(hashes=multi_from_inclusions(paths, size)))
        if later is not None:
            yield bundle.Record(
                consistency=bundle.Consistency(note=later.note, hashes=later.consistency)
            )


def _still_counts(head: bytes, later: LaterAnchor | None, federation: Federation) -> bool:
    try:
        if later is None:
            federation.check_head(head)
        else:
            anchor = federation.check_head(later.note)
            federation.check_head(head, later=anchor, proof=later.consistency)
    except Untrusted:
        return False
    return True


def _entry(index: int, header: Header, body: pb.Body | None) -> bundle.Record:
    record = bundle.Record()
    entry = record.entry
    entry.index, entry.header = index, header.raw
    if body is not None:
        entry.body.CopyFrom(body)
        entry.body.DiscardUnknownFields()
    return record

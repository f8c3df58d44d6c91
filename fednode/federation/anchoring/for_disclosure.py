"""Choosing the anchor that a disclosure rests on. An auditor's request never writes a node."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from fednode.errors import NotAnchored, NotFound, WitnessesAbsent
from fednode.federation.anchoring.dated import DatedAnchors
from fednode.federation.coordinator import Coordinator
from fednode.partition.disclosure import bundle as disclosure
from fednode.partition.disclosure.contents import Shipment
from fednode.partition.disclosure.scope import Terms
from fednode.partition.disclosure.selection import Selection, select
from fednode.proof.bundle_request import RUNS, Ask
from fednode.store.tables.log import SINK
from fednode.trust.heads import VerifiedHead
from fednode.v1 import bundle_pb2 as bundle

_FRESH_SECONDS = 10
_TIMESTAMP_SECONDS = 3.0


class Disclosure(NamedTuple):
    records: Iterator[bundle.Record]
    witnessed: bool
    shipment: Shipment
    # Some of what was asked for is newer than the anchor.
    behind: bool = False


def disclose(coordinator: Coordinator, ask: Ask, terms: Terms) -> Disclosure:
    """For the owner, who anchors first if no anchor covers the targets."""
    size = coordinator.partition.store.size
    selection = _select(coordinator, ask, terms, size, strict=True)
    needed = _size_needed(coordinator, selection, ask, size)
    _renew(coordinator, ask)
    anchor = _witnessed(coordinator, needed)
    if anchor is None:
        newest = coordinator.anchoring.newest
        if newest is None or newest.size < needed:
            coordinator.anchoring.anchor()
        anchor = coordinator.anchoring.collect()
    # A run must be whole as of the anchor, and may have grown while it was being made.
    if anchor.size > size + 1:
        selection = _select(coordinator, ask, terms, anchor.size, strict=False)
    return _for_owner(coordinator, selection, terms, anchor, ask)


def disclose_at(
    coordinator: Coordinator, ask: Ask, terms: Terms, anchor: VerifiedHead
) -> Disclosure:
    """As of an anchor that the caller has chosen."""
    selection = _select(coordinator, ask, terms, anchor.size, strict=True)
    return _for_owner(coordinator, selection, terms, anchor, ask)


def _for_owner(
    coordinator: Coordinator, selection: Selection, terms: Terms, anchor: VerifiedHead, ask: Ask
) -> Disclosure:
    given = _disclosure(coordinator, selection, terms, anchor, ask, is_grant=False)
    given.shipment.withholding.check_names()
    return given


def prepare(coordinator: Coordinator) -> None:
    """Anchors for the holder of a new grant, if it can. Otherwise the next round will."""
    with suppress(WitnessesAbsent):
        coordinator.anchoring.anchor()
        coordinator.anchoring.collect()


def fetch(coordinator: Coordinator, ask: Ask, terms: Terms, patience: float) -> Disclosure:
    """For an auditor, who waits up to `patience` seconds for the next anchor's quorum."""
    size = coordinator.partition.store.size
    selection = _select(coordinator, ask, terms, size, strict=False)
    if not selection:
        raise NotFound(
            f"the grant from {coordinator.partition.prefix} covers nothing that was asked for",
            remedy="Check the ref or the lineage, and ask its owner for a grant that covers it.",
        )
    # Only an anchor can have been kept. A larger size must not probe how far the log has grown.
    newest = coordinator.anchoring.newest
    needed = _size_needed(coordinator, selection, ask, 0 if newest is None else newest.size)
    _renew(coordinator, ask)
    with coordinator.book.changed:
        coordinator.book.changed.wait_for(lambda: _witnessed(coordinator, needed), patience)
    # Failing that, the newest anchor shows the most. The verifier will say what it lacks.
    anchor = _witnessed(coordinator, needed) or coordinator.anchoring.newest
    if anchor is not None and not needed <= anchor.size <= size + 1:
        selection = _select(coordinator, ask, terms, anchor.size, strict=False)
    if anchor is None or not selection:
        raise NotAnchored(
            f"no anchor of {coordinator.partition.prefix} covers what was asked for yet"
        )
    given = _disclosure(coordinator, selection, terms, anchor, ask, is_grant=True)
    return given._replace(behind=anchor.size < needed)


def _size_needed(coordinator: Coordinator, selection: Selection, ask: Ask, largest: int) -> int:
    held = [size for size in ask.since if size <= largest]
    if not ask.period:
        return max(selection.size_needed, *held, 0)
    # Only an anchor that is still the newest gets fresh cosignatures, and so can end a period.
    needed, witnessed = coordinator.partition.store.size, _witnessed(coordinator, 0)
    if witnessed is not None and ask.period.before is not None:
        closing = DatedAnchors(coordinator.partition, witnessed).closing(ask.period.before)
        needed = needed if closing is None else closing.size
    return max(needed, *held, 0)


def _renew(coordinator: Coordinator, ask: Ask) -> None:
    """An idle log keeps its anchor, and fresh cosignatures show that it is still the newest."""
    if coordinator.anchoring.newest is not None:
        # An absence is worth no more than the time that it is proven for.
        max_age = 0 if ask.show == RUNS else _FRESH_SECONDS
        coordinator.anchoring.collect(patient=True, max_age=max_age)


def _witnessed(coordinator: Coordinator, size: int) -> VerifiedHead | None:
    anchor = coordinator.book.of(coordinator.partition.entry.origin).witnessed
    return anchor if anchor is not None and anchor.size >= size else None


def _await_timestamp(coordinator: Coordinator, anchor: VerifiedHead) -> None:
    """Only while an authority is configured, and is not known to be down."""

    def settled() -> bool:
        if coordinator.sinks.get(SINK) != "":
            return True
        with coordinator.partition.store.reading() as tables:
            return tables.timestamps.first_from(anchor.checkpoint) is not None

    with coordinator.book.changed:
        coordinator.book.changed.wait_for(settled, _TIMESTAMP_SECONDS)


def _select(
    coordinator: Coordinator, ask: Ask, terms: Terms, size: int, *, strict: bool
) -> Selection:
    with coordinator.partition.store.reading() as tables:
        return select(tables, ask, terms, size, strict=strict)


def _disclosure(
    coordinator: Coordinator,
    selection: Selection,
    terms: Terms,
    anchor: VerifiedHead,
    ask: Ask,
    *,
    is_grant: bool,
) -> Disclosure:
    store, federation = coordinator.partition.store, coordinator.partition.federation
    with store.reading() as tables:
        shipment = Shipment(tables, selection, terms, anchor.size, is_grant=is_grant)
    if min(shipment.positions, default=0) < 0:
        coordinator.back_foreign_parents()
    _await_timestamp(coordinator, anchor)
    opening, closing = _enclosing(coordinator, ask, anchor, shipment)
    records = disclosure.records(store, shipment, anchor, federation, ask.since, opening, closing)
    return Disclosure(records, anchor.has_quorum, shipment)


def _enclosing(
    coordinator: Coordinator, ask: Ask, anchor: VerifiedHead, shipment: Shipment
) -> tuple[VerifiedHead | None, VerifiedHead | None]:
    """Without the first a list starts with the log, and without the second it ends at `anchor`."""
    after, before = ask.period.after, ask.period.before
    if not (ask.period and anchor.has_quorum):
        return None, None
    dated = DatedAnchors(coordinator.partition, anchor)
    closing = None if before is None else dated.closing(before, max(ask.since, default=0))
    if closing is None and not dated.anchor_ends(ask.period):
        shipment.lack(
            "No anchor is dated after the period. Disclose again when one is, or name a period "
            "that ends earlier. With no --before, it ends at the newest anchor."
        )
    return None if after is None else dated.opening(after), closing

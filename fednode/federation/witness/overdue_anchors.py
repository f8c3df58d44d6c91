"""Owners that this peer witnesses, whose logs have grown past every anchor."""

from __future__ import annotations

from fednode.federation.coordinator import Coordinator
from fednode.federation.witness.watcher import OK, size_of

# Three times the default `anchor_every`.
PATIENCE_SECONDS = 30


def unanchored_seconds(coordinator: Coordinator) -> dict[str, int]:
    """By partition, the time since a head was seen that no cosigned anchor covers."""
    waits = {}
    for owner in coordinator.others:
        # A disputed log gets no cosignature, and its state says why.
        if (
            coordinator.partition.prefix in owner.witnesses
            and coordinator.watcher.state(owner) == OK
        ):
            witnessed = coordinator.book.of(owner.origin).witnessed
            ours = size_of(coordinator.watcher.of(owner.origin).cosigned)
            covered = max(ours, 0 if witnessed is None else witnessed.size)
            waits[owner.prefix] = coordinator.sightings.seconds_beyond(owner.origin, covered)
    return waits


def lapse_warnings(coordinator: Coordinator) -> list[str]:
    return [
        f"{prefix} has stopped anchoring: for over {PATIENCE_SECONDS} seconds, no anchor has "
        "covered entries that this witness knows of. Ask its operator to run "
        "`fednode anchor create --out FILE`, and take no new work from it until then"
        for prefix, seconds in unanchored_seconds(coordinator).items()
        if seconds > PATIENCE_SECONDS
    ]

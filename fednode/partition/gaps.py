"""After a recovery that lost entries, a run that began earlier may have done more than it shows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fednode.errors import AcrossGap
from fednode.graph import kinds
from fednode.partition.events import Events
from fednode.proof.completeness import at_and_above
from fednode.proof.continuity import generation_name
from fednode.store.nodes import Entry
from fednode.store.tables import Transaction
from fednode.v1 import node_pb2 as pb

GAP = "gap"
_GENERATION = "generation"
_RELEASED = "released"


def begin_generation(
    transaction: Transaction, events: Events, generation: int, *, gap: bool
) -> None:
    """Records the start of a later generation, once."""
    if generation > int(transaction.meta.get(_GENERATION) or 1):
        core = pb.Core(kind=kinds.RECOVERY, name=generation_name(generation))
        entry = events.append(transaction, core, {GAP: gap})
        transaction.meta.set(_GENERATION, str(generation))
        leave_marks(transaction, entry, {GAP: gap})


def release(transaction: Transaction, events: Events, lineage: str, actor: str) -> Entry:
    """An operator vouches that the runs under a lineage may carry on."""
    core = pb.Core(kind=kinds.RECOVERY, name="release", actor=actor)
    entry = events.append(transaction, core, {"lineage": lineage})
    leave_marks(transaction, entry, {"lineage": lineage})
    return entry


def leave_marks(transaction: Transaction, recovery: Entry, values: Mapping[str, Any]) -> None:
    if values.get(GAP):
        transaction.mark(GAP, "", recovery)
    if "lineage" in values:
        transaction.mark(_RELEASED, values["lineage"], recovery)


def check_not_across_gap(transaction: Transaction, lineage: str) -> None:
    gap = transaction.marked(GAP)
    if gap is None:
        return
    # A run is numbered by the position of its first node.
    start = transaction.nodes.lineage_number(lineage)
    releases = (transaction.marked(_RELEASED, prefix) for prefix in at_and_above(lineage))
    released = any(entry is not None and entry.position > gap.position for entry in releases)
    if start is not None and start < gap.position and not released:
        raise AcrossGap(
            f"{lineage} began before a recovery that lost entries, so its later steps may have run",
            remedy=f"Find out what it did, then have an operator run `fednode release {lineage}`.",
        )

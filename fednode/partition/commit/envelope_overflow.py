"""An outcome whose ancestry would have more labels, zones or partitions than a header holds.

Its step has run, so it is recorded with as much as fits. No rule could see the rest, so no step
is admitted that the rest would have reached. A header with no room even for the label that
says so has a note in `meta`.
"""

from __future__ import annotations

from collections.abc import Sequence

from fednode.errors import LimitExceeded
from fednode.graph import kinds
from fednode.graph.envelope import labels_reaching
from fednode.graph.header import Header
from fednode.graph.names import qualify
from fednode.graph.proposal import OVERFLOW, held_labels
from fednode.graph.validate import MAX_SET_ITEMS
from fednode.store.tables.nodes import NodeEntry
from fednode.store.transaction import Transaction
from fednode.v1 import node_pb2 as pb


def must_fit(core: pb.Core, parents: Sequence[NodeEntry]) -> bool:
    """A divergence holds the labels of a cancelled step."""
    if core.observed or not parents or core.kind not in (kinds.OUTCOME, kinds.DIVERGENCE):
        return False
    # A delegation's outcome cannot do without its reply, which then stays unreceived.
    is_done = parents[0].header.core.kind != kinds.DELEGATION
    return is_done and (len(parents) > 1 or bool(core.labels)) and not _fits(core, parents)


def fit(transaction: Transaction, outcome: pb.Core, parents: list[NodeEntry]) -> None:
    """Keeps its step as its one parent, and as many of the others' labels as have room."""
    partition, step = outcome.partition, parents[0].header
    own = qualify(partition, "")
    reaching = labels_reaching(outcome, [parent.header for parent in parents])
    given = set(step.envelope.labels)
    lacking = {label.removeprefix(own) for label in reaching - given if label.startswith(own)}
    outcome.labels[:] = held_labels([*lacking, OVERFLOW], MAX_SET_ITEMS - len(given))
    del outcome.parents[1:], parents[1:]
    transaction.meta.set(_note(outcome.lineage), "yes")


def check_no_label_lost(
    transaction: Transaction, step: pb.Core, carriers: Sequence[NodeEntry]
) -> None:
    """`carriers` are its parents, and the nodes that give it its run's labels."""
    if _has_lost(transaction, step, [carrier.header for carrier in carriers]):
        raise LimitExceeded(
            f"the step follows an outcome with more than {MAX_SET_ITEMS:,} labels, zones or "
            "partitions, so no rule could see them all",
            remedy="Close this run, and start one that takes nothing from it. Use fewer labels, "
            "or clear them as you go. The step was not stored, and must not run.",
        )


def pass_on_loss(transaction: Transaction, note: pb.Core, parents: Sequence[NodeEntry]) -> None:
    """For a node that is no step, and so cannot be refused, in another run than its parent."""
    others = [one.header for one in parents if one.header.core.lineage != note.lineage]
    if others and _has_lost(transaction, note, others):
        transaction.meta.set(_note(note.lineage), "yes")


def _has_lost(transaction: Transaction, core: pb.Core, carriers: Sequence[Header]) -> bool:
    labels = labels_reaching(core, carriers)
    # What another partition left out may have been this one's labels.
    if labels and any(label.partition(":")[2] == OVERFLOW for label in labels):
        return True
    if len(labels) < MAX_SET_ITEMS:
        return False
    # Another partition's notes cannot be read, so its full header counts as having one.
    return any(
        transaction.meta.get(_note(one.core.lineage))
        if one.ref.partition == core.partition
        else len(one.envelope.labels) >= MAX_SET_ITEMS
        for one in carriers
    )


def _fits(outcome: pb.Core, parents: Sequence[NodeEntry]) -> bool:
    headers = [parent.header for parent in parents]
    zones = {zone for header in headers for zone in header.envelope.zones[:]}
    partitions = {one for header in headers for one in header.envelope.partitions[:]}
    labels = labels_reaching(outcome, headers)
    return max(len(zones), len(partitions), len(labels)) <= MAX_SET_ITEMS


def _note(lineage: str) -> str:
    return f"overflow {lineage}"

"""Giving up a longer prefix. Invariant: this log holds no lineage under one that it handed over."""

from __future__ import annotations

from fednode.errors import BadManifest, InvalidInput, NotOwned
from fednode.graph import kinds
from fednode.graph.names import check_partition
from fednode.graph.refs import Ref
from fednode.partition.events import Events
from fednode.store.tables.nodes import Filter, NodeEntry
from fednode.store.transaction import Tables, Transaction
from fednode.trust.federation import Federation
from fednode.trust.history import prefixes_of
from fednode.v1 import node_pb2 as pb

# Named by the prefix. The unnamed one spares most logs any further lookup.
_HANDED_OVER = "handover"


def hand_over(
    transaction: Transaction, events: Events, federation: Federation, prefix: str, actor: str
) -> NodeEntry:
    """Handing a prefix over again changes nothing."""
    own = transaction.partition
    if (earlier := transaction.marked(_HANDED_OVER, check_partition(prefix))) is not None:
        return earlier
    owner = federation.owner_of(prefix)
    if prefix == own or owner is None or owner.prefix != own:
        raise NotOwned(
            f"{prefix} is not a longer prefix that {own} owns",
            remedy=f"Name one under it, as in {own}/eu, that no other partition has.",
        )
    check_not_handed_over(transaction, prefix)
    if held := transaction.nodes.matching(Filter(size=transaction.frontier.size, lineage=prefix)):
        lineage = transaction.nodes.at(held[0]).header.core.lineage
        raise InvalidInput(
            f"{prefix} cannot be split off, since it contains {lineage}",
            remedy="Choose a prefix under which nothing has been committed.",
        )
    if waiting := transaction.held_spans.under(prefix):
        raise InvalidInput(
            f"{prefix} cannot be split off, since spans wait to enter {waiting[0].lineage}",
            remedy="Choose a prefix under which nothing has been committed or traced.",
        )
    entry = events.append(transaction, pb.Core(kind=kinds.HANDOVER, name=prefix, actor=actor))
    leave_marks(transaction, entry)
    return entry


def leave_marks(transaction: Transaction, handover: NodeEntry) -> None:
    transaction.mark(_HANDED_OVER, handover.header.core.name, handover)
    transaction.mark(_HANDED_OVER, "", handover)


def check_not_handed_over(transaction: Transaction, lineage: str) -> None:
    if transaction.marked(_HANDED_OVER) is None:
        return
    for prefix in prefixes_of(lineage):
        if (entry := transaction.marked(_HANDED_OVER, prefix)) is not None:
            raise NotOwned(
                f"{transaction.partition} handed over {prefix}, in {entry.header.ref}",
                remedy=f"Use the peer of {prefix}, once the manifest lists it.",
            )


def check_cited(tables: Tables, prefix: str, ref: Ref) -> None:
    entry = tables.nodes.marked(_HANDED_OVER, prefix)
    if entry is None or entry.header.ref != ref:
        raise BadManifest(
            f"it cites {ref}, which is not the node by which this log handed over {prefix}",
            remedy=f"Run `fednode federation handover {prefix}`, and draft again with that ref.",
        )

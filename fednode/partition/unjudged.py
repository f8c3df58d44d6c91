"""Where the nodes that no policy judges may go: a run's binding, and what was only observed."""

from __future__ import annotations

from collections.abc import Sequence

from fednode.admission.authority import offered
from fednode.admission.case import BINDING, CLOSED
from fednode.admission.zones import inherited_zone
from fednode.errors import InvalidInput
from fednode.graph import kinds
from fednode.graph.header import Header
from fednode.graph.names import is_delegated
from fednode.store.tables import Transaction
from fednode.v1 import node_pb2 as pb


def check_place(transaction: Transaction, core: pb.Core, parents: Sequence[Header]) -> None:
    if core.kind == kinds.BINDING and (core.seq or parents):
        raise InvalidInput(
            f"a binding is the first node of its run, with no parent, and {core.lineage} has begun",
            remedy="Bind a run before its first step.",
        )
    if core.observed and core.kind != kinds.OUTCOME:
        _check_observed(transaction, core, parents)


def _check_observed(transaction: Transaction, core: pb.Core, parents: Sequence[Header]) -> None:
    """It passes no gate, so it must not be a way round one."""
    lineage = core.lineage
    if transaction.marked(CLOSED, lineage) or transaction.marked(BINDING, lineage):
        raise InvalidInput(f"{lineage} is closed or bound, and takes no observed node")
    if (
        core.HasField("under")
        or is_delegated(lineage, core.partition)
        or offered(core.partition, lineage, parents)
    ):
        raise InvalidInput("an observed node cannot act under a delegation")
    if inherited_zone(core.partition, parents) not in (None, core.zone):
        raise InvalidInput("an observed node takes its zone from its parents")

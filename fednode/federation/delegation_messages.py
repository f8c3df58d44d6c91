"""Receiving a delegation or a reply, which is all that agents of two parties pass between them."""

from __future__ import annotations

from fednode.admission.first_parent import answers
from fednode.admission.state import CLOSED
from fednode.errors import Forbidden, InvalidInput
from fednode.federation.coordinator import Coordinator
from fednode.federation.exchange import is_message_to, no_reply_yet
from fednode.graph import kinds
from fednode.graph.header import Header
from fednode.graph.names import delegated_lineage
from fednode.graph.refs import Ref
from fednode.partition.auth.caller import Caller
from fednode.partition.commit.draft import known_ref
from fednode.partition.query import held, may_read, visible
from fednode.store.transaction import Tables


def receive(coordinator: Coordinator, text: str, caller: Caller, *, reply_to: bool = False) -> Ref:
    """Makes sure that the message is proven and stored here, and returns its ref."""
    partition = coordinator.partition
    caller.check_kind(kinds.DELEGATION)
    ref = known_ref(text, partition.federation)
    if reply_to:
        ref = _reply_to(coordinator, ref, caller)
    foreign = ref.partition != partition.prefix
    evidence = coordinator.exchange.resolve({ref}).get(ref) if foreign else None
    with partition.store.reading() as tables:
        if evidence is None:
            header = visible(tables, ref, caller, partition.store.size).header
        elif may_read(tables, evidence.header, caller):
            header = evidence.header
        else:
            raise Forbidden(f"this token is for {caller.lineage}, which {ref} does not address")
    if not is_message_to(header, partition.prefix):
        raise InvalidInput(
            f"{ref} is no delegation or reply to {partition.prefix}",
            remedy="Pass the ref that `delegate` or `reply` returned to the peer it addresses.",
        )
    if evidence is not None:
        coordinator.exchange.keep([evidence])
    return ref


def _reply_to(coordinator: Coordinator, ref: Ref, caller: Caller) -> Ref:
    partition = coordinator.partition
    with partition.store.reading() as tables:
        position, delegation = visible(tables, ref, caller, partition.store.size)
        if position < 0 or delegation.core.kind != kinds.DELEGATION:
            raise InvalidInput(f"{ref} is not a delegation by {partition.prefix}")
        known = _known_reply(tables, position, delegation)
    if known is not None:
        return known
    if delegation.core.delegation.to == partition.prefix:
        raise no_reply_yet(delegation)
    return coordinator.exchange.find_reply(delegation)


def _known_reply(tables: Tables, position: int, delegation: Header) -> Ref | None:
    for outcome in tables.nodes.about(position, kinds.OUTCOME):
        for parent in outcome.header.parents[1:]:
            if answers(held(tables, parent).header, delegation):
                return parent
    local = tables.nodes.marked(CLOSED, delegated_lineage(tables.partition, delegation.ref.id))
    return None if local is None else local.header.ref

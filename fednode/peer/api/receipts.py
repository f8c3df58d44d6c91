"""What a caller is told of each proposal that it committed."""

from __future__ import annotations

from collections.abc import Sequence

from fednode.admission.state import DENIED
from fednode.graph import kinds
from fednode.graph.header import Header, UnparsedHeader
from fednode.graph.node import Node, Refused
from fednode.partition.auth.caller import Caller
from fednode.partition.commit.commit import Receipt
from fednode.partition.query import stored_node
from fednode.partition.totals.answers import tell_totals
from fednode.sdk.client.endpoint import HandedOver
from fednode.store.store import Store
from fednode.v1 import api_pb2 as api


def answer(
    store: Store, receipts: Sequence[Receipt], caller: Caller, *, embedded: bool
) -> api.CommitResponse | HandedOver:
    reply = api.CommitResponse()
    add = reply.receipts.add
    for (index, header), replayed, detail in receipts:
        receipt = add(index=index, replayed=replayed, detail=detail)
        denial = _add_denial(store, receipt, header) if replayed else None
        # An embedded caller is the SDK, which is handed each header beside its receipt.
        if not embedded:
            receipt.header = header.raw
            _add_verdict(receipt, header, denial)
    tell_totals(store, receipts, reply, caller)
    if embedded:
        # The writer judges later steps by its own, so the program must not be able to change them.
        return HandedOver(reply.receipts, [UnparsedHeader(one.entry.header) for one in receipts])
    return reply


def _add_denial(store: Store, receipt: api.Receipt, header: Header) -> Node | None:
    if not header.core.refusal.approvable:
        return None
    with store.reading() as tables:
        if (denial := tables.nodes.marked(DENIED, header.ref.id.hex())) is None:
            return None
        receipt.denial.CopyFrom(stored_node(denial, tables.body(denial)))
    return Node(denial.header, receipt.denial.fields)


def _add_verdict(receipt: api.Receipt, header: Header, denial: Node | None) -> None:
    receipt.ref = str(header.ref)
    receipt.verdict = "admitted" if header.core.HasField("decision") else "recorded"
    if header.core.kind == kinds.REFUSAL:
        refused = Refused(Node(header), denial=denial)
        receipt.verdict, receipt.approvable = "refused", refused.approvable
        receipt.rules.extend(refused.rules)
        receipt.reason = refused.reason

"""Who may vouch for a plan's evidence. It rests on a token's scope, which no verifier sees."""

from __future__ import annotations

from fednode.admission.case import BINDING
from fednode.errors import Forbidden
from fednode.graph.body import field_named
from fednode.graph.values import decode_value
from fednode.partition.caller import APPROVER, OWNER, Caller
from fednode.store.tables import Transaction
from fednode.structure.binding import PLAN
from fednode.structure.contract import parse_contract
from fednode.v1 import node_pb2 as pb


def check_may_vouch(transaction: Transaction, core: pb.Core, caller: Caller) -> None:
    """Anyone may report that evidence failed, which only halts."""
    if caller.scope in (APPROVER, OWNER) or core.verification.status != "passed":
        return
    binding = transaction.marked(BINDING, core.lineage)
    plan = None if binding is None else field_named(transaction.nodes.body(binding), PLAN)
    if plan is None:
        return
    # Once the plan is erased, any of its evidence may be a person's.
    human = set(core.verification.evidence)
    if not plan.commitment:
        anchors = parse_contract(decode_value(plan)).anchors
        human &= {anchor.id for anchor in anchors if anchor.type == "human"}
    if human:
        raise Forbidden(
            f"a token of scope {caller.scope} cannot vouch for the human evidence {min(human)!r}",
            remedy=f"Record it with a token of scope {APPROVER}.",
        )

"""What the log refuses to record, whatever the policy says. A new constraint goes here.

A breach is an error, and stores nothing. So a constraint may use the caller's token and any row of
the store. A rule that stores a refusal, which a verifier checks, belongs in `admission/builtin/`.
"""

from __future__ import annotations

from collections.abc import Sequence

from fednode.admission.builtin.authority import offered
from fednode.admission.builtin.zones import inherited_zone
from fednode.admission.state import BINDING, CLOSED, POLICY, REVOCATION
from fednode.errors import AlreadyRecorded, Forbidden, InvalidInput, Lapsed
from fednode.graph import kinds
from fednode.graph.body import field_named
from fednode.graph.fields.values import decode_value
from fednode.graph.header import Header
from fednode.graph.names import is_delegated
from fednode.partition.auth.caller import APPROVER, OPERATOR, OWNER, Caller
from fednode.partition.query import held
from fednode.partition.restore.lost_history import check_not_across_gap
from fednode.store.tables.nodes import NodeEntry
from fednode.store.transaction import Transaction
from fednode.structure.binding import PLAN
from fednode.structure.contract import parse_contract
from fednode.v1 import node_pb2 as pb

# Each kind of which a step has at most one, and how to say that it has.
_ONE_PER_SUBJECT = {
    kinds.OUTCOME: "already has an outcome",
    kinds.DISPATCH: "was already claimed by a worker",
}


def check_constraints(
    transaction: Transaction, core: pb.Core, parents: Sequence[NodeEntry], caller: Caller
) -> None:
    """For each proposed node that is no resend, before any rule judges it."""
    if core.kind in _ONE_PER_SUBJECT:
        _check_is_first(transaction, core, parents[0])
    match core.kind:
        case kinds.DISPATCH:
            _check_claim(transaction, core, parents[0].header)
        case kinds.OUTCOME:
            _check_reporter(transaction, core, parents[0], caller)
        case kinds.VERIFICATION:
            _check_may_vouch(transaction, core, caller)
        case kinds.CLOSE:
            _check_close(transaction, core)
        case kinds.BINDING:
            _check_binding(core)
        case _ if core.observed:
            check_observed(transaction, core, [parent.header for parent in parents])


def _check_is_first(transaction: Transaction, core: pb.Core, subject: NodeEntry) -> None:
    for kind in dict.fromkeys((core.kind, kinds.OUTCOME)):
        for earlier in transaction.nodes.about(subject.position, kind):
            raise AlreadyRecorded(
                f"{subject.header.ref} {_ONE_PER_SUBJECT[kind]}: see {earlier.header.ref}"
            )


def _check_claim(transaction: Transaction, core: pb.Core, step: Header) -> None:
    """The step was admitted when it was queued, but it runs only now."""
    if not step.core.queued:
        raise InvalidInput(f"{step.ref} was not queued, so nobody can claim it")
    queued = held(transaction, step.ref)
    if any(field.commitment for field in transaction.nodes.body(queued).fields):
        raise Lapsed(f"a field of {step.ref} was erased", cause=Lapsed.FOR_GOOD)
    policy = transaction.marked(POLICY)
    if policy is not None and transaction.marked(REVOCATION, policy.header.ref.id.hex()):
        raise Lapsed(
            f"{step.ref} cannot be claimed while the policy in force is revoked",
            cause=Lapsed.POLICY_REVOKED,
        )
    check_not_across_gap(transaction, step.core.lineage, Lapsed)
    if step.under is not None:
        expires = held(transaction, step.under).header.core.delegation.expires
        if 0 < expires < core.time or transaction.marked(CLOSED, core.lineage):
            raise Lapsed(
                f"the delegation behind {step.ref} has expired or been answered",
                cause=Lapsed.FOR_GOOD,
            )


def _check_may_vouch(transaction: Transaction, core: pb.Core, caller: Caller) -> None:
    """For a plan's evidence. Anyone may report that it failed, which only halts."""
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


def _check_close(transaction: Transaction, core: pb.Core) -> None:
    if is_delegated(core.lineage, core.partition):
        raise InvalidInput("work under a delegation ends with its reply, and is not closed")
    if closed := transaction.marked(CLOSED, core.lineage):
        raise AlreadyRecorded(f"{core.lineage} was closed by {closed.header.ref}")


def _check_reporter(
    transaction: Transaction, core: pb.Core, step: NodeEntry, caller: Caller
) -> None:
    if core.outcome.resolved or core.outcome.status == "retry" or caller.scope == OPERATOR:
        caller.check_operator(core.lineage)
        if not core.outcome.resolved:
            raise InvalidInput("an outcome that an operator gives is marked `resolved`")
    else:
        check_runner(transaction, step, core.actor, caller)


def check_runner(transaction: Transaction, step: NodeEntry, actor: str, caller: Caller) -> None:
    if caller.scope != OWNER:
        claims = transaction.nodes.about(step.position, kinds.DISPATCH)
        runner = (claims[0] if claims else step).header.core.actor
        if actor != runner:
            raise Forbidden(f"only {runner!r}, who runs {step.header.ref}, records its outcome")


def _check_binding(core: pb.Core) -> None:
    if core.seq or core.parents:
        raise InvalidInput(
            f"a binding is the first node of its run, with no parent, and {core.lineage} has begun",
            remedy="Bind a run before its first step.",
        )


def check_observed(transaction: Transaction, core: pb.Core, parents: Sequence[Header]) -> None:
    """It passes no gate, so it must not be a way round one."""
    lineage = core.lineage
    if transaction.marked(CLOSED, lineage) or transaction.marked(BINDING, lineage):
        raise InvalidInput(f"{lineage} is closed or bound, and accepts no observed node")
    if (
        core.HasField("under")
        or is_delegated(lineage, core.partition)
        or offered(core.partition, lineage, parents)
    ):
        raise InvalidInput("an observed node cannot act under a delegation")
    if inherited_zone(core.partition, parents) not in (None, core.zone):
        raise InvalidInput("an observed node takes its zone from its parents")

"""Which approvals and denials the log takes. A breach is an error, and stores nothing."""

from __future__ import annotations

from contextlib import suppress

from fednode.admission.missing_inputs import Unavailable
from fednode.errors import AlreadyRecorded, Forbidden, InvalidInput
from fednode.graph import kinds
from fednode.graph.header import Header
from fednode.partition.approvals.standing import RefusalStanding
from fednode.partition.auth.caller import AGENT, Caller
from fednode.rpc.api_values import OwnApproval, RefusalState
from fednode.v1 import node_pb2 as pb

ENDINGS = {
    RefusalState.DENIED: "was already denied",
    RefusalState.USED: "was already approved, and its step has been admitted",
    RefusalState.CLOSED: "waits no longer, since its run has ended",
}
_OVERTAKEN = "waits no longer, since a repeat of its step has been admitted"


def check_answer(core: pb.Core, refusal: Header, standing: RefusalStanding, caller: Caller) -> None:
    if core.kind == kinds.DENIAL:
        _check_denial(core, refusal, standing, caller)
    # A closed run is for admission to refuse, on the record.
    elif standing.state != RefusalState.CLOSED:
        _check_not_ended(refusal, standing)
        _check_adds(core, refusal, standing)


def _check_denial(
    core: pb.Core, refusal: Header, standing: RefusalStanding, caller: Caller
) -> None:
    if caller.scope == AGENT and core.actor != refusal.core.actor:
        raise Forbidden(
            f"an agent's token can deny only its own refusals, and {refusal.ref} is another's",
            remedy="Use an approver's token, or run `fednode deny` in the peer's directory.",
        )
    if standing.state == RefusalState.FINAL:
        raise InvalidInput(f"no approval could admit {refusal.ref}, so there is nothing to deny")
    _check_not_ended(refusal, standing)


def _check_not_ended(refusal: Header, standing: RefusalStanding) -> None:
    if (end := standing.ended_by) is not None:
        ending = _OVERTAKEN if standing.is_overtaken else ENDINGS[standing.state]
        raise AlreadyRecorded(f"{refusal.ref} {ending}: see {end.header.ref}")


def _check_adds(core: pb.Core, refusal: Header, standing: RefusalStanding) -> None:
    """An approver whom no failed rule accepts is for admission to refuse, on the record."""
    if not standing.approvals:
        return
    last, quorum = standing.approvals[-1].header, standing.quorum
    if quorum is None or standing.state == RefusalState.APPROVED:
        raise AlreadyRecorded(f"{refusal.ref} was already approved: see {last.ref}")
    if effect_of(core, standing) == OwnApproval.GIVEN:
        raise AlreadyRecorded(
            f"{refusal.ref} already has every approval that {core.actor!r} could give",
            remedy="Ask another approver. `fednode approve` lists how many it still needs.",
        )


def effect_of(approval: pb.Core, standing: RefusalStanding) -> OwnApproval:
    """On a refusal that waits. What cannot be told here is left to admission."""
    if (quorum := standing.quorum) is None:
        return OwnApproval.GIVEN
    if approval.actor == quorum.refusal.core.actor:
        return OwnApproval.OWN
    with suppress(Unavailable):
        accepting = [terms for terms in standing.terms if quorum.allows(approval, terms)]
        if not accepting:
            return OwnApproval.UNACCEPTED
        if all(
            quorum.meets(terms)
            or approval.actor in (one.core.actor for one in quorum.counted(terms))
            for terms in accepting
        ):
            return OwnApproval.GIVEN
    return OwnApproval.COUNTS

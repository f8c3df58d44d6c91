"""Which approvals and denials the log takes, whatever the policy says. A breach stores nothing."""

from __future__ import annotations

from fednode.errors import AlreadyRecorded, Forbidden, InvalidInput
from fednode.graph.header import Header
from fednode.partition.approvals.standing import RefusalStanding
from fednode.partition.auth.caller import AGENT, Caller
from fednode.rpc.api_values import RefusalState
from fednode.v1 import node_pb2 as pb

_ENDINGS = {
    RefusalState.DENIED: "was already denied",
    RefusalState.USED: "was already approved, and its step has been admitted",
    RefusalState.CLOSED: "waits no longer, since its run has ended",
}


def check_denial(core: pb.Core, refusal: Header, standing: RefusalStanding, caller: Caller) -> None:
    if caller.scope == AGENT and core.actor != refusal.core.actor:
        raise Forbidden(
            f"an agent's token can deny only its own refusals, and {refusal.ref} is another's",
            remedy="Use an approver's token, or run `fednode deny` in the peer's directory.",
        )
    if standing.state == RefusalState.FINAL:
        raise InvalidInput(f"no approval could admit {refusal.ref}, so there is nothing to deny")
    _check_not_ended(refusal, standing)


def check_approval(refusal: Header, standing: RefusalStanding) -> None:
    # A closed run is for admission to refuse, on the record.
    if standing.state != RefusalState.CLOSED:
        _check_not_ended(refusal, standing)
    if standing.approvals:
        last = standing.approvals[-1].header.ref
        raise AlreadyRecorded(f"{refusal.ref} was already approved: see {last}")


def _check_not_ended(refusal: Header, standing: RefusalStanding) -> None:
    if (end := standing.ended_by) is not None:
        raise AlreadyRecorded(f"{refusal.ref} {_ENDINGS[standing.state]}: see {end.header.ref}")

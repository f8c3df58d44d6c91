"""Who may call each method, and after which errors a client may send it again.

Invariant: a method that is not listed here is refused, and is never sent twice.
"""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from fednode.errors import DatabaseAway, Draining, FednodeError, Fenced, NoAnswer, Overloaded


class CallScope(Enum):
    """The scope that a caller must have before a method's handler runs."""

    # A reader's too, so the handler stores nothing. It confines the caller to its token's lineage.
    ANY_TOKEN = auto()
    # Any but a reader's. The handler also confines it to the kinds that it may commit.
    WRITING_TOKEN = auto()
    # Of any lineage. The handler checks that what it acts on lies under that one.
    OPERATOR = auto()
    PARTITION_OPERATOR = auto()
    OWNER = auto()
    GRANT = auto()
    # A peer whose certificate is in the manifest.
    PEER = auto()
    EVALUATOR_SECRET = auto()


# After these, nothing was done. They are all that a method may be resent after, if doing it twice
# would make two secrets or two records, or undo a later policy.
NOT_DONE = (Overloaded, Draining)
# These pass too, and no request is their cause, but the call may have been carried out.
PASSING = (*NOT_DONE, NoAnswer, Fenced, DatabaseAway)


class Declaration(NamedTuple):
    needs: CallScope | None
    resent_after: tuple[type[FednodeError], ...]


UNDECLARED = Declaration(None, ())

DECLARED = {
    "fednode.v1.ApiService": {
        # The client gives each proposal a key, which is what makes a resend safe.
        "Commit": Declaration(CallScope.WRITING_TOKEN, PASSING),
        "Get": Declaration(CallScope.ANY_TOKEN, PASSING),
        "DigestSecrets": Declaration(CallScope.WRITING_TOKEN, PASSING),
        "LabelResult": Declaration(CallScope.WRITING_TOKEN, PASSING),
        "Expand": Declaration(CallScope.ANY_TOKEN, PASSING),
        "Query": Declaration(CallScope.ANY_TOKEN, PASSING),
        "ListRuns": Declaration(CallScope.ANY_TOKEN, PASSING),
        "Wait": Declaration(CallScope.ANY_TOKEN, PASSING),
        "Receive": Declaration(CallScope.WRITING_TOKEN, PASSING),
        "Status": Declaration(CallScope.ANY_TOKEN, PASSING),
        "ListMembers": Declaration(CallScope.ANY_TOKEN, PASSING),
        "ReadManifest": Declaration(CallScope.OPERATOR, PASSING),
        "ReadState": Declaration(CallScope.ANY_TOKEN, PASSING),
        "ReadStanding": Declaration(CallScope.ANY_TOKEN, PASSING),
        "CountWaiting": Declaration(CallScope.ANY_TOKEN, PASSING),
        "CountRefusals": Declaration(CallScope.ANY_TOKEN, PASSING),
        "ExportFork": Declaration(CallScope.WRITING_TOKEN, PASSING),
        "Review": Declaration(CallScope.OPERATOR, PASSING),
        "Disclose": Declaration(CallScope.OPERATOR, NOT_DONE),
        "CreateToken": Declaration(CallScope.OPERATOR, NOT_DONE),
        "ListTokens": Declaration(CallScope.OPERATOR, PASSING),
        "RevokeToken": Declaration(CallScope.OPERATOR, PASSING),
        "CreateGrant": Declaration(CallScope.OPERATOR, NOT_DONE),
        "Erase": Declaration(CallScope.OPERATOR, PASSING),
        "EraseFields": Declaration(CallScope.OPERATOR, PASSING),
        "Release": Declaration(CallScope.OPERATOR, NOT_DONE),
        "SetPolicy": Declaration(CallScope.PARTITION_OPERATOR, NOT_DONE),
        "Revoke": Declaration(CallScope.PARTITION_OPERATOR, PASSING),
        "Anchor": Declaration(CallScope.PARTITION_OPERATOR, PASSING),
        "ReadAccessLog": Declaration(CallScope.PARTITION_OPERATOR, PASSING),
        "Join": Declaration(CallScope.PARTITION_OPERATOR, PASSING),
        "Vet": Declaration(CallScope.PARTITION_OPERATOR, PASSING),
        "HandOver": Declaration(CallScope.PARTITION_OPERATOR, PASSING),
        "FindAnchors": Declaration(CallScope.PARTITION_OPERATOR, PASSING),
        "FindFinalHead": Declaration(CallScope.PARTITION_OPERATOR, PASSING),
        "SetTotal": Declaration(CallScope.PARTITION_OPERATOR, NOT_DONE),
        "ListTotals": Declaration(CallScope.OPERATOR, PASSING),
        "Compact": Declaration(CallScope.PARTITION_OPERATOR, PASSING),
        "ListRevived": Declaration(CallScope.OWNER, PASSING),
        "Confirm": Declaration(CallScope.OWNER, PASSING),
    },
    "fednode.v1.AuditService": {
        "Fetch": Declaration(CallScope.GRANT, NOT_DONE),
    },
    "fednode.v1.PeerService": {
        "Resolve": Declaration(CallScope.PEER, PASSING),
        "FindReply": Declaration(CallScope.PEER, PASSING),
        "Prove": Declaration(CallScope.PEER, PASSING),
        "LastSeen": Declaration(CallScope.PEER, PASSING),
        "Witness": Declaration(CallScope.PEER, PASSING),
        "Gossip": Declaration(CallScope.PEER, PASSING),
    },
    # The method inside a packet has its own scope. A packet is carried out at most once.
    "fednode.v1.ReplicaService": {
        "Ask": Declaration(CallScope.ANY_TOKEN, PASSING),
        "Watch": Declaration(CallScope.ANY_TOKEN, PASSING),
        "More": Declaration(CallScope.ANY_TOKEN, NOT_DONE),
    },
    "fednode.v1.SiblingService": {
        "Offer": Declaration(CallScope.PEER, PASSING),
        "FetchPackets": Declaration(CallScope.PEER, PASSING),
        "SignHead": Declaration(CallScope.PEER, PASSING),
        "Progress": Declaration(CallScope.PEER, PASSING),
        "DescribeSnapshot": Declaration(CallScope.PEER, PASSING),
        "FetchSnapshot": Declaration(CallScope.PEER, PASSING),
    },
    "fednode.v1.EvaluatorService": {
        "Compile": Declaration(CallScope.EVALUATOR_SECRET, PASSING),
        "Evaluate": Declaration(CallScope.EVALUATOR_SECRET, PASSING),
    },
    # Its clients are not ours: they send again by the answer's gRPC status.
    "opentelemetry.proto.collector.trace.v1.TraceService": {
        "Export": Declaration(CallScope.WRITING_TOKEN, PASSING),
    },
    "opentelemetry.proto.collector.logs.v1.LogsService": {
        "Export": Declaration(CallScope.WRITING_TOKEN, PASSING),
    },
}

"""Who may call each method, and after which errors a client may send it again.

Invariant: a method that is not listed here is refused, and is never sent twice.
"""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from fednode.errors import DatabaseAway, Draining, FednodeError, Fenced, NoAnswer, Overloaded


class Needs(Enum):
    """The scope that a caller must have before a method's handler runs."""

    # The handler confines it to its token's lineage, and to the kinds that it may commit.
    ANY_TOKEN = auto()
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
    needs: Needs | None
    resent_after: tuple[type[FednodeError], ...]


UNDECLARED = Declaration(None, ())

DECLARED = {
    "fednode.v1.ApiService": {
        # The client gives each proposal a key, which is what makes a resend safe.
        "Commit": Declaration(Needs.ANY_TOKEN, PASSING),
        "Get": Declaration(Needs.ANY_TOKEN, PASSING),
        "DigestSecrets": Declaration(Needs.ANY_TOKEN, PASSING),
        "LabelResult": Declaration(Needs.ANY_TOKEN, PASSING),
        "Expand": Declaration(Needs.ANY_TOKEN, PASSING),
        "Query": Declaration(Needs.ANY_TOKEN, PASSING),
        "Receive": Declaration(Needs.ANY_TOKEN, PASSING),
        "Status": Declaration(Needs.ANY_TOKEN, PASSING),
        "ReadState": Declaration(Needs.ANY_TOKEN, PASSING),
        "ExportFork": Declaration(Needs.ANY_TOKEN, PASSING),
        "Review": Declaration(Needs.OPERATOR, PASSING),
        "Disclose": Declaration(Needs.OPERATOR, NOT_DONE),
        "CreateToken": Declaration(Needs.OPERATOR, NOT_DONE),
        "ListTokens": Declaration(Needs.OPERATOR, PASSING),
        "RevokeToken": Declaration(Needs.OPERATOR, PASSING),
        "CreateGrant": Declaration(Needs.OPERATOR, NOT_DONE),
        "Erase": Declaration(Needs.OPERATOR, PASSING),
        "EraseFields": Declaration(Needs.OPERATOR, PASSING),
        "Release": Declaration(Needs.OPERATOR, NOT_DONE),
        "SetPolicy": Declaration(Needs.PARTITION_OPERATOR, NOT_DONE),
        "Revoke": Declaration(Needs.PARTITION_OPERATOR, PASSING),
        "Anchor": Declaration(Needs.PARTITION_OPERATOR, PASSING),
        "ReadAccessLog": Declaration(Needs.PARTITION_OPERATOR, PASSING),
        "Join": Declaration(Needs.PARTITION_OPERATOR, PASSING),
        "Vet": Declaration(Needs.PARTITION_OPERATOR, PASSING),
        "HandOver": Declaration(Needs.PARTITION_OPERATOR, PASSING),
        "FindAnchors": Declaration(Needs.PARTITION_OPERATOR, PASSING),
        "FindFinalHead": Declaration(Needs.PARTITION_OPERATOR, PASSING),
        "Compact": Declaration(Needs.PARTITION_OPERATOR, PASSING),
        "ListRevived": Declaration(Needs.OWNER, PASSING),
        "Confirm": Declaration(Needs.OWNER, PASSING),
    },
    "fednode.v1.AuditService": {
        "Fetch": Declaration(Needs.GRANT, NOT_DONE),
    },
    "fednode.v1.PeerService": {
        "Resolve": Declaration(Needs.PEER, PASSING),
        "FindReply": Declaration(Needs.PEER, PASSING),
        "Prove": Declaration(Needs.PEER, PASSING),
        "LastSeen": Declaration(Needs.PEER, PASSING),
        "Witness": Declaration(Needs.PEER, PASSING),
        "Gossip": Declaration(Needs.PEER, PASSING),
    },
    "fednode.v1.EvaluatorService": {
        "Compile": Declaration(Needs.EVALUATOR_SECRET, PASSING),
        "Evaluate": Declaration(Needs.EVALUATOR_SECRET, PASSING),
    },
    # Its clients are not ours: `otlp_retries` tells them when to send again.
    "opentelemetry.proto.collector.trace.v1.TraceService": {
        "Export": Declaration(Needs.ANY_TOKEN, PASSING),
    },
}

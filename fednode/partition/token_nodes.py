"""The record of who made and who revoked each token. It never holds a secret.

The nodes are grants and revocations, which every release reads, in a lineage of their own.
"""

from __future__ import annotations

from fednode.admission.case import REVOCATION
from fednode.graph import kinds
from fednode.graph.names import own_lineage
from fednode.graph.shape import MAX_TIME
from fednode.partition.events import Events
from fednode.store.nodes import Entry
from fednode.store.secrets import StoredToken
from fednode.store.tables import Transaction
from fednode.v1 import node_pb2 as pb

_TOPIC = "token"


def record_made(
    transaction: Transaction, events: Events, token_id: str, token: StoredToken, by: str
) -> Entry:
    core = pb.Core(
        kind=kinds.GRANT,
        lineage=own_lineage(transaction.partition, _TOPIC),
        name=_name(token_id, token),
        actor=by,
        grant=pb.Grant(expires=token.expires or MAX_TIME),
    )
    return events.append(transaction, core, _values(transaction, token_id, token), key=token_id)


def record_revoked(
    transaction: Transaction, events: Events, token_id: str, token: StoredToken, by: str
) -> None:
    """Once for each token."""
    made = transaction.by_key(own_lineage(transaction.partition, _TOPIC), token_id)
    # A token that an earlier release made has no node, and nobody knows who made it.
    made = made or record_made(transaction, events, token_id, token, by="")
    if not transaction.marked(REVOCATION, made.header.ref.id.hex()):
        core = pb.Core(kind=kinds.REVOCATION, name=_name(token_id, token), actor=by)
        events.append(transaction, core, _values(transaction, token_id, token), about=made)


def _name(token_id: str, token: StoredToken) -> str:
    return f"{token.scope} token {token_id}"


def _values(transaction: Transaction, token_id: str, token: StoredToken) -> dict[str, str]:
    lineage = token.lineage or transaction.partition
    return {"id": token_id, "scope": token.scope, "actor": token.actor, "lineage": lineage}

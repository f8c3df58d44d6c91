"""Keyed digests, which bind a step to a secret that is never stored.

The key stays in the store, so every copy of the store has it and no bundle does. A digest is of
one lineage, kind, name and actor, and only a caller who could propose that step is given one.
"""

from __future__ import annotations

import hmac
import json
import secrets

from fednode.errors import InvalidInput
from fednode.graph.names import check_lineage
from fednode.partition.auth.caller import Caller
from fednode.store.store import Store
from fednode.store.transaction import Transaction
from fednode.v1 import api_pb2 as api

_KEY = "secret digest key"
_MOST_SECRETS = 100_000


def digests_of(store: Store, request: api.DigestSecretsRequest, caller: Caller) -> list[bytes]:
    caller.check_kind(request.kind)
    caller.check_lineage(check_lineage(request.lineage))
    if len(request.hashes) > _MOST_SECRETS:
        raise InvalidInput(f"a node has at most {_MOST_SECRETS:,} secrets")
    step = json.dumps(
        [request.lineage, request.kind, request.name, caller.acting_as(request.actor)]
    )
    own = hmac.digest(digest_key(store), step.encode(), "sha256")
    return [hmac.digest(own, unkeyed, "sha256") for unkeyed in request.hashes]


def digest_key(store: Store) -> bytes:
    with store.reading() as tables:
        key = tables.meta.get(_KEY)
    return bytes.fromhex(key or store.write(_make_key))


def set_key(transaction: Transaction, key: str) -> None:
    transaction.meta.set(_KEY, key)


def _make_key(transaction: Transaction) -> str:
    """On first use, so that an older store needs no upgrade."""
    if (key := transaction.meta.get(_KEY)) is None:
        set_key(transaction, key := secrets.token_hex(32))
    return key

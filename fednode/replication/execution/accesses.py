"""The access log's rows. Each is one replica's word, so it is checked and names that replica."""

from __future__ import annotations

import json
from typing import Annotated

import msgspec

from fednode.errors import Malformed
from fednode.graph import kinds
from fednode.graph.refs import Ref
from fednode.partition.partition import Partition
from fednode.rpc.handlers import parse
from fednode.store.tables.access import LoggedAccess
from fednode.store.transaction import Transaction
from fednode.trust.manifest import PartitionEntry
from fednode.v1 import api_pb2 as api

ACCESS = "Access"

_MOST_ASKED_BYTES = 16 * 2**10
_MOST_LABEL_CHARACTERS = 200
_MOST_COUNTED = 2**53


class _Asked(msgspec.Struct, forbid_unknown_fields=True):
    targets: list[str]
    count: Annotated[int, msgspec.Meta(ge=0, le=_MOST_COUNTED)]
    show: str


def request_for(grant: Ref, access: LoggedAccess) -> bytes:
    """With as many of the first targets as fit."""
    asked = json.loads(access.asked)
    while len(text := json.dumps(asked)) > _MOST_ASKED_BYTES:
        del asked["targets"][len(asked["targets"]) // 2 :]
    client = access.client[:_MOST_LABEL_CHARACTERS]
    return api.Access(
        grant=str(grant), client=client, asked=text, nodes=access.nodes, error=access.error
    ).SerializeToString()


def keep(partition: Partition, asker: PartitionEntry, request: bytes) -> None:
    """In a block. No row may make the log unreadable."""
    row = parse(api.Access, request)
    if not _is_sound(row):
        raise Malformed(f"{asker.name} sent a row that the access log cannot hold")
    client, id = f"{row.client} at {asker.replica}", Ref.parse(row.grant).id

    def add(transaction: Transaction) -> None:
        grant = transaction.nodes.by_id(id)
        if grant is None or grant.header.core.kind != kinds.GRANT:
            raise Malformed(f"{asker.name} sent a row for no grant")
        now = partition.events.clock()
        access = LoggedAccess(now, grant.position, client, row.asked, row.nodes, row.error)
        transaction.accesses.add(access)

    partition.store.write(add)


def _is_sound(row: api.Access) -> bool:
    if len(row.asked.encode()) > _MOST_ASKED_BYTES or row.nodes > _MOST_COUNTED:
        return False
    try:
        msgspec.json.decode(row.asked, type=_Asked)
    except msgspec.DecodeError:
        return False
    labels = row.client, row.error
    return all(len(one) <= _MOST_LABEL_CHARACTERS and one.isprintable() for one in labels)

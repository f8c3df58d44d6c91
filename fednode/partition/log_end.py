"""Where the log ends, for a caller that waits for more of it."""

from __future__ import annotations

import hashlib

from fednode.errors import InvalidInput
from fednode.store.store import Store
from fednode.tlog.frontier import Frontier
from fednode.v1 import api_pb2 as api


def wait_for_more(store: Store, request: api.WaitRequest) -> api.WaitResponse:
    if request.size > store.size or (request.mark and request.mark != _mark(store, request.size)):
        raise InvalidInput(
            f"this log does not start with the {request.size:,} entries that were read",
            remedy="It may have been restored from a backup. Read it again from the start.",
        )
    store.growth.wait_past(request.size, request.milliseconds / 1000)
    size = store.size
    return api.WaitResponse(size=size, mark=_mark(store, size))


def _mark(store: Store, size: int) -> bytes:
    """Not the root itself, which could confirm a guess at a node that the caller may not read."""
    frontier = store.durable
    if frontier.size != size:
        with store.reading() as tables:
            frontier = Frontier.read(size, tables.tree.reader())
    return hashlib.sha256(b"fednode/v1/log-mark\0" + frontier.root()).digest()

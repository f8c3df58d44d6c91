"""Where the log ends, for a caller that waits for more of it."""

from __future__ import annotations

import hashlib
from functools import partial

from fednode.errors import InvalidInput
from fednode.graph.names import is_under
from fednode.graph.user_input import typed_lineage
from fednode.partition.auth.caller import Caller
from fednode.store.store import Store
from fednode.store.tables.nodes import Filter, candidates
from fednode.tlog.frontier import Frontier
from fednode.v1 import api_pb2 as api


def wait_for_more(store: Store, request: api.WaitRequest, caller: Caller) -> api.WaitResponse:
    lineage = _lineage_to_watch(store, request, caller)
    has_news_by = partial(_has_news, store, lineage, request.size)
    size, has_news = store.growth.wait(lineage, request.milliseconds / 1000, has_news_by)
    # The writer publishes a size a moment after a query can name it.
    size = max(size, request.size)
    return api.WaitResponse(size=size, mark=_mark(store, size), has_news=has_news)


def news_now(store: Store, request: api.WaitRequest, caller: Caller) -> api.WaitResponse:
    lineage, size = _lineage_to_watch(store, request, caller), store.size
    has_news = _has_news(store, lineage, request.size, size)
    return api.WaitResponse(size=size, mark=_mark(store, size), has_news=has_news)


def _lineage_to_watch(store: Store, request: api.WaitRequest, caller: Caller) -> str:
    lineage = caller.narrowed(request.lineage and typed_lineage(request.lineage))
    if request.size > store.size or (request.mark and request.mark != _mark(store, request.size)):
        raise InvalidInput(
            f"this log does not start with the {request.size:,} entries that were read",
            remedy="It may have been restored from a backup. Read it again from the start.",
        )
    return lineage


def _has_news(store: Store, lineage: str, since: int, size: int) -> bool:
    if size <= since or not lineage:
        return size > since
    with store.reading() as tables:
        if is_under(tables.partition, lineage):
            return True
        return next(candidates(tables.session.all, Filter(size, lineage), since), None) is not None


def _mark(store: Store, size: int) -> bytes:
    """Not the root itself, which could confirm a guess at a node that the caller may not read."""
    frontier = store.durable
    if frontier.size != size:
        with store.reading() as tables:
            frontier = Frontier.read(size, tables.tree.reader())
    return hashlib.sha256(b"fednode/v1/log-mark\0" + frontier.root()).digest()

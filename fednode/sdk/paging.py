"""A query that carries on where a busy peer ended it."""

from __future__ import annotations

from collections.abc import Iterator

from fednode.errors import CutOff, Overloaded
from fednode.graph.header import Header
from fednode.sdk.endpoint import Endpoint
from fednode.v1 import api_pb2 as api


def pages_of(endpoint: Endpoint, request: api.QueryRequest) -> Iterator[api.QueryResponse]:
    """For a request with no `limit`. It asks again only after progress, so it always ends."""
    while True:
        last = None
        try:
            for page in endpoint.stream(request, api.QueryResponse):
                last = page if page.nodes else last
                yield page
            return
        except (CutOff, Overloaded):
            # A foreign ancestor has no place in this log, and the first release names no size.
            if last is None or not (last.size and last.nodes[-1].HasField("index")):
                raise
        request.after = str(Header.load(last.nodes[-1].header).ref)
        if not request.pending:
            request.at = last.size

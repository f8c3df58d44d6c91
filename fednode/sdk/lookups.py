"""The SDK's own questions about a run, which cost what they return however long the run is."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from fednode.graph.node import Node
from fednode.sdk.client import Client, node_from
from fednode.v1 import api_pb2 as api


def ask(client: Client, **request: Any) -> list[Node]:
    pages = client.endpoint.stream(api.QueryRequest(**request), api.QueryResponse)
    return [node_from(node) for page in pages for node in page.nodes]


def in_run(client: Client, lineage: str, **request: Any) -> list[Node]:
    """Headers, and none of the runs under the lineage."""
    return ask(client, lineage=lineage, one_run=True, headers_only=True, **request)


def as_needed(client: Client, **request: Any) -> Iterator[Node]:
    """For a caller that may stop early. Each page is twice as long as the last."""
    limit = 1
    while page := ask(client, limit=limit, **request):
        yield from page
        if len(page) != limit:
            return
        request["after"], limit = page[-1].ref, min(2 * limit, 512)


def holds_runs(client: Client, lineage: str) -> bool:
    return bool(ask(client, lineage=lineage, headers_only=True, limit=1))

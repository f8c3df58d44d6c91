"""Nodes, one at a time or in pages."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import dropwhile, islice
from typing import cast

from fednode.errors import InvalidInput
from fednode.graph.fields.exact_json import exact_row, read_json
from fednode.graph.fields.values import JSON
from fednode.graph.node import Node
from fednode.graph.proposal import ref_of
from fednode.graph.refs import Ref
from fednode.sdk.client.client import node_from, query_request
from fednode.sdk.peer import Peer
from fednode.v1 import api_pb2 as api
from fednode.web.json_api.requests import OneNode, SomeNodes
from fednode.web.json_api.responses import JsonRow, NodePage

# As stored. A node that is larger has a page to itself.
PAGE_BYTES = 4 * 2**20
_TEXTS = ("lineage", "kind", "name", "actor", "zone", "key", "pending")


def node(peer: Peer, asked: OneNode) -> JsonRow:
    """Reads one node."""
    return row_of(peer.get(asked.ref))


def nodes(peer: Peer, asked: SomeNodes) -> NodePage:
    """Reads a page of the matching nodes, in the log's order."""
    rows: list[JsonRow] = []
    size = 0
    for stored in _matching(peer, asked):
        size += stored.ByteSize()
        if rows and (len(rows) == asked.limit or size > PAGE_BYTES):
            return NodePage(nodes=rows, next=rows[-1]["ref"])
        rows.append(row_of(node_from(stored)))
    return NodePage(nodes=rows, next=None)


def row_of(one: Node) -> JsonRow:
    """Python can store NaN, which would make a whole page unreadable to most parsers."""
    row = cast("JsonRow", exact_row(one))
    for field in one.encoded_fields:
        is_json = field.encoding == JSON and field.name in row["fields"]
        if is_json and (b"NaN" in field.value or b"Infinity" in field.value):
            try:
                read_json(field.value)
            except InvalidInput:
                row["fields"][field.name] = field.value.decode()
                row["encodings"][field.name] = "repr"
    return row


def _matching(peer: Peer, asked: SomeNodes) -> Iterator[api.StoredNode]:
    texts = {name: getattr(asked, name) for name in _TEXTS}
    request = query_request(
        texts, asked.since, asked.until, asked.descendants_of, asked.headers_only
    )
    request.MergeFrom(api.QueryRequest(at=asked.at, newest=asked.newest or 0))
    request.ancestors_of, request.last_attempt = ref_of(asked.ancestors_of), bool(asked.key)
    after = ref_of(asked.after)
    # Foreign ancestors come first, and have no place in the log for the peer to go on from.
    is_foreign = request.ancestors_of and after and Ref.parse(after).partition != peer.partition
    if not is_foreign:
        request.after, request.limit = after, asked.limit + 1
    found = (one for page in peer.endpoint.stream(request, api.QueryResponse) for one in page.nodes)
    if is_foreign:
        return islice(dropwhile(lambda one: node_from(one).ref != after, found), 1, None)
    return found

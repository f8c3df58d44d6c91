"""What a plan runner reads of its run. It keeps nothing, so a new runner costs no more."""

from __future__ import annotations

from fednode.graph import kinds
from fednode.graph.header import Header
from fednode.sdk.client.client import Client, in_run
from fednode.structure.plan.progress import PlanProgress, StoredTracks
from fednode.structure.run_rules import from_text
from fednode.v1 import api_pb2 as api


def read_into(progress: PlanProgress, client: Client, lineage: str) -> None:
    request = api.QueryRequest(lineage=lineage, one_run=True, headers_only=True, plan_progress=True)
    pages = list(client.endpoint.stream(request, api.QueryResponse))
    headers = [Header.load(node.header) for page in pages for node in page.nodes]
    if pages and pages[0].plan_progress:
        named = {header.ref: header for header in headers}
        progress.restore(from_text(pages[0].plan_progress, StoredTracks), named.__getitem__)
    else:
        for header in headers:
            progress.add(header)


def is_closed(client: Client, lineage: str) -> bool:
    return bool(in_run(client, lineage, kind=kinds.CLOSE, limit=1))

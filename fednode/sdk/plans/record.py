"""What a plan runner reads of its run. It keeps nothing, so a new runner costs no more."""

from __future__ import annotations

from fednode.graph import kinds
from fednode.graph.header import Header
from fednode.graph.node import Node
from fednode.rpc.api_values import RefusalState
from fednode.sdk.client.answers import standing_of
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


def read_answers(progress: PlanProgress, client: Client) -> dict[str, Node]:
    """Drops each approval that is not enough, and gives the denials by their refusals' refs."""
    denials = {}
    for track in progress.tracks.values():
        if track.refusal is None or not track.refusal.core.refusal.approvable:
            continue
        latest = str(track.refusal.ref)
        standing = standing_of(client, latest)
        if standing.denial is not None:
            denials[latest] = standing.denial
        if track.approval is None:
            continue
        if (approved := str(track.approval.parents[0])) != latest:
            standing = standing_of(client, approved)
        if standing.state in (RefusalState.WAITING, RefusalState.DENIED):
            track.approval = None
    return denials


def is_closed(client: Client, lineage: str) -> bool:
    return bool(in_run(client, lineage, kind=kinds.CLOSE, limit=1))

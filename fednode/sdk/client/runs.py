"""Finding runs, and where each stands."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from fednode.graph.node import Node
from fednode.graph.proposal import text_of
from fednode.graph.user_input import When
from fednode.sdk.client.client import Client, node_from, query_request
from fednode.v1 import api_pb2 as api


@dataclass(frozen=True)
class RunSummary:
    """Where a run stands. Its nodes come with no fields, and `waiting` counts up to 100."""

    lineage: str
    nodes: int
    first: Node
    latest: Node
    # The close or the reply that ended it.
    end: Node | None
    waiting: int
    refused: bool
    failed: bool


class RunsPage(NamedTuple):
    runs: list[RunSummary]
    # The `before` of the next page, if there is one.
    next: int | None


def runs_for(client: Client, request: api.ListRunsRequest) -> Iterator[RunSummary]:
    def from_page(page: RunsPage) -> Iterator[RunSummary]:
        yield from page.runs
        while page.next is not None:
            request.before = page.next
            page = page_of_runs(client, request)
            yield from page.runs

    # Read at once, so that an error is raised by this call.
    return from_page(page_of_runs(client, request))


def runs_request(
    lineage: str | None,
    containing: str | None,
    name: str | None,
    actor: str | None,
    status: str | None,
    since: When | None,
    until: When | None,
) -> api.ListRunsRequest:
    texts = {"lineage": lineage, "name": name, "actor": actor}
    as_query = query_request(texts, since, until, None, headers_only=False)
    return api.ListRunsRequest(
        containing=text_of("containing", containing),
        status=text_of("status", status),
        **{field.name: value for field, value in as_query.ListFields()},
    )


def page_of_runs(client: Client, request: api.ListRunsRequest) -> RunsPage:
    page = client.endpoint.call(request, api.ListRunsResponse)
    return RunsPage([*map(_summary, page.runs)], page.next if page.HasField("next") else None)


def _summary(run: api.ListedRun) -> RunSummary:
    latest = node_from(run.latest)
    return RunSummary(
        latest.lineage,
        latest.header.core.seq + 1,
        node_from(run.first),
        latest,
        node_from(run.end) if run.HasField("end") else None,
        run.waiting,
        run.refused,
        run.failed,
    )

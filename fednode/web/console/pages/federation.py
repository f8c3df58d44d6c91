"""Each member with its newest anchor, and whatever is wrong."""

from __future__ import annotations

from starlette.responses import Response

from fednode.errors import Forbidden
from fednode.graph.times import to_datetime
from fednode.v1 import api_pb2 as api
from fednode.web.console.paging import Slice
from fednode.web.console.visit import PageRoute, PageVisit

_MEMBERS_A_PAGE, _CONCERNS_A_PAGE = 24, 10


def _show(visit: PageVisit) -> Response:
    try:
        found = visit.peer.endpoint.call(api.ListMembersRequest(), api.ListMembersResponse)
    except Forbidden:
        return visit.page("federation.html", found=None)
    return visit.page(
        "federation.html",
        found=found,
        members=Slice.of(found.members, visit.query.get("members"), _MEMBERS_A_PAGE),
        concerns=Slice.of(found.concerns, visit.query.get("concerns"), _CONCERNS_A_PAGE),
        to_datetime=to_datetime,
    )


ROUTES = [PageRoute("GET", "federation", "ListMembers", _show)]

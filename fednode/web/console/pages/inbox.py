"""The steps that wait for a person."""

from __future__ import annotations

from starlette.responses import Response

from fednode.sdk.client.client import ask
from fednode.web.console.visit import PageRoute, PageVisit


def _list(visit: PageVisit) -> Response:
    return visit.page("inbox.html", waiting=ask(visit.peer, pending="waiting", limit=20))


ROUTES = [PageRoute("GET", "inbox", "Query", _list)]

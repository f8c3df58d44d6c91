"""What a page is given: who asks, what they asked, and the peer as they may use it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import urlencode

from starlette.datastructures import QueryParams
from starlette.responses import Response

from fednode.partition.auth.caller import Caller
from fednode.sdk.peer import Peer
from fednode.web.console.rendering import html
from fednode.web.console.sign_in.sessions import BrowserSession

STAMP = "Fednode-Stamp"


@dataclass(frozen=True)
class PageVisit:
    peer: Peer
    # Only to choose what to offer. The peer decides what is allowed.
    caller: Caller
    session: BrowserSession
    query: QueryParams
    form: QueryParams
    is_posted: bool = False
    # The `STAMP` of the page that the browser shows, for one that sets its own.
    stamp: str | None = None

    def page(self, template: str, status: int = HTTPStatus.OK, /, **values: object) -> Response:
        return html(template, status, visit=self, **values)

    def redirect(self, page: str, /, **query: str) -> Response:
        target = f"{page}?{urlencode(query)}" if query else page
        return Response(status_code=HTTPStatus.SEE_OTHER, headers={"Location": target})


class PageRoute(NamedTuple):
    """Every page lies in one folder, so links between them are relative."""

    method: str
    page: str
    # The method of the API in whose lane it runs.
    lane: str
    answer: Callable[[PageVisit], Response]

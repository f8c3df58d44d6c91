"""The console's part of the web port: which page a request is for, and whether it may have it."""

from __future__ import annotations

import hmac
from dataclasses import replace
from functools import partial
from http import HTTPStatus
from importlib.resources import files
from mimetypes import guess_type

from starlette.datastructures import MutableHeaders, QueryParams
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import Message, Receive, Scope, Send

from fednode.errors import FednodeError, Forbidden, NotFound
from fednode.partition.auth.caller import Caller
from fednode.rpc.server import bearer_in
from fednode.sdk.peer import Peer
from fednode.web.authenticated import AuthenticatedRequest
from fednode.web.console.pages import evidence, federation, inbox, policy, run, runs
from fednode.web.console.rendering import html
from fednode.web.console.sign_in.sessions import (
    LINK_SECONDS,
    SESSION_SECONDS,
    BrowserSession,
    ShortLived,
)
from fednode.web.console.visit import PageRoute, PageVisit
from fednode.web.json_api.failures import status_for
from fednode.web.lane_endpoint import ServedApi

FOLDER = "/console/"
_COOKIE = "fednode"
_ROUTES = {
    (route.method, route.page): route
    for module in (inbox, runs, run, policy, federation, evidence)
    for route in module.ROUTES
}
_ASSETS = {
    one.name: one
    for package in ("fednode.web.console", "fednode.report.page")
    for one in (files(package) / "assets").iterdir()
    if one.name.endswith((".css", ".js", ".svg"))
}
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


class ConsoleApplication:
    def __init__(self, api: ServedApi) -> None:
        self._api = api
        self._links = ShortLived[BrowserSession](LINK_SECONDS, "this link is used up, or too old")
        self._sessions = ShortLived[BrowserSession](SESSION_SECONDS, "you are not signed in")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, send = Request(scope, receive), partial(_with_headers, send)
        try:
            response = await self._answer(request, scope["path"].removeprefix(FOLDER), send)
        except FednodeError as error:
            response = _failure(error)
        if response is not None:
            await response(scope, receive, send)

    async def _answer(self, request: Request, page: str, send: Send) -> Response | None:
        """None if the answer has been sent."""
        if asset := _ASSETS.get(page.removeprefix("assets/")):
            return Response(asset.read_bytes(), media_type=guess_type(asset.name)[0])
        if (request.method, page) == ("POST", "links"):
            identify = partial(self._with_one_actor, bearer_in(request.headers.items()))
            served = AuthenticatedRequest(self._api, request, "Query", _failure)
            await served.serve(identify, lambda *_: self._link(BrowserSession(identify)), send)
            return None
        if page == "sign-in":
            return self.sign_in(self._links.take(request.query_params.get("code", "")))
        if (route := _ROUTES.get((request.method, page or "inbox"))) is None:
            raise NotFound("the console has no such page", remedy="Go to the inbox.")
        session = self._sessions.get(request.cookies.get(_COOKIE, ""))
        served = AuthenticatedRequest(self._api, request, route.lane, _failure)
        await served.serve(session.identify, partial(_visit, route, session, request), send)
        return None

    def sign_in(self, session: BrowserSession) -> Response:
        response = RedirectResponse(f"{FOLDER}inbox", HTTPStatus.SEE_OTHER)
        response.set_cookie(_COOKIE, self._sessions.add(session), path=FOLDER, httponly=True)
        return response

    def _link(self, session: BrowserSession) -> Response:
        return JSONResponse({"path": f"{FOLDER}sign-in?code={self._links.add(session)}"})

    def _with_one_actor(self, secret: str) -> Caller:
        caller = self._api.identify(secret)
        return replace(caller, actor=caller.actor or "operator")


def _visit(
    route: PageRoute, session: BrowserSession, request: Request, peer: Peer, body: bytes
) -> Response:
    form = QueryParams(body)
    shown = form.get("form_key", "").encode()
    if route.method != "GET" and not hmac.compare_digest(shown, session.form_key.encode()):
        raise Forbidden("this form is from another page or sign-in", remedy="Reload the page.")
    return route.answer(PageVisit(peer, session.identify(), session, request.query_params, form))


def _failure(error: FednodeError) -> Response:
    return html("error.html", status_for(error), error=error)


async def _with_headers(send: Send, message: Message) -> None:
    if message["type"] == "http.response.start":
        MutableHeaders(scope=message).update(_HEADERS)
    await send(message)

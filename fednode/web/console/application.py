"""The console's part of the web port: which page a request is for, and whether it may have it."""

from __future__ import annotations

import hmac
import secrets
import time
from collections.abc import Awaitable, Callable, Collection
from functools import partial
from http import HTTPStatus
from importlib.resources import files
from mimetypes import guess_type

from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import Receive, Scope, Send

from fednode.errors import FednodeError, NotFound, Unauthenticated
from fednode.sdk.peer import Peer
from fednode.trust.addresses import Address
from fednode.web.authenticated import AuthenticatedRequest
from fednode.web.console import guards, rendering
from fednode.web.console.addresses import FIRST_PAGE, ROOT, folder_and_page, page_or_first
from fednode.web.console.pages import evidence, federation, inbox, policy, run, runs
from fednode.web.console.sign_in.browsers import SignedInBrowsers
from fednode.web.console.sign_in.links import SignInLinks, json_failure
from fednode.web.console.sign_in.sessions import SESSION_SECONDS, BrowserSession
from fednode.web.console.visit import STAMP, PageRoute, PageVisit
from fednode.web.json_api.failures import status_for
from fednode.web.lane_endpoint import ServedApi
from fednode.web.transport.server import log_failure

OpenRoute = Callable[[Request], Awaitable[Response]]

# How long an open page goes without being drawn again, while the log does not grow.
_REDRAW_SECONDS = 10


def _who(visit: PageVisit) -> Response:
    caller = visit.caller
    name = rendering.as_text(visit.session.person or caller.actor)
    return JSONResponse({"name": name, "scope": caller.scope, "lineage": caller.lineage})


_ROUTES = {
    (route.method, route.page): route
    for module in (inbox, runs, run, policy, federation, evidence)
    for route in module.ROUTES
} | {(method, "who"): PageRoute(method, "who", "Query", _who) for method in ("GET", "POST")}
_ASSETS = {
    one.name: (one.read_bytes(), guess_type(one.name)[0])
    for package in ("fednode.web.console", "fednode.report.page")
    for one in (files(package) / "assets").iterdir()
    if one.name.endswith((".css", ".js", ".svg"))
}


class ConsoleApplication:
    def __init__(
        self,
        api: ServedApi,
        *,
        listen: Address,
        url: Callable[[], str],
        hosts: Callable[[], Collection[str]],
        log_size: Callable[[], int],
    ) -> None:
        self._api, self._hosts, self._log_size = api, hosts, log_size
        self._stamp_key = secrets.token_bytes()
        self.browsers = SignedInBrowsers()
        self._links = SignInLinks(api, self.browsers, listen, url)
        # By method and page, those that need no session. They run on the event loop.
        self.open_routes: dict[tuple[str, str], OpenRoute] = {
            ("GET", "sign-in"): self._links.open,
            ("GET", "secure-sign-in"): self._links.open_secure,
            ("POST", "sign-in"): self._links.confirm,
        }
        # By its label, the open page that each button leads to, with `next` in its query.
        self.sign_in_buttons: dict[str, str] = {}
        rendering.load("base.html", "error.html", "sign_in/link.html", "sign_in/signed_out.html")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, send = Request(scope, receive), partial(guards.send_guarded, send)
        is_for_link = (request.method, scope["path"]) == ("POST", f"{ROOT}links")
        failure = json_failure if is_for_link else partial(self._failure, request)
        try:
            guards.check_host(request, self._hosts())
            guards.check_not_relayed(request)
            guards.check_size(request)
            await (self._links.serve_new if is_for_link else self._serve)(request, send)
        except FednodeError as error:
            await failure(error)(scope, receive, send)
        except Exception as error:
            log_failure(error)
            inside = FednodeError("the peer failed inside", remedy="Read the peer's log.")
            await failure(inside)(scope, receive, send)

    async def _serve(self, request: Request, send: Send) -> None:
        folder, page = folder_and_page(request.scope["path"])
        method = "GET" if request.method == "HEAD" else request.method
        if response := await self._without_session(request, method, folder, page):
            await response(request.scope, request.receive, send)
            return
        route = _ROUTES.get((method, page))
        is_leaving = (method, page) == ("POST", "sign-out")
        if route is None and page != "signed-out" and not is_leaving:
            raise NotFound("the console has no such page", remedy="Check the address.")
        if method != "GET":
            guards.check_sender(request)
        if is_leaving:
            response = await self.browsers.sign_out(request, folder)
            await response(request.scope, request.receive, send)
            return
        if route is None:
            raise Unauthenticated("you have signed out")
        session = self.browsers.session_of(request, folder)
        failure = partial(self._failure, request)
        served = AuthenticatedRequest(self._api, request, route.lane, failure)
        await served.serve(session.caller, partial(self._visit, route, session, request), send)

    async def _without_session(
        self, request: Request, method: str, folder: str, page: str
    ) -> Response | None:
        if not page:
            first = f"{ROOT}{folder}/{FIRST_PAGE}" if folder else f"{ROOT}{FIRST_PAGE}"
            return RedirectResponse(first, HTTPStatus.SEE_OTHER)
        if asset := _ASSETS.get(page.partition("assets/")[2]):
            # A folder ends with the process, so what is kept there is never of an older release.
            kept = f"private, max-age={SESSION_SECONDS}" if folder else "no-cache"
            return Response(asset[0], headers={"Cache-Control": kept}, media_type=asset[1])
        open_route = None if folder else self.open_routes.get((method, page))
        return await open_route(request) if open_route else None

    def _visit(
        self, route: PageRoute, session: BrowserSession, request: Request, peer: Peer, body: bytes
    ) -> Response:
        # Given bytes, it would read what a script left unescaped as Latin-1.
        form, stamp = QueryParams(body.decode(errors="replace")), self._stamp(session)
        seen, is_posted = request.headers.get(STAMP), route.method != "GET"
        if not is_posted and seen == stamp:
            return Response(status_code=HTTPStatus.NO_CONTENT)
        visit = PageVisit(
            peer, session.caller(), session, request.query_params, form, is_posted, seen
        )
        try:
            if visit.is_posted:
                session.check_form(form.get("form_key", ""))
            response = route.answer(visit)
        except Unauthenticated:
            raise
        except FednodeError as error:
            return visit.page("error.html", status_for(error), error=error, home=FIRST_PAGE)
        response.headers.setdefault(STAMP, stamp)
        return response

    def _stamp(self, session: BrowserSession) -> str:
        """While it stays the same, so does a page. Any token may ask how long the log is."""
        state = f"{self._log_size()} {time.monotonic() // _REDRAW_SECONDS}"
        return hmac.digest(self._stamp_key, f"{state} {session.form_key}".encode(), "sha256").hex()

    def _failure(self, request: Request, error: FednodeError) -> Response:
        folder, page = folder_and_page(request.scope["path"])
        if not isinstance(error, Unauthenticated):
            home = f"{ROOT}{folder}/" if folder else ROOT
            return rendering.html("error.html", status_for(error), error=error, home=home)
        query = request.scope["query_string"].decode(errors="replace")
        is_page = request.method != "POST" and ("GET", page) in _ROUTES
        return rendering.html(
            "sign_in/signed_out.html",
            HTTPStatus.OK if page == "signed-out" else HTTPStatus.UNAUTHORIZED,
            partition=self._api.partition,
            # Whoever follows an address for anyone has lost nothing.
            reason="" if is_page and not folder else str(error),
            was_posted=request.method == "POST" and bool(folder),
            next_page=page_or_first(f"{page}?{query}".removesuffix("?") if is_page else ""),
            buttons=self.sign_in_buttons,
        )

"""The links that `fednode console` prints. Each signs one browser in with a token's rights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from http import HTTPStatus

from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Send

from fednode.errors import FednodeError, InvalidInput
from fednode.graph.names import check_name
from fednode.partition.auth.caller import UNNAMED_OWNER, Caller
from fednode.partition.auth.credentials import id_of
from fednode.rpc.server import bearer_in
from fednode.sdk.peer import Peer
from fednode.trust.addresses import Address, is_loopback
from fednode.web.authenticated import AuthenticatedRequest
from fednode.web.console import guards
from fednode.web.console.addresses import ROOT
from fednode.web.console.rendering import html
from fednode.web.console.sign_in.browsers import SignedInBrowsers
from fednode.web.console.sign_in.sessions import MOST_A_HOLDER, BrowserSession, ShortLived
from fednode.web.json_api.failures import body_for, status_for
from fednode.web.lane_endpoint import ServedApi

LINK_SECONDS = 300


class SignInLinks:
    def __init__(
        self, api: ServedApi, browsers: SignedInBrowsers, listen: Address, url: Callable[[], str]
    ) -> None:
        self._api, self._browsers, self._url = api, browsers, url
        local = listen.for_this_machine
        self._loopback = f"http://{local}" if is_loopback(local.host) else ""
        self._links = ShortLived[tuple[Caller, BrowserSession]](
            LINK_SECONDS, "this link has been used, or is too old", MOST_A_HOLDER
        )

    async def serve_new(self, request: Request, send: Send) -> None:
        """For a token's secret, and never for a cookie: a session cannot prolong itself."""

        def identify() -> Caller:
            if not guards.is_https(request):
                raise InvalidInput("a token is taken only over HTTPS", remedy="Use https://.")
            return self._api.identify(bearer_in(request.headers.items()))

        served = AuthenticatedRequest(self._api, request, "Query", json_failure)
        await served.serve(identify, partial(self._new, request), send)

    async def open(self, request: Request) -> Response:
        """A preview, a prefetch or another site gets a button, and uses nothing up."""
        if guards.is_opened_by_its_user(request):
            return self._use(request)
        code = request.query_params.get("code", "")
        caller, _ = self._links.get(code)
        partition = self._api.partition
        return html(
            "sign_in/link.html", HTTPStatus.OK, partition=partition, caller=caller, code=code
        )

    async def open_secure(self, request: Request) -> Response:
        """A link that was printed with https:// shows up a proxy that leaves no other trace."""
        guards.check_not_relayed(request, is_for_https=True)
        return await self.open(request)

    async def confirm(self, request: Request) -> Response:
        guards.check_sender(request)
        return self._use(request)

    def _use(self, request: Request) -> Response:
        _, session = self._links.take(request.query_params.get("code", ""))
        return self._browsers.sign_in(request, session)

    def _new(self, request: Request, _: Peer, body: bytes) -> Response:
        secret, asked = bearer_in(request.headers.items()), QueryParams(body).get("actor")
        named = "" if asked is None else check_name("an actor", asked)
        actor = self._api.identify(secret).acting_as(named) or UNNAMED_OWNER

        def identify() -> Caller:
            return replace(self._api.identify(secret), actor=actor)

        caller, session = identify(), BrowserSession(identify, holder=f"token {id_of(secret)}")
        code = self._links.add((caller, session), session.holder)
        return JSONResponse(
            {
                "path": f"{ROOT}sign-in?code={code}",
                "https_path": f"{ROOT}secure-sign-in?code={code}",
                "seconds": LINK_SECONDS,
                "actor": actor,
                "scope": caller.scope,
                "url": self._url(),
                # By these the asker can tell whether it shares this machine's loopback.
                "loopback": self._loopback,
                "client": request.scope["client"],
            }
        )


def json_failure(error: FednodeError) -> Response:
    return JSONResponse(body_for(error), status_for(error))

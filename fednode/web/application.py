"""The ASGI application of the web port."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from http import HTTPStatus

import trio
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from fednode.errors import FednodeError, InvalidInput, LimitExceeded
from fednode.graph.fields.exact_json import ascii_json
from fednode.rpc.server import bearer_in
from fednode.sdk.peer import Peer
from fednode.web.authenticated import AuthenticatedRequest
from fednode.web.console.addresses import ROOT
from fednode.web.json_api import openapi, routes
from fednode.web.lane_endpoint import ServedApi

_OTLP_PATHS = ("/v1/traces", "/v1/logs", "/v1/metrics")
_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
_HEADERS_BY_STATUS: dict[int, dict[str, str]] = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.TOO_MANY_REQUESTS: {"Retry-After": "1"},
    HTTPStatus.SERVICE_UNAVAILABLE: {"Retry-After": "1"},
}


class WebApplication:
    def __init__(
        self, api: ServedApi, load_console: Callable[[], ASGIApp], load_otlp: Callable[[], ASGIApp]
    ) -> None:
        self._api = api
        # Loading either would slow the JSON API's first answer.
        self._load_console, self._load_otlp = cache(load_console), cache(load_otlp)
        self._loaded: dict[Callable[[], ASGIApp], ASGIApp] = {}
        # What takes no token takes no lane's thread either.
        self._loader = trio.CapacityLimiter(1)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, path = Request(scope, receive), scope["raw_path"].decode()
        if path.startswith(ROOT) or path in _OTLP_PATHS:
            load = self._load_otlp if path in _OTLP_PATHS else self._load_console
            if load not in self._loaded:
                self._loaded[load] = await trio.to_thread.run_sync(load, limiter=self._loader)
            await self._loaded[load](scope, receive, send)
            return
        is_browser = request.method == "GET" and "text/html" in request.headers.get("accept", "")
        if is_browser and path in ("/", ROOT.removesuffix("/")):
            await RedirectResponse(ROOT, HTTPStatus.SEE_OTHER)(scope, receive, send)
            return
        if scope["scheme"] != "https":
            plain = InvalidInput("the JSON API is served only over HTTPS", remedy="Use https://.")
            await _failure(plain)(scope, receive, send)
            return
        if (request.method, path) == ("GET", openapi.PATH):
            document = await trio.to_thread.run_sync(_document, limiter=self._loader)
            await _json(HTTPStatus.OK, document)(scope, receive, send)
            return
        query = scope["query_string"].decode()
        work = partial(_answer, request.method, f"{path}?{query}" if query else path)
        served = AuthenticatedRequest(self._api, request, _lane_of(request.method, path), _failure)
        await served.serve(
            lambda: self._api.identify(bearer_in(request.headers.items())), work, send
        )


def malformed(status: int) -> Response:
    if status == HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE:
        large = LimitExceeded("the request's address and headers are too large")
        return _json(status, routes.failure(large)[1])
    return _failure(InvalidInput("this is not an HTTP/1.1 request", remedy="Correct the client."))


def _lane_of(method: str, path: str) -> str:
    if method == "POST":
        return "Commit"
    return "Wait" if path.startswith("/v1/approvals/") else "Query"


def _answer(method: str, target: str, peer: Peer, body: bytes) -> Response:
    response = _json(*routes.answer(peer, method, target, body))
    if response.status_code == HTTPStatus.METHOD_NOT_ALLOWED:
        response.headers["Allow"] = routes.method_at(target) or ""
    return response


def _failure(error: FednodeError) -> Response:
    return _json(*routes.failure(error))


def _json(status: int, body: bytes) -> Response:
    headers = _HEADERS | _HEADERS_BY_STATUS.get(status, {})
    return Response(body, status, headers, "application/json")


@cache
def _document() -> bytes:
    return ascii_json(openapi.document()).encode()

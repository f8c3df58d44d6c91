"""The HTTP side of serving as a witness."""

from __future__ import annotations

import socket
from collections.abc import Callable
from contextlib import aclosing
from functools import partial
from http import HTTPStatus
from typing import cast

import trio
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from fednode.errors import FednodeError
from fednode.federation.witness.guest_logs import GuestLogs
from fednode.tlog.witness_protocol import ADD_CHECKPOINT, MAX_REQUEST_BYTES, SIZE_TYPE, Refusal
from fednode.web.transport import server
from fednode.web.transport.connection import HttpService

# For a request's headers, then for its body, and for the client to take the answer.
CLIENT_SECONDS = 5.0

# The peer's own rounds use other threads, so a flood here cannot starve them.
_THREADS = 4
_MOST_CONNECTIONS = 1024


async def serve(guests: GuestLogs, listener: socket.socket) -> None:
    """Runs until it is cancelled, and then gives the requests under way a second to finish."""
    service = HttpService(
        app=_application(guests),
        malformed=lambda status: Response(status_code=status),
        most_connections=_MOST_CONNECTIONS,
        client_seconds=CLIENT_SECONDS,
        grace_seconds=1.0,
    )
    await server.serve(service, listener)


def _application(guests: GuestLogs) -> Starlette:
    threads = trio.CapacityLimiter(_THREADS)

    async def answer(work: Callable[[], bytes]) -> Response:
        try:
            return PlainTextResponse(await trio.to_thread.run_sync(work, limiter=threads))
        except FednodeError as error:
            # Only the code, since a message may name this peer's files.
            raise Refusal(HTTPStatus.SERVICE_UNAVAILABLE, error.code) from None

    async def add_checkpoint(request: Request) -> Response:
        return await answer(partial(guests.add_checkpoint, await _read_body(request)))

    async def checkpoint(request: Request) -> Response:
        return await answer(partial(guests.checkpoint, request.path_params["digest"]))

    app = Starlette(
        routes=[
            Route(f"/{ADD_CHECKPOINT}", add_checkpoint, methods=["POST"]),
            Route("/{digest}/checkpoint", checkpoint, methods=["GET"]),
        ],
        exception_handlers={Refusal: _refuse},
    )
    app.router.redirect_slashes = False
    return app


async def _refuse(_: Request, error: Exception) -> Response:
    refusal = cast(Refusal, error)
    if refusal.status == HTTPStatus.CONFLICT:
        # As a header, because a media type would gain a charset, and clients compare it whole.
        return Response(refusal.body, refusal.status, {"Content-Type": SIZE_TYPE})
    return PlainTextResponse(refusal.body, refusal.status, {"X-Content-Type-Options": "nosniff"})


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    try:
        with trio.fail_after(CLIENT_SECONDS):
            async with aclosing(request.stream()) as chunks:
                async for chunk in chunks:
                    body += chunk
                    if len(body) > MAX_REQUEST_BYTES:
                        limit = f"a request has at most {MAX_REQUEST_BYTES:,} bytes"
                        raise Refusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, limit)
    except (trio.TooSlowError, ClientDisconnect):
        raise Refusal(HTTPStatus.REQUEST_TIMEOUT, "the request did not arrive in time") from None
    return bytes(body)

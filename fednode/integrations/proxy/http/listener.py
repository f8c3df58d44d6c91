"""The proxy's own HTTP server: who may reach it, and which run and session a request is in."""

from __future__ import annotations

import hashlib
import logging
import signal
import socket
from collections.abc import Callable, Collection
from contextlib import aclosing
from dataclasses import dataclass
from typing import cast

import hypercorn.trio
import trio
from hypercorn.config import Config
from hypercorn.typing import ASGIFramework
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from fednode.errors import FednodeError, InvalidInput, PortBusy
from fednode.graph.names import check_lineage
from fednode.integrations.proxy import messages
from fednode.integrations.proxy.gate import Gate, ProxySettings, open_gate
from fednode.integrations.proxy.http import headers
from fednode.integrations.proxy.http.exchange import HttpExchange, HttpSession, Reply
from fednode.integrations.proxy.http.headers import Headers
from fednode.integrations.proxy.http.upstream import JSON, Upstream, read_whole
from fednode.integrations.proxy.messages import Rejected, written
from fednode.integrations.proxy.relay import Relay, Requests
from fednode.trust.addresses import Address, is_loopback

_METHODS = ("GET", "POST", "DELETE", "OPTIONS")
_MOST_CONVERSATIONS = 1000
_BODY_SECONDS = 60.0

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Entrance:
    address: Address
    # Besides loopback, the names by which clients may call it.
    hosts: Collection[str]
    run: str
    # No header may name another run.
    is_run_fixed: bool

    def listen(self) -> socket.socket:
        if not (is_loopback(self.address.host) or self.hosts):
            raise InvalidInput(
                f"whoever can reach {self.address} could make calls with the proxy's token",
                remedy="Listen on 127.0.0.1. Or put a server that checks its callers in front, "
                "and name the host that they call with --allow-host.",
            )
        family = socket.AF_INET6 if ":" in self.address.host else socket.AF_INET
        try:
            return socket.create_server(self.address, family=family)
        except OSError as error:
            raise PortBusy(
                f"cannot listen on {self.address}: {(error.strerror or '').partition(' (')[0]}",
                remedy="Give --listen another address.",
            ) from error


class _Application:
    def __init__(self, gate: Gate, upstream: Upstream, entrance: Entrance) -> None:
        self._gate, self._upstream, self._entrance = gate, upstream, entrance
        # The one that was used longest ago comes first.
        self._conversations: dict[tuple[str, str | bytes], HttpSession] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self._serve(scope, receive, send)
        elif scope["type"] == "lifespan":
            for _ in ("startup", "shutdown"):
                await send({"type": f"{(await receive())['type']}.complete"})
        else:
            await send({"type": "websocket.close"})

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply, data = Reply(send), b""
        try:
            given = headers.read(scope["headers"])
            if problem := self._problem_with(scope, given):
                await reply.whole(problem[0], written(Rejected(problem[1]).answer_to()))
                return
            if scope["method"] == "POST":
                with trio.fail_after(_BODY_SECONDS):
                    async with aclosing(Request(scope, receive).stream()) as chunks:
                        data = await read_whole(chunks)
            body = messages.read_from_client(data) if scope["method"] == "POST" else None
            key = self._key_of(given)
            exchange = HttpExchange(self._upstream, self._conversation(key), given, reply)
            await exchange.run(scope["method"], body, receive)
        except Rejected as rejected:
            await reply.whole(400, written(rejected.answer_to(messages.guessed(data))))
        except (ClientDisconnect, trio.TooSlowError):
            await reply.whole(408, b"", "")
        else:
            if headers.SESSION in given and scope["method"] == "DELETE" and reply.is_success:
                self._close(key, "ClientGone", "The session ended before the server answered.")

    def close(self) -> None:
        for key in list(self._conversations):
            self._close(key, "ProxyStopped", "The proxy was stopped before the server answered.")

    def _problem_with(self, scope: Scope, given: Headers) -> tuple[int, str] | None:
        if not headers.is_from_allowed_host(given, self._entrance.hosts):
            return 403, "the proxy does not serve this Host or Origin. See --allow-host"
        if scope["path"].rstrip("/") not in ("", "/mcp", self._upstream.url.path.rstrip("/")):
            return 404, "the proxy serves /mcp"
        if scope["method"] not in _METHODS:
            return 405, f"the proxy takes {', '.join(_METHODS)}"
        if scope["method"] == "POST" and headers.media_type(given.get("content-type")) != JSON:
            return 415, f"a message is sent as {JSON}"
        return None

    def _key_of(self, given: Headers) -> tuple[str, str | bytes]:
        run = given.get(headers.RUN, self._entrance.run)
        if self._entrance.is_run_fixed and run != self._entrance.run:
            raise Rejected("the proxy was started with --lineage, so no header names another run")
        try:
            check_lineage(run)
        except FednodeError as error:
            raise Rejected(str(error)) from None
        caller = hashlib.sha256(given.get("authorization", "").encode()).digest()
        return run, given.get(headers.SESSION, caller)

    def _conversation(self, key: tuple[str, str | bytes]) -> HttpSession:
        run, session = key
        found = self._conversations.pop(key, None) or HttpSession(
            Relay(self._gate, run), Requests() if isinstance(session, str) else None
        )
        if len(self._conversations) >= _MOST_CONVERSATIONS:
            idle = (one for one, its in self._conversations.items() if not its.relay.is_busy)
            oldest = next(idle, next(iter(self._conversations)))
            self._close(oldest, "ProxyFull", "The proxy had too many sessions to keep this one.")
        self._conversations[key] = found
        return found

    def _close(self, key: tuple[str, str | bytes], kind: str, why: str) -> None:
        if conversation := self._conversations.pop(key, None):
            conversation.relay.close(kind, why)


async def serve(
    settings: ProxySettings, upstream: Upstream, entrance: Entrance, announce: Callable[[], object]
) -> None:
    """Until a signal ends it."""
    config = Config()
    config.errorlog, config.include_server_header, config.graceful_timeout = _log, False, 0.5
    config.bind = [f"fd://{entrance.listen().detach()}"]
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
        async with aclosing(upstream), open_gate(settings) as gate:
            application = _Application(gate, upstream, entrance)

            async def stopped() -> None:
                await anext(signals)
                # First, since a call that waits for an approval would hold the server up.
                gate.wind_down()
                application.close()

            announce()
            await hypercorn.trio.serve(
                cast(ASGIFramework, application), config, shutdown_trigger=stopped, mode="asgi"
            )
            application.close()

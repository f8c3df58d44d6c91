"""One client's connection: hypercorn's HTTP/1.1, on a socket whose every wait has an end.

hypercorn's own server cannot be told to drop a connection, waits for ever on a client that does not
read, and upgrades to HTTP/2 and WebSocket for anyone. So only its protocol is used.
"""

from __future__ import annotations

import math
import socket
import ssl
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, cast

import h11
import trio
from hypercorn import events
from hypercorn.config import Config
from hypercorn.protocol import events as stream_events
from hypercorn.protocol.h11 import H11Protocol
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.typing import H11SendableEvent
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Scope

from fednode.rpc.deadlines import SLOWEST_BYTES_A_SECOND
from fednode.trust.addresses import is_loopback

_TLS_HANDSHAKE = b"\x16"
_READ_BYTES = 64 * 1024
# A socket that is closed on unread bytes is reset, and its client may then never see the answer.
_LINGER_SECONDS = 2.0
_GONE = (trio.BrokenResourceError, trio.ClosedResourceError, OSError)

_CONFIG = Config()
_CONFIG.include_server_header = False
_CONFIG.keep_alive_max_requests = sys.maxsize


@dataclass(frozen=True, kw_only=True)
class HttpService:
    """The application bounds its own wait for a request's body."""

    app: ASGIApp
    # The answer to what is not HTTP, given its status.
    malformed: Callable[[int], Response]
    # Gives the context for each new connection. Without it, there is no TLS.
    tls: Callable[[], ssl.SSLContext] | None = None
    most_connections: int
    # For the handshake and a request's headers, and for the client to take a part of the answer.
    client_seconds: float
    # For the requests that are under way when the server stops.
    grace_seconds: float


class HttpConnection:
    def __init__(self, service: HttpService, accepted: trio.socket.SocketType) -> None:
        self._service = service
        self._socket = accepted
        # When it began to keep the server waiting. Never, while the application works.
        self.waiting_since = trio.current_time()
        self._talking = trio.CancelScope()
        self._life = trio.CancelScope(shield=True)
        self._writing = trio.Lock()
        self._is_idle = True
        self._context = WorkerContext(None)
        self._is_finishing = False

    def finish(self) -> None:
        self._is_finishing = True
        self._life.relative_deadline = 0 if self._is_idle else self._service.grace_seconds

    def abort(self) -> None:
        self._life.cancel()

    async def run(self) -> None:
        with self._socket, self._life, suppress(*_GONE):
            # This also turns Nagle's algorithm off.
            plain = trio.SocketStream(self._socket)
            self._stream: trio.abc.Stream = plain
            self._await_request()
            protocol = None
            with self._talking:
                if (tls := self._service.tls) and not await self._is_plain_on_loopback():
                    secure = trio.SSLStream(plain, tls(), server_side=True, https_compatible=True)
                    self._stream = secure
                    await secure.do_handshake()
                protocol = self._protocol(is_tls=self._stream is not plain)
                async with trio.open_nursery() as self._nursery:
                    while data := await self._read():
                        await protocol.handle(events.RawData(bytes(data)))
                    self._talking.cancel()
            if protocol and protocol.connection.their_state in (h11.SEND_BODY, h11.ERROR):
                await plain.send_eof()
                with trio.move_on_after(_LINGER_SECONDS):
                    while await plain.receive_some(_READ_BYTES):
                        pass

    async def spawn_app(
        self, app: ASGIApp, _config: Config, scope: Scope, send: Callable[[Any], Awaitable[None]]
    ) -> Callable[[Message], Awaitable[None]]:
        """In place of hypercorn's, which hangs once an application has left a body unread."""
        putting, taking = trio.open_memory_channel[Message](2)

        async def put(message: Message) -> None:
            if message["type"] == "http.disconnect":
                putting.close()
                return
            if not message["more_body"]:
                self.waiting_since = math.inf
            with suppress(trio.ClosedResourceError):
                await putting.send(message)

        async def receive() -> Message:
            return await anext(taking, {"type": "http.disconnect"})

        async def run() -> None:
            await app(scope, receive, send)
            await send(None)

        self._nursery.start_soon(run)
        return put

    async def _is_plain_on_loopback(self) -> bool:
        """A browser on this machine is spared the warning of an unknown certificate."""
        ends = self._socket.getpeername()[0], self._socket.getsockname()[0]
        if not all(map(is_loopback, ends)):
            return False
        return await self._socket.recv(1, socket.MSG_PEEK) != _TLS_HANDSHAKE

    def _protocol(self, *, is_tls: bool) -> _OnlyHttp1:
        ends = (self._socket.getpeername()[:2], self._socket.getsockname()[:2])
        # It passes these on, and of a task group it calls only `spawn_app`.
        app, tasks, state = cast("tuple[Any, Any, Any]", (self._service.app, self, {}))
        protocol = _OnlyHttp1(app, _CONFIG, self._context, tasks, state, is_tls, *ends, self._hear)
        protocol.malformed = self._service.malformed
        protocol.is_last = lambda: self._is_finishing
        return protocol

    async def _hear(self, event: events.Event) -> None:
        if isinstance(event, events.RawData):
            await self._write(event.data)
        elif not isinstance(event, events.Updated):
            self._talking.cancel()
        elif event.idle:
            self._await_request()
        else:
            self._is_idle, self.waiting_since = False, trio.current_time()
            self._talking.deadline = math.inf

    def _await_request(self) -> None:
        self._is_idle, self.waiting_since = True, trio.current_time()
        patience = 0 if self._is_finishing else self._service.client_seconds
        self._talking.deadline = self.waiting_since + patience

    async def _read(self) -> bytes | bytearray:
        with suppress(*_GONE):
            # Or a client with Nagle's algorithm waits 40 ms to send what follows.
            if hasattr(socket, "TCP_QUICKACK"):
                self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
            return await self._stream.receive_some(_READ_BYTES)
        return b""

    async def _write(self, data: bytes) -> None:
        self.waiting_since = min(self.waiting_since, trio.current_time())
        seconds = self._service.client_seconds + len(data) / SLOWEST_BYTES_A_SECOND
        with trio.move_on_after(seconds), suppress(*_GONE):
            async with self._writing:
                await self._stream.send_all(data)
            return
        self.abort()
        await trio.lowlevel.checkpoint()


class _OnlyHttp1(H11Protocol):
    malformed: Callable[[int], Response]
    is_last: Callable[[], bool]
    _unsent = b""

    async def stream_send(self, event: stream_events.Event) -> None:
        is_unread = self.connection.their_state is h11.SEND_BODY
        if isinstance(event, stream_events.Response) and (is_unread or self.is_last()):
            event = replace(event, headers=[*event.headers, (b"connection", b"close")])
        await super().stream_send(event)

    async def _send_h11_event(self, event: H11SendableEvent) -> None:
        """An answer's head goes with the start of its body, in one write."""
        try:
            self._unsent += self.connection.send(event) or b""
        except h11.LocalProtocolError:
            # The client's mistake has been answered already.
            if self.connection.their_state is not h11.ERROR:
                raise
        if self._unsent and not isinstance(event, h11.Response):
            data, self._unsent = self._unsent, b""
            await self.send(events.RawData(data))

    async def _check_protocol(self, event: h11.Request) -> None:
        """Never changes to HTTP/2."""

    async def _create_stream(self, request: h11.Request) -> None:
        """Never changes to WebSocket."""
        if any(name == b"upgrade" for name, _ in request.headers):
            headers = [header for header in request.headers if header[0] != b"upgrade"]
            request = h11.Request(
                method=request.method,
                target=request.target,
                headers=headers,
                http_version=request.http_version,
            )
        await super()._create_stream(request)

    async def _send_error_response(self, status_code: int) -> None:
        answer = self.malformed(status_code)
        headers = [*answer.raw_headers, (b"connection", b"close")]
        await self._send_h11_event(h11.Response(status_code=answer.status_code, headers=headers))
        await self._send_h11_event(h11.Data(bytes(answer.body)))
        await self._send_h11_event(h11.EndOfMessage())

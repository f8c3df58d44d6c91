"""The server behind the proxy."""

from __future__ import annotations

from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager, suppress

import httpx
import trio

from fednode.errors import InvalidInput
from fednode.integrations.proxy import messages
from fednode.integrations.proxy.http import headers
from fednode.integrations.proxy.http.events import EventReader
from fednode.integrations.proxy.http.headers import Headers
from fednode.integrations.proxy.lines import TOO_LONG
from fednode.integrations.proxy.messages import Message, TurnedAway, written
from fednode.trust.addresses import is_loopback

JSON, EVENT_STREAM = "application/json", "text/event-stream"

# A tool may take any time, and a stream may be silent.
_TIMEOUT = httpx.Timeout(None, connect=10.0)


class Upstream:
    def __init__(self, url: str) -> None:
        self.url = httpx.URL()
        with suppress(httpx.InvalidURL):
            self.url = httpx.URL(url)
        if self.url.scheme not in ("http", "https") or not self.url.host:
            raise InvalidInput(
                "--upstream is not an HTTP address",
                remedy="Give the server's URL, as in http://127.0.0.1:3001/mcp.",
            )
        self._client = httpx.AsyncClient(
            limits=httpx.Limits(max_connections=None, keepalive_expiry=2.0),
            trust_env=not is_loopback(self.url.host),
        )

    @asynccontextmanager
    async def send(
        self, method: str, given: Headers, body: object
    ) -> AsyncIterator[httpx.Response]:
        sent = headers.passed(given.items())
        if body is not None:
            sent.append((b"content-type", JSON.encode()))
        # Not made by the client, which would add one caller's cookies to another's request.
        request = httpx.Request(
            method,
            self.url,
            headers=sent,
            content=None if body is None else written(body),
            extensions={"timeout": _TIMEOUT.as_dict()},
        )
        response = await self._client.send(request, stream=True)
        try:
            yield response
        finally:
            with trio.CancelScope(shield=True):
                await response.aclose()

    async def ask(self, given: Headers, request: Message) -> Message | None:
        """A request of the proxy's own, in the session and with the credentials of a client's."""
        own = headers.for_own_request(given, request["method"])
        with suppress(httpx.HTTPError):
            async with self.send("POST", own, request) as response:
                # With 404, a server says that the session has ended.
                status = response.status_code
                if status == 401 or (status == 404 and headers.SESSION in given):
                    raise TurnedAway(status, headers_of(response))
                if not is_stream(response):
                    return _answer_in(await read_whole(response.aiter_bytes()), request)
                async for event in EventReader(response.aiter_bytes()):
                    if answer := _answer_in(event.data or b"", request):
                        return answer
        return None

    async def aclose(self) -> None:
        await self._client.aclose()


def headers_of(response: httpx.Response) -> list[tuple[bytes, bytes]]:
    raw = response.headers.raw
    return headers.passed((name.decode("latin-1"), value.decode("latin-1")) for name, value in raw)


def is_stream(response: httpx.Response) -> bool:
    return headers.media_type(response.headers.get("content-type")) == EVENT_STREAM


async def read_whole(chunks: AsyncIterable[bytes]) -> bytes:
    data = bytearray()
    async for chunk in chunks:
        data += chunk
        if len(data) > messages.MOST_BYTES:
            return TOO_LONG
    return bytes(data)


def _answer_in(data: bytes, request: Message) -> Message | None:
    parts = messages.parts_of(messages.read_from_server(data))
    return next((one for one in parts if one.get("id") == request["id"]), None)

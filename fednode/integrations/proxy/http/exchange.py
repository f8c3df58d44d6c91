"""One HTTP request on its way to the server, and the answer on its way back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import httpx
import trio
from starlette.types import Receive, Send

from fednode.integrations.proxy import messages
from fednode.integrations.proxy.http import headers
from fednode.integrations.proxy.http.events import EventReader
from fednode.integrations.proxy.http.headers import Headers
from fednode.integrations.proxy.http.upstream import (
    EVENT_STREAM,
    JSON,
    Upstream,
    headers_of,
    is_stream,
    read_whole,
)
from fednode.integrations.proxy.messages import Message, written
from fednode.integrations.proxy.relay import Delivery, Relay, Request, Requests, remember

_CLIENT_GONE = "ClientGone", "The client left before the server answered."
_SERVER_GONE = "ServerGone", "The server gave no answer."
_MOST_CUT_OFF = 1000


@dataclass
class HttpSession:
    """A session, or else all the requests in one run that carry the same credentials."""

    relay: Relay
    session: Requests | None
    # With no session, an event's id is all that leads back to its stream's requests.
    by_event: dict[str | int, Requests] = field(default_factory=dict)
    # Their streams have ended with no answer, and a client may never ask for the rest.
    _cut_off: list[Request] = field(default_factory=list)

    def keep_for_resuming(self, requests: list[Request]) -> None:
        self._cut_off = [one for one in self._cut_off + requests if not one.over.is_set()]
        while len(self._cut_off) > _MOST_CUT_OFF:
            self.relay.give_up(self._cut_off.pop(0), *_CLIENT_GONE)


@dataclass
class Reply:
    """The client's side of an exchange."""

    send: Send
    status: int | None = None

    @property
    def is_success(self) -> bool:
        return 200 <= (self.status or 0) < 300

    async def begin(self, status: int, media: str, extra: Sequence[tuple[bytes, bytes]]) -> None:
        self.status = status
        sent = [*extra, *([(b"content-type", media.encode("latin-1", "replace"))] if media else [])]
        await self.send({"type": "http.response.start", "status": status, "headers": sent})

    async def write(self, data: bytes, *, more: bool = False) -> None:
        # The end of a reply looks like a client that left, and must still free the connection.
        with trio.CancelScope(shield=not more):
            await self.send({"type": "http.response.body", "body": data, "more_body": more})

    async def whole(
        self, status: int, data: bytes, media: str = JSON, extra: Sequence[tuple[bytes, bytes]] = ()
    ) -> None:
        await self.begin(status, media, [*extra, (b"content-length", b"%d" % len(data))])
        await self.write(data)


class HttpExchange:
    def __init__(
        self, upstream: Upstream, conversation: HttpSession, given: Headers, reply: Reply
    ) -> None:
        self._upstream, self._conversation, self._relay = upstream, conversation, conversation.relay
        self._headers, self._reply = given, reply
        resumed = conversation.by_event.get(given.get(headers.LAST_EVENT, ""))
        self._table = conversation.session or resumed or Requests()
        self._requests: list[Request] = []
        # The client has an event's id, with which it can ask for the rest of the stream.
        self._can_resume = False

    async def run(
        self, method: str, body: Message | list[Message] | None, receive: Receive
    ) -> None:
        """Raises `Rejected`, before any reply."""
        if body is not None:
            headers.check_routing(self._headers, body)
            ask = partial(self._upstream.ask, self._headers)
            self._requests = self._relay.accept(body, self._table, ask)
        rejected = None
        async with trio.open_nursery() as tasks:
            tasks.start_soon(self._watch_client, receive, tasks.cancel_scope)
            try:
                if await self._is_admitted():
                    await self._forward(method, body)
            except messages.Rejected as error:
                rejected = error
            except messages.TurnedAway as away:
                await self._reply.whole(away.status, b"", "", away.headers)
            tasks.cancel_scope.cancel()
        self._conversation.keep_for_resuming(self._requests)
        if rejected is not None:
            raise rejected

    async def _is_admitted(self) -> bool:
        for request in (one for one in self._requests if not one.is_sent):
            check = partial(headers.check_params, self._headers, request.message)
            answer = await self._relay.judge(request, check)
            if not request.is_sent:
                id, why = request.message["id"], "The call was cancelled."
                answer = answer or messages.error_for(id, messages.INTERNAL_ERROR, why)
                await self._reply.whole(200, written(answer))
                return False
        return True

    async def _watch_client(self, receive: Receive, exchange: trio.CancelScope) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        for request in self._requests:
            # In the newer era, to hang up is to cancel. In the older, the server carries on.
            if not request.is_sent or messages.is_modern(request.message):
                self._relay.give_up(request, *_CLIENT_GONE)
            elif request.admitted is not None:
                await request.over.wait()
            elif not self._can_resume:
                self._relay.give_up(request, *_CLIENT_GONE)
        exchange.cancel()

    async def _forward(self, method: str, body: object) -> None:
        try:
            async with self._upstream.send(method, self._headers, body) as response:
                extra = headers_of(response)
                if response.is_success and is_stream(response):
                    await self._reply.begin(response.status_code, EVENT_STREAM, extra)
                    await self._pass_events(response)
                else:
                    await self._pass_body(response, extra)
                    return
        except httpx.HTTPError:
            if self._reply.status is None:
                await self._fail("The proxy got no answer from the server.")
                return
        if not self._can_resume:
            for error in await self._unanswered():
                await self._reply.write(b"data: %s\n\n" % written(error), more=True)
        await self._reply.write(b"")

    async def _pass_events(self, response: httpx.Response) -> None:
        async for event in EventReader(response.aiter_bytes()):
            data = await self._passed(event.data or b"") if event.is_message else None
            if id := event.marks.get(b"id"):
                self._can_resume = not any(messages.is_modern(r.message) for r in self._requests)
                if self._conversation.session is None:
                    remember(self._conversation.by_event, id.decode("latin-1"), self._table)
            await self._reply.write(event.written_with(data), more=True)

    async def _pass_body(self, response: httpx.Response, extra: list[tuple[bytes, bytes]]) -> None:
        status, data = response.status_code, await read_whole(response.aiter_bytes())
        if 300 <= status < 400:
            await self._fail("The server redirects. Give the proxy its final URL.")
        elif response.is_error and "result" not in _keys_in(data):
            # Such as a demand for credentials, which the client must get as it is.
            await self._passed(data)
            await self._unanswered(f"The server answered with the status {status}.")
            await self._reply.whole(status, data, response.headers.get("content-type", ""), extra)
        else:
            passed, errors = await self._passed(data), await self._unanswered()
            if errors and passed is None:
                status, passed = 200, written(errors[0] if len(errors) == 1 else errors)
            elif self._requests and passed is None:
                # The client has cancelled it.
                status = 202
            await self._reply.whole(status, passed or b"", JSON if passed else "", extra)

    async def _passed(self, data: bytes) -> bytes | None:
        body = messages.read_from_server(data)
        found = [self._relay.from_server(one, self._table) for one in messages.parts_of(body)]
        ready = await _when_recorded(found)
        return written(ready if isinstance(body, list) else ready[0]) if ready else None

    async def _unanswered(self, why: str = _SERVER_GONE[1]) -> list[Message]:
        found = [self._relay.give_up(one, _SERVER_GONE[0], why) for one in self._requests]
        for request in self._requests:
            # No answer can follow, so a client that has signed in may send the same id again.
            self._table.given_up.pop(request.message["id"], None)
        return await _when_recorded(found)

    async def _fail(self, why: str) -> None:
        errors = await self._unanswered(why)
        error = errors[0] if errors else messages.error_for(None, messages.INTERNAL_ERROR, why)
        await self._reply.whole(502, written(error))


async def _when_recorded(deliveries: list[Delivery | None]) -> list[Message]:
    return [message for one in deliveries if one and (message := await one.when_recorded())]


def _keys_in(data: bytes) -> set[str]:
    return {key for one in messages.parts_of(messages.guessed(data)) for key in one}

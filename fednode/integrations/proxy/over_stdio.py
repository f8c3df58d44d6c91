"""The proxy between its own standard input and output and those of a server that it started."""

from __future__ import annotations

import logging
import os
import signal
from contextlib import suppress

import trio

from fednode.integrations.proxy import messages
from fednode.integrations.proxy.child import Child
from fednode.integrations.proxy.gate import Gate, ProxySettings, open_gate
from fednode.integrations.proxy.lines import Lines
from fednode.integrations.proxy.messages import Id, Message, Rejected, written
from fednode.integrations.proxy.relay import Delivery, Relay, Request, Requests

# How long a server may go on once its input has ended, and its output once it has exited.
_FINISH_SECONDS, _DRAIN_SECONDS = 5.0, 1.0
_FAREWELL_SECONDS = 5.0

_log = logging.getLogger(__name__)


class _Pipe:
    def __init__(self, descriptor: int) -> None:
        self.stream = trio.lowlevel.FdStream(descriptor)
        self._turn = trio.StrictFIFOLock()

    async def send(self, body: object) -> None:
        """The end of the other side is noticed where it is read."""
        data = written(body) + b"\n"
        if not self._turn.locked():
            # Nearly always it fits, and each turn of the event loop would delay a call.
            with suppress(OSError):
                data = data[os.write(self.stream.fileno(), data) :]
            if not data:
                return
        async with self._turn:
            with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
                await self.stream.send_all(data)

    async def close(self) -> None:
        async with self._turn:
            await self.stream.aclose()


class _Session:
    def __init__(self, gate: Gate, run: str, child: Child, sending: trio.Nursery) -> None:
        self._gate, self._relay = gate, Relay(gate, run)
        self._child, self._sending = child, sending
        self._client, self._server = _Pipe(os.dup(1)), _Pipe(child.input)
        self._table = Requests()
        self._own: dict[Id, trio.MemorySendChannel[Message]] = {}
        self._why = "ServerGone", "The server ended before it answered."

    async def run(self) -> int:
        with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
            async with trio.open_nursery() as tasks:
                for work in (self._read_client, self._read_server, self._watch_child):
                    tasks.start_soon(work, tasks.cancel_scope)
                try:
                    await anext(signals)
                    self._why = "ProxyStopped", "The proxy was stopped before the server answered."
                    tasks.cancel_scope.cancel()
                finally:
                    # Calls that are being judged end with these, and `tasks` waits for them.
                    self._gate.wind_down()
                    while self._own:
                        self._own.popitem()[1].close()
                    self._server.stream.close()
                    for delivery in self._relay.close(*self._why):
                        self._sending.start_soon(self._deliver, [delivery], False)
            return await self._child.end()

    async def _read_client(self, session: trio.CancelScope) -> None:
        async with trio.lowlevel.FdStream(os.dup(0)) as stream, trio.open_nursery() as judging:
            async for line in Lines(stream):
                if line.strip():
                    await self._from_client(line, judging)
            self._relay.stop_waiting()
        self._why = "ClientGone", "The client left before the server answered."
        session.deadline = min(session.deadline, trio.current_time() + _FINISH_SECONDS)
        await self._server.close()

    async def _from_client(self, line: bytes, judging: trio.Nursery) -> None:
        try:
            body = messages.read_from_client(line)
            requests = self._relay.accept(body, self._table, self._ask)
        except Rejected as rejected:
            await self._client.send(rejected.answer_to(messages.guessed(line)))
            return
        if requests and not requests[0].is_sent:
            judging.start_soon(self._judge, requests[0])
        else:
            await self._server.send(body)

    async def _judge(self, request: Request) -> None:
        if (answer := await self._relay.judge(request)) is not None:
            self._sending.start_soon(self._client.send, answer)
        elif request.is_sent:
            await self._server.send(request.message)

    async def _ask(self, request: Message) -> Message | None:
        if self._server.stream.fileno() < 0:
            return None
        self._own[request["id"]], answers = trio.open_memory_channel[Message](1)
        try:
            await self._server.send(request)
            return await anext(answers, None)
        finally:
            self._own.pop(request["id"], None)

    async def _read_server(self, session: trio.CancelScope) -> None:
        async with trio.lowlevel.FdStream(self._child.output) as stream:
            async for line in Lines(stream):
                if (body := messages.read_from_server(line)) is not None:
                    await self._from_server(body)
                elif line.strip():
                    _log.warning("a line from the server is not JSON-RPC, and was dropped")
        session.cancel()

    async def _from_server(self, body: Message | list[Message]) -> None:
        deliveries = []
        for message in messages.parts_of(body):
            id = None if "method" in message else message.get("id")
            if isinstance(id, str) and id in self._own:
                self._own.pop(id).send_nowait(message)
            elif delivery := self._relay.from_server(message, self._table):
                deliveries.append(delivery)
        if any(one.after and not one.after.over.is_set() for one in deliveries):
            self._sending.start_soon(self._deliver, deliveries, isinstance(body, list))
        else:
            await self._deliver(deliveries, isinstance(body, list))

    async def _deliver(self, deliveries: list[Delivery], is_batch: bool) -> None:
        if ready := [message for one in deliveries if (message := await one.when_recorded())]:
            await self._client.send(ready if is_batch else ready[0])

    async def _watch_child(self, session: trio.CancelScope) -> None:
        """A process that it started may keep its output open."""
        await self._child.exited()
        session.deadline = min(session.deadline, trio.current_time() + _DRAIN_SECONDS)


async def serve(settings: ProxySettings, run: str, child: Child) -> int:
    """Gives the server's exit status."""
    was_blocking = os.get_blocking(1)
    try:
        async with open_gate(settings) as gate, trio.open_nursery() as sending:
            status = await _Session(gate, run, child, sending).run()
            sending.cancel_scope.deadline = trio.current_time() + _FAREWELL_SECONDS
    finally:
        os.set_blocking(1, was_blocking)
    return status

"""Accepting a bounded number of connections, and ending them in good order."""

from __future__ import annotations

import logging
import socket
import traceback

import trio

from fednode.rpc.load import STALLED_SECONDS
from fednode.web.transport.connection import HttpConnection, HttpService

_PAUSE_SECONDS = 0.02

_log = logging.getLogger(__name__)


async def serve(service: HttpService, listener: socket.socket) -> None:
    """Runs until it is cancelled. It then closes the port, and lets what was begun finish."""
    connections: set[HttpConnection] = set()

    async def converse(connection: HttpConnection) -> None:
        try:
            await connection.run()
        except Exception as error:  # Nothing that a client sends may end the peer.
            log_failure(error)
        finally:
            connections.remove(connection)

    async with trio.open_nursery() as nursery:
        try:
            with trio.socket.from_stdlib_socket(listener) as accepting:
                while True:
                    accepted = await _accept(accepting, connections, service.most_connections)
                    connections.add(connection := HttpConnection(service, accepted))
                    nursery.start_soon(converse, connection)
        finally:
            for connection in connections:
                connection.finish()


def log_failure(error: BaseException) -> None:
    """Without its message, which may quote what a client sent."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    place = "".join(traceback.format_tb(error.__traceback__))
    _log.error("an HTTP request failed with %s:\n%s", type(error).__name__, place)


async def _accept(
    accepting: trio.socket.SocketType, connections: set[HttpConnection], most: int
) -> trio.socket.SocketType:
    """A newcomer takes the place of whoever has stalled longest, or else waits in the backlog."""
    while True:
        await trio.lowlevel.wait_readable(accepting)
        if len(connections) >= most:
            slowest = min(connections, key=lambda one: one.waiting_since)
            is_stalled = trio.current_time() - slowest.waiting_since > STALLED_SECONDS
            if is_stalled:
                slowest.abort()
            await trio.sleep(0 if is_stalled else _PAUSE_SECONDS)
            continue
        try:
            return (await accepting.accept())[0]
        except OSError:
            # The client has left already, or the process has no file descriptor to spare.
            await trio.sleep(_PAUSE_SECONDS)

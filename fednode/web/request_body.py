"""A request's body, passed from the event loop to the thread that serves it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import chain
from queue import SimpleQueue

import trio
from starlette.requests import Request

from fednode.errors import FednodeError, InvalidInput, LimitExceeded, Overloaded
from fednode.rpc.deadlines import seconds_for
from fednode.rpc.load import RequestMemory, ServedCall
from fednode.rpc.methods import MAX_MESSAGE_BYTES

# The loop reads no more than this ahead of the thread, and so of authentication.
PIECE_BYTES = 64 * 1024
# The cause of the one `InvalidInput` that a resend may cure.
LATE_BODY = "late-body"


class RequestBody:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._loop = trio.lowlevel.current_trio_token()
        # Each piece but the last has at least PIECE_BYTES, and the last says that it is.
        self._pieces: SimpleQueue[tuple[bytes, bool] | FednodeError] = SimpleQueue()
        self._wanted = trio.Semaphore(0)

    async def pump(self) -> None:
        """On the loop."""
        has_more = True
        while has_more:
            piece = bytearray()
            with trio.move_on_after(seconds_for(PIECE_BYTES)) as waiting:
                while has_more and len(piece) < PIECE_BYTES:
                    message = await self._request.receive()
                    if message["type"] != "http.request":
                        self.end()
                        return
                    piece += message["body"]
                    has_more = message["more_body"]
            if waiting.cancelled_caught:
                late = InvalidInput("the request did not arrive in time", remedy="Send it again.")
                late.cause = LATE_BODY
                self._pieces.put(late)
                return
            self._pieces.put((bytes(piece), has_more))
            if has_more:
                await self._wanted.acquire()

    def end(self) -> None:
        """From any thread. The one that waits for more stops."""
        self._pieces.put(Overloaded("the request was ended while its body was awaited"))

    def read(self, call: ServedCall, memory: RequestMemory, held: ExitStack) -> bytes:
        """On the call's thread. It is counted in `memory` until `held` closes."""
        stated, pieces = self._stated_size(), call.receiving(self._each())
        if stated is None:
            # Most that come in chunks are small, and need no place among the large.
            first = next(pieces)
            stated = len(first) if len(first) < PIECE_BYTES else None
            pieces = chain([first], pieces)
        return memory.read(call, _joined(pieces), stated, held) or b""

    def _stated_size(self) -> int | None:
        headers = self._request.headers
        if "transfer-encoding" in headers:
            return None
        return _checked(int(headers.get("content-length", 0)))

    def _each(self) -> Iterator[bytes]:
        has_more = True
        while has_more:
            if isinstance(taken := self._pieces.get(), FednodeError):
                raise taken
            piece, has_more = taken
            if has_more:
                with suppress(trio.RunFinishedError):
                    self._loop.run_sync_soon(self._wanted.release)
            yield piece


def _joined(pieces: Iterator[bytes]) -> Iterator[bytes]:
    body = bytearray()
    for piece in pieces:
        _checked(len(body) + len(piece))
        body += piece
    yield bytes(body)


def _checked(size: int) -> int:
    if size > MAX_MESSAGE_BYTES:
        raise LimitExceeded(f"the request is larger than {MAX_MESSAGE_BYTES:,} bytes")
    return size

"""One owner's answer to a fetch, checked while it arrives so that owner and auditor overlap."""

from __future__ import annotations

import io
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, BinaryIO

from fednode.errors import FednodeError, NoAnswer
from fednode.graph.allowance import current
from fednode.graph.refs import Ref
from fednode.sdk.endpoint import Endpoint
from fednode.store.deadlines import SLOWEST_BYTES_A_SECOND
from fednode.v1 import api_pb2 as api

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_HELD_OF_A_REF = 256
# To connect and to answer, since a fetch may put thousands of small questions.
_SECONDS_A_CALL = 2


class Unanswered(Exception):
    """The call failed. It is no `FednodeError`, so no reader can take it for a damaged bundle."""

    def __init__(self, error: FednodeError) -> None:
        super().__init__(str(error))
        self.error = error


class Patience:
    """The waiting that one owner has left in a fetch. What it sends earns some back.

    It is never more than at the start, so a quick beginning buys no long silence.
    """

    def __init__(self, seconds: int) -> None:
        self._most = seconds
        self._left = float(seconds)

    def replies(self, owner: Endpoint, request: api.FetchRequest) -> Iterator[api.FetchResponse]:
        replies, earned = owner.stream(request, api.FetchResponse), float(_SECONDS_A_CALL)
        while (reply := self._next(owner, replies, earned)) is not None:
            earned = len(reply.chunk) / SLOWEST_BYTES_A_SECOND
            yield reply

    def _next(
        self, owner: Endpoint, replies: Iterator[api.FetchResponse], earned: float
    ) -> api.FetchResponse | None:
        if self._left > 0:
            self._left = min(self._left + earned, self._most)
            began, timer = time.monotonic(), threading.Timer(self._timeout(), self._cut, [owner])
            timer.daemon = True
            timer.start()
            try:
                return next(replies, None)
            except FednodeError:
                if self._left > 0:
                    raise
            finally:
                timer.cancel()
                self._left -= time.monotonic() - began
        raise NoAnswer(
            f"{owner.partition} answers more slowly than the limit wait={self._most} allows",
            remedy=f"If you expect that, add --limit wait={4 * self._most}, or in Python "
            'limits={"wait": ...}.',
        )

    def _timeout(self) -> float:
        return min(self._left, threading.TIMEOUT_MAX)

    def _cut(self, owner: Endpoint) -> None:
        self._left = 0
        owner.close()


class Answer(io.RawIOBase):
    """The replies' chunks as one stream. Every byte that is read is also in `copy`."""

    def __init__(self, replies: Iterator[api.FetchResponse], copy: BinaryIO) -> None:
        self.elsewhere: set[Ref] = set()
        self.behind = False
        self._replies = replies
        self._copy = copy
        self._chunk = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer) -> int:
        try:
            while not (size := self._chunk.readinto(buffer)):
                reply = next(self._replies, None)
                if reply is None:
                    break
                self._take(reply)
        except FednodeError as error:
            raise Unanswered(error) from error
        return size

    def _take(self, reply: api.FetchResponse) -> None:
        chunk = reply.chunk
        if allowance := current():
            # The reader counts what is in the chunks.
            allowance.hold(sum(_HELD_OF_A_REF + 2 * len(ref) for ref in reply.elsewhere))
        self._copy.write(chunk)
        self._chunk = io.BytesIO(chunk)
        self.elsewhere.update(map(Ref.parse, reply.elsewhere))
        self.behind |= reply.behind

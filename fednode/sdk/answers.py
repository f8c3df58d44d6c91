"""One owner's answer to a fetch, checked while it arrives so that owner and auditor overlap."""

from __future__ import annotations

import io
from collections.abc import Iterator
from typing import TYPE_CHECKING, BinaryIO

from fednode.errors import FednodeError
from fednode.graph.allowance import current
from fednode.graph.refs import Ref
from fednode.v1 import api_pb2 as api

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_HELD_OF_A_REF = 256


class Unanswered(Exception):
    """The call failed. It is no `FednodeError`, so no reader can take it for a damaged bundle."""

    def __init__(self, error: FednodeError) -> None:
        super().__init__(str(error))
        self.error = error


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

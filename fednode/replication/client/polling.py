"""One call to every replica at once, and their answers as they come."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from functools import partial
from typing import Generic, TypeVar

from google.protobuf.message import DecodeError

from fednode.errors import FednodeError, Malformed, NoAnswer
from fednode.rpc.client import Connection
from fednode.rpc.credentials import ReplicaAddress
from fednode.v1 import replica_pb2 as wire

T = TypeVar("T")

# A replica that hangs fails its keepalive much sooner.
LONG_CALL_SECONDS = 3600.0
# Each takes a thread, and a replica that hangs ends none of them early.
_MOST_CALLS = 256


class ReplicaLine:
    def __init__(self, partition: str, listed: ReplicaAddress, shown: str) -> None:
        self.listed, self.name = listed, listed.name
        who, pinned = f"{listed.name} of {partition}", listed.certificate.encode()
        self.connection = Connection(who, listed.address, pinned, secret=shown)
        self.room = threading.Semaphore(_MOST_CALLS)
        self.shown = shown

    def showing(self, shown: str) -> ReplicaLine:
        """The same connection, for another token."""
        line = copy(self)
        line.shown = shown
        return line

    def ask(self, request: wire.AskRequest, seconds: float) -> wire.AskResponse:
        return self.connection.call(request, wire.AskResponse, seconds, self.shown)

    def more(self, cursor: bytes) -> wire.Answer:
        request = wire.MoreRequest(cursor=cursor)
        return self.connection.call(
            request, wire.MoreResponse, LONG_CALL_SECONDS, self.shown
        ).answer


class Poll(Generic[T]):
    def __init__(self) -> None:
        self.left = 0
        # Once it is set, the wait for each further answer is this short.
        self.patience: float | None = None
        self._arrived: queue.SimpleQueue[tuple[ReplicaLine, T | FednodeError]] = queue.SimpleQueue()

    def start(self, line: ReplicaLine, work: Callable[[], T]) -> None:
        self.left += 1
        if line.room.acquire(blocking=False):
            threading.Thread(target=self._run, args=(line, work), daemon=True).start()
        else:
            self._arrived.put((line, NoAnswer(f"{line.name} answers none of its calls")))

    def __iter__(self) -> Iterator[tuple[ReplicaLine, T | FednodeError]]:
        while self.left:
            try:
                arrived = self._arrived.get(timeout=self.patience)
            except queue.Empty:
                return
            self.left -= 1
            yield arrived

    def _run(self, line: ReplicaLine, work: Callable[[], T]) -> None:
        said: T | FednodeError = NoAnswer(f"the call to {line.name} failed")
        try:
            said = work()
        except FednodeError as error:
            said = error
        except DecodeError:
            said = Malformed(f"the answer of {line.name} cannot be read")
        finally:
            line.room.release()
            self._arrived.put((line, said))


def poll_each(lines: Iterable[ReplicaLine], work: Callable[[ReplicaLine], T]) -> Poll[T]:
    poll = Poll[T]()
    for line in lines:
        poll.start(line, partial(work, line))
    return poll

"""One call to every replica at once, and their answers as they come."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from functools import partial
from typing import Any, Generic, TypeVar
from weakref import WeakSet

from google.protobuf.message import DecodeError

from fednode.errors import FednodeError, Malformed, NoAnswer
from fednode.processes import GRPC, in_children
from fednode.rpc.client import Connection
from fednode.rpc.credentials import ReplicaAddress
from fednode.v1 import replica_pb2 as wire

T = TypeVar("T")

# A replica that hangs fails its keepalive much sooner.
LONG_CALL_SECONDS = 3600.0
# Each takes a thread, and a replica that hangs ends none of them early.
_MOST_CALLS = 256


_lines: WeakSet[ReplicaLine] = WeakSet()


def _drop_unwanted_calls() -> None:
    for line in list(_lines):
        line.drop_unwanted_calls()


GRPC.while_shutting.append(_drop_unwanted_calls)


class ReplicaLine:
    def __init__(self, partition: str, listed: ReplicaAddress, shown: str) -> None:
        self.listed, self.name = listed, listed.name
        who, pinned = f"{listed.name} of {partition}", listed.certificate.encode()
        self._dial = partial(Connection, who, listed.address, pinned, secret=shown)
        # In a list, so that the lines that `showing` gives follow it when it is replaced.
        self._connection = [self._dial()]
        self.room = threading.Semaphore(_MOST_CALLS)
        self.shown = shown
        # The poll of each call that is under way.
        self.polls: list[Poll[Any]] = []
        _lines.add(self)
        in_children(self, _lines.discard)

    @property
    def connection(self) -> Connection:
        return self._connection[0]

    def showing(self, shown: str) -> ReplicaLine:
        """The same connection, for another token."""
        line = copy(self)
        line.shown = shown
        return line

    def drop_unwanted_calls(self) -> None:
        """Or one replica that hangs would keep a fork waiting, and leave its child no gRPC."""
        if (polls := self.polls[:]) and not any(poll.is_awaited for poll in polls):
            hung, self._connection[0] = self.connection, self._dial()
            hung.close()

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
        self.is_awaited = True
        # Once it is set, the wait for each further answer is this short.
        self.patience: float | None = None
        self._arrived: queue.SimpleQueue[tuple[ReplicaLine, T | FednodeError]] = queue.SimpleQueue()

    def start(self, line: ReplicaLine, work: Callable[[], T]) -> None:
        self.left += 1
        if line.room.acquire(blocking=False):
            line.polls.append(self)
            threading.Thread(target=self._run, args=(line, work), daemon=True).start()
        else:
            self._arrived.put((line, NoAnswer(f"{line.name} answers none of its calls")))

    def __iter__(self) -> Iterator[tuple[ReplicaLine, T | FednodeError]]:
        self.is_awaited = True
        try:
            while self.left:
                arrived = self._arrived.get(timeout=self.patience)
                self.left -= 1
                yield arrived
        except queue.Empty:
            return
        finally:
            self.is_awaited = False

    def _run(self, line: ReplicaLine, work: Callable[[], T]) -> None:
        said: T | FednodeError = NoAnswer(f"the call to {line.name} failed")
        try:
            said = work()
        except FednodeError as error:
            said = error
        except DecodeError:
            said = Malformed(f"the answer of {line.name} cannot be read")
        finally:
            line.polls.remove(self)
            line.room.release()
            self._arrived.put((line, said))


def poll_each(lines: Iterable[ReplicaLine], work: Callable[[ReplicaLine], T]) -> Poll[T]:
    poll = Poll[T]()
    for line in lines:
        poll.start(line, partial(work, line))
    return poll

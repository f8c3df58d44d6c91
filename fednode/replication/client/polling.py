"""One call to every replica at once, and their answers as they come."""

from __future__ import annotations

import queue
import threading
from collections.abc import Iterator, Mapping
from typing import Generic, TypeVar

from google.protobuf.message import Message

from fednode.errors import FednodeError, NoAnswer
from fednode.rpc.client import Connection
from fednode.rpc.credentials import ReplicaAddress

M = TypeVar("M", bound=Message)

# Each takes a thread, and a replica that hangs ends none of them early.
_MOST_CALLS = 256


class ReplicaLine:
    def __init__(self, partition: str, listed: ReplicaAddress, shown: str) -> None:
        self.listed, self.name = listed, listed.name
        who, pinned = f"{listed.name} of {partition}", listed.certificate.encode()
        self.connection = Connection(who, listed.address, pinned, secret=shown)
        self.room = threading.Semaphore(_MOST_CALLS)


class Poll(Generic[M]):
    def __init__(
        self, requests: Mapping[ReplicaLine, Message], reply: type[M], seconds: float
    ) -> None:
        self.left = len(requests)
        # Once it is set, the wait for each further answer is this short.
        self.patience: float | None = None
        self._arrived: queue.SimpleQueue[tuple[ReplicaLine, M | FednodeError]] = queue.SimpleQueue()
        for line, request in requests.items():
            if line.room.acquire(blocking=False):
                arguments = line, request, reply, seconds
                threading.Thread(target=self._call, args=arguments, daemon=True).start()
            else:
                self._arrived.put((line, NoAnswer(f"{line.name} answers none of its calls")))

    def __iter__(self) -> Iterator[tuple[ReplicaLine, M | FednodeError]]:
        while self.left:
            try:
                arrived = self._arrived.get(timeout=self.patience)
            except queue.Empty:
                return
            self.left -= 1
            yield arrived

    def _call(self, line: ReplicaLine, request: Message, reply: type[M], seconds: float) -> None:
        said: M | FednodeError = NoAnswer(f"the call to {line.name} failed")
        try:
            said = line.connection.call(request, reply, seconds)
        except FednodeError as error:
            said = error
        finally:
            line.room.release()
            self._arrived.put((line, said))

"""A worker's own process: it calls each parcel that it is sent, and answers in order.

It ends when its caller does, or when a parcel costs more than an ordinary one could.
"""

from __future__ import annotations

import gc
import os
import pickle
import select
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from fednode.graph.limits.allowance import limited
from fednode.graph.limits.machine_memory import resident_bytes

MOST_BYTES = 256 * 2**20
_SECONDS_A_PARCEL = 2
_POLL_SECONDS = 0.02
_LENGTH_BYTES = 8
# A worker that has loaded another copy of fednode, or an upgraded one, is not used.
# In an archive or a frozen program, this module is no file.
_PATH = os.path.realpath(__file__)
IDENTITY = (_PATH, os.path.getmtime(_PATH)) if os.path.isfile(_PATH) else None


class Line:
    """One end of two pipes. It raises TimeoutError once the other is silent for `patience`."""

    def __init__(self, reading: int, writing: int, patience: float | None = None) -> None:
        self.patience = patience
        self._reading, self._writing = reading, writing
        os.set_blocking(writing, False)
        self._readable, self._writable = select.poll(), select.poll()
        self._readable.register(reading, select.POLLIN)
        self._writable.register(writing, select.POLLOUT)

    def send(self, message: object) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        left = memoryview(len(data).to_bytes(_LENGTH_BYTES) + data)
        while left:
            self._wait(self._writable)
            with suppress(BlockingIOError):
                left = left[os.write(self._writing, left) :]

    def receive(self) -> Any:
        message = self._read(int.from_bytes(self._read(_LENGTH_BYTES)))
        return pickle.loads(message)  # noqa: S301 - only our own process has the other end

    def is_readable(self, seconds: float = 0) -> bool:
        return bool(self._readable.poll(seconds * 1000))

    def _read(self, length: int) -> bytearray:
        data = bytearray()
        while len(data) < length:
            self._wait(self._readable)
            if not (more := os.read(self._reading, length - len(data))):
                raise EOFError
            data += more
        return data

    def _wait(self, ready: select.poll) -> None:
        if not ready.poll(self.patience and self.patience * 1000):
            raise TimeoutError


def serve() -> None:
    _Service(Line(int(sys.argv[1]), int(sys.argv[2]))).run()


class _Service:
    def __init__(self, line: Line) -> None:
        self._line = line
        self._parcels: SimpleQueue[tuple[int, Callable[[], object]]] = SimpleQueue()
        # The processor time that the caller has been told of.
        self._told = 0.0

    def run(self) -> None:
        # Before it says that it is ready, so that no parcel waits for an import.
        import fednode.proof.verifier  # noqa: F401

        gc.freeze()
        self._answer(IDENTITY)
        threading.Thread(target=self._listen, daemon=True).start()
        while True:
            values, parcel = self._parcels.get()
            try:
                with limited({"values": values, "memory": MOST_BYTES}):
                    answer: tuple[object, ...] = (parcel(),)
            except Exception:
                # The caller will meet the same error itself.
                answer = ()
            self._answer(answer)

    def _answer(self, answer: object) -> None:
        before, self._told = self._told, time.process_time()
        self._line.send((self._told - before, answer))

    def _listen(self) -> None:
        """An engine cannot be interrupted, but lets other threads run. So this ends the process."""
        try:
            while (
                time.process_time() - self._told < _SECONDS_A_PARCEL
                and resident_bytes() < MOST_BYTES
            ):
                until = time.monotonic() + _POLL_SECONDS
                while (left := until - time.monotonic()) > 0 and self._line.is_readable(left):
                    self._parcels.put(self._line.receive())
        finally:
            os._exit(1)

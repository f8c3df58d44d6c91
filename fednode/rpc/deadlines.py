"""How long an HTTP transfer may take: a slow link gets through, and a trickle does not."""

from __future__ import annotations

import socket
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

SILENCE_SECONDS = 20.0
SLOWEST_BYTES_A_SECOND = 16 * 1024


def seconds_for(size: int) -> float:
    """By when so many bytes must have crossed."""
    return SILENCE_SECONDS + size / SLOWEST_BYTES_A_SECOND


class Deadline:
    """Cuts an httpx connection. httpx times each read alone, so a trickle would never end."""

    def __init__(self, seconds: float) -> None:
        self.has_passed = False
        # It may be raised while the transfer goes on.
        self.seconds = seconds
        self._lock = threading.Lock()
        self._sockets: list[socket.socket] = []
        self._ended = threading.Event()

    def trace(self, event: str, details: Mapping[str, Any]) -> None:
        if event.endswith("connect_tcp.complete"):
            # A duplicate, since starting TLS invalidates the original.
            self._sockets.append(details["return_value"].get_extra_info("socket").dup())
            if self.has_passed:
                self._cut()

    def _watch(self, began: float) -> None:
        while (left := began + self.seconds - time.monotonic()) > 0:
            if self._ended.wait(left):
                return
        self._cut()

    def _cut(self) -> None:
        with self._lock:
            self.has_passed = True
            for connection in self._sockets:
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    def __enter__(self) -> Self:
        threading.Thread(target=self._watch, args=(time.monotonic(),), daemon=True).start()
        return self

    def __exit__(self, *raised: object) -> None:
        self._ended.set()
        with self._lock:
            for connection in self._sockets:
                connection.close()

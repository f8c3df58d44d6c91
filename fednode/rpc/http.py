"""Calls outside the federation, each bounded in time and in size."""

from __future__ import annotations

import socket
import ssl
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any, Self

import httpx

from fednode.errors import LimitExceeded, NoAnswer

MAX_ANSWER_BYTES = 2**20


def request(
    url: str, body: bytes | None, seconds: float, headers: Mapping[str, str] | None = None
) -> tuple[int, bytes]:
    """Follows no redirect, so that nothing but the configured address is contacted."""
    answer = bytearray()
    deadline = _Deadline(seconds)
    try:
        with (
            deadline,
            httpx.Client(timeout=seconds, verify=_tls()) as client,
            client.stream(
                "GET" if body is None else "POST",
                url,
                content=body,
                # Nothing is unpacked, since a small answer could unpack to any size.
                headers={"Accept-Encoding": "identity", **(headers or {})},
                extensions={"trace": deadline.trace},
            ) as response,
        ):
            for chunk in response.iter_raw():
                answer += chunk
                if len(answer) > MAX_ANSWER_BYTES:
                    raise LimitExceeded(f"the answer is larger than {MAX_ANSWER_BYTES:,} bytes")
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
        if not deadline.has_passed:
            raise NoAnswer(f"no answer: {str(error) or type(error).__name__}") from None
    if deadline.has_passed:
        raise NoAnswer(f"no answer within {seconds:g} seconds")
    return response.status_code, bytes(answer)


@cache
def _tls() -> ssl.SSLContext:
    return httpx.create_ssl_context()


class _Deadline:
    """Cuts the connection. httpx times each read alone, so a trickle would never end."""

    def __init__(self, seconds: float) -> None:
        self.has_passed = False
        self._lock = threading.Lock()
        self._sockets: list[socket.socket] = []
        self._timer = threading.Timer(seconds, self._cut)
        self._timer.daemon = True

    def trace(self, event: str, details: Mapping[str, Any]) -> None:
        if event.endswith("connect_tcp.complete"):
            # A duplicate, since starting TLS invalidates the original.
            self._sockets.append(details["return_value"].get_extra_info("socket").dup())
            if self.has_passed:
                self._cut()

    def _cut(self) -> None:
        with self._lock:
            self.has_passed = True
            for connection in self._sockets:
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    def __enter__(self) -> Self:
        self._timer.start()
        return self

    def __exit__(self, *raised: object) -> None:
        self._timer.cancel()
        with self._lock:
            for connection in self._sockets:
                connection.close()

"""The one HTTP client. Each call is bounded in time and in size, whatever the other side does."""

from __future__ import annotations

import socket
import ssl
import threading
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple, Self

import httpx

from fednode.errors import LimitExceeded, NoAnswer
from fednode.rpc import deadlines
from fednode.trust.addresses import is_loopback

MAX_ANSWER_BYTES = 2**20

_GZIP = 16 + zlib.MAX_WBITS


def request(
    url: str,
    body: bytes | None,
    seconds: float,
    headers: Mapping[str, str] | None = None,
    tls: ssl.SSLContext | None = None,
) -> tuple[int, bytes]:
    """The status and the answer, all within `seconds`."""
    deadline = _Deadline(seconds, f"no answer within {seconds:g} seconds")
    with _calling(url, body, headers or {}, deadline, tls) as response:
        return response.status_code, _answer(response, deadline, earns_time=False)


class PinnedAnswer(NamedTuple):
    status: int
    body: bytes
    # Of the connection, each as a host and a port.
    own_end: tuple[str, int]
    other_end: tuple[str, int]


def post_pinned(
    url: str, body: bytes, seconds: float, headers: Mapping[str, str], tls: ssl.SSLContext
) -> PinnedAnswer:
    """As `request`, to a server that `tls` trusts."""
    deadline = _Deadline(seconds, f"no answer within {seconds:g} seconds")
    with _calling(url, body, headers, deadline, tls) as response:
        stream = response.extensions["network_stream"]
        own, other = (stream.get_extra_info(end)[:2] for end in ("client_addr", "server_addr"))
        answer = _answer(response, deadline, earns_time=False)
        return PinnedAnswer(response.status_code, answer, own, other)


def download(url: str) -> tuple[int, bytes]:
    """As `request`, but a slow link gets more time, and only an answer of 200 is read."""
    deadline = _Deadline(deadlines.seconds_for(0), "the answer did not arrive in time")
    with _calling(url, None, {}, deadline) as response:
        if response.status_code != 200:
            return response.status_code, b""
        return 200, _answer(response, deadline, earns_time=True)


def notify(
    url: str, body: bytes, seconds: float, headers: Mapping[str, str], tls: ssl.SSLContext | None
) -> tuple[int, Mapping[str, str]]:
    """The answer's status and headers. Its body is never read."""
    deadline = _Deadline(seconds, f"no answer within {seconds:g} seconds")
    with _calling(url, body, headers, deadline, tls) as response:
        return response.status_code, response.headers


@contextmanager
def _calling(
    url: str,
    body: bytes | None,
    headers: Mapping[str, str],
    deadline: _Deadline,
    tls: ssl.SSLContext | None = None,
) -> Iterator[httpx.Response]:
    """Follows no redirect, so that nothing but the configured address is contacted."""
    try:
        with (
            httpx.Client(
                timeout=deadline.seconds,
                verify=tls or _tls(),
                trust_env=not is_loopback(httpx.URL(url).host),
            ) as client,
            deadline,
            client.stream(
                "GET" if body is None else "POST",
                url,
                content=body,
                headers={"Accept-Encoding": "identity", **headers},
                extensions={"trace": deadline.trace},
            ) as response,
        ):
            yield response
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, zlib.error) as error:
        if not deadline.has_passed:
            raise NoAnswer(f"no answer: {str(error) or type(error).__name__}") from None
    # Also with no error, since a cut looks like the end of a body that states no length.
    if deadline.has_passed:
        raise NoAnswer(deadline.when_passed)


def _answer(response: httpx.Response, deadline: _Deadline, *, earns_time: bool) -> bytes:
    """httpx would unpack a small answer to any size, so the raw bytes are read."""
    raw = bytearray()
    for chunk in response.iter_raw():
        raw += chunk
        _check_size(raw)
        if earns_time:
            deadline.seconds = deadlines.seconds_for(len(raw))
    # A bucket sends an object that was stored packed as it is, whatever was asked for.
    if response.headers.get("Content-Encoding", "").lower() != "gzip":
        return bytes(raw)
    unpacker = zlib.decompressobj(_GZIP)
    answer = unpacker.decompress(raw, MAX_ANSWER_BYTES + 1)
    _check_size(answer)
    if not unpacker.eof:
        raise zlib.error("its gzip stream is cut short")
    return answer


def _check_size(answer: bytes | bytearray) -> None:
    if len(answer) > MAX_ANSWER_BYTES:
        raise LimitExceeded(f"the answer is larger than {MAX_ANSWER_BYTES:,} bytes")


@cache
def _tls() -> ssl.SSLContext:
    return httpx.create_ssl_context()


class _Deadline:
    """Cuts an httpx connection. httpx times each read alone, so a trickle would never end."""

    def __init__(self, seconds: float, when_passed: str) -> None:
        self.when_passed = when_passed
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

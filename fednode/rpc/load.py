"""Bounds what one port holds at once: calls, and the bytes of their requests."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import ParamSpec, TypeVar

from fednode.errors import InvalidInput, Overloaded

P = ParamSpec("P")
T = TypeVar("T")

# The number of threads already bounds these, so large requests cannot crowd them out.
_SMALL_BYTES = 64 * 1024
# A request that does not state its size may be of the largest, so few are read at a time.
_UNSIZED_READERS = 4
_UNSIZED_PATIENCE_SECONDS = 5.0


class Workers(ThreadPoolExecutor):
    """Counts the calls that are running or waiting for a thread."""

    def __init__(self, threads: int) -> None:
        super().__init__(threads, thread_name_prefix="fednode-rpc")
        self._changed = threading.Condition()
        self.calls = 0

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future = super().submit(fn, *args, **kwargs)
        self._count(1)
        future.add_done_callback(lambda _: self._count(-1))
        return future

    def wait_until_idle(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self.calls, seconds)

    def _count(self, change: int) -> None:
        with self._changed:
            self.calls += change
            self._changed.notify_all()


class RequestMemory:
    def __init__(self, most_bytes: int) -> None:
        self._most = most_bytes
        self._lock = threading.Lock()
        self._unsized = threading.Semaphore(_UNSIZED_READERS)
        self.held = 0

    def read(self, requests: Iterator[bytes], stated: int | None, held: ExitStack) -> bytes | None:
        """The one request, counted until `held` closes. A stated size is refused unread."""
        if stated is not None:
            held.enter_context(self._holding(stated))
            data = next(requests, None)
            if len(data or b"") > stated:
                raise InvalidInput(f"the request is larger than the {stated:,} bytes it stated")
            return data
        if not self._unsized.acquire(timeout=_UNSIZED_PATIENCE_SECONDS):
            raise Overloaded("too many requests of unstated size are being read")
        try:
            data = next(requests, None)
            held.enter_context(self._holding(len(data or b"")))
            return data
        finally:
            self._unsized.release()

    @contextmanager
    def _holding(self, size: int) -> Iterator[None]:
        size = size if size > _SMALL_BYTES else 0
        with self._lock:
            # A lone request always fits, or no retry could ever succeed.
            if size and self.held and self.held + size > self._most:
                raise Overloaded(f"{self.held:,} bytes of requests are already held")
            self.held += size
        try:
            yield
        finally:
            with self._lock:
                self.held -= size

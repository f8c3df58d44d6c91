"""Bounds on what calls hold: threads, seats and bytes.

Invariant: a call that keeps the peer waiting holds nothing that another call needs. It is ended
then, and only then, so a slow client of a quiet peer may take as long as it likes.
"""

from __future__ import annotations

import heapq
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import ParamSpec, Protocol, TypeVar

from fednode.errors import InvalidInput, Overloaded

P = ParamSpec("P")
T = TypeVar("T")

# A call is stalled once its client is this far behind a pace of _PACE bytes a second.
STALLED_SECONDS = 1.0
_PACE = 256 * 1024
# The number of threads already bounds these, so large requests cannot crowd them out.
_SMALL_BYTES = 64 * 1024
# A request that does not state its size may be of the largest, so few are read at a time.
_UNSIZED_READERS = 4
_UNSIZED_PATIENCE_SECONDS = 5.0
# It shows no progress until the whole of it has come.
_UNSIZED_LENIENCE = 3
_POLL_SECONDS = 0.05
# A turn that lasts longer is probably waiting for storage or for another peer.
_TURN_SECONDS = 1.0
# Each may still be making a large answer, so even those are bounded.
_MOST_TURNS = 4


class CallContext(Protocol):
    """gRPC's context of a call, or an HTTP request. Any thread may ask, and never waits."""

    def is_active(self) -> bool: ...

    def cancel(self) -> object: ...


class ServedCall:
    """How long one call has kept the peer waiting."""

    def __init__(self, context: CallContext) -> None:
        self.context = context
        self.was_ended = False
        # Raises once the caller's token has ended.
        self.identify: Callable[[], object] = lambda: None
        self._behind = 0.0
        self._waiting_since: float | None = None

    def begin_wait(self) -> None:
        self._waiting_since = time.monotonic()

    def end_wait(self, moved_bytes: int) -> None:
        """Only bytes make up for a wait, so a trickle stalls as silence does."""
        behind, self._waiting_since = self.seconds_behind(), None
        self._behind = max(0.0, behind - moved_bytes / _PACE)

    def queue(self, *, in_vain: bool) -> None:
        """A call that queues for something that hangs is ended as a stalled one is."""
        self.check_wanted()
        self._waiting_since = (self._waiting_since or time.monotonic()) if in_vain else None

    def seconds_behind(self) -> float:
        """0 while it is the peer that works."""
        since = self._waiting_since
        return 0.0 if since is None else self._behind + time.monotonic() - since

    def receiving(self, messages: Iterator[bytes]) -> Iterator[bytes]:
        while True:
            self.begin_wait()
            # In a list, so that this frame does not keep what it has passed on.
            received = [next(messages, None)]
            self.end_wait(len(received[0] or b""))
            if received[0] is None:
                return
            yield received.pop() or b""

    def end(self) -> None:
        self.was_ended = True
        self.context.cancel()

    def check_wanted(self) -> None:
        if self.was_ended or not self.context.is_active():
            raise Overloaded("the call was ended before its turn came")


class Workers(ThreadPoolExecutor):
    """Counts the calls that are running or waiting for a thread."""

    def __init__(self, threads: int) -> None:
        super().__init__(threads, thread_name_prefix="fednode-rpc")
        self._changed = threading.Condition()
        self.calls = 0
        # When a call last ended, or began with a thread to spare.
        self._moved = time.monotonic()
        self._threads_in_all = threads

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future = super().submit(fn, *args, **kwargs)
        self._count(1)
        future.add_done_callback(lambda _: self._count(-1))
        return future

    @contextmanager
    def counting(self) -> Iterator[None]:
        """For a call that brings its own thread."""
        self._count(1)
        try:
            yield
        finally:
            self._count(-1)

    def seconds_without_thread(self) -> float:
        return time.monotonic() - self._moved if self.calls >= self._threads_in_all else 0.0

    def wait_until_idle(self, seconds: float | None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self.calls, seconds)

    def _count(self, change: int) -> None:
        with self._changed:
            if change < 0 or self.calls < self._threads_in_all:
                self._moved = time.monotonic()
            self.calls += change
            self._changed.notify_all()


class Room:
    """So much of something. A call that finds too little takes it from stalled ones."""

    def __init__(self, size: int, when_full: str, patience: float = 0, lenience: int = 1) -> None:
        self._size = size
        self._when_full = when_full
        self._patience = patience
        self._lenience = lenience
        self._lock = threading.Lock()
        self._holders: dict[ServedCall, int] = {}
        self._held = 0
        self._queue: list[threading.Event] = []
        self._newest_first_until = 0.0

    @property
    def has_space(self) -> bool:
        return self._held < self._size

    @contextmanager
    def holding(self, call: ServedCall, amount: int = 1) -> Iterator[None]:
        self._enter(call, amount)
        try:
            yield
        finally:
            self.leave(call)

    def add(self, call: ServedCall, amount: int) -> None:
        """For what is in memory already, and so cannot be refused."""
        with self._lock:
            self._add(call, amount)

    def leave(self, call: ServedCall) -> None:
        with self._lock:
            self._held -= self._holders.pop(call, 0)
            self._wake_next()

    def trim(self, also: int = 0) -> None:
        """Ends stalled calls until what is held, and `also`, fits."""
        with self._lock:
            self._end_stalled(self._held + also - self._size)

    def _enter(self, call: ServedCall, amount: int) -> None:
        woken, deadline = threading.Event(), time.monotonic() + self._patience
        with self._lock:
            if not self._queue and self._admit(call, amount):
                return
            self._queue.append(woken)
        try:
            while True:
                with self._lock:
                    woken.clear()
                    is_next = self._next() is woken
                    if (is_next or not self._patience) and self._admit(call, amount):
                        return
                if time.monotonic() >= deadline:
                    raise Overloaded(self._when_full.format(held=self._held))
                woken.wait(_POLL_SECONDS if is_next else 10 * _POLL_SECONDS)
                call.check_wanted()
        finally:
            with self._lock:
                self._queue.remove(woken)
                self._wake_next()

    def _admit(self, call: ServedCall, amount: int) -> bool:
        # A lone call always fits, or no retry could ever succeed.
        most = max(0, self._size - amount)
        self._end_stalled(self._held - most)
        if fits := self._held <= most:
            self._add(call, amount)
        return fits

    def _add(self, call: ServedCall, amount: int) -> None:
        self._holders[call] = self._holders.get(call, 0) + amount
        self._held += amount

    def _end_stalled(self, needed: int) -> None:
        if needed <= 0:
            return
        limit = STALLED_SECONDS * self._lenience
        for call in sorted(self._holders, key=ServedCall.seconds_behind, reverse=True):
            if needed <= 0 or call.seconds_behind() < limit:
                return
            amount = self._holders.pop(call)
            self._held, needed = self._held - amount, needed - amount
            call.end()
            self._newest_first_until = time.monotonic() + 2 * limit

    def _next(self) -> threading.Event:
        """While calls stall, those that queued with them probably will too."""
        return self._queue[-1 if time.monotonic() < self._newest_first_until else 0]

    def _wake_next(self) -> None:
        if self._queue:
            self._next().set()


class Turns:
    """Lets few readers compute at once: each one makes a commit wait for the interpreter's lock."""

    def __init__(self, at_once: int) -> None:
        self._at_once = at_once
        self._most = max(at_once, _MOST_TURNS)
        self._lock = threading.Lock()
        self._started: dict[threading.Event, float] = {}
        self._queue: list[tuple[float, int, threading.Event]] = []
        self._tickets = count()

    @contextmanager
    def turn(
        self, *, is_first: bool, meanwhile: Callable[[], None] = lambda: None
    ) -> Iterator[None]:
        """A call's first turn has a head start, so a short read does not wait for long ones."""
        given, rank = threading.Event(), time.monotonic() - is_first * _TURN_SECONDS
        with self._lock:
            heapq.heappush(self._queue, place := (rank, next(self._tickets), given))
        try:
            self.give()
            while not given.wait(2 * _POLL_SECONDS):
                meanwhile()
            yield
        finally:
            with self._lock:
                if self._started.pop(given, None) is None:
                    self._queue.remove(place)
                    heapq.heapify(self._queue)
            self.give()

    @property
    def all_hang(self) -> bool:
        with self._lock:
            return len(self._started) >= self._most and not self._recent(time.monotonic())

    def _recent(self, now: float) -> int:
        return sum(now - start < _TURN_SECONDS for start in self._started.values())

    def give(self) -> None:
        with self._lock:
            now = time.monotonic()
            taken, spare = self._recent(now), self._most - len(self._started)
            for _ in range(min(self._at_once - taken, spare, len(self._queue))):
                given = heapq.heappop(self._queue)[2]
                self._started[given] = now
                given.set()


class RequestMemory:
    def __init__(self, most_bytes: int) -> None:
        self._bytes = Room(most_bytes, "{held:,} bytes of requests are already held")
        self._unsized = Room(
            _UNSIZED_READERS,
            "too many requests of unstated size are being read",
            _UNSIZED_PATIENCE_SECONDS,
            _UNSIZED_LENIENCE,
        )

    def read(
        self, call: ServedCall, requests: Iterator[bytes], stated: int | None, held: ExitStack
    ) -> bytes | None:
        """The one request, counted until `held` closes. A stated size is refused unread."""
        if stated is not None:
            self._hold(call, stated, held)
            data = next(requests, None)
            if len(data or b"") > stated:
                raise InvalidInput(f"the request is larger than the {stated:,} bytes it stated")
            return data
        # Its thread is not working while it queues either, and can be asked for.
        call.begin_wait()
        with self._unsized.holding(call):
            data = next(requests, None)
            self._hold(call, len(data or b""), held)
            return data

    def _hold(self, call: ServedCall, size: int, held: ExitStack) -> None:
        if size > _SMALL_BYTES:
            held.enter_context(self._bytes.holding(call, size))

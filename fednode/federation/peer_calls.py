"""Calls to other peers, and what they show of who is in reach."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from google.protobuf.message import Message

from fednode.errors import FednodeError, NoAnswer, Overloaded, UnpinnedCertificate
from fednode.federation.background_errors import Troubles
from fednode.federation.environment import M, World
from fednode.graph.times import SECOND
from fednode.rpc.long_waits import MOST_WAITING
from fednode.trust.manifest import PartitionEntry

_FIRST_PAUSE = SECOND // 4
_LONGEST_PAUSE = 8 * SECOND


@dataclass(frozen=True)
class Contact:
    time: int
    # How many calls in a row have had no answer, and why the last had none.
    failures: int = 0
    reason: str = ""
    pause: int = 0


class Contacts:
    def __init__(self, world: World) -> None:
        self._world = world
        self.troubles = Troubles(world.clock)
        self._last: dict[str, Contact] = {}

    def call(
        self, peer: PartitionEntry, request: Message, reply: type[M], seconds: float | None = None
    ) -> M:
        world = self._world
        with self.recording(peer.prefix):
            return world.transport.call(peer, request, reply, seconds or world.call_deadline)

    @contextmanager
    def recording(self, name: str, *, any_error: bool = False) -> Iterator[None]:
        """A peer that answers with an error is in reach, unless `any_error` counts that too."""
        try:
            yield
        except FednodeError as error:
            failed = any_error or isinstance(error, NoAnswer | UnpinnedCertificate)
            failures = self._last.get(name, Contact(0)).failures + 1 if failed else 0
            reason = str(error) if failed else ""
            self._last[name] = Contact(self._world.clock(), failures, reason, self._pause(failures))
            raise
        self._last[name] = Contact(self._world.clock())

    def last(self, prefix: str) -> Contact | None:
        return self._last.get(prefix)

    def is_due(self, prefix: str) -> bool:
        """Background work leaves a silent peer alone, for a pause that doubles."""
        last = self._last.get(prefix)
        return last is None or not 0 <= self._world.clock() - last.time < last.pause

    def _pause(self, failures: int) -> int:
        """With jitter, so that a peer which comes back is not called by all at once."""
        if not failures:
            return 0
        longest = min(_FIRST_PAUSE << min(failures - 1, 16), _LONGEST_PAUSE)
        return self._world.rng.randint(longest * 3 // 4, longest)


# Bounds the calls that wait on other peers, so that a silent one cannot take every thread.

MOST_WAITING_ON_ONE = 128


class WaitingRoom:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: Counter[str] = Counter()

    @contextmanager
    def seat(self, owner: str) -> Iterator[None]:
        with self._lock:
            waiting = self._waiting
            if waiting[owner] >= MOST_WAITING_ON_ONE or waiting.total() >= MOST_WAITING:
                raise Overloaded(f"too many calls are waiting on other peers to ask {owner} now")
            waiting[owner] += 1
        try:
            yield
        finally:
            with self._lock:
                waiting[owner] -= 1


# Bounds what one caller can take of the peer port, so that a flooding peer starves nobody.

# Each rumour counts as a call. An honest peer makes a few calls a second.
CALLS_A_SECOND = 200
_BURST = 2 * CALLS_A_SECOND


class RateLimit:
    """A token bucket for each caller."""

    def __init__(self, clock: Callable[[], int]) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._buckets: dict[str, tuple[float, int]] = {}

    def spend(self, caller: str, cost: float) -> None:
        """A caller may run into debt, and then waits until that is paid off."""
        now = self._clock()
        with self._lock:
            tokens, then = self._buckets.get(caller, (_BURST, now))
            tokens = min(tokens + abs(now - then) * CALLS_A_SECOND / SECOND, _BURST)
            self._buckets[caller] = (tokens - cost if tokens > 0 else tokens, now)
        if tokens <= 0:
            raise Overloaded(f"{caller} is calling too often")

"""Whose a secret is, as a quorum of replicas has lately said.

Invariant: what is remembered gives no right. It chooses what a page offers, and the replicas
judge each request again by its signature.
"""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from copy import copy
from typing import NamedTuple

from fednode.errors import FednodeError, Overloaded, Unauthenticated
from fednode.partition.auth.credentials import digest_of
from fednode.v1 import replica_pb2 as wire

FRESH_SECONDS = 2.0
MOST_KNOWN = 4096
# Each holds a thread, and makes a call to every replica.
MOST_STRANGERS = 16

# As `packets.new_secret` makes them.
_SECRET = re.compile(r"[A-Za-z0-9_-]{43}")


class _Known(NamedTuple):
    asked: float
    who: wire.IdentifiedCaller


class KnownCallers:
    def __init__(self, partition: str, ask: Callable[[str], wire.IdentifiedCaller]) -> None:
        self._partition, self._ask = partition, ask
        self._lock = threading.Lock()
        # Both are by a secret's digest. The oldest answer comes first.
        self._known: dict[bytes, _Known] = {}
        self._asking: dict[bytes, Future[wire.IdentifiedCaller | FednodeError]] = {}

    def who(self, secret: str) -> wire.IdentifiedCaller:
        """Requests that come together with one secret share one question."""
        if not _SECRET.fullmatch(secret):
            raise Unauthenticated(f"{self._partition} does not know this token")
        digest, now = digest_of(secret), time.monotonic()
        with self._lock:
            known = self._known.get(digest)
            if known and now - known.asked < FRESH_SECONDS:
                return known.who
            if is_first := digest not in self._asking:
                if not known:
                    self._check_room_for_stranger()
                self._asking[digest] = Future()
            answer = self._asking[digest]
        if is_first:
            self._find_out(secret, digest, now)
        if isinstance(said := answer.result(), FednodeError):
            # Raising gives an error frames, and each request's must be its own.
            raise copy(said)
        return said

    def _check_room_for_stranger(self) -> None:
        if sum(one not in self._known for one in self._asking) >= MOST_STRANGERS:
            raise Overloaded(f"{MOST_STRANGERS} new tokens are already being looked up")

    def _find_out(self, secret: str, digest: bytes, now: float) -> None:
        said: wire.IdentifiedCaller | FednodeError = FednodeError("the gateway failed inside")
        try:
            said = self._ask(secret)
        except FednodeError as error:
            said = error
        finally:
            with self._lock:
                # While the replicas are away, a caller does not become a stranger.
                if not isinstance(said, FednodeError) or isinstance(said, Unauthenticated):
                    self._known.pop(digest, None)
                if not isinstance(said, FednodeError):
                    self._known[digest] = _Known(now, said)
                if len(self._known) > MOST_KNOWN:
                    del self._known[next(iter(self._known))]
                self._asking.pop(digest).set_result(said)

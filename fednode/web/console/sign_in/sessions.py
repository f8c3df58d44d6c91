"""The links that sign a browser in, and the browsers that are signed in. Both end with the process.

Invariant: a session has no rights of its own. It asks `identify` again for every request.
"""

from __future__ import annotations

import hashlib
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from fednode.errors import Unauthenticated
from fednode.partition.auth.caller import Caller

T = TypeVar("T")

LINK_SECONDS = 300
SESSION_SECONDS = 12 * 3600
_MOST_KEPT = 10_000


@dataclass(frozen=True)
class BrowserSession:
    # Raises once the token or the sign-in behind it has ended.
    identify: Callable[[], Caller]
    # The name of a person whose actor is a pseudonym.
    person: str = ""
    # Every form holds it, and no other site can read it.
    form_key: str = field(default_factory=secrets.token_urlsafe)


class ShortLived(Generic[T]):
    """Values under random secrets, each for so many seconds."""

    def __init__(self, seconds: float, ended: str) -> None:
        self._seconds, self._ended = seconds, ended
        self._lock = threading.Lock()
        self._kept: dict[bytes, tuple[float, T]] = {}

    def add(self, value: T) -> str:
        secret = secrets.token_urlsafe()
        with self._lock:
            self._kept[_digest(secret)] = (time.time() + self._seconds, value)
            if len(self._kept) > _MOST_KEPT:
                del self._kept[next(iter(self._kept))]
        return secret

    def get(self, secret: str) -> T:
        with self._lock:
            return self._if_live(self._kept.get(_digest(secret)))

    def take(self, secret: str) -> T:
        with self._lock:
            return self._if_live(self._kept.pop(_digest(secret), None))

    def _if_live(self, kept: tuple[float, T] | None) -> T:
        if kept is None or time.time() >= kept[0]:
            raise Unauthenticated(self._ended, remedy="Run `fednode console` for a new link.")
        return kept[1]


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()

"""Whom a browser acts for, and the secrets that lead to that. All of it ends with the process.

Invariant: a session has no rights of its own. It asks `identify` again for every request.
"""

from __future__ import annotations

import hashlib
import secrets
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Generic, NamedTuple, TypeVar

from fednode.errors import Forbidden, Unauthenticated
from fednode.partition.auth.caller import Caller

T = TypeVar("T")

SESSION_SECONDS = 12 * 3600
MOST_A_HOLDER = 64
_LONGEST_KEY = 64
_MOST_KEPT = 10_000


@dataclass
class BrowserSession:
    # Raises once the token or the sign-in behind it has ended.
    identify: Callable[[], Caller]
    # The name of a person whose actor is a pseudonym.
    person: str = ""
    # The token or the person behind it. Each has a share of links and sessions to itself.
    holder: str = ""
    # Every form holds it, and no other site can read it.
    form_key: str = field(default_factory=secrets.token_urlsafe)
    # A browser's script adds it to each form. Once one form has had it, all must.
    _browser_key: str = field(default="", init=False)

    def check_form(self, shown: str) -> None:
        form_key, _, browser_key = shown.partition(".")
        if secrets.compare_digest(_digest(form_key), _digest(self.form_key)):
            self._browser_key = self._browser_key or browser_key[:_LONGEST_KEY]
            if secrets.compare_digest(_digest(browser_key), _digest(self._browser_key)):
                return
        raise Forbidden(
            "this form is from another page or sign-in",
            remedy="Go back, and reload. If that does not help, sign in again.",
        )

    def caller(self) -> Caller:
        return replace(self.identify(), person=self.person)


class _Kept(NamedTuple, Generic[T]):
    until: float
    holder: str
    value: T


class ShortLived(Generic[T]):
    """Values under random secrets, each for so many seconds.

    A holder who adds too many loses their own oldest, and nobody else's.
    """

    def __init__(self, seconds: float, ended: str, most_each: int = _MOST_KEPT) -> None:
        self._seconds, self._ended, self._most_each = seconds, ended, most_each
        self._lock = threading.Lock()
        # Both have the oldest first.
        self._kept: dict[bytes, _Kept[T]] = {}
        self._by_holder: dict[str, dict[bytes, None]] = {}

    def add(self, value: T, holder: str = "") -> str:
        secret, now = secrets.token_urlsafe(), time.time()
        with self._lock:
            while self._kept and self._kept[oldest := next(iter(self._kept))].until <= now:
                self._drop(oldest)
            self._kept[_digest(secret)] = _Kept(now + self._seconds, holder, value)
            held = self._by_holder.setdefault(holder, {})
            held[_digest(secret)] = None
            if len(held) > self._most_each:
                self._drop(next(iter(held)))
        return secret

    def get(self, secret: str) -> T:
        with self._lock:
            return self._if_live(self._kept.get(_digest(secret)))

    def take(self, secret: str) -> T:
        with self._lock:
            return self._if_live(self._drop(_digest(secret)))

    def ended(self) -> Unauthenticated:
        return Unauthenticated(self._ended, remedy="Run `fednode console` for a new link.")

    def _drop(self, digest: bytes) -> _Kept[T] | None:
        if kept := self._kept.pop(digest, None):
            del self._by_holder[kept.holder][digest]
            if not self._by_holder[kept.holder]:
                del self._by_holder[kept.holder]
        return kept

    def _if_live(self, kept: _Kept[T] | None) -> T:
        if kept is None or time.time() >= kept.until:
            raise self.ended()
        return kept.value


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()

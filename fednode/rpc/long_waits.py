"""What a server must know of a handler's long waits, so that they never starve other calls."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

# How many calls may wait on other peers at once. A server has more threads than this.
MOST_WAITING = 192

# Set by the server around a read, and called before that read turns to object storage.
BEFORE_FETCH: ContextVar[Callable[[], None] | None] = ContextVar("fednode_fetch", default=None)

"""What a server must know of a handler's long waits, so that they never starve other calls."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

# How many calls may wait on other peers at once. A server has more threads than this.
MOST_WAITING = 192
# How many may wait for the log to grow, on threads of their own, and for how long each.
MOST_LOG_WAITERS = 256
LONGEST_WAIT_SECONDS = 30.0

# Set by the server around such a wait. It raises if the client has left or its token has ended.
CHECK_CALLER: ContextVar[Callable[[], object]] = ContextVar("fednode_caller", default=lambda: None)

# Set by the server around a read, and called before that read turns to object storage.
BEFORE_FETCH: ContextVar[Callable[[], None] | None] = ContextVar("fednode_fetch", default=None)

"""Errors in background work, which has no caller to raise to. Each is counted, and few logged."""

from __future__ import annotations

import logging
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from fednode.errors import Closed, FednodeError
from fednode.graph.times import SECOND

COSIGNING = "cosigning"
LAST_SEEN = "checking the last head seen"
WRITE_PROBE = "write probe"

_QUIET = 60 * SECOND
_REMINDER = 3600 * SECOND

_log = logging.getLogger(__name__)


@dataclass
class _Trouble:
    problem: str = ""
    in_a_row: int = 0
    unlogged: int = 0
    logged: str = ""
    logged_at: int | None = None
    # The log has said that it fails, and not yet that it works.
    is_open: bool = False


class Troubles:
    """`work` is a fixed name and `other` one from the manifest, so neither grows without bound."""

    def __init__(self, clock: Callable[[], int]) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._troubles: dict[tuple[str, str], _Trouble] = {}
        self._counts: Counter[tuple[str, str]] = Counter()

    def attempt(self, work: str, other: str, task: Callable[[], object]) -> None:
        """A FednodeError ends here. Any other is noted too, since its raiser may be unwatched."""
        try:
            task()
        except Exception as error:
            self.note(work, other, error)
            if not isinstance(error, FednodeError):
                raise
        else:
            self._clear(work, other)

    def note(self, work: str, other: str, error: Exception) -> None:
        if isinstance(error, Closed):
            return
        known = error if isinstance(error, FednodeError) else None
        # An unexpected error's text may quote a value.
        problem = str(known) if known else f"an unexpected {type(error).__name__}"
        self.count(work, error)
        with self._lock:
            trouble = self._troubles.setdefault((work, other), _Trouble())
            trouble.problem, trouble.in_a_row = problem, trouble.in_a_row + 1
            trouble.unlogged += 1
            # One missed call, as when a peer restarts, is no news.
            if (known and known.retryable and trouble.in_a_row == 1) or not self._is_due(trouble):
                return
            times, trouble.unlogged = trouble.unlogged, 0
            trouble.logged, trouble.logged_at, trouble.is_open = problem, self._clock(), True
        _log.warning(
            "%s failed%s: %s",
            _named(work, other),
            f" {times:,} times" if times > 1 else "",
            problem,
            exc_info=None if known else error,
        )

    def count(self, work: str, error: Exception) -> None:
        """For work that does its own logging."""
        code = error.code if isinstance(error, FednodeError) else FednodeError.code
        with self._lock:
            self._counts[work, code] += 1

    def counts(self) -> dict[tuple[str, str], int]:
        """By work and code."""
        with self._lock:
            return dict(self._counts)

    def problem(self, work: str, other: str = "") -> str:
        """Why the last attempt failed, if it did."""
        return self._troubles.get((work, other), _Trouble()).problem

    def _is_due(self, trouble: _Trouble) -> bool:
        is_known = trouble.is_open and trouble.problem == trouble.logged
        pause = _REMINDER if is_known else _QUIET
        return trouble.logged_at is None or not 0 <= self._clock() - trouble.logged_at < pause

    def _clear(self, work: str, other: str) -> None:
        with self._lock:
            if (trouble := self._troubles.get((work, other))) is None:
                return
            was_open = trouble.is_open
            trouble.problem, trouble.in_a_row, trouble.is_open = "", 0, False
        if was_open:
            _log.info("%s works again", _named(work, other))


def _named(work: str, other: str) -> str:
    return f"{work} with {other}" if other else work

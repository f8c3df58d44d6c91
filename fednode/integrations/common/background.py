"""Which threads were in the background while a governed step ran.

A step can leave such a thread a job in a global, a file or a broker, and nothing shows that. So
the thread stays suspect after the step has ended, and so does whatever it starts.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

from fednode.integrations.common.threads import follow_threads

_CLOCK = count(1)
_LOCK = threading.Lock()
# When a step last ended, for the latest two runs: enough to show one that is another run.
_ENDED: list[tuple[str, int]] = []


class _Thread(threading.local):
    # When the program itself started this work. None in the program's own thread.
    since: int | None = 0


_THREAD = _Thread()


def note_step_ended(lineage: str) -> None:
    with _LOCK:
        others = [one for one in _ENDED if one[0] != lineage]
        _ENDED[:] = [(lineage, next(_CLOCK)), *others[:1]]


def note_caller() -> None:
    """This thread runs a governed graph or agent, so it is the program and no worker."""
    _THREAD.since = None


def may_have_been_left_a_job(own_lineage: str | None = None) -> bool:
    since = _since()
    return since is not None and any(at > since for run, at in _ENDED[:] if run != own_lineage)


def follow_background() -> None:
    follow_threads(_Carried)


def _since() -> int | None:
    return None if threading.current_thread() is threading.main_thread() else _THREAD.since


class _Carried:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._since = next(_CLOCK) if (inherited := _since()) is None else inherited

    # Not a context variable: frameworks replace the context of the work that they submit.
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        before, _THREAD.since = _THREAD.since, self._since
        try:
            return self._function(*args, **kwargs)
        finally:
            _THREAD.since = before

    def __reduce__(self) -> tuple[Any, ...]:
        """A pool of interpreters pickles its work. Like another process, they have no gate."""
        return partial, (self._function,)

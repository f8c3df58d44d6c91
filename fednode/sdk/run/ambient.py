"""Which run the calling code is in.

Invariant: it never guesses. A thread that inherited no context gets a run only if the thread
began inside that run's block, and nothing else has been open since that block began.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from fednode.errors import NoRun
from fednode.processes import in_children

if TYPE_CHECKING:
    from fednode.sdk.run.run import Run

T = TypeVar("T")


@dataclass
class _Alone:
    run: Run
    older_threads: list[threading.Thread]


class _Blocks:
    """The open blocks of the whole process."""

    def __init__(self) -> None:
        self.forget()
        in_children(self, _Blocks.forget)

    def forget(self) -> None:
        self.lock = threading.Lock()
        self.count = 0
        self.alone: _Alone | None = None


_BLOCKS = _Blocks()
_ENCLOSING: ContextVar[tuple[Run, ...]] = ContextVar("fednode_runs", default=())
# An integration's check that the calling code still works for the run that it inherited.
GUARD: ContextVar[tuple[Run, Callable[[str], None]] | None] = ContextVar(
    "fednode_guard", default=None
)


def enter(run: Run) -> None:
    run.cursor.check_process()
    _ENCLOSING.set((*_ENCLOSING.get(), run))
    with _BLOCKS.lock:
        _BLOCKS.alone = None if _BLOCKS.count else _Alone(run, threading.enumerate())
        _BLOCKS.count += 1


def leave(run: Run) -> None:
    # Not by token: a generator's block may end in another context than it began in.
    runs = _ENCLOSING.get()
    if run in runs:
        at = len(runs) - 1 - runs[::-1].index(run)
        _ENCLOSING.set(runs[:at] + runs[at + 1 :])
    if run.cursor.origin.is_here:
        with _BLOCKS.lock:
            _BLOCKS.count -= 1
            _BLOCKS.alone = None


@contextmanager
def within(run: Run) -> Iterator[None]:
    enter(run)
    try:
        yield
    finally:
        leave(run)


def adopt(run: Run) -> None:
    """Puts this context in a run whose block is open elsewhere."""
    _ENCLOSING.set((run,))


def enclosing() -> tuple[Run, ...]:
    return _ENCLOSING.get()


@contextmanager
def having(variable: ContextVar[T], value: T) -> Iterator[None]:
    # Not by token: a generator's block may end in another context than it began in.
    before = variable.get()
    variable.set(value)
    try:
        yield
    finally:
        variable.set(before)


def among(runs: tuple[Run, ...]) -> AbstractContextManager[None]:
    """For code that belongs to the runs in which it began, wherever it is carried on."""
    return having(_ENCLOSING, runs)


def current_run(caller: str) -> Run:
    if runs := _ENCLOSING.get():
        if (guard := GUARD.get()) is not None and guard[0] is runs[-1]:
            guard[1](caller)
        return runs[-1]
    with _BLOCKS.lock:
        count, alone = _BLOCKS.count, _BLOCKS.alone
    thread = threading.current_thread()
    # Nothing tells when a thread that Python did not start began.
    is_foreign = type(thread).__name__ == "_DummyThread"
    if alone is not None and thread not in alone.older_threads and not is_foreign:
        return alone.run
    where = "where it is not certain which run is meant" if count else "outside any run"
    raise NoRun(f"{caller} was called {where}, and did not run")

"""Spreads a large bundle's checks over the machine's cores, and gives the results in order.

Invariant: a worker only saves time. Whatever it does not answer, for any reason, is done in this
process, where errors are raised and limits are met as if there were no workers.

Workers are new interpreters and not forks, so the caller's threads and `__main__` do not matter.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from fednode.graph.limits.allowance import current
from fednode.proof import worker

T = TypeVar("T")
R = TypeVar("R")

# Of a bundle's bytes in one parcel. What is larger stays in this process.
MOST_PARCEL_BYTES = 2**20

# A worker starts each time this process has worked for about as long as a start takes.
_SECONDS_A_START = 0.25
_JOBS_A_WORKER = 4
_PATIENCE_SECONDS = 10
# Room for those jobs, so that giving one does not wait.
_PIPE_BYTES = 2**19
_START = "import sys; sys.path[:] = sys.argv[3:]; from fednode.proof.worker import serve; serve()"
_LOST = (OSError, EOFError, pickle.PickleError)


@dataclass(eq=False)
class _Job:
    item: Any = None
    # Empty until there is one.
    result: tuple[Any, ...] = ()
    error: Exception | None = None
    given_to: _Worker | None = None
    is_large: bool = False


class Workers:
    """For one thread, inside `limited`. None of its processes outlives the block."""

    def __init__(self) -> None:
        self._allowance = current()
        self._running: list[_Worker] = []
        self._may_start = _can_start()
        self._worked = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self._stop()

    def spread(
        self,
        work: Callable[[T], R],
        items: Iterable[T],
        parcel: Callable[[T], Callable[[], R] | None],
    ) -> Iterator[tuple[T, R]]:
        """Each item with its result. `parcel` gives the same work in a form that pickles."""
        waiting: deque[_Job] = deque()
        for job in self._begun(work, items, parcel):
            waiting.append(job)
            ahead = 0 if job.is_large else 2 * _JOBS_A_WORKER * len(self._running)
            while waiting and (len(waiting) > ahead or waiting[0].given_to is None):
                yield self._finished(waiting.popleft(), work)
        while waiting:
            yield self._finished(waiting.popleft(), work)

    def _begun(
        self, work: Callable[[T], R], items: Iterable[T], parcel: Callable[[T], object]
    ) -> Iterator[_Job]:
        try:
            for item in items:
                job = _Job(item)
                if free := self._free_worker():
                    self._give(free, job, parcel(item))
                else:
                    began = time.thread_time()
                    job.result = (work(item),)
                    self._worked += time.thread_time() - began
                yield job
        except Exception as error:
            # It waits for its turn, since an earlier item may fail too.
            yield _Job(error=error)

    def _finished(self, job: _Job, work: Callable[[T], R]) -> tuple[T, R]:
        if job.error is not None:
            raise job.error
        while job.given_to is not None:
            self._receive(job.given_to)
        return job.item, job.result[0] if job.result else work(job.item)

    def _free_worker(self) -> _Worker | None:
        for one in self._running[:]:
            while self._running and one.line.is_readable():
                self._receive(one)
        ready = [one for one in self._running if one.is_ready]
        if free := [one for one in ready if len(one.jobs) < _JOBS_A_WORKER]:
            return min(free, key=lambda one: len(one.jobs))
        if self._may_start and len(ready) == len(self._running):
            self._start_if_worth_it()
        return None

    def _start_if_worth_it(self) -> None:
        allowance, count = self._allowance, len(self._running) + 1
        if allowance is None or self._worked < _SECONDS_A_START:
            return
        if count < allowance.limits.cores and allowance.has_room(count * worker.MOST_BYTES):
            self._worked = 0
            try:
                self._running.append(_Worker())
            except (OSError, ValueError):
                self._may_start = False

    def _give(self, free: _Worker, job: _Job, parcel: object) -> None:
        if parcel is None or self._allowance is None:
            job.is_large = True
            return
        free.jobs.append(job)
        job.given_to = free
        try:
            free.line.send((self._allowance.limits.values, parcel))
        except _LOST:
            self._stop()

    def _receive(self, one: _Worker) -> None:
        try:
            seconds, answer = one.line.receive()
        except _LOST:
            self._stop()
            return
        if one.is_ready:
            job = one.jobs.popleft()
            job.result, job.given_to = answer, None
        elif answer == worker.IDENTITY:
            one.is_ready = True
        else:
            self._stop()
        if self._allowance is not None:
            self._allowance.spend(seconds)

    def _stop(self) -> None:
        """All of them and for good: what ended one would end the next."""
        stopped, self._running, self._may_start = self._running, [], False
        for one in stopped:
            one.process.kill()
            one.pipes.close()
            for job in one.jobs:
                job.given_to = None
        for one in stopped:
            one.process.wait()


class _Worker:
    def __init__(self) -> None:
        self.jobs: deque[_Job] = deque()
        self.is_ready = False
        digits = f"int_max_str_digits={sys.get_int_max_str_digits()}"
        # The current folder may by now be one that the owner sent, so nothing is imported from it:
        # not through a relative entry of the path, nor of PYTHONPATH, which -I ignores.
        command = [sys.executable, "-I", "-B", "-X", digits, "-c", _START]
        path = [one for one in sys.path if isinstance(one, str) and os.path.isabs(one)]
        with ExitStack() as ours, ExitStack() as theirs:
            # This end stays open here too, so that writing to a lost worker raises no SIGPIPE.
            taken, given = _pipe(ours, ours)
            heard, said = _pipe(ours, theirs)
            self.line = worker.Line(heard, given, _PATIENCE_SECONDS)
            # In a session of its own, so that Ctrl-C reaches only the caller.
            self.process = subprocess.Popen(
                [*command, str(taken), str(said), *path],
                pass_fds=[taken, said],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            self.pipes = ours.pop_all()


def _pipe(reader: ExitStack, writer: ExitStack) -> tuple[int, int]:
    reading, writing = os.pipe()
    reader.callback(os.close, reading)
    writer.callback(os.close, writing)
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError):
            fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    return reading, writing


def _can_start() -> bool:
    """In a frozen or embedding program, `sys.executable` is that program."""
    is_python = os.path.basename(sys.executable or "").lower().startswith("python")
    is_installed = worker.IDENTITY is not None and not hasattr(sys, "frozen")
    return os.name == "posix" and is_python and is_installed

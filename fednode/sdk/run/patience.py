"""The option `wait`: a refused call waits for a person, and is then made again.

The call keeps its key meanwhile, and goes on as a second run of the program would. So a run has
the same keys whether an approval came during the wait or after a crash.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import timedelta
from typing import TypeVar

from fednode.errors import Erased, FednodeError, RunEnded, StillWaiting
from fednode.graph.node import Refused
from fednode.rpc.api_values import RefusalState
from fednode.sdk.client import answers
from fednode.sdk.client.client import Client
from fednode.sdk.run.repeats import Reservation
from fednode.sdk.run.resume import Attempt, remember_refusals

T = TypeVar("T")

# The call is made once more after each of these, and raises its refusal if the time is up.
_NO_ANSWER = (StillWaiting, RunEnded, Erased)


class StepPatience:
    def __init__(self, wait: float | timedelta) -> None:
        self._seconds = answers.seconds_of("wait", wait)
        self._deadline = 0.0
        # A caller that is cancelled may leave while another thread still makes its attempt.
        self._lock = threading.Lock()
        self._is_borne = self._is_async = False
        self._held: Attempt | None = None
        # A refusal that was approved, and yet did not give way.
        self._unmoved = ""
        # The call is made again under each policy that is set after its refusal.
        self._policies: set[str] = set()

    def bear(self, call: Callable[[], T]) -> T:
        if self._is_async:
            # Its async form does the waiting, in no thread that other calls need.
            return call()
        self._start()
        try:
            while True:
                try:
                    return call()
                except Refused:
                    if (held := self._held) is None:
                        raise
                with suppress(*_NO_ANSWER):
                    answers.wait(*self._wait_for(held))
        finally:
            self._stop()

    async def abear(self, call: Callable[[], Awaitable[T]]) -> T:
        self._is_async = True
        self._start()
        try:
            while True:
                try:
                    return await call()
                except Refused:
                    if (held := self._held) is None:
                        raise
                with suppress(*_NO_ANSWER):
                    await answers.await_answer(*self._wait_for(held))
        finally:
            self._stop()

    def hold(self, attempt: Attempt) -> FednodeError:
        """Gives a refused attempt's error, and keeps its key if an answer may yet let it run."""
        is_worth_a_wait = False
        try:
            error = attempt.error()
            is_open = isinstance(error, Refused) and error.approvable
            is_worth_a_wait = is_open and self._is_worth_a_wait(attempt)
            return error
        finally:
            with self._lock:
                if is_worth_a_wait and self._is_borne:
                    self._held = attempt
                else:
                    remember_refusals(attempt)

    def take_back(self) -> Reservation | None:
        with self._lock:
            held, self._held = self._held, None
        return None if held is None else held.call.reservation

    def _is_worth_a_wait(self, attempt: Attempt) -> bool:
        if time.monotonic() >= self._deadline or not attempt.may_get_through():
            return False
        ref = attempt.committed.node.ref
        state = answers.standing_of(attempt.call.client, ref).state
        if state not in (RefusalState.APPROVED, RefusalState.DENIED):
            self._unmoved = ""
            return state == RefusalState.WAITING
        # The answer may have come only just now.
        tried, self._unmoved = self._unmoved, ref
        return tried != ref

    def _wait_for(self, held: Attempt) -> tuple[Client, str, float, set[str]]:
        left = max(0.0, self._deadline - time.monotonic())
        return held.call.client, held.committed.node.ref, left, self._policies

    def _start(self) -> None:
        self._is_borne, self._deadline = True, time.monotonic() + self._seconds

    def _stop(self) -> None:
        """A call that is interrupted while it waits has been refused, like any other."""
        with self._lock:
            held, self._held, self._is_borne = self._held, None, False
        if held is not None:
            remember_refusals(held)

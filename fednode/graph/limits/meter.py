"""Where work on a stranger's bundle reports what it costs.

Invariant: a meter answers nothing. It can only stop the work with an error, so no verdict depends
on it. With none set, the work is unbounded. `allowance.limited` sets one.
"""

from __future__ import annotations

from contextvars import ContextVar
from typing import Protocol


class CostMeter(Protocol):
    def read(self, size: int) -> None: ...

    def hold(self, memory: int, nodes: int = 0) -> None: ...

    def check_time(self) -> None: ...

    def lacked_memory(self, what: str) -> None: ...


METER: ContextVar[CostMeter | None] = ContextVar("fednode_meter", default=None)


def check_time() -> None:
    """For each turn of a loop whose length a bundle's author chooses."""
    if meter := METER.get():
        meter.check_time()


def note_want_of_memory(what: str) -> None:
    """Where a failed allocation would otherwise be judged as a fault of the input."""
    if meter := METER.get():
        meter.lacked_memory(what)

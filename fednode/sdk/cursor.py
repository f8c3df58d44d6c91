"""Where each thread or task has got to in a run, which gives a step its default parents."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from contextvars import Context, ContextVar
from typing import NamedTuple


class Position(NamedTuple):
    last: tuple[str, ...]
    # The key of the step whose block this is inside. It sets inner steps' keys apart.
    inside: str = ""
    # It descends from the thread that opened the run.
    at_home: bool = True


_POSITIONS: ContextVar[Mapping[weakref.ref[Cursor], Position]] = ContextVar("fednode_positions")


class Cursor:
    """A task starts where its creator was. A new thread starts where the run's opener is."""

    def __init__(self, start: tuple[str, ...]) -> None:
        self.set(Position(start))

    def get(self) -> Position:
        own = _POSITIONS.get({}).get(weakref.ref(self))
        return own or self._home._replace(at_home=False)

    def set(self, position: Position) -> None:
        live = {ref: held for ref, held in _POSITIONS.get({}).items() if ref() is not None}
        _POSITIONS.set({**live, weakref.ref(self): position})
        if position.at_home:
            self._home = position

    def move_to(self, *last: str) -> None:
        self.set(self.get()._replace(last=last))


def carry_over(context: Context) -> None:
    """Takes the positions that work on another thread has reached on this task's behalf."""
    if _POSITIONS in context:
        _POSITIONS.set(context[_POSITIONS])

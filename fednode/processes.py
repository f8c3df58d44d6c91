"""What a fork does to this process's peers and clients.

Invariant: a child never uses, closes or frees what holds its parent's files or connections.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from fednode.errors import Inherited

T = TypeVar("T")

PATIENCE_SECONDS = 5.0
_LOOKS = 10

_generation = 0
_in_children: WeakKeyDictionary[Any, Callable[[Any], object]] = WeakKeyDictionary()


class Origin:
    """The process in which something was made. An id alone could come round again."""

    def __init__(self) -> None:
        self._process = os.getpid(), _generation

    @property
    def is_here(self) -> bool:
        return self._process == (os.getpid(), _generation)

    def check(self, what: str, remedy: str) -> None:
        if not self.is_here:
            raise Inherited(
                f"{what} belongs to process {self._process[0]}, from which this one was forked",
                remedy=remedy,
            )


class ForkGate:
    """Around calls into a library whose own locks a fork would copy while they are held.

    A fork waits for the calls that are inside, and keeps new ones out. Calls do not nest.
    """

    def __init__(self, library: str) -> None:
        self._library = library
        self._changed = threading.Condition()
        self._inside = 0
        self._forks = 0
        self._is_torn = False
        # Each ends what the library would keep running between calls.
        self.once_shut: list[Callable[[], None]] = []
        # Each ends the calls whose answers nobody waits for.
        self.while_shutting: list[Callable[[], None]] = []

    def check(self) -> None:
        if self._is_torn:
            raise Inherited(
                f"this process was forked in the middle of a call to {self._library}, "
                "and cannot use it",
                remedy="Fork while no long call is under way, or start workers with `spawn`.",
            )

    def __enter__(self) -> None:
        self.check()
        with self._changed:
            self._changed.wait_for(lambda: not self._forks)
            self._inside += 1

    def __exit__(self, *raised: object) -> None:
        with self._changed:
            self._inside -= 1
            if self._forks:
                self._changed.notify_all()

    def give_up(self) -> None:
        self._is_torn = True

    def shut(self) -> None:
        with self._changed:
            self._forks += 1
        for _ in range(_LOOKS):
            with self._changed:
                if self._changed.wait_for(lambda: not self._inside, PATIENCE_SECONDS / _LOOKS):
                    break
            for act in self.while_shutting:
                act()
        for act in self.once_shut:
            act()

    def reopen(self) -> None:
        with self._changed:
            self._forks = max(self._forks - 1, 0)
            self._changed.notify_all()

    def reopen_in_child(self) -> None:
        self._is_torn |= self._inside > 0
        self._changed, self._inside, self._forks = threading.Condition(), 0, 0


# An embedded peer calls other peers, so its gate shuts first.
STORE, GRPC = _GATES = ForkGate("an embedded peer's store"), ForkGate("gRPC")


@dataclass
class _Heritage:
    # An ancestor had loaded gRPC when it forked.
    has_grpc: bool = False
    grpc_works: bool = False


HERITAGE = _Heritage()


def in_children(owner: T, act: Callable[[T], object]) -> None:
    """For as long as `owner` lives, each forked child begins with `act(owner)`."""
    _in_children[owner] = act


def never_free(held: object) -> None:
    """Not even at exit, when Python frees what modules hold."""
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(held))


def let_go(descriptor: int) -> None:
    """Closes this process's copy, and keeps its number from any other file."""
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, descriptor, inheritable=False)
    os.close(nothing)


def process_lock() -> threading.Lock:
    """A lock for a module's own state. The thread that holds it does not survive a fork."""
    lock = threading.Lock()
    in_children(lock, _free)
    return lock


def _free(lock: threading.Lock) -> None:
    if lock.locked():
        lock.release()


def _before_fork() -> None:
    for gate in _GATES:
        gate.shut()


def _in_parent() -> None:
    for gate in _GATES:
        gate.reopen()


def _in_child() -> None:
    global _generation  # noqa: PLW0603 - it is the state of the process
    _generation += 1
    HERITAGE.has_grpc, HERITAGE.grpc_works = "grpc" in sys.modules, False
    for gate in _GATES:
        gate.reopen_in_child()
    for owner, act in list(_in_children.items()):
        act(owner)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_in_parent, after_in_child=_in_child)

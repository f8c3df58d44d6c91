"""Where each thread or task has got to in a run, which gives a step its default parents.

Invariant: default parents lose no label. A thread's next step follows its own last one, and
also any work that it handed to another thread or task and that has gained a label since.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass, field
from typing import NamedTuple

from fednode.graph.node import Node


class Position(NamedTuple):
    last: tuple[str, ...]
    labels: frozenset[str] = frozenset()
    # The key of the step whose block this is inside. It sets inner steps' keys apart.
    inside: str = ""
    # This thread's last step was already on record.
    replaying: bool = False
    # Handed-off work that its creator waited for, and so follows even if it has no label.
    awaited: bool = False


@dataclass(eq=False)
class _Strand:
    """One thread's or task's way through a run."""

    worker: object
    creator: _Strand | None
    # Its context descends from the one that opened the run.
    at_home: bool
    # Where the strands that it started have got to.
    handed_off: dict[_Strand, Position] = field(default_factory=dict)


_HELD: ContextVar[Mapping[weakref.ref[Cursor], tuple[_Strand, Position]]] = ContextVar("fednode")


class Cursor:
    """A task starts where its creator was. A new thread starts where the run's opener is."""

    def __init__(self, start: tuple[str, ...]) -> None:
        self._lock = threading.Lock()
        self._store(_Strand(_worker(), None, at_home=True), Position(start))

    def get(self) -> Position:
        return self._own()[1]

    def set(self, position: Position) -> None:
        self._store(self._own()[0], position)

    def parents(self) -> tuple[str, ...]:
        return self.gathered().last

    def gathered(self) -> Position:
        """This thread's position, joined with the handed-off work that it must follow."""
        strand, position = self._own()
        with self._lock:
            return _joined(position, strand.handed_off.values())

    def start_at(self, position: Position) -> None:
        """Sets this context apart: its steps follow `position`, and no creator hears of them."""
        self._store(_Strand(_worker(), None, at_home=False), position)

    def branch(self) -> tuple[Position, Callable[[Position], None]]:
        """For work that a framework runs in tasks of its own, on behalf of their creator.

        Gives where the work starts, and a function that tells the creator how far it has got.
        """
        creator, position = _HELD.get({}).get(weakref.ref(self)) or self._home
        strand = _Strand(object(), creator, at_home=False)
        with self._lock:
            taken = dict(creator.handed_off)

        def report(reached: Position) -> None:
            self._tell_creators(strand, reached._replace(awaited=False))
            if reached.awaited:
                with self._lock:
                    for other, tip in taken.items():
                        if creator.handed_off.get(other) is tip:
                            del creator.handed_off[other]
                    creator.handed_off[strand] = reached

        return _joined(position, taken.values())._replace(replaying=False), report

    def move_to(self, node: Node, also: tuple[str, ...] = (), *, replaying: bool = False) -> None:
        """`also` are earlier positions that the node does not descend from."""
        strand, before = self._own()
        labels = frozenset(node.header.envelope.labels) | (before.labels if also else frozenset())
        with self._lock:
            for other, tip in list(strand.handed_off.items()):
                needless = tip.labels <= labels and not tip.awaited
                if needless or set(tip.last) <= set(node.parents):
                    del strand.handed_off[other]
        self._store(strand, Position((node.ref, *also), labels, before.inside, replaying))

    def _own(self) -> tuple[_Strand, Position]:
        inherited = _HELD.get({}).get(weakref.ref(self))
        strand, position = inherited or self._home
        if strand.worker is (worker := _worker()):
            return strand, position
        at_home = strand.at_home and inherited is not None
        return _Strand(worker, strand, at_home), position._replace(replaying=False)

    def _store(self, strand: _Strand, position: Position) -> None:
        live = {ref: held for ref, held in _HELD.get({}).items() if ref() is not None}
        _HELD.set({**live, weakref.ref(self): (strand, position)})
        if strand.at_home:
            self._home = (strand, position)
        self._tell_creators(strand, position)

    def _tell_creators(self, strand: _Strand, position: Position) -> None:
        creator = strand.creator
        with self._lock:
            while creator is not None:
                creator.handed_off.pop(strand, None)
                if position.labels:
                    creator.handed_off[strand] = position
                creator = creator.creator


def _joined(position: Position, handed_off: Iterable[Position]) -> Position:
    tips = [tip for tip in handed_off if tip.awaited or tip.labels - position.labels]
    joined = sorted(ref for tip in tips for ref in tip.last)
    return position._replace(
        last=tuple(dict.fromkeys((*position.last, *joined))),
        labels=position.labels.union(*(tip.labels for tip in tips)),
    )


class _Seat:
    """Tells a task from its creator: a copied context has the seat but cannot use its token."""

    def __init__(self, worker: object) -> None:
        self.worker = worker
        self.token = _SEAT.set(self)


_SEAT: ContextVar[_Seat] = ContextVar("fednode_seat")


def _worker() -> object:
    worker = object()
    if (seat := _SEAT.get(None)) is not None:
        with suppress(ValueError, RuntimeError):
            _SEAT.reset(seat.token)
            worker = seat.worker
    return _Seat(worker).worker


@contextmanager
def on_our_behalf() -> Iterator[Context]:
    """A context for another thread, whose steps count as the calling task's own."""
    worker = _worker()
    context = copy_context()
    context.run(_Seat, worker)
    try:
        yield context
    finally:
        if _HELD in context:
            _HELD.set(context[_HELD])

"""Where each thread or task has got to in a run, which gives a step its default parents.

No label depends on this: the peer holds a run's labels, whoever makes its steps.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import Context, ContextVar, Token, copy_context
from dataclasses import dataclass, field
from typing import NamedTuple

from fednode.graph import kinds
from fednode.graph.node import Node
from fednode.processes import Origin


class Ends:
    """The loose ends of some work: the nodes that it made and that nothing in it follows yet."""

    def __init__(self, start: Mapping[str, list[str]] | None = None) -> None:
        self.lock = threading.RLock()
        self._labels = dict(start or {})
        self._followed: set[str] = set()

    def add(self, node: Node, *, hides_parents: bool = True) -> None:
        # Nothing came of a refused step, and an outcome may not cite one.
        if node.kind in (kinds.REFUSAL, kinds.APPROVAL):
            return
        with self.lock:
            for parent in node.parents if hides_parents else ():
                self._followed.add(parent)
                self._labels.pop(parent, None)
            if node.ref not in self._followed:
                self._labels[node.ref] = list(node.header.envelope.labels)

    def follows(self, ref: str) -> bool:
        return ref in self._followed

    def now(self) -> dict[str, list[str]]:
        """Each end's ref, with its labels."""
        with self.lock:
            return dict(self._labels)


class Position(NamedTuple):
    last: tuple[str, ...]
    # The key of the step whose block this is inside. It sets inner steps' keys apart.
    inside: str = ""
    # This thread's last step was already on record.
    replaying: bool = False
    # For each block that this is inside, what has been done in it, by any task.
    blocks: tuple[Ends, ...] = ()


@dataclass(eq=False)
class _Strand:
    """One thread's or task's way through a run."""

    worker: object
    # Its context descends from the one that opened the run.
    at_home: bool
    # The ends of the work that a framework has done for it, which its next step follows.
    awaited: dict[object, tuple[str, ...]] = field(default_factory=dict)


_HELD: ContextVar[Mapping[weakref.ref[Cursor], tuple[_Strand, Position]]] = ContextVar("fednode")


class Cursor:
    """A task starts where its creator was. A new thread starts where the run's opener is."""

    def __init__(self, start: tuple[str, ...]) -> None:
        self._lock = threading.Lock()
        self.origin = Origin()
        self._store(_Strand(_worker(), at_home=True), Position(start))

    def check_process(self) -> None:
        """Two processes that count one run's steps would each take the other's for its own."""
        self.origin.check("this run", "Open a run of its own in each worker, with `peer.run`.")

    def get(self) -> Position:
        return self._own()[1]

    def set(self, position: Position) -> None:
        self._store(self._own()[0], position)

    def parents(self) -> tuple[str, ...]:
        return self.gathered().last

    def gathered(self) -> Position:
        """This thread's position, joined with the work that it waited for."""
        strand, position = self._own()
        with self._lock:
            return _joined(position, strand.awaited)

    def start_at(self, position: Position) -> None:
        """Sets this context apart: its steps follow `position`."""
        self._store(_Strand(_worker(), at_home=False), position)

    @contextmanager
    def apart(self, position: Position) -> Iterator[None]:
        """As `start_at`, but the context is back where it was after the block."""
        held = _HELD.get({})
        self.start_at(position)
        try:
            yield
        finally:
            _HELD.set(held)

    def branch(self) -> tuple[Position, Callable[[tuple[str, ...]], None]]:
        """For work that a framework runs in tasks of its own, on behalf of their creator.

        Gives where the work starts, and a function that tells the creator where it ends so far.
        """
        self.check_process()
        creator, position = _HELD.get({}).get(weakref.ref(self)) or self._home
        with self._lock:
            taken = dict(creator.awaited)

        def report(ends: tuple[str, ...]) -> None:
            with self._lock:
                for other, tip in taken.items():
                    if creator.awaited.get(other) is tip:
                        del creator.awaited[other]
                creator.awaited[report] = ends

        return _joined(position, taken)._replace(replaying=False), report

    def move_to(self, node: Node, also: tuple[str, ...] = (), *, replaying: bool = False) -> None:
        """`also` are earlier positions that the node does not descend from."""
        strand, before = self._own()
        with self._lock:
            for other, tip in list(strand.awaited.items()):
                if set(tip) <= set(node.parents):
                    del strand.awaited[other]
        for block in before.blocks:
            block.add(node)
        self._store(strand, before._replace(last=(node.ref, *also), replaying=replaying))

    def _own(self) -> tuple[_Strand, Position]:
        self.check_process()
        inherited = _HELD.get({}).get(weakref.ref(self))
        strand, position = inherited or self._home
        if strand.worker is (worker := _worker()):
            return strand, position
        at_home = strand.at_home and inherited is not None
        return _Strand(worker, at_home), position._replace(replaying=False)

    def _store(self, strand: _Strand, position: Position) -> None:
        live = {ref: held for ref, held in _HELD.get({}).items() if ref() is not None}
        _HELD.set({**live, weakref.ref(self): (strand, position)})
        if strand.at_home:
            self._home = (strand, position)


def _joined(position: Position, awaited: Mapping[object, tuple[str, ...]]) -> Position:
    joined = sorted(ref for ends in awaited.values() for ref in ends)
    return position._replace(last=tuple(dict.fromkeys((*position.last, *joined))))


class _Seat:
    """Tells a task from its creator: a copied context has the seat but cannot use its token."""

    # An interrupt may come before it is set.
    token: Token[_Seat] | None = None

    def __init__(self, worker: object) -> None:
        self.worker = worker
        self.token = _SEAT.set(self)


_SEAT: ContextVar[_Seat] = ContextVar("fednode_seat")


def _worker() -> object:
    worker = object()
    if (seat := _SEAT.get(None)) is not None and seat.token is not None:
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

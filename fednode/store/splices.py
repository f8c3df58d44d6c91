"""The edits that turn one value into another, and the bytes that they leave unused."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Callable, Iterable
from typing import NamedTuple

# Values are compared by whole blocks, so an edit's place does not tell at which byte they part.
_BLOCK = 64
# Longer than what any two messages have in common by their form alone.
_PROBE = 256
_DEPTH = 3


class Splice(NamedTuple):
    start: int
    removed: int
    added: bytes


def splices_between(old: bytes, new: bytes, start: int = 0, depth: int = _DEPTH) -> list[Splice]:
    """A few, in the order in which they apply. `start` is where both lie in a longer value."""
    if old == new:
        return []
    view = memoryview(old)
    head = _longest(len(old), lambda size: new.startswith(view[:size]))
    tail = _longest(min(len(old), len(new)) - head, lambda size: new.endswith(view[-size:]))
    old, new, start = old[head : len(old) - tail], new[head : len(new) - tail], start + head
    # A chat may change at both ends, as when it drops its oldest messages.
    middle = len(old) // 2
    if depth and middle >= _PROBE and (found := new.find(old[middle : middle + _PROBE])) >= 0:
        return [
            *splices_between(old[middle:], new[found:], start + middle, depth - 1),
            *splices_between(old[:middle], new[:found], start, depth - 1),
        ]
    return [Splice(start, len(old), new)]


def _longest(limit: int, is_common: Callable[[int], bool]) -> int:
    if not is_common(_BLOCK):
        return 0
    sizes = range(_BLOCK, limit + 1, _BLOCK)
    return _BLOCK * bisect(sizes, False, key=lambda size: not is_common(size))


def spliced(splices: Iterable[Splice]) -> bytes:
    value = bytearray()
    for start, removed, added in splices:
        value[start : start + removed] = added
    return bytes(value)


def surviving(size: int, splices: list[Splice]) -> list[bytes]:
    """What each adds to a value of at most that size, with zeros for what a later one removes."""
    added = [bytearray(one.added) for one in splices]
    parts = [memoryview(bytearray(size))]
    for (start, removed, _), new in zip(splices, added, strict=True):
        before, rest = _split(parts, start)
        gone, after = _split(rest, removed)
        for part in gone:
            part[:] = bytes(len(part))
        parts = [*before, memoryview(new), *after]
    return [bytes(one) for one in added]


def _split(parts: list[memoryview], at: int) -> tuple[list[memoryview], list[memoryview]]:
    for index, part in enumerate(parts):
        if at < len(part):
            return [*parts[:index], part[:at]], [part[at:], *parts[index + 1 :]]
        at -= len(part)
    return parts, []

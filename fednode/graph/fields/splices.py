"""The edits that turn one value into another, and the bytes that they leave unused."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

# Values are compared by whole blocks, so an edit's place does not tell at which byte they part.
_BLOCK = 64
# Longer than what any two messages have in common by their form alone.
_PROBE = 256
_DEPTH = 3
MOST_SPLICES = 2**_DEPTH
# Reading a splice costs about as much as reading so many bytes of one.
_SPLICE_WEIGHT = 64


class Splice(NamedTuple):
    start: int
    removed: int
    added: bytes


def splices_between(old: bytes, new: bytes, start: int = 0, depth: int = _DEPTH) -> list[Splice]:
    """A few, in the order in which they apply. `start` is where both lie in a longer value."""
    if old == new:
        return []
    view = memoryview(old)
    head = _longest(len(old), lambda known, size: new.startswith(view[known:size], known))
    tail = _longest(
        min(len(old), len(new)) - head,
        lambda known, size: new.endswith(view[-size : len(old) - known], 0, len(new) - known),
    )
    old, new, start = old[head : len(old) - tail], new[head : len(new) - tail], start + head
    # A chat may change at both ends, as when it drops its oldest messages.
    middle = len(old) // 2
    if depth and middle >= _PROBE and (found := new.find(old[middle : middle + _PROBE])) >= 0:
        return [
            *splices_between(old[middle:], new[found:], start + middle, depth - 1),
            *splices_between(old[:middle], new[:found], start, depth - 1),
        ]
    return [Splice(start, len(old), new)]


def _longest(limit: int, is_common: Callable[[int, int], bool]) -> int:
    """`is_common` is told how much is known to be, so that the search is one pass in all."""
    known, most = 0, limit // _BLOCK
    while known < most:
        tried = (known + most + 1) // 2 if known else 1
        if is_common(known * _BLOCK, tried * _BLOCK):
            known = tried
        else:
            most = tried - 1
    return known * _BLOCK


def weight_of(splices: Iterable[Splice]) -> int:
    return sum(len(one.added) + _SPLICE_WEIGHT for one in splices)


def spliced(splices: Iterable[Splice]) -> bytes:
    value = bytearray()
    for start, removed, added in splices:
        value[start : start + removed] = added
    return bytes(value)


def surviving(splices: list[Splice]) -> list[bytes]:
    """What each adds, with zeros for what a later one removes."""
    # Undoing them, newest first, on a mask of the bytes that last. All beyond its end do.
    mask, kept = bytearray(), []
    for start, removed, added in reversed(splices):
        end = start + len(added)
        mask += b"\xff" * (end - len(mask))
        lasting = int.from_bytes(added) & int.from_bytes(mask[start:end])
        kept.append(lasting.to_bytes(len(added)))
        mask[start:end] = bytes(removed)
    return kept[::-1]

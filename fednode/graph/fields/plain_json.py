"""Recognises a long value that is nothing but JSON's own types, as a chat's history usually is.

Such a value has no secret, class or shape to look for. It is read a level at a time by compiled
iterators, so no Python runs for each of its parts.
"""

from __future__ import annotations

import gc
from itertools import chain, compress
from operator import length_hint
from typing import Any

_CONTAINERS = frozenset({list, dict})
_TYPES = _CONTAINERS | {str, int, float, bool, type(None)}
# A shorter one is walked sooner, part by part.
_FEWEST_ITEMS = 8
# These two bound the work on a value that contains itself, or one part very many times.
_MOST_LEVELS = 32
_MOST_PARTS = 2**18


def plain_size(value: Any) -> int:
    """At most the size of its JSON. It is 0 for a value that has to be walked."""
    if type(value) not in (list, dict) or len(value) < _FEWEST_ITEMS:
        return 0
    level, room, size = [value], _MOST_PARTS, 0
    for _ in range(_MOST_LEVELS):
        if not _TYPES.issuperset(kinds := list(map(type, level))):
            return 0
        size += sum(map(length_hint, level))
        containers = list(compress(level, map(_CONTAINERS.__contains__, kinds)))
        if not (parts := sum(map(len, containers))):
            return size
        if (room := room - parts) < 0:
            return 0
        keys = chain.from_iterable(filter(dict.__instancecheck__, containers))
        # A dict gives its keys too unless each is exactly a `str`, and the count is then off.
        if len(level := gc.get_referents(*containers)) != parts:
            return 0
        size += sum(map(len, keys))
    return 0

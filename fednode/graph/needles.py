"""Whether any of very many byte strings, of any length, occurs in a text."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

# So few are found sooner one by one.
_FEW = 8
# The automaton holds only each needle's head, and the more needles the shorter the heads.
_AUTOMATON_BYTES = 2**21
_SHORTEST_HEAD, _LONGEST_HEAD = 6, 32
# The library lists every match of what it is given, so it is given this much at a time.
_WINDOW = 2**16
# What comparing at one place costs, counted in bytes scanned.
_COMPARISON = 1000


class Needles:
    def __init__(self, needles: Iterable[bytes]) -> None:
        # A needle that starts with another adds nothing. Without those, only one can fit a place.
        self._needles: list[bytes] = []
        for needle in sorted(needles):
            if not self._needles or not needle.startswith(self._needles[-1]):
                self._needles.append(needle)
        if len(self._needles) <= _FEW:
            return
        from ahocorasick_rs import BytesAhoCorasick, Implementation

        share = _AUTOMATON_BYTES // len(self._needles)
        self._head = max(_SHORTEST_HEAD, min(_LONGEST_HEAD, share))
        by_head = defaultdict(list)
        for needle in self._needles:
            by_head[needle[: self._head]].append(needle)
        self._groups = [(group, max(map(len, group))) for group in by_head.values()]
        self._automaton = BytesAhoCorasick(by_head, implementation=Implementation.ContiguousNFA)

    def __bool__(self) -> bool:
        return bool(self._needles)

    def occur_in(self, text: bytes) -> bool:
        if len(self._needles) <= _FEW:
            return any(needle in text for needle in self._needles)
        spent: Counter[int] = Counter()
        absent: set[int] = set()
        for number, start in self._heads_in(text, absent):
            group, longest = self._groups[number]
            there = text[start : start + longest]
            if there.startswith(group[bisect_right(group, there) - 1]):
                return True
            # A text that repeats a head would otherwise take quadratic time.
            spent[number] += len(there) + _COMPARISON
            if spent[number] > len(text) * len(group):
                if any(needle in text for needle in group):
                    return True
                absent.add(number)
        return False

    def _heads_in(self, text: bytes, absent: set[int]) -> Iterator[tuple[int, int]]:
        for offset in range(0, len(text), _WINDOW):
            window = text[offset : offset + _WINDOW + self._head]
            for number, start, _ in self._automaton.find_matches_as_indexes(window, True):
                if number not in absent:
                    yield number, offset + start

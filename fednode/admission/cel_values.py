"""Cuts a value down to the parts that an expression uses, and refuses any that CEL would misread.

Invariant: the expression gives the same answer on the cut value as on the whole one.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import NoReturn

# The engine cuts a string short at a NUL, and cannot take a lone surrogate.
_SURROGATE = re.compile("[\ud800-\udfff]")
_SCALARS = (int, float, str, type(None))
_SMALLEST_INT, _LARGEST_INT = -(2**63), 2**64 - 1

# An integer past 64 bits compares with any literal up to this as `_BEYOND_BOUNDS` does.
LARGEST_BOUND = 2**63
_BEYOND_BOUNDS = 1e300
# From here on, a double may stand for more than one integer.
_DOUBLE_INTEGERS = 2**53


class Unreadable(ValueError):
    """The engine would alter this value, or compare it wrongly."""


@dataclass(slots=True)
class Use:
    """All that an expression does with one value."""

    # It goes to an operation that may look at any part of it.
    whole: bool = False
    # The expression does arithmetic, which a value that is read whole may reach.
    computed: bool = False
    # The literal numbers that it is compared with.
    bounds: list[int | float] = field(default_factory=list)
    # It is on the right of `"text" in`, which reads one key of a map but all of a list.
    searched: bool = False
    # Its length or order matters, which is not so for `all` and `exists`.
    counted: bool = False
    keys: dict[str, Use] = field(default_factory=dict)
    # What is done with each item of a list. Of a map, it means that every key is seen.
    items: Use | None = None

    def key(self, name: str) -> Use:
        return self.keys.setdefault(name, Use())

    def each(self) -> Use:
        if self.items is None:
            self.items = Use()
        return self.items

    def named_keys(self) -> frozenset[str] | None:
        """For a map. None if it may read any."""
        return None if self.whole or self.items is not None else frozenset(self.keys)


def cut(value: object, use: Use) -> object:
    if use.whole:
        return exact(value, _no_double if use.computed else _double)
    if isinstance(value, _SCALARS):
        return _cut_scalar(value, use)
    if isinstance(value, (dict, Mapping)):
        kept = {} if use.items is None else dict.fromkeys(map(exact, value))
        for key, inner in use.keys.items():
            if key in value:
                kept[key] = cut(value[key], inner)
        return kept
    if isinstance(value, list | tuple):
        if use.searched:
            return exact(value)
        items = [] if use.items is None else [cut(item, use.items) for item in value]
        # Repeats cannot change `all` or `exists`, and each would spend a pass of the budget.
        return items if use.counted else list({repr(item): item for item in items}.values())
    return _cut_scalar(value, use)


def _cut_scalar(value: object, use: Use) -> object:
    if use.bounds and isinstance(value, Decimal):
        return _double_among(value, use.bounds)
    if use.bounds and isinstance(value, int) and not _SMALLEST_INT <= value <= _LARGEST_INT:
        return _BEYOND_BOUNDS if value > 0 else -_BEYOND_BOUNDS
    # Where only its presence is tested, any value will do.
    return exact(value) if use.bounds or use.counted else None


def _double_among(value: Decimal, bounds: list[int | float]) -> float:
    """Rounding keeps order, so it misleads only where it lands on a bound."""
    double = max(-_BEYOND_BOUNDS, min(float(value), _BEYOND_BOUNDS))
    return _double(value) if any(double == float(bound) for bound in bounds) else double


def _double(value: Decimal) -> float:
    """Decimals that print as their doubles do compare as those do."""
    double = float(value)
    if abs(double) >= _DOUBLE_INTEGERS or Decimal(repr(double)) != value:
        raise Unreadable("a decimal that it would have to round")
    return double


def _no_double(_value: Decimal) -> NoReturn:
    raise Unreadable("a decimal beside arithmetic, which could round it")


def exact(value: object, decimal: Callable[[Decimal], object] = _double) -> object:
    if isinstance(value, str):
        if "\0" in value or (not value.isascii() and _SURROGATE.search(value)):
            raise Unreadable("text with a NUL or a lone surrogate")
        return str(value)
    if isinstance(value, int):
        if not _SMALLEST_INT <= value <= _LARGEST_INT:
            raise Unreadable("an integer beyond 64 bits")
        return value
    if isinstance(value, float):
        if not math.isfinite(value):
            raise Unreadable("NaN or an infinity")
        return value
    if value is None:
        return None
    if isinstance(value, bytes):
        # The engine cuts `bytes` short at a NUL too, but not a bytearray.
        return bytearray(value)
    if isinstance(value, list | tuple):
        return [exact(item, decimal) for item in value]
    if isinstance(value, Mapping):
        return {exact(key): exact(item, decimal) for key, item in value.items()}
    if isinstance(value, Decimal):
        return decimal(value)
    raise Unreadable(f"a value of type {type(value).__name__}")

"""Refuses a value that an engine would alter or misread, so that no rule passes by mistake."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import NoReturn

SMALLEST_INT, LARGEST_INT = -(2**63), 2**64 - 1

# CEL's engine cuts a string short at a NUL, and cannot take a lone surrogate.
_SURROGATE = re.compile("[\ud800-\udfff]")
# From here on, a double may stand for more than one integer.
_DOUBLE_INTEGERS = 2**53


class Unreadable(ValueError):
    """The engine would alter this value, or compare it wrongly."""


def exact_double(value: Decimal) -> float:
    """Decimals that print as their doubles do compare as those do."""
    double = float(value)
    if abs(double) >= _DOUBLE_INTEGERS or Decimal(repr(double)) != value:
        raise Unreadable("a decimal with too many digits for that use")
    return double


def no_double(_value: Decimal) -> NoReturn:
    raise Unreadable("a decimal beside arithmetic, which could round it")


def exact(value: object, decimal: Callable[[Decimal], object] = exact_double) -> object:
    if isinstance(value, str):
        if "\0" in value or (not value.isascii() and _SURROGATE.search(value)):
            raise Unreadable("text with a NUL or a lone surrogate")
        return str(value)
    if isinstance(value, int):
        if not SMALLEST_INT <= value <= LARGEST_INT:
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

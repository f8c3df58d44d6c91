"""CEL's standard extensions, and a budget for the work that they do outside any loop."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cel_expr_python import cel

# Part of the engine's name in a decision that used one. Other versions below need another.
VERSION = "+ext.1"

MAX_WORK = 50_000_000
# An item of a list takes about as much memory as this many characters.
_ITEM = 50

# From the sizes of a call's target and one other operand, a bound on what it builds or compares.
COSTS: dict[str, Callable[[int, int], int]] = {
    "replace": lambda text, new: (text + 1) * (new + 1),
    "join": lambda items, separator: items * (separator + 1),
    "split": lambda text, _: text * _ITEM,
    "format": lambda text, _: text * 250,
    "indexOf": lambda text, sought: text * (sought + 1),
    "lastIndexOf": lambda text, sought: text * (sought + 1),
    "distinct": lambda items, _: items * items,
    "sort": lambda items, _: items * _ITEM,
    "lists.range": lambda items, _: items * _ITEM,
}
# Which operand is the second size, the target being 0. A call without it has none.
SECOND_OPERAND = {"replace": 2, "join": 1, "indexOf": 1, "lastIndexOf": 1}


class WorkBudget:
    """For one evaluation."""

    def __init__(self) -> None:
        self._spent = 0

    @property
    def is_spent(self) -> bool:
        return self._spent > MAX_WORK

    def spend(self, function: str, first: int, second: int) -> bool:
        self._spent += COSTS[function](max(first, 0), second)
        return not self.is_spent


def extensions() -> list[cel.CelExtensionBase]:
    """Not optional values, whose syntax would get past the check of keys, nor protobuf's."""
    from cel_expr_python.ext import ext_bindings, ext_encoders, ext_lists, ext_math, ext_strings

    return [
        ext_strings.ExtStrings(4),
        ext_lists.ExtLists(2),
        ext_math.ExtMath(2),
        ext_encoders.ExtEncoders(),
        ext_bindings.ExtBindings(),
    ]

"""One page of a list that is already in memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Slice(Generic[T]):
    rows: Sequence[T]
    start: int
    # Where the next page starts, or 0 if this is the last.
    next: int

    @classmethod
    def of(cls, rows: Sequence[T], start: str | None, size: int) -> Slice[T]:
        """A start that is not in the list, which may have shrunk, gives the first page."""
        first = int(start) if start and start.isdecimal() and len(start) < 10 else 0
        first = first if first < len(rows) else 0
        end = first + size
        return cls(rows[first:end], first, end if end < len(rows) else 0)

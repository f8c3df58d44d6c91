"""What a check of the store found."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from fednode.errors import Damaged, FednodeError, StorageFailure, Unauthenticated, Unreachable

MOST_PROBLEMS = 100


@dataclass(frozen=True)
class StoreProblem:
    message: str
    # The entry of the log that it concerns. A damaged header gives no ref.
    index: int | None = None
    ref: str | None = None


@dataclass
class FsckReport:
    nodes: int = 0
    root: bytes = b""
    problems: list[StoreProblem] = field(default_factory=list)
    # An erasure or a compaction is under way, or was cut short.
    unfinished: bool = False

    def add(self, message: str, index: int | None = None, ref: object = None) -> None:
        if len(self.problems) < MOST_PROBLEMS:
            self.problems.append(StoreProblem(message, index, None if ref is None else str(ref)))

    @contextmanager
    def noting(self, index: int | None = None, ref: object = None) -> Iterator[None]:
        """An error that says nothing of the stored bytes is not a finding, and ends the check."""
        try:
            yield
        except (Unreachable, Unauthenticated):
            raise
        except FednodeError as error:
            if isinstance(error, StorageFailure) and error.retryable:
                raise
            self.add(str(error), index, ref)


def require(holds: bool, fault: str) -> None:
    if not holds:
        raise Damaged(fault)

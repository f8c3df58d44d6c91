"""Named objects in a folder, in S3 or behind HTTP: a published log's tiles, or large bodies.

Invariant: a write is atomic, and durable when it returns.
"""

from __future__ import annotations

from typing import NamedTuple, Protocol

from fednode.errors import BadFile, FednodeError, LimitExceeded, NoAnswer, ObjectsAway


class Objects(Protocol):
    location: str

    def get(self, name: str, start: int = 0, length: int | None = None) -> bytes | None:
        """None if there is no such object. A short object gives fewer bytes."""

    def put(self, name: str, data: bytes) -> None:
        """A private object, over any that has this name."""

    def publish(self, name: str, data: bytes, *, replacing: bytes | None = None) -> bool:
        """A public object, only over `replacing`, so that of two writers one learns that it lost.

        None is for an immutable object or a first version: there must be nothing by that name.
        """

    def delete(self, name: str) -> None: ...


class Purpose(NamedTuple):
    """What a place is used for, which decides how far it is trusted and what its failure means."""

    # None where only this peer writes.
    most_bytes: int | None
    folder_away: type[FednodeError]
    bucket_away: type[FednodeError]

    def check_size(self, name: object, size: int) -> None:
        if self.most_bytes is not None and size > self.most_bytes:
            raise LimitExceeded(f"{name} is larger than {self.most_bytes:,} bytes")


FOR_LOGS = Purpose(2**20, BadFile, NoAnswer)
FOR_BODIES = Purpose(None, ObjectsAway, ObjectsAway)

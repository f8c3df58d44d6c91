"""Stores the head that proves a request's foreign parents with its nodes, which saves a sync."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from fednode.errors import FednodeError
from fednode.store.store import Store
from fednode.store.transaction import Transaction

T = TypeVar("T")
# Accepts a head. If that takes a write, it also does the given work in the same transaction.
Acceptance = Callable[[Callable[[Transaction], None] | None], None]


class ProvingHead:
    """For one request. A head that has been seen is accepted whatever becomes of the request."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.waiting: Acceptance | None = None

    def accept(self) -> None:
        """By itself, if one is waiting."""
        accept, self.waiting = self.waiting, None
        if accept is not None:
            accept(None)

    def write(self, work: Callable[[Transaction], T]) -> T:
        """As `Store.write`, but only if the head is accepted."""
        accept, self.waiting = self.waiting, None
        results: list[T] = []

        def along(transaction: Transaction) -> None:
            # If the work fails, it takes the head back with it.
            self.waiting = accept
            results.append(work(transaction))

        if accept is not None:
            accept(along)
            self.waiting = None
        return results[0] if results else self._store.write(work)

    def close(self) -> None:
        """One is still waiting only if the request has failed, with an error of its own."""
        if self.waiting is not None:
            with suppress(FednodeError):
                self.accept()

"""What one receiver is still owed, in the store, where a restart or a standby finds it.

The events and the cursor that led to them are saved in one write, so a crash can only repeat one.
"""

from __future__ import annotations

import logging
from collections.abc import Collection

import msgspec

from fednode.daemon.services.webhooks.events import WebhookEvent
from fednode.daemon.services.webhooks.step_events import StepCursor
from fednode.store.store import Store
from fednode.store.transaction import Transaction

_PROGRESS = "webhook progress "
_OWED = "webhook owed "

_log = logging.getLogger(__name__)


class OwedEvent(msgspec.Struct, omit_defaults=True):
    event: WebhookEvent
    number: int
    failures: int = 0
    # It has given up its place in the line.
    is_aside: bool = False
    first_failed: int = 0
    last_failed: int = 0
    # How often it has failed though the receiver had taken another since the time before.
    strikes: int = 0


class ReceiverProgress(msgspec.Struct):
    cursor: StepCursor | None = None
    told: frozenset[str] = frozenset()
    numbered: int = 0
    last_taken: int = 0
    given_up: int = 0
    last_given_up: int = 0


class Outbox:
    def __init__(self, store: Store, name: str) -> None:
        self._store = store
        self._name = name
        self._sort = f"{_OWED}{name} "
        with store.reading() as tables:
            progress, rows = tables.meta.get(_PROGRESS + name), tables.notes.starting(self._sort)
        self.progress = msgspec.json.decode(progress or "{}", type=ReceiverProgress)
        self.owed = {id: msgspec.json.decode(row, type=OwedEvent) for id, row in rows.items()}
        self._unsaved: set[str] = set()

    @property
    def has_changed(self) -> bool:
        return bool(self._unsaved)

    def add(self, event: WebhookEvent) -> None:
        self.progress.numbered += 1
        self.put(OwedEvent(event, self.progress.numbered))

    def put(self, owed: OwedEvent) -> None:
        self.owed[owed.event.id] = owed
        self._unsaved.add(owed.event.id)

    def remove(self, owed: OwedEvent) -> None:
        del self.owed[owed.event.id]
        self._unsaved.add(owed.event.id)

    def save(self) -> None:
        progress = msgspec.json.encode(self.progress).decode()
        kept = self._unsaved & self.owed.keys()
        rows = {id: msgspec.json.encode(self.owed[id]).decode() for id in kept}

        def write(transaction: Transaction) -> None:
            transaction.meta.set(_PROGRESS + self._name, progress)
            transaction.notes.put(self._sort, rows)
            transaction.notes.remove(self._sort, self._unsaved - kept)

        self._store.write(write)
        self._unsaved.clear()


def forget_others(store: Store, names: Collection[str]) -> None:
    """Or a receiver that came back after a year would be told of that year."""
    with store.reading() as tables:
        gone = tables.notes.starting(_PROGRESS).keys() - set(names)

    def forget(transaction: Transaction) -> None:
        transaction.notes.remove(_PROGRESS, gone)
        for sort in (f"{_OWED}{name} " for name in gone):
            transaction.notes.remove(sort, transaction.notes.starting(sort))

    if gone:
        store.write(forget)
    for name in sorted(gone):
        _log.warning(
            "webhook %s is no longer in the settings, so what it was owed is dropped", name
        )

"""What one receiver is still owed, in the store, where a restart or a standby finds it.

The events and the cursor that led to them are saved in one write, so a crash can only repeat one.
They are kept while the receiver is missing from the settings, which may be a mistake.
"""

from __future__ import annotations

import msgspec

from fednode.daemon.services.webhooks.events import WebhookEvent
from fednode.daemon.services.webhooks.step_events import StepCursor
from fednode.partition.approvals.returns import READER, count_returns, forget_returns
from fednode.store.store import Store
from fednode.store.transaction import Transaction

_OWED = "webhook owed "


class OwedEvent(msgspec.Struct, omit_defaults=True):
    event: WebhookEvent
    number: int
    failures: int = 0
    # It has given up its place in the line.
    is_aside: bool = False
    last_failed: int = 0


class ReceiverProgress(msgspec.Struct):
    cursor: StepCursor | None = None
    told: frozenset[str] = frozenset()
    numbered: int = 0


class Outbox:
    def __init__(self, store: Store, name: str) -> None:
        self._store = store
        self._name = name
        self._sort = f"{_OWED}{name} "
        with store.reading() as tables:
            progress, rows = tables.meta.get(READER + name), tables.notes.starting(self._sort)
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
            before = _returns_read_by_all(transaction)
            transaction.meta.set(READER + self._name, progress)
            forget_returns(transaction, range(before, _returns_read_by_all(transaction)))
            transaction.notes.put(self._sort, rows)
            transaction.notes.remove(self._sort, self._unsaved - kept)

        self._store.write(write)
        self._unsaved.clear()


def _returns_read_by_all(transaction: Transaction) -> int:
    rows = transaction.notes.starting(READER).values()
    cursors = (msgspec.json.decode(row, type=ReceiverProgress).cursor for row in rows)
    return min((cursor.returns for cursor in cursors if cursor), default=count_returns(transaction))

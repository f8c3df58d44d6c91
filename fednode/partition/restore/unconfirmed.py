"""What a store that may be an old copy holds back, until an operator has looked at it.

It is kept beside the log and not in it: a backup must have its original's root, and a frozen log
takes no node.
"""

from __future__ import annotations

import threading
from collections.abc import Callable

from fednode.errors import Unconfirmed
from fednode.partition.events import Events
from fednode.partition.restore import lost_history
from fednode.store.schema import Meta
from fednode.store.store import Store
from fednode.store.transaction import Transaction

# Why nothing is served until `fednode confirm`.
UNCONFIRMED = "unconfirmed"
# Why the log may lack entries, until a node says so.
UNRECORDED = "unrecorded restore"
# Set from when the directory is found to be a copy until its witnesses have been heard.
COPIED = "copied"
# Changes whenever the owner's token may be an old one.
_ERA = "era"


def mark_restored(meta: Meta, because: str) -> None:
    meta.set(UNCONFIRMED, because)
    meta.set(UNRECORDED, because)


class Hold:
    def __init__(self, partition: str, store: Store, events: Events) -> None:
        self._partition = partition
        self._store = store
        self._events = events
        # The signer's: raises if the peer is frozen, once its witnesses have had their say.
        self.check_current: Callable[[], None] = lambda: None
        with store.reading() as tables:
            self.because = tables.meta.get(UNCONFIRMED) or ""
            self.is_copy = bool(tables.meta.get(COPIED))
            self.era = tables.meta.get(_ERA) or ""
            unrecorded = bool(tables.meta.get(UNRECORDED))
            # The first release recovered with a gap and left the old policy in force.
            self._may_owe_nodes = unrecorded or lost_history.lacks_policy_since_gap(tables)
        self._reviewing = threading.Lock()
        self.review_policy()
        # The same backup may be restored twice, over the token that the first time left.
        if unrecorded or self.is_copy:
            store.write(self._renew_era)

    def check_may_serve(self) -> None:
        """Before anything goes to a token, a grant or another peer, and before a cosignature."""
        self.check_current()
        self.check_confirmed()

    def check_confirmed(self) -> None:
        if self.because:
            raise Unconfirmed(
                f"{self._partition} serves nothing until an operator confirms it: {self.because}"
            )

    def needs_policy(self) -> bool:
        with self._store.reading() as tables:
            return bool(tables.meta.get(UNRECORDED)) or lost_history.needs_policy(tables)

    def review_policy(self) -> None:
        """After whatever may change `needs_policy`. A health check may not read the store."""
        with self._reviewing:
            self.is_without_policy = self.needs_policy()

    def begin(self, transaction: Transaction, because: str) -> None:
        """Even an empty store, which revives nothing, has forgotten what it cosigned."""
        self._renew_era(transaction)
        self.because = transaction.meta.get(UNCONFIRMED) or because
        transaction.meta.set(UNCONFIRMED, self.because)

    def end(self, confirm: Callable[[Transaction], None]) -> None:
        def work(transaction: Transaction) -> str:
            confirm(transaction)
            transaction.meta.delete(UNCONFIRMED)
            return self.era

        # A hold that began meanwhile stays.
        if self._store.write(work) == self.era:
            self.because = ""

    def trust_copy(self) -> None:
        if self.is_copy:
            self._store.write(lambda transaction: transaction.meta.delete(COPIED))
            self.is_copy = False

    def record(self) -> None:
        """Before the first write, and no sooner: looking at a backup must not fork its log."""
        if self._may_owe_nodes:
            self._store.write(self._record)
            self._may_owe_nodes = False

    def begin_generation(self, generation: int, *, gap: bool) -> None:
        def begin(transaction: Transaction) -> None:
            if generation > lost_history.generation_of(transaction):
                self.begin(transaction, f"it has recovered, as generation {generation}")
                self._record_restore(transaction)
                lost_history.begin_generation(transaction, self._events, generation, gap=gap)
                lost_history.suspend_policy(transaction, self._events)

        self._store.write(begin)
        self.review_policy()

    def _record(self, transaction: Transaction) -> None:
        self._record_restore(transaction)
        if lost_history.lacks_policy_since_gap(transaction):
            lost_history.suspend_policy(transaction, self._events)

    def _record_restore(self, transaction: Transaction) -> None:
        if because := transaction.meta.get(UNRECORDED):
            lost_history.record_restore(transaction, self._events, because)
            transaction.meta.delete(UNRECORDED)

    def _renew_era(self, transaction: Transaction) -> None:
        self.era = self._events.random(8).hex()
        transaction.meta.set(_ERA, self.era)

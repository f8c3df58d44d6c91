"""Approvals expire by the blocks' time, at the start of each, and by no replica's own clock."""

from __future__ import annotations

from dataclasses import dataclass

from fednode.partition.approvals.waiting import Expiries
from fednode.replication.execution.store import ReplicaStore
from fednode.store.transaction import Transaction


@dataclass
class AgreedExpiries(Expiries):
    store: ReplicaStore

    def catch_up(self, now: int) -> None:
        """In a view, one that is due sends the read through a block."""
        if self.store.is_agreed:
            super().catch_up(now)

    def keep_up(self, transaction: Transaction, now: int) -> None:
        """The block's start has left nothing due."""

"""Keeps a refusal that has approvals among the waiting ones for as long as they are too few.

That depends on the policy and the clock, so these marks do not follow from headers alone. An expiry
is stored when the peer first sees it. Each then costs one write, and no clock can undo it.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from fednode.admission.policy import Policy
from fednode.admission.state import SPENT
from fednode.errors import Damaged, FednodeError, ObjectsAway, Unauthenticated
from fednode.graph import kinds
from fednode.graph.times import SECOND
from fednode.partition.approvals.standing import standing_of
from fednode.partition.pending import enter, leave
from fednode.partition.query import held
from fednode.rpc.api_values import RefusalState
from fednode.store.store import Store
from fednode.store.tables.backlog import (
    NEXT_EXPIRY,
    OUTLIVED,
    UNUSED,
    WAITING,
    expiry_name,
)
from fednode.store.tables.filing import name_at
from fednode.store.tables.nodes import Filter, NodeEntry, chunks
from fednode.store.transaction import Tables, Transaction

# So that commits get their turn while many expire at once.
_EXPIRIES_A_WRITE = 64

_log = logging.getLogger(__name__)


def review(transaction: Transaction, refusal: NodeEntry, policy: Policy, now: int) -> None:
    """For a refusal with an approval."""
    leave(transaction, WAITING, refusal)
    try:
        standing = standing_of(transaction, refusal, policy, now)
    except (ObjectsAway, Damaged, Unauthenticated) as error:
        # Its fields are out of reach, which must not fail the write that came by.
        _log.warning("%s is listed as waiting, and may not be: %s", refusal.header.ref, error)
        enter(transaction, WAITING, refusal)
        transaction.mark(UNUSED, str(refusal.position), refusal)
        return
    if standing.state == RefusalState.WAITING:
        enter(transaction, WAITING, refusal)
    if standing.quorum is None or not policy.has_terms:
        transaction.unmark(UNUSED, str(refusal.position))
        return
    transaction.mark(UNUSED, str(refusal.position), refusal)
    if standing.expires is not None:
        transaction.mark(NEXT_EXPIRY, expiry_name(standing.expires, refusal.position), refusal)
    for approval in standing.approvals:
        for length in {terms.expires for terms in standing.terms if terms.expires}:
            if now >= approval.header.core.time + length:
                transaction.mark(OUTLIVED, name_at(str(approval.position), length), approval)


def review_all(transaction: Transaction, policy: Policy, now: int, *, had_terms: bool) -> None:
    """For a new policy, which may ask for more approvals than the one before, or for fewer."""
    positions = set(transaction.nodes.marks(UNUSED).values())
    if policy.has_terms and not had_terms:
        positions.update(_with_unspent_approval(transaction))
    for chunk in chunks(sorted(positions)):
        for refusal in transaction.nodes.entries(chunk):
            review(transaction, refusal, policy, now)


def _with_unspent_approval(tables: Tables) -> Iterator[int]:
    """A policy with no terms leaves no marks, so this reads every approval."""
    nodes = tables.nodes
    spent = nodes.marks(SPENT)
    for chunk in chunks(nodes.matching(Filter(nodes.size(), kind=kinds.APPROVAL))):
        for _, approval in nodes.entries(chunk):
            if approval.ref.id.hex() not in spent:
                yield held(tables, approval.parents[0]).position


@dataclass
class Expiries:
    store: Store
    policy_in: Callable[[Tables], Policy]
    _looked_at: int = 0

    def catch_up(self, now: int) -> None:
        """Call it before telling anyone what waits."""
        try:
            while self._are_due(now):
                self.store.write(lambda transaction: self._take_some(transaction, now))
        except FednodeError as error:
            # A peer that cannot write must still answer.
            _log.warning("expired approvals are not listed yet: %s", error)

    def keep_up(self, transaction: Transaction, now: int) -> None:
        """For commits, so that little is left for whoever asks next."""
        if abs(now - self._looked_at) >= SECOND:
            self._looked_at = now
            self._take_some(transaction, now)

    def _are_due(self, now: int) -> bool:
        with self.store.reading() as tables:
            # A policy with no terms may only stand in for one that is lost for now.
            return bool(tables.backlog.expiries(now, 1)) and self.policy_in(tables).has_terms

    def _take_some(self, transaction: Transaction, now: int) -> None:
        policy = self.policy_in(transaction)
        for name, position in transaction.backlog.expiries(now, _EXPIRIES_A_WRITE):
            transaction.unmark(NEXT_EXPIRY, name)
            review(transaction, transaction.nodes.at(position), policy, now)

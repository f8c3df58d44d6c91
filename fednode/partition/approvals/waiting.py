"""Keeps a refusal that has approvals among the waiting ones for as long as they are too few.

That depends on the policy and the clock, so these marks do not follow from headers alone. An expiry
is stored when the peer first sees it. Each then costs one write, and no clock can undo it.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass

from fednode.admission.policy import Policy
from fednode.errors import Damaged, FednodeError, ObjectsAway, Unauthenticated
from fednode.graph.times import SECOND
from fednode.partition.approvals.returns import note_return
from fednode.partition.approvals.standing import standing_of
from fednode.partition.pending import enter, is_in, leave
from fednode.rpc.api_values import RefusalState
from fednode.store.store import Store
from fednode.store.tables.backlog import (
    NEXT_EXPIRY,
    OUTLIVED,
    UNUSED,
    WAITING,
    expiry_name,
    unused_name,
)
from fednode.store.tables.filing import name_at
from fednode.store.tables.nodes import NodeEntry
from fednode.store.transaction import Tables, Transaction

# So that commits get their turn while many expire at once, or a new policy meets many.
_REVIEWS_A_WRITE = 16
# Not empty if the last policy that was set has terms.
_TERMS = "approval terms"
# While that policy has unused approvals left to review, the name of the last mark that is done.
_REVIEWED_TO = "approvals reviewed to"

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
        return
    if standing.state == RefusalState.WAITING:
        enter(transaction, WAITING, refusal)
    if standing.quorum is None:
        transaction.unmark(UNUSED, unused_name(refusal.header.core.lineage, refusal.position))
        return
    if standing.expires is not None:
        transaction.mark(NEXT_EXPIRY, expiry_name(standing.expires, refusal.position), refusal)
    for approval in standing.approvals:
        for length in {terms.expires for terms in standing.terms if terms.expires}:
            if now >= approval.header.core.time + length:
                transaction.mark(OUTLIVED, name_at(str(approval.position), length), approval)


def _review_again(transaction: Transaction, position: int, policy: Policy, now: int) -> None:
    refusal = transaction.nodes.at(position)
    was_waiting = is_in(transaction, WAITING, refusal)
    review(transaction, refusal, policy, now)
    if not was_waiting and is_in(transaction, WAITING, refusal):
        note_return(transaction, position, now)


def begin_review(transaction: Transaction, policy: Policy, now: int) -> None:
    """For a new policy, which may ask for more approvals than the one before, or for fewer.

    `Expiries.catch_up` does the rest, even after a crash.
    """
    meta = transaction.meta
    if policy.has_terms or meta.get(_TERMS) or meta.get(_REVIEWED_TO) is not None:
        meta.set(_TERMS, "yes" if policy.has_terms else "")
        meta.set(_REVIEWED_TO, "")
        _review_some(transaction, policy, now)


def _left_to_review(tables: Tables, policy: Policy) -> str | None:
    """The name to go on after. A policy that stands in for a lost one reviews nothing."""
    is_same = bool(tables.meta.get(_TERMS)) == policy.has_terms
    return tables.meta.get(_REVIEWED_TO) if is_same else None


def _review_some(transaction: Transaction, policy: Policy, now: int) -> None:
    if (done := _left_to_review(transaction, policy)) is None:
        return
    some = transaction.backlog.unused_after(done, _REVIEWS_A_WRITE)
    for _, position in some:
        _review_again(transaction, position, policy, now)
    if len(some) < _REVIEWS_A_WRITE:
        transaction.meta.delete(_REVIEWED_TO)
    else:
        transaction.meta.set(_REVIEWED_TO, some[-1][0])


@dataclass
class Expiries:
    store: Store
    policy_in: Callable[[Tables], Policy]
    _looked_at: int = 0

    def catch_up(self, now: int) -> None:
        """Call it before telling anyone what waits."""
        try:
            while self._are_due(now):
                self.store.write(lambda transaction: self._catch_up_some(transaction, now))
        except FednodeError as error:
            # A peer that cannot write must still answer.
            _log.warning("refusals that wait again are not listed yet: %s", error)

    def keep_up(self, transaction: Transaction, now: int) -> None:
        """For commits, so that little is left for whoever asks next."""
        if abs(now - self._looked_at) >= SECOND:
            self._looked_at = now
            self._take_some(transaction, now)

    def _are_due(self, now: int) -> bool:
        with self.store.reading() as tables:
            is_reviewing = tables.meta.get(_REVIEWED_TO) is not None
            if is_reviewing and _left_to_review(tables, self.policy_in(tables)) is not None:
                return True
            # A policy with no terms may only stand in for one that is lost for now.
            return bool(tables.backlog.expiries(now, 1)) and self.policy_in(tables).has_terms

    def _catch_up_some(self, transaction: Transaction, now: int) -> None:
        policy = self.policy_in(transaction)
        _review_some(transaction, policy, now)
        if policy.has_terms:
            self._take_some(transaction, now)

    def _take_some(self, transaction: Transaction, now: int) -> None:
        policy = self.policy_in(transaction)
        for name, position in transaction.backlog.expiries(now, _REVIEWS_A_WRITE):
            transaction.unmark(NEXT_EXPIRY, name)
            _review_again(transaction, position, policy, now)

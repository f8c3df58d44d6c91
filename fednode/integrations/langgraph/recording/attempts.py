"""Admits a task or a call that LangGraph may run again: after a retry, an interrupt or a crash.

Each attempt is a step of its own, under the next key of one stem, and is judged anew.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from fednode.errors import ApprovalOutdated, Erased, KeyConflict, NotApproved
from fednode.graph import kinds
from fednode.graph.fields.values import TYPES_FIELD
from fednode.graph.node import Node, Refused
from fednode.graph.proposal import parents_of
from fednode.sdk.client.client import Client, Committed
from fednode.sdk.client.secret_fields import with_digests
from fednode.sdk.run import keys
from fednode.sdk.run.comparison import GivenFields, Likeness, with_fields
from fednode.sdk.run.resume import (
    ALWAYS,
    Action,
    MayRepeat,
    as_it_stands,
    decide_further,
    outcome_that_stands,
)
from fednode.v1 import api_pb2 as api

MODEL_FIELD = "model"


class Earlier(NamedTuple):
    """The attempts so far, each with its outcome."""

    attempts: list[Node]
    admitted: list[Node]
    # The outcome of the last that was admitted, if it answers in place of another attempt.
    standing: Node | None


@dataclass
class TaskAttempts:
    client: Client
    # Its secrets become digests as it is sent.
    proposal: api.Proposal
    stem: str
    # The labels of the proposal's parents.
    carried: Collection[str]
    is_first_release: bool

    def masked(self) -> api.Proposal:
        """As it would be sent. From then on the run knows its secrets, as it does after `first`."""
        return with_digests(self.client.endpoint, self.proposal)

    def first(self) -> Node | None:
        """Admits the first attempt, or raises `Refused`. None if there has been one already."""
        with suppress(KeyConflict, Erased):
            committed = self._send(self.proposal, 1)
            if not committed.replayed:
                return self._admitted(committed)
        return None

    def recorded(self, may_repeat: Callable[[Node], MayRepeat]) -> Earlier:
        """`may_repeat` describes the last that was admitted. Raises `InDoubt`."""
        attempts = []
        for number in count(1):
            found = next(self.client.query(self.proposal.lineage, key=self._key(number)), None)
            if found is None:
                break
            attempts.append(self.client.get(found))
        admitted = [one for one in attempts if one.kind != kinds.REFUSAL]
        ref = outcome_that_stands(admitted[-1], may_repeat(admitted[-1])) if admitted else None
        return Earlier(attempts, admitted, self.client.get(ref) if ref else None)

    def next(self, earlier: Earlier, last: Node | None = None) -> Node:
        """Admits another attempt, as the approved retry if the last one waits for an approval."""
        number, last = len(earlier.attempts) + 1, earlier.attempts[-1] if earlier.attempts else last
        if last and decide_further(last, self.is_same) is Action.RETRY_APPROVED:
            retry = api.Proposal(retry_of=[last.ref])
            retry.MergeFrom(with_fields(self.proposal, last.encoded_fields))
            # What ran before it in its node has run again, but the approval is for these parents.
            retry.ClearField("parents")
            retry.parents.extend(parents_of(last.parents))
            try:
                return self._admitted(self._send(retry, number))
            except ApprovalOutdated:
                pass
            except NotApproved:
                raise self.refused(last) from None
        return self._admitted(self._send(self.proposal, number))

    def refused(self, recorded: Node) -> Refused:
        return as_it_stands(self.client, Refused(recorded), is_new=False)

    def admit(self) -> Node:
        """For what is part of a node's own code, and so runs each time that does."""
        return self.first() or self.next(self.recorded(lambda _: ALWAYS))

    def is_same(self, attempt: Node) -> bool:
        """An approval of it is an approval of this."""
        was_marked = any(one.name == TYPES_FIELD for one in attempt.encoded_fields)
        is_marked = any(one.name == TYPES_FIELD for one in self.proposal.fields)
        # Only the first release left out marks that a call had.
        return (was_marked or not is_marked or self.is_first_release) and self._is_like(attempt)

    def has_same_input(self, attempt: Node) -> bool:
        """Its `self` or its config may have changed. What it did must not be done again."""
        return self._is_like(attempt, TYPES_FIELD)

    def _admitted(self, committed: Committed) -> Node:
        if committed.is_refusal:
            raise as_it_stands(self.client, committed.refused(), is_new=not committed.replayed)
        return committed.node

    def _is_like(self, attempt: Node, *ignored: str) -> bool:
        """It had this name and these values, and no fewer labels."""
        if attempt.name != self.proposal.name or not {*self.carried} <= {*attempt.envelope.labels}:
            return False
        # The first release did not record a prompt's model, and its approvals must still work.
        if self.proposal.kind == kinds.PROMPT and MODEL_FIELD not in attempt.fields:
            ignored += (MODEL_FIELD,)
        ours = with_fields(
            self.proposal, (f for f in self.proposal.fields if f.name not in ignored)
        )
        theirs = (one for one in attempt.encoded_fields if one.name not in ignored)
        return GivenFields(self.client.endpoint, ours).likeness(theirs) is Likeness.SAME

    def _key(self, number: int) -> str:
        return keys.counted(self.stem, number)

    def _send(self, proposal: api.Proposal, number: int) -> Committed:
        proposal.key = self._key(number)
        try:
            return self.client.send([proposal])[0]
        finally:
            proposal.ClearField("key")

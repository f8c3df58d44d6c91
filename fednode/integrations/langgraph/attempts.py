"""Admits a task or a call that LangGraph may run again: after a retry, an interrupt or a crash.

Each attempt is a step of its own, under the next key of one stem, and is judged anew.
"""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

from fednode.errors import ApprovalOutdated, Erased, KeyConflict, NotApproved
from fednode.graph import kinds
from fednode.graph.body import holds_values
from fednode.graph.node import Node, Refused
from fednode.partition.proposal import parents_of
from fednode.sdk.client import Client
from fednode.sdk.keys import derived_key
from fednode.v1 import api_pb2 as api
from fednode.v1 import node_pb2 as pb

MODEL_FIELD = "model"


@dataclass
class Attempts:
    client: Client
    proposal: api.Proposal
    stem: str
    # The labels of the proposal's parents.
    carried: Collection[str]

    def first(self) -> Node | None:
        """Admits the first attempt, or raises `Refused`. None if there has been one already."""
        with suppress(KeyConflict, Erased):
            committed = self.client.send([self._keyed(self.proposal, 1)])[0]
            if not committed.replayed:
                return committed.admitted()
        return None

    def recorded(self) -> list[Node]:
        """The attempts so far, each with its outcome."""
        attempts = []
        for number in count(1):
            found = next(self.client.query(self.proposal.lineage, key=self._key(number)), None)
            if found is None:
                break
            attempts.append(self.client.get(found))
        return attempts

    def next(self, earlier: list[Node], last: Node | None = None) -> Node:
        """Admits another attempt, as the approved retry if the last one waits for an approval."""
        number, last = len(earlier) + 1, earlier[-1] if earlier else last
        if last and last.kind == kinds.REFUSAL and last.record["approvable"] and self.is_same(last):
            retry = api.Proposal(retry_of=[last.ref])
            retry.MergeFrom(self._like(last))
            # What ran before it in its node has run again, but the approval is for these parents.
            retry.ClearField("parents")
            retry.parents.extend(parents_of(last.parents))
            try:
                return self.client.send([self._keyed(retry, number)])[0].admitted()
            except ApprovalOutdated:
                pass
            except NotApproved:
                raise Refused(last) from None
        return self.client.send([self._keyed(self.proposal, number)])[0].admitted()

    def admit(self) -> Node:
        return self.first() or self.next(self.recorded())

    def is_same(self, attempt: Node) -> bool:
        """It had this name and these values, and no fewer labels."""
        return (
            attempt.name == self.proposal.name
            and holds_values(pb.Body(fields=attempt.encoded_fields), self._like(attempt).fields)
            and set(self.carried) <= set(attempt.envelope.labels)
        )

    def _like(self, attempt: Node) -> api.Proposal:
        """The first release did not record a prompt's model, and its approvals must still work."""
        if self.proposal.kind != kinds.PROMPT or MODEL_FIELD in attempt.fields:
            return self.proposal
        proposal = api.Proposal()
        proposal.CopyFrom(self.proposal)
        proposal.ClearField("fields")
        proposal.fields.extend(one for one in self.proposal.fields if one.name != MODEL_FIELD)
        return proposal

    def _key(self, number: int) -> str:
        return derived_key(self.stem, f"#{number}")

    def _keyed(self, proposal: api.Proposal, number: int) -> api.Proposal:
        proposal.key = self._key(number)
        return proposal

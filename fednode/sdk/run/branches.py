"""Passes the earlier branches at a place that are plainly of another call, with one request.

It never decides that two calls are the same. Any branch that might be is put to the peer.
Only an index of values could spare it that reading, so a place has a limit on its branches.
"""

from __future__ import annotations

from functools import cached_property

from fednode.graph.fields.values import RESERVED_PREFIX
from fednode.graph.node import Diverged, Node
from fednode.sdk.client.client import Client, in_run, node_from
from fednode.sdk.client.secret_fields import fields_sent_as_given
from fednode.sdk.run import keys
from fednode.v1 import api_pb2 as api
from fednode.v1 import node_pb2 as pb

MOST_BRANCHES = 100


def too_many(last: Diverged) -> Diverged:
    how = f"{last.how}, and a run may branch only {MOST_BRANCHES} times at one step"
    error = Diverged(last.divergence, last.recorded, how)
    error.remedy = "Give each distinct call a `key=` of its own, or use a new lineage."
    return error


class EarlierBranches:
    """For one call of a step."""

    def __init__(self, client: Client, proposal: api.Proposal) -> None:
        self._client, self._proposal = client, proposal
        # By the key of each step that was read: the branch from it, if the call differs from it.
        self._onward: dict[str, str | None] = {}
        # How many recorded steps the call has been found to differ from.
        self._passed = 0

    def may_go_on(self, key: str) -> bool:
        """After a divergence, to that key. A branch on record resumes, however many there are."""
        self._passed += 1
        if self._passed <= MOST_BRANCHES:
            return True
        return bool(in_run(self._client, self._proposal.lineage, key=key))

    def first_to_try(self, branch: str, stem: str) -> str:
        """The last is never passed, so that the divergence from it is recorded."""
        if (key := keys.on_branch(branch, stem)) not in self._onward:
            self._read(key, stem)
        while (onward := self._onward.get(key)) and (
            key := keys.on_branch(onward, stem)
        ) in self._onward:
            branch = onward
            self._passed += 1
        return branch

    def _read(self, key: str, stem: str) -> None:
        request = api.QueryRequest(lineage=self._proposal.lineage, key=key, branches_of=stem)
        for page in self._client.endpoint.stream(request, api.QueryResponse):
            for stored in page.nodes:
                step = node_from(stored)
                onward = keys.branch_from(step.header)
                self._onward[stored.key] = onward if self._differs(step) else None

    def _differs(self, step: Node) -> bool:
        ours, core = self._proposal, step.header.judged
        if (ours.kind, ours.name) != (core.kind, core.name):
            return True
        theirs = {one.name: one for one in step.encoded_fields}
        if any(one.commitment for one in theirs.values()):
            return False
        names = theirs.keys() ^ {one.name for one in ours.fields}
        return any(not name.startswith(RESERVED_PREFIX) for name in names) or any(
            one.value != theirs[one.name].value for one in self._comparable
        )

    @cached_property
    def _comparable(self) -> list[pb.Field]:
        fields = fields_sent_as_given(self._client.endpoint, self._proposal)
        return [one for one in fields if not one.name.startswith(RESERVED_PREFIX)]

"""Tells a client where a refusal stands, so that no client works that out for itself."""

from __future__ import annotations

from fednode.graph.refs import Ref
from fednode.partition import query
from fednode.partition.approvals.standing import standing_of
from fednode.partition.auth.caller import Caller
from fednode.peer.api.evidence import EvidenceCalls
from fednode.v1 import api_pb2 as api


class ApprovalCalls(EvidenceCalls):
    def read_standing(
        self, caller: Caller, request: api.ReadStandingRequest
    ) -> api.ReadStandingResponse:
        partition, now = self.coordinator.partition, self.coordinator.world.clock()
        partition.expiries.catch_up(now)
        store = partition.store
        size = store.size
        with store.reading() as tables:
            refusal = query.visible(tables, Ref.parse(request.refusal), caller, size)
            standing = standing_of(tables, refusal, partition.expiries.policy_in(tables), now)
            end = standing.ended_by
            return api.ReadStandingResponse(
                state=standing.state,
                given=standing.given,
                needed=standing.needed,
                approvals=[query.stored_node(one, None) for one in standing.approvals],
                ended_by=end and query.stored_node(end, tables.body(end)),
                expires=standing.expires,
                size=size,
                approvers=dict.fromkeys(one.header.core.actor for one in standing.counted),
            )

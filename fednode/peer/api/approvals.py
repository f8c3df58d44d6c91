"""Tells a client where a refusal stands, so that no client works that out for itself."""

from __future__ import annotations

from collections.abc import Iterator

from fednode.admission.state import POLICY
from fednode.graph import kinds
from fednode.graph.header import Header
from fednode.graph.refs import Ref
from fednode.partition import query
from fednode.partition.approvals.answers import effect_of
from fednode.partition.approvals.standing import RefusalStanding, refused_retry, standing_of
from fednode.partition.auth.caller import Caller
from fednode.partition.totals.answers import tell_again
from fednode.partition.totals.stored_policies import StoredPolicies
from fednode.peer.api.evidence import EvidenceCalls
from fednode.rpc.api_values import RefusalState
from fednode.store.transaction import Tables
from fednode.v1 import api_pb2 as api
from fednode.v1 import node_pb2 as pb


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
            reply = api.ReadStandingResponse(
                state=standing.state,
                given=standing.given,
                needed=standing.needed,
                approvals=[query.stored_node(one, None) for one in standing.approvals],
                ended_by=end and query.stored_node(end, tables.body(end)),
                expires=standing.expires,
                size=size,
                approvers=dict.fromkeys(one.header.core.actor for one in standing.counted),
            )
            if request.explain:
                tell_again(tables, refusal, reply, caller)
                if retry := refused_retry(tables, refusal, standing):
                    reply.refused_retry.CopyFrom(query.stored_node(retry, None))
                if end and (outcomes := tables.nodes.about(end.position, kinds.OUTCOME)):
                    reply.outcome.CopyFrom(query.stored_node(outcomes[-1], None))
            if standing.state == RefusalState.WAITING and (policy := tables.marked(POLICY)):
                if policy.header.ref.id != refusal.header.judged.decision.policy:
                    reply.new_policy = str(policy.header.ref)
                if request.explain:
                    reply.unmet.extend(_unmet(tables, standing, policy.header, caller))
            actor = caller.acting_as(request.actor)
            if standing.state == RefusalState.WAITING and request.explain and actor:
                own = pb.Core(actor=actor, approval=pb.Approver(roles=caller.roles))
                reply.own_approval = effect_of(own, standing)
            return reply

    def count_waiting(
        self, caller: Caller, request: api.CountWaitingRequest
    ) -> api.CountWaitingResponse:
        partition = self.coordinator.partition
        partition.expiries.catch_up(self.coordinator.world.clock())
        return query.count_waiting(partition.store, request, caller)


def _unmet(
    tables: Tables, standing: RefusalStanding, policy: Header, caller: Caller
) -> Iterator[api.UnmetRule]:
    policies = StoredPolicies(tables)
    for name, (terms, given) in standing.unmet.items():
        unmet = api.UnmetRule(
            rule=name, given=given, needed=terms.count, approval_lasts=terms.expires
        )
        if terms.approver is not None:
            rule = query.may_read(tables, policy, caller) and policies.rule(policy.ref.id, name)
            unmet.approver = rule.get("approver", "") if rule else ""
        yield unmet

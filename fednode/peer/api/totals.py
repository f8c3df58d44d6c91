"""The operator's calls on totals."""

from __future__ import annotations

from collections.abc import Iterator

from fednode.graph.names import check_name
from fednode.partition import query
from fednode.partition.auth.caller import OPERATOR, Caller
from fednode.partition.totals.settings import list_totals, set_total
from fednode.peer.api.evidence import EvidenceCalls
from fednode.v1 import api_pb2 as api


class TotalCalls(EvidenceCalls):
    def set_total(self, caller: Caller, request: api.SetTotalRequest) -> api.SetTotalResponse:
        partition = self.coordinator.partition
        self.coordinator.signer.check_may_commit()
        by = caller.acting_as(request.by and check_name("actor", request.by)) or OPERATOR
        entry, is_new = set_total(partition.store, partition.events, request, by)
        node = query.get(partition.store, entry.header.ref, caller)
        return api.SetTotalResponse(node=node, is_new_holder=is_new)

    def list_totals(
        self, caller: Caller, request: api.ListTotalsRequest
    ) -> Iterator[api.ListTotalsResponse]:
        partition = self.coordinator.partition
        pages = list_totals(partition.store, request, caller, partition.events.clock())
        return (api.ListTotalsResponse(totals=page) for page in pages)

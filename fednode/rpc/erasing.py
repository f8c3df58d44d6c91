"""The operator's call that destroys values."""

from __future__ import annotations

from fednode.errors import InvalidInput
from fednode.partition import erasure
from fednode.partition.caller import Caller
from fednode.partition.draft import name_set
from fednode.partition.selection import parse_targets
from fednode.rpc.evidence import EvidenceCalls
from fednode.v1 import api_pb2 as api


class ErasureCalls(EvidenceCalls):
    def erase(self, caller: Caller, request: api.EraseRequest) -> api.EraseResponse:
        partition = self.member.partition
        (target,) = parse_targets([request.target])
        if bool(request.fields) == request.all_fields:
            raise InvalidInput("name the fields to erase, or ask for all of them")
        whole = caller.lineage or partition.prefix
        self._check_may_change(caller, target if isinstance(target, str) else whole)
        names = None if request.all_fields else name_set("a field's name", request.fields)
        erased = erasure.erase(partition.store, partition.events, target, names, caller)
        return api.EraseResponse(
            records=[entry.header.raw for entry in erased.records],
            still_held=map(str, erased.still_held),
        )

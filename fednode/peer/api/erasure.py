"""The operator's calls that destroy values."""

from __future__ import annotations

from collections.abc import Iterator

import msgspec

from fednode.errors import InvalidInput
from fednode.graph.limits.json_values import has_too_many_values
from fednode.graph.proposal import name_set
from fednode.partition.auth.caller import Caller
from fednode.partition.erasure.erasing import ErasureOrder, ErasureResult, erase
from fednode.partition.erasure.places import ValuePlace, describe
from fednode.peer.api.evidence import EvidenceCalls
from fednode.proof.bundle_request import parse_targets
from fednode.rpc.api_values import DAMAGED, SENT
from fednode.v1 import api_pb2 as api

_A_PAGE = 1000


class ErasureCalls(EvidenceCalls):
    def erase(self, caller: Caller, request: api.EraseRequest) -> api.EraseResponse:
        records: list[bytes] = []
        held: set[str] = set()
        for page in self.erase_fields(caller, api.EraseFieldsRequest(erase=request)):
            records += page.records
            held.update(one.ref for one in page.remaining if one.where not in (SENT, DAMAGED))
        refs = sorted(held - {""})
        more = len(refs[_A_PAGE:])
        return api.EraseResponse(records=records, still_held=refs[:_A_PAGE], more_held=more)

    def erase_fields(
        self, caller: Caller, request: api.EraseFieldsRequest
    ) -> Iterator[api.EraseFieldsResponse]:
        partition, asked = self.coordinator.partition, request.erase
        (target,) = parse_targets([asked.target])
        if bool(asked.fields) == asked.all_fields:
            raise InvalidInput("name the fields to erase, or ask for all of them")
        whole = caller.lineage or partition.prefix
        self._check_may_change(caller, target if isinstance(target, str) else whole)
        order = ErasureOrder(
            target,
            None if asked.all_fields else name_set("a field's name", asked.fields),
            with_copies=request.with_copies,
            preview=request.preview,
            unconfirmed=request.unconfirmed,
            only=_listed(request.only) if request.only else None,
        )
        result = erase(partition.store, partition.events, order, caller)
        return self._pages(result, "" if whole == partition.prefix else whole)

    def _pages(self, result: ErasureResult, confined_to: str) -> Iterator[api.EraseFieldsResponse]:
        yield api.EraseFieldsResponse(
            unsought=result.unsought,
            totals=result.totals,
            in_policies=result.in_policies,
            confined_to=confined_to,
            needs_confirmation=result.needs_confirmation,
            listed=msgspec.json.encode(result.erased) if result.needs_confirmation else b"",
        )
        most = max(map(len, (result.erased, result.remaining, result.running)))
        for start in range(0, most, _A_PAGE):
            part = slice(start, start + _A_PAGE)
            with self.coordinator.partition.store.reading() as tables:
                page = api.EraseFieldsResponse(
                    records=[entry.header.raw for entry in result.records[part]],
                    erased=[describe(tables, one, result.late) for one in result.erased[part]],
                    remaining=[
                        describe(tables, one, result.late) for one in result.remaining[part]
                    ],
                    running=[describe(tables, one).ref for one in result.running[part]],
                )
            yield page


def _listed(data: bytes) -> list[ValuePlace]:
    """It can only narrow an erasure, so a forged one gains nothing."""
    if has_too_many_values([data]):
        raise InvalidInput(
            "the list is too long to confirm", remedy="Erase less at a time, or pass --yes."
        )
    try:
        return msgspec.json.decode(data, type=list[ValuePlace])
    except (msgspec.DecodeError, UnicodeError):
        raise InvalidInput("`only` is not the `listed` of an earlier answer") from None

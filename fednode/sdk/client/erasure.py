"""Destroying values, and learning where copies of them remain."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from fednode.errors import InvalidInput
from fednode.graph.header import Header
from fednode.graph.node import Node
from fednode.graph.proposal import flag_of, texts_of
from fednode.rpc.api_values import DAMAGED, SENT
from fednode.sdk.client.disclosure import Discloser
from fednode.sdk.concurrency import awaitable
from fednode.v1 import api_pb2 as api


@dataclass(frozen=True)
class ErasurePlace:
    # Empty for a replica, and for a span that waits for its parent, which `span` then names.
    ref: str
    run: str
    # For a header or a key, a field whose value stands in it.
    field: str
    # field, own-event, sent, header, key, damaged or replica. Only the first can be erased.
    where: str
    # For `sent`, the partition that the field was handed to. For `replica`, PREFIX:NAME.
    partition: str
    span: str
    # It is in the result of a step that was running at an erasure, and only may hold the value.
    late: bool


@dataclass(frozen=True)
class Erasure:
    # The erasure nodes. A preview has none.
    records: list[Node]
    # What was erased or, in a preview, would be.
    erased: list[ErasurePlace]
    # The copies that are left.
    remaining: list[ErasurePlace]
    # The names of fields with a value too short or common to seek, but under that name in its run.
    unsought: list[str]
    # The token's lineage, if it has one. Nothing is said of copies outside it.
    confined_to: str
    # The totals that lose the recorded sums which would give an erased amount away.
    totals: list[str]
    # Steps that had a value and have no outcome yet, apart from those in `remaining`.
    running: list[str]
    # The names of the fields whose values stand in a policy's rules, which no bundle then opens.
    in_policies: list[str]

    @property
    def still_held(self) -> list[str]:
        """The nodes at this peer in which an erased value still appears."""
        held = {one.ref for one in self.remaining if one.where not in (SENT, DAMAGED)}
        return sorted(held - {""})

    @property
    def complete(self) -> bool:
        """No copy is known to remain, here, at a replica or at another partition."""
        return not self.remaining and not self.confined_to


class Eraser(Discloser):
    def erase(
        self,
        target: str | Node,
        fields: Iterable[str] = (),
        *,
        all_fields: bool = False,
        with_copies: bool = False,
        preview: bool = False,
        confirm: Callable[[Erasure], bool] | None = None,
    ) -> Erasure:
        """Destroys values and their salts, in one node or in every node under a lineage.

        `confirm` is shown a preview before copies, or fields of more than one run, are erased, and
        before a policy's text is closed. If it agrees, no more is erased than it was shown.
        """
        if confirm is not None and not callable(confirm):
            raise InvalidInput(f"confirm must be a function, not a {type(confirm).__name__}")
        request = api.EraseFieldsRequest(
            erase=api.EraseRequest(
                target=self._whole(target),
                fields=texts_of("fields", fields),
                all_fields=flag_of("all_fields", all_fields),
            ),
            with_copies=flag_of("with_copies", with_copies),
            preview=flag_of("preview", preview),
            unconfirmed=confirm is not None,
        )
        reply = self._erase(request)
        if confirm is not None and reply.needs_confirmation:
            if not confirm(_erasure(reply)):
                raise InvalidInput(
                    "the erasure was not confirmed, so nothing was erased",
                    remedy="Ask again, and confirm it.",
                )
            request.unconfirmed, request.only = False, reply.listed
            reply = self._erase(request)
        return _erasure(reply)

    aerase = awaitable(erase)

    def _erase(self, request: api.EraseFieldsRequest) -> api.EraseFieldsResponse:
        whole = api.EraseFieldsResponse()
        for page in self.endpoint.stream(request, api.EraseFieldsResponse):
            whole.MergeFrom(page)
        return whole


def _erasure(reply: api.EraseFieldsResponse) -> Erasure:
    return Erasure(
        [Node(Header.load(raw)) for raw in reply.records],
        list(map(_place, reply.erased)),
        list(map(_place, reply.remaining)),
        list(reply.unsought),
        reply.confined_to,
        list(reply.totals),
        list(reply.running),
        list(reply.in_policies),
    )


def _place(one: api.ErasurePlace) -> ErasurePlace:
    return ErasurePlace(one.ref, one.run, one.field, one.where, one.partition, one.span, one.late)

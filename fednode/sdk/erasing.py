"""Destroying values."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from fednode.graph.header import Header
from fednode.graph.node import Node
from fednode.partition.proposal import flag_of, texts_of
from fednode.sdk.awaiting import awaitable
from fednode.sdk.disclosing import Discloser
from fednode.v1 import api_pb2 as api


@dataclass(frozen=True)
class Erasure:
    records: list[Node]
    # Nodes of the same runs, or of their delegates here, in which an erased value still appears.
    still_held: list[str]


class Eraser(Discloser):
    def erase(
        self, target: str | Node, fields: Iterable[str] = (), *, all_fields: bool = False
    ) -> Erasure:
        """Destroys values and their salts, in one node or in every node under a lineage."""
        request = api.EraseRequest(
            target=self._whole(target),
            fields=texts_of("fields", fields),
            all_fields=flag_of("all_fields", all_fields),
        )
        reply = self.endpoint.call(request, api.EraseResponse)
        return Erasure([Node(Header.load(raw)) for raw in reply.records], list(reply.still_held))

    aerase = awaitable(erase)

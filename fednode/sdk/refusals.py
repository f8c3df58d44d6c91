"""The refusals that a run has met, kept so that a repeat costs the same however many there are."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from typing import NamedTuple

from fednode.graph import kinds
from fednode.graph.node import Node
from fednode.sdk.client import Client
from fednode.sdk.likeness import drop_receiver_state, with_fields
from fednode.sdk.lookups import in_run
from fednode.v1 import api_pb2 as api

# Up to so many refusals are named to the peer without first asking which have an approval.
_FEW = 4


class Retry(NamedTuple):
    """A refused proposal that an approval would admit, as recorded."""

    proposal: api.Proposal
    # By ref, each with its place in the log.
    refusals: dict[str, int]


@dataclass(eq=False)
class RefusedStep:
    stem: str
    content: bytes
    count: int = 0
    # By their parents and fields.
    retries: dict[bytes, Retry] = field(default_factory=dict)
    # As it was admitted, if its caller went away before it began.
    unbegun: api.Proposal | None = None

    def add(self, proposal: api.Proposal, refusal: Node) -> None:
        self.count += 1
        if refusal.record["approvable"]:
            recorded = with_fields(proposal, refusal.encoded_fields)
            same = api.Proposal(parents=recorded.parents, fields=recorded.fields)
            retry = self.retries.setdefault(same.SerializeToString(), Retry(recorded, {}))
            retry.refusals[refusal.ref] = refusal.index or 0


def content_of(proposal: api.Proposal, default_parents: bool) -> bytes:
    """Without its parents, unless the program named them.

    Without the state of its `self` too, which a second run need not reach, and so no key may
    depend on.
    """
    content = api.Proposal()
    content.CopyFrom(proposal)
    if default_parents:
        content.ClearField("parents")
    drop_receiver_state(content)
    return content.SerializeToString(deterministic=True)


class Approvals:
    """Which refusals have one. Each look reads only the run's approvals since the last."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._lock = threading.Lock()
        self._approved: set[str] = set()
        self._oldest: Node | None = None
        self._read_to = ""

    def watch(self, refusal: Node) -> None:
        with self._lock:
            if self._oldest is None or (refusal.index or 0) < (self._oldest.index or 0):
                self._oldest, self._read_to = refusal, refusal.ref

    def narrow(self, retries: list[Retry]) -> list[tuple[api.Proposal, list[str]]]:
        """Those that may have an approval, each with the refusals that may, oldest first."""
        if len(retries) <= _FEW and sum(len(one.refusals) for one in retries) <= _FEW:
            return [(proposal, list(refusals)) for proposal, refusals in retries]
        with self._lock:
            lineage = retries[0].proposal.lineage
            for node in in_run(self._client, lineage, kind=kinds.APPROVAL, after=self._read_to):
                self._approved.add(node.parents[0])
                self._read_to = node.ref
            return [
                (proposal, sorted(refusals.keys() & self._approved, key=refusals.__getitem__))
                for proposal, refusals in retries
                if not refusals.keys().isdisjoint(self._approved)
            ]

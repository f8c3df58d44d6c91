"""What all the steps of one run share: its lineage, its actor, its keys and its cursor."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypedDict

from fednode.graph.names import check_lineage
from fednode.graph.node import Node
from fednode.graph.refs import is_meant_as_ref
from fednode.partition.proposal import ParentLike, Proposal, text_of
from fednode.sdk.attempts import Attempt, Attempts
from fednode.sdk.client import Client
from fednode.sdk.cursor import Cursor


class Options(TypedDict, total=False):
    """What any step may also be given. They are the keys of a `Proposal`."""

    parents: Sequence[ParentLike] | None
    key: str | None
    actor: str | None
    zone: str | None
    labels: Iterable[str]
    clears: Iterable[str]
    share_with: Iterable[str]
    predicate: str | None
    under: str | None
    idempotent: bool


class Trail:
    def __init__(
        self,
        client: Client,
        lineage: str,
        actor: str | None,
        zone: str | None,
        start: Sequence[str],
    ) -> None:
        self.client = client
        self.lineage = check_lineage(lineage)
        self.actor = text_of("actor", actor) or None
        self.cursor = Cursor(tuple(start))
        self._zone = text_of("zone", zone)
        self._attempts = Attempts(client)

    def proposal(
        self,
        kind: str,
        name: str,
        fields: Mapping[str, Any] | None,
        record: Mapping[str, Any] | None,
        options: Options,
    ) -> Proposal:
        given: dict[str, Any] = {"parents": None, **options}
        if given.get("actor") is None:
            given["actor"] = self.actor
        return Proposal(kind, self.lineage, name, fields=fields, record=record, **given)

    def attempt(self, proposal: Proposal) -> Attempt:
        """Asks for a step's admission, and moves the cursor to it. A refusal moves nothing."""
        position = self.cursor.get()
        default_parents = proposal.parents is None
        if default_parents:
            proposal = replace(proposal, parents=position.last)
        wire = proposal.encode()
        if self._zone and not wire.zone and not any(map(self._is_local, wire.parents)):
            wire.zone = self._zone
        attempt = self._attempts.make(wire, position.inside, default_parents=default_parents)
        node = attempt.committed.admitted()
        # What was done while the step waited for its approval stays among the ancestors.
        self.cursor.move_to(node.ref, *(position.last if attempt.resumed_parents else ()))
        return attempt

    def commit(self, proposal: Proposal) -> Node:
        """For a step with nothing to run, which may therefore be met again."""
        return self.attempt(proposal).committed.node

    def _is_local(self, parent: Any) -> bool:
        name: str = parent.name
        return not is_meant_as_ref(name) or name.startswith(f"{self.client.partition}@")

"""What all the steps of one run share: its lineage, its actor, its keys and its cursor."""

from __future__ import annotations

import copy
import json
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, TypedDict

from fednode.errors import InvalidInput
from fednode.graph import kinds
from fednode.graph.names import check_lineage
from fednode.graph.proposal import ParentLike, Proposal, parents_of, text_of
from fednode.graph.user_input import is_meant_as_ref
from fednode.sdk.client.client import Client, in_run
from fednode.sdk.run.attempts import Attempt, Attempts, Differs, History, record_divergence
from fednode.sdk.run.cursor import Cursor
from fednode.sdk.run.keys import derived_key
from fednode.v1 import api_pb2 as api

# Sets apart the first step of a program that adds to a run, from one that began it.
_ADDED = "+"


OnDivergence = Literal["raise", "branch"]


class Options(TypedDict, total=False):
    """What any step may also be given. They are the keys of a `Proposal`."""

    parents: Sequence[ParentLike] | None
    key: str | None
    actor: str | None
    zone: str | None
    labels: Iterable[str]
    clears: Iterable[str]
    share_with: Iterable[str]
    predicate: str | Mapping[str, str] | None
    under: str | None
    idempotent: bool


class Trail:
    def __init__(
        self,
        client: Client,
        lineage: str,
        actor: str | None,
        zone: str | None,
        start: Sequence[str] | None,
        on_divergence: OnDivergence = "raise",
    ) -> None:
        if on_divergence not in ("raise", "branch"):
            raise InvalidInput(f"on_divergence is 'raise' or 'branch', not {on_divergence!r:.40}")
        self.client = client
        self.lineage = check_lineage(lineage)
        self.actor = text_of("actor", actor) or None
        self.cursor = Cursor(tuple(start or ()))
        self._zone = text_of("zone", zone)
        self._joins_on = start is None
        self._branches = on_divergence == "branch"
        # After a divergence, the prefix that keeps this program's keys from the recorded ones.
        self._branch = ""
        self._attempts = Attempts(client)
        self._lock = threading.Lock()
        self._history: History | None = None
        # Work in other lineages whose labels hold here too, by its delegation. Each puts them on
        # this run's record, and returns those that it could not.
        self.label_sources: dict[str, Callable[[], set[str]]] = {}
        # By a retry, its step's earlier attempts.
        self.superseded: dict[str, set[str]] = {}

    def proposal(
        self,
        kind: str,
        name: str,
        fields: Mapping[str, Any] | None,
        record: Mapping[str, Any] | None,
        options: Options,
    ) -> Proposal:
        if text_of("kind", kind) not in kinds.STEPS:
            raise InvalidInput(
                f"{kind!r:.60} is not a kind of step",
                remedy=f"Use one of: {', '.join(sorted(kinds.STEPS))}.",
            )
        if unknown := options.keys() - Options.__annotations__.keys():
            raise InvalidInput(
                f"a step has no option {min(unknown)!r}",
                remedy=f"Use fields, record, or one of: {', '.join(Options.__annotations__)}.",
            )
        given: dict[str, Any] = {"parents": None, **options}
        if given.get("actor") is None:
            given["actor"] = self.actor
        return Proposal(kind, self.lineage, name, fields=fields, record=record, **given)

    def attempt(self, proposal: Proposal) -> Attempt:
        """Asks for a step's admission, and moves the cursor to it. A refusal moves nothing."""
        before = self.cursor.parents()
        default_parents = proposal.parents is None
        if default_parents:
            before = self._as_first_made(proposal.key, before)
            proposal = replace(proposal, parents=before, run_labels=True)
        wire = proposal.encode()
        if default_parents and self.label_sources:
            wire.labels.extend(sorted(self.outside_labels() - set(wire.labels)))
        attempt = self._make(wire, default_parents)
        node = attempt.committed.admitted()
        # What was done while the step waited for its approval stays among the ancestors.
        waited = (
            tuple(ref for ref in before if ref not in node.parents)
            if attempt.resumed_parents
            else ()
        )
        self.cursor.move_to(node, waited, replaying=attempt.committed.replayed)
        return attempt

    def outside_labels(self, besides: str = "") -> set[str]:
        """Brings the run's labels up to date, and returns those that a step must declare."""
        sources = self.label_sources.copy()
        return {label for ref, source in sources.items() if ref != besides for label in source()}

    def acting_as(self, actor: str) -> Trail:
        """The same run, with the same keys and cursor, for another actor."""
        other = copy.copy(self)
        other.actor = actor or None
        return other

    def pass_over(self, history: History) -> None:
        """For a framework that resumes from a state of its own, and so repeats no step."""
        self._attempts.passed = history

    def forget(self, key: str) -> None:
        """A repeat of this refused step then meets its refusal, as it would in a new process."""
        self._attempts.forget(key)

    def _as_first_made(self, key: str | None, parents: tuple[str, ...]) -> tuple[str, ...]:
        """A step with its own key, first inside a retry, may have followed an earlier attempt."""
        if not isinstance(key, str) or not key or self.superseded.keys().isdisjoint(parents):
            return parents
        found = in_run(self.client, self.lineage, key=derived_key(self._branch + key))
        recorded = {ref for node in found for ref in node.parents}
        return tuple(
            min(recorded & self.superseded.get(ref, set()), default=ref) for ref in parents
        )

    def _make(self, wire: api.Proposal, default_parents: bool) -> Attempt:
        inside = self.cursor.get().inside
        is_first = default_parents and not wire.parents and self._joins_on

        def place(key: str) -> tuple[api.Proposal, str]:
            placed, key = wire, derived_key(self._branch + key)
            if is_first:
                placed, key = self._join_on(wire, key)
            elif default_parents and not wire.key and self.cursor.get().replaying:
                self._check_expected(wire, key)
            if self._zone and not wire.zone and not any(map(self._is_local, placed.parents)):
                placed = _starting_in(placed, self._zone)
            return placed, key

        while True:
            try:
                return self._attempts.make(wire, inside, place, default_parents=default_parents)
            except Differs as differs:
                diverged = record_divergence(self.client, differs, wire.name, self.actor)
                if not self._branches:
                    raise diverged from None
                self._branch = f"{differs.recorded.header.ref.id.hex()[:12]}:"
                self.cursor.set(self.cursor.get()._replace(replaying=False))

    def _join_on(self, wire: api.Proposal, key: str) -> tuple[api.Proposal, str]:
        """A first step that is not on record follows the last one that is."""
        history = self._recorded()
        recorded = history.keyed(key)
        if not wire.key and recorded is None and history.last and not self._branch:
            key = derived_key(_ADDED + key)
            recorded = history.keyed(key)
        if recorded is not None:
            parents = recorded.parents if wire.key or key.startswith(_ADDED) else []
        else:
            parents = [] if self._branch else history.last
        if not parents:
            return wire, key
        placed = api.Proposal(parents=parents_of(parents))
        placed.MergeFrom(wire)
        return placed, key

    def _check_expected(self, wire: api.Proposal, key: str) -> None:
        history = self._recorded()
        if not self._branch and history.keyed(key) is None:
            parents = [parent.name for parent in wire.parents]
            if other := history.next_after(parents, self._attempts.met):
                raise Differs(other, f"the record has {other.key!r} in the place of {key!r}")

    def _recorded(self) -> History:
        with self._lock:
            self._history = self._history or History(self.client, self.lineage)
            return self._history

    def _is_local(self, parent: api.ProposedParent) -> bool:
        return not is_meant_as_ref(parent.name) or parent.name.startswith(
            f"{self.client.partition}@"
        )


def _starting_in(wire: api.Proposal, zone: str) -> api.Proposal:
    placed = api.Proposal()
    placed.CopyFrom(wire)
    if wire.kind == kinds.ZONE_TRANSITION:
        placed.record = json.dumps({"source": zone, **json.loads(wire.record or "{}")})
    else:
        placed.zone = zone
    return placed

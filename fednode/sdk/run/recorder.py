"""Gives each step of a run its parents, its zone and its key, and asks for its admission."""

from __future__ import annotations

import copy
import json
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from fednode.errors import InvalidInput
from fednode.graph import kinds
from fednode.graph.names import check_lineage
from fednode.graph.node import Diverged, Node
from fednode.graph.proposal import ParentLike, Proposal, parents_of, text_of
from fednode.graph.user_input import is_meant_as_ref
from fednode.sdk.client.client import Client, in_run
from fednode.sdk.run import keys
from fednode.sdk.run.comparison import Differs, GivenFields, RecordedRun, record_divergence
from fednode.sdk.run.cursor import Cursor, Position
from fednode.sdk.run.repeats import Repeats
from fednode.sdk.run.resume import Action, Attempt, StepCall, admit, remember_refusals
from fednode.v1 import api_pb2 as api

if TYPE_CHECKING:
    from fednode.sdk.run.patience import StepPatience

OnDivergence = Literal["raise", "branch"]


class Options(TypedDict, total=False):
    """What any step may also be given. All but `wait` are the keys of a `Proposal`."""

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
    # For how many seconds a refused step waits for a person.
    wait: float | timedelta | None


def patience_in(options: Mapping[str, Any]) -> StepPatience | None:
    """For one call. An async form passes its own to the blocking form."""
    if (wait := options.get("wait")) is None:
        return None
    from fednode.sdk.run.patience import StepPatience

    return wait if isinstance(wait, StepPatience) else StepPatience(wait)


class Recorder:
    """What all the steps of one run share: its lineage, its actor, its keys and its cursor."""

    def __init__(
        self,
        client: Client,
        lineage: str,
        actor: str | None,
        zone: str | None,
        start: Sequence[str] | Cursor | None,
        on_divergence: OnDivergence = "raise",
    ) -> None:
        if on_divergence not in ("raise", "branch"):
            raise InvalidInput(f"on_divergence is 'raise' or 'branch', not {on_divergence!r:.40}")
        self.client = client
        self.lineage = check_lineage(lineage)
        self.actor = text_of("actor", actor) or None
        self.cursor = start if isinstance(start, Cursor) else Cursor(tuple(start or ()))
        self._zone = text_of("zone", zone)
        self._joins_on = start is None
        self._branches = on_divergence == "branch"
        # After a divergence, the prefix that keeps this program's keys from the recorded ones.
        self._branch = ""
        self._repeats = Repeats(client)
        self._lock = threading.Lock()
        self._history: RecordedRun | None = None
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
        given.pop("wait", None)
        if given.get("actor") is None:
            given["actor"] = self.actor
        return Proposal(kind, self.lineage, name, fields=fields, record=record, **given)

    def commit(self, proposal: Proposal, patience: StepPatience | None = None) -> Node:
        """For a step that has no block to run."""
        attempt = partial(self.attempt, proposal, patience, is_repeatable=True)
        return (attempt() if patience is None else patience.bear(attempt)).committed.node

    def attempt(
        self,
        proposal: Proposal,
        patience: StepPatience | None = None,
        *,
        is_repeatable: bool = False,
    ) -> Attempt:
        """Moves the cursor to a step that is to run or has a result. Otherwise it raises."""
        position, before = self.cursor.get(), self.cursor.parents()
        default_parents = proposal.parents is None
        if default_parents:
            before = self._as_first_made(proposal.key, before)
            proposal = replace(proposal, parents=before, run_labels=True)
        wire = proposal.encode()
        if default_parents and self.label_sources:
            wire.labels.extend(sorted(self.outside_labels() - set(wire.labels)))
        attempt = self._admit(wire, default_parents, is_repeatable, patience)
        if attempt.committed.is_refusal and patience is not None:
            raise patience.hold(attempt)
        remember_refusals(attempt)
        if attempt.committed.is_refusal:
            raise attempt.error()
        node = attempt.committed.node
        # What was done while the step waited for its approval stays among the ancestors.
        waited = (
            tuple(ref for ref in before if ref not in node.parents)
            if attempt.has_earlier_parents
            else ()
        )
        self.cursor.move_to(node, waited, replaying=attempt.committed.replayed)
        if attempt.decision.action is Action.RAISE:
            # The enclosing blocks have now seen the step in doubt, and keep its labels.
            self.give_back(attempt, position)
            raise attempt.error()
        return attempt

    def give_back(self, attempt: Attempt, position: Position) -> None:
        """The program's next call of that name meets the same node, and so cannot run anew."""
        self._repeats.release(attempt.call.reservation)
        self.cursor.set(position)

    def set_aside(self, attempt: Attempt, position: Position) -> None:
        """The same, for a step that never began, but a different call gets a key of its own."""
        self.cursor.set(position)
        self._repeats.set_aside(attempt.call.reservation, attempt.call.proposal)

    def outside_labels(self, besides: str = "") -> set[str]:
        """Brings the run's labels up to date, and returns those that a step must declare."""
        sources = self.label_sources.copy()
        return {label for ref, source in sources.items() if ref != besides for label in source()}

    def acting_as(self, actor: str) -> Recorder:
        """The same run, with the same keys and cursor, for another actor."""
        other = copy.copy(self)
        other.actor = actor or None
        return other

    def pass_over(self, history: RecordedRun) -> None:
        """For a framework that resumes from a state of its own, and so repeats no step."""
        self._repeats.passed = history

    def recorded(self) -> RecordedRun:
        """As it stood when this was first asked for."""
        with self._lock:
            self._history = self._history or RecordedRun(self.client, self.lineage)
            return self._history

    def next_on_record(self, name: str) -> Node | None:
        """What the next prompt of that name would meet, if it had no key of its own."""
        key = keys.on_branch(self._branch, self._repeats.next_key(name, self.cursor.get().inside))
        return self.recorded().keyed(key) or self.recorded().keyed(keys.added(key))

    def forget(self, key: str) -> None:
        """A repeat of this refused step then meets its refusal, as it would in a new process."""
        self._repeats.forget(key)

    def start_over(self, block: str) -> None:
        """That step will run from its top, and meet its inner steps as a new process would."""
        self._repeats.start_over(block)

    def _as_first_made(self, key: str | None, parents: tuple[str, ...]) -> tuple[str, ...]:
        """A step with its own key, first inside a retry, may have followed an earlier attempt."""
        if not isinstance(key, str) or not key or self.superseded.keys().isdisjoint(parents):
            return parents
        found = in_run(self.client, self.lineage, key=keys.on_branch(self._branch, key))
        recorded = {ref for node in found for ref in node.parents}
        return tuple(
            min(recorded & self.superseded.get(ref, set()), default=ref) for ref in parents
        )

    def _admit(
        self,
        wire: api.Proposal,
        default_parents: bool,
        is_repeatable: bool,
        patience: StepPatience | None,
    ) -> Attempt:
        client, repeats = self.client, self._repeats
        is_patient = patience is not None
        earlier, first_branch, position = None, self._branch, self.cursor.get()
        while True:
            given = GivenFields(client.endpoint, wire)
            taken = (patience and patience.take_back()) or repeats.reserve(
                wire, self.cursor.get().inside, default_parents
            )
            try:
                placed, key = self._place(wire, taken.stem, default_parents)
                return admit(
                    StepCall(client, repeats, taken, placed, key, given, is_repeatable, is_patient)
                )
            except BaseException as error:
                # Nothing is known to be stored, so the program's next try must take the same key.
                repeats.release(taken)
                if not isinstance(error, Differs):
                    raise
                from fednode.sdk.run.branches import EarlierBranches, too_many

                diverged = self._diverge(error, wire.name)
                earlier = earlier or EarlierBranches(client, wire)
                onward = keys.repeat(keys.on_branch(self._branch, taken.stem), taken.number)
                if not earlier.may_go_on(onward):
                    # The program's next call may be that of any branch which this one passed.
                    self._branch = first_branch
                    self.cursor.set(position)
                    raise too_many(diverged) from None
                if taken.number == 1:
                    self._branch = earlier.first_to_try(self._branch, taken.stem)

    def _place(
        self, wire: api.Proposal, stem: str, default_parents: bool
    ) -> tuple[api.Proposal, str]:
        """The proposal and the key to send. Raises `Differs` if another step is in its place."""
        placed, key = wire, keys.on_branch(self._branch, stem)
        if default_parents and not wire.parents and self._joins_on:
            placed, key = self._join_on(wire, key)
        elif default_parents and not wire.key and self.cursor.get().replaying:
            self._check_expected(wire, key)
        if self._zone and not wire.zone and not any(map(self._is_local, placed.parents)):
            placed = _starting_in(placed, self._zone)
        return placed, key

    def _diverge(self, differs: Differs, name: str) -> Diverged:
        """Records it, and then raises or goes on under new keys."""
        diverged = record_divergence(self.client, differs, name, self.actor)
        if not self._branches:
            raise diverged from None
        self._branch = keys.branch_from(differs.recorded.header)
        self.cursor.set(self.cursor.get()._replace(replaying=False))
        return diverged

    def _join_on(self, wire: api.Proposal, key: str) -> tuple[api.Proposal, str]:
        """A first step that is not on record follows the last one that is."""
        history = self.recorded()
        recorded = history.keyed(key)
        if not wire.key and recorded is None and history.last and not self._branch:
            key = keys.added(key)
            recorded = history.keyed(key)
        if recorded is not None:
            parents = recorded.parents if wire.key or keys.is_added(key) else []
        else:
            parents = [] if self._branch else history.last
        if not parents:
            return wire, key
        placed = api.Proposal(parents=parents_of(parents))
        placed.MergeFrom(wire)
        return placed, key

    def _check_expected(self, wire: api.Proposal, key: str) -> None:
        history = self.recorded()
        if not self._branch and history.keyed(key) is None:
            parents = [parent.name for parent in wire.parents]
            if other := history.next_after(parents, self._repeats.met, key):
                raise Differs(other, f"the record has {other.key!r} in the place of {key!r}")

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

"""Gives each step of a run its key, and turns the repeat of an approved step into its retry.

Keys depend only on the order of a program's own calls, so that a second run of the same
program meets the same nodes, and sees the same refusals.
"""

from __future__ import annotations

import json
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fednode.admission.engine import ABSENT
from fednode.errors import ApprovalOutdated, KeyConflict, NotApproved
from fednode.graph import kinds
from fednode.graph.classes import EXTENDS
from fednode.graph.node import Node
from fednode.graph.values import JSON, TYPES_FIELD, decode_value, encode_fields
from fednode.sdk.client import Client, Committed
from fednode.sdk.history import Differs
from fednode.sdk.keys import derived_key
from fednode.sdk.secret_fields import with_digests
from fednode.v1 import api_pb2 as api


class Attempt(NamedTuple):
    committed: Committed
    # The step's first key, which all its attempts share.
    stem: str
    # It is the retry of an earlier attempt, and has that attempt's parents.
    resumed_parents: bool = False
    # What an earlier run of the program recorded as its result.
    outcome: Node | None = None
    # Earlier admissions of the step, which an operator has allowed to be retried.
    superseded: tuple[Node, ...] = ()
    # Makes the program's next try at this step meet the same node.
    undo: Callable[[], None] = lambda: None


@dataclass
class _Refused:
    stem: str
    # Without its parents, unless the program named them.
    content: api.Proposal
    count: int = 0
    # Each refused proposal that an approval would admit, naming its refusals.
    retries: list[api.Proposal] = field(default_factory=list)


class Attempts:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._lock = threading.Lock()
        self._occurrences: Counter[str] = Counter()
        self._refused: dict[str, list[_Refused]] = {}
        # By the step's name alone, those that were refused inside another step.
        self._inner: dict[str, list[_Refused]] = {}
        # The recorded steps and refusals that this run has come by.
        self.met: set[str] = set()
        # Recorded keys that counting skips.
        self.passed: set[str] = set()

    def make(
        self,
        proposal: api.Proposal,
        inside: str,
        place: Callable[[str], tuple[api.Proposal, str]],
        *,
        default_parents: bool,
    ) -> Attempt:
        """`place` is given the step's key, and returns the proposal and the key to send."""
        # A step with a key of its own is the same step wherever it is made.
        name = f"{inside}>{proposal.name}" if inside and not proposal.key else proposal.name
        with self._lock:
            history = self._take_refused(name, proposal, default_parents)
            elsewhere = self._refused_elsewhere(proposal, default_parents)
            counted = history is None and not proposal.key
            self._occurrences[name] += counted
            while counted and derived_key(name, f"#{self._occurrences[name]}") in self.passed:
                self._occurrences[name] += 1
            occurrence = self._occurrences[name]
        stem = history.stem if history else proposal.key or derived_key(name, f"#{occurrence}")

        def undo() -> None:
            with self._lock:
                if history is not None:
                    self._refused[name].append(history)
                elif counted and self._occurrences[name] == occurrence:
                    self._occurrences[name] -= 1

        try:
            placed, key = place(stem)
            try:
                attempt = self._send(placed, key, history, elsewhere)
            except Differs as differs:
                if (untyped := _as_first_release(placed, differs.recorded)) is None:
                    raise
                placed, attempt = untyped, self._send(untyped, key, history, elsewhere)
            attempt = attempt._replace(stem=stem, undo=undo)
        except BaseException:
            # Nothing is known to be stored, so the program's next try must take the same key.
            undo()
            raise
        if attempt.committed.is_refusal:
            history = history or _Refused(stem, _content(proposal, default_parents))
            _remember(history, placed, attempt.committed)
            with self._lock:
                self._refused.setdefault(name, []).append(history)
                if inside and not proposal.key and history.count == 1:
                    self._inner.setdefault(proposal.name, []).append(history)
        return attempt

    def forget(self, stem: str) -> None:
        with self._lock:
            for refused in self._refused.values():
                refused[:] = [history for history in refused if history.stem != stem]

    def _take_refused(
        self, name: str, proposal: api.Proposal, default_parents: bool
    ) -> _Refused | None:
        if refused := self._refused.get(name):
            content = _content(proposal, default_parents)
            for at, history in enumerate(refused):
                if history.content == content:
                    return refused.pop(at)
        return None

    def _refused_elsewhere(self, proposal: api.Proposal, default_parents: bool) -> list[str]:
        """The refusals of this same step inside other steps. Their repeats have other keys."""
        if not (inner := self._inner.get(proposal.name)):
            return []
        content = _content(proposal, default_parents)
        same = (history for history in inner if history.content == content)
        return [ref for history in same for retry in history.retries for ref in retry.retry_of]

    def _send(
        self, proposal: api.Proposal, stem: str, history: _Refused | None, elsewhere: list[str]
    ) -> Attempt:
        number = history.count + 1 if history else 1
        key = stem if number == 1 else derived_key(stem, f"/{number}")
        committed, resumed_parents = self._first(proposal, key, history, elsewhere)
        superseded: tuple[Node, ...] = ()
        # An earlier run of the program got this far. What has happened since may allow more.
        while committed.replayed:
            node = committed.node
            self.met.add(node.ref)
            if not committed.is_refusal:
                outcome = self._outcome_of(node)
                if outcome is None or outcome.record["status"] not in ("retry", "interrupted"):
                    return Attempt(committed, stem, resumed_parents, outcome, superseded)
                superseded += (node,)
            elif not self._may_go_past(node, proposal, key, stem, number):
                break
            key = _key_after(node, key)
            if committed.is_refusal and node.record["approvable"]:
                try:
                    committed = self._commit(_retry(proposal, committed), key)
                except ApprovalOutdated:
                    committed, resumed_parents = self._commit(proposal, key), False
                except NotApproved:
                    types = _types_of(with_digests(self._client.endpoint, proposal))
                    if types == node.types or not _is_rebuilt(proposal, node):
                        break
                    # The approval is for the object as it was, so this one needs its own.
                    committed, resumed_parents = self._commit(proposal, key), False
            else:
                committed, resumed_parents = self._commit(proposal, key), False
        return Attempt(committed, stem, resumed_parents, None, superseded)

    def _may_go_past(
        self, refusal: Node, proposal: api.Proposal, key: str, stem: str, number: int
    ) -> bool:
        """Not if the program repeated the step and got through: its effect would come twice."""
        if not refusal.record["approvable"] and not _lacked_evaluator(refusal):
            return False
        if self._keyed(proposal, _key_after(refusal, key)):
            return True
        if not refusal.record["approvable"]:
            return not self._keyed(proposal, derived_key(stem, f"/{number + 1}"))
        approvals = self._client.query(kind=kinds.APPROVAL, descendants_of=refusal)
        return any(approvals) and not self._admitted_later(proposal, stem, number)

    def _admitted_later(self, proposal: api.Proposal, stem: str, number: int) -> bool:
        while node := self._keyed(proposal, key := derived_key(stem, f"/{number + 1}")):
            while node is not None:
                if node.kind != kinds.REFUSAL:
                    return True
                node = self._keyed(proposal, key := _key_after(node, key))
            number += 1
        return False

    def _first(
        self, proposal: api.Proposal, key: str, history: _Refused | None, elsewhere: list[str]
    ) -> tuple[Committed, bool]:
        """Also says whether the step has the parents of an earlier attempt."""
        for retry in history.retries if history else ():
            with suppress(NotApproved):
                return self._commit(retry, key), retry.parents != proposal.parents
        if elsewhere:
            with suppress(NotApproved):
                return self._commit(_retry_of(proposal, elsewhere), key), True
        try:
            return self._commit(proposal, key), False
        except Differs as differs:
            # A program that resumes skips the failed step, and never meets the refusal inside it.
            if refusal := self._refusal_behind(differs.recorded):
                with suppress(NotApproved):
                    return self._commit(_retry_of(proposal, [refusal]), key), True
            raise

    def _refusal_behind(self, recorded: Node) -> str | None:
        """The refusal that it is the retry of, if any."""
        for ref in recorded.parents[-1:]:
            if ref.startswith(f"{self._client.partition}@"):
                last = self._client.get(ref)
                if last.kind == kinds.APPROVAL:
                    return last.parents[0]
        return None

    def _commit(self, proposal: api.Proposal, key: str) -> Committed:
        given, proposal.key = proposal.key, key
        try:
            return self._client.send([proposal])[0]
        except KeyConflict as conflict:
            recorded = self._keyed(proposal, key)
            if recorded is None:
                raise
            if replayed := self._replay_rebuilt(proposal, recorded):
                return replayed
            raise Differs(recorded, f"it {str(conflict).rpartition(', which ')[2]}") from None
        finally:
            proposal.key = given

    def _replay_rebuilt(self, proposal: api.Proposal, recorded: Node) -> Committed | None:
        """A checkpoint gives an object back without its unset fields or its private state.

        It meets the recorded node all the same, unless it could then run on that admission.
        """
        recorded = self._client.get(recorded)
        has_ended = recorded.kind == kinds.REFUSAL or recorded.outcome is not None
        if not has_ended or not _is_rebuilt(proposal, recorded):
            return None
        fields = [one for one in proposal.fields if one.name != TYPES_FIELD]
        fields += encode_fields({TYPES_FIELD: recorded.types})
        as_it_was = api.Proposal()
        as_it_was.CopyFrom(proposal)
        as_it_was.ClearField("fields")
        as_it_was.fields.extend(sorted(fields, key=lambda one: one.name))
        with suppress(KeyConflict):
            return self._client.send([as_it_was])[0]
        return None

    def _keyed(self, proposal: api.Proposal, key: str) -> Node | None:
        return next(self._client.query(proposal.lineage, key=key), None)

    def _outcome_of(self, step: Node) -> Node | None:
        outcome = self._client.get(step).outcome
        return None if outcome is None else self._client.get(outcome["ref"])


def _types_of(proposal: api.Proposal) -> dict[str, Any]:
    found = (json.loads(one.value) for one in proposal.fields if one.name == TYPES_FIELD)
    return next(found, {})


def _is_rebuilt(proposal: api.Proposal, recorded: Node) -> bool:
    """Each of its classes is in the same place in the recorded arguments."""

    def classes(types: dict[str, Any]) -> set[tuple[str, str, str]]:
        return {
            (name, mark.get("at"), mark.get("class"))
            for name, marks in types.items()
            for mark in marks
        }

    return bool(recorded.types) and classes(_types_of(proposal)) <= classes(recorded.types)


def _as_first_release(proposal: api.Proposal, recorded: Node) -> api.Proposal | None:
    """It recorded a `StrEnum`, a named tuple and the like as the JSON value that each equals."""
    types = next((one for one in proposal.fields if one.name == TYPES_FIELD), None)
    if types is None or types.encoding != JSON or recorded.types:
        return None
    if not all(EXTENDS in mark for marks in decode_value(types).values() for mark in marks):
        return None
    untyped = api.Proposal()
    untyped.CopyFrom(proposal)
    untyped.fields.remove(types)
    return untyped


def _key_after(attempt: Node, key: str) -> str:
    """The key of what a later run of the program commits in place of a recorded attempt."""
    return derived_key(key, "/retry" if attempt.header.core.refusal.approvable else "/again")


def _lacked_evaluator(refusal: Node) -> bool:
    return all(failure["cause"] == ABSENT for failure in refusal.record["failures"])


def _remember(history: _Refused, proposal: api.Proposal, refused: Committed) -> None:
    history.count += 1
    if refused.node.record["approvable"]:
        same = next((one for one in history.retries if one.parents == proposal.parents), None)
        if same is None:
            history.retries.append(_retry(proposal, refused))
        else:
            same.retry_of.append(refused.node.ref)


def _retry(proposal: api.Proposal, refused: Committed) -> api.Proposal:
    return _retry_of(proposal, [refused.node.ref])


def _retry_of(proposal: api.Proposal, refusals: list[str]) -> api.Proposal:
    retry = api.Proposal(retry_of=refusals)
    retry.MergeFrom(proposal)
    return retry


def _content(proposal: api.Proposal, default_parents: bool) -> api.Proposal:
    content = api.Proposal()
    content.CopyFrom(proposal)
    if default_parents:
        content.ClearField("parents")
    return content

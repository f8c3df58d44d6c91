"""Gives each step of a run its key, and turns the repeat of an approved step into its retry.

Keys depend only on the order of a program's own calls, so that a second run of the same
program meets the same nodes, and sees the same refusals.
"""

from __future__ import annotations

import json
import re
import threading
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

from fednode.admission.engines.base import ABSENT
from fednode.errors import ApprovalOutdated, KeyConflict, NotApproved, NotFound
from fednode.graph import kinds
from fednode.graph.fields.argument_types import RECEIVER, STDLIB, Mark, passes_for_json
from fednode.graph.fields.json_forms import UNBOUND_PREFIX, Former, Hidden, read_number, to_text
from fednode.graph.fields.values import JSON, TYPES_FIELD, UNBOUND
from fednode.graph.node import Diverged, Node
from fednode.graph.proposal import Proposal
from fednode.sdk.client.client import Client, Committed, as_needed, in_run
from fednode.sdk.client.endpoint import Endpoint
from fednode.sdk.client.secret_fields import with_digests
from fednode.sdk.run.keys import derived_key, key_about
from fednode.v1 import api_pb2 as api
from fednode.v1 import node_pb2 as pb

# What a run's lineage already held, against which a second run of the program is compared.

_COUNTED_KEY = re.compile(r".*#[0-9]+", re.DOTALL)
_MOST_COMPARED = 16


class Differs(Exception):
    def __init__(self, recorded: Node, how: str) -> None:
        super().__init__(how)
        self.recorded = recorded


class History:
    """The run as it stood when this was made. Each question reads only its own few nodes."""

    def __init__(self, client: Client, lineage: str) -> None:
        self._client, self._lineage = client, lineage
        ends = in_run(client, lineage, run_ends=True)
        self._size = (ends[-1].index or 0) + 1 if ends else 0
        # Where new work joins on.
        self.last = [node.ref for node in ends if node.kind in kinds.WORK][-1:]

    def keyed(self, key: str) -> Node | None:
        found = in_run(self._client, self._lineage, at=self._size, key=key) if self._size else []
        return found[0] if found else None

    def next_after(self, parents: list[str], met: set[str]) -> Node | None:
        """Steps with keys of their own are left out: they may run in any order."""
        # A parent that is newer than this history has no child in it.
        with suppress(NotFound):
            for node in self._children(parents[0]) if parents and self._size else ():
                if (
                    node.header.judged.kind in kinds.STEPS
                    and _COUNTED_KEY.fullmatch(node.key or "")
                    and node.ref not in met
                    and self._was_proposed_with(node, set(parents))
                ):
                    return node
        return None

    def _was_proposed_with(self, node: Node, given: set[str]) -> bool:
        """The peer may have added the last few of its parents, for their labels."""
        first, added = node.parents[: len(given)], node.parents[len(given) :]
        return set(first) == given and (
            not added or (len(given) <= _MOST_COMPARED and all(map(self._has_labels, added)))
        )

    def _has_labels(self, ref: str) -> bool:
        if ref.startswith(f"{self._client.partition}@"):
            with suppress(NotFound):
                node = self._client.get(ref)
                return node.lineage == self._lineage and bool(node.envelope.labels)
        return False

    def _children(self, parent: str) -> Iterator[Node]:
        return as_needed(
            self._client,
            lineage=self._lineage,
            one_run=True,
            headers_only=True,
            at=self._size,
            children_of=parent,
        )


def record_divergence(client: Client, differs: Differs, name: str, actor: str | None) -> Diverged:
    """Once for each recorded step and each name that differs from it, however often it is run."""
    recorded = differs.recorded
    key = key_about(recorded, f"{kinds.DIVERGENCE}/{name}")
    how = {"how": str(differs)}
    with suppress(KeyConflict):
        client.commit(
            Proposal(kinds.DIVERGENCE, recorded.lineage, name, [recorded], how, key, actor)
        )
    return Diverged(next(client.query(recorded.lineage, key=key)), recorded, str(differs))


# Compares a step's fields with recorded ones, which may differ and be of the same call.


class Likeness(IntEnum):
    OTHER = 0
    # The same call, but its `self` has changed, or a checkpoint has rebuilt an argument. The
    # recorded result is its result, but the approval is not its own.
    ALIKE = 1
    # As far as the record can say. The first release kept no classes, and some secrets in clear.
    SAME = 2


class Given:
    def __init__(self, endpoint: Endpoint, proposal: api.Proposal) -> None:
        self._endpoint = endpoint
        self._proposal = proposal

    @cached_property
    def has_receiver(self) -> bool:
        return RECEIVER in _types_in(self._proposal.fields)

    @cached_property
    def _keyed(self) -> dict[str, pb.Field]:
        return {one.name: one for one in with_digests(self._endpoint, self._proposal).fields}

    def likeness(self, recorded: Iterable[pb.Field]) -> Likeness:
        theirs = {one.name: one for one in recorded}
        if theirs.keys() - {TYPES_FIELD} != self._keyed.keys() - {TYPES_FIELD}:
            return Likeness.OTHER
        if any(one.commitment for one in theirs.values()):
            return Likeness.OTHER
        for ours in self._proposal.fields:
            if ours.name == TYPES_FIELD:
                continue
            keyed, other = self._keyed[ours.name], theirs[ours.name]
            if (keyed.encoding, keyed.value) == (other.encoding, other.value):
                continue
            may_be_in_clear = ours.encoding == UNBOUND and other.encoding == JSON
            if TYPES_FIELD in theirs or not may_be_in_clear:
                return Likeness.OTHER
            if not _is_in_clear(_parsed(ours), _parsed(other)):
                return Likeness.OTHER
        return self._of_types(_types_in(theirs.values()))

    def _of_types(self, theirs: dict[str, list[Mark]]) -> Likeness:
        ours = _types_in(self._keyed.values())
        if ours == theirs:
            return Likeness.SAME
        marks = (mark for name in ours.keys() - {RECEIVER} for mark in ours[name])
        if not theirs and all(map(passes_for_json, marks)):
            return Likeness.SAME
        return Likeness.ALIKE if _classes(ours) <= _classes(theirs) else Likeness.OTHER


def with_fields(proposal: api.Proposal, fields: Iterable[pb.Field]) -> api.Proposal:
    other = api.Proposal()
    other.CopyFrom(proposal)
    other.ClearField("fields")
    for one in fields:
        other.fields.add(name=one.name, encoding=one.encoding, value=one.value)
    return other


def drop_receiver_state(proposal: api.Proposal) -> None:
    if RECEIVER in (types := _types_in(proposal.fields)):
        types[RECEIVER] = [{"class": mark["class"]} for mark in types[RECEIVER]]
        field = next(one for one in proposal.fields if one.name == TYPES_FIELD)
        field.CopyFrom(pb.Field(name=TYPES_FIELD, value=json.dumps(types).encode()))


def _types_in(fields: Iterable[pb.Field]) -> dict[str, list[Mark]]:
    return next((json.loads(one.value) for one in fields if one.name == TYPES_FIELD), {})


def _classes(types: dict[str, list[Mark]]) -> set[tuple[str, str | None, str]]:
    """Without the standard library's, which a checkpoint or a resumed result may exchange."""
    return {
        (name, mark.get("at"), mark["class"])
        for name, marks in types.items()
        for mark in marks
        if "class" in mark and STDLIB not in mark
    }


def _parsed(field: pb.Field) -> Any:
    return json.loads(field.value, parse_float=read_number)


def _is_in_clear(ours: Any, theirs: Any) -> bool:
    """The forms are equal, but that `theirs` has each secret itself."""
    if isinstance(ours, str) and ours.startswith(UNBOUND_PREFIX):
        theirs = Former(loose=True).form(Hidden(theirs))[0]
    elif isinstance(ours, dict) and isinstance(theirs, dict):
        return list(ours) == list(theirs) and all(map(_is_in_clear, ours.values(), theirs.values()))
    elif isinstance(ours, list) and isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(_is_in_clear, ours, theirs))
    return to_text(ours) == to_text(theirs)


# The refusals that a run has met, kept so that a repeat costs the same however many there are.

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
    # A recorded refusal gave way to it, so the program does not repeat the step as it once did.
    cut_short: bool = False
    # Makes the program's next try at this step meet the same node.
    undo: Callable[[], None] = lambda: None
    # The same, but a different call of that name gets a key of its own.
    set_aside: Callable[[], None] = lambda: None


# By a step's name, and then by its content.
_ByContent = dict[str, dict[bytes, list[RefusedStep]]]

_CONVERSING = (kinds.PROMPT, kinds.DELEGATION, kinds.REPLY)


class Attempts:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._lock = threading.Lock()
        self._occurrences: Counter[str] = Counter()
        self._refused: _ByContent = {}
        self._by_stem: dict[str, list[tuple[str, RefusedStep]]] = {}
        self._approvals = Approvals(client)
        # By the step's name alone, those whose repeat may have another key: they were refused
        # inside another step, or share their key with the calls of another `self`.
        self._inner: _ByContent = {}
        # The recorded steps and refusals that this run has come by.
        self.met: set[str] = set()
        # Counting skips the keys of its prompts, delegations and replies.
        self.passed: History | None = None

    def make(
        self,
        proposal: api.Proposal,
        inside: str,
        place: Callable[[str], tuple[api.Proposal, str]],
        *,
        default_parents: bool,
    ) -> Attempt:
        """`place` is given the step's key, and returns the proposal and the key to send."""
        given = Given(self._client.endpoint, proposal)
        # A step with a key of its own is the same step wherever it is made.
        name = f"{inside}>{proposal.name}" if inside and not proposal.key else proposal.name
        with self._lock:
            history = self._take_refused(name, proposal, default_parents)
            elsewhere = self._refused_elsewhere(proposal, default_parents)
            counted = history is None and not proposal.key
            if counted:
                self._occurrences[name] = self._next_occurrence(name, proposal.kind)
            occurrence = self._occurrences[name]
        stem = history.stem if history else proposal.key or derived_key(name, f"#{occurrence}")

        def undo() -> None:
            with self._lock:
                if history is not None:
                    _file(self._refused, name, history)
                elif counted and self._occurrences[name] == occurrence:
                    self._occurrences[name] -= 1

        def set_aside() -> None:
            unbegun = RefusedStep(stem, content_of(proposal, default_parents), unbegun=placed)
            with self._lock:
                _file(self._refused, name, history or unbegun)

        try:
            placed, key = place(stem)
            attempt = self._send(placed, given, key, history, elsewhere)
            attempt = attempt._replace(stem=stem, undo=undo, set_aside=set_aside)
        except BaseException:
            # Nothing is known to be stored, so the program's next try must take the same key.
            undo()
            raise
        if attempt.committed.is_refusal:
            history = history or RefusedStep(stem, content_of(proposal, default_parents))
            self._remember(history, placed, attempt.committed.node)
            with self._lock:
                _file(self._refused, name, history)
                if history.count == 1:
                    self._by_stem.setdefault(stem, []).append((name, history))
                if (inside or given.has_receiver) and not proposal.key and history.count == 1:
                    _file(self._inner, proposal.name, history)
        elif attempt.cut_short and given.has_receiver and not proposal.key:
            # The refusals that followed it may have been another object's, whose turn is to come.
            later = RefusedStep(stem, content_of(proposal, default_parents))
            for node in self._later(placed, key, history.count + 1 if history else 1):
                if node.kind == kinds.REFUSAL:
                    self._remember(later, placed, node)
            if later.retries:
                with self._lock:
                    _file(self._inner, proposal.name, later)
        return attempt

    def forget(self, stem: str) -> None:
        with self._lock:
            for name, history in self._by_stem.get(stem, ()):
                if history in (alike := self._refused[name][history.content]):
                    alike.remove(history)

    def _next_occurrence(self, name: str, kind: str) -> int:
        def is_free(number: int) -> bool:
            recorded = self.passed.keyed(derived_key(name, f"#{number}")) if self.passed else None
            return recorded is None or recorded.header.judged.kind not in _CONVERSING

        low, stride = self._occurrences[name] + 1, 1
        while not is_free(low + stride - 1):
            low += stride
            # Any other kind of step must meet its own record, and so leaps over none.
            stride *= 2 if kind in _CONVERSING else 1
        return low + bisect_left(range(low, low + stride - 1), True, key=is_free)

    def _remember(self, history: RefusedStep, proposal: api.Proposal, refusal: Node) -> None:
        self._approvals.watch(refusal)
        with self._lock:
            history.add(proposal, refusal)

    def _take_refused(
        self, name: str, proposal: api.Proposal, default_parents: bool
    ) -> RefusedStep | None:
        refused = self._refused.get(name)
        alike = refused and refused.get(content_of(proposal, default_parents))
        return alike.pop(0) if alike else None

    def _refused_elsewhere(self, proposal: api.Proposal, default_parents: bool) -> list[Retry]:
        """The retries of this same step under other keys."""
        if not (inner := self._inner.get(proposal.name)):
            return []
        alike = inner.get(content_of(proposal, default_parents), ())
        return [retry for one in alike for retry in one.retries.values()]

    def _send(
        self,
        proposal: api.Proposal,
        given: Given,
        stem: str,
        history: RefusedStep | None,
        elsewhere: list[Retry],
    ) -> Attempt:
        number = history.count + 1 if history else 1
        key = stem if number == 1 else derived_key(stem, f"/{number}")
        committed, resumed_parents = self._first(proposal, given, key, history, elsewhere)
        superseded: tuple[Node, ...] = ()
        outcome, cut_short = None, False
        # An earlier run of the program got this far. What has happened since may allow more.
        while committed.replayed:
            node = committed.node
            self.met.add(node.ref)
            after, retried = _key_after(node, key), None
            if not committed.is_refusal:
                outcome = self._outcome_of(node)
                if not self._is_superseded(node, outcome, proposal, given, after):
                    break
                superseded, outcome = (*superseded, node), None
            elif not self._may_go_past(node, proposal, key, stem, number):
                break
            elif node.record["approvable"]:
                try:
                    retried = self._retry_approved(node, proposal, given, after)
                except NotApproved:
                    if not self._keyed(proposal, after):
                        break
            key, cut_short = after, cut_short or committed.is_refusal
            committed, is_retry = (retried, True) if retried else self._commit(proposal, given, key)
            resumed_parents = resumed_parents and is_retry
        return Attempt(committed, stem, resumed_parents, outcome, superseded, cut_short)

    def _is_superseded(
        self, step: Node, outcome: Node | None, proposal: api.Proposal, given: Given, after: str
    ) -> bool:
        if outcome is not None:
            return outcome.record["status"] in ("retry", "interrupted")
        # It would run again under this admission, whose approval may be for another `self`.
        if not (step.header.core.idempotent and given.has_receiver and self._refusal_behind(step)):
            return False
        is_same = given.likeness(step.encoded_fields) is Likeness.SAME
        return not is_same or self._keyed(proposal, after) is not None

    def _retry_approved(
        self, refusal: Node, proposal: api.Proposal, given: Given, key: str
    ) -> Committed | None:
        """None if the step needs an approval of its own. Raises `NotApproved` if none is left."""
        if given.likeness(refusal.encoded_fields) is Likeness.SAME:
            retry = _retry_of(with_fields(proposal, refusal.encoded_fields), [refusal.ref])
            with suppress(ApprovalOutdated):
                return self._commit(retry, given, key)[0]
            return None
        answers = (one for one in self._children(refusal) if one.parents[0] == refusal.ref)
        if any(self._children(one, refusal.header.judged.kind) for one in answers):
            raise NotApproved(f"the approval of {refusal.ref} has been used")
        return None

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
        approvals = self._children(refusal, kinds.APPROVAL)
        return bool(approvals) and not self._admitted_later(proposal, stem, number)

    def _admitted_later(self, proposal: api.Proposal, stem: str, number: int) -> bool:
        return any(node.kind != kinds.REFUSAL for node in self._later(proposal, stem, number))

    def _later(self, proposal: api.Proposal, stem: str, number: int) -> Iterator[Node]:
        """The recorded attempts of the program's later tries at the step."""
        while node := self._keyed(proposal, key := derived_key(stem, f"/{number + 1}")):
            while node is not None:
                yield node
                node = self._keyed(proposal, key := _key_after(node, key))
            number += 1

    def _first(
        self,
        proposal: api.Proposal,
        given: Given,
        key: str,
        history: RefusedStep | None,
        elsewhere: list[Retry],
    ) -> tuple[Committed, bool]:
        """Also says whether the step has the parents of an earlier attempt."""
        if history and history.unbegun and not history.count:
            return self._commit(history.unbegun, given, key)[0], False
        narrow = self._approvals.narrow
        for refused, refusals in narrow([*history.retries.values()]) if history else ():
            if given.likeness(refused.fields) is Likeness.SAME:
                with suppress(NotApproved):
                    committed, _ = self._commit(_retry_of(refused, refusals), given, key)
                    return committed, refused.parents != proposal.parents
        others = narrow(elsewhere) if elsewhere else ()
        if same := [one for one in others if given.likeness(one[0].fields) is Likeness.SAME]:
            fields = same[-1][0].fields
            refusals = [ref for one, refs in same if one.fields == fields for ref in refs]
            with suppress(NotApproved):
                retry = _retry_of(with_fields(proposal, fields), refusals)
                return self._commit(retry, given, key)[0], True
        committed, is_retry = self._commit(proposal, given, key)
        return committed, is_retry and (history is None or proposal.run_labels)

    def _commit(self, proposal: api.Proposal, given: Given, key: str) -> tuple[Committed, bool]:
        """Also says whether it met a recorded retry whose refusal it did not name."""
        own, proposal.key = proposal.key, key
        try:
            return self._client.send([proposal])[0], False
        except KeyConflict as conflict:
            recorded = self._keyed(proposal, key)
            if recorded is None:
                raise
            if met := self._meet(proposal, given, self._client.get(recorded)):
                return met
            raise Differs(recorded, f"it {str(conflict).rpartition(', which ')[2]}") from None
        finally:
            proposal.key = own

    def _meet(
        self, proposal: api.Proposal, given: Given, recorded: Node
    ) -> tuple[Committed, bool] | None:
        """Sends the step as it was recorded, if it is that call. The peer compares the rest."""
        likeness = given.likeness(recorded.encoded_fields)
        # What has not ended could be run on this admission. For a method, `_send` sees to that.
        is_open = recorded.kind != kinds.REFUSAL and recorded.outcome is None
        if likeness < (Likeness.SAME if is_open and not given.has_receiver else Likeness.ALIKE):
            return None
        as_it_was = with_fields(proposal, recorded.encoded_fields)
        with suppress(KeyConflict, NotApproved):
            return self._client.send([as_it_was])[0], False
        # A program that resumes skips a failed step, and never meets the refusal inside it.
        if refusal := self._refusal_behind(recorded):
            as_it_was.retry_of[:] = [refusal]
            with suppress(KeyConflict, NotApproved):
                return self._client.send([as_it_was])[0], True
        return None

    def _refusal_behind(self, recorded: Node) -> str | None:
        """The refusal that it is the retry of, if any."""
        for ref in reversed(recorded.parents):
            if ref.startswith(f"{self._client.partition}@"):
                parent = self._client.get(ref)
                if parent.kind == kinds.APPROVAL:
                    return parent.parents[0]
        return None

    def _children(self, parent: Node, kind: str = "") -> list[Node]:
        return in_run(self._client, parent.lineage, children_of=parent.ref, kind=kind)

    def _keyed(self, proposal: api.Proposal, key: str) -> Node | None:
        return next(self._client.query(proposal.lineage, key=key), None)

    def _outcome_of(self, step: Node) -> Node | None:
        outcome = self._client.get(step).outcome
        return None if outcome is None else self._client.get(outcome["ref"])


def _key_after(attempt: Node, key: str) -> str:
    """The key of what a later run of the program commits in place of a recorded attempt."""
    return derived_key(key, "/retry" if attempt.header.core.refusal.approvable else "/again")


def _lacked_evaluator(refusal: Node) -> bool:
    return all(failure["cause"] == ABSENT for failure in refusal.record["failures"])


def _file(steps: _ByContent, name: str, refused: RefusedStep) -> None:
    steps.setdefault(name, {}).setdefault(refused.content, []).append(refused)


def _retry_of(proposal: api.Proposal, refusals: list[str]) -> api.Proposal:
    retry = api.Proposal(retry_of=refusals)
    retry.MergeFrom(proposal)
    return retry

"""Which key a call takes: the next one of its name, or that of a refused step which it repeats.

Keys depend only on the order of a program's own calls, so that a second run of the same
program meets the same nodes, and sees the same refusals.
"""

from __future__ import annotations

import threading
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from fednode.graph import kinds
from fednode.graph.node import Node
from fednode.rpc.api_values import MOST_REPEATED
from fednode.sdk.client.client import Client
from fednode.sdk.run import keys
from fednode.sdk.run.comparison import RecordedRun, drop_receiver_state, with_fields
from fednode.v1 import api_pb2 as api

# Up to so many refusals are named to the peer without first asking which have an answer.
_FEW = 4


class Retry(NamedTuple):
    """A refused proposal that an approval would admit, as recorded."""

    proposal: api.Proposal
    # By ref, each with its place in the log.
    refusals: dict[str, int]


@dataclass(eq=False)
class RefusedStep:
    """A step that the program may call again: it was refused, or was admitted and never began."""

    stem: str
    content: bytes
    count: int = 0
    # By their parents and fields.
    retries: dict[bytes, Retry] = field(default_factory=dict)
    # The latest refusals among those.
    waiting: deque[str] = field(default_factory=lambda: deque(maxlen=MOST_REPEATED))
    # As it was admitted, if its caller went away before it began.
    unbegun: api.Proposal | None = None

    def add(self, proposal: api.Proposal, refusal: Node) -> None:
        self.count += 1
        if refusal.record["approvable"]:
            recorded = with_fields(proposal, refusal.encoded_fields)
            same = api.Proposal(parents=recorded.parents, fields=recorded.fields)
            retry = self.retries.setdefault(same.SerializeToString(), Retry(recorded, {}))
            retry.refusals[refusal.ref] = refusal.index or 0
            self.waiting.append(refusal.ref)


class Answered:
    """Which refusals have an approval or a denial. Each look reads only those since the last."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._lock = threading.Lock()
        self._answered: set[str] = set()
        self._oldest: Node | None = None
        # By kind.
        self._read_to: dict[str, str] = {}

    def watch(self, refusal: Node) -> None:
        with self._lock:
            if self._oldest is None or (refusal.index or 0) < (self._oldest.index or 0):
                self._oldest = refusal
                self._read_to = dict.fromkeys((kinds.APPROVAL, kinds.DENIAL), refusal.ref)

    def narrow(self, retries: list[Retry]) -> list[tuple[api.Proposal, list[str]]]:
        """Those that may have an answer, each with the refusals that may, oldest first."""
        if len(retries) <= _FEW and sum(len(one.refusals) for one in retries) <= _FEW:
            return [(proposal, list(refusals)) for proposal, refusals in retries]
        from fednode.sdk.client.answers import answers_in

        with self._lock:
            lineage = retries[0].proposal.lineage
            for kind, after in self._read_to.items():
                for node in answers_in(self._client, lineage, kind, after=after):
                    self._answered.add(node.parents[0])
                    self._read_to[kind] = node.ref
            return [
                (proposal, sorted(refusals.keys() & self._answered, key=refusals.__getitem__))
                for proposal, refusals in retries
                if not refusals.keys().isdisjoint(self._answered)
            ]


@dataclass(frozen=True)
class Reservation:
    """The key that one call has taken, and what is needed to give it back."""

    # The step's first key, which all its repeats and attempts share.
    stem: str
    # With the block that it is in.
    name: str
    is_inner: bool
    # As the program gave it.
    proposal: api.Proposal
    default_parents: bool
    # Which call of that name it is, if it was counted as a new one.
    occurrence: int | None
    # The step's earlier calls, if it is a repeat, and which call of the step that makes it.
    earlier: RefusedStep | None
    number: int
    # The retries of this same step under other keys.
    elsewhere: list[Retry]

    def new_step(self, unbegun: api.Proposal | None = None) -> RefusedStep:
        content = _content_of(self.proposal, self.default_parents)
        return RefusedStep(self.stem, content, unbegun=unbegun)


# By a step's name, and then by its content.
_ByContent = dict[str, dict[bytes, list[RefusedStep]]]

_CONVERSING = (kinds.PROMPT, kinds.DELEGATION, kinds.REPLY)


class Repeats:
    """What this process remembers of a run's calls. A repeat costs the same however many."""

    def __init__(self, client: Client) -> None:
        self.answered = Answered(client)
        # The recorded steps and refusals that this run has come by.
        self.met: set[str] = set()
        # Counting skips the keys of its prompts, delegations and replies.
        self.passed: RecordedRun | None = None
        self._lock = threading.Lock()
        self._occurrences: defaultdict[str, int] = defaultdict(int)
        self._refused: _ByContent = {}
        self._by_stem: dict[str, list[tuple[str, RefusedStep]]] = {}
        # By the step's name alone, those whose repeat may have another key: they were refused
        # inside another step, or share their key with the calls of another `self`.
        self._roaming: _ByContent = {}

    def reserve(self, proposal: api.Proposal, block: str, default_parents: bool) -> Reservation:
        # A step with a key of its own is the same step wherever it is made.
        name = keys.inside(block, proposal.name) if block and not proposal.key else proposal.name
        with self._lock:
            alike = _alike(self._refused, name, proposal, default_parents)
            earlier = alike.pop(0) if alike else None
            roaming = _alike(self._roaming, proposal.name, proposal, default_parents)
            elsewhere = [retry for one in roaming for retry in one.retries.values()]
            stem, occurrence = earlier.stem if earlier else proposal.key, None
            if not stem:
                occurrence = self._occurrences[name] = self._next_occurrence(name, proposal.kind)
                stem = keys.counted(name, occurrence)
        number = earlier.count + 1 if earlier else 1
        return Reservation(
            stem,
            name,
            bool(block),
            proposal,
            default_parents,
            occurrence,
            earlier,
            number,
            elsewhere,
        )

    def next_key(self, name: str, block: str) -> str:
        """That a new prompt would take."""
        name = keys.inside(block, name) if block else name
        with self._lock:
            return keys.counted(name, self._next_occurrence(name, kinds.PROMPT))

    def release(self, taken: Reservation) -> None:
        """The program's next call of that name takes the same key."""
        with self._lock:
            if taken.earlier is not None:
                _file(self._refused, taken.name, taken.earlier)
            elif self._occurrences[taken.name] == taken.occurrence:
                self._occurrences[taken.name] -= 1

    def set_aside(self, taken: Reservation, admitted: api.Proposal) -> None:
        """The same call takes the same key again, and a different one a key of its own."""
        step = taken.earlier or taken.new_step(unbegun=admitted)
        with self._lock:
            _file(self._refused, taken.name, step)

    def refused(
        self, taken: Reservation, sent: api.Proposal, refusal: Node, has_receiver: bool
    ) -> None:
        step = taken.earlier or taken.new_step()
        self._add(step, sent, refusal)
        with self._lock:
            _file(self._refused, taken.name, step)
            if step.count == 1:
                self._by_stem.setdefault(taken.stem, []).append((taken.name, step))
                if (taken.is_inner or has_receiver) and not taken.proposal.key:
                    _file(self._roaming, taken.proposal.name, step)

    def passed_by(self, taken: Reservation, sent: api.Proposal, refusals: Iterable[Node]) -> None:
        """For recorded refusals that this run will not meet, but whose approvals it may need."""
        step = taken.new_step()
        for refusal in refusals:
            self._add(step, sent, refusal)
        if step.retries:
            with self._lock:
                _file(self._roaming, taken.proposal.name, step)

    def forget(self, stem: str) -> None:
        with self._lock:
            for name, step in self._by_stem.get(stem, ()):
                if step in (alike := self._refused[name].get(step.content, [])):
                    alike.remove(step)

    def start_over(self, block: str) -> None:
        prefix = keys.inside(block, "")
        with self._lock:
            for name in [one for one in self._occurrences if one.startswith(prefix)]:
                del self._occurrences[name]
                self._refused.get(name, {}).clear()

    def _add(self, step: RefusedStep, sent: api.Proposal, refusal: Node) -> None:
        self.answered.watch(refusal)
        with self._lock:
            step.add(sent, refusal)

    def _next_occurrence(self, name: str, kind: str) -> int:
        def is_free(number: int) -> bool:
            recorded = self.passed.keyed(keys.counted(name, number)) if self.passed else None
            return recorded is None or recorded.header.judged.kind not in _CONVERSING

        low, stride = self._occurrences[name] + 1, 1
        while not is_free(low + stride - 1):
            low += stride
            # Any other kind of step must meet its own record, and so leaps over none.
            stride *= 2 if kind in _CONVERSING else 1
        return low + bisect_left(range(low, low + stride - 1), True, key=is_free)


def _alike(
    steps: _ByContent, name: str, proposal: api.Proposal, default_parents: bool
) -> list[RefusedStep]:
    named = steps.get(name)
    return named.get(_content_of(proposal, default_parents), []) if named else []


def _file(steps: _ByContent, name: str, refused: RefusedStep) -> None:
    steps.setdefault(name, {}).setdefault(refused.content, []).append(refused)


def _content_of(proposal: api.Proposal, default_parents: bool) -> bytes:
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

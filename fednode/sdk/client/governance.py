"""Approvals, governed fields, steps in doubt, and second opinions on decisions."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any

from fednode.errors import InvalidInput, StepFailed
from fednode.graph import kinds
from fednode.graph.fields.values import decode_value
from fednode.graph.header import Header
from fednode.graph.names import is_under, qualify
from fednode.graph.node import Node, RefusalAnswer, Refused
from fednode.graph.proposal import Proposal, held_labels, ref_of, text_of
from fednode.graph.times import DAY, to_datetime
from fednode.rpc.api_values import WAITING
from fednode.sdk.argument_checks import count_of
from fednode.sdk.client.client import Client, ask, node_from
from fednode.sdk.concurrency import awaitable, iterable
from fednode.sdk.run import keys
from fednode.v1 import api_pb2 as api

# Of the nodes that descend from a step in doubt.
MOST_TRACED = 100

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Governed:
    """A governed field's current value, and the mutation that set it."""

    name: str
    value: Any
    ref: str
    erased: bool = False


@dataclass(frozen=True)
class RefusalCount:
    """The refusals of one hour, day or month."""

    start: datetime
    refusals: int
    # A refusal counts for each rule that it failed.
    rules: dict[str, int]


@dataclass(frozen=True)
class Rejudged:
    node: Node
    why: str
    # Under a draft: admitted, warned or refused, then and now, and the rules that would fail.
    was: str
    now: str
    rules: list[str]


@dataclass
class Review:
    decisions: int = 0
    differing: list[Rejudged] = field(default_factory=list)
    not_rechecked: list[Rejudged] = field(default_factory=list)
    # For a draft: a sentence for each name in it that the partition has not seen.
    warnings: list[str] = field(default_factory=list)


class Governor(Client):
    def set_policy(
        self,
        source: str,
        modules: Mapping[str, bytes] | None = None,
        *,
        actor: str | None = None,
        warn: Callable[[str], object] = _log.warning,
    ) -> Node:
        """Puts a policy's TOML text in force.

        `modules` are the files that it names. `warn` is given a sentence for each name in it that
        the partition has not seen.
        """
        request = api.SetPolicyRequest(
            policy=_policy(source, modules), actor=text_of("actor", actor)
        )
        if not callable(warn):
            raise InvalidInput(f"`warn` must be a function, not {warn!r:.40}")
        reply = self.endpoint.call(request, api.SetPolicyResponse)
        for warning in reply.warnings:
            warn(warning)
        return node_from(reply.node)

    def revoke_policy(self, policy: str | Node, *, actor: str | None = None) -> Node:
        """Revokes a policy.

        If it is the one in force, every step is refused until another is set.
        """
        request = api.RevokeRequest(
            ref=ref_of(policy), kind=kinds.POLICY, actor=text_of("actor", actor)
        )
        return node_from(self.endpoint.call(request, api.RevokeResponse).node)

    def test_policy(
        self, source: str, modules: Mapping[str, bytes] | None = None, *, lineage: str | None = None
    ) -> Review:
        """Judges each recorded step by a draft, and stores nothing."""
        return self._review(lineage, _policy(source, modules))

    def replay(self, lineage: str | None = None) -> Review:
        """Makes each recorded decision again, refusals included."""
        return self._review(lineage, None)

    def count_refusals(
        self, lineage: str | None = None, *, window: str = DAY, last: int = 30
    ) -> list[RefusalCount]:
        """Counts the refusals of each of the last hours, days or months, in UTC.

        Each count has `start`, `refusals`, and `rules` with a number for each rule. The current
        one is last.
        """
        request = api.CountRefusalsRequest(
            lineage=text_of("lineage", lineage),
            window=text_of("window", window),
            last=count_of("last", last),
        )
        return [
            RefusalCount(to_datetime(one.start), one.refusals, dict(sorted(one.rules.items())))
            for one in self.endpoint.stream(request, api.CountRefusalsResponse)
        ]

    def state(self, name: str) -> Governed | None:
        """A governed field's current value, or None."""
        request = api.ReadStateRequest(name=text_of("a governed field", name))
        reply = self.endpoint.call(request, api.ReadStateResponse)
        if not reply.mutation:
            return None
        erased = bool(reply.value.commitment)
        return Governed(
            name, None if erased else decode_value(reply.value, Decimal), reply.mutation, erased
        )

    def waiting(self, lineage: str | None = None) -> Iterator[Node]:
        """Iterates over the refusals that wait for an approval."""
        return self.query(lineage, pending=WAITING)

    def approve(
        self,
        refusal: str | Node | Refused,
        *,
        actor: str | None = None,
        note: str | None = None,
        fields: Mapping[str, Any] | None = None,
    ) -> Node:
        """Admits one retry of exactly what was refused.

        `note` is kept in the approval's field `note`, which can be erased.
        """
        refused = self._refusal(refusal, "approved")
        if note is not None:
            if not isinstance(fields or {}, Mapping) or "note" in (fields or {}):
                raise InvalidInput("with `note`, `fields` must map other names to values")
            fields = {**(fields or {}), "note": text_of("a note", note)}
        return self.commit(
            Proposal(kinds.APPROVAL, refused.lineage, "approve", [refused], fields, actor=actor)
        )

    def deny(
        self, refusal: str | Node | Refused, *, actor: str | None = None, note: str | None = None
    ) -> Node:
        """Ends a refusal's wait for good, and cancels any approval that is still unused.

        The agent is told `note`.
        """
        from fednode.sdk.client import answers

        return answers.deny(self, self._refusal(refusal, "denied"), actor, answers.with_note(note))

    def wait_for_answer(
        self, refusal: str | Node | Refused, *, timeout: float | timedelta
    ) -> RefusalAnswer:
        """Returns an `RefusalAnswer` once a refusal has all its approvals, or is denied.

        Raises `still-waiting` after `timeout` seconds, and `run-ended` if its run is closed. It
        waits through a restart of the peer.
        """
        from fednode.sdk.client import answers

        return answers.wait(self, _ref_in(refusal), answers.seconds_of("timeout", timeout))

    async def await_for_answer(
        self,
        refusal: str | Node | Refused,
        *,
        timeout: float | timedelta,  # noqa: ASYNC109
    ) -> RefusalAnswer:
        from fednode.sdk.client import answers

        seconds = answers.seconds_of("timeout", timeout)
        return await answers.await_answer(self, _ref_in(refusal), seconds)

    def resolve(
        self,
        step: str | Node,
        status: str,
        fields: Mapping[str, Any] | None = None,
        *,
        actor: str | None = None,
    ) -> Node:
        """Settles a step in doubt as `ok`, `failed` or `retry`.

        `ok` and `failed` say how it really went, and `retry` that it never ran.
        """
        if status not in ("ok", "failed", "retry"):
            raise InvalidInput(f"a step is resolved as ok, failed or retry, not {status!r:.40}")
        doubted = self.get(step)
        if status == "ok":
            self._check_artifacts(doubted, fields or {})
        inner, labels = ([], []) if status == "retry" else _labels_inside(self, doubted)
        record = {"status": status, "resolved": True}
        return self.commit(
            Proposal(
                kinds.OUTCOME,
                doubted.lineage,
                doubted.name,
                [doubted, *inner],
                fields,
                actor=actor,
                labels=labels,
                record=record,
            )
        )

    aset_policy = awaitable(set_policy)
    arevoke_policy = awaitable(revoke_policy)
    atest_policy = awaitable(test_policy)
    areplay = awaitable(replay)
    acount_refusals = awaitable(count_refusals)
    astate = awaitable(state)
    awaiting = iterable(waiting)
    aapprove = awaitable(approve)
    adeny = awaitable(deny)
    aresolve = awaitable(resolve)

    def _refusal(self, given: str | Node | Refused, answered: str) -> Node:
        node = self.get(_ref_in(given))
        if node.kind != kinds.REFUSAL:
            raise InvalidInput(
                f"{node.ref} is of kind {node.kind}, and only a refusal is {answered}"
            )
        return node

    def _check_artifacts(self, step: Node, fields: Mapping[str, Any]) -> None:
        """A step has one outcome, so one that lacks an artifact would strand its plan."""
        from fednode.structure.binding import PLAN
        from fednode.structure.contract import parse_contract

        cites = (step.decision or {}).get("cites", ())
        for binding in (self.get(cite["ref"]) for cite in cites if cite["role"] == kinds.BINDING):
            if PLAN in (declared := binding.fields):
                produces = parse_contract(declared[PLAN]).node(step.name).produces
                if missing := [key for key in produces if key not in fields]:
                    raise InvalidInput(
                        f"the plan says that {step.name!r} produces {missing[0]!r}",
                        remedy="Give each of its artifacts as a field.",
                    )

    def _review(self, lineage: str | None, draft: api.PolicyFiles | None) -> Review:
        from fednode.admission.replay import DIFFERS

        request = api.ReviewRequest(lineage=text_of("lineage", lineage), draft=draft)
        review = Review()
        for page in self.endpoint.stream(request, api.ReviewResponse):
            review.decisions += page.decisions
            review.warnings += page.warnings
            for one in page.nodes:
                found = Rejudged(
                    Node(Header.load(one.header)), one.why, one.was, one.now, list(one.rules)
                )
                (review.differing if one.result == DIFFERS else review.not_rechecked).append(found)
        return review


def _ref_in(refusal: str | Node | Refused) -> str:
    if isinstance(refusal, Refused) and isinstance(refusal, StepFailed):
        raise InvalidInput(
            "this is an enclosing step's recorded failure, which does not name the refusal",
            remedy="Find the refusal with `peer.waiting(lineage)`.",
        )
    return ref_of(refusal.refusal if isinstance(refusal, Refused) else refusal)


def _labels_inside(client: Client, step: Node) -> tuple[list[Node], list[str]]:
    """Parents and labels for the outcome of a step that never ended.

    Steps inside it may have fed its result, so their labels must reach that. One with a key of its
    own may also be later work, which nothing on record tells apart.
    """
    labels, sources = set(step.envelope.labels), []

    def gained_since(limit: int = 0) -> list[Node]:
        asked = {"lineage": step.lineage, "after": step.ref, "limit": limit}
        return ask(client, label_gains=True, headers_only=True, **asked)

    if step.index is None:
        return [], []
    # Each is there for a label of its own, so more of them than labels means a new label.
    first = gained_since(len(labels) + 1)
    if len(first) <= len(labels) and all(labels.issuperset(one.envelope.labels) for one in first):
        return [], []

    def cite(node: Node, wanted: Iterable[str]) -> None:
        if not labels.issuperset(wanted):
            labels.update(node.envelope.labels)
            sources.append(node)

    below = ask(client, descendants_of=step.ref, limit=MOST_TRACED + 1, headers_only=True)
    for node in reversed(below):
        is_here = node.kind in kinds.STEPS and is_under(node.lineage, step.lineage)
        if is_here and not keys.is_outermost(node.key):
            end = node if node.outcome is None else client.get(node.outcome["ref"])
            cite(end, end.envelope.labels)
    if len(below) <= MOST_TRACED:
        return sources, []
    # Any later gain may be inside it. A parent could change its zone, so it is cited only for
    # another partition's label, which cannot be declared.
    own, gains = qualify(step.partition, ""), gained_since()
    for node in gains:
        cite(node, (label for label in node.envelope.labels if not label.startswith(own)))
    lacking = {label for node in gains for label in node.envelope.labels} - labels
    return sources, held_labels(label.removeprefix(own) for label in lacking)


def _policy(source: str, modules: Mapping[str, bytes] | None) -> api.PolicyFiles:
    if source is None:
        # A peer of the first release would read it as the empty policy, which admits everything.
        raise InvalidInput("a policy must be text, not None")
    if not isinstance(modules or {}, Mapping) or not all(
        isinstance(name, str) and isinstance(data, bytes) for name, data in (modules or {}).items()
    ):
        raise InvalidInput("modules must map names to bytes")
    return api.PolicyFiles(source=text_of("a policy", source), modules=modules or {})

"""What a bundle must hold besides the nodes that were asked for, or the verifier will miss it.

`disclose`, `fetch` and `narrow` all ask here. It brings as little as does the job: a node comes as
a header unless its fields are an input, and of a policy only the tables that apply.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Protocol

from fednode.admission.case import PREDICATE_FIELD, Folds
from fednode.admission.missing_inputs import Needs, Unavailable
from fednode.admission.partial_replay import tables_needed
from fednode.admission.policy_fields import SELECTORS, PolicyFields
from fednode.admission.replay import CitedFacts, PolicyCache, replay
from fednode.errors import FednodeError
from fednode.graph import kinds
from fednode.graph.body import only
from fednode.graph.header import Header
from fednode.graph.refs import Ref
from fednode.proof.trusted_core.expectations import relied_on
from fednode.v1 import node_pb2 as pb


class BundleSource(Protocol):
    """What the bundle is made from: a store, or a larger bundle."""

    def header(self, ref: Ref) -> Header | None: ...

    def is_shown(self, ref: Ref) -> bool: ...

    def may_bring(self, header: Header) -> bool: ...

    def may_open(self, header: Header) -> bool:
        """Whether a node that is only cited comes with the fields that a shown one would."""

    def leaving(self, ref: Ref) -> pb.Body | None:
        """The most of its body that may leave, were it shown."""


class Owed:
    """Call `bring` for each shown node, then `bring_approvals`, and then `open_rules`."""

    def __init__(self, holder: BundleSource) -> None:
        self.brought: dict[Ref, Header] = {}
        self.out_of_reach: set[Ref] = set()
        # The partitions that decided something here, and so owe the list of their policies.
        self.deciders: set[str] = set()
        # For each policy that judged something, the fields that are needed. None means all.
        self.policies: dict[Ref, set[str] | None] = {}
        self._holder = holder
        self._judging_shown: set[Ref] = set()
        # Those brought with the chosen fields, and those brought with only their rules.
        self._with_fields: set[Ref] = set()
        self._with_rules: set[Ref] = set()
        # A refusal and its retry have one body, so to open either is to open both.
        self._open_bodies: set[bytes] = set()
        self._retries: list[tuple[Header, bool]] = []

    def bring(self, header: Header, *, in_whole_run: bool) -> None:
        if header.core.kind == kinds.REFUSAL:
            self._open_bodies.add(header.core.body)
        if in_whole_run:
            for ref in header.parents:
                if ref.partition == header.ref.partition:
                    self._add(ref)
        else:
            self._note_retry(header, in_front=True)
        self._note_policy(header)
        self._judging_shown.add(header.local(header.judged.decision.policy))
        self._bring_cited(header, may_open=True)
        self._bring_settings(header)

    def bring_approvals(self) -> None:
        """And what is cited by each node that was brought with an open field."""
        self._bring_needed_approvals()
        while self._bring_for_opened():
            self._bring_needed_approvals()

    def _bring_for_opened(self) -> bool:
        """As headers, so that it ends. Returns whether there was such a node."""
        retries = (header for header, _ in self._retries)
        bodies = {
            one.core.body for one in (*retries, *self.brought.values()) if self._has_fields(one)
        }
        opened = [
            header
            for ref, header in self.brought.items()
            if header.core.body in bodies
            and header.judged.HasField("decision")
            and ref not in self._with_rules
            and (body := self._holder.leaving(ref)) is not None
            and any(not one.commitment for one in body.fields)
        ]
        for header in opened:
            self._with_rules.add(header.ref)
            for ref in relied_on(header):
                self._add(ref)
        return bool(opened)

    def _bring_needed_approvals(self) -> None:
        """Only for a step that its rules would otherwise be seen to refuse."""
        view = _View(self._shown_header, self.body)
        policies: PolicyCache = {}
        for header, in_front in self._retries:
            lacks = replay(header, view, policies).lacks
            # A verifier may come to know a sum, and would then ask for the approval.
            is_needed = header.core.decision.tallies and lacks
            if not is_needed and all(lack.needs is not Needs.APPROVAL for lack in lacks):
                continue
            if self._has_fields(header):
                self._open_bodies.add(header.core.body)
            for approval in self._approvals_of(header):
                for ref in (approval.ref, approval.parents[0]):
                    if (added := self._add(ref) or self.brought.get(ref)) and in_front:
                        self._with_rules.add(ref)
                        self._bring_cited(added, may_open=False)

    def open_rules(self, shown: Iterable[Header]) -> None:
        view = _View(self._holder.header, self._with_selectors_only)
        policies: PolicyCache = {}
        # What judged a node that comes as a bare header stays home.
        brought = [
            one
            for one in self.brought.values()
            if self._has_fields(one) or one.ref in self._with_rules
        ]
        judging = self._judging_shown | {one.local(one.judged.decision.policy) for one in brought}
        parts = {
            ref: PolicyFields(self._holder.leaving(ref)) for ref in self.policies if ref in judging
        }
        closed = {ref: fields.table_fields() for ref, fields in parts.items()}
        self.policies = {ref: {SELECTORS} if one.has_parts else None for ref, one in parts.items()}
        for group in (brought, shown):
            for header in group:
                if not any(closed.values()):
                    return
                policy = header.local(header.judged.decision.policy)
                if not closed.get(policy) or (needed := self.policies[policy]) is None:
                    continue
                with suppress(FednodeError, Unavailable):
                    facts = CitedFacts(header, view, policies)
                    for name in closed[policy] & {*tables_needed(facts.case(), facts.policy()[1])}:
                        closed[policy].remove(name)
                        needed |= parts[policy].fields_with(name)

    def opens(self, header: Header) -> Callable[[str], bool] | None:
        """Which fields may leave, of a node that is no policy. None if not even their names."""
        if self._has_fields(header):
            return lambda _: True
        if header.ref in self._with_rules:
            if header.core.kind == kinds.BINDING:
                return lambda _: True
            if header.judged.predicate:
                return lambda name: name == PREDICATE_FIELD
        return None

    def body(self, ref: Ref) -> pb.Body | None:
        header = self._holder.header(ref)
        if header is None:
            return None
        if header.core.kind == kinds.POLICY:
            return self._holder.leaving(ref)
        opens = self.opens(header)
        body = None if opens is None else self._holder.leaving(ref)
        return None if opens is None or body is None else only(body, ref, opens)

    def _has_fields(self, header: Header) -> bool:
        ref = header.ref
        is_input = ref in self._with_fields or header.core.body in self._open_bodies
        return self._holder.is_shown(ref) or (is_input and ref in self.brought)

    def _add(self, ref: Ref) -> Header | None:
        """Returns the node if it was brought just now."""
        if ref in self.brought or self._holder.is_shown(ref):
            return None
        header = self._holder.header(ref)
        if header is None or not self._holder.may_bring(header):
            self.out_of_reach.add(ref)
            return None
        self.brought[ref] = header
        self._note_policy(header)
        self._note_retry(header, in_front=False)
        return header

    def _bring_cited(self, header: Header, *, may_open: bool) -> None:
        for ref in relied_on(header):
            self._add(ref)
            if (cited := self.brought.get(ref)) is not None:
                if cited.core.kind == kinds.BINDING:
                    self._with_rules.add(ref)
                elif may_open and self._holder.may_open(cited):
                    self._with_fields.add(ref)

    def _bring_settings(self, header: Header) -> None:
        """So that a gap can name the operator. Any other earlier sum is another step's business."""
        for tally in header.judged.decision.tallies[:]:
            cited = self._holder.header(header.local(tally.previous)) if tally.previous else None
            if cited and cited.core.kind == kinds.TOTAL and self._holder.may_bring(cited):
                self._add(cited.ref)

    def _note_policy(self, header: Header) -> None:
        core = header.judged
        if not core.HasField("decision"):
            return
        self.deciders.add(core.partition)
        if core.decision.policy:
            self.policies.setdefault(header.local(core.decision.policy))

    def _note_retry(self, header: Header, *, in_front: bool) -> None:
        """`in_front` is false for a node that is only brought, whose own past is not owed."""
        if header.core.kind in kinds.STEPS and any(
            not self._holder.is_shown(approval.parents[0])
            or not self._holder.is_shown(approval.ref)
            for approval in self._approvals_of(header)
        ):
            self._retries.append((header, in_front))

    def _approvals_of(self, header: Header) -> list[Header]:
        parents = map(self._holder.header, header.parents)
        return [
            parent
            for parent in parents
            if parent is not None
            and parent.core.kind == kinds.APPROVAL
            and parent.core.lineage == header.core.lineage
        ]

    def _shown_header(self, ref: Ref) -> Header | None:
        there = ref in self.brought or ref in self.policies or self._holder.is_shown(ref)
        return self._holder.header(ref) if there else None

    def _with_selectors_only(self, ref: Ref) -> pb.Body | None:
        body = self.body(ref)
        return (
            only(body, ref, SELECTORS.__eq__) if body is not None and ref in self.policies else body
        )


@dataclass
class _View:
    """The bundle as a second evaluation will see it. A bound run is not folded for this."""

    header: Callable[[Ref], Header | None]
    body: Callable[[Ref], pb.Body | None]
    folds: Folds = field(default_factory=dict)

    def in_run(self, node: Header, seq: int) -> Header | None:
        return None

    def sum_of(self, node: Header, name: str) -> Decimal | None:
        """What is owed must not depend on a sum, which a merged bundle may show or add up."""
        return None

    def precedes(self, earlier: Ref, later: Ref) -> bool:
        return True

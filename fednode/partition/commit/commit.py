"""The commit path, inside the writer: resolve parents, admit or refuse, append."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from fednode.admission.case import Case, builtin
from fednode.admission.decide import Ruling, decide, refusal_core
from fednode.admission.first_parent import answers, reply_among
from fednode.admission.missing_inputs import Unavailable
from fednode.admission.policy import EMPTY_POLICY
from fednode.errors import (
    ApprovalOutdated,
    Erased,
    InvalidInput,
    KeyConflict,
    LimitExceeded,
    NotApproved,
    UnresolvedParent,
)
from fednode.graph import kinds
from fednode.graph.body import holds_values, salt_fields
from fednode.graph.commitments import body_commitment
from fednode.graph.envelope import seal
from fednode.graph.hashing import algorithm_of
from fednode.graph.header import Header
from fednode.graph.kinds import ABSENT
from fednode.graph.names import qualify
from fednode.graph.refs import Ref
from fednode.graph.validate import version_for
from fednode.partition.approvals import waiting
from fednode.partition.approvals.answers import check_answer
from fednode.partition.approvals.standing import RefusalStanding, standing_of
from fednode.partition.auth.caller import Caller
from fednode.partition.commit import (
    bound_runs,
    envelope_overflow,
    labels_from_policy,
    placing,
    run_labels,
)
from fednode.partition.commit.constraints import check_constraints
from fednode.partition.commit.derive import place
from fednode.partition.commit.draft import DraftNode
from fednode.partition.commit.indexing import leave_marks
from fednode.partition.commit.proposal_records import OutcomeRecord
from fednode.partition.commit.result_labels import settle_labels
from fednode.partition.commit.retries import (
    approval_for,
    attach_approvals,
    check_not_revived,
    check_policy_is_new,
    overtake,
    refusal_retried,
    still_open,
)
from fednode.partition.commit.running_totals import commit_sums
from fednode.partition.commit.stored_facts import Policies, StoredFacts, without_rules
from fednode.partition.handover import check_not_handed_over
from fednode.partition.label_index import note_labels, sources
from fednode.partition.query import may_cite
from fednode.partition.restore.lost_history import check_not_across_gap
from fednode.store.tables.foreign import ForeignNode
from fednode.store.tables.nodes import NodeEntry
from fednode.store.transaction import Transaction
from fednode.v1 import node_pb2 as pb

# What a client will take. It is checked here, while nothing is stored yet.
MAX_ANSWER_BYTES = 144 * 2**20
# More than a receipt needs for its id, index and verdict.
_RECEIPT_BYTES = 192


class Receipt(NamedTuple):
    entry: NodeEntry
    replayed: bool = False
    detail: str = ""


@dataclass
class Committer:
    """For one request. No proposal makes a policy, a handover or a gap, so those are read once."""

    transaction: Transaction
    policies: Policies
    caller: Caller
    # Foreign parents, fetched and checked before the writer was taken.
    evidence: Mapping[Ref, ForeignNode]
    clock: Callable[[], int]
    random: Callable[[int], bytes]
    answer_bytes: int = 0

    def __post_init__(self) -> None:
        self._policy = self.policies.current(self.transaction)
        self._recall = partial(bound_runs.recall_from, self.transaction)
        self._checked: set[tuple[str, bool]] = set()

    def commit(self, draft: DraftNode) -> Receipt:
        is_placed = draft.peer_places and draft.core.kind in placing.KINDS
        receipt = self._place(draft) if is_placed else self._commit(draft)
        header = receipt.entry.header
        # The receipt of a refusal repeats its rules and reasons.
        copies = 2 if header.core.kind == kinds.REFUSAL else 1
        self.answer_bytes += copies * len(header.raw) + len(receipt.detail.encode())
        self.answer_bytes += len(header.ref.partition) + _RECEIPT_BYTES
        if self.answer_bytes > MAX_ANSWER_BYTES:
            raise LimitExceeded(
                f"the headers of one request's nodes take at most {MAX_ANSWER_BYTES >> 20} MiB"
            )
        return receipt

    def _place(self, draft: DraftNode) -> Receipt:
        transaction, now = self.transaction, self.clock()

        def standing(refusal: NodeEntry) -> RefusalStanding:
            return standing_of(transaction, refusal, self.policies.for_approvals(transaction), now)

        last = None
        if resend := placing.on_record(transaction, draft):
            receipt = self._commit(resend)
            last = receipt.entry
            is_refusal = last.header.core.kind == kinds.REFUSAL
            if not is_refusal or not (key := placing.key_after(resend, last, standing(last))):
                return receipt
            draft.key = key
        asked = [
            placing.EarlierRefusal(one, standing(one))
            for one in placing.refusals_of(transaction, draft, last)
        ]
        draft.repeats = tuple(one.refusal.header.ref for one in asked)
        if retry := placing.retry_for(transaction, draft, asked):
            with suppress(ApprovalOutdated, NotApproved):
                return self._commit(retry, asked)
        if placing.follows_run(draft):
            draft.edges = placing.loose_ends(transaction, draft.core.lineage)
        return self._commit(draft, asked)

    def _commit(self, draft: DraftNode, asked: Sequence[placing.EarlierRefusal] = ()) -> Receipt:
        transaction, core = self.transaction, draft.core
        lineage, kind = core.lineage, core.kind
        is_judged = kind in kinds.STEPS and not core.observed
        if (place_of := (lineage, kind in kinds.STEPS)) not in self._checked:
            check_not_handed_over(transaction, lineage)
            if kind in kinds.STEPS:
                check_not_across_gap(transaction, lineage)
            self._checked.add(place_of)
        earlier = transaction.by_key(lineage, draft.key) if draft.key else None
        if earlier is None:
            core.seq, core.time = transaction.next_seq(lineage), self.clock()
        else:
            core.seq, core.time = earlier.header.core.seq, earlier.header.core.time
        parents = self._link_parents(draft, earlier)
        facts = StoredFacts(transaction, self._policy, lineage, parents)
        refusal = refusal_retried(transaction, draft, parents)
        if refusal is not None:
            self._make_retry(draft, parents, refusal, earlier)
        models = [*filter(None, (refusal, earlier))]
        if draft.run_labels is None and is_judged:
            draft.run_labels = labels_from_policy.are_in_use(transaction, models)
        if models:
            self._repeat_labels(draft, parents, refusal, earlier)
        if isinstance(draft.record, OutcomeRecord) and parents:
            is_stateless = draft.record.resolved or draft.peer_places
            settle_labels(transaction, core, parents[0], is_stateless=is_stateless)
        if envelope_overflow.must_fit(core, parents):
            envelope_overflow.fit(transaction, core, parents)
        headers = [parent.header for parent in parents]
        proposed_at = core.time if refusal is None else refusal.header.core.time
        place(core, draft.record, headers, facts.header, proposed_at)
        if kind == kinds.OUTCOME:
            self._take_reply_fields(draft, parents)
        if earlier is not None:
            self._check_same(draft, earlier)
            return Receipt(earlier, replayed=True)
        check_constraints(transaction, core, parents, self.caller)
        if kind in (kinds.APPROVAL, kinds.DENIAL):
            check_answer(core, headers[0], self._standing(core, parents[0]), self.caller)
        if kind in bound_runs.UNJUDGED:
            bound_runs.keep_up(transaction, core, facts, self.policies.folds)
        if not is_judged:
            envelope_overflow.pass_on_loss(transaction, core, parents)
            core.version = version_for(core)
            return Receipt(self._append(draft, seal(core, headers), parents))
        carriers = sources(transaction, lineage) if draft.run_labels else []
        envelope_overflow.check_no_label_lost(transaction, core, [*parents, *carriers])
        if carriers and refusal is None and kind != kinds.APPROVAL:
            run_labels.add_labels(transaction, core, parents, carriers)
            headers = [parent.header for parent in parents]
        case = Case(
            core,
            headers,
            draft.body,
            facts,
            compile=self.policies.compile,
            folds=self.policies.folds,
            recall=self._recall,
        )
        return self._admit(draft, parents, case, asked)

    def _append(
        self,
        draft: DraftNode,
        header: Header,
        parents: Sequence[NodeEntry],
        sums: Sequence[pb.Field] = (),
    ) -> NodeEntry:
        transaction = self.transaction
        entry = transaction.append(
            header, draft.body, parents, draft.key, draft.extent, draft.reach
        )
        if sums:
            transaction.add_sums(entry.position, sums)
        leave_marks(transaction, entry, parents)
        note_labels(transaction, entry, parents)
        return entry

    def _repeat_labels(
        self,
        draft: DraftNode,
        parents: list[NodeEntry],
        refusal: NodeEntry | None,
        earlier: NodeEntry | None,
    ) -> None:
        """A retry or a resend is given what its model was."""
        for model in filter(None, (refusal, earlier)):
            labels_from_policy.repeat(self.transaction, draft.core, model.header)
        if draft.run_labels and refusal is not None:
            run_labels.repeat_refused(self.transaction, draft.core, parents, refusal, earlier)
        elif draft.run_labels and earlier is not None:
            run_labels.repeat_additions(self.transaction, draft.core, parents, earlier)

    def _standing(self, core: pb.Core, refusal: NodeEntry) -> RefusalStanding:
        # No terms have a say in a denial.
        is_denial = core.kind == kinds.DENIAL
        policy = EMPTY_POLICY if is_denial else self.policies.for_approvals(self.transaction)
        return standing_of(self.transaction, refusal, policy, core.time)

    def _make_retry(
        self,
        draft: DraftNode,
        parents: list[NodeEntry],
        refusal: NodeEntry,
        earlier: NodeEntry | None,
    ) -> None:
        transaction = self.transaction
        draft.body, draft.core.body = transaction.nodes.body(refusal), refusal.header.core.body
        draft.extent = transaction.extents.of(refusal.position)
        standing = self._standing(draft.core, refusal)
        attach_approvals(draft, parents, standing, earlier)
        if earlier is None:
            if standing.is_overtaken:
                raise NotApproved(f"the step of {refusal.header.ref} has since been admitted")
            check_not_revived(draft, parents, standing, self._policy[1])

    def _admit(
        self,
        draft: DraftNode,
        parents: Sequence[NodeEntry],
        case: Case,
        asked: Sequence[placing.EarlierRefusal],
    ) -> Receipt:
        core, (policy_id, policy) = case.core, self._policy
        if core.kind == kinds.MUTATION and not core.mutation.policy:
            core.mutation.policy = policy_id
        if draft.only_if_admitted:
            check_policy_is_new(self.transaction, draft, policy_id)
        if policy.labels:
            labels_from_policy.add(case, is_retry=bool(draft.retry_of))
        try:
            ruling = decide(case)
        except Unavailable as missing:
            ruling = self._undecided(case, parents, missing)
        if ruling.failures and draft.only_if_admitted:
            raise NotApproved("the policy in force refuses this step too")
        if asked and (earlier := placing.refusal_that_holds(asked, case, ruling)):
            return Receipt(earlier, replayed=True, detail=ruling.detail)
        if case.fold is not None:
            bound_runs.keep(self.transaction, case.fold)
        core.decision.CopyFrom(ruling.decision)
        sums: Sequence[pb.Field] = ()
        if ruling.amounts:
            sums = commit_sums(
                self.transaction, core, ruling.amounts, self.random, is_admitted=not ruling.failures
            )
        core.version = version_for(core)
        if ruling.failures:
            refusal = pb.Refusal(failures=ruling.failures, approvable=ruling.approvable)
            core = refusal_core(core, refusal, case.parents)
        entry = self._append(draft, seal(core, case.parents), parents, sums)
        if draft.repeats and not ruling.failures:
            for repeated in still_open(self.transaction, draft):
                overtake(self.transaction, repeated, entry)
        if policy.has_terms and core.kind == kinds.APPROVAL:
            waiting.review(self.transaction, parents[0], policy, core.time)
        return Receipt(entry, detail=ruling.detail)

    def _undecided(self, case: Case, parents: Sequence[NodeEntry], missing: Unavailable) -> Ruling:
        """Refuses for want of an input, and still names the built-in rules that failed."""
        id, policy = self._policy
        facts = StoredFacts(
            self.transaction, (id, without_rules(policy)), case.core.lineage, parents
        )
        try:
            known = decide(replace(case, facts=facts, cited={}))
        except Unavailable:
            known = Ruling(pb.Decision(policy=id), [])
        failure = builtin("input", f"A rule cannot be evaluated: {missing}.")
        failure.cause = ABSENT
        return Ruling(known.decision, [*known.failures, failure])

    def _link_parents(self, draft: DraftNode, earlier: NodeEntry | None) -> list[NodeEntry]:
        core, lineage = draft.core, draft.core.lineage
        parents: dict[int, NodeEntry] = {}
        takes: dict[int, set[str]] = {}
        for edge in draft.edges:
            parent = self._parent(lineage, edge.target)
            parents.setdefault(parent.position, parent)
            if edge.takes:
                self._check_takes(parent, edge.takes)
                takes.setdefault(parent.position, set()).update(edge.takes)
        if draft.retry_of:
            approval = approval_for(self.transaction, draft, earlier, partial(self._standing, core))
            parents.setdefault(approval.position, approval)
        for position, parent in parents.items():
            ref = parent.header.ref
            link = core.parents.add(id=ref.id)
            if position in takes:
                link.takes.extend(sorted(takes[position]))
            if position < 0:
                link.partition = ref.partition
                self._check_labels_kept(parent.header, parents)
        return list(parents.values())

    def _parent(self, lineage: str, target: Ref | str) -> NodeEntry:
        if isinstance(target, str):
            entry = self.transaction.by_key(lineage, target)
            if entry is None:
                raise UnresolvedParent(
                    f"no earlier proposal in {lineage} has the key {target!r:.200}",
                    remedy="Name a parent by its whole ref, or by a key from the same lineage.",
                )
            return entry
        if target in self.evidence:
            self.transaction.foreign.keep(self.evidence[target])
        entry = self.transaction.find(target)
        # A child would carry what the token may not read into a run that it may.
        if entry is None or not may_cite(self.transaction, entry.header, self.caller):
            raise UnresolvedParent(f"{target.partition} has no node {target}")
        return entry

    def _check_takes(self, parent: NodeEntry, takes: Sequence[str]) -> None:
        body = self.transaction.body(parent, values=False)
        if body is not None and (absent := set(takes) - {field.name for field in body.fields}):
            raise InvalidInput(f"{parent.header.ref} has no field {min(absent)!r} to take")

    def _check_labels_kept(self, reply: Header, parents: Mapping[int, NodeEntry]) -> None:
        """A counterparty could drop our labels from its reply, to launder what we sent it."""
        own = self.transaction.partition
        if reply.under is None or reply.under.partition != own:
            return
        delegation = self.transaction.find(reply.under)
        if delegation is None or delegation.position in parents:
            return
        ours = {
            label
            for label in delegation.header.envelope.labels
            if label.startswith(qualify(own, ""))
        }
        if answers(reply, delegation.header) and not ours <= set(reply.envelope.labels):
            raise InvalidInput(
                f"{reply.ref} lacks labels that its delegation carried",
                remedy="Receive the reply, and name the delegation's outcome as the parent.",
            )

    def _take_reply_fields(self, draft: DraftNode, parents: Sequence[NodeEntry]) -> None:
        """A delegation's result is what its reply proves, whatever the agent says it heard."""
        reply = reply_among(parents[0].header, [parent.header for parent in parents[1:]])
        if reply is None:
            return
        message = self.transaction.body(next(one for one in parents if one.header is reply))
        if message is None or any(field.commitment for field in message.fields):
            raise Erased(f"a field of {reply.ref} was erased, so it cannot be received")
        if not draft.body.fields:
            algorithm = algorithm_of(draft.core.body)
            draft.body = salt_fields(message.fields, algorithm, self.random)
            draft.core.body = body_commitment(draft.body, algorithm)
        elif not holds_values(message, draft.body.fields):
            raise InvalidInput(f"the outcome's fields differ from those of its reply, {reply.ref}")

    def _check_same(self, draft: DraftNode, earlier: NodeEntry) -> None:
        stored, again = earlier.header.judged, draft.core
        again.version, again.body = stored.version, stored.body
        if stored.HasField("decision"):
            again.decision.CopyFrom(stored.decision)
        if again.kind == kinds.MUTATION and not again.mutation.policy:
            again.mutation.policy = stored.mutation.policy
        differing = [
            field.name
            for field in pb.Core.DESCRIPTOR.fields
            if again != stored and getattr(again, field.name) != getattr(stored, field.name)
        ]
        body = self.transaction.nodes.body(earlier)
        if not differing and any(field.commitment for field in body.fields):
            raise Erased(f"a field of {earlier.header.ref} was erased, so nothing can match it")
        if not holds_values(body, draft.body.fields):
            differing.append("fields")
        if differing:
            parts = ", ".join(differing)
            raise KeyConflict(
                f"the key {draft.key!r} in {again.lineage} belongs to {earlier.header.ref}, "
                f"which differs in: {parts}",
                cause=parts,
            )

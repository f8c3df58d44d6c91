"""One partition's writes. Safe to call from many threads, with no event loop."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from fednode.admission.engines.languages import Compile, compile_predicate
from fednode.admission.new_policies import parse_new_policy, vet
from fednode.admission.policy_fields import PolicyFields, policy_values
from fednode.admission.state import POLICY, REVOCATION
from fednode.errors import BadManifest, FednodeError, Lapsed, LimitExceeded, NotApproved, NotFound
from fednode.graph import kinds
from fednode.graph.body import holds_values
from fednode.graph.fields.values import Unparsed, check_proposed, encode_fields
from fednode.graph.hashing import Algorithm
from fednode.graph.names import own_lineage
from fednode.graph.proposal import MAX_PROPOSALS
from fednode.graph.refs import Ref
from fednode.graph.tallies import carried_over, totals_in_force
from fednode.partition.approvals.waiting import Expiries, begin_review
from fednode.partition.auth.caller import THE_OWNER, Caller
from fednode.partition.auth.credentials import TokensAndGrants
from fednode.partition.commit.commit import Committer, Receipt
from fednode.partition.commit.draft import Drafter, DraftNode
from fednode.partition.commit.stored_facts import Policies
from fednode.partition.erasure.exposing_sums import destroy_spent
from fednode.partition.events import Events
from fednode.partition.handover import hand_over
from fednode.partition.label_index import track_labels
from fednode.partition.restore.lost_history import NEEDS_POLICY, is_suspended
from fednode.partition.restore.unconfirmed import Hold
from fednode.partition.totals.settings import advice_on, waiting_totals
from fednode.partition.unknown_names import unseen_names
from fednode.partition.waiting_spans import SHUTS_SPANS_OUT, WaitingSpans
from fednode.store.store import Store
from fednode.store.tables.foreign import ForeignNode
from fednode.store.tables.nodes import NodeEntry
from fednode.store.transaction import Transaction
from fednode.trust.federation import Federation
from fednode.v1 import api_pb2 as api
from fednode.v1 import node_pb2 as pb

_REVOCABLE = (kinds.POLICY, kinds.GRANT)
# Their bodies stay in the database, however large, since later commits read them.
_READ_BY_RULES = (kinds.MUTATION, kinds.BINDING)

# Gives checked evidence for each of these foreign nodes, or raises.
Resolver = Callable[[set[Ref]], Mapping[Ref, ForeignNode]]
# In the place of `Store.write`, for a resolver that has something to store with that evidence.
Write = Callable[[Callable[[Transaction], list[Receipt]]], list[Receipt]]


def check_received(proposals: Sequence[api.Proposal], unparsed: Mapping[int, Unparsed]) -> None:
    """For proposals that another program encoded."""
    _check_count(proposals)
    for index, proposal in enumerate(proposals):
        try:
            check_proposed(proposal.fields[:], unparsed.get(index))
        except FednodeError as error:
            raise _naming(error, index, len(proposals)) from None


def _check_count(proposals: Sequence[api.Proposal]) -> None:
    if len(proposals) > MAX_PROPOSALS:
        raise LimitExceeded(f"one request has at most {MAX_PROPOSALS:,} proposals")


class Partition:
    def __init__(
        self,
        prefix: str,
        algorithm: Algorithm,
        store: Store,
        federation: Federation,
        clock: Callable[[], int],
        random: Callable[[int], bytes],
        compile: Compile = compile_predicate,
        check: Compile | None = None,
    ) -> None:
        """`check` compiles a new policy, and may raise where `compile` would put that off."""
        self.prefix = prefix
        self.store = store
        self.events = Events(algorithm, clock, random)
        self.hold = Hold(prefix, store, self.events)
        self.access = TokensAndGrants(prefix, store, self.events, self.hold)
        self._policies = Policies(compile)
        self._check = check or compile
        self.expiries = Expiries(store, self._policies.for_approvals)
        self.join(federation)
        track_labels(store)

    @property
    def federation(self) -> Federation:
        return self._drafter.federation

    def join(self, federation: Federation) -> None:
        entry = federation.entry(self.prefix)
        if entry is None:
            raise BadManifest(f"the manifest has no partition {self.prefix}")
        self.entry = entry
        self._drafter = Drafter(self.prefix, self.events.algorithm, federation, self.events.random)

    def draft(
        self, proposals: Sequence[api.Proposal], caller: Caller
    ) -> tuple[list[DraftNode], set[Ref]]:
        """With the foreign parents that they name."""
        _check_count(proposals)
        drafts: list[DraftNode] = []
        try:
            for proposal in proposals:
                drafts.append(self._drafter.draft(proposal, caller))
        except FednodeError as error:
            raise _naming(error, len(drafts), len(proposals)) from None
        return drafts, {
            edge.target
            for draft in drafts
            for edge in draft.edges
            if isinstance(edge.target, Ref) and edge.target.partition != self.prefix
        }

    def commit(
        self,
        proposals: Sequence[api.Proposal],
        caller: Caller,
        resolve: Resolver,
        write: Write | None = None,
    ) -> list[Receipt]:
        """Commits every proposal, as itself or as a refusal, or raises and stores nothing."""
        drafts, foreign = self.draft(proposals, caller)
        # A slow peer must never hold the writer.
        evidence = resolve(foreign) if foreign else {}

        def commit_all(transaction: Transaction) -> list[Receipt]:
            events = self.events
            committer = Committer(
                transaction, self._policies, caller, evidence, events.clock, events.random
            )
            receipts: list[Receipt] = []
            try:
                for draft in drafts:
                    if draft.core.kind in SHUTS_SPANS_OUT:
                        self.waiting_spans(transaction).make_way_for(draft.core)
                    receipts.append(committer.commit(draft))
            except FednodeError as error:
                raise _naming(error, len(receipts), len(drafts)) from None
            if self._policies.current(transaction)[1].has_terms:
                self.expiries.keep_up(transaction, events.clock())
            if is_suspended(transaction):
                return [_while_suspended(transaction, receipt) for receipt in receipts]
            return receipts

        bodies = self.store.bodies
        large = [
            one
            for one in drafts
            if self.store.needs_object(one.core.lineage, one.reach, one.body)
            and one.core.kind not in _READ_BY_RULES
        ]
        write = write if write and evidence else self.store.write
        try:
            if not large:
                return write(commit_all)
            if evidence:
                # An upload may be slow, and what the resolver has seen must not wait for it.
                write(lambda _: [])
            with bodies.uploaded({draft.core.body: draft.body for draft in large}) as extents:
                for draft in large:
                    draft.extent = extents[draft.core.body]
                return write(commit_all)
        except NotApproved:
            # It stored nothing, and so no sign of an expiry that it met.
            self.expiries.catch_up(self.events.clock())
            raise

    def waiting_spans(self, transaction: Transaction) -> WaitingSpans:
        may_join = not self.store.is_erasing
        return WaitingSpans(transaction, self._drafter, self.events, self._policies, may_join)

    def vet_policy(self, source: str, caller: Caller) -> list[str]:
        """Raises for a new policy that would fail open, and warns of names that may be wrong."""
        return unseen_names(vet(source), self.store, self.prefix, self.federation, caller)

    def set_policy(
        self, source: str, modules: Mapping[str, bytes], actor: str
    ) -> tuple[NodeEntry, list[str]]:
        """With warnings. Setting the policy in force changes nothing."""
        outline = parse_new_policy(source, modules, self._check).outline()
        warnings = self.vet_policy(source, THE_OWNER)
        values = policy_values(source, modules)
        fields = encode_fields(values)
        stored = PolicyFields(pb.Body(fields=fields)).compiled(self._check)

        def make_current(transaction: Transaction) -> NodeEntry:
            entry = transaction.marked(POLICY)
            if (
                entry is not None
                and holds_values(transaction.nodes.body(entry), fields)
                and not transaction.marked(REVOCATION, entry.header.ref.id.hex())
            ):
                return entry
            core = pb.Core(kind=kinds.POLICY, actor=actor, policy=outline)
            if outline is not None and outline.totals and entry is not None:
                before = totals_in_force(entry.header.core, entry.header.ref.id)
                del core.policy.totals[:]
                core.policy.totals.extend(carried_over(outline.totals, before))
            new = self.events.append(transaction, core, values)
            begin_review(transaction, stored, new.header.core.time)
            return new

        current = self.store.write(make_current)
        self.hold.review_policy()
        self.expiries.catch_up(self.events.clock())
        return current, [*warnings, *self.totals_advice()]

    def totals_advice(self) -> list[str]:
        """A sentence for each total that waits for an operator."""
        with self.store.reading() as tables:
            return list(map(advice_on, waiting_totals(tables, self.events.clock())))

    def destroy_spent_sums(self, *, waits: bool = True) -> None:
        """Those that were kept through an erasure, once their window is over."""
        destroy_spent(self.store, self.events.clock(), waits=waits)

    def revoke(self, ref: Ref, kind: str, actor: str) -> NodeEntry:
        """Revoking again changes nothing."""

        def append(transaction: Transaction) -> NodeEntry:
            subject = transaction.find(ref) if ref.partition == self.prefix else None
            if subject is None or subject.header.core.kind != kind or kind not in _REVOCABLE:
                raise NotFound(f"{self.prefix} has no {kind:.20} {ref}")
            if subject.header.core.lineage != own_lineage(self.prefix, kind):
                raise NotFound(
                    f"{ref} records a token, and is no auditor's grant",
                    remedy="End a token with `fednode token revoke ID`.",
                )
            core = pb.Core(kind=kinds.REVOCATION, actor=actor)
            earlier = transaction.marked(REVOCATION, ref.id.hex())
            return earlier or self.events.append(transaction, core, about=subject)

        return self.store.write(append)

    def hand_over(self, prefix: str, actor: str) -> NodeEntry:
        return self.store.write(
            lambda transaction: hand_over(transaction, self.events, self.federation, prefix, actor)
        )

    def ends_in_census(self, size: int) -> bool:
        with self.store.reading() as tables:
            return size > 0 and tables.nodes.at(size - 1).header.core.kind == kinds.CENSUS

    def current_policy(self) -> NodeEntry | None:
        with self.store.reading() as tables:
            return tables.nodes.marked(POLICY)


def _while_suspended(transaction: Transaction, receipt: Receipt) -> Receipt:
    position, header = receipt.entry
    if header.core.kind == kinds.REFUSAL and not receipt.replayed:
        return receipt._replace(detail=NEEDS_POLICY)
    # It would run again under its old admission.
    if header.core.idempotent and not transaction.nodes.about(position, kinds.OUTCOME):
        raise Lapsed(f"{header.ref} cannot run again yet: {NEEDS_POLICY}")
    return receipt


def _naming(error: FednodeError, index: int, count: int) -> FednodeError:
    return error.in_proposal(index + 1) if count > 1 else error

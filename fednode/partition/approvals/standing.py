"""Where a refusal stands now. The commit path and every client ask here."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from sys import maxsize

from fednode.admission.builtin.quorum import Quorum, failed_rules, terms_read_fields
from fednode.admission.missing_inputs import Unavailable
from fednode.admission.policy import ApprovalTerms, Policy
from fednode.admission.state import CLOSED, DENIED, SPENT, retry_by
from fednode.errors import InvalidInput
from fednode.graph import kinds
from fednode.graph.header import Header
from fednode.graph.validate import MAX_TIME
from fednode.partition.query import held
from fednode.rpc.api_values import RefusalState
from fednode.store.tables.backlog import OUTLIVED, OVERTAKEN
from fednode.store.tables.nodes import Filter, NodeEntry, candidates
from fednode.store.transaction import Tables

# So many of an approval's first children are searched for a retry.
_MOST_FOLLOWERS = 64


@dataclass(frozen=True)
class RefusalStanding:
    state: RefusalState
    # All that it has had, oldest first.
    approvals: list[NodeEntry]
    # Those that count in some failed rule, or that its retry used.
    counted: list[NodeEntry] = field(default_factory=list)
    # The retry, the denial, or the node that ended the run.
    ended_by: NodeEntry | None = None
    # The rest is for one that is waiting or approved. These are of the rule that lacks the most.
    given: int = 0
    needed: int = 0
    # When the next approval stops counting in some rule.
    expires: int | None = None
    terms: list[ApprovalTerms] = field(default_factory=list)
    quorum: Quorum | None = None
    # By each failed rule that lacks approvals, its terms and how many it has.
    unmet: dict[str, tuple[ApprovalTerms, int]] = field(default_factory=dict)

    @property
    def is_overtaken(self) -> bool:
        """Its step was admitted with none of its approvals."""
        return self.state == RefusalState.USED and not self.counted


def standing_of(tables: Tables, refusal: NodeEntry, policy: Policy, now: int) -> RefusalStanding:
    header = refusal.header
    if header.core.kind != kinds.REFUSAL or refusal.position < 0:
        raise InvalidInput(f"{header.ref} is not one of this partition's refusals")
    approvals = tables.nodes.about(refusal.position, kinds.APPROVAL)
    if ended := ending_of(tables, refusal, approvals):
        return ended
    given = [one.header for one in approvals]
    body = tables.nodes.body(refusal) if terms_read_fields(policy, header) else None
    quorum = Quorum(header, body, given, now, partial(_was_outlived, tables))
    by_rule = quorum.terms_in(policy)
    terms = list(by_rule.values())
    counts = [(one, _counted(quorum, one)) for one in terms]
    hardest, has = max(counts, key=lambda one: (one[0].count - len(one[1]), one[0].count))
    refs = {approval.ref for _, counted in counts for approval in counted}
    ends = (a.core.time + one.expires for one, counted in counts if one.expires for a in counted)
    return RefusalStanding(
        RefusalState.WAITING if len(has) < hardest.count else RefusalState.APPROVED,
        approvals,
        counted=[one for one in approvals if one.header.ref in refs],
        given=min(len(has), hardest.count),
        needed=hardest.count,
        expires=min((min(end, MAX_TIME) for end in ends), default=None),
        terms=terms,
        quorum=quorum,
        unmet={
            rule: (one, len(counted))
            for rule, (one, counted) in zip(by_rule, counts, strict=True)
            if len(counted) < one.count
        },
    )


def ending_of(
    tables: Tables, refusal: NodeEntry, approvals: list[NodeEntry]
) -> RefusalStanding | None:
    """If nothing can change it any more. No policy and no clock has a say in that."""
    header, nodes = refusal.header, tables.nodes
    if not header.core.refusal.approvable:
        return RefusalStanding(RefusalState.FINAL, approvals)
    if denial := nodes.marked(DENIED, header.ref.id.hex()):
        return RefusalStanding(RefusalState.DENIED, approvals, ended_by=denial)
    for approval in reversed(approvals):
        if retry := nodes.marked(SPENT, approval.header.ref.id.hex()):
            used = [one for one in approvals if one.header.ref in retry.header.parents]
            return RefusalStanding(RefusalState.USED, approvals, used, retry)
    if repeat := nodes.marked(OVERTAKEN, str(refusal.position)):
        return RefusalStanding(RefusalState.USED, approvals, ended_by=repeat)
    if end := nodes.marked(CLOSED, header.core.lineage):
        return RefusalStanding(RefusalState.CLOSED, approvals, ended_by=end)
    if nodes.children([refusal.position], maxsize, kinds.ERASURE):
        return RefusalStanding(RefusalState.ERASED, approvals)
    return None


def refused_retry(
    tables: Tables, refusal: NodeEntry, standing: RefusalStanding
) -> NodeEntry | None:
    """Such a retry spends no approval, so the standing does not tell of it."""
    if not standing.approvals or standing.state in (RefusalState.USED, RefusalState.DENIED):
        return None
    approval, first = (standing.counted or standing.approvals)[-1], refusal.header
    # While it lacks approvals, it is no news that the same rules fail again.
    known = frozenset() if standing.state == RefusalState.APPROVED else failed_rules(first)
    approvals = {one.header.ref: one.header for one in standing.approvals}
    followers = tables.nodes.children_after(approval.position, approval.position, _MOST_FOLLOWERS)
    for entry in map(tables.nodes.at, reversed(followers)):
        header = entry.header
        named = [approvals[ref] for ref in header.parents if ref in approvals]
        if failed_rules(header) - known and retry_by(header.judged, named, lambda _: first):
            return entry
    return None


def _counted(quorum: Quorum, terms: ApprovalTerms) -> list[Header]:
    try:
        return quorum.counted(terms)
    except Unavailable:
        return []


def _was_outlived(tables: Tables, approval: Header, length: int) -> bool:
    """The peer noted that it had expired, or a later node is dated after it did."""
    position = held(tables, approval.ref).position
    if tables.backlog.after(OUTLIVED, str(position), length - 1, 1):
        return True
    later = Filter(tables.nodes.size(), since=approval.core.time + length)
    found = map(tables.nodes.at, candidates(tables.session.all, later, position + 1))
    return any(later.passes(one.header.core) for one in found)

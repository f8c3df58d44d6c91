"""Judging the recorded steps again: as they were judged then, or under a draft policy.

It always uses this process's own engines, which is how a faulty evaluator is caught.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

from fednode.admission import replay
from fednode.admission.case import Case, Folds
from fednode.admission.decide import decide
from fednode.admission.missing_inputs import Unavailable
from fednode.admission.policy import EMPTY_POLICY, Policy
from fednode.admission.state import (
    BINDING,
    CLOSED,
    POLICY,
    REVOCATION,
    STATE,
    Current,
    slot_cited,
)
from fednode.errors import NotFound
from fednode.graph import kinds
from fednode.graph.header import Header
from fednode.graph.refs import Ref
from fednode.graph.tallies import read_sum
from fednode.partition.query import held
from fednode.partition.rejudging.draft_labels import DraftLabels
from fednode.partition.rejudging.sums import DraftSums, tally_fault
from fednode.store.store import Store
from fednode.store.tables.nodes import Filter, chunks
from fednode.store.transaction import Tables
from fednode.v1 import api_pb2 as api
from fednode.v1 import node_pb2 as pb

_PARTITION_WIDE = (kinds.POLICY, kinds.REVOCATION, kinds.MUTATION)
_ADMITTED, _WARNED, _REFUSED = "admitted", "warned", "refused"


def review(
    store: Store, lineage: str, draft: Policy | None, reach: str = ""
) -> Iterator[api.ReviewResponse]:
    """Pages of the decisions that come out differently, or that cannot be made again.

    A draft counts and labels the steps under `reach`, which is all that the caller may read.
    """
    policies: replay.PolicyCache = {}
    size = store.size
    with store.reading() as tables:
        positions = set(tables.nodes.matching(Filter(size, lineage=lineage)))
        if lineage and not positions:
            # A misspelt lineage must not pass for a clean one.
            raise NotFound(f"{tables.partition} has no node under {lineage}")
        if lineage != reach and draft is not None and (draft.totals or draft.labels):
            positions.update(tables.nodes.matching(Filter(size, lineage=reach)))
        for kind in _PARTITION_WIDE if lineage else ():
            positions.update(tables.nodes.matching(Filter(size, kind=kind)))
    wanted, readable = Filter(size, lineage=lineage), Filter(size, lineage=reach)
    current = Current()
    folds: Folds = {}
    trial = _Trial(draft or EMPTY_POLICY, DraftLabels(), DraftSums(draft.totals if draft else {}))
    for chunk in chunks(sorted(positions)):
        with store.reading() as tables:
            page = api.ReviewResponse()
            for _, header in tables.nodes.entries(chunk):
                past, found = _Past(tables, current, header, folds, trial), None
                is_wanted = header.judged.HasField("decision") and wanted.passes(header.core)
                if draft is not None and readable.passes(header.core):
                    found = _try_draft(past)
                elif is_wanted:
                    found = _replay(past, policies, is_whole=not lineage)
                page.decisions += is_wanted
                if found and is_wanted:
                    found.header = header.raw
                    page.nodes.append(found)
                current.add(header, header.parents, past.recorded)
        yield page


class _Trial(NamedTuple):
    """A draft, and what it has made of the log so far."""

    policy: Policy
    labels: DraftLabels
    sums: DraftSums


@dataclass
class _Past:
    """The partition just before one node. It is both admission's facts and replay's inputs."""

    tables: Tables
    current: Current
    node: Header
    folds: Folds
    trial: _Trial

    def case(self, core: pb.Core) -> Case:
        parents = [self.header(ref) for ref in self.node.parents]
        return Case(core, parents, self.body(self.node.ref), self, folds=self.folds)

    def to_cite(self, role: str, name: str) -> bytes:
        lineage, policy = self.node.core.lineage, self.current.id_of(POLICY)
        return self.current.id_of(*slot_cited(role, name, lineage, policy))

    def policy(self) -> tuple[bytes, Policy]:
        # A draft has no id. A mutation needs some policy to name, so the node lends its own.
        return self.node.judged.decision.policy or self.node.ref.id, self.trial.policy

    def lookup(self, role: str, name: str) -> Header | None:
        id = b"" if role == REVOCATION else self.to_cite(role, name)
        return self.header(self.node.local(id)) if id else None

    def state_names(self) -> Iterable[str]:
        return self.current.names(STATE)

    def run_node(self, seq: int) -> Header:
        return self.in_run(self.node, seq)

    def in_run(self, node: Header, seq: int) -> Header:
        return self.tables.nodes.by_seq(node.core.lineage, seq).header

    def siblings(self) -> int:
        return self.node.judged.decision.siblings

    def header(self, ref: Ref) -> Header:
        return self.trial.labels.applied(self.recorded(ref))

    def recorded(self, ref: Ref) -> Header:
        return held(self.tables, ref).header

    def body(self, ref: Ref) -> pb.Body:
        return self.tables.nodes.body(held(self.tables, ref))

    def sum_of(self, node: Header, name: str) -> Decimal | None:
        opening = self.tables.sums.of(held(self.tables, node.ref).position).get(name)
        return None if opening is None else read_sum(opening)

    def tally(self, core: pb.Core, name: str) -> pb.Tally:
        return pb.Tally(total=pb.Total(name=name))

    def sum(self, core: pb.Core, name: str, amount: Callable[[], Decimal]) -> Decimal:
        return self.trial.sums.sum(core, name, amount)

    def precedes(self, earlier: Ref, later: Ref) -> bool:
        return held(self.tables, earlier).position < held(self.tables, later).position


def _replay(past: _Past, policies: replay.PolicyCache, *, is_whole: bool) -> api.Rejudged | None:
    again = replay.replay(past.node, past, policies)
    if again.result != replay.DIFFERS and (stale := _stale_citation(past, again)):
        return api.Rejudged(result=replay.DIFFERS, why=f"it ignores the {stale} of its time")
    if again.result != replay.DIFFERS and past.node.judged.decision.tallies:
        case = replay.CitedFacts(past.node, past, policies).case()
        if fault := tally_fault(past.tables, past.node, case, past.current if is_whole else None):
            return api.Rejudged(result=replay.DIFFERS, why=fault)
    return None if again.result == replay.SAME else api.Rejudged(result=again.result, why=again.why)


def _stale_citation(past: _Past, again: replay.Replay) -> str:
    decision = past.node.judged.decision
    if decision.policy != past.current.id_of(POLICY):
        return "policy"
    unset = past.state_names() if again.read_all_state else again.unset_state
    read = dict.fromkeys([(STATE, name) for name in unset], b"")
    if past.node.core.kind != kinds.REFUSAL:
        read[BINDING, ""] = read[CLOSED, ""] = read[REVOCATION, ""] = b""
    read.update(((cite.role, cite.name), cite.id) for cite in decision.cites)
    stale = (
        f"{role} {name}".strip()
        for (role, name), id in read.items()
        if past.to_cite(role, name) != id
    )
    return next(stale, "")


def _try_draft(past: _Past) -> api.Rejudged | None:
    node, (_, labels, sums) = past.node, past.trial
    recorded, core = node.judged, pb.Core()
    if not recorded.HasField("decision"):
        labels.keep(node, recorded, [past.header(ref) for ref in node.parents])
        return None
    core.CopyFrom(recorded)
    if core.kind == kinds.MUTATION and core.mutation.policy == recorded.decision.policy:
        core.mutation.policy = past.policy()[0]
    case, then = past.case(core), recorded.decision.policy
    labels.give(node, case, past.recorded(node.local(then)).core.policy.labels if then else ())
    labels.keep(node, core, case.parents)
    has_run = node.core.kind != kinds.REFUSAL
    try:
        ruling = decide(case)
    except Unavailable as lack:
        if has_run:
            sums.add_unjudged(case)
        return api.Rejudged(result=replay.NOT_RECHECKED, why=str(lack))
    for tally in ruling.decision.tallies if has_run and not ruling.failures else ():
        if tally.counted:
            sums.add(core, tally.total.name, ruling.amounts[tally.total.name])
    was = _verdict(past.node.core.refusal.failures, recorded.decision)
    now = _verdict(ruling.failures, ruling.decision)
    if was == now:
        return None
    rules = [failure.rule for failure in ruling.failures] or ruling.decision.warnings
    why = " ".join(failure.reason for failure in ruling.failures)
    return api.Rejudged(result=replay.DIFFERS, was=was, now=now, rules=rules, why=why)


def _verdict(failures: Iterable[pb.Failure], decision: pb.Decision) -> str:
    return _REFUSED if list(failures) else _WARNED if decision.warnings else _ADMITTED

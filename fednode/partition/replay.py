"""Judging the recorded steps again: as they were judged then, or under a draft policy.

It always uses this process's own engines, which is how a faulty evaluator is caught.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal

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
from fednode.store.store import Store
from fednode.store.tables.nodes import Filter, chunks
from fednode.store.transaction import Tables
from fednode.v1 import api_pb2 as api
from fednode.v1 import node_pb2 as pb

_PARTITION_WIDE = (kinds.POLICY, kinds.REVOCATION, kinds.MUTATION)
_ADMITTED, _WARNED, _REFUSED = "admitted", "warned", "refused"


def review(store: Store, lineage: str, draft: Policy | None) -> Iterator[api.ReviewResponse]:
    """Pages of the decisions that come out differently, or that cannot be made again."""
    policies: replay.PolicyCache = {}

    def judge(past: _Past) -> api.Rejudged | None:
        return _replay(past, policies) if draft is None else _try_draft(past, draft)

    size = store.size
    with store.reading() as tables:
        positions = set(tables.nodes.matching(Filter(size, lineage=lineage)))
        if lineage and not positions:
            # A misspelt lineage must not pass for a clean one.
            raise NotFound(f"{tables.partition} has no node under {lineage}")
        for kind in _PARTITION_WIDE if lineage else ():
            positions.update(tables.nodes.matching(Filter(size, kind=kind)))
    wanted = Filter(size, lineage=lineage)
    current = Current()
    folds: Folds = {}
    for chunk in chunks(sorted(positions)):
        with store.reading() as tables:
            page = api.ReviewResponse()
            for _, header in tables.nodes.entries(chunk):
                _visit(_Past(tables, current, header, folds), wanted, judge, page)
        yield page


def _visit(
    past: _Past,
    wanted: Filter,
    judge: Callable[[_Past], api.Rejudged | None],
    page: api.ReviewResponse,
) -> None:
    header = past.node
    if header.judged.HasField("decision") and wanted.passes(header.core):
        page.decisions += 1
        if found := judge(past):
            found.header = header.raw
            page.nodes.append(found)
    past.current.add(header, header.parents, past.header)


@dataclass
class _Past:
    """The partition just before one node. It is both admission's facts and replay's inputs."""

    tables: Tables
    current: Current
    node: Header
    folds: Folds
    draft: Policy = EMPTY_POLICY

    def case(self, core: pb.Core) -> Case:
        parents = [self.header(ref) for ref in self.node.parents]
        return Case(core, parents, self.body(self.node.ref), self, folds=self.folds)

    def to_cite(self, role: str, name: str) -> bytes:
        lineage, policy = self.node.core.lineage, self.current.id_of(POLICY)
        return self.current.id_of(*slot_cited(role, name, lineage, policy))

    def policy(self) -> tuple[bytes, Policy]:
        # A draft has no id. A mutation needs some policy to name, so the node lends its own.
        return self.node.judged.decision.policy or self.node.ref.id, self.draft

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
        return held(self.tables, ref).header

    def body(self, ref: Ref) -> pb.Body:
        return self.tables.nodes.body(held(self.tables, ref))

    def sum_of(self, node: Header, name: str) -> Decimal | None:
        opening = self.tables.sums.of(held(self.tables, node.ref).position).get(name)
        return None if opening is None else read_sum(opening)

    def tally(self, core: pb.Core, name: str) -> pb.Tally:
        raise Unavailable("a draft's totals are not added up")

    def sum(self, core: pb.Core, name: str, amount: Callable[[], Decimal]) -> Decimal:
        raise Unavailable("a draft's totals are not added up")

    def precedes(self, earlier: Ref, later: Ref) -> bool:
        return held(self.tables, earlier).position < held(self.tables, later).position


def _replay(past: _Past, policies: replay.PolicyCache) -> api.Rejudged | None:
    again = replay.replay(past.node, past, policies)
    if again.result != replay.DIFFERS and (stale := _stale_citation(past, again)):
        return api.Rejudged(result=replay.DIFFERS, why=f"it ignores the {stale} of its time")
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


def _try_draft(past: _Past, draft: Policy) -> api.Rejudged | None:
    past.draft = draft
    recorded, core = past.node.judged, pb.Core()
    core.CopyFrom(recorded)
    if core.kind == kinds.MUTATION and core.mutation.policy == recorded.decision.policy:
        core.mutation.policy = past.policy()[0]
    try:
        ruling = decide(past.case(core))
    except Unavailable as lack:
        return api.Rejudged(result=replay.NOT_RECHECKED, why=str(lack))
    was = _verdict(past.node.core.refusal.failures, recorded.decision)
    now = _verdict(ruling.failures, ruling.decision)
    if was == now:
        return None
    rules = [failure.rule for failure in ruling.failures] or ruling.decision.warnings
    why = " ".join(failure.reason for failure in ruling.failures)
    return api.Rejudged(result=replay.DIFFERS, was=was, now=now, rules=rules, why=why)


def _verdict(failures: Iterable[pb.Failure], decision: pb.Decision) -> str:
    return _REFUSED if list(failures) else _WARNED if decision.warnings else _ADMITTED

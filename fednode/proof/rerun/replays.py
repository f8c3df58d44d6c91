"""Makes a log's decisions again, a page at a time, here or in a worker.

Invariant: an excerpt answers as the whole bundle would, or not at all. What it cannot answer is
replayed from the whole.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from itertools import islice

from fednode.admission.case import Folds
from fednode.admission.missing_inputs import Needs
from fednode.admission.replay import DIFFERS, PolicyCache, Replay, replay
from fednode.admission.state import BINDING
from fednode.graph.header import Header
from fednode.graph.refs import Ref
from fednode.proof.rerun.bundle_inputs import BundleInputs
from fednode.proof.trusted_core.evidence import ProvenFacts, Shown, is_in_order
from fednode.proof.trusted_core.expectations import relied_on
from fednode.proof.trusted_core.pages import Spread
from fednode.proof.trusted_core.spool import SpooledHeader, parts_of, united
from fednode.proof.workers import MOST_PARCEL_BYTES
from fednode.v1 import node_pb2 as pb

_PAGE_NODES = 64
# Filled only in a worker, which serves one bundle.
_WORKERS_POLICIES: PolicyCache = {}

# For each node of a page. None if it was not replayed.
_Replays = list[Replay | None]


def replayed(
    nodes: Iterator[Shown],
    evidence: ProvenFacts,
    inputs: BundleInputs,
    policies: PolicyCache,
    spread: Spread,
) -> Iterator[tuple[Shown, Replay | None]]:
    """Each of one log's nodes in order, with a replay if it was decided."""

    def here(page: Sequence[Shown]) -> _Replays:
        headers = (node.header for node in page)
        return [replay(one, inputs, policies) if _stands_alone(one) else None for one in headers]

    pages = iter(lambda: list(islice(nodes, _PAGE_NODES)), [])
    for page, replays in spread(here, pages, partial(_parcel, evidence, inputs)):
        for node, again in zip(page, replays, strict=True):
            is_left = again is None and node.header.policy is not None
            yield node, replay(node.header, inputs, policies) if is_left else again


def _stands_alone(header: SpooledHeader) -> bool:
    """The steps of a bound run share the state of its rules, so they are replayed in turn."""
    if not header.traits.has_cites:
        return header.policy is not None
    return all(cite.role != BINDING for cite in header.judged.decision.cites)


def _parcel(
    evidence: ProvenFacts, inputs: BundleInputs, page: Sequence[Shown]
) -> Callable[[], _Replays]:
    steps = [node.header if _stands_alone(node.header) else None for node in page]
    wanted: list[Ref] = []
    for policy in {step.policy for step in steps if step and step.policy}:
        wanted.append(page[0].header.local(policy))
    for step in filter(None, steps):
        wanted += (step.ref, *step.parent_refs)
        if step.traits.has_cites or step.under:
            wanted += relied_on(step)
    excerpt, room = (
        _Excerpt([step.ref.id if step else None for step in steps], page[0].header.ref.partition),
        MOST_PARCEL_BYTES,
    )
    for ref in dict.fromkeys(wanted):
        if (node := evidence.nodes.get(ref)) is None:
            excerpt.nodes[ref[:]] = None
        elif (size := len(raw := node.header.stored())) <= room:
            openings = evidence.bodies.openings(node.header.commitment, room - size)
            room -= size + sum(map(len, openings or ()))
            excerpt.nodes[ref[:]] = raw, openings
            if ref in inputs.sums:
                excerpt.sums[ref] = inputs.sums[ref]
        else:
            break
    for log in evidence.logs_of[excerpt.partition]:
        index_of = log.index_of
        excerpt.indexes.append({id: index_of[id] for _, id in excerpt.nodes if id in index_of})
    return excerpt.replays


class _NotInExcerpt(BaseException):
    """No check may take it for an error of a rule, or for something that the bundle lacks."""


@dataclass
class _Excerpt:
    """Of a bundle, what a page's decisions are likely to read."""

    steps: list[bytes | None]
    partition: str
    # Each header, with its openings if they fitted. None for a node that the bundle lacks.
    nodes: dict[tuple[str, bytes], tuple[bytes, list[bytes] | None] | None] = field(
        default_factory=dict
    )
    sums: dict[Ref, dict[str, Decimal]] = field(default_factory=dict)
    indexes: list[dict[bytes, int]] = field(default_factory=list)
    folds: Folds = field(default_factory=dict)
    _headers: dict[tuple[str, bytes], Header | None] = field(default_factory=dict)

    def replays(self) -> _Replays:
        for ref, node in self.nodes.items():
            self._headers[ref] = node and Header(*parts_of(node[0]), Ref(*ref))
        return [self._replay(id) if id else None for id in self.steps]

    def _replay(self, id: bytes) -> Replay | None:
        try:
            header = self.header(Ref(self.partition, id))
            again = replay(header, self, _WORKERS_POLICIES) if header else None
        except _NotInExcerpt:
            return None
        # An engine may fail to load or run in this process alone, which would change these two.
        if again and (
            again.result == DIFFERS or Needs.ENGINE in (one.needs for one in again.lacks)
        ):
            return None
        return again

    def header(self, ref: Ref) -> Header | None:
        if ref not in self._headers:
            raise _NotInExcerpt
        return self._headers[ref]

    def body(self, ref: Ref) -> pb.Body | None:
        if self.header(ref) is None or (node := self.nodes[ref]) is None:
            return None
        if node[1] is None:
            raise _NotInExcerpt
        return united(node[1])

    def in_run(self, node: Header, seq: int) -> Header | None:
        raise _NotInExcerpt

    def sum_of(self, node: Header, name: str) -> Decimal | None:
        self.header(node.ref)
        return self.sums.get(node.ref, {}).get(name)

    def precedes(self, earlier: Ref, later: Ref) -> bool:
        if later.partition != self.partition or not (self.header(earlier) and self.header(later)):
            raise _NotInExcerpt
        return all(is_in_order(index_of, earlier, later) for index_of in self.indexes)

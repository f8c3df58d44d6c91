"""What a bundle gives away, for its owner to read before sending it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, BinaryIO

from fednode.admission.case import PREDICATE_FIELD
from fednode.admission.policy_fields import SOURCE, PolicyFields
from fednode.graph import kinds
from fednode.graph.fields.values import without_mark
from fednode.graph.header import Header
from fednode.graph.names import is_reserved
from fednode.graph.tallies import tallies_of
from fednode.proof.trusted_core.framing import read_records
from fednode.v1 import api_pb2 as api
from fednode.v1 import node_pb2 as pb


@dataclass(frozen=True)
class PolicyShown:
    ref: str
    # Its text as it was typed, with every table and comment.
    whole: bool
    # How many tables say which steps they are for, and those of them that leave in full.
    tables: int
    opened: list[str]


@dataclass
class Disclosed:
    """Read back from the bundle's own bytes, but for the last five, which its peer says."""

    witnessed: bool
    nodes: int = 0
    # The names of fields, a policy's apart.
    opened: list[str] = field(default_factory=list)
    withheld: list[str] = field(default_factory=list)
    # The totals of which a node has a sum, and those of which one is opened.
    totals: list[str] = field(default_factory=list)
    sums: list[str] = field(default_factory=list)
    # The runs that it names and counts.
    runs: list[str] = field(default_factory=list)
    # The policies of which more than the header leaves, and how many headers do.
    policies: list[PolicyShown] = field(default_factory=list)
    policy_headers: int = 0
    # The runs whose plan or topology leaves, and how many steps' own predicates do.
    plans: list[str] = field(default_factory=list)
    predicates: int = 0
    # Fields that were closed for a withheld or erased value. Nodes whose headers hold one.
    copies: list[str] = field(default_factory=list)
    in_headers: list[str] = field(default_factory=list)
    # The runs of nodes that were not asked for, and that a decision rests on.
    other_runs: list[str] = field(default_factory=list)
    # What a verifier will miss, a sentence each.
    lacking: list[str] = field(default_factory=list)
    # Names to withhold of which a value is gone, so that some copies could not be sought.
    unsought: list[str] = field(default_factory=list)
    # The withheld names whose values stand in the nodes of `in_headers`.
    in_headers_from: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, stream: BinaryIO, said: api.DiscloseResponse) -> Disclosed:
        summary = cls(
            not said.unwitnessed,
            copies=list(said.copies),
            in_headers=list(said.in_headers),
            in_headers_from=list(said.in_headers_from),
            other_runs=list(said.other_runs),
            lacking=list(said.lacking),
            unsought=list(said.unsought),
        )
        opened: set[str] = set()
        withheld: set[str] = set()
        runs: set[str] = set()
        sums: set[str] = set()
        totals: set[str] = set()
        stream.seek(0)
        for record in read_records(stream):
            if record.HasField("entry"):
                header, body = Header.load(record.entry.header), record.entry.body
                summary._count(header, body)
                totals.update(one.total.name for one in tallies_of(header.core))
                sums.update(one.name for one in record.entry.sums)
                for one in () if header.core.kind == kinds.POLICY else without_mark(body.fields):
                    (withheld if one.commitment else opened).add(one.name)
            elif not is_reserved(record.census.lineage):
                runs.update(run.lineage for run in record.census.runs)
        summary.opened, summary.withheld, summary.runs = map(sorted, (opened, withheld, runs))
        summary.totals, summary.sums = sorted(totals), sorted(sums)
        return summary

    def _count(self, header: Header, body: pb.Body) -> None:
        self.nodes += 1
        opened = {one.name for one in body.fields[:] if not one.commitment}
        self.predicates += PREDICATE_FIELD in opened
        if header.core.kind == kinds.BINDING and opened:
            self.plans.append(header.core.lineage)
        elif header.core.kind == kinds.POLICY:
            self.policy_headers += 1
            if opened:
                tables = PolicyFields(body).shown()
                names = [_title(table) for table in tables if not table["withheld"]]
                shown = PolicyShown(str(header.ref), SOURCE in opened, len(tables), names)
                self.policies.append(shown)


def _title(table: dict[str, Any]) -> str:
    name = table.get("name") or table.get("label") or f"{table.get('from')}->{table.get('to')}"
    return f"{table['table']} {name}"

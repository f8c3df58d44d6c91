"""What a verification found. Nothing is shown as proven under `invalid` or `untrusted`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from functools import cached_property
from typing import Any, overload

from fednode.admission.policy_fields import PolicyFields
from fednode.graph import kinds
from fednode.graph.node import Node
from fednode.graph.refs import Ref
from fednode.graph.tallies import sum_text
from fednode.proof.trusted_core.census_proofs import RunSummary
from fednode.proof.trusted_core.evidence import Shown
from fednode.proof.trusted_core.findings import INSUFFICIENT, INVALID, UNTRUSTED, VERIFIED
from fednode.proof.trusted_core.periods import Period
from fednode.trust.heads import VerifiedHead
from fednode.v1 import node_pb2 as pb

EXIT_CODES = {VERIFIED: 0, INVALID: 1, INSUFFICIENT: 3, UNTRUSTED: 4}


class _SpeltOnUse:
    """A field that may be given refs, and gives their text. One finding can name every node."""

    def __get__(self, finding: Finding | None, _: object = None) -> tuple[str, ...]:
        held = () if finding is None else vars(finding)["refs"]
        if not isinstance(held, tuple):
            held = vars(finding)["refs"] = tuple(map(str, dict.fromkeys(held)))
        return held

    def __set__(self, finding: Finding, refs: tuple[str, ...] | list[Ref]) -> None:
        vars(finding)["refs"] = refs


@dataclass(frozen=True)
class Finding:
    code: str
    # The node concerned, or the first of several. None where there is no such node.
    ref: str | None
    message: str
    # Every node that it applies to.
    refs: _SpeltOnUse = _SpeltOnUse()
    # The file itself was altered, as opposed to a signer having lied.
    is_damage: bool = False

    def to_json(self) -> dict[str, Any]:
        return {"code": self.code, "ref": self.ref, "message": self.message, "refs": [*self.refs]}


@dataclass(frozen=True)
class Timestamp:
    """An authority under a named root says that this head's tree existed by `time`."""

    origin: str
    size: int
    time: datetime

    def to_json(self) -> dict[str, Any]:
        return {"origin": self.origin, "size": self.size, "time": _utc(self.time)}


@dataclass(frozen=True)
class RunningSum:
    """One total, for one holder and one window, after the last step of it that is shown."""

    partition: str
    name: str
    # The policy with which the total began at zero.
    since: str
    per: str
    # The actor or the run. Empty for the partition's sum.
    holder: str
    window: str
    start: datetime | None
    # None if it is neither open nor follows from what is.
    sum: Decimal | None
    # How many of the shown steps it counts.
    steps: int
    # The verifier added it up from every step that counts. Otherwise it is the owner's word.
    proven: bool

    def to_json(self) -> dict[str, Any]:
        sum = None if self.sum is None else sum_text(self.sum)
        return vars(self) | {"start": self.start and _utc(self.start), "sum": sum}


class ShownNodes(Sequence[Node]):  # noqa: PLW1641 - a list has no hash either
    """Reads as a list does, and makes each node when it is asked for."""

    def __init__(self, shown: Sequence[Shown]) -> None:
        self._shown = shown

    def __len__(self) -> int:
        return len(self._shown)

    def __iter__(self) -> Iterator[Node]:
        return map(_node_of, self._shown)

    @overload
    def __getitem__(self, at: int) -> Node: ...

    @overload
    def __getitem__(self, at: slice) -> list[Node]: ...

    def __getitem__(self, at: int | slice) -> Node | list[Node]:
        if isinstance(at, slice):
            return list(map(_node_of, self._shown[at]))
        return _node_of(self._shown[at])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | ShownNodes) and list(self) == list(other)

    def __add__(self, other: Sequence[Node]) -> list[Node]:
        return [*self, *other]

    def __radd__(self, other: Sequence[Node]) -> list[Node]:
        return [*other, *self]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    def __repr__(self) -> str:
        return repr(list(self))


def _node_of(one: Shown) -> Node:
    return Node(one.header, one.fields, index=one.index, outcome=one.outcome, erased=one.erased)


@dataclass(frozen=True)
class Report:
    """What `verify` returns."""

    verdict: str
    findings: list[Finding]
    not_checked: list[Finding] = field(default_factory=list)
    # Parents come before their children.
    nodes: Sequence[Node] = field(default_factory=list)
    as_of: datetime | None = None
    # The heads that came with a census, and every head, those included.
    anchors: list[VerifiedHead] = field(default_factory=list)
    heads: list[VerifiedHead] = field(default_factory=list)
    # The runs that a witnessed census lists, and those of them that are shown whole.
    listed: dict[str, RunSummary] = field(default_factory=dict)
    runs: list[str] = field(default_factory=list)
    # The terminal status of each whole run that was closed.
    closed: dict[str, str] = field(default_factory=dict)
    # Parents that the bundle does not hold.
    missing: set[Ref] = field(default_factory=set)
    # How many decisions are shown, and those that were made again with the same result.
    decisions: int = 0
    made_again: Sequence[Ref] = ()
    # For each partition, the policies that those decisions cite, oldest first. "" stands for none.
    policies: dict[str, list[str]] = field(default_factory=dict)
    # The codes in `not_checked` that would be findings, had the auditor not allowed them.
    allowed: list[str] = field(default_factory=list)
    timestamps: list[Timestamp] = field(default_factory=list)
    # It holds a timestamp, and no root was named to check it by.
    unread_timestamp: bool = False
    # For a fork proof that holds, the log that it convicts.
    convicted: str | None = None
    # The lineages under which `listed` leaves no run out, and those with nothing at or under them.
    listed_under: list[str] = field(default_factory=list)
    absent: list[str] = field(default_factory=list)
    # For each whole run that is still open and has an outcome, the status of the last.
    last_outcomes: dict[str, str] = field(default_factory=dict)
    # The delegated runs that `expect` followed, and that a census proves absent.
    not_started: list[str] = field(default_factory=list)
    # By ref, the events that its owner committed to, for each node whose history is wholly opened.
    governance: Mapping[str, list[str]] = field(default_factory=dict)
    # The keys of `governance` that the bundle is about. Only these are printed.
    governed: list[str] = field(default_factory=list)
    periods: list[Period] = field(default_factory=list)
    totals: list[RunningSum] = field(default_factory=list)
    # By ref and by total, each node's sums, where they are open or follow from what is.
    sums: Mapping[str, Mapping[str, Decimal]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        """So that `if verify(...)` cannot say yes to a bundle that failed."""
        return self.verdict == VERIFIED

    @property
    def rechecked(self) -> int:
        return len(self.made_again)

    @cached_property
    def rechecked_refs(self) -> frozenset[str]:
        """The nodes whose decision was made again, with the same result."""
        return frozenset(map(str, self.made_again))

    def caveats(self, ref: str) -> list[Finding]:
        """Every finding, and everything not checked, that applies to one node."""
        return self._caveats.get(ref, [])

    @cached_property
    def _caveats(self) -> dict[str, list[Finding]]:
        by_ref: dict[str, list[Finding]] = {}
        for finding in (*self.findings, *self.not_checked):
            for ref in finding.refs:
                by_ref.setdefault(ref, []).append(finding)
        return by_ref

    def checks_of(self, ref: str) -> dict[str, Any]:
        """What a node's row gains by being verified."""
        caveats = [{"code": one.code, "message": one.message} for one in self.caveats(ref)]
        return {"rechecked": ref in self.rechecked_refs, "not_checked": caveats} | self.sums_of(ref)

    def sums_of(self, ref: str) -> dict[str, Any]:
        sums = {name: sum_text(sum) for name, sum in self.sums.get(ref, {}).items()}
        return {"sums": sums} if sums else {}

    @property
    def exit_code(self) -> int:
        """As the command's."""
        return EXIT_CODES[self.verdict]

    def to_json(self) -> dict[str, Any]:
        """The report, as JSON values."""
        return {
            "verdict": self.verdict,
            "as_of": self.as_of and _utc(self.as_of),
            "findings": [finding.to_json() for finding in self.findings],
            "not_checked": [finding.to_json() for finding in self.not_checked],
            "anchors": [_head_view(head) for head in self.anchors],
            "timestamps": [stamp.to_json() for stamp in self.timestamps],
            "convicted": self.convicted,
            "listed": {lineage: run.count for lineage, run in self.listed.items()},
            "listed_under": self.listed_under,
            "periods": list(map(_period_view, self.periods)),
            "absent": self.absent,
            "runs": self.runs,
            "closed": self.closed,
            "last_outcomes": self.last_outcomes,
            "not_started": self.not_started,
            "governance": {ref: self.governance[ref] for ref in self.governed},
            "missing": sorted(map(str, self.missing)),
            "decisions": self.decisions,
            "rechecked": self.rechecked,
            "policies": self.policies,
            "totals": [one.to_json() for one in self.totals],
            "allowed": self.allowed,
            "unread_timestamp": self.unread_timestamp,
            "nodes": list(map(self._row, self.nodes)),
        }

    def _row(self, node: Node) -> dict[str, Any]:
        rules = {"rules": tables_of(node)} if node.kind == kinds.POLICY else {}
        return node.to_json() | rules | self.checks_of(node.ref)


def body_of(node: Node) -> pb.Body | None:
    """None for a node that came as a header alone."""
    fields = node.encoded_fields
    # An opened body with no fields gives its own empty list. Only an unopened one gives a tuple.
    return None if isinstance(fields, tuple) and not fields else pb.Body(fields=fields)


def tables_of(policy: Node) -> list[dict[str, Any]]:
    """As far as they are open. A faulty policy can hold a date or the like, which JSON cannot."""
    return [
        {key: value if isinstance(value, str | int) else str(value) for key, value in one.items()}
        for one in PolicyFields(body_of(policy)).shown()
    ]


def _utc(time: datetime) -> str:
    return time.isoformat().replace("+00:00", "Z")


def _head_view(head: VerifiedHead) -> dict[str, Any]:
    return {
        "partition": head.partition,
        "origin": head.origin,
        "size": head.size,
        "root": head.root.hex(),
        "cosigned": dict(sorted(head.cosigned.items())),
        "quorum": head.quorum,
    }


def _period_view(period: Period) -> dict[str, Any]:
    return vars(period) | {"start": period.start and _utc(period.start), "end": _utc(period.end)}

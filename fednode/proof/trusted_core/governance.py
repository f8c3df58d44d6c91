"""Opens history digests, and ties each governance event in them to a shown node.

An opening shows what a node's owner committed to, not that it follows from hidden parents.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

from fednode.errors import Malformed
from fednode.graph import hashing
from fednode.graph.envelope import history_digest, is_governance_event
from fednode.graph.hashing import algorithm_named, algorithm_of
from fednode.graph.header import Header
from fednode.graph.limits.meter import check_time
from fednode.graph.refs import Ref
from fednode.proof.trusted_core.evidence import ProvenFacts, Shown
from fednode.proof.trusted_core.findings import Findings
from fednode.v1 import bundle_pb2 as pb

Histories = Mapping[bytes, pb.History]


def digest_of(record: pb.History) -> bytes:
    """Refuses any spelling but the one that an envelope is computed from."""
    algorithm = algorithm_named(record.algorithm)
    for digest in record.inherited:
        algorithm_of(digest)
    if not all(a < b for a, b in pairwise(record.inherited)):
        raise Malformed("a history's digests are out of order, or repeated")
    if len(record.event) not in (0, algorithm.size):
        raise Malformed("a history's event is not a hash of its algorithm")
    if not record.event and len(record.inherited) < 2:
        raise Malformed("a history has no event, and joins no others")
    return history_digest(record.inherited, record.event or None, algorithm)


def reachable(starts: Iterable[bytes], histories: Histories) -> set[bytes]:
    """Those that no record opens are included."""
    check_time()
    met = set(starts) - {b""}
    pending = list(met)
    while pending:
        if record := histories.get(pending.pop()):
            fresh = set(record.inherited) - met
            met |= fresh
            pending += fresh
    return met


def event_hash(header: Header) -> bytes:
    return algorithm_of(header.ref.id).digest(hashing.CORE + header.core_bytes)


class Governance:
    """Which nodes have their history wholly opened, and the events behind them."""

    def __init__(self, evidence: ProvenFacts, findings: Findings) -> None:
        self._evidence = evidence
        self._histories = evidence.histories
        # By the digest that holds each.
        self._events: dict[bytes, Header] = {}
        if self._histories:
            self._match_events(findings)
        # The digests of the histories that are wholly opened.
        self.opened = self._wholly_opened()
        for ref, node in evidence.nodes.items():
            digest = node.header.traits.history
            if not digest or digest in self._histories:
                self._check_claim(node, findings)
            if digest in self._histories and digest not in self.opened:
                findings.gap("partial-history", ref)

    def require(self, targets: Sequence[Ref], findings: Findings) -> set[Ref]:
        """Returns the targets that are shown, and their events."""
        headers = []
        for target in targets:
            if header := self._evidence.header(target):
                headers.append(header)
            else:
                findings.insufficient("missing-node", target)
        judged: set[bytes] = set()
        for header in headers:
            start = header.envelope.history
            if start in self.opened or start in judged:
                continue
            for digest in sorted(reachable([start], self._histories) - judged):
                judged.add(digest)
                if lack := self._lack(digest):
                    findings.insufficient("incomplete-history", header.ref, lack)
        return {header.ref for header in (*headers, *self.behind(headers))}

    def _lack(self, digest: bytes) -> str | None:
        record = self._histories.get(digest)
        if record is None:
            return f"the history {digest.hex()} is not opened"
        if record.event and digest not in self._events:
            return f"the governance event whose core hashes to {record.event.hex()} is not shown"
        return None

    def behind(self, headers: Sequence[Header]) -> list[Header]:
        digests = reachable((one.envelope.history for one in headers), self._histories)
        return [self._events[digest] for digest in sorted(digests) if digest in self._events]

    def _match_events(self, findings: Findings) -> None:
        headers = [node.header for node in self._evidence.nodes.values()]
        reached = reachable((one.envelope.history for one in headers), self._histories)
        if not reached.issuperset(self._histories):
            findings.invalid("history", None, "a history record is behind no shown node")
        holders: dict[bytes, list[bytes]] = {}
        for digest, record in self._histories.items():
            holders.setdefault(record.event, []).append(digest)
        for header in headers:
            for digest in holders.get(event_hash(header), ()):
                if is_governance_event(header.core) and header.envelope.history == digest:
                    self._events[digest] = header
                else:
                    message = "a history names the node as an event, and is not that event's own"
                    findings.invalid("history", header.ref, message)

    def _wholly_opened(self) -> set[bytes]:
        heirs: dict[bytes, list[bytes]] = {}
        for digest, record in self._histories.items():
            for inherited in record.inherited:
                heirs.setdefault(inherited, []).append(digest)
        lacking = {digest for digest in {*heirs, *self._histories} if self._lack(digest)}
        pending = list(lacking)
        while pending:
            fresh = set(heirs.get(pending.pop(), ())) - lacking
            lacking |= fresh
            pending += fresh
        return {b"", *self._histories} - lacking

    def _check_claim(self, node: Shown, findings: Findings) -> None:
        """What can be judged with a parent absent. With none, the whole envelope is recomputed."""
        parents = [self._evidence.header(ref) for ref in node.parents]
        if None not in parents:
            return
        header = node.header
        digest = header.envelope.history
        record = self._histories.get(digest, pb.History())
        shown = {parent.envelope.history for parent in parents if parent is not None} - {b""}
        if is_governance_event(header.core):
            holds = record.event == event_hash(header) and shown.issubset(record.inherited)
        else:
            holds = shown <= {digest} or (not record.event and shown.issubset(record.inherited))
        if not holds:
            message = "the node's history leaves out a shown parent's, or the node's own event"
            findings.invalid("history", header.ref, message)

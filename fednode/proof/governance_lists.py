"""Lists, for a report, the governance events that the trusted core has proven."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from fednode.graph.envelope import is_governance_event
from fednode.graph.refs import Ref
from fednode.proof.trusted_core.evidence import ProvenFacts
from fednode.proof.trusted_core.governance import Governance, reachable
from fednode.proof.trusted_core.spool import SpooledHeader


class GovernanceLists(Mapping[str, list[str]]):
    """By ref, the events behind each node whose history is wholly opened, ancestors first.

    A list is made when it is read: all of them together can be quadratic in the bundle's size.
    """

    def __init__(self, evidence: ProvenFacts, proven: Governance) -> None:
        self._evidence, self._histories = evidence, evidence.histories
        self._digests, self._behind = proven.opened, proven.behind

    @cached_property
    def _opened(self) -> dict[str, SpooledHeader]:
        return {str(header.ref): header for header in self._headers()}

    def _headers(self) -> Iterator[SpooledHeader]:
        headers = (node.header for node in self._evidence.nodes.values())
        return (header for header in headers if header.traits.history in self._digests)

    def __getitem__(self, ref: str) -> list[str]:
        header = self._opened[ref]
        events = [one for one in self._behind([header]) if one.ref != header.ref]
        events.sort(key=lambda one: (one.envelope.depth, self._evidence.nodes[one.ref].index))
        return [str(one.ref) for one in events]

    def __iter__(self) -> Iterator[str]:
        return iter(self._opened)

    def __len__(self) -> int:
        return len(self._opened)

    def subjects(self, expected: Sequence[Ref]) -> list[str]:
        """What was asked about or, with no question, each node that no other's list covers."""
        if expected:
            return [ref for ref in dict.fromkeys(map(str, expected)) if ref in self._opened]
        opened = {str(one.ref): one for one in self._headers() if one.traits.history}
        covered: set[bytes] = set()
        for header in opened.values():
            digest = header.traits.history
            is_event = is_governance_event(header.core)
            covered.update(self._histories[digest].inherited if is_event else [digest])
        covered = reachable(covered, self._histories)
        return [
            ref
            for ref, one in opened.items()
            if not (is_governance_event(one.core) and one.traits.history in covered)
        ]

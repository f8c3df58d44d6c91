"""What a step rests on, and what a rule asks of approvers, in plain words."""

from __future__ import annotations

import re
from collections.abc import Iterator

from fednode.graph import kinds
from fednode.graph.names import qualify
from fednode.graph.node import Node
from fednode.graph.times import SECOND
from fednode.report.wording import count

_MOST_GROUNDS = 8
_KNOWN_LABELS = {"web": "a web page", kinds.OBSERVED_LABEL: "a step that passed no gate"}
_UNITS = (("day", 86400), ("hour", 3600), ("minute", 60), ("second", 1))
_QUOTED = r"""(?:"[^"\\]*"|'[^'\\]*')"""
_BY_ROLE = re.compile(rf"({_QUOTED}) in approver\.roles")
_BY_ACTOR = re.compile(rf"approver\.actor (?:== {_QUOTED}|in \[{_QUOTED}(?:, ?{_QUOTED})*\])")


def grounds_of(refusal: Node, *, is_whole: bool) -> list[str]:
    """Each can follow "It follows". The envelope sums up the run, so nothing else is read."""
    grounds = list(_grounds(refusal))
    if not is_whole and (rest := grounds[_MOST_GROUNDS:]):
        grounds[_MOST_GROUNDS:] = [f"{len(rest):,} more"]
    return grounds


def _grounds(refusal: Node) -> Iterator[str]:
    envelope, own, under = refusal.envelope, refusal.partition, refusal.header.under
    labels = set(envelope.labels) - {qualify(own, one) for one in refusal.header.core.labels}
    for party in envelope.partitions:
        crossed = qualify(own, f"from:{party}")
        if party != own:
            message = "a request" if under and under.partition == party else "an answer"
            yield f"{message} from {party}" if crossed in envelope.labels else f"work by {party}"
            labels -= {crossed, qualify(party, f"from:{own}")}
    for label in sorted(labels):
        party, _, name = label.partition(":")
        what = _KNOWN_LABELS.get(name, f"something labelled “{name}”")
        yield what if party == own else f"{what} at {party}"


def who_may(approver: str) -> list[str] | None:
    """For the usual forms of a rule's `approver`, those of whom any will do."""
    approver = approver.strip()
    if role := _BY_ROLE.fullmatch(approver):
        return [f"anyone with the role “{role[1][1:-1]}”"]
    if _BY_ACTOR.fullmatch(approver):
        return [name[1:-1] for name in re.findall(_QUOTED, approver)]
    return None


def length_of(micros: int) -> str:
    for unit, seconds in _UNITS:
        if micros % (seconds * SECOND) == 0:
            return count(micros // (seconds * SECOND), unit)
    return f"{micros / SECOND:g} seconds"

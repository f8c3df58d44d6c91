"""Asking each owner in turn, following parents and delegations from one partition to the next.

An answer is followed only as far as it is proven, and an unsound one ends the gathering. That
gives no verdict: the answers are judged together afterwards.
"""

from __future__ import annotations

import io
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import BinaryIO

from fednode.errors import FednodeError, NotFound
from fednode.graph import kinds
from fednode.graph.header import Header
from fednode.graph.names import delegated_lineage, is_under
from fednode.graph.refs import Ref
from fednode.partition.selection import GOVERNANCE, HISTORY, MAX_TARGETS, NODES, RUNS, Target
from fednode.proof.completeness import at_and_above
from fednode.proof.evidence import Evidence
from fednode.proof.verifier import Reading, read_bundle
from fednode.rpc.credentials import Grant
from fednode.sdk.answers import Answer, Patience, Unanswered
from fednode.sdk.arguments import sizes_of
from fednode.sdk.endpoint import Remote
from fednode.trust.federation import Federation
from fednode.v1 import api_pb2 as api


@dataclass(frozen=True)
class Gap:
    """Something that the bundle ends short of, and why."""

    partition: str
    target: str
    reason: str


class Unsound(Exception):
    """An answer is invalid or untrusted, as any bundle that held it would be."""

    def __init__(self, reading: Reading) -> None:
        super().__init__(reading.findings.verdict)
        self.reading = reading


@dataclass
class Gathering:
    federation: Federation
    grants: Sequence[Grant]
    stack: ExitStack
    since: Sequence[bytes]
    show: str
    only: api.Only
    # The limit of that name.
    wait: int
    parts: list[BinaryIO] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    # While there is one part, it is the whole bundle, and has been read under the pin.
    sole_reading: Reading | None = None
    _patience: dict[str, Patience] = field(default_factory=dict)
    _asked: set[Target] = field(default_factory=set)
    _answered: set[Target] = field(default_factory=set)
    _failures: dict[Target, FednodeError] = field(default_factory=dict)
    _not_found: set[tuple[Grant, Target]] = field(default_factory=set)
    _parents: dict[Ref, list[Ref]] = field(default_factory=dict)
    # The nodes that came from their own owner, and those of them that lie in a wanted run.
    _first_hand: set[Ref] = field(default_factory=set)
    _in_runs: set[Ref] = field(default_factory=set)
    _runs: set[str] = field(default_factory=set)
    _elsewhere: set[Ref] = field(default_factory=set)
    # Each lineage that an owner has listed the runs of, with that owner.
    _listed: set[tuple[str, str]] = field(default_factory=set)

    def gather(self, targets: Sequence[Target]) -> None:
        self._runs.update(target for target in targets if isinstance(target, str))
        self._ask_all(targets, self.show)
        for target in targets:
            if not self._has(target):
                raise self._why_not(target)
        self._ask_absent(targets)
        further = self._further(targets)
        while wanted := [one for one in further if one not in self._asked]:
            # Runs first: they bring most of the parents.
            runs = [one for one in wanted if isinstance(one, str)]
            self._ask_all(runs or wanted, HISTORY if self.show == GOVERNANCE else self.show)
            self._ask_absent(runs)
            further = self._further(targets)
        for target in further:
            self.gaps.append(Gap(self._owner(target), str(target), str(self._why_not(target))))

    def _further(self, targets: Sequence[Target]) -> list[Target]:
        if self.show == GOVERNANCE:
            return [ref for ref in sorted(self._elsewhere) if not self._has(ref)]
        if self.show == NODES and self.only.ByteSize():
            return []
        starts = [*(target for target in targets if isinstance(target, Ref)), *self._in_runs]
        reached, fresh = set(starts), set(starts)
        while fresh:
            fresh = {parent for ref in fresh for parent in self._parents.get(ref, ())} - reached
            reached |= fresh
        return [*sorted(filter(self._silent_on, self._runs)), *sorted(reached - self._first_hand)]

    def _silent_on(self, lineage: str) -> list[str]:
        """The partitions that may hold runs under it, and have not listed them."""
        holders = {*self.federation.partitions_under(lineage)}
        if owner := self.federation.owner_of(lineage):
            holders.add(owner.prefix)
        return sorted(one for one in holders or {lineage} if not self._is_listed(one, lineage))

    def _has(self, target: Target) -> bool:
        return target in self._first_hand or target in self._answered

    def _is_listed(self, partition: str, lineage: str) -> bool:
        tops = [partition] if is_under(partition, lineage) else at_and_above(lineage)
        return any((partition, top) in self._listed for top in tops)

    def _owner(self, target: Target) -> str:
        if isinstance(target, Ref):
            return target.partition
        return next(iter(self._silent_on(target)), target)

    def _why_not(self, target: Target) -> FednodeError:
        return self._failures.get(target) or NotFound(
            f"no grant that was given covers {'all of ' if self._has(target) else ''}{target}",
            remedy=f"Ask {self._owner(target)} for a grant, and pass it with --grant.",
        )

    def _ask_all(self, targets: Iterable[Target], show: str) -> None:
        batches: dict[Grant, list[Target]] = defaultdict(list)
        for target in targets:
            self._asked.add(target)
            for grant in self.grants:
                if _may_cover(grant, target):
                    batches[grant].append(target)
        for grant, batch in batches.items():
            self._ask_in_parts(grant, batch, show)

    def _ask_absent(self, targets: Sequence[Target]) -> None:
        """A delegate that never started, or a partition with nothing there, can prove that."""
        if self.show != NODES or self.only.ByteSize():
            return
        for grant in self.grants:
            empty = [
                run
                for run in targets
                if isinstance(run, str)
                and (grant, run) in self._not_found
                and not self._is_listed(grant.partition, run)
            ]
            self._ask_in_parts(grant, empty, RUNS)

    def _ask_in_parts(self, grant: Grant, targets: Sequence[Target], show: str) -> None:
        # A history comes without its node, so only an answer of its own shows that it was given.
        step = 1 if show == HISTORY else MAX_TARGETS
        for at in range(0, len(targets), step):
            self._ask(grant, targets[at : at + step], show)

    def _ask(self, grant: Grant, targets: Sequence[Target], show: str) -> None:
        names = [str(target) for target in targets]
        since = sizes_of(self.since, grant.partition)
        request = api.FetchRequest(
            ask=api.Ask(targets=names, show=show, only=self.only, since=since)
        )
        part = self.stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        patience = self._patience.setdefault(grant.partition, Patience(self.wait))
        try:
            with closing(Remote(grant)) as owner:
                answer = Answer(patience.replies(owner, request), part)
                reading = read_bundle(io.BufferedReader(answer), self.federation)
        except Unanswered as failure:
            self._fail(grant, targets, failure.error)
            return
        if not reading.is_sound:
            raise Unsound(reading)
        self.parts.append(part)
        self.sole_reading = reading if len(self.parts) == 1 else None
        # The pin may be older than a split.
        self.federation = reading.reader.federation
        self._elsewhere |= answer.elsewhere
        if answer.behind:
            reason = "it holds newer nodes, which no anchor covers yet"
            self.gaps.append(Gap(grant.partition, names[0], reason))
        covered = self._index(grant, reading.reader.evidence, show)
        if show == HISTORY:
            covered.update(targets)
        self._answered.update(covered.intersection(targets))
        lacking = NotFound(
            f"the grant from {grant.partition} does not cover all that was asked for"
        )
        left = [one for one in targets if one not in covered and one not in self._first_hand]
        self._fail(grant, left, lacking)

    def _fail(self, grant: Grant, targets: Sequence[Target], error: FednodeError) -> None:
        for target in targets:
            if isinstance(error, NotFound):
                self._not_found.add((grant, target))
            # Another grant's "not covered" must not hide an owner that is down.
            if isinstance(self._failures.get(target), NotFound | None):
                self._failures[target] = error

    def _index(self, grant: Grant, evidence: Evidence, show: str) -> set[Target]:
        """Returns each lineage at or above something that the answer shows or lists."""
        listed = {lineage for section in evidence.sections for lineage in section.listings}
        self._listed.update((grant.partition, lineage) for lineage in listed)
        runs: dict[str, list[Header]] = defaultdict(list)
        for ref, node in evidence.nodes.items():
            self._parents[ref] = node.parents
            if ref.partition == grant.partition:
                self._first_hand.add(ref)
                runs[node.header.core.lineage].append(node.header)
        # In the order of the log, so a delegate's run comes after the run that delegates to it.
        for lineage, headers in runs.items():
            if show == NODES and self._runs.intersection(at_and_above(lineage)):
                for header in headers:
                    self._follow(header)
        return {prefix for lineage in (*listed, *runs) for prefix in at_and_above(lineage)}

    def _follow(self, header: Header) -> None:
        self._in_runs.add(header.ref)
        if header.core.kind == kinds.DELEGATION:
            self._runs.add(delegated_lineage(header.core.delegation.to, header.ref.id))


def _may_cover(grant: Grant, target: Target) -> bool:
    if isinstance(target, Ref):
        return target.partition == grant.partition
    return is_under(target, grant.lineage) or is_under(grant.lineage, target)

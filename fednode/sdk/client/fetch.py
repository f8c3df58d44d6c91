"""The auditor's side: gathers each owner's part, verifies the whole, and writes one bundle.

An answer is followed only as far as it is proven, and an unsound one ends the gathering. That
gives no verdict: the answers are judged together afterwards.
"""

from __future__ import annotations

import io
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, BinaryIO, Unpack

from fednode.errors import FednodeError, InvalidInput, NoAnswer, NotFound
from fednode.file_writing import check_not_an_input, replacing
from fednode.files import StrPath
from fednode.graph import kinds
from fednode.graph.limits.allowance import Raised, current, limited
from fednode.graph.names import delegated_lineage, is_under
from fednode.graph.proposal import items_of, ref_of
from fednode.graph.refs import Ref
from fednode.proof import bundle
from fednode.proof.asked import demand_of, expected_of
from fednode.proof.bundle_request import (
    GOVERNANCE,
    HISTORY,
    MAX_TARGETS,
    NODES,
    RUNS,
    Ask,
    Target,
    ask_for,
    sizes_of,
)
from fednode.proof.timestamps.tokens import read_roots
from fednode.proof.trusted_core.completeness import at_and_above
from fednode.proof.trusted_core.evidence import ProvenFacts
from fednode.proof.trusted_core.expectations import Expected
from fednode.proof.trusted_core.findings import INVALID, UNTRUSTED
from fednode.proof.trusted_core.spool import SpooledHeader
from fednode.proof.verification_report import Report
from fednode.proof.verifier import BundleReading, read_anchors, read_bundle
from fednode.rpc.credentials import Grant, read_credential
from fednode.rpc.deadlines import SLOWEST_BYTES_A_SECOND
from fednode.sdk.argument_checks import path_of
from fednode.sdk.client.disclosure import Filters, is_short_ref, only_of
from fednode.sdk.client.endpoint import Endpoint, Remote
from fednode.trust.federation import Federation
from fednode.v1 import api_pb2 as api

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_HELD_OF_A_REF = 256
# To connect and to answer, since a fetch may put thousands of small questions.
_SECONDS_A_CALL = 2


@dataclass(frozen=True)
class FetchGap:
    """Something that the bundle ends short of, and why."""

    partition: str
    target: str
    reason: str


@dataclass(frozen=True)
class Fetched:
    report: Report
    gaps: list[FetchGap]


def fetch(
    *targets: str,
    grants: Iterable[StrPath],
    trust: StrPath,
    out: StrPath,
    show: str = "nodes",
    since: StrPath | Sequence[StrPath] | None = None,
    timestamp_root: StrPath | None = None,
    allow: str | Iterable[str] | None = None,
    strict: bool = False,
    limits: Raised | None = None,
    **filters: Unpack[Filters],
) -> Fetched:
    """Fetches a bundle from its owners, and verifies it.

    Writes `out` unless the answers are invalid or untrusted.
    """
    out = path_of("out", out)
    federation = Federation.read(path_of("trust", trust))
    only = only_of(filters, Filters.__annotations__)
    ask = Ask.of(ask_for([ref_of(target) for target in targets], show, only, ()))
    for target in ask.targets:
        _check_owned(target, federation)
    files = [path_of("a grant", one) for one in items_of("grants", grants)]
    anchors = [since] if isinstance(since, str | PathLike) else since or ()
    check_not_an_input(out, trust, timestamp_root, *files, *anchors)
    held = [read_credential(file, Grant) for file in files]
    kept = read_anchors(since)
    roots = [] if timestamp_root is None else read_roots(path_of("timestamp_root", timestamp_root))
    expected = replace(_expected(ask), demand=demand_of(allow, strict))
    with limited(limits) as allowance, ExitStack() as stack:
        gathering = Gathering(federation, held, stack, kept, ask.show, only, allowance.limits.wait)
        try:
            gathering.gather(ask.targets)
        except Unsound as unsound:
            return Fetched(unsound.reading.judge(expected), gathering.gaps)
        whole, reading = gathering.parts[0], gathering.sole_reading
        if reading is None:
            whole = stack.enter_context(tempfile.TemporaryFile())
            whole.writelines(bundle.encode(bundle.merged(gathering.parts)))
            whole.seek(0)
            allowance.start_over()
            reading = read_bundle(whole, federation)
        report = reading.judge(expected, kept, roots=roots)
        if report.verdict not in (INVALID, UNTRUSTED):
            whole.seek(0)
            with replacing(out, private=True) as stream:
                stream.writelines(iter(lambda: whole.read(2**20), b""))
    return Fetched(report, gathering.gaps)


def _check_owned(target: Target, federation: Federation) -> None:
    if isinstance(target, str) and is_short_ref(target) and not federation.partitions_under(target):
        raise InvalidInput(
            f"{target} looks like a short ref, which only its owner can expand",
            remedy="Give the whole ref, or a lineage.",
        )


def _expected(ask: Ask) -> Expected:
    """What was asked for is required, unless a filter makes it a selection."""
    names = [str(target) for target in ask.targets]
    if ask.show == RUNS:
        return replace(expected_of(expect_runs=names), bounds=ask.period)
    if ask.show == GOVERNANCE:
        return expected_of(expect_governance=names)
    return expected_of(expect=None if ask.only else names)


class Unsound(Exception):
    """An answer is invalid or untrusted, as any bundle that held it would be."""

    def __init__(self, reading: BundleReading) -> None:
        super().__init__(reading.reader.findings.verdict)
        self.reading = reading


@dataclass
class Gathering:
    """Asks each owner in turn, following parents and delegations from one partition to the next."""

    federation: Federation
    grants: Sequence[Grant]
    stack: ExitStack
    since: Sequence[bytes]
    show: str
    only: api.Only
    # The limit of that name.
    wait: int
    parts: list[BinaryIO] = field(default_factory=list)
    gaps: list[FetchGap] = field(default_factory=list)
    # While there is one part, it is the whole bundle, and has been read under the pin.
    sole_reading: BundleReading | None = None
    _patience: dict[tuple[str, str], Patience] = field(default_factory=dict)
    _asked: set[Target] = field(default_factory=set)
    _answered: set[Target] = field(default_factory=set)
    _failures: dict[Target, FednodeError] = field(default_factory=dict)
    _not_found: set[tuple[Grant, Target]] = field(default_factory=set)
    _parents: dict[Ref, Sequence[Ref]] = field(default_factory=dict)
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
            self.gaps.append(FetchGap(self._owner(target), str(target), str(self._why_not(target))))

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
        try:
            with ExitStack() as calls:
                answer = Answer(self._replies(request, grant, calls), part)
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
            reason = "it has newer nodes, which no anchor covers yet"
            self.gaps.append(FetchGap(grant.partition, names[0], reason))
        covered = self._index(grant, reading.reader.evidence, show)
        if show == HISTORY:
            covered.update(targets)
        self._answered.update(covered.intersection(targets))
        lacking = NotFound(
            f"the grant from {grant.partition} does not cover all that was asked for"
        )
        left = [one for one in targets if one not in covered and one not in self._first_hand]
        self._fail(grant, left, lacking)

    def _replies(
        self, request: api.FetchRequest, grant: Grant, calls: ExitStack
    ) -> Iterator[api.FetchResponse]:
        if grant.replicas:
            from fednode.replication.client.grants import agreed_replies

            each = partial(self._replies, request)
            agreed = agreed_replies(grant, Ask.of(request.ask), self.federation, each)
            return calls.enter_context(closing(agreed))
        patience = self._patience.setdefault((grant.partition, grant.address), Patience(self.wait))
        return patience.replies(calls.enter_context(closing(Remote(grant))), request)

    def _fail(self, grant: Grant, targets: Sequence[Target], error: FednodeError) -> None:
        for target in targets:
            if isinstance(error, NotFound):
                self._not_found.add((grant, target))
            # Another grant's "not covered" must not hide an owner that is down.
            if isinstance(self._failures.get(target), NotFound | None):
                self._failures[target] = error

    def _index(self, grant: Grant, evidence: ProvenFacts, show: str) -> set[Target]:
        """Returns each lineage at or above something that the answer shows or lists."""
        listed = {lineage for section in evidence.sections for lineage in section.listings}
        self._listed.update((grant.partition, lineage) for lineage in listed)
        runs: dict[str, list[SpooledHeader]] = defaultdict(list)
        for ref, node in evidence.nodes.items():
            self._parents[ref] = node.parents
            if ref.partition == grant.partition:
                self._first_hand.add(ref)
                runs[node.header.lineage].append(node.header)
        # In the order of the log, so a delegate's run comes after the run that delegates to it.
        for lineage, headers in runs.items():
            if show == NODES and self._runs.intersection(at_and_above(lineage)):
                for header in headers:
                    self._follow(header)
        return {prefix for lineage in (*listed, *runs) for prefix in at_and_above(lineage)}

    def _follow(self, header: SpooledHeader) -> None:
        self._in_runs.add(header.ref)
        if header.kind == kinds.DELEGATION:
            self._runs.add(delegated_lineage(header.core.delegation.to, header.ref.id))


def _may_cover(grant: Grant, target: Target) -> bool:
    if isinstance(target, Ref):
        return target.partition == grant.partition
    return is_under(target, grant.lineage) or is_under(grant.lineage, target)


class Unanswered(Exception):
    """The call failed. It is no `FednodeError`, so no reader can take it for a damaged bundle."""

    def __init__(self, error: FednodeError) -> None:
        super().__init__(str(error))
        self.error = error


class Patience:
    """The waiting that one owner has left in a fetch. What it sends earns some back.

    It is never more than at the start, so a quick beginning buys no long silence.
    """

    def __init__(self, seconds: int) -> None:
        self._most = seconds
        self._left = float(seconds)

    def replies(self, owner: Endpoint, request: api.FetchRequest) -> Iterator[api.FetchResponse]:
        replies, earned = owner.stream(request, api.FetchResponse), float(_SECONDS_A_CALL)
        while (reply := self._next(owner, replies, earned)) is not None:
            earned = len(reply.chunk) / SLOWEST_BYTES_A_SECOND
            yield reply

    def _next(
        self, owner: Endpoint, replies: Iterator[api.FetchResponse], earned: float
    ) -> api.FetchResponse | None:
        if self._left > 0:
            self._left = min(self._left + earned, self._most)
            began, timer = time.monotonic(), threading.Timer(self._timeout(), self._cut, [owner])
            timer.daemon = True
            timer.start()
            try:
                return next(replies, None)
            except FednodeError:
                if self._left > 0:
                    raise
            finally:
                timer.cancel()
                self._left -= time.monotonic() - began
        raise NoAnswer(
            f"{owner.partition} answers more slowly than the limit wait={self._most} allows",
            remedy=f"If you expect that, add --limit wait={4 * self._most}, or in Python "
            'limits={"wait": ...}.',
        )

    def _timeout(self) -> float:
        return min(self._left, threading.TIMEOUT_MAX)

    def _cut(self, owner: Endpoint) -> None:
        self._left = 0
        owner.close()


class Answer(io.RawIOBase):
    """One owner's chunks as a stream, to be checked while they arrive. `copy` gets each byte."""

    def __init__(self, replies: Iterator[api.FetchResponse], copy: BinaryIO) -> None:
        self.elsewhere: set[Ref] = set()
        self.behind = False
        self._replies = replies
        self._copy = copy
        self._chunk = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer) -> int:
        try:
            while not (size := self._chunk.readinto(buffer)):
                reply = next(self._replies, None)
                if reply is None:
                    break
                self._take(reply)
        except FednodeError as error:
            raise Unanswered(error) from error
        return size

    def _take(self, reply: api.FetchResponse) -> None:
        chunk = reply.chunk
        if allowance := current():
            # The reader counts what is in the chunks.
            allowance.hold(sum(_HELD_OF_A_REF + 2 * len(ref) for ref in reply.elsewhere))
        self._copy.write(chunk)
        self._chunk = io.BytesIO(chunk)
        self.elsewhere.update(map(Ref.parse, reply.elsewhere))
        self.behind |= reply.behind

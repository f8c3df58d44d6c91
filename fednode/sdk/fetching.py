"""The auditor's side: asks each owner in turn, and joins their answers into one bundle."""

from __future__ import annotations

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import BinaryIO

from fednode.errors import BadProof, FednodeError, NotFound
from fednode.files import StrPath, replacing
from fednode.graph.header import Header
from fednode.graph.names import is_under
from fednode.graph.refs import Ref
from fednode.partition.proposal import items_of, ref_of
from fednode.partition.selection import MAX_TARGETS, Target, parse_targets
from fednode.proof import bundle
from fednode.proof.report import INVALID, UNTRUSTED, Report
from fednode.proof.tokens import read_roots
from fednode.proof.verifier import read_anchors, verify_stream
from fednode.rpc.credentials import Grant, read_credential
from fednode.sdk.arguments import path_of, sizes_of
from fednode.sdk.endpoint import Remote
from fednode.trust.federation import Federation
from fednode.v1 import api_pb2 as api
from fednode.v1 import bundle_pb2


@dataclass(frozen=True)
class Gap:
    """Something that the bundle ends short of, and why."""

    partition: str
    target: str
    reason: str


@dataclass(frozen=True)
class Fetched:
    report: Report
    gaps: list[Gap]


def fetch(
    *targets: str,
    grants: Iterable[StrPath],
    trust: StrPath,
    out: StrPath,
    since: StrPath | Sequence[StrPath] | None = None,
    timestamp_root: StrPath | None = None,
) -> Fetched:
    """Writes `out` unless the answers are invalid or untrusted."""
    out = path_of("out", out)
    federation = Federation.read(path_of("trust", trust))
    wanted = parse_targets([ref_of(target) for target in targets])
    held = [read_credential(path_of("a grant", one), Grant) for one in items_of("grants", grants)]
    kept = read_anchors(since)
    roots = [] if timestamp_root is None else read_roots(path_of("timestamp_root", timestamp_root))
    with ExitStack() as stack:
        gathering = _Gathering(federation, held, stack, kept)
        gathering.gather(wanted)
        merged = stack.enter_context(tempfile.TemporaryFile())
        merged.writelines(bundle.encode(_merged(gathering.parts)))
        merged.seek(0)
        # A ref's ancestry may end at another owner, which `gaps` names. A run must be whole.
        runs = [target for target in wanted if isinstance(target, str)]
        report = verify_stream(merged, federation, expect=runs, since=kept, roots=roots)
        if report.verdict not in (INVALID, UNTRUSTED):
            merged.seek(0)
            with replacing(out) as stream:
                stream.writelines(iter(lambda: merged.read(2**20), b""))
    return Fetched(report, gathering.gaps)


@dataclass
class _Gathering:
    federation: Federation
    grants: Sequence[Grant]
    stack: ExitStack
    since: Sequence[bytes]
    parts: list[BinaryIO] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    # The parents of each node that has come, and the nodes that came from their own owner.
    _parents: dict[Ref, list[Ref]] = field(default_factory=dict)
    _first_hand: set[Ref] = field(default_factory=set)
    _in_runs: set[Ref] = field(default_factory=set)
    _failures: dict[Target, FednodeError] = field(default_factory=dict)

    def gather(self, targets: Sequence[Target]) -> None:
        asked: set[Target] = set()
        runs = [target for target in targets if isinstance(target, str)]
        wanted = list(targets)
        while wanted:
            asked.update(wanted)
            for grant, batch in self._by_grant(wanted):
                self._ask(grant, batch, runs)
            starts = [target for target in targets if isinstance(target, Ref)]
            wanted = sorted(self._second_hand([*starts, *self._in_runs]) - asked)
        for target in targets:
            if not self._has(target):
                raise self._why_not(target)
        for ref in sorted(self._second_hand([*starts, *self._in_runs])):
            self.gaps.append(Gap(ref.partition, str(ref), str(self._why_not(ref))))

    def _has(self, target: Target) -> bool:
        if isinstance(target, Ref):
            return target in self._first_hand
        return any(self._answers(grant, target) for grant in self.grants) and (
            target not in self._failures or bool(self._in_runs)
        )

    def _why_not(self, target: Target) -> FednodeError:
        if target in self._failures:
            return self._failures[target]
        owner = target.partition if isinstance(target, Ref) else target
        return NotFound(
            f"no grant that was given covers {target}",
            remedy=f"Ask the owner of {owner} for a grant, and pass it with --grant.",
        )

    def _answers(self, grant: Grant, target: Target) -> bool:
        if isinstance(target, Ref):
            return target.partition == grant.partition
        return is_under(target, grant.lineage) or is_under(grant.lineage, target)

    def _by_grant(self, targets: Sequence[Target]) -> Iterator[tuple[Grant, list[Target]]]:
        batches: dict[Grant, list[Target]] = defaultdict(list)
        for target in targets:
            for grant in self.grants:
                if self._answers(grant, target):
                    batches[grant].append(target)
        for grant, batch in batches.items():
            for at in range(0, len(batch), MAX_TARGETS):
                yield grant, batch[at : at + MAX_TARGETS]

    def _ask(self, grant: Grant, targets: Sequence[Target], runs: Sequence[str]) -> None:
        names = [
            grant.lineage if isinstance(one, str) and is_under(grant.lineage, one) else str(one)
            for one in targets
        ]
        part = self.stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        request = api.FetchRequest(targets=names, since=sizes_of(self.since, grant.partition))
        behind = False
        try:
            with closing(Remote(grant)) as owner:
                for reply in owner.stream(request, api.FetchResponse):
                    part.write(reply.chunk)
                    behind = reply.behind
        except FednodeError as error:
            for target in targets:
                # Another grant's "not covered" must not hide an owner that is down.
                if isinstance(self._failures.get(target), NotFound | None):
                    self._failures[target] = error
            return
        try:
            self._index(grant, part, runs)
        except FednodeError as error:
            raise BadProof(f"{grant.partition} sent no bundle: {error}") from error
        self.parts.append(part)
        if behind:
            reason = "it holds newer nodes, which no anchor covers yet"
            self.gaps.append(Gap(grant.partition, names[0], reason))

    def _index(self, grant: Grant, part: BinaryIO, runs: Sequence[str]) -> None:
        """Only to know what to ask for next. Nothing is believed until the whole is verified."""
        for record in _records(part):
            if record.HasField("entry"):
                header = Header.parse(record.entry.header)
                self._parents[header.ref] = header.parents
                if header.ref.partition == grant.partition:
                    self._first_hand.add(header.ref)
                    if any(is_under(header.core.lineage, run) for run in runs):
                        self._in_runs.add(header.ref)

    def _second_hand(self, starts: Sequence[Ref]) -> set[Ref]:
        """The ancestors that their owners have not shown."""
        reached, pending = set(starts), list(starts)
        while pending:
            fresh = set(self._parents.get(pending.pop(), ())) - reached
            reached |= fresh
            pending += fresh
        return reached - self._first_hand


def _records(part: BinaryIO) -> Iterator[bundle_pb2.Record]:
    part.seek(0)
    return bundle.read_records(part)


def _merged(parts: Sequence[BinaryIO]) -> Iterator[bundle_pb2.Record]:
    """Manifests come first, once each. Sections are simply put one after another."""
    notes: dict[bytes, None] = {}
    for part in parts:
        for record in _records(part):
            if not record.HasField("manifest"):
                break
            notes[record.manifest] = None
    for note in notes:
        yield bundle_pb2.Record(manifest=note)
    for part in parts:
        yield from (record for record in _records(part) if not record.HasField("manifest"))

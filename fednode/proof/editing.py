"""Narrowing and merging bundles, with no key and no manifest. One body is in memory at a time."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import BinaryIO

from fednode.errors import BadFile, BadProof, InvalidInput, Malformed, NotFound
from fednode.files import StrPath, opened, replacing
from fednode.graph import kinds
from fednode.graph.body import withholding
from fednode.graph.hashing import algorithm_of
from fednode.graph.names import is_under
from fednode.graph.refs import Ref
from fednode.proof import bundle, census
from fednode.proof.expectations import Given, Target, parse_targets, relied_on
from fednode.proof.governance import event_hash, reachable
from fednode.proof.outline import Outline, Part
from fednode.tlog.multiproof import narrowed_multi
from fednode.trust.history import prefixes_of
from fednode.v1 import bundle_pb2 as pb


@dataclass(frozen=True)
class Edited:
    """What the written file holds. Only `verify` says what it proves."""

    nodes: int
    dropped: int
    # The lineages that have a census proof.
    lineages: list[str]
    # The names of the fields that this edit closed.
    withheld: list[str] = field(default_factory=list)
    # Targets and field names that matched nothing.
    unmatched: list[str] = field(default_factory=list)


def merge(paths: Sequence[StrPath], out: StrPath) -> Edited:
    if not paths:
        raise InvalidInput("no bundle was named")
    refs: set[Ref] = set()
    lineages: set[str] = set()
    with ExitStack() as stack:
        streams = []
        for path in paths:
            stream, outline = _load(path, stack)
            streams.append(stream)
            refs.update(outline.nodes)
            lineages.update(proof.lineage for part in outline.parts for proof in part.proofs)
        with replacing(out) as written:
            written.writelines(bundle.encode(bundle.merged(streams)))
    return Edited(len(refs), 0, sorted(lineages))


def narrow(
    path: StrPath,
    out: StrPath,
    *,
    keep: Given = None,
    withhold: str | Collection[str] = (),
    withhold_all: bool = False,
) -> Edited:
    """With no `keep`, every node stays. A ref keeps its ancestry, and a lineage its runs."""
    targets = parse_targets(keep)
    names = {withhold} if isinstance(withhold, str) else set(withhold)
    with ExitStack() as stack:
        stream, outline = _load(path, stack)
        narrowing = _Narrowing(outline, targets, names, withhold_all)
        if not narrowing.kept and not any(narrowing.proofs):
            raise NotFound(
                f"nothing in {path} matches what was to be kept",
                remedy="Name a whole ref or a lineage that `fednode verify --json` shows in it.",
            )
        with replacing(out) as written:
            written.writelines(bundle.encode(narrowing.records(stream)))
    return Edited(
        len(narrowing.kept),
        len(outline.nodes) - len(narrowing.kept),
        sorted({proof.lineage for proofs in narrowing.proofs for proof in proofs}),
        sorted(narrowing.closed),
        [*_unmatched(targets, outline), *sorted(names - narrowing.names_met)],
    )


def _load(path: StrPath, stack: ExitStack) -> tuple[BinaryIO, Outline]:
    """A private copy, since it is read twice and may be a pipe or change meanwhile."""
    try:
        copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        with opened(path) as stream:
            shutil.copyfileobj(stream, copy)
        copy.seek(0)
        outline = Outline.read(copy)
        copy.seek(0)
    except OSError as error:
        raise BadFile(f"cannot copy {path} to a temporary file: {error.strerror}") from error
    except (BadProof, InvalidInput, Malformed) as error:
        raise BadFile(
            f"{path} cannot be edited: {error}",
            remedy="Name a bundle of nodes or runs that `fednode verify` does not call invalid.",
        ) from error
    return copy, outline


def _unmatched(targets: Sequence[Target], outline: Outline) -> list[str]:
    proofs = [proof for part in outline.parts for proof in part.proofs]
    lineages = {header.core.lineage for header in outline.nodes.values()}
    lineages.update(proof.lineage for proof in proofs)
    lineages.update(run.lineage for proof in proofs for run in proof.runs)
    known = {*outline.nodes, *(top for lineage in lineages for top in prefixes_of(lineage))}
    return [str(target) for target in dict.fromkeys(targets) if target not in known]


class _Narrowing:
    def __init__(
        self, outline: Outline, targets: Sequence[Target], names: set[str], withhold_all: bool
    ) -> None:
        self._outline = outline
        self._names, self._withhold_all = names, withhold_all
        self.kept = set(outline.nodes)
        self.proofs = [part.proofs for part in outline.parts]
        self.names_met: set[str] = set()
        self.closed: set[str] = set()
        # Nodes that are kept only because a kept one rests on them, and so lose their bodies.
        self._sealed: set[Ref] = set()
        if targets:
            lineages = {target for target in targets if isinstance(target, str)}
            self._choose([target for target in targets if isinstance(target, Ref)], lineages)
            self.proofs = [_proofs_within(part, lineages) for part in outline.parts]

    def records(self, stream: BinaryIO) -> Iterator[pb.Record]:
        sections = zip(self._outline.parts, self.proofs, strict=True)
        stays = True
        for record in bundle.read_records(stream):
            if record.HasField("head"):
                part, proofs = next(sections)
                kept = {index for index, one in part.entries.items() if one.ref in self.kept}
                stays = bool(kept or proofs)
            if not stays or record.HasField("census") or record.HasField("history"):
                continue
            if record.HasField("entry"):
                if record.entry.index in kept:
                    yield pb.Record(entry=self._entry(record.entry, part))
            elif record.HasField("inclusion"):
                tree = part.checkpoint
                if part.anchor is not None:
                    kept.add(tree.size - 1)
                hashes = narrowed_multi(part.leaves(), tree.size, record.inclusion.hashes, kept)
                yield pb.Record(inclusion=pb.Inclusion(hashes=hashes))
                yield from (pb.Record(census=proof) for proof in proofs)
            else:
                yield record
        yield from (pb.Record(history=history) for history in self._histories())

    def _choose(self, refs: Sequence[Ref], lineages: set[str]) -> None:
        nodes, histories = self._outline.nodes, self._outline.histories
        pending = [ref for ref in refs if ref in nodes]
        if histories:
            behind = reachable((nodes[ref].envelope.history for ref in pending), histories)
            events = {histories[digest].event for digest in behind if digest in histories}
            pending += (ref for ref, header in nodes.items() if event_hash(header) in events)
        kept = set(pending)
        while pending:
            fresh = {ref for ref in nodes[pending.pop()].parents if ref in nodes} - kept
            kept |= fresh
            pending += fresh
        kept.update(
            ref
            for ref, one in nodes.items()
            if lineages.intersection(prefixes_of(one.core.lineage))
        )
        kept |= self._about(kinds.OUTCOME, kept)
        for header in [nodes[ref] for ref in kept]:
            foreign = [ref for ref in header.parents if ref.partition != header.ref.partition]
            kept.update(r for r in foreign if r in nodes and nodes[r].core.kind in kinds.MESSAGES)
            self._sealed.update(ref for ref in (*foreign, *relied_on(header)) if ref in nodes)
        kept.update(ref for ref in self._sealed if nodes[ref].core.kind == kinds.POLICY)
        self._sealed -= kept
        self.kept = kept | self._about(kinds.ERASURE, kept) | self._sealed

    def _about(self, kind: str, subjects: set[Ref]) -> set[Ref]:
        nodes = self._outline.nodes.items()
        return {ref for ref, one in nodes if one.core.kind == kind and one.parents[0] in subjects}

    def _entry(self, entry: pb.Entry, part: Part) -> pb.Entry:
        header = part.entries[entry.index]
        self.names_met.update(one.name for one in entry.body.fields)
        if header.ref in self._sealed or not entry.HasField("body"):
            return pb.Entry(index=entry.index, header=entry.header)
        opened_now = (one.name for one in entry.body.fields if not one.commitment)
        closing = {name for name in opened_now if self._withhold_all or name in self._names}
        self.closed |= closing
        body = withholding(entry.body, algorithm_of(header.ref.id), lambda n: n not in closing)
        return pb.Entry(index=entry.index, header=entry.header, body=body)

    def _histories(self) -> list[pb.History]:
        nodes, histories = self._outline.nodes, self._outline.histories
        if not histories:
            return []
        gone = {event_hash(header) for ref, header in nodes.items() if ref not in self.kept}
        left = {digest: one for digest, one in histories.items() if one.event not in gone}
        reached = reachable((nodes[ref].envelope.history for ref in self.kept), left)
        return [left[digest] for digest in sorted(reached & left.keys())]


def _proofs_within(part: Part, lineages: set[str]) -> list[pb.CensusProof]:
    """A proof of more than is kept would name other runs, so it is cut down to what is."""
    kept = {}
    for proof in part.proofs:
        if lineages.intersection(prefixes_of(proof.lineage)):
            kept[proof.lineage] = proof
            continue
        for lineage in sorted(lineages):
            if is_under(lineage, proof.lineage):
                kept[lineage] = census.narrowed(proof, lineage)
    return list(kept.values())

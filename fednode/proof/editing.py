"""Narrowing and merging bundles, with no key and no manifest. One body is in memory at a time."""

from __future__ import annotations

import tempfile
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import BinaryIO

from fednode.errors import BadFile, BadProof, InvalidInput, Malformed, NotFound
from fednode.file_writing import replacing
from fednode.files import StrPath, opened
from fednode.graph.limits.allowance import limited
from fednode.graph.names import is_reserved
from fednode.graph.refs import Ref
from fednode.proof import bundle
from fednode.proof.asked import Given, parse_targets
from fednode.proof.redaction.narrowing import Narrowing
from fednode.proof.redaction.outline import Outline
from fednode.proof.trusted_core.completeness import at_and_above
from fednode.proof.trusted_core.expectations import Target
from fednode.proof.trusted_core.spool import SpooledBodies


@dataclass(frozen=True)
class Edited:
    """What the written file holds. Only `verify` says what it proves."""

    nodes: int
    dropped: int
    # The lineages that have a census proof, the partition's own apart.
    lineages: list[str]
    # The names of the fields that this edit closed.
    withheld: list[str] = field(default_factory=list)
    # Those of them that hold a withheld value, and the nodes whose headers do.
    copies: list[str] = field(default_factory=list)
    in_headers: list[str] = field(default_factory=list)
    # The runs of nodes that stay only because a kept decision rests on them.
    other_runs: list[str] = field(default_factory=list)
    # Targets that matched nothing.
    unmatched: list[str] = field(default_factory=list)
    # Names to withhold that were closed already, so that copies of their values were not sought.
    unsought: list[str] = field(default_factory=list)
    # The withheld names whose values stand in the nodes of `in_headers`.
    in_headers_from: list[str] = field(default_factory=list)


def merge(paths: Sequence[StrPath], out: StrPath) -> Edited:
    if not paths:
        raise InvalidInput("no bundle was named")
    refs: set[Ref] = set()
    lineages: set[str] = set()
    with limited(), ExitStack() as stack:
        streams = []
        for path in paths:
            stream, outline = _load(path, stack)
            streams.append(stream)
            refs.update(outline.nodes)
            lineages.update(proof.lineage for part in outline.parts for proof in part.proofs)
        with replacing(out, private=True) as written:
            written.writelines(bundle.encode(bundle.merged(streams)))
    return Edited(len(refs), 0, _of_runs(lineages))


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
    with limited(), ExitStack() as stack:
        stream, outline = _load(path, stack, SpooledBodies())
        narrowing = Narrowing(outline, targets, names, withhold_all)
        if not narrowing.kept and not any(narrowing.proofs):
            raise NotFound(
                f"nothing in {path} matches what was to be kept",
                remedy="Name a whole ref or a lineage that `fednode verify --json` shows in it.",
            )
        with replacing(out, private=True) as written:
            written.writelines(bundle.encode(narrowing.records(stream)))
    return Edited(
        len(narrowing.kept),
        len(outline.nodes) - len(narrowing.kept),
        _of_runs({proof.lineage for proofs in narrowing.proofs for proof in proofs}),
        sorted(narrowing.closed),
        sorted(narrowing.withholding.copies),
        narrowing.withholding.in_headers,
        narrowing.other_runs,
        _unmatched(targets, outline),
        [] if withhold_all else sorted(narrowing.withholding.unsought),
        sorted(narrowing.withholding.in_headers_from),
    )


def _of_runs(lineages: set[str]) -> list[str]:
    return sorted(lineage for lineage in lineages if not is_reserved(lineage))


def _load(
    path: StrPath, stack: ExitStack, spool: SpooledBodies | None = None
) -> tuple[BinaryIO, Outline]:
    """A private copy, since it is read twice and may be a pipe or change meanwhile."""
    try:
        copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        with limited() as allowance, opened(path) as stream:
            while chunk := stream.read(2**20):
                allowance.check_size(copy.tell() + len(chunk))
                copy.write(chunk)
        copy.seek(0)
        outline = Outline.read(copy, spool)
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
    known = {*outline.nodes, *(top for lineage in lineages for top in at_and_above(lineage))}
    return [str(target) for target in dict.fromkeys(targets) if target not in known]

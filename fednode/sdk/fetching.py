"""The auditor's side: gathers each owner's part, verifies the whole, and writes one bundle."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from os import PathLike
from typing import Unpack

from fednode.errors import InvalidInput
from fednode.files import StrPath, check_not_an_input, replacing
from fednode.graph.allowance import Raised, limited
from fednode.partition.proposal import items_of, ref_of
from fednode.partition.selection import GOVERNANCE, RUNS, Ask, Target
from fednode.proof import bundle
from fednode.proof.expectations import Expected
from fednode.proof.gaps import Demand
from fednode.proof.report import INVALID, UNTRUSTED, Report
from fednode.proof.tokens import read_roots
from fednode.proof.verifier import read_anchors, read_bundle
from fednode.rpc.credentials import Grant, read_credential
from fednode.sdk.arguments import path_of
from fednode.sdk.asking import Filters, ask_for, is_short_ref, only_of
from fednode.sdk.gathering import Gap, Gathering, Unsound
from fednode.trust.federation import Federation


@dataclass(frozen=True)
class Fetched:
    report: Report
    gaps: list[Gap]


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
    """Writes `out` unless the answers are invalid or untrusted."""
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
    expected = replace(_expected(ask), demand=Demand.of(allow, strict))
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
        return replace(Expected.of(expect_runs=names), bounds=ask.period)
    if ask.show == GOVERNANCE:
        return Expected.of(expect_governance=names)
    return Expected.of(expect=None if ask.only else names)

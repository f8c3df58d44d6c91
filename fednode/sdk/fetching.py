"""The auditor's side: gathers each owner's part, verifies the whole, and writes one bundle."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Unpack

from fednode.errors import InvalidInput
from fednode.files import StrPath, replacing
from fednode.partition.proposal import items_of, ref_of
from fednode.partition.selection import GOVERNANCE, RUNS, Ask, Target
from fednode.proof import bundle
from fednode.proof.report import INVALID, UNTRUSTED, Report
from fednode.proof.tokens import read_roots
from fednode.proof.verifier import read_anchors, verify_stream
from fednode.rpc.credentials import Grant, read_credential
from fednode.sdk.arguments import path_of
from fednode.sdk.asking import Filters, ask_for, is_short_ref, only_of
from fednode.sdk.gathering import Gap, Gathering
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
    **filters: Unpack[Filters],
) -> Fetched:
    """Writes `out` unless the answers are invalid or untrusted."""
    out = path_of("out", out)
    federation = Federation.read(path_of("trust", trust))
    only = only_of(filters, Filters.__annotations__)
    ask = Ask.of(ask_for([ref_of(target) for target in targets], show, only, ()))
    for target in ask.targets:
        _check_owned(target, federation)
    held = [read_credential(path_of("a grant", one), Grant) for one in items_of("grants", grants)]
    kept = read_anchors(since)
    roots = [] if timestamp_root is None else read_roots(path_of("timestamp_root", timestamp_root))
    with ExitStack() as stack:
        gathering = Gathering(federation, held, stack, kept, ask.show, only)
        gathering.gather(ask.targets)
        merged = stack.enter_context(tempfile.TemporaryFile())
        merged.writelines(bundle.encode(bundle.merged(gathering.parts)))
        merged.seek(0)
        report = verify_stream(merged, federation, since=kept, roots=roots, **_expected(ask))
        if report.verdict not in (INVALID, UNTRUSTED):
            merged.seek(0)
            with replacing(out) as stream:
                stream.writelines(iter(lambda: merged.read(2**20), b""))
    return Fetched(report, gathering.gaps)


def _check_owned(target: Target, federation: Federation) -> None:
    if isinstance(target, str) and is_short_ref(target) and not federation.partitions_under(target):
        raise InvalidInput(
            f"{target} looks like a short ref, which only its owner can expand",
            remedy="Give the whole ref, or a lineage.",
        )


def _expected(ask: Ask) -> dict[str, Any]:
    """A ref's ancestry may end at another owner, which `gaps` names. The rest must be whole."""
    names = [str(target) for target in ask.targets]
    if ask.show in (RUNS, GOVERNANCE):
        return {f"expect_{ask.show}": names}
    return {"expect": [] if ask.only else [one for one in ask.targets if isinstance(one, str)]}

"""Commands for an auditor who holds a bundle."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fednode.cli import expectations, leaving
from fednode.cli.confining import Limit, confined
from fednode.cli.options import (
    HERE,
    Directory,
    Json,
    Out,
    Since,
    TimestampRoot,
    Trust,
    group,
)
from fednode.cli.output import answer, conclude, count, warn
from fednode.cli.progress import progress

if TYPE_CHECKING:
    from fednode.proof.editing import Edited

app = group()


@app.command(epilog="Example: fednode verify decision.fedproof --trust federation.txt")
@confined
def verify(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The bundle, or a fork proof.")],
    trust: Trust,
    expect: expectations.Whole = None,
    expect_runs: expectations.Runs = None,
    expect_absent: expectations.Absent = None,
    expect_governance: expectations.Governance = None,
    after: expectations.After = None,
    before: expectations.Before = None,
    since: Since = None,
    max_age: expectations.MaxAge = None,
    timestamp_root: TimestampRoot = None,
    allow: expectations.Allow = None,
    strict: expectations.Strict = False,
    _limit: Limit = None,
    _directory: Directory = HERE,
    as_json: Json = False,
) -> None:
    """Check a bundle, offline. Exits 0 verified, 1 invalid, 3 insufficient or 4 untrusted."""
    from fednode.proof import verifier

    not_before = None if max_age is None else expectations.ago(max_age)
    with progress("Verifying"):
        report = verifier.verify(
            file,
            trust=trust,
            expect=expect,
            expect_runs=expect_runs,
            expect_absent=expect_absent,
            expect_governance=expect_governance,
            after=after,
            before=before,
            since=since,
            not_before=not_before,
            timestamp_root=timestamp_root,
            allow=allow,
            strict=strict,
        )
    conclude(report, as_json)


@app.command(
    epilog="Example: fednode narrow all.fedproof --keep bank.example/payments/run-42 "
    "--withhold account --out run.fedproof"
)
@confined
def narrow(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The bundle.")],
    out: Out,
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="TARGET", help="Keep only this ref's ancestry, or lineage. Repeats."),
    ] = None,
    withhold: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="Close this field, and any that holds its value. Repeats."
        ),
    ] = None,
    withhold_all: Annotated[
        bool, typer.Option("--withhold-all", help="Close every field, and the text of every rule.")
    ] = False,
    _limit: Limit = None,
    _directory: Directory = HERE,
    as_json: Json = False,
) -> None:
    """Make a bundle that shows less. It needs no key and no manifest."""
    from fednode.proof import editing

    with progress("Narrowing"):
        edited = editing.narrow(
            file, out, keep=keep, withhold=withhold or (), withhold_all=withhold_all
        )
    _describe(edited, out, as_json)


@app.command(epilog="Example: fednode merge bank.fedproof vendor.fedproof --out both.fedproof")
@confined
def merge(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="The bundles.")],
    out: Out,
    _limit: Limit = None,
    _directory: Directory = HERE,
    as_json: Json = False,
) -> None:
    """Join bundles into one. It needs no key and no manifest."""
    from fednode.proof import editing

    with progress("Merging"):
        edited = editing.merge(files, out)
    _describe(edited, out, as_json)


def _describe(edited: Edited, out: Path, as_json: bool) -> None:
    for name in edited.unmatched:
        warn(f"warning: {name!r} matched nothing")
    dropped = f", and dropped {edited.dropped:,}" if edited.dropped else ""
    answer(
        as_json,
        {"out": str(out), **asdict(edited)},
        f"wrote {out}: kept {count(edited.nodes, 'node')}{dropped}",
        *(f"  census proof: {lineage}" for lineage in edited.lineages),
        *(f"  withheld: {name}" for name in edited.withheld),
        *leaving.copies(edited.copies),
        *leaving.other_runs(edited.other_runs),
    )
    for line in (*leaving.in_headers(edited.in_headers), *leaving.unsought(edited.unsought)):
        warn(line)

"""The `report` command."""

from __future__ import annotations

import hashlib
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fednode.cli.auditing import _ago
from fednode.cli.options import HERE, Directory, Json, Out, Since, TimestampRoot, Trust, group
from fednode.cli.output import conclude, warn
from fednode.cli.progress import progress
from fednode.errors import InvalidInput
from fednode.files import opened, write_file

if TYPE_CHECKING:
    from fednode.proof.report import Report

app = group()


@app.command(
    epilog="Example: fednode report decision.fedproof --trust federation.txt --out report.html"
)
def report(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The bundle.")],
    trust: Trust,
    out: Out,
    expect: Annotated[
        list[str] | None,
        typer.Option(metavar="TARGET", help="Require a ref's whole ancestry, or a whole lineage."),
    ] = None,
    expect_runs: Annotated[
        list[str] | None,
        typer.Option(metavar="LINEAGE", help="Require the whole list of the runs under it."),
    ] = None,
    expect_absent: Annotated[
        list[str] | None,
        typer.Option(metavar="LINEAGE", help="Require proof that nothing is at or under it."),
    ] = None,
    expect_governance: Annotated[
        list[str] | None,
        typer.Option(metavar="REF", help="Require every governance event behind it."),
    ] = None,
    since: Since = None,
    max_age: Annotated[
        str | None,
        typer.Option(
            metavar="SPAN", help="Require it to be true as of at most this long ago, as in 1h."
        ),
    ] = None,
    timestamp_root: TimestampRoot = None,
    _directory: Directory = HERE,
    as_json: Json = False,
) -> None:
    """Verify a bundle, and write it as one HTML page. Exits as `verify` does."""
    from fednode.proof.verifier import verify

    for source in (file, trust, timestamp_root, *(since or ())):
        if source is not None and source.exists() and out.exists() and out.samefile(source):
            raise InvalidInput(
                f"the page would replace {source}", remedy="Give --out another file."
            )
    required = [
        (option, target)
        for option, targets in (
            ("--expect", expect),
            ("--expect-runs", expect_runs),
            ("--expect-absent", expect_absent),
            ("--expect-governance", expect_governance),
        )
        for target in targets or ()
    ]
    options = [word for anchor in since or () for word in ("--since", anchor.name)]
    if max_age is not None:
        options += ("--max-age", max_age)
    if timestamp_root is not None:
        options += ("--timestamp-root", timestamp_root.name)
    with progress("verifying and drawing"):
        found = verify(
            file,
            trust=trust,
            expect=expect,
            expect_runs=expect_runs,
            expect_absent=expect_absent,
            expect_governance=expect_governance,
            since=since,
            not_before=None if max_age is None else _ago(max_age),
            timestamp_root=timestamp_root,
        )
        write_page(found, out, file, trust, required, options)
    if not as_json:
        warn(f"wrote {out}")
    conclude(found, as_json, page=str(out))


def write_page(
    found: Report,
    out: Path,
    bundle: Path,
    trust: Path,
    required: Sequence[tuple[str, str]],
    options: Sequence[str] = (),
) -> None:
    """The page gets passed on, so it names files without their directories."""
    from fednode.report.page import render

    words = ["fednode", "verify", bundle.name, "--trust", trust.name, *options]
    words += (word for pair in required for word in pair)
    # A pipe cannot be read again.
    digests = {path.name: _sha256(path) for path in (bundle, trust) if path.is_file()}
    write_file(out, render(found, command=shlex.join(words), expect=required, digests=digests))


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with opened(path) as stream:
        while chunk := stream.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()

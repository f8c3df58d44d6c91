"""The `report` command."""

from __future__ import annotations

import hashlib
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fednode.cli import expectations
from fednode.cli.confining import Limit, confined
from fednode.cli.options import HERE, Directory, Json, Out, Since, TimestampRoot, Trust, group
from fednode.cli.output import conclude, warn
from fednode.cli.progress import progress
from fednode.files import check_not_an_input, opened, write_file

if TYPE_CHECKING:
    from fednode.proof.report import Report

app = group()


@app.command(
    epilog="Example: fednode report decision.fedproof --trust federation.txt --out report.html"
)
@confined
def report(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The bundle.")],
    trust: Trust,
    out: Out,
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
    """Verify a bundle, and write it as one HTML page. Exits as `verify` does."""
    from fednode.proof.verifier import verify

    check_not_an_input(out, file, trust, timestamp_root, *(since or ()))
    required = [
        (option, target)
        for option, targets in (
            ("--expect", expect),
            ("--expect-runs", expect_runs),
            ("--after", after and [after]),
            ("--before", before and [before]),
            ("--expect-absent", expect_absent),
            ("--expect-governance", expect_governance),
            ("--since", [anchor.name for anchor in since or ()]),
            ("--max-age", max_age and [max_age]),
            ("--timestamp-root", timestamp_root and [timestamp_root.name]),
        )
        for target in targets or ()
    ]
    options = [word for code in allow or () for word in ("--allow", code)] + ["--strict"] * strict
    options += (word for limit in _limit or () for word in ("--limit", limit))
    with progress("Verifying and drawing"):
        found = verify(
            file,
            trust=trust,
            expect=expect,
            expect_runs=expect_runs,
            expect_absent=expect_absent,
            expect_governance=expect_governance,
            after=after,
            before=before,
            since=since,
            not_before=None if max_age is None else expectations.ago(max_age),
            timestamp_root=timestamp_root,
            allow=allow,
            strict=strict,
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
    strict = "--strict" in options
    page = render(found, command=shlex.join(words), expect=required, strict=strict, digests=digests)
    write_file(out, page, private=True)


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with opened(path) as stream:
        while chunk := stream.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()

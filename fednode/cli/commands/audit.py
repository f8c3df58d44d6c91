"""Commands by which an auditor fetches, checks and passes on bundles."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fednode.cli import disclosure_options, verify_options
from fednode.cli.bundle_limits import Limit, confined
from fednode.cli.help import HelpSection
from fednode.cli.options import (
    HERE,
    IgnoredDirectory,
    Json,
    Out,
    Since,
    Targets,
    TimestampRoot,
    Trust,
)
from fednode.cli.output import answer, conclude, count, say, warn
from fednode.cli.progress import progress
from fednode.file_writing import check_not_an_input
from fednode.report import disclosure_summary

if TYPE_CHECKING:
    from fednode.proof.editing import Edited
    from fednode.proof.rerun.audit import Audit

app = HelpSection("Audit")


@app.command(
    epilog="Example: fednode fetch REF --grant bank.grant --grant vendor.grant "
    "--trust federation.txt --out decision.fedproof"
)
@confined
def fetch(
    targets: Targets,
    grant: Annotated[
        list[Path],
        typer.Option(metavar="FILE", help="A grant file from one partition's owner. Repeatable."),
    ],
    trust: Trust,
    out: Out,
    runs: disclosure_options.Runs = False,
    governance: disclosure_options.Governance = False,
    kinds: disclosure_options.Kinds = None,
    zones: disclosure_options.Zones = None,
    after: disclosure_options.After = None,
    before: disclosure_options.Before = None,
    since: Since = None,
    timestamp_root: TimestampRoot = None,
    allow: verify_options.Allow = None,
    strict: verify_options.Strict = False,
    _limit: Limit = None,
    _directory: IgnoredDirectory = HERE,
    as_json: Json = False,
) -> None:
    """Download a bundle from the peers that gave you grants, and verify it.

    It follows the work from one company to the next, and joins their answers in one file. The exit
    code is that of `fednode verify`.
    """
    from fednode.sdk.client import fetch as fetching

    with progress("Fetching"):
        fetched = fetching.fetch(
            *targets,
            grants=grant,
            trust=trust,
            out=out,
            show=disclosure_options.shown(runs, governance),
            since=since,
            timestamp_root=timestamp_root,
            allow=allow,
            strict=strict,
            **disclosure_options.filters(kinds, zones, after, before),
        )
    for gap in fetched.gaps:
        warn(f"The bundle lacks the part from {gap.partition}: {gap.reason}")
    conclude(fetched.report, as_json, gaps=[asdict(gap) for gap in fetched.gaps])


@app.command(epilog="Example: fednode verify decision.fedproof --trust federation.txt")
@confined
def verify(
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE", help="A bundle (.fedproof), or a proof from `fednode fork export`."
        ),
    ],
    trust: Trust,
    expect: verify_options.Whole = None,
    expect_runs: verify_options.Runs = None,
    expect_absent: verify_options.Absent = None,
    expect_governance: verify_options.Governance = None,
    after: verify_options.After = None,
    before: verify_options.Before = None,
    since: Since = None,
    max_age: verify_options.MaxAge = None,
    timestamp_root: TimestampRoot = None,
    allow: verify_options.Allow = None,
    strict: verify_options.Strict = False,
    _limit: Limit = None,
    _directory: IgnoredDirectory = HERE,
    as_json: Json = False,
) -> None:
    """Check offline that a bundle is authentic and has not been tampered with.

    It checks the signatures and proofs, and re-runs the policy's decisions. To also check that
    nothing was left out, say what you expect with --expect.

    Exits 0 if verified, 1 if invalid, 3 if the evidence is insufficient, and 4 if its signers are
    not in your manifest.
    """
    from fednode.proof import verifier

    not_before = None if max_age is None else verify_options.ago(max_age)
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


@app.command(epilog="Example: fednode audit run.fedproof --trust federation.txt --rules mine.toml")
@confined
def audit(
    file: Annotated[Path, typer.Argument(metavar="BUNDLE", help="The bundle (.fedproof).")],
    trust: Trust,
    rules: Annotated[
        Path, typer.Option(metavar="FILE", help="Your rules, written as a policy in TOML.")
    ],
    expect: verify_options.Whole = None,
    expect_runs: verify_options.Runs = None,
    expect_absent: verify_options.Absent = None,
    expect_governance: verify_options.Governance = None,
    after: verify_options.After = None,
    before: verify_options.Before = None,
    since: Since = None,
    max_age: verify_options.MaxAge = None,
    timestamp_root: TimestampRoot = None,
    allow: verify_options.Allow = None,
    strict: verify_options.Strict = False,
    _limit: Limit = None,
    _directory: IgnoredDirectory = HERE,
    as_json: Json = False,
) -> None:
    """Verify a bundle, then check its steps against your own rules.

    Exits 1 if any step breaks them, and otherwise 3 if any step cannot be judged.
    """
    from fednode.proof.rerun import audit as auditing
    from fednode.proof.trusted_core.findings import INVALID, UNTRUSTED
    from fednode.report.audit_lines import audited_report_lines, step_facts

    with progress("Verifying and judging"):
        found = auditing.audit(
            file,
            trust=trust,
            rules=rules,
            expect=expect,
            expect_runs=expect_runs,
            expect_absent=expect_absent,
            expect_governance=expect_governance,
            after=after,
            before=before,
            since=since,
            not_before=None if max_age is None else verify_options.ago(max_age),
            timestamp_root=timestamp_root,
            allow=allow,
            strict=strict,
        )
    tell = warn if as_json else say
    first, *rest = audited_report_lines(found.report)
    for line in (f"The bundle is {first}", *rest):
        tell(line)
    if found.report.verdict in (INVALID, UNTRUSTED):
        tell("No step was judged.")
        raise typer.Exit(found.exit_code)
    for row in found.rows:
        node = row.node
        answer(
            as_json,
            row.to_json(),
            f"{row.result}  {node.ref}  {'observed  ' * node.observed}{node.lineage}  {node.name}",
            *(f"  {one.rule} [{one.result}]: {one.reason}" for one in row.checks),
            *(f"  {fact}" for fact in step_facts(row)),
        )
    for line in _audit_summary(found):
        tell(line)
    for warning in found.warnings:
        warn(f"warning: {warning}")
    raise typer.Exit(found.exit_code)


def _audit_summary(found: Audit) -> Iterator[str]:
    from fednode.proof.rerun.own_rules import FAILED, NOT_JUDGED, WARNED

    if not found.steps:
        yield "The bundle shows no step, so nothing was judged. Ask its owner for the runs' nodes."
        return
    failed, unjudged, warned = map(found.count, (FAILED, NOT_JUDGED, WARNED))
    warnings = f" ({warned:,} with a warning)" if warned else ""
    yield (
        f"Of {count(found.steps, 'step')}, {failed:,} failed your rules, {unjudged:,} could not be "
        f"judged, and {found.steps - failed - unjudged:,} passed{warnings}."
    )
    undecided = {one.rule for row in found.rows for one in row.checks if not one.applies}
    for rule, steps in found.applied.items():
        if rule in undecided:
            note = ", and may apply to more"
        else:
            note = "" if steps else ". If it should have, check its spelling"
        yield f"  {rule} applied to {count(steps, 'step')}{note}"
    if not found.report:
        yield "The bundle is insufficient, so this is no pass. Its findings are above."
    whole = count(len(found.report.runs), "run")
    yield f"The bundle shows {whole} whole. This says nothing of steps that it leaves out."


@app.command(
    epilog="Example: fednode report decision.fedproof --trust federation.txt --out report.html"
)
@confined
def report(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The bundle (.fedproof).")],
    trust: Trust,
    out: Out,
    expect: verify_options.Whole = None,
    expect_runs: verify_options.Runs = None,
    expect_absent: verify_options.Absent = None,
    expect_governance: verify_options.Governance = None,
    after: verify_options.After = None,
    before: verify_options.Before = None,
    since: Since = None,
    max_age: verify_options.MaxAge = None,
    timestamp_root: TimestampRoot = None,
    allow: verify_options.Allow = None,
    strict: verify_options.Strict = False,
    _limit: Limit = None,
    _directory: IgnoredDirectory = HERE,
    as_json: Json = False,
) -> None:
    """Verify a bundle, and write an HTML report of it.

    The report is one file that opens offline. The exit code is that of `fednode verify`.
    """
    from fednode.cli.report_file import write_page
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
            not_before=None if max_age is None else verify_options.ago(max_age),
            timestamp_root=timestamp_root,
            allow=allow,
            strict=strict,
        )
        write_page(found, out, file, trust, required, options)
    if not as_json:
        warn(f"wrote {out}")
    conclude(found, as_json, page=str(out))


@app.command(
    epilog="Example: fednode narrow all.fedproof --keep bank.example/payments/run-42 "
    "--withhold account --out run.fedproof"
)
@confined
def narrow(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The bundle (.fedproof).")],
    out: Out,
    keep: Annotated[
        list[str] | None,
        typer.Option(
            metavar="TARGET",
            help="Keep only the runs under this lineage, or this ref and all that led to it. "
            "Repeatable.",
        ),
    ] = None,
    withhold: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Redact this field, and any other that contains its value. Repeatable.",
        ),
    ] = None,
    withhold_all: Annotated[
        bool, typer.Option("--withhold-all", help="Redact every field, and the text of every rule.")
    ] = False,
    _limit: Limit = None,
    _directory: IgnoredDirectory = HERE,
    as_json: Json = False,
) -> None:
    """Redact a bundle: make a copy with fewer nodes or fields.

    It needs no key and checks no signature, so verify the result.
    """
    from fednode.proof import editing

    with progress("Narrowing"):
        edited = editing.narrow(
            file, out, keep=keep, withhold=withhold or (), withhold_all=withhold_all
        )
    _show_edit(edited, out, as_json)
    for line in disclosure_summary.withheld_totals(withhold):
        warn(line)


@app.command(epilog="Example: fednode merge bank.fedproof vendor.fedproof --out both.fedproof")
@confined
def merge(
    files: Annotated[list[Path], typer.Argument(metavar="FILE", help="The bundles (.fedproof).")],
    out: Out,
    _limit: Limit = None,
    _directory: IgnoredDirectory = HERE,
    as_json: Json = False,
) -> None:
    """Combine several bundles into one.

    It needs no key and checks no signature, so verify the result.
    """
    from fednode.proof import editing

    with progress("Merging"):
        edited = editing.merge(files, out)
    _show_edit(edited, out, as_json)


def _show_edit(edited: Edited, out: Path, as_json: bool) -> None:
    for name in edited.unmatched:
        warn(f"warning: {name!r} matched nothing")
    dropped = f", and dropped {edited.dropped:,}" if edited.dropped else ""
    answer(
        as_json,
        {"out": str(out), **asdict(edited)},
        f"wrote {out}: kept {count(edited.nodes, 'node')}{dropped}",
        *(f"  census proof: {lineage}" for lineage in edited.lineages),
        *(f"  withheld: {name}" for name in edited.withheld),
        *disclosure_summary.copies(edited.copies),
        *disclosure_summary.other_runs(edited.other_runs),
    )
    for line in (
        *disclosure_summary.in_headers(edited.in_headers, edited.in_headers_from),
        *disclosure_summary.unsought(edited.unsought),
    ):
        warn(line)

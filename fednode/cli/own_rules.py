"""The `audit` command."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fednode.cli import expectations
from fednode.cli.confining import Limit, confined
from fednode.cli.options import HERE, Directory, Json, Since, TimestampRoot, Trust, group
from fednode.cli.output import answer, count, report_lines, say, warn
from fednode.cli.progress import progress

if TYPE_CHECKING:
    from fednode.proof.rerun.audit import Audit

app = group()


@app.command(epilog="Example: fednode audit run.fedproof --trust federation.txt --rules mine.toml")
@confined
def audit(
    file: Annotated[Path, typer.Argument(metavar="BUNDLE", help="The bundle.")],
    trust: Trust,
    rules: Annotated[Path, typer.Option(metavar="FILE", help="Your own policy, in TOML.")],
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
    """Verify a bundle, then judge its steps by your own rules.

    Exits 1 if any step fails, and otherwise 3 if any cannot be judged.
    """
    from fednode.proof.report import INVALID, UNTRUSTED
    from fednode.proof.rerun import audit as auditing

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
            not_before=None if max_age is None else expectations.ago(max_age),
            timestamp_root=timestamp_root,
            allow=allow,
            strict=strict,
        )
    tell = warn if as_json else say
    first, *rest = report_lines(found.report)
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
        )
    for line in _summary(found):
        tell(line)
    raise typer.Exit(found.exit_code)


def _summary(found: Audit) -> Iterator[str]:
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

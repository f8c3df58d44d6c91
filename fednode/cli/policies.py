"""Commands that read the history of a partition's policies, at its peer or in a bundle."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fednode.cli import expectations
from fednode.cli.confining import Limit, confined
from fednode.cli.options import HERE, Directory, Json, TokenFile, group, reach
from fednode.cli.output import answer, emit, report_lines, say, warn
from fednode.cli.progress import progress
from fednode.errors import InvalidInput, NotFound

if TYPE_CHECKING:
    from collections.abc import Sequence

    from fednode.report.policy_diff import Version
    from fednode.report.policy_log import PolicyLog

app = group()

Bundle = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Answer from this bundle, not a peer.")
]
BundleTrust = Annotated[
    Path | None,
    typer.Option("--trust", metavar="MANIFEST", help="Verify the bundle under this manifest."),
]
_POLICY = "A policy's ref or short ref, or a draft's file."


@app.command(epilog="Example: fednode policy log --bundle run.fedproof --trust federation.txt")
@confined
def log(
    bundle: Bundle = None,
    trust: BundleTrust = None,
    allow: expectations.Allow = None,
    _limit: Limit = None,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """List who set or revoked which policy, and when. For a bundle, exits as verify does."""
    logs, code = _logs(bundle, trust, allow, directory, token)
    for one in logs:
        if as_json:
            for row in one.rows():
                emit(row)
        else:
            for line in one.lines():
                say(line)
        if bundle is not None:
            (warn if as_json else say)(one.standing)
    if not logs:
        warn("The bundle shows no policy and no decision.")
    raise typer.Exit(code)


@app.command(epilog="Example: fednode policy diff 5f1c09ab draft.toml -C bank")
@confined
def diff(
    old: Annotated[str, typer.Argument(metavar="OLD", help=_POLICY)],
    new: Annotated[str, typer.Argument(metavar="NEW", help=_POLICY)],
    bundle: Bundle = None,
    trust: BundleTrust = None,
    allow: expectations.Allow = None,
    _limit: Limit = None,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Show what differs between two policies. For a bundle, exits as verify does."""
    from fednode.report.policy_diff import Diff

    needs_none = bundle is None and trust is None and Path(old).is_file() and Path(new).is_file()
    logs, code = ([], 0) if needs_none else _logs(bundle, trust, allow, directory, token)
    (was, before), (now, after) = (_version(one, logs) for one in (old, new))
    found = Diff.of(before, after)
    answer(
        as_json,
        {"old": was, "new": now, **found.to_json()},
        f"--- {was}",
        f"+++ {now}",
        *found.lines(),
    )
    if bundle is not None:
        for one in logs:
            if any(node.ref in (was, now) for node in one.events):
                (warn if as_json else say)(one.standing)
    raise typer.Exit(code)


def _logs(
    bundle: Path | None,
    trust: Path | None,
    allow: list[str] | None,
    directory: Path,
    token: Path | None,
) -> tuple[list[PolicyLog], int]:
    """With the code to exit with. A bundle that proves nothing ends the command."""
    from fednode.graph import kinds
    from fednode.graph.names import own_lineage
    from fednode.proof.report import INVALID, UNTRUSTED
    from fednode.proof.verifier import examine
    from fednode.report.policy_log import PolicyLog, logs_in

    if bundle is None and trust is None:
        with reach(directory, token) as peer:
            events = list(peer.query(own_lineage(peer.partition, kinds.POLICY)))
            return [PolicyLog(peer.partition, events)], 0
    if bundle is None or trust is None:
        raise InvalidInput(
            "a bundle is verified before it is read",
            remedy="Give both --bundle FILE and --trust MANIFEST.",
        )
    with progress("Verifying"):
        report, evidence = examine(bundle, trust=trust, allow=allow)
    lines = report_lines(report)
    for line in lines[:1] if report else lines:
        warn(line)
    if report.verdict in (INVALID, UNTRUSTED):
        raise typer.Exit(report.exit_code)
    return logs_in(report, evidence), report.exit_code


def _version(given: str, logs: Sequence[PolicyLog]) -> tuple[str, Version]:
    from fednode.admission.new_policies import policy_files
    from fednode.admission.policy import parse_policy
    from fednode.admission.policy_fields import policy_values
    from fednode.graph import kinds
    from fednode.graph.fields.values import encode_fields
    from fednode.graph.refs import ShortRef
    from fednode.report.policy_diff import Version

    if Path(given).is_file() or given.endswith(".toml"):
        with policy_files(given) as files:
            parse_policy(*files)
            return given, Version.of(encode_fields(policy_values(*files)))
    events = (node for one in logs for node in one.events)
    policies = {node.header.ref: node for node in events if node.kind == kinds.POLICY}
    try:
        node = policies[ShortRef.parse(given).only_match(policies)]
    except NotFound:
        raise NotFound(
            f"there is no policy {given}", remedy="List them with `fednode policy log`."
        ) from None
    return node.ref, Version.of(node.encoded_fields)

"""Commands that record steps, settle those that wait for a person, and manage the policy."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fednode.cli import verify_options
from fednode.cli.bundle_limits import Limit, confined
from fednode.cli.help import HelpSection
from fednode.cli.options import HERE, Bundle, BundleTrust, Directory, Json, TokenFile, pairs, reach
from fednode.cli.output import (
    EXIT_INVALID,
    answer,
    complain,
    count,
    emit,
    emit_node,
    kind_of,
    report_lines,
    say,
    warn,
)
from fednode.cli.progress import progress
from fednode.errors import FednodeError, InvalidInput, NewerFormat, NotFound

if TYPE_CHECKING:
    from collections.abc import Sequence

    from fednode.graph.node import Node
    from fednode.report.policy_diff import PolicyVersion
    from fednode.report.policy_log import PolicyLog
    from fednode.sdk.client.client import Client
    from fednode.sdk.client.governance import Review

app = HelpSection("Record and govern")
policy = app.group("policy", "Set, test and compare the rules that admit or refuse steps.")

_POLICY = "A policy's ref, or the first digits of its hash, or a TOML file."
PolicyFile = Annotated[Path, typer.Argument(metavar="FILE", help="The policy, in TOML.")]
Lineage = Annotated[
    str | None, typer.Option(metavar="LINEAGE", help="Only the runs under this lineage.")
]
Actor = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Your name, for the record. Default: your token's actor."),
]


@app.command(epilog="Example: fednode commit run.jsonl -C bank")
def commit(
    file: Annotated[
        str,
        typer.Argument(
            metavar="FILE", help="One JSON object on each line, or - for standard input."
        ),
    ],
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Submit steps from a JSON Lines file, to be judged and recorded.

    Exits 1 if any step was refused. A file that fits in one request is stored whole or not at all.
    A larger one is sent in parts, and an error says how far it got.

    Write raw bytes as base64 text, and add "encodings": {"NAME": "base64"} beside "fields".
    """
    from fednode.cli.proposal_lines import read_batches
    from fednode.files import opened

    refused = False
    source = "standard input" if file == "-" else file
    with (
        nullcontext(sys.stdin.buffer) if file == "-" else opened(file) as stream,
        reach(directory, token) as peer,
    ):
        stored_to = 0
        try:
            for batch in read_batches(stream, source):
                try:
                    with progress(f"Committing lines {batch.lines[0]:,} to {batch.lines[-1]:,}"):
                        results = peer.send(batch.proposals)
                except FednodeError as error:
                    raise batch.locate(error) from None
                stored_to = batch.lines[-1]
                for proposal, result in zip(batch.proposals, results, strict=True):
                    node, key = result.node, proposal.key
                    row = {"key": key or None, "ref": node.ref, "kind": node.kind}
                    marked = row | {"observed": True} if node.observed else row
                    totals = [one.to_json() for one in result.totals]
                    answer(
                        as_json,
                        marked | ({"totals": totals} if totals else {}),
                        f"{node.ref}  {kind_of(node):<10}  {key}".rstrip(),
                    )
                    if result.is_refusal:
                        refused = True
                        complain(result.refused())
                        for detail in filter(None, (one.detail for one in result.totals)):
                            warn(f"  the engine said: {detail}")
        except FednodeError:
            if stored_to:
                warn(f"Lines 1 to {stored_to:,} were committed before this error.")
            raise
    if not stored_to:
        warn(f"Nothing was committed: {source} has no proposal.")
    raise typer.Exit(EXIT_INVALID if refused else 0)


@app.command("import", epilog="Example: fednode import run.json --lineage bank.example/cage/run-1")
def import_(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="OpenTelemetry traces or logs, or a CAGE bundle.")
    ],
    lineage: Annotated[
        str,
        typer.Option(
            "--lineage",
            metavar="LINEAGE",
            help="The name of the new run. Traces each get a run under it.",
        ),
    ],
    topology: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Check a CAGE bundle against this topology, and store both."
        ),
    ] = None,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Import OpenTelemetry traces or a CAGE bundle.

    The steps have already run, so they are marked as observed, and no policy judges them. Exits 1
    if a CAGE bundle is invalid.
    """
    from fednode.cli import import_report
    from fednode.integrations.cage import InvalidCageBundle
    from fednode.integrations.importing import import_file
    from fednode.integrations.otlp.importing import ImportedTraces

    try:
        with reach(directory, token) as peer, import_report.watched() as tell:
            imported = import_file(peer, file, lineage, topology=topology, progress=tell)
    except InvalidCageBundle as invalid:
        rows = [{"code": p.code, "path": p.path, "message": p.message} for p in invalid.problems]
        answer(
            as_json,
            {"valid": False, "problems": rows},
            f"invalid: {count(len(rows), 'problem')}. Nothing was imported.",
            *(f"  {p.code} at {p.path}: {p.message}" for p in invalid.problems),
        )
        raise typer.Exit(EXIT_INVALID) from None
    summary = imported.summary if isinstance(imported, ImportedTraces) else None
    nodes = count((summary and summary.new_nodes) or len(imported.nodes), "observed node")
    row: dict[str, object] = {"valid": True, "lineage": lineage, "nodes": len(imported.nodes)}
    row["replayed"] = imported.replayed
    if not imported.nodes:
        lines = ["Nothing was imported."]
    elif imported.replayed:
        lines = [f"{lineage} already has these {nodes}. Nothing changed."]
    else:
        lines = [f"Imported {nodes} into {lineage}."]
    if summary is not None:
        draw = import_report.drawing_command(summary.runs, lineage, directory, token)
        row |= summary.to_json() | {"draw": draw}
        lines += import_report.summary_lines(summary, draw)
    answer(as_json, row, *lines)


@app.command(epilog="Example: fednode approve bank.example@sha256:5f1c... --token approver.token")
def approve(
    ref: Annotated[
        str | None,
        typer.Argument(metavar="REF", help="The refusal to approve. Leave it out to list them."),
    ] = None,
    note: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Your reason, for the record.")
    ] = None,
    actor: Actor = None,
    lineage: Lineage = None,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Approve a refused step, or list those that wait for a person.

    This is the human in the loop. An approval allows one retry of exactly that step.
    """
    with reach(directory, token) as peer:
        if ref is not None:
            node = peer.approve(peer.expand(ref), actor=_acting(actor, token), note=note)
            so_far = _approvals_so_far(peer, node.parents[0])
            more = so_far.get("approvals_lacking")
            said = (
                f"Approved, as {node.ref}. It still needs {count(more, 'approval')}."
                if more
                else f"Approved one retry, as {node.ref}"
            )
            answer(as_json, node.to_json(), said, *_unmet_lines(so_far))
            return
        _check_spelling(peer, lineage)
        waiting = 0
        for node in peer.waiting(lineage):
            waiting += 1
            so_far = _approvals_so_far(peer, node.ref)
            if as_json:
                emit_node(node, **so_far)
                continue
            for line in _waiting_lines(node, so_far):
                say(line)
    if not waiting and not as_json:
        say("Nothing waits for an approval.")


@app.command(epilog='Example: fednode deny 5f1c --note "Unknown payee" --token approver.token')
def deny(
    ref: Annotated[
        str | None,
        typer.Argument(metavar="REF", help="The refusal to deny. Leave it out to list them."),
    ] = None,
    note: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="Your reason, for the record and for the agent."),
    ] = None,
    actor: Actor = None,
    lineage: Lineage = None,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Say no to a refused step, and end its wait for good.

    The agent is told who denied it, and the note. Any approval that is still unused is cancelled.
    """
    if ref is None:
        approve(lineage=lineage, directory=directory, token=token, as_json=as_json)
        return
    with reach(directory, token) as peer:
        node = peer.deny(peer.expand(ref), actor=_acting(actor, token), note=note)
        answer(as_json, node.to_json(), f"Denied for good, as {node.ref}")


def _approvals_so_far(peer: Client, refusal: str) -> dict[str, Any]:
    from fednode.v1 import api_pb2 as api

    try:
        read = peer.endpoint.call(
            api.ReadStandingRequest(refusal=refusal, explain=True), api.ReadStandingResponse
        )
    except NewerFormat:
        # A peer of the first release takes one approval for each refusal.
        return {}
    return {
        "approvals_lacking": read.needed - read.given,
        "approved_by": list(read.approvers),
        "unmet_rules": [
            {
                "rule": one.rule,
                "given": one.given,
                "needed": one.needed,
                "approver": one.approver if one.HasField("approver") else None,
            }
            for one in read.unmet
        ],
    }


def _unmet_lines(so_far: dict[str, Any]) -> Iterator[str]:
    for one in so_far.get("unmet_rules", ()):
        line = f"    {one['rule']} has {one['given']} of {count(one['needed'], 'approval')}"
        if one["approver"]:
            line += f", and counts an approver only if: {' '.join(one['approver'].split())}"
        elif one["approver"] is not None:
            line += ", and counts only certain approvers"
        yield line


def _waiting_lines(node: Node, so_far: dict[str, Any]) -> Iterator[str]:
    record, row = node.record, node.to_json()
    yield node.ref
    yield f"  {record['kind']} {node.name!r} by {node.actor!r}, in {node.lineage}, at {row['time']}"
    for failure in record["failures"]:
        yield f"  refused by {failure['rule']}: {failure['reason']}"
    if so_far:
        given = ", ".join(map(repr, so_far["approved_by"]))
        needs = count(so_far["approvals_lacking"], "approval")
        yield f"  approved by {given}, and still needs {needs}" if given else f"  needs {needs}"
        yield from _unmet_lines(so_far)
    yield f"  labels: {', '.join(node.envelope.labels) or 'none'}"
    # The approver must see all that they approve, so nothing is cut short.
    if record["record"]:
        yield f"  record: {json.dumps(record['record'], ensure_ascii=False)}"
    for name, value in row["fields"].items():
        yield f"    {name} = {json.dumps(value, ensure_ascii=False)}"
    if node.types:
        yield f"  types: {json.dumps(node.types, ensure_ascii=False)}"
    yield ""


@app.command(epilog="Example: fednode resolve REF --ok --result '\"TX-1\"' -C bank")
def resolve(
    ref: Annotated[str, typer.Argument(metavar="REF", help="The step that has no outcome.")],
    ok: Annotated[bool, typer.Option("--ok", help="It ran, and succeeded.")] = False,
    failed: Annotated[bool, typer.Option("--failed", help="It ran, and failed.")] = False,
    retry: Annotated[
        bool, typer.Option("--retry", help="It had no effect, and may run again.")
    ] = False,
    result: Annotated[
        str | None, typer.Option(metavar="JSON", help="The value that it returned.")
    ] = None,
    field: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=JSON", help="A field to record in the outcome. Repeatable."),
    ] = None,
    actor: Actor = None,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Record what happened to a step that has no outcome.

    After a crash, a step may be in doubt: it was admitted, and nobody knows whether it ran. Find
    out, then give one of --ok, --failed and --retry.
    """
    chosen = [name for name, given in (("ok", ok), ("failed", failed), ("retry", retry)) if given]
    if len(chosen) != 1:
        raise InvalidInput(
            "give exactly one of --ok, --failed and --retry",
            remedy="First find out whether the step took effect.",
        )
    texts = pairs("--field", field) | ({} if result is None else {"result": result})
    fields = {name: _json_value(name, text) for name, text in texts.items()}
    with reach(directory, token) as peer:
        node = peer.resolve(peer.expand(ref), chosen[0], fields, actor=_acting(actor, token))
    answer(as_json, node.to_json(), f"Recorded {chosen[0]}, as {node.ref}")


def _json_value(name: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise InvalidInput(
            f"the value of {name!r} is not JSON",
            remedy="Put text in double quotes, as in '\"TX-1\"'.",
        ) from None


@app.command(epilog="Example: fednode replay --lineage bank.example/payments -C bank")
def replay(
    lineage: Lineage = None,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Re-run the recorded decisions, and list any that come out differently.

    Each step is judged by the policy that was in force for it. Exits 1 if any decision differs.
    """
    with reach(directory, token) as peer, progress("Replaying"):
        _check_spelling(peer, lineage)
        review = peer.replay(lineage)
    _show_review(review, "differ", as_json)
    raise typer.Exit(EXIT_INVALID if review.differing else 0)


@policy.command("set", epilog="Example: fednode policy set policy.toml -C bank")
def set_policy(
    file: PolicyFile,
    actor: Actor = None,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Put a policy in force, and show how it differs from the last."""
    from fednode.admission.policy import policy_files
    from fednode.graph import kinds
    from fednode.graph.names import own_lineage
    from fednode.report.policy_diff import PolicyDiff, PolicyVersion

    warnings: list[str] = []
    with policy_files(file) as files, reach(directory, token) as peer:
        lineage = own_lineage(peer.partition, kinds.POLICY)
        before = peer.query(lineage, kind=kinds.POLICY, headers_only=True)
        refs = [one.ref for one in before]
        node = peer.set_policy(*files, actor=_acting(actor, token), warn=warnings.append)
        old = (
            PolicyVersion.of(peer.get(refs[-1]).encoded_fields) if refs else PolicyVersion(typed="")
        )
    diff = PolicyDiff.of(old, PolicyVersion.of(node.encoded_fields))
    # Standard output has only the ref, for scripts.
    # Setting the policy in force again starts nothing anew.
    totals = {
        one.name: "carries on" if one.since or node.ref in refs else "starts at zero"
        for one in node.header.core.policy.totals
    }
    fates = (f"The total {name!r} {fate}." for name, fate in totals.items())
    for line in () if as_json else (*diff.lines(), *fates):
        warn(line)
    _show_warnings(warnings)
    said = {"diff": diff.to_json(), "totals": totals, "warnings": warnings}
    answer(as_json, node.to_json() | said, node.ref)


@policy.command(epilog="Example: fednode policy revoke bank.example@sha256:5f1c... -C bank")
def revoke(
    ref: Annotated[
        str, typer.Argument(metavar="REF", help="The policy's ref, from `fednode policy log`.")
    ],
    actor: Actor = None,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Revoke a policy.

    If it is the one in force, every step is refused until you set another.
    """
    with reach(directory, token) as peer:
        node = peer.revoke_policy(peer.expand(ref), actor=_acting(actor, token))
    answer(as_json, node.to_json(), node.ref)


@policy.command("test", epilog="Example: fednode policy test draft.toml -C bank")
def test_policy(
    file: PolicyFile,
    examples: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Use these steps and their expected verdicts, and no peer."
        ),
    ] = None,
    lineage: Lineage = None,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Dry-run a policy on the recorded steps, and list the decisions that would change.

    With --examples, it exits 1 if a verdict is not the one expected.
    """
    from fednode.admission.policy import policy_files

    if examples is not None:
        if lineage is not None or token is not None:
            raise InvalidInput(
                "--examples asks no peer, so it takes neither --lineage nor --token",
                remedy="Leave that option out.",
            )
        from fednode.cli.policy_examples import show_tried
        from fednode.peer.policy_examples.running import try_examples

        with policy_files(file) as files:
            tried = try_examples(*files, examples)
        raise typer.Exit(show_tried(tried, examples, as_json))
    with policy_files(file) as files, reach(directory, token) as peer:
        _check_spelling(peer, lineage)
        _show_review(peer.test_policy(*files, lineage=lineage), "would change", as_json)


@policy.command(epilog="Example: fednode policy log --bundle run.fedproof --trust federation.txt")
@confined
def log(
    bundle: Bundle = None,
    trust: BundleTrust = None,
    allow: verify_options.Allow = None,
    _limit: Limit = None,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """List who set or revoked each policy, and when.

    With --bundle, the exit code is that of `fednode verify`.
    """
    logs, code = _policy_logs(bundle, trust, allow, directory, token)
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


@policy.command(epilog="Example: fednode policy diff 5f1c09ab draft.toml -C bank")
@confined
def diff(
    old: Annotated[str, typer.Argument(metavar="OLD", help=_POLICY)],
    new: Annotated[str, typer.Argument(metavar="NEW", help=_POLICY)],
    bundle: Bundle = None,
    trust: BundleTrust = None,
    allow: verify_options.Allow = None,
    _limit: Limit = None,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Show the differences between two policies.

    With --bundle, the exit code is that of `fednode verify`.
    """
    from fednode.report.policy_diff import PolicyDiff

    needs_none = bundle is None and trust is None and Path(old).is_file() and Path(new).is_file()
    logs, code = ([], 0) if needs_none else _policy_logs(bundle, trust, allow, directory, token)
    (was, before), (now, after) = (_policy_version(one, logs) for one in (old, new))
    found = PolicyDiff.of(before, after)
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


def _policy_logs(
    bundle: Path | None,
    trust: Path | None,
    allow: list[str] | None,
    directory: Path,
    token: Path | None,
) -> tuple[list[PolicyLog], int]:
    """With the code to exit with. A bundle that proves nothing ends the command."""
    from fednode.graph import kinds
    from fednode.graph.names import own_lineage
    from fednode.proof.trusted_core.findings import INVALID, UNTRUSTED
    from fednode.proof.verifier import examine
    from fednode.report.policy_log import PolicyLog, logs_in

    if bundle is None and trust is None:
        with reach(directory, token) as peer:
            events = list(peer.query(own_lineage(peer.partition, kinds.POLICY)))
            return [PolicyLog(peer.partition, events)], 0
    if bundle is None or trust is None:
        raise InvalidInput(
            "--bundle and --trust go together",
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


def _policy_version(given: str, logs: Sequence[PolicyLog]) -> tuple[str, PolicyVersion]:
    from fednode.admission.policy import parse_policy, policy_files
    from fednode.admission.policy_fields import policy_values
    from fednode.graph import kinds
    from fednode.graph.fields.values import encode_fields
    from fednode.graph.user_input import ShortRef
    from fednode.report.policy_diff import PolicyVersion

    if Path(given).is_file() or given.endswith(".toml"):
        with policy_files(given) as files:
            parse_policy(*files)
            return given, PolicyVersion.of(encode_fields(policy_values(*files)))
    events = (node for one in logs for node in one.events)
    policies = {node.header.ref: node for node in events if node.kind == kinds.POLICY}
    try:
        node = policies[ShortRef.parse(given).only_match(policies)]
    except NotFound:
        raise NotFound(
            f"there is no policy {given}", remedy="List them with `fednode policy log`."
        ) from None
    return node.ref, PolicyVersion.of(node.encoded_fields)


def _acting(actor: str | None, token: Path | None) -> str | None:
    from fednode.partition.auth.caller import UNNAMED_OWNER

    return actor or (None if token else UNNAMED_OWNER)


def _check_spelling(peer: Client, lineage: str | None) -> None:
    from fednode.sdk.client.nearest_lineage import check_spelling

    check_spelling(peer, lineage)


def _show_warnings(warnings: list[str]) -> None:
    for warning in warnings:
        warn(f"warning: {warning}")


def _show_review(review: Review, verb: str, as_json: bool) -> None:
    _show_warnings(review.warnings)
    for result, found in (("differs", review.differing), ("not re-checked", review.not_rechecked)):
        for one in found:
            node = one.node
            if as_json:
                change = {"was": one.was, "now": one.now, "rules": one.rules} if one.now else {}
                place = {"ref": node.ref, "lineage": node.lineage, "name": node.name}
                emit({**place, "result": result, "why": one.why, **change})
            else:
                by = f" by {', '.join(one.rules)}" if one.rules else ""
                what = f"{one.was} -> {one.now}{by}" if one.now else f"{result}: {one.why}"
                say(f"{node.ref}  {node.lineage}  {node.name}  {what}")
    (warn if as_json else say)(
        f"Of {count(review.decisions, 'decision')}, {len(review.differing):,} {verb}, "
        f"and {len(review.not_rechecked):,} could not be re-checked."
    )

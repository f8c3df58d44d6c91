"""Commands for policies, approvals, steps in doubt and replay."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fednode.cli import policies
from fednode.cli.options import HERE, Directory, Json, TokenFile, group, pairs, reach
from fednode.cli.output import EXIT_INVALID, answer, count, emit, say, warn
from fednode.cli.progress import progress
from fednode.errors import InvalidInput

if TYPE_CHECKING:
    from fednode.graph.node import Node
    from fednode.sdk.client.client import Client
    from fednode.sdk.client.governance import Review

app = group()
policy = group("The rules that admit or refuse each step.")
policy.add_typer(policies.app)
app.add_typer(policy, name="policy")

PolicyFile = Annotated[Path, typer.Argument(metavar="FILE", help="The policy, in TOML.")]
Lineage = Annotated[str | None, typer.Option(metavar="L", help="Only this run, or prefix of runs.")]
Actor = Annotated[
    str | None, typer.Option(metavar="A", help="Who you are. Default: the token's actor.")
]

# The actor of someone who holds the directory, and gives no name.
_OPERATOR = "operator"


@policy.command("set", epilog="Example: fednode policy set policy.toml -C bank")
def set_policy(
    file: PolicyFile,
    actor: Actor = None,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Commit a policy, make it the one in force, and show what that changes."""
    from fednode.admission.new_policies import policy_files
    from fednode.graph import kinds
    from fednode.graph.names import own_lineage
    from fednode.report.policy_diff import Diff, Version

    warnings: list[str] = []
    with policy_files(file) as files, reach(directory, token) as peer:
        lineage = own_lineage(peer.partition, kinds.POLICY)
        before = peer.query(lineage, kind=kinds.POLICY, headers_only=True)
        refs = [one.ref for one in before]
        node = peer.set_policy(*files, actor=_acting(actor, token), warn=warnings.append)
        old = Version.of(peer.get(refs[-1]).encoded_fields) if refs else Version(typed="")
    diff = Diff.of(old, Version.of(node.encoded_fields))
    # Standard output holds only the ref, for scripts.
    for line in () if as_json else diff.lines():
        warn(line)
    _show_warnings(warnings)
    answer(as_json, node.to_json() | {"diff": diff.to_json(), "warnings": warnings}, node.ref)


@policy.command(epilog="Example: fednode policy revoke bank.example@sha256:5f1c... -C bank")
def revoke(
    ref: Annotated[str, typer.Argument(metavar="REF", help="The policy.")],
    actor: Actor = None,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Revoke a policy. If it is in force, every step is refused until another is set."""
    with reach(directory, token) as peer:
        node = peer.revoke_policy(peer.expand(ref), actor=_acting(actor, token))
    answer(as_json, node.to_json(), node.ref)


@policy.command("test", epilog="Example: fednode policy test draft.toml -C bank")
def test_policy(
    file: PolicyFile,
    lineage: Lineage = None,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Try a draft on the recorded steps, and list the verdicts that would change."""
    from fednode.admission.new_policies import policy_files

    with policy_files(file) as files, reach(directory, token) as peer:
        _check_spelling(peer, lineage)
        _show_review(peer.test_policy(*files, lineage=lineage), "would change", as_json)


@app.command(epilog="Example: fednode replay --lineage bank.example/payments -C bank")
def replay(
    lineage: Lineage = None,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Make each recorded decision again, and list those that differ. Exits 1 if any does."""
    with reach(directory, token) as peer, progress("Replaying"):
        _check_spelling(peer, lineage)
        review = peer.replay(lineage)
    _show_review(review, "differ", as_json)
    raise typer.Exit(EXIT_INVALID if review.differing else 0)


@app.command(epilog="Example: fednode approve bank.example@sha256:5f1c... --token approver.token")
def approve(
    ref: Annotated[str | None, typer.Argument(metavar="[REF]", help="The refusal.")] = None,
    note: Annotated[str | None, typer.Option(metavar="TEXT", help="Why, for the record.")] = None,
    actor: Actor = None,
    lineage: Lineage = None,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """List the refusals that wait for an approval, or approve one."""
    with reach(directory, token) as peer:
        if ref is not None:
            fields = None if note is None else {"note": note}
            node = peer.approve(peer.expand(ref), actor=_acting(actor, token), fields=fields)
            answer(as_json, node.to_json(), f"Approved one retry, as {node.ref}")
            return
        _check_spelling(peer, lineage)
        waiting = 0
        for node in peer.waiting(lineage):
            waiting += 1
            answer(as_json, node.to_json(), *_waiting_lines(node))
    if not waiting and not as_json:
        say("Nothing waits for an approval.")


@app.command(epilog="Example: fednode resolve REF --ok --result '\"TX-1\"' -C bank")
def resolve(
    ref: Annotated[str, typer.Argument(metavar="REF", help="The step that has no outcome.")],
    ok: Annotated[bool, typer.Option("--ok", help="It took effect.")] = False,
    failed: Annotated[bool, typer.Option("--failed", help="It ran, and failed.")] = False,
    retry: Annotated[
        bool, typer.Option("--retry", help="It took no effect, and may run again.")
    ] = False,
    result: Annotated[str | None, typer.Option(metavar="JSON", help="What it returned.")] = None,
    field: Annotated[
        list[str] | None, typer.Option(metavar="NAME=JSON", help="A field of the outcome. Repeats.")
    ] = None,
    actor: Actor = None,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Record what really became of a step that is in doubt, or permit a retry."""
    chosen = [name for name, given in (("ok", ok), ("failed", failed), ("retry", retry)) if given]
    if len(chosen) != 1:
        raise InvalidInput("give exactly one of --ok, --failed and --retry")
    texts = pairs("--field", field) | ({} if result is None else {"result": result})
    fields = {name: _json_value(name, text) for name, text in texts.items()}
    with reach(directory, token) as peer:
        node = peer.resolve(peer.expand(ref), chosen[0], fields, actor=_acting(actor, token))
    answer(as_json, node.to_json(), f"Recorded {chosen[0]}, as {node.ref}")


def _acting(actor: str | None, token: Path | None) -> str | None:
    return actor or (None if token else _OPERATOR)


def _json_value(name: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise InvalidInput(
            f"the value of {name!r} is not JSON",
            remedy="Put text in double quotes, as in '\"TX-1\"'.",
        ) from None


def _waiting_lines(node: Node) -> Iterator[str]:
    record, row = node.record, node.to_json()
    yield node.ref
    yield f"  {record['kind']} {node.name!r} by {node.actor!r}, in {node.lineage}, at {row['time']}"
    for failure in record["failures"]:
        yield f"  refused by {failure['rule']}: {failure['reason']}"
    yield f"  labels: {', '.join(node.envelope.labels) or 'none'}"
    # The approver must see all that they approve, so nothing is cut short.
    if record["record"]:
        yield f"  record: {json.dumps(record['record'], ensure_ascii=False)}"
    for name, value in row["fields"].items():
        yield f"    {name} = {json.dumps(value, ensure_ascii=False)}"
    if node.types:
        yield f"  types: {json.dumps(node.types, ensure_ascii=False)}"
    yield ""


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

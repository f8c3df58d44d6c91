"""Commands by which an owner decides what auditors see, and what nobody sees again."""

from __future__ import annotations

import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fednode.cli import disclosure_options
from fednode.cli.help import HelpSection
from fednode.cli.options import HERE, Directory, Json, Out, Since, Targets, TokenFile, reach
from fednode.cli.output import (
    EXIT_INSUFFICIENT,
    answer,
    count,
    emit,
    node_line,
    say,
    warn,
    warn_if_git_would_add,
)
from fednode.cli.progress import progress
from fednode.errors import InvalidInput
from fednode.report import disclosure_summary

if TYPE_CHECKING:
    from fednode.graph.node import Node
    from fednode.sdk.client.disclosure_summary import Disclosed
    from fednode.sdk.client.erasure import Erasure, ErasurePlace

app = HelpSection("Give out evidence")
grants = app.group("grant", "Let an auditor fetch bundles from this peer.")

_WHERE = {
    "field": "the field {field}",
    "sent": "the field {field}, sent to {partition}. Only {partition} can erase its copy",
    "own-event": "the field {field} of a policy, a grant or the like, which cannot be erased",
    "header": "its header or a field's name, which cannot be erased{source}",
    "key": "its key, which cannot be erased{source}",
    "damaged": "its fields are damaged, so they could not be searched",
}


@app.command(
    epilog="Example: fednode disclose bank.example/run-42 --reveal amount --out run.fedproof"
)
def disclose(
    targets: Targets,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="The bundle to write.")] = None,
    preview: Annotated[
        bool,
        typer.Option("--preview", help="Print what the bundle would contain, and write no file."),
    ] = False,
    reveal: disclosure_options.Reveal = None,
    reveal_all: disclosure_options.RevealAll = False,
    withhold: disclosure_options.Withhold = None,
    runs: disclosure_options.Runs = False,
    governance: disclosure_options.Governance = False,
    kinds: disclosure_options.Kinds = None,
    zones: disclosure_options.Zones = None,
    after: disclosure_options.After = None,
    before: disclosure_options.Before = None,
    since: Since = None,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Write a bundle: an audit trail that others can verify offline.

    Every field's value is redacted unless you name it with --reveal, or give --reveal-all. Use
    --preview to see what the bundle would show.
    """
    from fednode.sdk.client.nearest_lineage import probably_meant

    if out is None and not preview:
        raise InvalidInput(
            "give --out FILE, or --preview", remedy="Use --preview to see what it would show."
        )
    scope = disclosure_options.scope(
        disclosure_options.filters(kinds, zones, after, before), reveal, reveal_all, withhold
    )
    show = disclosure_options.shown(runs, governance)
    with reach(directory, token) as peer, progress("Disclosing"):
        for target in targets:
            if "/" in target and "@" not in target and (meant := probably_meant(peer, target)):
                warn(f"This peer has no run under {target}. Did you mean {meant}?")
        if preview or out is None:
            disclosed, nodes = peer.preview(*targets, show=show, since=since, **scope)
        else:
            disclosed, nodes = peer.disclose(*targets, out=out, show=show, since=since, **scope), []
    if preview:
        _show_preview(disclosed, nodes, as_json)
    else:
        wrote = f"Wrote {out}, with {disclosure_summary.contents(disclosed)}."
        answer(
            as_json,
            {"file": str(out), **asdict(disclosed)},
            wrote,
            *disclosure_summary.summary(disclosed),
        )
    for line in (
        *disclosure_summary.unmatched(reveal, disclosed),
        *disclosure_summary.withheld_totals(withhold, disclosed.totals),
        *disclosure_summary.warnings(disclosed),
    ):
        warn(line)


def _show_preview(disclosed: Disclosed, nodes: list[Node], as_json: bool) -> None:
    if as_json:
        emit(
            {**asdict(disclosed), "nodes": [disclosure_summary.preview_row(node) for node in nodes]}
        )
        return
    for node in nodes:
        say(node_line(node) + (f"  by {node.actor}" if node.actor else ""))
        for name, value in disclosure_summary.preview_row(node)["fields"].items():
            say(f"    {name} = {json.dumps(value, ensure_ascii=False)}")
        for name in node.withheld:
            say(f"    {name} (its name only)")
    for line in [
        *(f"lists {run}" for run in disclosed.runs),
        f"{disclosure_summary.contents(disclosed).capitalize()} would leave.",
        *disclosure_summary.summary(disclosed),
    ]:
        say(line)


@app.command(epilog="Example: fednode erase bank.example/payments/run-42 --field account -C bank")
def erase(
    target: Annotated[
        str, typer.Argument(metavar="REF|LINEAGE", help="A node, or every node under a lineage.")
    ],
    field: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A field to erase. Repeatable.")
    ] = None,
    all_fields: Annotated[bool, typer.Option("--all-fields", help="Erase every field.")] = False,
    with_copies: Annotated[
        bool, typer.Option("--with-copies", help="Also erase other fields that contain the value.")
    ] = False,
    preview: Annotated[
        bool, typer.Option("--preview", help="List what would be erased, and change nothing.")
    ] = False,
    yes: Annotated[
        bool,
        typer.Option("--yes", help="Do not ask about copies, several runs or a policy's text."),
    ] = False,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Permanently erase the values of fields, as for a GDPR request.

    The nodes stay, and their proofs still verify. Backups, and bundles that you have given out, are
    not changed. Exits 3 if a known copy of a value remains.
    """
    from fednode.graph.names import is_under
    from fednode.sdk.client.disclosure import is_short_ref

    def confirm(listed: Erasure) -> bool:
        working.close()
        _confirm_erasure(listed, target, as_json)
        working.enter_context(progress("Erasing"))
        return True

    with reach(directory, token) as peer, ExitStack() as working:
        if is_short_ref(target) and not is_under(peer.partition, target):
            target = peer.expand(target)
        working.enter_context(progress("Searching" if preview else "Erasing"))
        result = peer.erase(
            target,
            field or (),
            all_fields=all_fields,
            with_copies=with_copies,
            preview=preview,
            confirm=None if yes else confirm,
        )
    answer(as_json, _erasure_json(result, preview), *_erasure_lines(result, target, preview))
    if not result.complete:
        sys.exit(EXIT_INSUFFICIENT)


def _confirm_erasure(listed: Erasure, target: str, as_json: bool) -> None:
    """Returns only on a yes."""
    runs = len({one.run for one in listed.erased})
    what = f"{count(len(listed.erased), 'field')} in {count(runs, 'run')}"
    if sys.stdin is None or not sys.stdin.isatty():
        answer(as_json, _erasure_json(listed, True), *_erasure_lines(listed, target, True))
        raise InvalidInput(
            f"erasing {what} needs a confirmation, so nothing was erased",
            remedy="Check the list, then run the same command with --yes.",
        )
    for line in _erasure_lines(listed, target, True):
        warn(line)
    print(f"Erase {what}, for good? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise InvalidInput("nothing was erased", remedy="Answer y to erase what is listed.")


def _erased_rows(result: Erasure) -> list[dict[str, Any]]:
    records = {node.parents[0]: node.ref for node in result.records}
    fields = defaultdict(set)
    for one in result.erased:
        fields[one.ref, one.span, one.run].add(one.field)
    return [
        {"ref": ref, "span": span, "run": run, "fields": sorted(names), "record": records.get(ref)}
        for (ref, span, run), names in fields.items()
    ]


def _erasure_json(result: Erasure, preview: bool) -> dict[str, Any]:
    rows = _erased_rows(result)
    return {
        # A span has no ref, which readers of `erased` count on.
        "erased": [row for row in rows if row["ref"]],
        "erased_spans": [row for row in rows if not row["ref"]],
        "still_held": result.still_held,
        "remaining": [asdict(one) for one in result.remaining],
        "running": result.running,
        "in_policies": result.in_policies,
        "unsought": result.unsought,
        "totals": result.totals,
        "confined_to": result.confined_to,
        "complete": result.complete,
        "preview": preview,
    }


def _erasure_lines(result: Erasure, target: str, preview: bool) -> Iterator[str]:
    from fednode.graph.names import is_under

    for row in _erased_rows(result):
        holder = _holder(row["ref"], row["span"], row["run"])
        if row["ref"] != target and not is_under(row["run"], target):
            holder += " (a copy, outside what you named)"
        yield f"{'Would erase' if preview else 'Erased'} {', '.join(row['fields'])} of {holder}"
    for name in result.totals:
        yield (
            f"{'Would erase' if preview else 'Erased'} the sums of the total {name} that give an "
            "amount away. It goes on counting."
        )
    if any(one.late for one in result.erased):
        yield "That includes results which came after an earlier erasure, and may repeat its value."
    if not result.erased:
        yield (
            "What you named is already erased."
            if result.running or not result.complete
            else "Nothing was left to erase."
        )
    if result.remaining:
        places = count(len(result.remaining), "place")
        yield f"Copies {'would remain' if preview else 'remain'} in {places}:"
        yield from map(_remaining_line, result.remaining)
    if any(one.where == "field" for one in result.remaining):
        yield "To erase the fields among them too, run the command with --with-copies."
    if any(one.where == "replica" for one in result.remaining):
        yield "Once `fednode status` shows each replica as ok, run the same command again."
    if result.in_policies:
        yield (
            f"A policy's text has the value of {', '.join(result.in_policies)}. "
            f"{'Once that is erased, no bundle would open' if preview else 'No bundle opens'} "
            "that text, so those that need it, of any run under that policy, are insufficient."
        )
    if result.running:
        yield "These steps had a value and have no outcome. One that comes later may repeat it:"
        yield from (f"  {ref}" for ref in result.running)
        yield "No bundle opens such an outcome. To erase it, run this again with --with-copies."
    if result.unsought:
        yield (
            "Too short or too common to search for, except under its own name in its own run, so "
            f"other copies may remain: {', '.join(result.unsought)}."
        )
    if result.confined_to:
        yield (
            f"This token sees only {result.confined_to}, so copies may remain outside it. "
            "An operator of the whole partition can list them with the same command."
        )


def _remaining_line(one: ErasurePlace) -> str:
    if one.where == "replica":
        return f"  {one.partition}: the files of this replica, which has not confirmed"
    source = f". It has a value from the field {one.field}" if one.field else ""
    where = _WHERE.get(one.where, "{where} {field}").format(**asdict(one), source=source)
    late = ". It came after the erasure, so it may hold the value" if one.late else ""
    return f"  {_holder(one.ref, one.span, one.run)}: {where}{late}"


def _holder(ref: str, span: str, run: str) -> str:
    return f"{ref or f'the waiting span {span}'} in {run}"


@grants.command(
    "create",
    epilog="Example: fednode grant create --lineage bank.example/payments --out bank.grant",
)
def create_grant(
    out: Out,
    lineage: Annotated[
        str | None, typer.Option(metavar="LINEAGE", help="Cover the runs under this lineage.")
    ] = None,
    ref: Annotated[
        str | None,
        typer.Option("--ref", metavar="REF", help="Cover this node, and all that led to it."),
    ] = None,
    reveal: disclosure_options.Reveal = None,
    reveal_all: disclosure_options.RevealAll = False,
    withhold: disclosure_options.Withhold = None,
    kinds: disclosure_options.Kinds = None,
    zones: disclosure_options.Zones = None,
    after: disclosure_options.After = None,
    before: disclosure_options.Before = None,
    expires: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="A time, or a duration such as 7d. Default: 30d."),
    ] = None,
    yes: Annotated[
        bool, typer.Option("--yes", help="Let --withhold name a field that no node has yet.")
    ] = False,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Create a grant: a file with which an auditor runs `fednode fetch`.

    Give --lineage, --ref or both. Every field's value is redacted unless you name it with --reveal,
    or give --reveal-all.
    """
    from fednode.sdk.client.nearest_lineage import probably_meant

    if "" in (lineage, ref) or not (lineage or ref):
        raise InvalidInput(
            "give --lineage, --ref or both, and neither empty",
            remedy="Name the runs or the node that the auditor may fetch.",
        )
    scope = disclosure_options.scope(
        disclosure_options.filters(kinds, zones, after, before), reveal, reveal_all, withhold
    )
    with reach(directory, token) as peer:
        made = peer.create_grant(lineage, ref=ref, out=out, expires=expires, yes=yes, **scope)
        if meant := probably_meant(peer, lineage):
            warn(f"No run is under {lineage} yet. Did you mean {meant}?")
    fields = [name for name in reveal or () if name.removeprefix("total:") not in made.sums]
    warn_if_git_would_add(out)
    opens = "every field, whatever its name," if reveal_all else ", ".join(fields) or "no field"
    named = " or ".join(map(repr, withhold or ()))
    but = f" except {named} and any that contains its value," if withhold else ""
    limits = {"of kind": kinds, "in zone": zones, "from": [after], "before": [before]}
    only = [
        f"{how} {' or '.join(filter(None, to))}" for how, to in limits.items() if to and any(to)
    ]
    answer(
        as_json,
        {
            "file": str(out),
            "ref": made,
            "sums": made.sums,
            "copies": made.copies,
            "in_headers": made.in_headers,
            "in_headers_from": made.in_headers_from,
            "unsought": made.unsought,
        },
        f"Wrote {out}, recorded as {made}.",
        f"It opens {opens}{but} {f'behind {ref}' if ref else f'under {lineage}'}.",
        *(
            [f"It shows only nodes {', '.join(only)}, so it cannot prove a run complete."]
            if only
            else []
        ),
        *disclosure_summary.sums(made.sums),
        *disclosure_summary.copies(made.copies),
        "So that its decisions can be re-run, it also shows who set each policy and when, which",
        "steps each rule is for, the rules, plans and predicates that judged its steps, and the",
        "headers of the nodes that they rest on, which may name other runs.",
    )
    for line in (
        *disclosure_summary.withheld_totals(withhold),
        *disclosure_summary.in_headers(made.in_headers, made.in_headers_from),
        *disclosure_summary.unsought(made.unsought),
    ):
        warn(line)


@grants.command("list", epilog="Example: fednode grant list -C bank")
def list_grants(
    directory: Directory = HERE, token: TokenFile = None, as_json: Json = False
) -> None:
    """List the grants, and whether each is live, expired or revoked."""
    with reach(directory, token) as peer:
        for row in peer.grants():
            covers = row["terms"]["ref"] or row["terms"]["lineage"]
            answer(
                as_json, row, f"{row['ref']}  {row['state']:<7}  until {row['expires']}  {covers}"
            )


@grants.command("revoke", epilog="Example: fednode grant revoke 5f1c09ab -C bank")
def revoke_grant(
    ref: Annotated[
        str, typer.Argument(metavar="REF", help="The grant's ref, from `fednode grant list`.")
    ],
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Revoke a grant, with immediate effect.

    The auditor keeps what they have already fetched.
    """
    with reach(directory, token) as peer:
        node = peer.revoke_grant(ref)
    answer(as_json, node.to_json(), f"Revoked, as {node.ref}")


@grants.command("log", epilog="Example: fednode grant log -C bank")
def list_requests(
    directory: Directory = HERE, token: TokenFile = None, as_json: Json = False
) -> None:
    """Show the access log: every request made with a grant, served or not."""
    with reach(directory, token) as peer:
        for row in peer.access_log():
            result = row["error"] or count(row["nodes"], "node")
            asked = " ".join(row["targets"])
            answer(
                as_json, row, f"{row['time']}  {row['grant']}  {row['client']}  {result}  {asked}"
            )

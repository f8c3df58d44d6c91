"""Commands that let auditors in, and shut them out."""

from __future__ import annotations

from typing import Annotated

import typer

from fednode.cli import leaving, scopes
from fednode.cli.options import HERE, Directory, Json, Out, TokenFile, group, reach
from fednode.cli.output import answer, count, warn
from fednode.errors import InvalidInput

app = group()
grants = group("Files that let an auditor fetch evidence.")
app.add_typer(grants, name="grant")


@grants.command(
    epilog="Example: fednode grant create --lineage bank.example/payments --out bank.grant"
)
def create(
    out: Out,
    lineage: Annotated[
        str | None, typer.Option(metavar="L", help="A run, or a prefix of runs.")
    ] = None,
    ref: Annotated[
        str | None, typer.Option("--ref", metavar="REF", help="One node, and its ancestors.")
    ] = None,
    reveal: scopes.Reveal = None,
    reveal_all: scopes.RevealAll = False,
    withhold: scopes.Withhold = None,
    kinds: scopes.Kinds = None,
    zones: scopes.Zones = None,
    after: scopes.After = None,
    before: scopes.Before = None,
    expires: Annotated[
        str | None, typer.Option(metavar="T", help="A time, or a span such as 7d. Default: 30d.")
    ] = None,
    yes: Annotated[
        bool, typer.Option("--yes", help="Let --withhold name a field that is yet to come.")
    ] = False,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Write a file that lets an auditor fetch that much. Fields are withheld unless revealed."""
    from fednode.sdk.client.nearest_lineage import probably_meant

    if "" in (lineage, ref) or not (lineage or ref):
        raise InvalidInput("give --lineage, --ref or both, and neither empty")
    scope = scopes.scope(scopes.filters(kinds, zones, after, before), reveal, reveal_all, withhold)
    with reach(directory, token) as peer:
        made = peer.create_grant(lineage, ref=ref, out=out, expires=expires, yes=yes, **scope)
        if meant := probably_meant(peer, lineage):
            warn(f"No run is under {lineage} yet. Did you mean {meant}?")
    opens = (
        "every field, whatever its name," if reveal_all else ", ".join(reveal or ()) or "no field"
    )
    named = " or ".join(map(repr, withhold or ()))
    but = f" except {named} and any that holds its value," if withhold else ""
    limits = {"of kind": kinds, "in zone": zones, "from": [after], "before": [before]}
    only = [
        f"{how} {' or '.join(filter(None, to))}" for how, to in limits.items() if to and any(to)
    ]
    answer(
        as_json,
        {
            "file": str(out),
            "ref": made,
            "copies": made.copies,
            "in_headers": made.in_headers,
            "unsought": made.unsought,
        },
        f"Wrote {out}, recorded as {made}.",
        f"It opens {opens}{but} {f'behind {ref}' if ref else f'under {lineage}'}.",
        *([f"It shows only nodes {', '.join(only)}, so it proves no run whole."] if only else []),
        *leaving.copies(made.copies),
        "So that its decisions can be re-run, it also shows who set each policy and when, which",
        "steps each rule is for, the rules, plans and predicates that judged its steps, and the",
        "headers of the nodes that they rest on, which may name other runs.",
    )
    for line in (*leaving.in_headers(made.in_headers), *leaving.unsought(made.unsought)):
        warn(line)


@grants.command("list", epilog="Example: fednode grant list -C bank")
def list_grants(
    directory: Directory = HERE, token: TokenFile = None, as_json: Json = False
) -> None:
    """List every grant, and whether it is live, expired or revoked."""
    with reach(directory, token) as peer:
        for row in peer.grants():
            covers = row["terms"]["ref"] or row["terms"]["lineage"]
            answer(
                as_json, row, f"{row['ref']}  {row['state']:<7}  until {row['expires']}  {covers}"
            )


@grants.command(epilog="Example: fednode grant revoke 5f1c09ab -C bank")
def revoke(
    ref: Annotated[str, typer.Argument(metavar="REF", help="The grant's node.")],
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """End a grant now. What its holder has already fetched stays theirs."""
    with reach(directory, token) as peer:
        node = peer.revoke_grant(ref)
    answer(as_json, node.to_json(), f"Revoked, as {node.ref}")


@grants.command(epilog="Example: fednode grant log -C bank")
def log(directory: Directory = HERE, token: TokenFile = None, as_json: Json = False) -> None:
    """List every request that was made with a grant, served or not."""
    with reach(directory, token) as peer:
        for row in peer.access_log():
            result = row["error"] or count(row["nodes"], "node")
            asked = " ".join(row["targets"])
            answer(
                as_json, row, f"{row['time']}  {row['grant']}  {row['client']}  {result}  {asked}"
            )

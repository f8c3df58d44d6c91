"""Commands that write a bundle: at its owner, or at an auditor who holds grants."""

from __future__ import annotations

import base64
import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fednode.cli import expectations, leaving, scopes
from fednode.cli.confining import Limit, confined
from fednode.cli.options import (
    HERE,
    Directory,
    Json,
    Out,
    Since,
    Targets,
    TimestampRoot,
    TokenFile,
    Trust,
    group,
    reach,
)
from fednode.cli.output import answer, conclude, count, emit, node_line, say, warn
from fednode.cli.progress import progress
from fednode.errors import InvalidInput

if TYPE_CHECKING:
    from fednode.graph.node import Node
    from fednode.sdk.client.disclosure import Disclosed

app = group()


@app.command(
    epilog="Example: fednode disclose bank.example/run-42 --reveal amount --out run.fedproof"
)
def disclose(
    targets: Targets,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="The bundle to write.")] = None,
    preview: Annotated[
        bool, typer.Option("--preview", help="Show exactly what would leave, and write no file.")
    ] = False,
    reveal: scopes.Reveal = None,
    reveal_all: scopes.RevealAll = False,
    withhold: scopes.Withhold = None,
    runs: scopes.Runs = False,
    governance: scopes.Governance = False,
    kinds: scopes.Kinds = None,
    zones: scopes.Zones = None,
    after: scopes.After = None,
    before: scopes.Before = None,
    since: Since = None,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Write a bundle: for a ref its ancestry, for a lineage every node under it.

    Fields are withheld unless revealed.
    """
    from fednode.sdk.client.nearest_lineage import probably_meant

    if out is None and not preview:
        raise InvalidInput("give --out FILE, or --preview")
    scope = scopes.scope(scopes.filters(kinds, zones, after, before), reveal, reveal_all, withhold)
    show = scopes.shown(runs, governance)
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
        wrote = f"Wrote {out}, with {count(disclosed.nodes, 'node')}."
        answer(as_json, {"file": str(out), **asdict(disclosed)}, wrote, *leaving.summary(disclosed))
    named = {*disclosed.opened, *disclosed.withheld}
    if any(policy.whole for policy in disclosed.policies):
        named.add("source")
    for name in sorted(set(reveal or ()) - named):
        warn(f"No disclosed node has a field {name!r}. Check the spelling before you send it.")
    for line in leaving.warnings(disclosed):
        warn(line)


@app.command(
    epilog="Example: fednode fetch REF --grant bank.grant --grant vendor.grant "
    "--trust federation.txt --out decision.fedproof"
)
@confined
def fetch(
    targets: Targets,
    grant: Annotated[list[Path], typer.Option(metavar="FILE", help="An owner's grant. Repeats.")],
    trust: Trust,
    out: Out,
    runs: scopes.Runs = False,
    governance: scopes.Governance = False,
    kinds: scopes.Kinds = None,
    zones: scopes.Zones = None,
    after: scopes.After = None,
    before: scopes.Before = None,
    since: Since = None,
    timestamp_root: TimestampRoot = None,
    allow: expectations.Allow = None,
    strict: expectations.Strict = False,
    _limit: Limit = None,
    _directory: Directory = HERE,
    as_json: Json = False,
) -> None:
    """Ask each owner for its part, verify the answers, and write them as one bundle."""
    from fednode.sdk.client import fetch as fetching

    with progress("Fetching"):
        fetched = fetching.fetch(
            *targets,
            grants=grant,
            trust=trust,
            out=out,
            show=scopes.shown(runs, governance),
            since=since,
            timestamp_root=timestamp_root,
            allow=allow,
            strict=strict,
            **scopes.filters(kinds, zones, after, before),
        )
    for gap in fetched.gaps:
        warn(f"The bundle ends short of {gap.partition}: {gap.reason}")
    conclude(fetched.report, as_json, gaps=[asdict(gap) for gap in fetched.gaps])


def _show_preview(disclosed: Disclosed, nodes: list[Node], as_json: bool) -> None:
    if as_json:
        emit({**asdict(disclosed), "nodes": [_leaving(node) for node in nodes]})
        return
    for node in nodes:
        say(node_line(node) + (f"  by {node.actor}" if node.actor else ""))
        for name, value in _leaving(node)["fields"].items():
            say(f"    {name} = {json.dumps(value, ensure_ascii=False)}")
        for name in node.withheld:
            say(f"    {name} (its name only)")
    for line in [
        *(f"lists {run}" for run in disclosed.runs),
        f"{count(len(nodes), 'node')} would leave.",
        *leaving.summary(disclosed),
    ]:
        say(line)


def _leaving(node: Node) -> dict[str, Any]:
    """A row, with the fields that fednode added too."""
    from fednode.graph.fields.values import decode_value

    row = node.to_json()
    for field in node.encoded_fields:
        if not field.commitment and field.name not in row["fields"]:
            value = decode_value(field)
            is_bytes = isinstance(value, bytes)
            row["fields"][field.name] = base64.b64encode(value).decode() if is_bytes else value
    return row

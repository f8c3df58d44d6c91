"""Commands that commit nodes and read them."""

from __future__ import annotations

import sys
from contextlib import nullcontext
from typing import Annotated

import typer

from fednode.cli.options import HERE, Directory, Json, TokenFile, group, reach
from fednode.cli.output import EXIT_INVALID, answer, complain, emit, kind_of, node_line, say, warn
from fednode.cli.progress import progress
from fednode.errors import FednodeError, InvalidInput

app = group()

Since = Annotated[
    str | None,
    typer.Option(metavar="T", help="As in 2026-03-01, 2026-03-01T14:30Z, or 2h for that long ago."),
]
Until = Annotated[
    str | None, typer.Option(metavar="T", help="Up to this time, or to the end of this day in UTC.")
]


@app.command(epilog="Example: fednode commit run.jsonl -C bank")
def commit(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="JSON Lines, or - for standard input.")
    ],
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Commit proposals, one on each line. Exits 1 if any was refused."""
    from fednode.cli.proposal_lines import read_batches
    from fednode.files import opened
    from fednode.graph.node import Refused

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
                    answer(as_json, marked, f"{node.ref}  {kind_of(node):<10}  {key}".rstrip())
                    if result.is_refusal:
                        refused = True
                        complain(Refused(node, result.detail))
        except FednodeError:
            if stored_to:
                warn(f"Lines 1 to {stored_to:,} were committed before this error.")
            raise
    if not stored_to:
        warn(f"Nothing was committed: {source} holds no proposal.")
    raise typer.Exit(EXIT_INVALID if refused else 0)


@app.command(epilog="Example: fednode query --lineage bank.example/payments --kind refusal")
def query(
    lineage: Annotated[
        str | None, typer.Option(metavar="L", help="A run, or a prefix of runs.")
    ] = None,
    kind: Annotated[str | None, typer.Option(metavar="K", help="As in tool, or refusal.")] = None,
    zone: Annotated[
        str | None, typer.Option(metavar="Z", help="The zone that a node is in.")
    ] = None,
    since: Since = None,
    until: Until = None,
    at: Annotated[
        int | None, typer.Option(metavar="SIZE", help="Answer as of this size of the log.")
    ] = None,
    ancestors: Annotated[
        str | None, typer.Option(metavar="REF", help="Only what led to it.")
    ] = None,
    descendants: Annotated[
        str | None, typer.Option(metavar="REF", help="Only what it led to.")
    ] = None,
    queued: Annotated[bool, typer.Option("--queued", help="Steps that wait for a worker.")] = False,
    overdue: Annotated[
        bool, typer.Option("--overdue", help="Those unclaimed past the bound.")
    ] = False,
    running: Annotated[
        bool, typer.Option("--running", help="Those claimed, with no outcome.")
    ] = False,
    headers_only: Annotated[
        bool, typer.Option("--headers-only", help="With --json: no fields, so no cold storage.")
    ] = False,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """List nodes in the order of the log. All the filters given must hold."""
    from fednode.sdk.client.nearest_lineage import check_spelling

    if running and (queued or overdue):
        raise InvalidInput("a step that is --running is neither --queued nor --overdue")
    pending = "running" if running else "overdue" if overdue else "queued" if queued else None
    found = False
    with reach(directory, token) as peer:
        for node in peer.query(
            lineage,
            kind=kind,
            zone=zone,
            since=since,
            until=until,
            at=at,
            ancestors_of=ancestors and peer.expand(ancestors),
            descendants_of=descendants and peer.expand(descendants),
            pending=pending,
            headers_only=headers_only or not as_json,
        ):
            found = True
            if as_json:
                emit(node.to_json())
            else:
                say(node_line(node))
        if not found:
            check_spelling(peer, lineage)
            exact = " Capitals count in a lineage and in a zone." if lineage or zone else ""
            utc = " A time with no offset is UTC." if since or until else ""
            if not as_json:
                warn(f"No node of {peer.partition} matches.{exact}{utc}")


@app.command(epilog="Example: fednode get bank.example@sha256:5f1c... -C bank")
def get(
    ref: Annotated[str, typer.Argument(metavar="REF", help="The node.")],
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Show one node, with its fields."""
    import json

    with reach(directory, token) as peer:
        row = peer.get(peer.expand(ref)).to_json()
    answer(as_json, row, *json.dumps(row, indent=2, ensure_ascii=False).split("\n"))

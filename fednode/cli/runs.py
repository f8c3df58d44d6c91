"""The `runs` command."""

from __future__ import annotations

from collections import Counter
from typing import Annotated

import typer

from fednode.cli.options import HERE, Directory, Json, TokenFile, group, reach
from fednode.cli.output import answer, count, warn
from fednode.cli.progress import progress
from fednode.cli.recording import Since, Until

app = group()


@app.command(epilog="Example: fednode runs bank.example/payments --since 7d -C bank")
def runs(
    lineage: Annotated[
        str | None, typer.Argument(metavar="[LINEAGE]", help="Only the runs under it.")
    ] = None,
    since: Since = None,
    until: Until = None,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """List the runs that have a node in a period. For a proof, use disclose --runs."""
    from fednode.graph.names import is_reserved
    from fednode.graph.times import format_time
    from fednode.sdk.client.nearest_lineage import check_spelling

    nodes: Counter[str] = Counter()
    observed: Counter[str] = Counter()
    firsts: dict[str, int] = {}
    lasts: dict[str, int] = {}
    with reach(directory, token) as peer, progress("Reading"):
        for node in peer.query(lineage, since=since, until=until, headers_only=True):
            if is_reserved(lineage or "") or not is_reserved(node.lineage):
                nodes[node.lineage] += 1
                observed[node.lineage] += node.observed
                firsts.setdefault(node.lineage, node.header.core.time)
                lasts[node.lineage] = node.header.core.time
        if not nodes:
            check_spelling(peer, lineage)
    for run, number in nodes.items():
        first, last = format_time(firsts[run]), format_time(lasts[run])
        row = {"lineage": run, "nodes": number, "first": first, "last": last}
        size = count(number, "node")
        if observed[run]:
            row["observed"] = observed[run]
            size += f" ({observed[run]:,} observed)"
        answer(as_json, row, f"{run}  {size}  {first}  {last}")
    if not nodes and not as_json:
        warn("No run has a node there. A time with no offset is UTC.")

"""The command that destroys what nobody may see again."""

from __future__ import annotations

from typing import Annotated

import typer

from fednode.cli.options import HERE, Directory, Json, TokenFile, group, reach
from fednode.cli.output import answer, warn
from fednode.cli.progress import progress

app = group()


@app.command(epilog="Example: fednode erase bank.example/payments/run-42 --field account -C bank")
def erase(
    target: Annotated[
        str, typer.Argument(metavar="REF|LINEAGE", help="A node, or every node under a lineage.")
    ],
    field: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="The field to erase. Repeats.")
    ] = None,
    all_fields: Annotated[bool, typer.Option("--all-fields", help="Erase every field.")] = False,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Destroy a value and its salt, for good. Every proof still holds."""
    with reach(directory, token) as peer, progress("Erasing"):
        erased = peer.erase(target, field or (), all_fields=all_fields)
    rows = [
        {
            "ref": node.parents[0],
            "fields": list(node.header.core.parents[0].takes),
            "record": node.ref,
        }
        for node in erased.records
    ]
    lines = [f"Erased {', '.join(row['fields'])} of {row['ref']}" for row in rows]
    answer(
        as_json,
        {"erased": rows, "still_held": erased.still_held},
        *lines or ["Nothing was left to erase."],
    )
    for ref in erased.still_held:
        warn(f"The value also appears in {ref}, which was left as it is.")

"""The options by which `disclose`, `fetch` and `grant create` say what is covered."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from fednode.errors import InvalidInput

if TYPE_CHECKING:
    from fednode.sdk.client.disclosure_options import Filters, Scope

Names = list[str] | None

Reveal = Annotated[
    Names, typer.Option("--reveal", metavar="NAME", help="Open this field. Repeats.")
]
RevealAll = Annotated[bool, typer.Option("--reveal-all", help="Open every field.")]
Withhold = Annotated[
    Names, typer.Option("--withhold", metavar="NAME", help="Never open this field. Repeats.")
]
Kinds = Annotated[
    Names, typer.Option("--kind", metavar="K", help="Only nodes of this kind. Repeats.")
]
Zones = Annotated[
    Names, typer.Option("--zone", metavar="Z", help="Only nodes in this zone. Repeats.")
]
After = Annotated[
    str | None, typer.Option("--after", metavar="T", help="Only nodes from this time on.")
]
Before = Annotated[
    str | None,
    typer.Option(
        "--before", metavar="T", help="Only nodes before this time, or before this day begins."
    ),
]
Runs = Annotated[
    bool,
    typer.Option(
        "--runs", help="Only the list of runs under each lineage, or of those in a period."
    ),
]
Governance = Annotated[
    bool, typer.Option("--governance", help="Only the governance events behind each ref.")
]


def filters(kinds: Names, zones: Names, after: str | None, before: str | None) -> Filters:
    return {"kinds": kinds or (), "zones": zones or (), "after": after, "before": before}


def scope(only: Filters, reveal: Names, reveal_all: bool, withhold: Names) -> Scope:
    return {**only, "reveal": reveal or (), "reveal_all": reveal_all, "withhold": withhold or ()}


def shown(runs: bool, governance: bool) -> str:
    if runs and governance:
        raise InvalidInput("give --runs or --governance, not both")
    return "runs" if runs else "governance" if governance else "nodes"

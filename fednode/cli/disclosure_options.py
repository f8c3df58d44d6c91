"""The options by which `disclose`, `fetch` and `grant create` say what is covered."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from fednode.errors import InvalidInput

if TYPE_CHECKING:
    from fednode.sdk.client.disclosure import DisclosureOptions, Filters

Names = list[str] | None

Reveal = Annotated[
    Names,
    typer.Option(
        "--reveal",
        metavar="NAME",
        help="Show this field's value, or this total's sums. step:NAME:FIELD shows a field only in "
        "the steps of that name. Repeatable.",
    ),
]
RevealAll = Annotated[
    bool, typer.Option("--reveal-all", help="Show every field's value, and no sum.")
]
Withhold = Annotated[
    Names,
    typer.Option(
        "--withhold",
        metavar="NAME",
        help="Redact this field or total, and whatever gives its value away. Overrides --reveal "
        "and --reveal-all. Repeatable.",
    ),
]
Kinds = Annotated[
    Names,
    typer.Option(
        "--kind",
        metavar="KIND",
        help="Only nodes of this kind, such as tool or refusal. Repeatable.",
    ),
]
Zones = Annotated[
    Names, typer.Option("--zone", metavar="ZONE", help="Only nodes in this trust zone. Repeatable.")
]
After = Annotated[
    str | None, typer.Option("--after", metavar="TIME", help="Only nodes at or after this time.")
]
Before = Annotated[
    str | None,
    typer.Option(
        "--before", metavar="TIME", help="Only nodes before this time. A date means its start."
    ),
]
Runs = Annotated[
    bool,
    typer.Option(
        "--runs",
        help="No nodes, only the list of runs under each lineage. --after and --before narrow it "
        "to a period.",
    ),
]
Governance = Annotated[
    bool,
    typer.Option(
        "--governance",
        help="Only each ref's node and the approvals, delegations, zone changes, state changes "
        "and cleared labels behind it.",
    ),
]


def filters(kinds: Names, zones: Names, after: str | None, before: str | None) -> Filters:
    return {"kinds": kinds or (), "zones": zones or (), "after": after, "before": before}


def scope(only: Filters, reveal: Names, reveal_all: bool, withhold: Names) -> DisclosureOptions:
    return {**only, "reveal": reveal or (), "reveal_all": reveal_all, "withhold": withhold or ()}


def shown(runs: bool, governance: bool) -> str:
    if runs and governance:
        raise InvalidInput(
            "give --runs or --governance, not both", remedy="Make one bundle for each."
        )
    return "runs" if runs else "governance" if governance else "nodes"

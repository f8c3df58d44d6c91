"""Commands that show and set the policy's totals."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from fednode.cli.help import HelpSection
from fednode.cli.options import HERE, By, Directory, Json, TokenFile, reach
from fednode.cli.output import answer, say, warn

if TYPE_CHECKING:
    from fednode.graph.node import TotalSum

app = HelpSection("Record and govern")
total = app.group("total", "List and set the running sums that caps and rate limits read.")

Name = Annotated[str, typer.Argument(metavar="NAME", help="A total of the policy in force.")]


@total.command("list", epilog="Example: fednode total list -C bank")
def list_totals(
    name: Annotated[str | None, typer.Argument(metavar="NAME", help="Only this total.")] = None,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """List the totals, and their sums in the current window."""
    with reach(directory, token) as peer:
        rows = peer.totals(name)
    for row in rows:
        answer(as_json, row.to_json(), _line(row))
    if not rows and not as_json:
        say("The policy in force has no total.")


def _line(row: TotalSum) -> str:
    shown = row.to_json()
    parts = (
        row.name,
        f"for {row.holder}" if row.holder else f"per {row.per}",
        "erased" if row.erased else shown["sum"],
        not row.holder and (f"until {shown['ends']}" if row.ends else "for ever"),
        row.waits and "waits for an operator",
    )
    return "  " * bool(row.holder) + "  ".join(part for part in parts if part)


@total.command("set", epilog="Example: fednode total set paid 1250.50 --for payer -C bank")
def set_total(
    name: Name,
    value: Annotated[str, typer.Argument(metavar="VALUE", help="The sum so far in this window.")],
    holder: Annotated[
        str | None,
        typer.Option(
            "--for", metavar="ACTOR|RUN", help="Whose sum it is, in a total per actor or per run."
        ),
    ] = None,
    by: By = None,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Set a sum, on the record.

    After a restore or a recovery, a total that may have lost steps refuses the steps that need it,
    until you set or accept it.
    """
    with reach(directory, token) as peer:
        before = peer.totals(name)
        node = peer.set_total(name, value, holder=holder, by=by, warn=warn)
    whose = node.header.core.total.holder
    rows = (row for row in before if row.holder == whose)
    was = next(
        filter(None, ("erased" if row.erased else row.to_json()["sum"] for row in rows)), "0"
    )
    answer(
        as_json,
        node.to_json() | {"was": was},
        f"Set {name}{whose and f' for {whose}'} to {value} (it was {was}), as {node.ref}",
    )


@total.command(epilog="Example: fednode total accept paid -C bank")
def accept(
    name: Name,
    by: By = None,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Accept every sum of a total as the log has it, on the record.

    After a restore or a recovery, first set the sums that you know to have lost steps.
    """
    with reach(directory, token) as peer:
        node = peer.accept_total(name, by=by)
    answer(as_json, node.to_json(), f"Accepted {name}, as {node.ref}")

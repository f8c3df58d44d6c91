"""The options by which `verify` and `report` say what a bundle must prove."""

from __future__ import annotations

import time
from datetime import datetime
from typing import Annotated

import typer

from fednode.cli.disclosure_options import Names
from fednode.errors import InvalidInput

Whole = Annotated[
    Names,
    typer.Option(metavar="TARGET", help="Require a ref's whole ancestry, or a whole lineage."),
]
Runs = Annotated[
    Names, typer.Option(metavar="LINEAGE", help="Require the whole list of the runs under it.")
]
After = Annotated[
    str | None,
    typer.Option(
        "--after", metavar="T", help="With --expect-runs: those active from this time on."
    ),
]
Before = Annotated[
    str | None,
    typer.Option(
        "--before", metavar="T", help="With --expect-runs: before this time, or this day's start."
    ),
]
Absent = Annotated[
    Names, typer.Option(metavar="LINEAGE", help="Require proof that nothing is at or under it.")
]
Governance = Annotated[
    Names, typer.Option(metavar="REF", help="Require every governance event behind it.")
]
MaxAge = Annotated[
    str | None,
    typer.Option(
        metavar="SPAN", help="Require it to be true as of at most this long ago, as in 1h."
    ),
]
Allow = Annotated[
    Names,
    typer.Option("--allow", metavar="CODE", help="Accept one kind of missing evidence. Repeats."),
]
Strict = Annotated[
    bool, typer.Option("--strict", help="Make anything that is not checked insufficient.")
]


def ago(span: str) -> datetime:
    from fednode.graph.times import to_datetime
    from fednode.graph.user_input import parse_duration

    micros = parse_duration(span if span[-1:].isalpha() else f"{span}s")
    if micros is None:
        raise InvalidInput(
            f"{span!r:.40} is not a span", remedy="Write it as in 90s, 15m, 12h or 7d."
        )
    return to_datetime(max(time.time_ns() // 1000 - micros, 0))

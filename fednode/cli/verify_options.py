"""The options by which `verify`, `audit` and `report` say what a bundle must prove."""

from __future__ import annotations

import time
from datetime import datetime
from typing import Annotated

import typer

from fednode.cli.disclosure_options import Names
from fednode.errors import InvalidInput

Whole = Annotated[
    Names,
    typer.Option(
        metavar="TARGET",
        help="Require every node under this lineage, or all that led to this ref. Repeatable.",
    ),
]
Runs = Annotated[
    Names,
    typer.Option(
        metavar="LINEAGE", help="Require the complete list of runs under this lineage. Repeatable."
    ),
]
After = Annotated[
    str | None,
    typer.Option(
        "--after", metavar="TIME", help="With --expect-runs: the runs active at or after this time."
    ),
]
Before = Annotated[
    str | None,
    typer.Option(
        "--before",
        metavar="TIME",
        help="With --expect-runs: the runs active before this time. A date means its start.",
    ),
]
Absent = Annotated[
    Names,
    typer.Option(
        metavar="LINEAGE", help="Require proof that no run is at or under this lineage. Repeatable."
    ),
]
Governance = Annotated[
    Names,
    typer.Option(
        metavar="REF",
        help="Require every approval, delegation, zone change, state change and cleared label "
        "behind this node. Repeatable.",
    ),
]
MaxAge = Annotated[
    str | None,
    typer.Option(metavar="DURATION", help="Require the evidence to be at most this old, as in 1h."),
]
Allow = Annotated[
    Names,
    typer.Option(
        "--allow",
        metavar="CODE",
        help="Accept one kind of missing evidence, by the code that a finding shows in brackets. "
        "Repeatable.",
    ),
]
Strict = Annotated[
    bool,
    typer.Option(
        "--strict", help="Give the verdict `insufficient` if anything at all could not be checked."
    ),
]


def ago(span: str) -> datetime:
    from fednode.graph.times import to_datetime
    from fednode.graph.user_input import parse_duration

    micros = parse_duration(span if span[-1:].isalpha() else f"{span}s")
    if micros is None:
        raise InvalidInput(
            f"{span!r:.40} is not a duration", remedy="Write it as in 90s, 15m, 12h or 7d."
        )
    return to_datetime(max(time.time_ns() // 1000 - micros, 0))

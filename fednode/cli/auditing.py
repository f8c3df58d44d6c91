"""Commands for giving evidence out, and for checking it."""

from __future__ import annotations

import time
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from fednode.cli.options import (
    HERE,
    Directory,
    Json,
    Out,
    Reveal,
    RevealAll,
    Since,
    Targets,
    TokenFile,
    Trust,
    Withhold,
    group,
    reach,
)
from fednode.cli.output import answer, conclude, count, warn
from fednode.errors import InvalidInput

TimestampRoot = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="Require a timestamp on each anchor, under this certificate."
    ),
]

app = group()
grants = group("Files that let an auditor fetch evidence.")
app.add_typer(grants, name="grant")


@app.command(
    epilog="Example: fednode disclose bank.example/run-42 --reveal amount --out run.fedproof"
)
def disclose(
    targets: Targets,
    out: Out,
    reveal: Reveal = None,
    reveal_all: RevealAll = False,
    withhold: Withhold = None,
    since: Since = None,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Write a bundle: for a ref its ancestry, for a lineage every node under it.

    Fields are withheld unless revealed.
    """
    with reach(directory, token) as peer:
        disclosed = peer.disclose(
            *targets,
            out=out,
            since=since,
            reveal=reveal or (),
            reveal_all=reveal_all,
            withhold=withhold or (),
        )
    answer(
        as_json,
        {"file": str(out), **asdict(disclosed)},
        f"Wrote {out}, with {count(disclosed.nodes, 'node')}.",
        f"  opened: {', '.join(disclosed.opened) or 'nothing'}",
        f"  withheld: {', '.join(disclosed.withheld) or 'nothing'}",
    )
    for name in sorted(
        {*(reveal or ()), *(withhold or ())} - {*disclosed.opened, *disclosed.withheld}
    ):
        warn(
            f"No disclosed node has a field {name!r}. Check the spelling before you send the file."
        )
    if not disclosed.witnessed:
        warn("Its anchor has no quorum, so it verifies as insufficient. Disclose again later.")


@grants.command(
    "create",
    epilog="Example: fednode grant create --lineage bank.example/payments --out bank.grant",
)
def create_grant(
    lineage: Annotated[str, typer.Option(metavar="L", help="A run, or a prefix of runs.")],
    out: Out,
    reveal: Reveal = None,
    reveal_all: RevealAll = False,
    withhold: Withhold = None,
    expires: Annotated[
        str | None, typer.Option(metavar="T", help="A time, or a span such as 7d. Default: 30d.")
    ] = None,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Write a file that lets an auditor fetch that much. Fields are withheld unless revealed."""
    with reach(directory, token) as peer:
        ref = peer.create_grant(
            lineage,
            out=out,
            expires=expires,
            reveal=reveal or (),
            reveal_all=reveal_all,
            withhold=withhold or (),
        )
    opens = (
        "every field, whatever its name," if reveal_all else ", ".join(reveal or ()) or "no field"
    )
    but = f" except one named exactly {' or '.join(map(repr, withhold))}" if withhold else ""
    answer(
        as_json,
        {"file": str(out), "ref": ref},
        f"Wrote {out}, recorded as {ref}.",
        f"It opens {opens}{but} under {lineage}.",
    )


@app.command(
    epilog="Example: fednode fetch REF --grant bank.grant --grant vendor.grant "
    "--trust federation.txt --out decision.fedproof"
)
def fetch(
    targets: Targets,
    grant: Annotated[list[Path], typer.Option(metavar="FILE", help="An owner's grant. Repeats.")],
    trust: Trust,
    out: Out,
    since: Since = None,
    timestamp_root: TimestampRoot = None,
    _directory: Directory = HERE,
    as_json: Json = False,
) -> None:
    """Ask each owner for its part, verify the answers, and write them as one bundle."""
    from fednode.sdk import fetching

    fetched = fetching.fetch(
        *targets, grants=grant, trust=trust, out=out, since=since, timestamp_root=timestamp_root
    )
    for gap in fetched.gaps:
        warn(f"The bundle ends short of {gap.partition}: {gap.reason}")
    conclude(fetched.report, as_json, gaps=[asdict(gap) for gap in fetched.gaps])


@app.command(epilog="Example: fednode verify decision.fedproof --trust federation.txt")
def verify(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The bundle, or a fork proof.")],
    trust: Trust,
    expect: Annotated[
        list[str] | None,
        typer.Option(metavar="TARGET", help="Require a ref's whole ancestry, or a whole lineage."),
    ] = None,
    since: Since = None,
    max_age: Annotated[
        str | None,
        typer.Option(
            metavar="SPAN", help="Require it to be true as of at most this long ago, as in 1h."
        ),
    ] = None,
    timestamp_root: TimestampRoot = None,
    _directory: Directory = HERE,
    as_json: Json = False,
) -> None:
    """Check a bundle, offline. Exits 0 verified, 1 invalid, 3 insufficient or 4 untrusted."""
    from fednode.proof import verifier

    not_before = None if max_age is None else _ago(max_age)
    report = verifier.verify(
        file,
        trust=trust,
        expect=expect,
        since=since,
        not_before=not_before,
        timestamp_root=timestamp_root,
    )
    conclude(report, as_json)


def _ago(span: str) -> datetime:
    from fednode.graph.times import parse_duration, to_datetime

    micros = parse_duration(span if span[-1:].isalpha() else f"{span}s")
    if micros is None:
        raise InvalidInput(
            f"{span!r:.40} is not a span", remedy="Write it as in 90s, 15m, 12h or 7d."
        )
    return to_datetime(max(time.time_ns() // 1000 - micros, 0))

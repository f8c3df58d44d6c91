"""Commands that make and check anchors."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from fednode.cli.options import HERE, Directory, Json, Out, TokenFile, Trust, group, reach
from fednode.cli.output import answer, conclude, count, warn

EXIT_INSUFFICIENT = 3

app = group()
anchors = group("Signed heads of the log, cosigned by its witnesses.")
app.add_typer(anchors, name="anchor")


@anchors.command("create", epilog="Example: fednode anchor create --out anchor.txt -C bank")
def create_anchor(
    out: Out,
    unwitnessed: Annotated[
        bool, typer.Option("--unwitnessed", help="Sign even with no witness in reach.")
    ] = False,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Anchor now, wait briefly for the quorum, and write the note. Exits 3 with no quorum."""
    from fednode.files import write_file

    with reach(directory, token) as peer:
        anchor = peer.anchor(unwitnessed=unwitnessed)
    write_file(out, anchor.note)
    answer(
        as_json,
        {**asdict(anchor), "note": anchor.note.decode(), "file": str(out)},
        f"Wrote {out}: size {anchor.size:,}, with {count(anchor.cosignatures, 'cosignature')} "
        f"and a quorum of {anchor.quorum}.",
    )
    if not anchor.witnessed and not unwitnessed:
        warn("It has no quorum yet. Run this again once the witnesses are in reach.")
        raise typer.Exit(EXIT_INSUFFICIENT)


@anchors.command(
    "verify", epilog="Example: fednode anchor verify anchor.txt --trust federation.txt"
)
def verify_anchor(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The anchor.")],
    trust: Trust,
    _directory: Directory = HERE,
    as_json: Json = False,
) -> None:
    """Check an anchor's signature and its quorum, offline."""
    from fednode.files import read_bytes
    from fednode.proof import anchors as checks
    from fednode.trust.federation import Federation

    conclude(checks.verify_anchor(read_bytes(file), Federation.read(trust)), as_json)

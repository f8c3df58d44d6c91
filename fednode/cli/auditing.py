"""Commands for anchors, for giving evidence out, and for checking it."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from fednode.cli.options import (
    HERE,
    Directory,
    Json,
    Out,
    Reveal,
    RevealAll,
    Targets,
    TokenFile,
    Trust,
    Withhold,
    group,
    reach,
)
from fednode.cli.output import answer, count, emit, report_lines, say, warn

if TYPE_CHECKING:
    from fednode.proof.report import Report

EXIT_INSUFFICIENT = 3

app = group()
anchors = group("Signed heads of the log, cosigned by its witnesses.")
grants = group("Files that let an auditor fetch evidence.")
app.add_typer(anchors, name="anchor")
app.add_typer(grants, name="grant")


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

    _conclude(checks.verify_anchor(read_bytes(file), Federation.read(trust)), as_json)


@app.command(
    epilog="Example: fednode disclose bank.example/run-42 --reveal amount --out run.fedproof"
)
def disclose(
    targets: Targets,
    out: Out,
    reveal: Reveal = None,
    reveal_all: RevealAll = False,
    withhold: Withhold = None,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Write a bundle: for a ref its ancestry, for a lineage every node under it.

    Fields are withheld unless revealed.
    """
    with reach(directory, token) as peer:
        disclosed = peer.disclose(
            *targets, out=out, reveal=reveal or (), reveal_all=reveal_all, withhold=withhold or ()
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
    _directory: Directory = HERE,
    as_json: Json = False,
) -> None:
    """Ask each owner for its part, verify the answers, and write them as one bundle."""
    from fednode.sdk import fetching

    fetched = fetching.fetch(*targets, grants=grant, trust=trust, out=out)
    for gap in fetched.gaps:
        warn(f"The bundle ends short of {gap.partition}: {gap.reason}")
    _conclude(fetched.report, as_json, gaps=[asdict(gap) for gap in fetched.gaps])


@app.command(epilog="Example: fednode verify decision.fedproof --trust federation.txt")
def verify(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The bundle.")],
    trust: Trust,
    expect: Annotated[
        list[str] | None,
        typer.Option(metavar="TARGET", help="Require a ref's whole ancestry, or a whole lineage."),
    ] = None,
    _directory: Directory = HERE,
    as_json: Json = False,
) -> None:
    """Check a bundle, offline. Exits 0 verified, 1 invalid, 3 insufficient or 4 untrusted."""
    from fednode.proof import verifier

    _conclude(verifier.verify(file, trust=trust, expect=expect), as_json)


def _conclude(report: Report, as_json: bool, **more: object) -> NoReturn:
    if as_json:
        emit({**report.to_json(), **more})
    else:
        for line in report_lines(report):
            say(line)
    raise typer.Exit(report.exit_code)

"""Commands that draft, sign and join the federation's manifest."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fednode.cli.options import HERE, Directory, Json, TokenFile, group, pairs, reach
from fednode.cli.output import answer
from fednode.errors import InvalidInput

if TYPE_CHECKING:
    from fednode.daemon.membership import Summary

app = group()
federation = group("The manifest: who the members are, and who witnesses whom.")
app.add_typer(federation, name="federation")

ManifestFile = Annotated[Path, typer.Argument(metavar="FILE", help="The manifest.")]


@federation.command(
    epilog="Example: fednode federation create manifest.txt bank/identity.json vendor/identity.json"
)
def create(
    file: ManifestFile,
    identities: Annotated[
        list[Path] | None, typer.Argument(metavar="IDENTITY...", help="Each peer's identity.json.")
    ] = None,
    previous: Annotated[
        Path | None, typer.Option("--from", metavar="OLD", help="Draft the version after this one.")
    ] = None,
    remove: Annotated[
        list[str] | None, typer.Option(metavar="PREFIX", help="Drop a partition.")
    ] = None,
    witnesses: Annotated[
        list[str] | None, typer.Option(metavar="PREFIX=A,B", help="Choose a partition's witnesses.")
    ] = None,
    tolerate: Annotated[
        list[str] | None, typer.Option(metavar="PREFIX=F", help="How many of them may lie.")
    ] = None,
    head: Annotated[
        list[Path] | None,
        typer.Option(metavar="ANCHOR", help="Where a change of keys or witnesses starts from."),
    ] = None,
    unanchored: Annotated[
        list[str] | None, typer.Option(metavar="PREFIX", help="That partition has no anchor yet.")
    ] = None,
    outside_witness: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VKEY[,URL]", help="List a witness that is not a member."),
    ] = None,
    handover: Annotated[
        list[str] | None,
        typer.Option(metavar="PREFIX=REF", help="The node by which a prefix was given up."),
    ] = None,
    _directory: Directory = HERE,
    as_json: Json = False,
) -> None:
    """Draft a manifest, or its next version. By default, members witness each other."""
    from fednode.daemon.membership import create_manifest, read_outside_witness

    tolerated = pairs("--tolerate", tolerate)
    if not all(number.isdecimal() and len(number) < 10 for number in tolerated.values()):
        raise InvalidInput("--tolerate takes PREFIX=F, where F is a small whole number")
    summary = create_manifest(
        file,
        identities or (),
        previous=previous,
        remove=remove or (),
        witnesses={
            prefix: [name for name in names.split(",") if name]
            for prefix, names in pairs("--witnesses", witnesses).items()
        },
        tolerated={prefix: int(number) for prefix, number in tolerated.items()},
        outside_witnesses=[
            read_outside_witness(name, text)
            for name, text in pairs("--outside-witness", outside_witness).items()
        ],
        handovers=pairs("--handover", handover),
        heads=head or (),
        unanchored=unanchored or (),
    )
    _show(as_json, f"Drafted version {summary.version} in {file}", summary)


@federation.command(epilog="Example: fednode federation sign manifest.txt -C bank")
def sign(
    file: ManifestFile,
    replace_draft: Annotated[
        bool, typer.Option("--replace-draft", help="Give up a draft that nobody has joined.")
    ] = False,
    directory: Directory = HERE,
    as_json: Json = False,
) -> None:
    """Add this member's signature, in place."""
    from fednode.daemon.directory import PeerDirectory
    from fednode.daemon.membership import sign_manifest

    summary = sign_manifest(PeerDirectory.load(directory), file, replace_draft=replace_draft)
    _show(as_json, f"Signed version {summary.version} in {file}", summary)


@federation.command(epilog="Example: fednode federation join manifest.txt -C bank")
def join(
    file: ManifestFile, directory: Directory = HERE, token: TokenFile = None, as_json: Json = False
) -> None:
    """Install a fully signed manifest. A running peer takes it at once."""
    with reach(directory, token) as peer:
        version = peer.join(file)
        answer(as_json, {"version": version}, f"{peer.partition} has joined version {version}.")


def _show(as_json: bool, done: str, summary: Summary) -> None:
    standing = (
        "Each peer can now join it." if summary.complete else f"Waiting for: {summary.waiting_for}"
    )
    changes = (f"  {change}" for change in summary.changes)
    answer(as_json, asdict(summary), f"{done} (SHA-256 {summary.digest}).", *changes, standing)

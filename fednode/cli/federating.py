"""Commands that draft, sign and join the federation's manifest."""

from __future__ import annotations

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fednode.cli.options import HERE, Directory, Json, TokenFile, group, pairs, reach
from fednode.cli.output import answer
from fednode.errors import DirectoryBusy, InvalidInput, NotAPeer, RetiredKey

if TYPE_CHECKING:
    from fednode.peer.admin.manifest import Summary
    from fednode.trust.federation import Draft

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
        list[str] | None,
        typer.Option(metavar="PREFIX", help="Drop a partition, or an outside witness."),
    ] = None,
    witnesses: Annotated[
        list[str] | None, typer.Option(metavar="PREFIX=A,B", help="Choose a partition's witnesses.")
    ] = None,
    tolerate: Annotated[
        list[str] | None, typer.Option(metavar="PREFIX=F", help="How many of them may lie.")
    ] = None,
    head: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="ANCHOR", help="Where old keys or witnesses end. Default: as -C knows."
        ),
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
    directory: Directory = HERE,
    as_json: Json = False,
) -> None:
    """Draft a manifest, or its next version. By default, members witness each other."""
    from fednode.peer.admin.manifest import create_manifest, read_outside_witness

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
        find_anchors=partial(_find_anchors, directory),
    )
    _show(as_json, f"Drafted version {summary.version} in {file}", summary)


@federation.command(epilog="Example: fednode federation sign manifest.txt -C bank")
def sign(
    file: ManifestFile,
    replace_draft: Annotated[
        bool, typer.Option("--replace-draft", help="Give up a draft that nobody has joined.")
    ] = False,
    abandon_parents: Annotated[
        bool,
        typer.Option(
            "--abandon-parents",
            help="Remove a partition although parents from it lose their proof.",
        ),
    ] = False,
    directory: Directory = HERE,
    as_json: Json = False,
) -> None:
    """Check a draft against this peer's keys and log, and add this member's signature in place."""
    from fednode.peer.admin.manifest import sign_manifest
    from fednode.peer.directory import PeerDirectory

    summary = sign_manifest(
        PeerDirectory.load(directory),
        file,
        replace_draft=replace_draft,
        vet=partial(_vet, directory, abandon_parents),
    )
    _show(as_json, f"Signed version {summary.version} in {file}", summary)


@federation.command(epilog="Example: fednode federation join manifest.txt -C bank")
def join(
    file: ManifestFile, directory: Directory = HERE, token: TokenFile = None, as_json: Json = False
) -> None:
    """Install a fully signed manifest. A running peer takes it at once."""
    with reach(directory, token) as peer:
        version = peer.join(file)
        answer(as_json, {"version": version}, f"{peer.partition} has joined version {version}.")


@federation.command(epilog="Example: fednode federation move --listen 10.0.0.7:7400 -C bank")
def move(
    listen: Annotated[str | None, typer.Option(metavar="H:P", help="For other peers.")] = None,
    api: Annotated[str | None, typer.Option(metavar="H:P", help="For agents and auditors.")] = None,
    advertise: Annotated[
        str | None, typer.Option(metavar="HOST", help="The host that others dial.")
    ] = None,
    directory: Directory = HERE,
    as_json: Json = False,
) -> None:
    """Announce new addresses. The peer moves when it joins a manifest that lists them."""
    from fednode.peer.admin.rotation import stage_move
    from fednode.peer.directory import PeerDirectory

    staged = stage_move(PeerDirectory.load(directory), listen, api, advertise)
    answer(
        as_json,
        {"peer_address": staged.peer_address, "api_address": staged.api_address},
        f"Announced {staged.peer_address} for peers, and {staged.api_address} for agents.",
        *next_steps(directory),
        "Tokens and grants hold the address for agents. If it changes, edit `address` in each.",
    )


@federation.command(epilog="Example: fednode federation handover bank.example/eu -C bank")
def handover(
    prefix: Annotated[str, typer.Argument(metavar="PREFIX", help="One that holds no lineage.")],
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Give up a longer prefix for good, and print the ref that `create --handover` cites."""
    with reach(directory, token) as peer:
        node = peer.hand_over(prefix)
    answer(as_json, node.to_json(), node.ref)


def next_steps(directory: Path) -> tuple[str, str]:
    identity, joined = directory / "identity.json", directory / "federation.txt"
    return (
        "It takes effect once the members sign, and this peer joins, a version drafted with:",
        f"  fednode federation create next.txt {identity} --from {joined} -C {directory}",
    )


def _find_anchors(directory: Path, partitions: list[str]) -> list[bytes]:
    """With no peer to ask, drafting says which anchors it needs."""
    try:
        peer = reach(directory, None)
    except (NotAPeer, DirectoryBusy):
        return []
    with peer:
        return peer.find_anchors(partitions)


def _vet(directory: Path, abandon_parents: bool, draft: Draft) -> None:
    try:
        peer = reach(directory, None)
    except DirectoryBusy as busy:
        if draft.change.heads or draft.change.handovers:
            raise DirectoryBusy(
                f"this draft must be checked against the peer's log, and {busy}",
                remedy="Stop that program while you sign, or run the peer with `fednode serve`.",
            ) from None
        return
    with peer:
        try:
            peer.vet(draft.to_bytes())
        except RetiredKey:
            if not abandon_parents:
                raise


def _show(as_json: bool, done: str, summary: Summary) -> None:
    standing = (
        "Each peer can now join it." if summary.complete else f"Waiting for: {summary.waiting_for}"
    )
    changes = (f"  {change}" for change in (*summary.changes, *summary.kept))
    title = f"{done} (SHA-256 {summary.digest})."
    answer(as_json, asdict(summary), title, *changes, *_outages(summary), standing)


def _outages(summary: Summary) -> list[str]:
    spare = summary.tolerated_outages
    if not spare:
        return []
    if fewest := min(spare.values()):
        return [f"Anchors keep their quorum with up to {fewest} of their witnesses away."]
    fragile = ", ".join(prefix for prefix, count in spare.items() if not count)
    return [
        f"No outage is tolerated: anchors of {fragile} get no quorum while any witness is away.",
        "Commits go on. Four members, or three witnesses each, are the fewest that survive one.",
    ]

"""The options that commands share, and the peer that they lead to."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fednode.errors import InvalidInput

if TYPE_CHECKING:
    from fednode.sdk.peer import Peer

HERE = Path()

Directory = Annotated[
    Path, typer.Option("-C", metavar="DIR", envvar="FEDNODE_DIR", help="The peer's directory.")
]
# So that a script can pass the same -C to every command.
IgnoredDirectory = Annotated[
    Path,
    typer.Option(
        "-C", metavar="DIR", envvar="FEDNODE_DIR", help="Ignored: this command needs no peer."
    ),
]
TokenFile = Annotated[
    Path | None,
    typer.Option(
        "--token", metavar="FILE", help="Connect to a remote peer with this token, instead of -C."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, or JSON Lines for a list.")]
Out = Annotated[Path, typer.Option("--out", metavar="FILE", help="The file to write.")]
Trust = Annotated[
    Path,
    typer.Option(
        "--trust",
        metavar="MANIFEST",
        help="The federation's manifest (federation.txt), from a source that you trust.",
    ),
]
Bundle = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Read this bundle instead of asking a peer. Needs --trust."),
]
BundleTrust = Annotated[
    Path | None,
    typer.Option(
        "--trust",
        metavar="MANIFEST",
        help="Verify the bundle against this manifest (federation.txt).",
    ),
]
By = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Your name, for the record. Default: your token's actor."),
]
Targets = Annotated[
    list[str],
    typer.Argument(
        metavar="TARGET",
        help="A ref, for that node and all that led to it, or a lineage, for every run under it.",
    ),
]
Since = Annotated[
    list[Path] | None,
    typer.Option(
        "--since",
        metavar="ANCHOR",
        help="An anchor saved earlier. The bundle must prove that the log extends it, "
        "which catches a rewritten history. Repeatable.",
    ),
]
TimestampRoot = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="Require an RFC 3161 timestamp on each anchor, from an authority under this root "
        "certificate.",
    ),
]


def pairs(option: str, given: list[str] | None) -> dict[str, str]:
    if any("=" not in pair for pair in given or ()):
        raise InvalidInput(
            f"{option} takes NAME=VALUE", remedy="Put = between the name and the value."
        )
    return dict(pair.split("=", 1) for pair in given or ())


def reach(directory: Path, token: Path | None) -> Peer:
    """Through the running peer if there is one, and otherwise by opening its directory."""
    from fednode.peer.directory import is_home_of_replicas
    from fednode.peer.directory_lock import COMMAND, BeingServed
    from fednode.peer.embedded import Embedded
    from fednode.peer.open import OpenPeer
    from fednode.sdk.peer import Peer, connect

    if token is not None or is_home_of_replicas(directory):
        return connect(token or directory)
    try:
        return Peer(Embedded(OpenPeer(directory, COMMAND)))
    except BeingServed:
        return connect(directory)

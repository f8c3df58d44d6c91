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
TokenFile = Annotated[
    Path | None, typer.Option("--token", metavar="FILE", help="Reach a remote peer instead.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, or JSON Lines for a list.")]
Out = Annotated[Path, typer.Option("--out", metavar="FILE", help="The file to write.")]
Trust = Annotated[
    Path, typer.Option("--trust", metavar="MANIFEST", help="The manifest that you have pinned.")
]
Bundle = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Answer from this bundle, not a peer.")
]
BundleTrust = Annotated[
    Path | None,
    typer.Option("--trust", metavar="MANIFEST", help="Verify the bundle under this manifest."),
]
By = Annotated[
    str | None, typer.Option(metavar="A", help="Who you are. Default: your token's actor.")
]
Targets = Annotated[list[str], typer.Argument(metavar="TARGET...", help="Refs and lineages.")]
Since = Annotated[
    list[Path] | None,
    typer.Option(
        "--since", metavar="ANCHOR", help="An anchor kept earlier, to be extended. Repeats."
    ),
]
TimestampRoot = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help="Require a timestamp on each anchor, under this certificate."
    ),
]


def pairs(option: str, given: list[str] | None) -> dict[str, str]:
    if any("=" not in pair for pair in given or ()):
        raise InvalidInput(f"{option} takes NAME=VALUE")
    return dict(pair.split("=", 1) for pair in given or ())


def reach(directory: Path, token: Path | None) -> Peer:
    """Through the running peer if there is one, and otherwise by opening its directory."""
    from fednode.peer.directory import COMMAND, BeingServed
    from fednode.peer.embedded import Embedded
    from fednode.peer.open import OpenPeer
    from fednode.sdk.peer import Peer, connect

    if token is not None:
        return connect(token)
    try:
        return Peer(Embedded(OpenPeer(directory, COMMAND)))
    except BeingServed:
        return connect(directory)

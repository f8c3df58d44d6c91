"""Commands that make, publish and check anchors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fednode.cli.options import HERE, Directory, Json, Out, TokenFile, Trust, group, reach
from fednode.cli.output import (
    EXIT_FAILED,
    EXIT_INSUFFICIENT,
    answer,
    complain,
    conclude,
    count,
    warn,
)
from fednode.errors import FednodeError, InvalidInput

if TYPE_CHECKING:
    from fednode.peer.directory import PeerDirectory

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
    if token is None:
        from fednode.peer.directory import PeerDirectory

        local = PeerDirectory.load(directory)
        # S3 may be slow or lack its key here, so it is left to `serve` and `anchor publish`.
        folders = [one for one in local.config.publish.to if not one.startswith("s3://")]
        _publish(local, folders, local.path)
    if not anchor.witnessed and not unwitnessed:
        warn("It has no quorum yet. Run this again once the witnesses are in reach.")
        raise typer.Exit(EXIT_INSUFFICIENT)


@anchors.command("publish", epilog="Example: fednode anchor publish --to s3://audit/logs -C bank")
def publish_anchor(
    to: Annotated[
        list[str] | None,
        typer.Option(
            "--to", metavar="LOCATION", help="A directory or s3://BUCKET/PREFIX. Repeats."
        ),
    ] = None,
    directory: Directory = HERE,
    as_json: Json = False,
) -> None:
    """Publish the newest anchor and the log's tiles, by default where fednode.toml says."""
    from fednode.peer.directory import PeerDirectory

    local = PeerDirectory.load(directory)
    locations = to or local.config.publish.to
    if not locations:
        raise InvalidInput(
            "there is nowhere to publish",
            remedy="Add --to LOCATION, or set `to` under [publish] in fednode.toml.",
        )
    published = _publish(local, locations, HERE if to else local.path)
    for location, origin, size in published:
        answer(
            as_json,
            {"location": location, "origin": origin, "size": size},
            f"{location} holds {origin} at size {size:,}.",
        )
    if len(published) < len(locations):
        raise typer.Exit(EXIT_FAILED)


def _publish(
    directory: PeerDirectory, locations: Sequence[str], base: Path
) -> list[tuple[str, str, int]]:
    """Reports each location that fails, and goes on to the next."""
    from fednode.federation.anchoring.publication import publish
    from fednode.peer.stored_log import stored_log
    from fednode.store.blobs.objects import objects_at

    if not locations:
        return []
    published = []
    with stored_log(directory) as stored:
        anchor = stored.newest()
        for location in locations:
            try:
                objects = objects_at(location, base, writing=True)
                size = publish(anchor.vouched_note, stored.log, objects)
            except FednodeError as error:
                complain(error.at("not published"))
            else:
                published.append((location, anchor.origin, size))
    return published


@anchors.command(
    "verify", epilog="Example: fednode anchor verify anchor.txt --trust federation.txt"
)
def verify_anchor(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The anchor.")],
    trust: Trust,
    since: Annotated[
        Path | None,
        typer.Option("--since", metavar="OLDER", help="An anchor kept earlier, to be extended."),
    ] = None,
    tiles: Annotated[
        str | None,
        typer.Option(
            "--tiles", metavar="LOCATION", help="Where the log is published: a directory or a URL."
        ),
    ] = None,
    _directory: Directory = HERE,
    as_json: Json = False,
) -> None:
    """Check an anchor's signature and its quorum, and that it extends an older one."""
    from fednode.federation.anchoring.publication import published_tree
    from fednode.proof import anchors as checks
    from fednode.store.blobs.objects import objects_at
    from fednode.trust.federation import Federation

    note, federation = checks.read_note(file), Federation.read(trust)
    if since is None:
        if tiles is not None:
            raise InvalidInput("--tiles needs --since", remedy="Name the older anchor too.")
        conclude(checks.verify_anchor(note, federation), as_json)
    trees = None if tiles is None else partial(published_tree, objects=objects_at(tiles))
    older = checks.read_note(since)
    conclude(checks.verify_anchor_since(note, older, federation, trees), as_json)

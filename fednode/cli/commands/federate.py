"""Commands for the manifest, for keys, and for the anchors that members cosign."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fednode.cli.help import HelpSection
from fednode.cli.options import (
    HERE,
    Directory,
    IgnoredDirectory,
    Json,
    Out,
    TokenFile,
    Trust,
    pairs,
    reach,
)
from fednode.cli.output import (
    EXIT_FAILED,
    EXIT_INSUFFICIENT,
    answer,
    complain,
    conclude,
    count,
    warn,
)
from fednode.errors import DirectoryBusy, FednodeError, InvalidInput, NotAPeer, RetiredKey

if TYPE_CHECKING:
    from fednode.peer.admin.manifest import Summary
    from fednode.peer.directory import PeerDirectory
    from fednode.trust.drafting import Draft

app = HelpSection("Federate")
federation = app.group("federation", "Set up or change the manifest, which lists the members.")
keys = app.group("key", "Rotate, encrypt and decrypt private keys.")
anchors = app.group("anchor", "Create, publish and verify signed checkpoints of the log.")

ManifestFile = Annotated[Path, typer.Argument(metavar="FILE", help="The manifest file.")]
Heads = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="ANCHOR",
        help="The last anchor for which a replaced key or witness counts. Default: the "
        "newest witnessed one that the peer in -C can find. Repeatable.",
    ),
]
Unanchored = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PREFIX",
        help="Instead of --head, for a partition that has never made an anchor. Repeatable.",
    ),
]
_PINNED = (
    "Tokens and grants pin the old certificate, so they stop working then. Make new ones, or "
    "put the new `certificate` from identity.json in each file."
)


@federation.command(
    epilog="Example: fednode federation create manifest.txt bank/identity.json vendor/identity.json"
)
def create(
    file: ManifestFile,
    identities: Annotated[
        list[Path] | None,
        typer.Argument(metavar="IDENTITY", help="The identity.json of each peer to add or update."),
    ] = None,
    previous: Annotated[
        Path | None,
        typer.Option(
            "--from", metavar="OLD", help="The current manifest. Draft the version that follows it."
        ),
    ] = None,
    remove: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PREFIX", help="Remove this partition or outside witness. Repeatable."
        ),
    ] = None,
    witnesses: Annotated[
        list[str] | None,
        typer.Option(metavar="PREFIX=A,B", help="Choose a partition's witnesses. Repeatable."),
    ] = None,
    tolerate: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PREFIX=N",
            help="How many of a partition's witnesses may be dishonest. This sets its quorum. "
            "Repeatable.",
        ),
    ] = None,
    head: Heads = None,
    unanchored: Unanchored = None,
    outside_witness: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=VKEY[,URL]",
            help="Add a witness that is not a member, with its verifier key and URL. Repeatable.",
        ),
    ] = None,
    handover: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PREFIX=REF",
            help="Split off this prefix, with the ref that `fednode federation handover` "
            "printed. Repeatable.",
        ),
    ] = None,
    directory: Directory = HERE,
    as_json: Json = False,
) -> None:
    """Draft a manifest, or its next version.

    The manifest lists each member's keys, addresses and witnesses. By default, members witness each
    other. Next, the members run `fednode federation sign` on the draft, and then `fednode
    federation join`.
    """
    from fednode.peer.admin.manifest import create_manifest, read_outside_witness

    tolerated = pairs("--tolerate", tolerate)
    if not all(number.isdecimal() and len(number) < 10 for number in tolerated.values()):
        raise InvalidInput(
            "--tolerate takes PREFIX=N, where N is a small whole number",
            remedy="Write it as in bank.example=1.",
        )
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
    show_manifest(as_json, f"Drafted version {summary.version} in {file}", summary)


@federation.command(epilog="Example: fednode federation sign manifest.txt -C bank")
def sign(
    file: ManifestFile,
    replace_draft: Annotated[
        bool,
        typer.Option(
            "--replace-draft",
            help="Sign although you signed another draft of this version, which nobody has joined.",
        ),
    ] = False,
    abandon_parents: Annotated[
        bool,
        typer.Option(
            "--abandon-parents",
            help="Sign a partition's removal although some of its nodes, which yours depend on, "
            "can then never be proven.",
        ),
    ] = False,
    directory: Directory = HERE,
    as_json: Json = False,
) -> None:
    """Add this member's signature to a draft manifest.

    It first checks the draft against this peer's keys and log, and then changes FILE in place.
    In a replica's directory it adds that replica's signature, for a change of its partition.
    """
    from fednode.peer.admin.manifest import sign_manifest
    from fednode.peer.directory import PeerDirectory, is_home_of_replicas

    if is_home_of_replicas(directory):
        from fednode.replication.members.home import Home

        summary = Home(directory).sign(file, replace_draft, abandon_parents)
    elif (peer := PeerDirectory.load(directory)).config.replica.name:
        from fednode.replication.members.replica_consent import sign_as_replica

        summary = sign_as_replica(peer, file, replace_draft, abandon_parents)
    else:
        vet = partial(_vet, directory, abandon_parents)
        summary = sign_manifest(peer, file, replace_draft=replace_draft, vet=vet)
    show_manifest(as_json, f"Signed version {summary.version} in {file}", summary)


@federation.command(epilog="Example: fednode federation join manifest.txt -C bank")
def join(
    file: ManifestFile, directory: Directory = HERE, token: TokenFile = None, as_json: Json = False
) -> None:
    """Install a fully signed manifest.

    A running peer uses it at once, and passes it on to the others.
    """
    from fednode.peer.directory import PeerDirectory, is_home_of_replicas

    if token is None and is_home_of_replicas(directory):
        from fednode.replication.members.home import Home

        home = Home(directory)
        partition, version = home.prefix, home.join(file)
    elif token is None and (replica := PeerDirectory.load(directory)).config.replica.name:
        from fednode.replication.members.replica_consent import join_as_replica

        partition, version = replica.config.prefix, join_as_replica(replica, file)
    else:
        with reach(directory, token) as peer:
            partition, version = peer.partition, peer.join(file)
    answer(as_json, {"version": version}, f"{partition} has joined version {version}.")


@federation.command(epilog="Example: fednode federation move --listen 10.0.0.7:7400 -C bank")
def move(
    listen: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="The new address for other peers.")
    ] = None,
    api: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="The new address for agents and auditors."),
    ] = None,
    advertise: Annotated[
        str | None,
        typer.Option(
            metavar="HOST",
            help="The host name that others connect to, if it is not the one listened on.",
        ),
    ] = None,
    directory: Directory = HERE,
    as_json: Json = False,
) -> None:
    """Prepare to change this peer's addresses.

    The peer keeps the old ones until it joins a manifest that lists the new ones.
    """
    from fednode.peer.admin.rotation import stage_move
    from fednode.peer.directory import PeerDirectory, refuse_replicas

    refuse_replicas(
        directory,
        "cannot change its addresses",
        "Use `fednode replicas replace`, with a new replica.",
    )
    staged = stage_move(PeerDirectory.load(directory), listen, api, advertise)
    answer(
        as_json,
        {"peer_address": staged.peer_address, "api_address": staged.api_address},
        f"Announced {staged.peer_address} for peers, and {staged.api_address} for agents.",
        *_next_steps(directory),
        "Tokens and grants contain the address for agents. If it changes, edit `address` in each.",
    )


@federation.command(epilog="Example: fednode federation handover bank.example/eu -C bank")
def handover(
    prefix: Annotated[
        str,
        typer.Argument(
            metavar="PREFIX", help="A longer prefix of this partition, with no run under it."
        ),
    ],
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Give up part of this partition, so that another peer can own it.

    This cannot be undone. It prints a ref, to pass to `fednode federation create --handover`.
    """
    with reach(directory, token) as peer:
        node = peer.hand_over(prefix)
    answer(as_json, node.to_json(), node.ref)


def _next_steps(directory: Path) -> tuple[str, str]:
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


def show_manifest(as_json: bool, done: str, summary: Summary) -> None:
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


@keys.command(epilog="Example: fednode key rotate log -C bank")
def rotate(
    role: Annotated[
        str, typer.Argument(metavar="KEY", help="Which key: log, witness, admin or tls.")
    ],
    admin_key: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Use the new admin key that another of your peers has already made.",
        ),
    ] = None,
    directory: Directory = HERE,
    as_json: Json = False,
) -> None:
    """Prepare a new private key.

    The peer keeps using the old key until it joins a manifest that lists the new one.
    """
    from fednode.peer.admin.rotation import TLS, stage_key
    from fednode.peer.directory import IDENTITY, PeerDirectory, refuse_replicas

    refuse_replicas(
        directory,
        "cannot rotate its keys",
        "Use `fednode replicas replace`: a new replica has new keys.",
    )
    fresh = stage_key(PeerDirectory.load(directory), role, admin_key)
    answer(
        as_json,
        {"key": role, "new": fresh, "identity": str(directory / IDENTITY)},
        f"Staged a new {role} key." if fresh else f"A new {role} key was staged already.",
        *_next_steps(directory),
        *([_PINNED] if role == TLS else []),
    )


@keys.command(epilog="Example: fednode key encrypt -C bank")
def encrypt(
    new_passphrase_file: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A file with the new passphrase. Default: $FEDNODE_PASSPHRASE_FILE, or a prompt.",
        ),
    ] = None,
    directory: Directory = HERE,
    as_json: Json = False,
) -> None:
    """Encrypt the private keys with a passphrase, or change the passphrase.

    Stop the peer or the evaluator first.
    """
    from fednode.peer.admin.key_encryption import encrypt_keys, key_owner
    from fednode.peer.keys import read_passphrase

    new = None if new_passphrase_file is None else read_passphrase(new_passphrase_file)
    names = encrypt_keys(key_owner(directory), new)
    answer(
        as_json,
        {"encrypted": names},
        f"Encrypted {', '.join(names) or 'nothing'}.",
        "A lost passphrase cannot be recovered. Backups still have the keys as they were before.",
    )


@keys.command(epilog="Example: fednode key decrypt -C bank")
def decrypt(directory: Directory = HERE, as_json: Json = False) -> None:
    """Remove the passphrase from the private keys.

    Stop the peer or the evaluator first.
    """
    from fednode.peer.admin.key_encryption import decrypt_keys, key_owner

    names = decrypt_keys(key_owner(directory))
    done = f"Decrypted {', '.join(names)}." if names else "No key was encrypted."
    answer(as_json, {"decrypted": names}, done)


@anchors.command("create", epilog="Example: fednode anchor create --out anchor.txt -C bank")
def create_anchor(
    out: Out,
    unwitnessed: Annotated[
        bool,
        typer.Option(
            "--unwitnessed",
            help="Sign even if no witness can be reached. Use it only on the one, newest copy of "
            "the peer: otherwise it forks the log.",
        ),
    ] = False,
    directory: Directory = HERE,
    token: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Anchor the log now, and write the anchor to a file.

    It waits briefly for the witnesses to cosign. If too few do, it still writes the file, and exits
    3 unless --unwitnessed is given.
    """
    from fednode.file_writing import write_file

    with reach(directory, token) as peer:
        anchor = peer.anchor(unwitnessed=unwitnessed)
    write_file(out, anchor.note)
    answer(
        as_json,
        {**asdict(anchor), "note": anchor.note.decode(), "file": str(out)},
        f"Wrote {out}: size {anchor.size:,}, with {count(anchor.cosignatures, 'cosignature')} "
        f"and a quorum of {anchor.quorum}.",
    )
    from fednode.peer.directory import PeerDirectory, is_home_of_replicas

    if token is None and not is_home_of_replicas(directory):
        local = PeerDirectory.load(directory)
        # S3 may be slow or lack its key here, so it is left to `serve` and `anchor publish`.
        folders = [one for one in local.config.publish.to if not one.startswith("s3://")]
        _publish(local, folders, local.path)
    if not anchor.witnessed and not unwitnessed:
        warn(
            "It has no quorum yet: too few witnesses cosigned. Try again once they can be reached."
        )
        raise typer.Exit(EXIT_INSUFFICIENT)


@anchors.command("publish", epilog="Example: fednode anchor publish --to s3://audit/logs -C bank")
def publish_anchor(
    to: Annotated[
        list[str] | None,
        typer.Option(
            "--to",
            metavar="LOCATION",
            help="A directory or s3://BUCKET/PREFIX. Default: as in fednode.toml. Repeatable.",
        ),
    ] = None,
    directory: Directory = HERE,
    as_json: Json = False,
) -> None:
    """Publish the newest anchor, and the log's hashes as static tiles.

    With these, anyone can check that the log was only ever appended to.
    """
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
            f"{location} has {origin} at size {size:,}.",
        )
    if len(published) < len(locations):
        raise typer.Exit(EXIT_FAILED)


def _publish(
    directory: PeerDirectory, locations: Sequence[str], base: Path
) -> list[tuple[str, str, int]]:
    """Reports each location that fails, and goes on to the next."""
    from fednode.federation.anchoring.publication import publish
    from fednode.peer.stored_log import stored_log
    from fednode.store.blobs.locations import objects_at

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
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The anchor file.")],
    trust: Trust,
    since: Annotated[
        Path | None,
        typer.Option(
            "--since", metavar="OLDER", help="An older anchor, which this one must extend."
        ),
    ] = None,
    tiles: Annotated[
        str | None,
        typer.Option(
            "--tiles",
            metavar="LOCATION",
            help="With --since: the directory or URL where the log is published.",
        ),
    ] = None,
    _directory: IgnoredDirectory = HERE,
    as_json: Json = False,
) -> None:
    """Check an anchor's signature and its witnesses' cosignatures.

    With --since, also check that the log was only appended to between the two anchors.
    """
    from fednode.federation.anchoring.publication import published_tree
    from fednode.proof import anchors as checks
    from fednode.store.blobs.locations import objects_at
    from fednode.trust.federation import Federation

    note, federation = checks.read_note(file), Federation.read(trust)
    if since is None:
        if tiles is not None:
            raise InvalidInput("--tiles needs --since", remedy="Add --since with an older anchor.")
        conclude(checks.verify_anchor(note, federation), as_json)
    trees = None if tiles is None else partial(published_tree, objects=objects_at(tiles))
    older = checks.read_note(since)
    conclude(checks.verify_anchor_since(note, older, federation, trees), as_json)

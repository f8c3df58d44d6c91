"""Commands that lay out a partition's replicas, and replace one."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from fednode.cli.commands.federate import Heads, Unanchored, show_manifest
from fednode.cli.help import HelpSection
from fednode.cli.options import HERE, Directory, Json, Out
from fednode.cli.output import answer, warn_if_git_would_add

app = HelpSection("Federate")
replicas = app.group("replicas", "Run a partition on replicas that tolerate faults and lies.")

Prefix = Annotated[
    str, typer.Option(metavar="PREFIX", help="The partition's name, such as bank.example.")
]


@replicas.command(epilog="Example: fednode replicas init bank --prefix bank.example")
def init(
    home: Annotated[Path, typer.Argument(metavar="HOME", help="The directory to create.")],
    prefix: Prefix,
    count: Annotated[
        int,
        typer.Option(metavar="N", help="How many: 4 tolerate one that is down or lies, 7 two."),
    ] = 4,
    hosts: Annotated[
        list[str] | None,
        typer.Option(
            "--host",
            metavar="HOST",
            help="Where a replica will run, once for each. Default: free ports on localhost.",
        ),
    ] = None,
    algorithm: Annotated[
        str, typer.Option("--hash", metavar="ALG", help="The hash function: sha256 or sha3-512.")
    ] = "sha256",
    as_json: Json = False,
) -> None:
    """Create a replicated partition in a new directory.

    HOME gets the owner's admin key and token, a public identity (identity.json), and a directory
    for each replica. Move each of those to its own machine, and keep no copy.
    """
    from fednode.peer.directory import IDENTITY, KEYS
    from fednode.replication.layout import lay_out

    made = lay_out(home, prefix, count, hosts=hosts or (), algorithm=algorithm)
    warn_if_git_would_add(home / KEYS)
    rows = [
        {"name": one.config.replica.name, "listen": one.config.listen, "api": one.config.api}
        for one in made
    ]
    answer(
        as_json,
        {"partition": prefix, "replicas": rows},
        f"Made {prefix} in {home}, with {len(made)} replicas. Run each:",
        *(f"  fednode serve -C {home / one.path.name}" for one in made),
        f"To federate, share {home / IDENTITY}.",
    )


@replicas.command(
    epilog="Example: fednode replicas new replica-5 --from federation.txt --prefix bank.example"
)
def new(
    directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="The directory to create. It names the replica.")
    ],
    manifest: Annotated[
        Path,
        typer.Option(
            "--from", metavar="MANIFEST", help="The current manifest, from a source that you trust."
        ),
    ],
    prefix: Prefix,
    host: Annotated[
        str,
        typer.Option(
            "--host",
            metavar="HOST",
            help="Where it will run. Default: free ports on localhost.",
            show_default=False,
        ),
    ] = "",
    as_json: Json = False,
) -> None:
    """Create a replica with its own keys, to take the place of another.

    Give DIR/replica.json, which is public, to the owner for `fednode replicas replace`.
    """
    from fednode.peer.directory import KEYS
    from fednode.replication.members.replacing import REPLICA_IDENTITY, prepare_replica

    made = prepare_replica(directory, manifest, prefix, host)
    warn_if_git_would_add(directory / KEYS)
    answer(
        as_json,
        {"name": made.name, "identity": str(directory / REPLICA_IDENTITY)},
        f"Made {made.name} of {prefix} in {directory}, at {made.peer_address}.",
        f"Give {directory / REPLICA_IDENTITY} to the owner, for `fednode replicas replace`.",
    )


@replicas.command(
    epilog="Example: fednode replicas replace replica-2 replica.json --out next.txt -C bank"
)
def replace(
    old: Annotated[str, typer.Argument(metavar="OLD-NAME", help="The replica to retire.")],
    identity: Annotated[
        Path, typer.Argument(metavar="REPLICA.json", help="From `fednode replicas new`.")
    ],
    out: Out,
    head: Heads = None,
    unanchored: Unanchored = None,
    directory: Directory = HERE,
    as_json: Json = False,
) -> None:
    """Draft the manifest in which a new replica takes an old one's place.

    The owner, a majority of the members and a quorum of the present replicas then run `fednode
    federation sign` on it. Last, run `fednode federation join` in the owner's directory and in the
    new replica's, and serve that. Commits go on meanwhile.
    """
    from fednode.replication.members.home import Home
    from fednode.replication.members.replacing import draft_replacement

    summary = draft_replacement(Home(directory), old, identity, out, head or (), unanchored or ())
    show_manifest(as_json, f"Drafted version {summary.version} in {out}", summary)
